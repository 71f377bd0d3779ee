"""Packets between their two uplinks, in a network with several routers or with detectors on its routers and NATs."""

import heapq

import numpy as np
from numba import njit

from notation import ETHERNET
from topology.links import AT_ROUTER, DOWN, FORGED_DESTINATION, FULL, GONE, count_loss, cross
from topology.paths import SKIPPED
from topology.plan import Conditions, Plan


class WanTransit:
    """Packets go from router to router in order of time, by the routes of the moment.

    `busy` and `counts` are by link direction, and shared with the rest of the packets' way.
    """

    def __init__(
        self, plan: Plan, watched: np.ndarray, busy: np.ndarray, counts: np.ndarray, rng: np.random.Generator
    ) -> None:
        self._plan, self._busy, self._counts, self._rng = plan, busy, counts, rng
        self._at = np.zeros(0, np.int64)  # by row: the router that it has reached, or is on its way to
        # What is watched of routers, NATs and balancers, as nodes or -1. Each ends in a -1, for "none".
        seen = {name: node for name, node in plan.sensors.items() if watched[node]}
        self._router_sensors = np.array([*(seen.get(name, -1) for name in plan.backbone.routers), -1])
        self._nat_sensors = np.array([*(seen.get(name, -1) for name in plan.nats), -1])
        self._balancer_sensors = np.append(np.where(watched, np.arange(len(plan.names)), -1), -1)

    def follow(self, journeys: np.ndarray) -> None:
        """These packets take the next rows."""
        self._at = np.concatenate([self._at, self._plan.router[journeys["sender"]]])

    def keep(self, rows: np.ndarray) -> None:
        self._at = self._at[rows]

    def route(
        self, journeys: np.ndarray, flying: np.ndarray, until: float, now: Conditions, sightings: np.ndarray
    ) -> int:
        """Move the packets that are at routers on to their last one. Returns the number of sightings."""
        plan = self._plan
        return _route(
            journeys, flying, flying["time"].argsort(kind="stable"), self._at, until, now.links.ravel(), now.routes,
            plan.backbone.ends.ravel(), plan.router, plan.nat, self._router_sensors, self._nat_sensors,
            self._balancer_sensors, self._busy, self._counts, sightings, self._rng,
        )  # fmt: skip


@njit(cache=True, nogil=True, error_model="numpy")
def _route(
    journeys: np.ndarray,
    flying: np.ndarray,
    order: np.ndarray,
    at: np.ndarray,
    until: float,
    links: np.ndarray,
    routes: np.ndarray,
    ends: np.ndarray,
    router: np.ndarray,
    nat: np.ndarray,
    router_sensors: np.ndarray,
    nat_sensors: np.ndarray,
    balancer_sensors: np.ndarray,
    busy: np.ndarray,
    counts: np.ndarray,
    sightings: np.ndarray,
    rng: np.random.Generator,
) -> int:
    first_direction, taken, seen = len(links) - len(ends), 0, 0
    arriving = [(np.inf, 0)]  # a heap of (time, place in `flying`), for the packets on links between routers
    while taken < len(order) or len(arriving) > 1:
        if taken < len(order) and flying[order[taken]].time <= arriving[0][0]:
            packet_number = order[taken]
            taken += 1
        else:
            packet_number = heapq.heappop(arriving)[1]
        packet = flying[packet_number]
        j, now, here = journeys[packet.row], packet.time, at[packet.row]
        if now >= until:
            break
        if j.hop != AT_ROUTER:
            continue

        # An answer to a forged address ends at the first router, unless a NAT has replaced that address.
        astray = j.forged == FORGED_DESTINATION and (nat[j.receiver] < 0 or nat[j.receiver] == nat[j.sender])
        last = router[j.sender] if astray else router[j.receiver]
        routed = astray or nat[j.sender] < 0 or nat[j.sender] != nat[j.receiver]  # else it stays behind one NAT
        for node in (
            balancer_sensors[j.balancer] if here == router[j.balancer] else -1,
            nat_sensors[nat[j.sender]] if routed and here == router[j.sender] else -1,
            router_sensors[here] if routed else -1,
            nat_sensors[nat[j.receiver]] if routed and here == last and not astray else -1,
        ):
            if node >= 0:
                sightings[seen].time, sightings[seen].row, sightings[seen].node = now, packet.row, node
                seen += 1
        if here == last:
            continue

        direction = routes[here, last]
        if direction == SKIPPED:
            counts[2, 2 * j.sender] += 1  # there is no link to charge, so the sender's own stands in
            j.hop = GONE + DOWN
            continue
        link = links[direction]
        draws = (rng.random(), rng.random()) if link.loss > 0 or link.jitter > 0 else (0.0, 0.0)
        now = cross(link, busy[direction], now, j.size + ETHERNET, *draws)
        counts[0, direction] += 1
        if now < 0:
            j.hop = count_loss(link, direction, now == FULL, counts)
            continue
        busy[direction] = j.time = packet.time = now
        at[packet.row] = ends[(direction - first_direction) ^ 1]
        heapq.heappush(arriving, (now, packet_number))
    return seen
