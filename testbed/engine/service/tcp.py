"""Linux's TCP, as far as it decides whether and when a short transfer ends: Reno with selective acknowledgements,
proportional rate reduction (RFC 6937), tail loss probes (RFC 8985) and retransmission timers (RFC 6298)."""

from typing import Any

from testbed.engine.service.filters import stop_upstream
from testbed.engine.service.routes import carry
from testbed.engine.service.state import GONE, NEVER, NONE, OPEN, SERVER, State, compiled, push
from traffic.flows import ACK, FIN, MTU, PSH, RST, SYN, TCP_HEADERS

SEGMENT = MTU - TCP_HEADERS
FIRST_RETRY_S = 1.0  # of a SYN or SYN-ACK, which then doubles
MOST_WINDOW = 2000  # segments; about what the receiver's buffer allows
_FIRST_WINDOW, _QUICK_ACKS, _MOST_TRIES = 10, 16, 8
_LEAST_TIMEOUT_S, _UNMEASURED_TIMEOUT_S = 0.2, 3.0
_TICK_S = 0.004  # of Debian's kernel
_SPREAD_S = 0.002  # over which the packets of timers that fire together reach a queue; fitted to emulations
_OPTIONS = 12  # bytes in a SYN, and in an acknowledgement that reports a gap


