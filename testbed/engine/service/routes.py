"""The links that the model's packets cross, and what those do to them.

A packet's fate on all its links is decided when it is sent. Each link's queue is kept by the senders' clock, which
spares an event for each hop.
"""

from typing import Any

import numpy as np

from notation import ETHERNET
from testbed.engine.service.state import NONE, State, compiled
from testbed.plan.site import Site
from testbed.plan.workload import Workload
from topology.links import CAUSES, FULL, cross
from topology.paths import SKIPPED
from topology.plan import Conditions
from topology.transit import severed
from traffic.schedule import noise

_DOWN, _PARTED, _RANDOM, _OVERFLOW = map(CAUSES.index, ("link_down", "partition", "random_loss", "full_queue"))
_ARRIVES, _CUT, _ASTRAY, _UNROUTED = -2, -3, -4, -5  # in place of a link's direction: the route ends here
_HOST_S = 1e-4  # for the kernels to forward a packet, and a program to wake
# A monitored node that sees the packet, or NONE, and then the direction of the link that it crosses next.
HOP = np.dtype([("node", "i4"), ("direction", "i4")])


class Routes:
    """One for each client, target and server that a workload's flows join."""

    def __init__(self, site: Site, workload: Workload) -> None:
        flows, nodes = workload.flows, len(site.plan.names)
        self._site, shape = site, (nodes, nodes, nodes, 2)
        keys = np.ravel_multi_index((flows["client"], flows["target"], flows["server"], workload.forged > 0), shape)
        keys, self.of_flow = np.unique(keys, return_inverse=True)
        self._client, self._target, self._server, self._forged = np.unravel_index(keys, shape)

    def hops(self, now: Conditions) -> np.ndarray:
        """(routes, 2, hops) of HOP: out, then back."""
        plan, balanced, forged = self._site.plan, self._target != self._server, self._forged > 0
        client, server = plan.owner[self._client], plan.owner[self._server]
        out, back = self._way(client, server, now, False), self._way(server, client, now, True)
        hops = np.full((len(client), 2, max(len(out), len(back))), np.array((NONE, SKIPPED), HOP))
        for side, way in enumerate((out, back)):
            for place, (node, direction) in zip([*range(len(way) - 1), -1], way, strict=True):
                hops["node"][:, side, place], hops["direction"][:, side, place] = node, direction
        hops["node"][~np.isin(hops["node"], self._site.agents)] = NONE
        unrouted = plan.unrouted(client, server, now.routes)
        down = unrouted | (plan.along(now.links["loss"] >= 1, client, server, now.routes) > 0)
        hops["direction"][unrouted, :, 2] = _UNROUTED
        hops["direction"][forged, 1, 2] = _ASTRAY
        hops["direction"][severed(plan, now, client, server, balanced, forged) & ~down, :, 0] = _CUT
        return hops

    def _way(self, sender: np.ndarray, receiver: np.ndarray, now: Conditions, back: bool) -> list[tuple[Any, Any]]:
        """The (node, direction) of each hop. A node that adds no link has a hop of its own, which is SKIPPED."""
        plan, balancer = self._site.plan, np.where(self._target != self._server, self._target, NONE)
        own, up, *wan, down, other = plan.path(sender, receiver, now.routes)
        # By router and by NAT: its sensor. The last entry stands for none.
        at_router, at_nat = (
            np.array([*(plan.sensors.get(name, NONE) for name in names), NONE])
            for names in (plan.backbone.routers, plan.nats)
        )
        middle = [(at_router[plan.backbone.leads_to(np.where(d == SKIPPED, d, d ^ 1))], d) for d in wan]
        if plan.sensors:
            routed = (up != SKIPPED) & ((plan.nat[sender] < 0) | (plan.nat[sender] != plan.nat[receiver]))
            middle.insert(0, (np.where(routed, at_nat[plan.nat[sender]], NONE), SKIPPED))
            middle.append((np.where(routed, at_router[plan.router[receiver]], NONE), SKIPPED))
            middle.append((np.where(routed, at_nat[plan.nat[receiver]], NONE), SKIPPED))
        if back and middle:
            middle.insert(0, (balancer, SKIPPED))
            balancer = np.full_like(balancer, NONE)
        return [(sender, own), (NONE, up), *middle, (balancer, down), (NONE, other), (receiver, _ARRIVES)]


@compiled
def _draw(s: State) -> float:
    s.counts[0].random += 1
    return noise(s.counts[0].random >> 32, s.counts[0].random & 0xFFFFFFFF)


@compiled
def carry(s: State, route: int, back: int, now: float, size: int, stop: int) -> tuple[float, int, int]:
    """Returns when the packet arrives, at how many hops it is seen, and why it is lost or else NONE. A filter drops
    it before link direction `stop`, unless that is NONE."""
    hops, bits = s.hops[route, back], (size + ETHERNET) * 8
    arrival, longest = now + _HOST_S, 0.0
    for place in range(len(hops)):
        direction = hops[place].direction
        if direction == SKIPPED:
            continue
        if direction == _ARRIVES:
            break
        if direction in (_CUT, _ASTRAY, _UNROUTED, stop):
            return np.inf, place + 1, _PARTED if direction == _CUT else _DOWN if direction == _UNROUTED else NONE
        link, busy = s.links[direction], s.busy[direction]
        loss_draw, jitter_draw = _draw(s) if link.loss else 0.0, _draw(s) if link.jitter else 0.0
        left = cross(link, busy, now, size + ETHERNET, loss_draw, jitter_draw)
        s.offered[0, direction] += 1
        if left < 0:
            s.offered[1, direction] += left == FULL
            return np.inf, place + 1, _OVERFLOW if left == FULL else _DOWN if link.loss >= 1 else _RANDOM
        s.busy[direction] = left
        unhindered = link.delay + link.jitter * (2 * jitter_draw - 1) + bits / link.rate
        # A burst waits at the slowest link only: its packets reach the others already spread out.
        arrival, longest = arrival + unhindered, max(longest, left - now - unhindered)
    return arrival + longest, len(hops), NONE
