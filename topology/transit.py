"""Links on a virtual clock: when, and whether, each packet arrives."""

import bisect
import operator
import random
from collections import namedtuple
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import njit

from notation import ETHERNET
from topology.links import (
    AT_ROUTER,
    FILTERED,
    FORGED_DESTINATION,
    FULL,
    GONE,
    JOURNEY,
    PARTED,
    SIGHTING,
    count_loss,
    cross,
)
from topology.paths import SKIPPED, STAGES, directions
from topology.plan import Conditions, Plan
from topology.wan_transit import WanTransit

_directions = njit(inline="always")(directions)
_START = operator.attrgetter("start")
_BLOCK = 64  # rows that are sorted by insertion
_Link = namedtuple("_Link", "delay jitter loss rate queue")  # far quicker than a NumPy record in plain Python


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
        self._draws = np.zeros(0)  # two for each link that a packet may cross; only those used are drawn anew
        self._under_way = np.zeros(0, JOURNEY)
        self._hops = self._under_way["hop"]
        self._wan = None
        if plan.backbone.wan or plan.sensors:
            self._wan = WanTransit(plan, self._watched, self._busy, self._counts, rng)
            self._watched[plan.hosts :] = False

    @property
    def dropped(self) -> int:
        return int(self._counts[1:].sum())

    def losses(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows that were lost in the last `advance`, and the place of each one's cause in CAUSES."""
        rows = np.flatnonzero(self._hops >= GONE)
        return rows, self._hops[rows] - GONE

    def advance(self, journeys: np.ndarray, until: float) -> tuple[np.ndarray, np.ndarray]:
        """Take the packets sent before `until`, in order, and return (SIGHTINGs in order, rows under way).

        Rows number the packets that were under way after the last call, followed by `journeys`.
        """
        if self._wan:
            self._wan.follow(journeys)
        journeys = np.concatenate([self._under_way.view(np.uint8), journeys.view(np.uint8)]).view(JOURNEY)
        changes = [c.start for c in self._timeline if self._now < c.start < until]
        most = (3 + len(self._plan.sensors) * (1 + len(changes))) * len(journeys)
        flying, sightings, seen = np.empty(len(journeys), SIGHTING), np.empty(most, SIGHTING), 0
        flying["time"], flying["row"] = journeys["time"], np.arange(len(journeys))
        if len(self._draws) <= 8 * len(journeys):
            self._draws = self._rng.random(10 * len(journeys) + 1)
        for stop in [*changes, until]:
            flying, more = self._move(journeys, flying, stop, sightings[seen:])
            self._now, seen = stop, seen + more
        self._under_way, self._hops = journeys.take(flying["row"]), journeys["hop"]
        if self._wan:
            self._wan.keep(flying["row"])
        return sightings[:seen], flying["row"]

    def _move(
        self, journeys: np.ndarray, flying: np.ndarray, until: float, sightings: np.ndarray
    ) -> tuple[np.ndarray, int]:
        """While the conditions stay the same. Returns those that are still flying, and the number of sightings."""
        if not self._wan:
            return self._stages(0, STAGES, journeys, flying, until, sightings)
        flying, seen = self._stages(0, AT_ROUTER - 1, journeys, flying, until, sightings)
        seen += self._wan.route(journeys, flying, until, current(self._timeline, self._now), sightings[seen:])
        flying = flying.compress(journeys["hop"][flying["row"]] < GONE)
        flying, more = self._stages(AT_ROUTER, STAGES, journeys, flying, until, sightings[seen:])
        seen += more
        sightings[:seen] = sightings.take(sightings["time"][:seen].argsort(kind="stable"))
        return flying, seen

    def _stages(
        self, first: int, last: int, journeys: np.ndarray, flying: np.ndarray, until: float, sightings: np.ndarray
    ) -> tuple[np.ndarray, int]:
        now = current(self._timeline, self._now)
        left, seen, drawn = _carry(
            first, last, journeys, flying, until, now.links.ravel(), now.sides, self._plan.paths, self._plan.nat,
            self._watched, self._busy, self._counts, sightings, self._draws,
        )  # fmt: skip
        self._rng.random(out=self._draws[:drawn])
        return flying[:left], seen

    def congestion(self) -> np.ndarray:
        """(2, directions): the seconds queued now, and the share that overflowed since the last call."""
        links = current(self._timeline, self._now).links
        offered, full, _ = self._counts - self._marked
        self._marked = self._counts.copy()
        queued = np.maximum(0, self._busy - self._now - (links["delay"] + links["jitter"]).ravel())
        return np.array([queued, (queued > 0) * full / np.maximum(offered, 1)])


class DatagramLinks:
    """Carries single datagrams, which meet the traffic's queues but are too light to add to them."""

    def __init__(self, plan: Plan, timeline: Sequence[Conditions], seed: int) -> None:
        self._plan, self._timeline, self._draw = plan, timeline, random.Random(seed).random
        self._links = {c.start: [_Link(*link) for link in c.links.ravel().tolist()] for c in timeline}
        self._sides = {c.start: c.sides.T.tolist() for c in timeline if c.sides.any()}
        self._paths: dict[tuple[int, int, int], list[int] | None] = {}  # by both ends and the table of routes
        self.meet(np.zeros((2, 2 * len(plan.links))))

    def meet(self, congestion: np.ndarray) -> None:
        self._queued, self._overflow = congestion.tolist()

    def path(self, sender: int, receiver: int, now: float) -> list[int] | None:
        """The link directions between two nodes; None across a partition, or where no route is left."""
        return self._path(sender, receiver, current(self._timeline, now))

    def _path(self, sender: int, receiver: int, conditions: Conditions) -> list[int] | None:
        sides = self._sides and self._sides.get(conditions.start)
        if sides and _parted.py_func(*sides[sender], *sides[receiver]):
            return None
        if (key := (sender, receiver, id(conditions.routes))) not in self._paths:
            path = [d for d in self._plan.path(sender, receiver, conditions.routes).tolist() if d != SKIPPED]
            cut_off = self._plan.backbone.wan and self._plan.unrouted(sender, receiver, conditions.routes)
            self._paths[key] = None if cut_off else path
        return self._paths[key]

    def arrival(self, sender: int, receiver: int, now: float, size: int) -> float | None:
        conditions = current(self._timeline, now)
        if (path := self._path(sender, receiver, conditions)) is None:
            return None
        links, draw = self._links[conditions.start], self._draw
        for direction in path:
            if self._overflow[direction] and draw() < self._overflow[direction]:
                return None
            now = cross.py_func(links[direction], 0.0, now, size + ETHERNET, draw(), draw())
            if now < 0:
                return None
            now += self._queued[direction]
        return now

    def backlog(self, now: float) -> dict[int, float]:
        """By direction: when the last frame leaves of the traffic that is queued now, where that queue will drain."""
        links = self._links[current(self._timeline, now).start]
        queues = enumerate(zip(self._queued, self._overflow, strict=True))
        return {d: now + links[d].delay + queued for d, (queued, overflow) in queues if queued and not overflow}

    def hop(self, direction: int, now: float, size: int, busy: dict[int, float]) -> float | None:
        """When one of many datagrams leaves a link. They queue behind each other and the `backlog`, which `busy`
        keeps track of. On a link that the traffic overflows, its queue stays as it is."""
        link, draw = self._links[current(self._timeline, now).start][direction], self._draw
        if draw() < self._overflow[direction]:
            return None
        left = cross.py_func(link, busy.get(direction, 0.0), now, size + ETHERNET, draw(), draw())
        if left < 0:
            return None
        busy[direction] = left
        return left + self._queued[direction] if self._overflow[direction] else left


def current(timeline: Sequence[Conditions], now: float) -> Conditions:
    return timeline[max(bisect.bisect_right(timeline, now, key=_START) - 1, 0)]


def severed(
    plan: Plan, now: Conditions, clients: np.ndarray, servers: np.ndarray, balanced: np.ndarray, spoofed: np.ndarray
) -> Any:
    """Whether nothing can pass from each client to its server. `balanced` marks those with a balancer between them."""
    one, other = plan.owner[clients], plan.owner[servers]
    parted = _parted.py_func(*now.sides[:, one], *now.sides[:, other])
    parted &= _filtered.py_func(balanced, plan.nat[one], plan.nat[other]) & ~spoofed
    down = plan.along(now.links["loss"] >= 1, clients, servers, now.routes) > 0
    return parted | down | plan.unrouted(clients, servers, now.routes)


@njit(cache=True)
def _parted(sender_left: Any, sender_right: Any, receiver_left: Any, receiver_right: Any) -> Any:
    return (sender_left & receiver_right) | (sender_right & receiver_left) != 0


@njit(cache=True)
def _filtered(balanced: Any, client_nat: Any, server_nat: Any) -> Any:
    """A partition is a filter on the bridges, which never see both true addresses of a flow whose client is hidden
    by a NAT and whose server is hidden too, by a balancer or another NAT."""
    return (client_nat < 0) | (client_nat == server_nat) | (np.logical_not(balanced) & (server_nat < 0))


@njit(cache=True)
def _client_first(nat: np.ndarray, journey: Any) -> tuple[int, int]:
    """The NATs of a packet's two ends. Their order matters only with a balancer, which shares its backends' NAT."""
    sender, receiver = nat[journey.sender], nat[journey.receiver]
    return (receiver, sender) if journey.balancer >= 0 and nat[journey.balancer] == sender else (sender, receiver)


@njit(cache=True, nogil=True, error_model="numpy")
def _carry(
    first: int,
    last: int,
    journeys: np.ndarray,
    flying: np.ndarray,
    until: float,
    links: np.ndarray,
    sides: np.ndarray,
    paths: np.ndarray,
    nat: np.ndarray,
    watched: np.ndarray,
    busy: np.ndarray,
    counts: np.ndarray,
    sightings: np.ndarray,
    draws: np.ndarray,
) -> tuple[int, int, int]:
    """Move the `flying` packets through those stages. Returns how many are left, seen, and numbers drawn.

    A packet past the last stage of its path has arrived. Each direction of a link belongs to one stage, so it meets
    its packets in order of time if the stages are taken one after another.
    """
    size, seen, drawn = len(flying), 0, 0
    spare = np.empty_like(sightings)
    for stage in range(first, last + 1):
        _sort(flying[:size], spare)
        kept, earlier = 0, seen
        for packet in flying[:size]:
            now, row = packet.time, packet.row
            j = journeys[row]
            if j.hop == stage and now < until:
                node = j.sender if stage == 0 else j.receiver if stage == STAGES else j.balancer if stage == 2 else -1
                if node >= 0:
                    sighting = sightings[np.uint32(seen)]
                    sighting.time, sighting.row, sighting.node = now, row, node
                    seen += watched[node]
                astray = j.forged == FORGED_DESTINATION
                if stage == STAGES or (stage == 2 and (astray or j.forged >= FILTERED)):
                    continue
                own, up, down, other = _directions(paths[j.sender], paths[j.receiver])
                if astray:
                    up = paths[j.sender].uplink
                direction = np.uint32(own if stage == 0 else up if stage == 1 else down if stage == 2 else other)
                link = links[direction]
                loss_draw, jitter_draw = draws[np.uint32(drawn)], draws[np.uint32(drawn + (link.loss > 0))]
                drawn += (link.loss > 0) + (link.jitter > 0)
                now = cross(link, busy[direction], now, j.size + ETHERNET, loss_draw, jitter_draw)
                parted = (
                    stage == 0
                    and not j.forged % FILTERED
                    and _parted(sides[0, j.sender], sides[1, j.sender], sides[0, j.receiver], sides[1, j.receiver])
                    and _filtered(j.balancer >= 0, *_client_first(nat, j))
                )
                counts[0, direction] += 1
                if parted:
                    counts[2, direction] += 1
                    j.hop = GONE + PARTED
                    continue
                if now < 0:
                    j.hop = count_loss(link, direction, now == FULL, counts)
                    continue
                busy[direction] = j.time = now
                j.hop = STAGES - 1 if up == SKIPPED and stage == 0 else stage + 1
            packet = flying[np.uint32(kept)]
            packet.time, packet.row = now, row
            kept += 1
        size = kept
        if 0 < earlier < seen:
            _merge(sightings, 0, earlier, seen, spare)
    return size, seen, drawn


@njit(cache=True)
def _sort(items: np.ndarray, spare: np.ndarray) -> None:
    """A stable sort by time: a few passes for packets that links have shuffled a little, and n log n at worst."""
    size, late = len(items), 0
    for place in range(1, size):
        late += items[place].time < items[place - 1].time
    if not late:
        return
    if 16 * late > size:
        _bucket(items, spare)
    for first in range(0, size, _BLOCK):
        block = items[first : first + _BLOCK]
        for place in range(1, len(block)):
            time, row = block[place].time, block[place].row
            if block[place - 1].time > time:
                while place > 0 and block[place - 1].time > time:
                    block[place] = block[place - 1]
                    place -= 1
                block[place].time, block[place].row = time, row
    width = _BLOCK
    while width < size:
        for middle in range(width, size, 2 * width):
            _merge(items, middle - width, middle, min(middle + width, size), spare)
        width *= 2


@njit(cache=True)
def _bucket(items: np.ndarray, spare: np.ndarray) -> None:
    """Put the rows roughly in order, by dealing them into buckets of equal time. No branch here can be mispredicted."""
    buckets, low = 4 * len(items), items[0].time
    scale = buckets / max(items[-1].time - low, 1e-9)
    bucket, starts = np.empty(len(items), np.uint32), np.zeros(buckets + 2, np.uint32)
    for place in range(len(items)):
        bucket[place] = min(max((items[place].time - low) * scale, 0.0), buckets)
        starts[bucket[place] + 1] += 1
        spare[place] = items[place]
    total = 0
    for place in range(len(starts)):
        total += starts[place]
        starts[place] = total
    for place in range(len(items)):
        items[starts[bucket[place]]] = spare[place]
        starts[bucket[place]] += 1


@njit(cache=True)
def _merge(items: np.ndarray, first: int, middle: int, last: int, spare: np.ndarray) -> None:
    """Join two neighbouring runs that are each in order of time, touching only where they overlap."""
    place = middle
    while place > first and items[place - 1].time > items[middle].time:
        place -= 1
        spare[place] = items[place]
    left, right = place, middle
    while left < middle:
        if right < last and items[right].time < spare[left].time:
            items[place] = items[right]
            right += 1
        else:
            items[place] = spare[left]
            left += 1
        place += 1
