"""The client's side of a connection. It does what `traffic/servers/client.py` does with a real socket."""

from typing import Any

from testbed.engine.service import tcp
from testbed.engine.service.state import CLIENT, GONE, OPEN, OPENING, SERVER, State, compiled
from traffic.flows import ACK, FIN, RST, SYN
from traffic.servers.requests import PENDING, SERVED, TIMED_OUT, TURNED_AWAY


@compiled
def _settle(s: State, connection: int, now: float, outcome: int) -> None:
    result = s.results[s.connections[connection].request]
    if result.outcome == PENDING and not s.ends[connection, CLIENT].closed:
        result.time, result.outcome = now, outcome


@compiled
def begin(s: State, connection: int) -> None:
    request, end = s.requests[s.connections[connection].request], s.ends[connection, CLIENT]
    tcp.signal(s, connection, CLIENT, request.start, SYN)
    if not request.half_open:
        end.state, end.opened = OPENING, request.start
        end.retry, end.act = tcp.timer(request.start, tcp.FIRST_RETRY_S), request.gives_up


@compiled
def _act(s: State, connection: int, now: float) -> None:
    number, end = s.connections[connection].request, s.ends[connection, CLIENT]
    request = s.requests[number]
    waiting = s.results[number].outcome == PENDING and (request.response > 0 or end.state == OPENING)
    if waiting and now >= request.gives_up:
        _settle(s, connection, now, TIMED_OUT)
        if end.state == OPEN:
            tcp.reset(s, connection, CLIENT, now)
        end.state = GONE
        return
    if request.pieces <= 1:
        end.written = tcp.segments(end)
    while end.written < request.pieces and request.start + end.written * request.pace <= now:
        end.written += 1
    tcp.flush(s, connection, CLIENT, now)
    if end.written < request.pieces:
        end.act = request.start + end.written * request.pace
    elif waiting:
        end.act = request.gives_up
    elif now < request.closes:
        end.act = request.closes
    elif request.resets:
        tcp.reset(s, connection, CLIENT, now)
    else:
        tcp.close(s, connection, CLIENT, now)


@compiled
def receive(s: State, packet: Any) -> None:
    connection, now = packet.connection, packet.time
    end, server = s.ends[connection, CLIENT], s.ends[connection, SERVER]
    if s.requests[s.connections[connection].request].half_open:
        return
    if packet.flags & RST:
        _settle(s, connection, now, TURNED_AWAY)
        end.state = GONE
    elif end.state == GONE:
        tcp.signal(s, connection, CLIENT, now, RST)
    elif packet.flags & SYN:
        tcp.signal(s, connection, CLIENT, now, ACK)
        if end.state == OPENING:
            tcp.establish(end, now)
            _act(s, connection, now)
    else:
        tcp.take_acknowledgement(end, packet)
        if packet.serial and tcp.take_segment(end, server, packet) and (end.closed or not packet.flags & FIN):
            tcp.signal(s, connection, CLIENT, now, ACK)
        answered = server.written > server.closed and end.received >= server.written - server.closed
        if answered and s.results[s.connections[connection].request].outcome == PENDING:
            _settle(s, connection, now, SERVED)
            _act(s, connection, now)
        if end.state == OPEN and packet.flags & FIN and not end.closed:
            _settle(s, connection, now, TURNED_AWAY)
            tcp.close(s, connection, CLIENT, now)
        if end.state == OPEN:
            tcp.flush(s, connection, CLIENT, now)
        if end.closed and end.acked == end.written and server.closed and end.received == server.written:
            end.state = GONE


@compiled
def wake(s: State, connection: int, now: float) -> None:
    end = s.ends[connection, CLIENT]
    if end.act <= now:
        _act(s, connection, now)
    elif end.state == OPEN:
        tcp.time_out(s, connection, CLIENT, now)
    else:
        end.tries += 1
        end.retry = tcp.timer(now, tcp.FIRST_RETRY_S * (1 << end.tries))
        tcp.signal(s, connection, CLIENT, now, SYN)
