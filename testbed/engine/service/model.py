"""The model's loop: a workload's connections to its servers, one stretch of time after another."""

import bisect
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numba import njit

from detector.response.orders import HOST, ORDER
from testbed.engine.service import client, filters, nginx, tcp
from testbed.engine.service.routes import Routes, carry
from testbed.engine.service.state import (
    CLIENT,
    CONNECTION,
    COUNTS,
    END,
    EVENT,
    GONE,
    LISTENER,
    NEVER,
    NONE,
    SERVER,
    State,
    arm,
    compiled,
    pop,
)
from testbed.plan.site import Site
from testbed.plan.workload import Workload
from topology.links import CAUSES, SIGHTING
from topology.transit import current
from traffic.flows import BENIGN, PACKET, PLANNED, SYN
from traffic.servers.requests import no_results

_ROOM = tcp.MOST_WINDOW + 200  # the most packets or timers that one event can cause
_SOURCES = (
    "testbed/engine/service/*.py",
    "traffic/servers/*.py",
    "topology/links.py",
    "traffic/schedule.py",
    "detector/response/orders.py",
)
_BLANK = np.zeros(1, END)
_BLANK[["retry", "act", "armed", "echo"]] = NEVER, NEVER, NEVER, NONE


class ServerModel:
    """Nothing later than `until` has happened when `advance` returns, and all that will is in `state`."""

    def __init__(self, site: Site, workload: Workload, rng: np.random.Generator) -> None:
        self._site, self._workload, self._routes, self._now = site, workload, Routes(site, workload), 0.0
        listeners, counts = np.zeros(len(site.listeners), LISTENER), np.zeros(1, COUNTS)
        listeners["slots"] = [listener.settings.connections for listener in site.listeners]
        listeners["oldest"] = listeners["newest"] = NONE
        counts["random"] = rng.integers(1 << 62)
        self._phase = current(site.timeline, 0)
        links = self._phase.links.ravel()
        self.state = State(
            counts=counts,
            requests=workload.requests,
            results=no_results(len(workload.requests)),
            listeners=listeners,
            connections=np.zeros(0, CONNECTION),
            ends=np.zeros((0, 2), END),
            free=np.zeros(0, np.int32),
            packets=np.zeros(2 * _ROOM, EVENT),
            timers=np.zeros(2 * _ROOM, EVENT),
            links=links,
            busy=np.zeros(len(links)),
            offered=np.zeros((2, len(links)), np.int64),
            hops=self._routes.hops(self._phase),
            lost=np.zeros((2, len(CAUSES)), np.int64),
            planned=np.zeros(0, PLANNED),
            nodes=np.zeros(0, np.int32),
            filters=np.zeros(0, ORDER),
            inbound=np.zeros((0, 2), filters.INBOUND),
            buckets=np.zeros(0),
            filtered=np.zeros(0, bool),
        )
        self.orders: list[tuple] = []  # all that it has been given, by time
        self._obeyed = 0

    def obey(self, orders: np.ndarray) -> None:
        """Each ORDER takes effect at its time, which the model has not passed yet."""
        if not len(self.state.filters):
            inbound, nodes = filters.inbound_table(self._site.plan, self._workload), len(self._site.plan.names)
            self.state = self.state._replace(
                filters=np.zeros(nodes, ORDER), inbound=inbound, buckets=np.zeros(len(inbound))
            )
        for order in orders.tolist():
            bisect.insort(self.orders, order, self._obeyed)

    def advance(self, frames: np.ndarray, until: float) -> np.ndarray:
        """`frames` are the other flows' PLANNED packets before `until`, which share the links. Returns which of them
        a filter drops at a balancer or router."""
        timeline, flows, event = self._site.timeline, self._workload.flows, np.zeros(1, EVENT)
        self.state.counts["seen"], crossed = 0, 0
        self.state = self.state._replace(filtered=np.zeros(len(frames), bool))
        due = self.orders[self._obeyed : bisect.bisect(self.orders, (until,), self._obeyed)]
        changes = {phase.start for phase in timeline} | {time for time, *_ in due}
        for stop in [*sorted(time for time in changes if self._now < time < until), until]:
            if (phase := current(timeline, self._now)) is not self._phase:
                self._phase = phase
                self.state = self.state._replace(links=phase.links.ravel(), hops=self._routes.hops(phase))
            self._take_up_orders()
            done = False
            while not done:
                self._make_room()
                span = self._now, stop
                done, crossed = _compile()(self.state, flows, self._routes.of_flow, frames, crossed, span, event)
            self._now = stop
        return self.state.filtered

    def _take_up_orders(self) -> None:
        s = self.state
        while self._obeyed < len(self.orders) and self.orders[self._obeyed][0] <= self._now:
            _, host, closes_idle, *_ = order = self.orders[self._obeyed]
            s.filters[host] = order
            if closes_idle:
                s.counts["unswept"] = len(s.connections)
            self._obeyed += 1

    def add_seen(self, packets: np.ndarray, flows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """To the PACKETs that monitored nodes saw of the last frames, and the flow of each, this adds those of the
        connections."""
        count = int(self.state.counts["seen"][0])
        planned, sightings = self.state.planned[:count], np.empty(count, SIGHTING)
        sightings["time"], sightings["row"] = planned["time"], np.arange(count)
        sightings["node"] = self.state.nodes[:count]
        own = self._workload.seen(planned, sightings, self._site.plan)
        own["reply"] = False  # which marks a frame that was sent without waiting for its request
        if not len(packets):
            return own, planned["flow"].copy()
        packets = np.concatenate([packets.view(np.uint8), own.view(np.uint8)]).view(PACKET)
        order = packets["time"].argsort(kind="stable")
        return packets.take(order), np.concatenate([flows, planned["flow"]]).take(order)

    def take_counts(self, lost: np.ndarray) -> int:
        """Since the last call: adds the packets that were lost to those counts, and returns how many were sent."""
        sent = int(self.state.counts["sent"][0])
        lost += self.state.lost
        self.state.lost[:] = self.state.counts["sent"] = 0
        return sent

    def congestion(self) -> np.ndarray:
        """As `Transit.congestion`, for all traffic."""
        s = self.state
        queued = np.maximum(0, s.busy - self._now - s.links["delay"] - s.links["jitter"])
        overflow = (queued > 0) * s.offered[1] / np.maximum(s.offered[0], 1)
        s.offered[:] = 0
        return np.array([queued, overflow])

    def _make_room(self) -> None:
        s = self.state
        counts, grown = s.counts[0], {}
        if not counts["free"]:
            old, size = len(s.free), 2 * len(s.free) + 256
            grown["connections"], grown["ends"] = np.resize(s.connections, size), np.resize(s.ends, (size, 2))
            grown["free"], counts["free"] = np.arange(size, dtype=np.int32)[::-1].copy(), size - old
            grown["connections"][old:] = 0
        needs = {name: counts[name] + _ROOM for name in ("packets", "timers")}
        needs |= dict.fromkeys(("planned", "nodes"), counts["seen"] + _ROOM * s.hops.shape[2])
        for name, need in needs.items():
            if len(getattr(s, name)) < need:
                grown[name] = np.resize(getattr(s, name), 2 * need)
        self.state = s._replace(**grown)


@cache
def _compile() -> Callable:
    """Numba renews its cache when a function's own file changes, or what it closes over. This loop spans files."""
    root = Path(__file__).parents[3]
    version = zlib.crc32(b"".join(file.read_bytes() for files in _SOURCES for file in sorted(root.glob(files))))

    @njit(cache=True, nogil=True, _nrt=False)
    def loop(s: State, flows: Any, routes: Any, frames: Any, crossed: int, span: Any, event: Any) -> Any:
        assert version >= 0
        return _loop(s, flows, routes, frames, crossed, span, event)

    return loop


@compiled
def _loop(
    s: State,
    flows: np.ndarray,
    routes: np.ndarray,
    frames: np.ndarray,
    crossed: int,
    span: tuple[float, float],
    event: np.ndarray,
) -> tuple[bool, int]:
    """Returns early, not done, when an array is nearly full; and how many of the `frames` have `crossed`."""
    counts, (since, until) = s.counts[0], span
    while True:
        full = counts.packets + _ROOM > len(s.packets) or counts.timers + _ROOM > len(s.timers)
        if full or not counts.free or counts.seen + _ROOM * s.hops.shape[2] > len(s.planned):
            return False, crossed
        if counts.unswept:
            counts.unswept -= 1
            if filters.is_idle(s, counts.unswept, since):
                nginx.abort(s, counts.unswept, since)
            continue
        start = s.requests[counts.begun].start if counts.begun < len(s.requests) else NEVER
        arrival = s.packets[0].time if counts.packets else NEVER
        now = min(start, arrival, s.timers[0].time if counts.timers else NEVER, until)
        while crossed < len(frames) and frames[crossed].time < now:
            frame = frames[crossed]
            stop = filters.stop_upstream(s, frame.flow, int(frame.back), frame.time, frame.size, False)
            carry(s, routes[frame.flow], int(frame.back), frame.time, frame.size, stop)
            s.filtered[crossed] = stop != NONE
            crossed += 1
        if now == until:
            return True, crossed
        if now == start:
            connection, side = _begin(s, flows, routes), CLIENT
        elif now == arrival:
            event[0] = s.packets[0]
            pop(s.packets, counts.packets)
            counts.packets -= 1
            connection, side = event[0].connection, event[0].to
            _arrive(s, event)
        else:
            connection, side = s.timers[0].connection, s.timers[0].to
            pop(s.timers, counts.timers)
            counts.timers -= 1
            _wake(s, connection, side, now)
        arm(s, connection, side)
        s.connections[connection].events -= 1
        if not s.connections[connection].events:
            s.free[counts.free] = connection
            counts.free += 1


@compiled
def _begin(s: State, flows: np.ndarray, routes: np.ndarray) -> int:
    counts = s.counts[0]
    counts.free -= 1
    connection, request = s.free[counts.free], s.requests[counts.begun]
    c, flow = s.connections[connection], flows[request.flow]
    c.request, c.route, c.seed, c.attack = counts.begun, routes[request.flow], flow.seed, flow.attack > BENIGN
    c.events = 1
    counts.begun += 1
    s.ends[connection, CLIENT] = s.ends[connection, SERVER] = _BLANK[0]
    s.ends[connection, CLIENT].bytes, s.ends[connection, CLIENT].pieces = request.size, request.pieces
    s.ends[connection, SERVER].bytes = request.response
    client.begin(s, connection)
    return connection


@compiled
def _arrive(s: State, event: np.ndarray) -> None:
    p = event[0]
    node = s.hops[s.connections[p.connection].route, 1 - p.to, -1].node
    if node != NONE:
        tcp.see(s, node, p.connection, 1 - p.to, p.time, p.size, p.flags, p.seq, p.ack)
    flow = s.requests[s.connections[p.connection].request].flow
    if filters.drops(s, flow, 1 - p.to, HOST, p.time, p.size, p.flags == SYN):
        return
    if p.to == SERVER:
        nginx.receive(s, p)
    else:
        client.receive(s, p)


@compiled
def _wake(s: State, connection: int, side: int, now: float) -> None:
    end = s.ends[connection, side]
    if now != end.armed:  # an earlier timer has taken its place
        return
    end.armed = NEVER
    if end.state == GONE or min(end.retry, end.act) > now:
        return
    if side == SERVER:
        nginx.wake(s, connection, now)
    else:
        client.wake(s, connection, now)
