"""Links on a virtual clock: when, and whether, each packet arrives."""

import random
from collections import namedtuple
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import njit

from topology.plan import Conditions, Plan

LOST, FULL = -1.0, -2.0
ETHERNET = 14  # header bytes that count against a link's rate
_Link = namedtuple("_Link", "delay jitter loss rate queue")  # far quicker than a NumPy record in plain Python

# A packet under way. `balancer` is the node that it passes, or -1; `hop` counts the stages behind it.
JOURNEY = np.dtype(
    [("time", "f8"), ("sender", "i4"), ("receiver", "i4"), ("balancer", "i4"), ("size", "u2"), ("hop", "u2")]
)
SIGHTING = np.dtype([("time", "f8"), ("row", "i4"), ("node", "i4")])


@njit(cache=True)
def cross(link: Any, busy: float, now: float, size: int, luck: float, wobble: float) -> float:
    """When a frame leaves a link whose last frame leaves at `busy`; or LOST, or FULL.

    This is netem's rule for a link with a rate, and the relay's too. `luck` and `wobble` are draws in [0, 1).
    """
    if luck < link.loss:
        return LOST
    if busy - now > link.delay + link.jitter + link.queue:
        return FULL
    return max(now + link.delay + link.jitter * (2 * wobble - 1), busy) + size * 8 / link.rate


class Transit:
    """Carries a run's packets across the links, one stretch of time after another."""

    def __init__(
        self, plan: Plan, timeline: Sequence[Conditions], watched: Sequence[int], rng: np.random.Generator
    ) -> None:
        self._plan, self._timeline, self._rng = plan, timeline, rng
        self._watched = np.isin(np.arange(len(plan.names)), watched)
        self._busy = np.zeros(2 * len(plan.links))
        self._counts = np.zeros((3, len(self._busy)), np.int64)  # offered, FULL, LOST; by direction
        self._marked = self._counts.copy()
        self._now = 0.0
        self._under_way = np.zeros(0, JOURNEY)

    @property
    def dropped(self) -> int:
        return int(self._counts[1:].sum())

    def advance(self, journeys: np.ndarray, until: float) -> tuple[np.ndarray, np.ndarray]:
        """Take the packets sent before `until`, in order, and return (SIGHTINGs in order, rows under way).

        Rows number the packets that were under way after the last call, followed by `journeys`.
        """
        old = len(self._under_way)
        journeys = np.concatenate([self._under_way.view(np.uint8), journeys.view(np.uint8)]).view(JOURNEY)
        sightings, seen = np.empty(3 * len(journeys), SIGHTING), 0
        flying, row = np.arange(old), old
        changes = [c.start for c in self._timeline if self._now < c.start < until]
        for stop in [*changes, until]:
            now = current(self._timeline, self._now)
            flying, row, seen = _carry(
                journeys, flying, row, stop, now.links, now.sides, self._plan.subnet, self._plan.nat,
                self._watched, self._busy, self._counts, sightings, seen, self._rng.integers(1 << 32),
            )  # fmt: skip
            self._now = stop
        self._under_way = journeys.take(flying)
        return sightings[:seen], flying

    def congestion(self) -> np.ndarray:
        """(2, directions): the seconds queued now, and the share that overflowed since the last call."""
        links = current(self._timeline, self._now).links
        offered, full, _ = self._counts - self._marked
        self._marked = self._counts.copy()
        queued = np.maximum(0, self._busy - self._now - np.repeat(links["delay"] + links["jitter"], 2))
        return np.array([queued, (queued > 0) * full / np.maximum(offered, 1)])


class Courier:
    """Carries single datagrams, which meet the traffic's queues but are too light to add to them."""

    def __init__(self, plan: Plan, timeline: Sequence[Conditions], seed: int) -> None:
        self._plan, self._timeline, self._draw = plan, timeline, random.Random(seed).random
        self._links = {c.start: [_Link(*link) for link in c.links.tolist()] for c in timeline}
        self._paths: dict[tuple[int, int], list[int]] = {}
        self.meet(np.zeros((2, 2 * len(plan.links))))

    def meet(self, congestion: np.ndarray) -> None:
        self._queued, self._overflow = congestion.tolist()

    def arrival(self, sender: int, receiver: int, now: float, size: int) -> float | None:
        conditions = current(self._timeline, now)
        if len(self._timeline) > 1 and _parted.py_func(*conditions.sides[:, sender], *conditions.sides[:, receiver]):
            return None
        if (path := self._paths.get((sender, receiver))) is None:
            path = self._paths[sender, receiver] = self._plan.path(sender, receiver)
        links, draw = self._links[conditions.start], self._draw
        for direction in path:
            if self._overflow[direction] and draw() < self._overflow[direction]:
                return None
            now = cross.py_func(links[direction >> 1], 0.0, now, size + ETHERNET, draw(), draw())
            if now < 0:
                return None
            now += self._queued[direction]
        return now


