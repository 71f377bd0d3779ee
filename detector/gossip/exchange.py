"""Getting each host's message for a window to every peer in its peer group, before the deadline.

The machine deals in masks of whose messages; the transport attaches the values.
"""

import math
import random
from collections.abc import Sequence
from functools import reduce
from operator import or_

from detector.gossip.routes import SHARE, WANT, Send, places, rounds
from detector.settings import Gossip

# Messages leave this long after their peer group takes up a window, so that hosts which share a CPU are all ready.
START_S = 0.02
TICKS = 8  # repair attempts that fit into the deadline


class Exchange:
    """Forwards a round as soon as all that belongs in it has come. On a timer, forwards the rest and asks
    for what is missing. Peers that were silent for a whole window are routed around until heard again.
    """

    def __init__(
        self, me: int, members: Sequence[int], settings: Gossip, capacity: int, seed: int, round_trip: float = 0.0
    ) -> None:
        """`round_trip` is the longest between peers, if the timers are to allow for it."""
        self._round_trip = round_trip
        self._members, self._place, self._fanout = members, members.index(me), settings.fanout
        self._capacity = capacity  # messages in one datagram
        self._random = random.Random(seed)
        self.everyone = (1 << len(members)) - 1
        self.held: dict[int, int] = {}  # by window; a peer's message may come before our own is ready
        self.window, self.down = -1, 0
        self.due = math.inf  # when `wake` wants to be called
        self._last_news = -math.inf
        self._routes: list[dict[int, int]] = []
        self._unsent: list[int] = []

    @property
    def complete(self) -> bool:
        return self.held.get(self.window) == self.everyone

    @property
    def heard(self) -> int:
        """Whose messages for this window it holds."""
        return self.held[self.window]

    def open(self, window: int, now: float, deadline: float) -> list[Send]:
        """Our own message for the window is ready."""
        self.down = self.everyone & ~self.held.get(self.window, self.everyone)
        self.held = {later: mask for later, mask in self.held.items() if later >= window}
        self.held[window] = self.held.get(window, 0) | 1 << self._place
        self.window, self._deadline, self._ticks = window, deadline, 0
        self._routes = rounds(self._place, len(self._members), self._fanout, self.down)
        self._unsent = [reduce(or_, sends.values()) for sends in self._routes]
        self.tick = self._interval(deadline - now)
        self._set_timer(now)
        return self._forward(False)

    def receive(self, sender: int, kind: int, window: int, mask: int, now: float) -> tuple[int, list[Send]]:
        """Returns the mask of messages that are new, and what to send."""
        if window < self.window:
            return 0, []
        held = self.held.get(window, 0)
        if kind == WANT:
            return 0, self._datagrams(sender, window, held & mask)
        self.held[window] = held | mask
        if mask & ~held:
            self._last_news = now
        return mask & ~held, self._forward(False) if window == self.window else []

    def wake(self, now: float) -> list[Send]:
        self._set_timer(now)
        if now - self._last_news < self.tick / 2:
            return []  # messages are slow, not lost, and asking for them would only slow them further
        self._ticks += 1
        sends = self._forward(True)
        if missing := self.everyone & ~self.held[self.window] & ~self.down:
            # Ask one whose message is missing and, if that has not helped, others who may have it.
            asked = {self._random.choice([*places(missing)])}
            others = [*places(self.everyone & ~self.down & ~missing & ~(1 << self._place))]
            asked.update(self._random.sample(others, min(self._ticks - 1, self._fanout - 1, len(others))))
            sends += [(self._members[peer], WANT, self.window, missing) for peer in sorted(asked)]
        return sends

    def _interval(self, left: float) -> float:
        return max(left / TICKS, self._round_trip, 0.005)

    def _set_timer(self, now: float) -> None:
        self.due = now + self.tick if now + self.tick < self._deadline else math.inf

    def _forward(self, impatient: bool) -> list[Send]:
        held, sends = self.held[self.window], []
        for number, unsent in enumerate(self._unsent):
            if unsent & held and (impatient or not unsent & ~held & ~self.down):
                self._unsent[number] &= ~held
                for peer, origins in self._routes[number].items():
                    sends += self._datagrams(self._members[peer], self.window, origins & unsent & held)
        if held == self.everyone:
            self.due = math.inf
        return sends

    def _datagrams(self, receiver: int, window: int, mask: int) -> list[Send]:
        if mask.bit_count() <= self._capacity:
            return [(receiver, SHARE, window, mask)] if mask else []
        bits = [1 << place for place in places(mask)]
        return [
            (receiver, SHARE, window, sum(bits[n : n + self._capacity])) for n in range(0, len(bits), self._capacity)
        ]


class PublishedExchange(Exchange):
    """The published protocol: for log2 N rounds, push all that is held to `fanout` random peers."""

    def __init__(self, me: int, members: Sequence[int], settings: Gossip, capacity: int, seed: int, hop: float) -> None:
        super().__init__(me, members, settings, capacity, seed)
        self._round = 1.25 * hop + 0.001  # a round: just long enough for the last one's datagrams to land

    def open(self, window: int, now: float, deadline: float) -> list[Send]:
        super().open(window, now, deadline)
        return self.wake(now)

    def wake(self, now: float) -> list[Send]:
        self._ticks += 1
        self._set_timer(now)
        if self._ticks >= math.log2(len(self._members)):
            self.due = math.inf
        others = [*places(self.everyone & ~(1 << self._place))]
        peers = self._random.sample(others, min(self._fanout, len(others)))
        held = self.held[self.window]
        return [send for peer in peers for send in self._datagrams(self._members[peer], self.window, held)]

    def _interval(self, left: float) -> float:
        return self._round

    def _forward(self, impatient: bool) -> list[Send]:
        return []
