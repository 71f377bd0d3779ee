"""The server's side of a connection: the kernel's handshake, and nginx's connection slots.

nginx accepts at once, so its accept queue stays empty, and SYN cookies take over when the queue of handshakes is full.
What runs out is its slots. It closes idle connections to make room, but not those with an unfinished request.
"""

from typing import Any

from testbed.engine.service import tcp
from testbed.engine.service.state import (
    CLIENT,
    GONE,
    NEVER,
    NONE,
    OPEN,
    OPENING,
    SERVER,
    UNOPENED,
    State,
    arm,
    compiled,
)
from traffic.flows import ACK, FIN, RST, SYN
from traffic.servers.nginx import BACKLOG, SYN_ACK_RETRIES
from traffic.servers.requests import IDLE_S

_SEND_BUFFER = 32  # segments, until the congestion window makes it grow
_WAKE_S = 1e-4  # for nginx to take up a connection


@compiled
def _listener(s: State, connection: int) -> Any:
    return s.listeners[s.requests[s.connections[connection].request].listener]


@compiled
def _set_idle(s: State, connection: int, idle: bool) -> None:
    """Idle connections form a list, from the oldest to the newest."""
    c, listener = s.connections[connection], _listener(s, connection)
    if idle == c.idle:
        return
    c.idle = idle
    listener.idle += 1 if idle else -1
    if idle:
        c.older, c.newer = listener.newest, NONE
    if c.older == NONE:
        listener.oldest = connection if idle else c.newer
    else:
        s.connections[c.older].newer = connection if idle else c.newer
    if c.newer == NONE:
        listener.newest = connection if idle else c.older
    else:
        s.connections[c.newer].older = c.older


@compiled
def _release(s: State, connection: int) -> None:
    """Give up its slot, or its place in the queue of handshakes."""
    c, listener = s.connections[connection], _listener(s, connection)
    _set_idle(s, connection, False)
    listener.held -= c.held
    listener.handshakes -= c.queued
    c.held = c.queued = False


@compiled
def close(s: State, connection: int, now: float) -> None:
    _release(s, connection)
    tcp.close(s, connection, SERVER, now)
    arm(s, connection, SERVER)


@compiled
def abort(s: State, connection: int, now: float) -> None:
    """As when the kernel is told to close its socket."""
    _release(s, connection)
    tcp.reset(s, connection, SERVER, now)


@compiled
def _accept(s: State, connection: int, now: float) -> None:
    listener, end, client = _listener(s, connection), s.ends[connection, SERVER], s.ends[connection, CLIENT]
    _release(s, connection)
    tcp.establish(end, now)
    s.connections[connection].active = now
    if listener.idle and listener.slots - listener.held <= (listener.slots + 1) // 16:
        for _ in range(max(min(listener.idle // 8, 32), 1)):
            close(s, listener.oldest, now)
    if listener.held < listener.slots:
        listener.held += 1
        s.connections[connection].held, end.act = True, now + IDLE_S
        _set_idle(s, connection, True)
    elif not client.through or client.arrival > now + _WAKE_S:  # else its request comes first, and draws a reset
        close(s, connection, now)


@compiled
def _answer_syn(s: State, connection: int, now: float) -> None:
    c, listener, end = s.connections[connection], _listener(s, connection), s.ends[connection, SERVER]
    if c.queued:
        end.tries += 1
    else:
        end.state, end.opened = OPENING, now
        if listener.handshakes <= BACKLOG:
            c.queued = True
            listener.handshakes += 1
    if c.queued:
        end.retry = tcp.timer(now, tcp.FIRST_RETRY_S * (1 << min(end.tries, SYN_ACK_RETRIES)))
    tcp.signal(s, connection, SERVER, now, SYN | ACK)


@compiled
def receive(s: State, packet: Any) -> None:
    connection, now = packet.connection, packet.time
    c, end, client = s.connections[connection], s.ends[connection, SERVER], s.ends[connection, CLIENT]
    if packet.flags & RST:
        _release(s, connection)
        end.state = GONE
        return
    if packet.flags & SYN:
        if end.state in (UNOPENED, OPENING):
            _answer_syn(s, connection, now)
        return
    if end.state == OPENING:
        _accept(s, connection, now)
    unwanted = end.closed and packet.through > end.received and not packet.flags & FIN
    if end.state != OPEN or unwanted:
        end.state = GONE
        tcp.signal(s, connection, SERVER, now, RST)
        return

    tcp.take_acknowledgement(end, packet)
    if packet.serial:
        c.active = now
        acknowledge = tcp.take_segment(end, client, packet)
        if packet.flags & FIN and not end.closed:
            close(s, connection, now)
        elif acknowledge:
            tcp.signal(s, connection, SERVER, now, ACK)
        if not c.held and not end.closed:
            tcp.reset(s, connection, SERVER, now)
        elif c.held and not end.written:
            _set_idle(s, connection, False)
            if end.bytes and end.received == tcp.segments(client):
                end.written, end.act = tcp.segments(end), NEVER
    tcp.flush(s, connection, SERVER, now)
    handed_over = end.written and end.written - end.acked <= max(_SEND_BUFFER, 2 * end.window)
    if c.held and handed_over and not c.idle:
        _set_idle(s, connection, True)
        end.act = now + IDLE_S
    if end.closed and end.acked == end.written and client.closed and end.received == client.written:
        end.state = GONE


@compiled
def wake(s: State, connection: int, now: float) -> None:
    end = s.ends[connection, SERVER]
    if end.act <= now:
        close(s, connection, now)
    elif end.state == OPEN:
        tcp.time_out(s, connection, SERVER, now)
    elif end.tries < SYN_ACK_RETRIES:
        _answer_syn(s, connection, now)
    else:
        end.state, end.tries, end.retry = UNOPENED, 0, NEVER
    if end.state in (UNOPENED, GONE):
        _release(s, connection)