def current(timeline: Sequence[Conditions], now: float) -> Conditions:
    for conditions in reversed(timeline):
        if conditions.start <= now:
            return conditions
    return timeline[0]


@njit(cache=True)
def _parted(sender_left: int, sender_right: int, receiver_left: int, receiver_right: int) -> bool:
    return (sender_left & receiver_right) | (sender_right & receiver_left) != 0


@njit(cache=True, nogil=True)
def _carry(
    journeys: np.ndarray,
    flying: np.ndarray,
    row: int,
    until: float,
    links: np.ndarray,
    sides: np.ndarray,
    subnet: np.ndarray,
    nat: np.ndarray,
    watched: np.ndarray,
    busy: np.ndarray,
    counts: np.ndarray,
    sightings: np.ndarray,
    seen: int,
    seed: int,
) -> tuple[np.ndarray, int, int]:
    """Stages: 0 the sender's link, 1 its uplink, 2 the receiver's uplink, 3 its link, 4 arrived."""
    np.random.seed(seed)
    hosts = sides.shape[1]
    # A binary heap of the packets under way, in two arrays: twice as quick here as heapq on tuples.
    times, rows, size = np.full(len(journeys) + 2, np.inf), np.empty(len(journeys) + 2, np.int64), len(flying)
    for place in range(size):
        times[place], rows[place] = journeys[flying[place]].time, flying[place]
    while True:
        fresh = journeys[row].time if row < len(journeys) else np.inf
        queued = times[0] <= fresh
        now, which = (times[0], rows[0]) if queued else (fresh, row)
        if now >= until:
            break
        j = journeys[which]
        node = j.sender if j.hop == 0 else j.receiver if j.hop == 4 else j.balancer if j.hop == 2 else -1
        if node >= 0 and watched[node]:
            sighting = sightings[seen]
            sighting.time, sighting.row, sighting.node = now, which, node
            seen += 1
        due = LOST
        if j.hop < 4:
            up, down = hosts + subnet[j.sender], hosts + subnet[j.receiver]
            direction = (2 * j.sender, 2 * up, 2 * down + 1, 2 * j.receiver + 1)[j.hop]
            link = links[direction >> 1]
            luck = np.random.random() if link.loss else 1.0
            wobble = np.random.random() if link.jitter else 0.5
            # A partition is a filter on the bridges, which never see both true addresses of a flow
            # that passes a NAT as well as a balancer.
            disguised = j.balancer >= 0 and nat[j.sender] != nat[j.receiver]
            if (
                j.hop
                or disguised
                or not _parted(sides[0, j.sender], sides[1, j.sender], sides[0, j.receiver], sides[1, j.receiver])
            ):
                due = cross(link, busy[direction], now, j.size + ETHERNET, luck, wobble)
            counts[0, direction] += 1
            if due < 0:
                counts[1 if due == FULL else 2, direction] += 1
            else:
                busy[direction] = j.time = due
                j.hop = 3 if up == down and j.hop == 0 else j.hop + 1
        if queued:
            if due < 0:
                size -= 1
                due, which, times[size] = times[size], rows[size], np.inf
            place, child = 0, 1
            while child < size:
                child += int(times[child + 1] < times[child])
                if times[child] >= due:
                    break
                times[place], rows[place], place, child = times[child], rows[child], child, 2 * child + 1
            if size:
                times[place], rows[place] = due, which
        else:
            row += 1
            if due >= 0:
                place, size = size, size + 1
                while place > 0 and times[(place - 1) >> 1] > due:
                    parent = (place - 1) >> 1
                    times[place], rows[place], place = times[parent], rows[parent], parent
                times[place], rows[place] = due, which
    return rows[:size], row, seen
