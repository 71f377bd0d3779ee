"""The client that makes every request through a kernel socket, on schedule."""

import heapq
import itertools
import select
import socket
import struct
from collections import namedtuple
from collections.abc import Callable, Iterator
from typing import Any

import httptools
import numpy as np

from traffic.servers.requests import ERROR, PENDING, REQUEST, SERVED, TIMED_OUT, TURNED_AWAY, request_text

_plain: Any = namedtuple("_plain", REQUEST.names or ())  # type: ignore[misc]  # far quicker than a NumPy record
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # SO_LINGER, for no time
_CLOSING_S = 5.0  # for the server to close its side too
_REPORT_S = 0.05


class _Connection:
    """It is the response's parser that calls the `on_` methods."""

    def __init__(self, number: int, request: Any, tcp: socket.socket) -> None:
        self.number, self.request, self.socket = number, request, tcp
        self.connected = self.closing = self.answered = self.ends_at_close = False
        self.outcome, self.written, self.wake = PENDING, 0, 0.0
        self.text = request_text(request.size, request.response)
        self.parser = httptools.HttpResponseParser(self)
        self._has_length = False

    def on_header(self, name: bytes, _: bytes) -> None:
        self._has_length |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        self.ends_at_close = not self._has_length

    def on_message_complete(self) -> None:
        self.answered = self.parser.get_status_code() >= 200  # a lower one is followed by the real answer


class Client:
    """`dial(number)` gives that request's socket, which has begun to connect. `now` is the scenario's clock."""

    def __init__(self, requests: np.ndarray, dial: Callable[[int], socket.socket], now: Callable[[], float]) -> None:
        self._requests, self._dial, self._now = requests, dial, now
        self._poll, self._buffer = select.epoll(), memoryview(bytearray(1 << 18))
        self._open: dict[int, _Connection] = {}  # by descriptor
        self._timers: list[tuple[float, int, _Connection]] = []
        self._serials = itertools.count()
        self._results: list[tuple[float, int, int]] = []

    def run(self, end: float) -> Iterator[tuple[list[tuple[float, int, int]], list[float]]]:
        """Yields, many times a second, the new RESULTs, and how many seconds late each new connection began."""
        numbers = np.flatnonzero(~self._requests["half_open"]).tolist()
        starts, begun = [*self._requests["start"][numbers].tolist(), np.inf], 0
        while (now := self._now()) < end:
            late, report = [], min(now + _REPORT_S, end)
            while (now := self._now()) < report:
                due = min(starts[begun], self._timers[0][0] if self._timers else np.inf, report)
                for descriptor, _ in self._poll.poll(max(due - now, 0)):
                    self._react(self._open[descriptor])
                now = self._now()
                while starts[begun] <= now:
                    late.append(self._now() - starts[begun])
                    self._begin(numbers[begun])
                    begun += 1
                while self._timers and self._timers[0][0] <= now:
                    wake, _, connection = heapq.heappop(self._timers)
                    if wake == connection.wake:
                        self._act(connection)
            yield self._results, late
            self._results = []

    def _begin(self, number: int) -> None:
        connection = _Connection(number, _plain(*self._requests[number].item()), self._dial(number))
        self._open[connection.socket.fileno()] = connection
        self._poll.register(connection.socket, select.EPOLLOUT)
        self._wait(connection, connection.request.gives_up)

    def _react(self, connection: _Connection) -> None:
        """To a socket that has connected, has data, or has ended."""
        try:
            size = connection.socket.recv_into(self._buffer)
        except BlockingIOError:
            size = -1
        except OSError:
            return self._end(connection, TURNED_AWAY)
        if not size:
            return self._end(connection, self._verdict(connection) if connection.ends_at_close else TURNED_AWAY)
        if size > 0 and connection.outcome == PENDING and connection.request.response:
            try:
                connection.parser.feed_data(self._buffer[:size])
            except (httptools.HttpParserError, httptools.HttpParserUpgrade):
                return self._end(connection, ERROR)
            if connection.answered:
                self._settle(connection, self._verdict(connection))
                return self._act(connection)
        if not connection.connected:
            connection.connected = True
            self._poll.modify(connection.socket, select.EPOLLIN)
            self._act(connection)

    @staticmethod
    def _verdict(connection: _Connection) -> int:
        return SERVED if connection.parser.get_status_code() < 400 else ERROR

    def _act(self, connection: _Connection) -> None:
        """Do what is due, and wait for what comes next."""
        request, now = connection.request, self._now()
        waiting = connection.outcome == PENDING and (request.response or not connection.connected)
        if connection.closing or (waiting and now >= request.gives_up):
            return self._end(connection, TIMED_OUT, reset=True)
        try:
            next_piece = self._write(connection, now)
            if next_piece is not None:
                self._wait(connection, next_piece)
            elif waiting:
                self._wait(connection, request.gives_up)
            elif now < request.closes:
                self._wait(connection, request.closes)
            elif request.resets:
                self._end(connection, PENDING, reset=True)
            else:
                connection.closing = True
                connection.socket.shutdown(socket.SHUT_WR)
                self._wait(connection, now + _CLOSING_S)
        except OSError:
            self._end(connection, TURNED_AWAY)

    @staticmethod
    def _write(connection: _Connection, now: float) -> float | None:
        """Send the pieces that are due. Returns when the next one is."""
        request = connection.request
        while connection.written < request.pieces:
            if (due := request.start + connection.written * request.pace) > now:
                return due
            first, last = ((connection.written + n) * request.size // request.pieces for n in (0, 1))
            connection.socket.sendall(connection.text[first:last])
            connection.written += 1
        return None

    def _wait(self, connection: _Connection, until: float) -> None:
        if until != connection.wake:
            connection.wake = until
            heapq.heappush(self._timers, (until, next(self._serials), connection))

    def _settle(self, connection: _Connection, outcome: int) -> None:
        if connection.outcome == PENDING and outcome != PENDING and not connection.closing:
            now = self._now()
            connection.outcome = TIMED_OUT if outcome == SERVED and now > connection.request.gives_up else outcome
            self._results.append((now, connection.number, connection.outcome))

    def _end(self, connection: _Connection, outcome: int, reset: bool = False) -> None:
        self._settle(connection, outcome)
        if reset:
            connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        elif not connection.closing:  # or, if its FIN is lost, the kernel might still hold the port for the next flow
            connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(_CLOSING_S * 1000))
        del self._open[connection.socket.fileno()], connection.parser  # the parser refers back to it
        connection.socket.close()
        connection.wake = -1.0
