"""Getting one detector's message of bytes for a window to every peer that runs it, before the deadline.

A message is cut into pieces. Its short first piece goes straight to every peer, and tells the length. Each peer
fetches the others a few at a time, so that links carry no more than they can and their queues stay short for other
detectors. A piece that does not come is fetched again.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from detector.gossip.routes import places
from detector.gossip.wire import FETCH, PIECE, Part, piece_count, piece_span

_BACKOFF = 1.25  # lengthens the time-out whenever a piece that was fetched again had only been slow
_LEAST_TRIES = 4  # time-outs that fit into the time that is left, however much they have been lengthened

Addressed = tuple[int, Part]  # with the receiving agent


class Transfer:
    """`members` are the agents that run the detector. At most `in_flight` pieces are awaited at once."""

    def __init__(self, me: int, members: Sequence[int], in_flight: int, timeout: float) -> None:
        place, self._me = members.index(me), me
        # Every host goes round the ring from its own place, so that no two fetch from the same peer at first.
        self._peers = [*members[place + 1 :], *members[:place]]
        self._rank = {peer: rank for rank, peer in enumerate(self._peers)}
        self._in_flight, self._first_timeout = in_flight, timeout
        self._learnt_timeout = 0.0  # the last that proved too short, lengthened; it fades from window to window
        self._early: dict[int, Part] = {}  # by peer: a first piece that came before our own message was ready
        self.messages: dict[int, bytes] = {}  # by agent: those of this window that are whole
        self.window, self.due = -1, math.inf  # `due` is when `wake` wants to be called

    @property
    def complete(self) -> bool:
        return len(self.messages) > len(self._peers)

    def open(self, window: int, message: bytes, now: float, deadline: float) -> list[Addressed]:
        """Our own message for the window is ready."""
        self.window, self.messages, self._deadline = window, {self._me: message}, deadline
        self._least_timeout = min(self._first_timeout, max((deadline - now) / _LEAST_TRIES, 0.005))
        self._learnt_timeout /= _BACKOFF
        self._timeout = max(self._least_timeout, self._learnt_timeout)
        self._pieces: dict[int, dict[int, bytes]] = {}  # by peer and number
        self._wanted: list[tuple[bool, int, int]] = []  # a heap of (goes last, the peer's rank, number)
        self._awaited: dict[tuple[int, int], float] = {}  # by (peer, number), oldest first: when it was fetched
        self._timeouts: Counter[tuple[int, int]] = Counter()
        self._in_order = 0  # peers before this rank may be fetched from
        self._remind_at = now + self._least_timeout
        first = self._piece(0)
        sends = [(peer, first) for peer in reversed(self._peers)]
        early, self._early = self._early, {}
        for peer, part in early.items():
            sends += self.receive(peer, part, now)
        return sends + self._fetch(now)

    def receive(self, sender: int, part: Part, now: float) -> list[Addressed]:
        if part.window > self.window and part.kind == PIECE:
            self._early[sender] = part
        if part.window != self.window or sender not in self._rank:
            return []
        if part.kind == FETCH:
            count = piece_count(len(self.messages[self._me]))
            return [(sender, self._piece(number)) for number in places(part.mask) if number < count]
        number, count = part.mask.bit_length() - 1, piece_count(part.length)
        if sender not in self._pieces:
            self._pieces[sender] = {}
            for later in range(1, count):
                heapq.heappush(self._wanted, (False, self._rank[sender], later))
        pieces = self._pieces[sender]
        if number and number in pieces:
            self._timeout *= _BACKOFF
            self._learnt_timeout = max(self._learnt_timeout, self._timeout)
        pieces[number] = part.data
        self._awaited.pop((sender, number), None)
        if len(pieces) == count:
            self.messages[sender] = b"".join(pieces[number] for number in sorted(pieces))
        return self._fetch(now)

    def wake(self, now: float) -> list[Addressed]:
        sends = []
        if now >= self._remind_at:
            self._remind_at, self._in_order = now + self._timeout, len(self._peers)
            sends = [(peer, Part(FETCH, self.window, 1)) for peer in self._peers if peer not in self._pieces]
        for peer, number in [piece for piece, fetched in self._awaited.items() if fetched + self._timeout <= now]:
            del self._awaited[peer, number]
            self._timeouts[peer, number] += 1
            # After a second time-out the peer may be dead, and must not keep the others waiting.
            heapq.heappush(self._wanted, (self._timeouts[peer, number] > 1, self._rank[peer], number))
        return sends + self._fetch(now)

    def _fetch(self, now: float) -> list[Addressed]:
        """Ask for more once half of what was awaited has come, and set the timer."""
        while self._in_order < len(self._peers) and self._peers[self._in_order] in self._pieces:
            self._in_order += 1
        masks: dict[int, int] = defaultdict(int)
        if 2 * len(self._awaited) <= self._in_flight and now < self._deadline:
            while self._wanted and self._wanted[0][1] < self._in_order and len(self._awaited) < self._in_flight:
                _, rank, number = heapq.heappop(self._wanted)
                if number not in self._pieces[peer := self._peers[rank]]:
                    self._awaited[peer, number] = now
                    masks[peer] |= 1 << number
        self._timeout = max(min(self._timeout, (self._deadline - now) / _LEAST_TRIES), self._least_timeout)
        due = min(self._remind_at, next(iter(self._awaited.values()), math.inf) + self._timeout)
        self.due = due if due < self._deadline and not self.complete else math.inf
        return [(peer, Part(FETCH, self.window, mask)) for peer, mask in masks.items()]

    def _piece(self, number: int) -> Part:
        message = self.messages[self._me]
        return Part(PIECE, self.window, 1 << number, len(message), message[piece_span(number)])