@compiled
def timer(now: float, wait: float) -> float:
    """When it fires. The kernel's timer wheel rounds long waits up coarsely, so the retransmissions of many
    connections leave together, and a full queue drops more of them than of other packets."""
    step = _TICK_S
    while wait >= 63 * step:
        step *= 8
    return ((now + wait) // step + 1) * step + now % _SPREAD_S


@compiled
def segments(end: Any) -> int:
    """In its whole message."""
    return end.pieces if end.pieces > 1 else -(-end.bytes // SEGMENT)


@compiled
def _offset(end: Any, count: int) -> int:
    """Where in the stream its first so many segments end. A FIN takes up one place."""
    data = min(count, end.written - end.closed)
    size = data * end.bytes // end.pieces if end.pieces > 1 else min(data * SEGMENT, end.bytes)
    return size + (count > data)


@compiled
def see(s: State, node: int, connection: int, back: int, now: float, size: int, flags: int, seq: int, ack: int) -> None:
    counts = s.counts[0]
    packet = s.planned[counts.seen]
    packet.time, packet.flow, packet.back = now, s.requests[s.connections[connection].request].flow, back
    packet.size, packet.flags, packet.seq, packet.ack = size, flags, seq, ack
    s.nodes[counts.seen] = node
    counts.seen += 1


@compiled
def emit(s: State, connection: int, side: int, now: float, flags: int, segment: int, stamp: float) -> bool:
    """Send a packet, which holds that segment unless it is 0. Returns whether it will arrive."""
    c, end, other, counts = (
        s.connections[connection],
        s.ends[connection, side],
        s.ends[connection, 1 - side],
        s.counts[0],
    )
    before = _offset(end, segment - 1 if segment else end.through)
    size = TCP_HEADERS
    if segment and not flags & FIN:
        size += _offset(end, segment) - before
    elif flags & SYN and (side or not s.requests[c.request].half_open):
        size += 4 if s.requests[c.request].half_open else _OPTIONS
    elif flags == ACK and end.received < min(end.heard_serial, other.highest):
        size += _OPTIONS
    seq = (c.seed * (side + 1) + (0 if flags & SYN else before + 1)) & 0xFFFFFFFF
    ack = (c.seed * (2 - side) + 1 + end.received_bytes) & 0xFFFFFFFF if flags & ACK else 0

    stop = stop_upstream(s, s.requests[c.request].flow, side, now, size, flags == SYN)
    arrival, reached, cause = carry(s, c.route, side, now, size, stop)
    if side == SERVER and segment:
        c.active = now
    hops = s.hops[c.route, side]
    counts.sent += 1
    for place in range(min(reached, len(hops) - 1)):  # the receiver sees it when it arrives
        if hops[place].node != NONE:
            see(s, hops[place].node, connection, side, now, size, flags, seq, ack)
    if cause != NONE:
        s.lost[int(c.attack), cause] += 1
    if arrival == NEVER:
        return False
    end.arrival = max(arrival, end.arrival + 1e-6)
    packet = push(s.packets, counts.packets, end.arrival)
    packet.connection, packet.to, packet.stamp = connection, 1 - side, stamp
    packet.size, packet.flags, packet.seq, packet.ack = size, flags, seq, ack
    packet.serial, packet.through = end.serial if segment else 0, segment
    packet.acked_serial, packet.acked, packet.echo = end.heard_serial, end.received, end.echo
    counts.packets += 1
    c.events += 1
    return True


@compiled
def signal(s: State, connection: int, side: int, now: float, flags: int) -> None:
    """Send a packet that holds no segment."""
    emit(s, connection, side, now, flags, 0, float(NONE))


@compiled
def establish(end: Any, now: float) -> None:
    """A handshake that needed a retry does not measure the round trip."""
    if not end.tries:
        end.rtt = now - end.opened
        end.rtt_spread = end.rtt / 2
    end.window, end.threshold = _FIRST_WINDOW if end.tries < 2 else 1, MOST_WINDOW
    end.state, end.tries, end.retry = OPEN, 0, NEVER


@compiled
def _restart_timer(end: Any, now: float) -> None:
    wait = end.rtt + max(4 * end.rtt_spread, _LEAST_TIMEOUT_S) if end.rtt else _UNMEASURED_TIMEOUT_S
    wait *= 1 << end.tries
    if _may_probe(end):
        alone = end.serial - end.acked_serial == 1  # its acknowledgement may be a delayed one
        wait = min(wait, 2 * end.rtt + (_LEAST_TIMEOUT_S if alone else _TICK_S) if end.rtt else FIRST_RETRY_S)
    end.retry = timer(now, wait) if end.acked < end.written else NEVER


@compiled
def _may_probe(end: Any) -> bool:
    return not end.probed and not _recovering(end)


@compiled
def _recovering(end: Any) -> bool:
    """Some segment that was lost has not been sent again, or its retransmission is still under way."""
    return end.acked + end.serial - end.acked_serial < end.highest or end.acked_serial < end.repaired


@compiled
def _transmit(s: State, connection: int, side: int, now: float, again: bool) -> None:
    """Each transmission that arrives brings the receiver a segment that it lacks, if there is one."""
    end = s.ends[connection, side]
    segment = min(end.through + 1, end.written)
    flags = ACK
    if segment == end.written:
        flags |= FIN if end.closed else PSH
    end.serial += 1
    end.highest += not again
    if emit(s, connection, side, now, flags, segment, float(NONE) if again else now):
        end.through = segment


@compiled
def flush(s: State, connection: int, side: int, now: float) -> None:
    """Send what the congestion window allows."""
    end, serial = s.ends[connection, side], s.ends[connection, side].serial
    while True:
        flying = end.serial - end.acked_serial
        if end.acked + flying >= end.written or flying + 1 > end.window:
            break
        again = end.acked + flying < end.highest
        _transmit(s, connection, side, now, again)
        if again:
            end.repaired = end.serial
    if end.serial > serial and (end.retry == NEVER or end.repaired > serial):
        _restart_timer(end, now)


@compiled
def close(s: State, connection: int, side: int, now: float) -> None:
    end = s.ends[connection, side]
    end.closed, end.written, end.act = True, end.written + 1, NEVER
    flush(s, connection, side, now)


@compiled
def reset(s: State, connection: int, side: int, now: float) -> None:
    s.ends[connection, side].state = GONE
    signal(s, connection, side, now, RST | ACK)


@compiled
def take_acknowledgement(end: Any, packet: Any) -> None:
    newly, now = max(packet.acked - end.acked, 0), packet.time
    if not newly and packet.acked_serial <= end.acked_serial:
        return
    if packet.acked_serial > end.acked_serial and packet.echo != NONE:
        sample = now - packet.echo
        end.rtt_spread += (abs(sample - end.rtt) - end.rtt_spread) / 4 if end.rtt else sample / 2
        end.rtt += (sample - end.rtt) / 8 if end.rtt else sample
        end.tries = 0
    lost = packet.acked_serial - packet.acked
    new_loss = lost > end.lost and not _recovering(end)
    end.lost, end.acked, end.probed = max(lost, end.lost), end.acked + newly, False
    end.acked_serial = max(packet.acked_serial, end.acked_serial)
    if new_loss:
        end.threshold, end.reducing = max(end.window / 2, 2), True
    if end.reducing and _recovering(end):  # each acknowledgement lets out at most one segment more than it covers
        flying = end.serial - end.acked_serial
        end.window = max(min(end.threshold, flying + newly + 1), flying + new_loss)
    elif end.reducing:
        end.window, end.reducing = end.threshold, False
    elif end.window < end.threshold:
        end.window = min(end.window + newly, end.threshold)
    else:
        end.window = min(end.window + newly / end.window, MOST_WINDOW)
    _restart_timer(end, now)


@compiled
def take_segment(end: Any, other: Any, packet: Any) -> bool:
    """Returns whether to acknowledge it at once. In a long, smooth transfer, every second one is."""
    end.heard_serial, end.received, end.echo = packet.serial, packet.through, packet.stamp
    end.received_bytes = _offset(other, packet.through)
    smooth = packet.serial == packet.through and packet.flags == ACK
    return not smooth or packet.serial <= _QUICK_ACKS or packet.serial % 2 == 0


@compiled
def time_out(s: State, connection: int, side: int, now: float) -> None:
    """Nothing has been acknowledged for too long."""
    end = s.ends[connection, side]
    if end.tries == _MOST_TRIES:
        end.state = GONE
        return
    if _may_probe(end):
        end.probed = True
        _transmit(s, connection, side, now, end.highest == end.written)
    else:
        if not end.tries and not end.reducing:
            end.threshold = max(end.window / 2, 2)
        end.window, end.tries, end.reducing = 1, end.tries + 1, False
        end.acked_serial, end.repaired = end.serial, end.serial + 1
        _transmit(s, connection, side, now, True)
    _restart_timer(end, now)
