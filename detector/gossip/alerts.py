"""Spreading alerts at once: to every peer by name, and to the rest of the site as news.

A peer group needs to hear only once in each window that the site is under alert, so the cost stays linear when
every host alerts together. The first host of a peer group to know tells one bridge peer in each of a few other
peer groups, and these do the same. Bridges change with every window and every retry, so none is central.

Where a peer group spans organisations, each one's hosts count as a peer group here, so no host's name leaves it.
"""

import math
from collections.abc import Sequence

from detector.gossip.exchange import TICKS
from detector.gossip.routes import ACK, ALERT, CROSS, NEWS, Send, rounds
from detector.settings import Gossip

_TRIES = 6
_REMEMBERED = 4  # windows


class Alerts:
    """`site` lists the agents of each peer group that can be reached from here; ours is number `peer group`."""

    def __init__(
        self, me: int, site: Sequence[Sequence[int]], peer_group: int, settings: Gossip, round_trip: float = 0.0
    ) -> None:
        self._site, self._members, self._place = site, site[peer_group], site[peer_group].index(me)
        self._fanout, self._tick = settings.fanout, max(settings.deadline / TICKS, round_trip)
        self._neighbours = [other for sends in rounds(peer_group, len(site), settings.fanout) for other in sends]
        self._known: dict[tuple[int, int], int] = {}  # (window, kind) -> mask of those who started a rumour
        self._unsent: dict[tuple[int, int], int] = {}
        # (receiver, kind, window) -> (mask, when to try again, tries so far, the peer's place or peer group)
        self._unanswered: dict[tuple[int, int, int], tuple[int, float, int, int]] = {}
        self._quiet_until = -math.inf

    @property
    def due(self) -> float:
        retry = min((entry[1] for entry in self._unanswered.values()), default=math.inf)
        return min(retry, self._quiet_until) if self._unsent else retry

    def alert(self, window: int, now: float) -> list[Send]:
        sends = [] if self._is_aware(window) else self._cross(window, now)
        self._learn(window, ALERT, 1 << self._place)
        return sends + self._forward(now)

    def receive(self, sender: int, kind: int, window: int, mask: int, now: float) -> tuple[int, list[Send]]:
        """Returns the mask of rumours that are new, and what to send."""
        if kind & ACK:
            if entry := self._unanswered.pop(key := (sender, kind - ACK, window), None):
                self._unanswered |= {key: (entry[0] & ~mask, *entry[1:])} if entry[0] & ~mask else {}
            return 0, []
        sends: list[Send] = []
        if kind != CROSS:
            new = self._learn(window, kind, mask)
        elif new := int(not self._is_aware(window)):
            sends = self._cross(window, now)
            self._learn(window, NEWS, 1 << self._place)
        return new, [*sends, *self._forward(now), (sender, kind + ACK, window, mask)]

    def wake(self, now: float) -> list[Send]:
        sends = self._forward(now)
        for key in [key for key, entry in self._unanswered.items() if entry[1] <= now]:
            (_, kind, window), (mask, _, tries, peer) = key, self._unanswered.pop(key)
            if tries < _TRIES:
                sends.append(self._send(peer, kind, window, mask, now, tries))
            if tries == 2 and kind != CROSS:  # the peer may be dead, so do its forwarding too
                for further, origins in self._onward(peer, mask):
                    sends.append(self._send(further, kind, window, origins, now))
        return sends

    def _is_aware(self, window: int) -> bool:
        return (window, ALERT) in self._known or (window, NEWS) in self._known

    def _learn(self, window: int, kind: int, mask: int) -> int:
        if (window, kind) not in self._known:
            self._known = {key: known for key, known in self._known.items() if key[0] > window - _REMEMBERED}
        known = self._known.get((window, kind), 0)
        if new := mask & ~known:
            self._known[window, kind] = known | new
            self._unsent[window, kind] = self._unsent.get((window, kind), 0) | new
        return new

    def _cross(self, window: int, now: float) -> list[Send]:
        return [self._send(peer_group, CROSS, window, 1, now) for peer_group in self._neighbours]

    def _forward(self, now: float) -> list[Send]:
        """The first rumour goes at once; those on its heels wait a tick and share datagrams."""
        if now < self._quiet_until or not self._unsent:
            return []
        unsent, self._unsent, self._quiet_until = self._unsent, {}, now + self._tick
        return [
            self._send(peer, kind, window, origins, now)
            for (window, kind), mask in unsent.items()
            for peer, origins in self._onward(self._place, mask)
        ]

    def _onward(self, place: int, mask: int) -> list[tuple[int, int]]:
        plan = rounds(place, len(self._members), self._fanout)
        return [(peer, origins & mask) for sends in plan for peer, origins in sends.items() if origins & mask]

    def _send(self, peer: int, kind: int, window: int, mask: int, now: float, tries: int = 0) -> Send:
        members, place = (self._site[peer], window + tries) if kind == CROSS else (self._members, peer)
        receiver = members[place % len(members)]
        earlier = self._unanswered.get((receiver, kind, window), (0,))[0]
        self._unanswered[receiver, kind, window] = (earlier | mask, now + 2 * self._tick, tries + 1, peer)
        return receiver, kind, window, mask
