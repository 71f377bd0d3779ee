"""The links that the model's packets cross, and what those do to them.

A packet's fate on all its links is decided when it is sent. Each link's queue is kept by the senders' clock, which
spares an event for each hop.
"""

import numpy as np

from notation import ETHERNET
from testbed.engine.service.state import NONE, State, compiled
from testbed.plan.site import Site
from testbed.plan.workload import Workload
from topology.paths import SKIPPED
from topology.plan import Conditions
from topology.transit import CAUSES, FULL, cross, severed
from traffic.schedule import noise

_DOWN, _PARTED, _RANDOM, _OVERFLOW = map(CAUSES.index, ("link_down", "partition", "random_loss", "full_queue"))
_ARRIVES, _CUT, _ASTRAY = -2, -3, -4  # in place of a link's direction: the route ends here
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
        paths = np.array([plan.path(client, server), plan.path(server, client)]).transpose(2, 0, 1)
        hops = np.full((*paths.shape[:2], paths.shape[2] + 1), np.array((NONE, _ARRIVES), HOP))
        hops["direction"][..., :-1] = paths
        nodes = hops["node"]
        nodes[:, 0, 0] = nodes[:, 1, -1] = client
        nodes[:, 1, 0] = nodes[:, 0, -1] = server
        nodes[balanced, 0, -3] = nodes[balanced, 1, 2] = self._target[balanced]
        nodes[~np.isin(nodes, self._site.agents)] = NONE
        hops["direction"][forged, 1, 2] = _ASTRAY
        down = plan.along(now.links["loss"] >= 1, client, server) > 0
        hops["direction"][severed(plan, now, client, server, balanced, forged) & ~down, :, 0] = _CUT
        return hops


@compiled
def _draw(s: State) -> float:
    s.counts[0].random += 1
    return noise(s.counts[0].random >> 32, s.counts[0].random & 0xFFFFFFFF)


@compiled
def carry(s: State, route: int, back: int, now: float, size: int) -> tuple[float, int, int]:
    """Returns when the packet arrives, at how many hops it is seen, and why it is lost or else NONE."""
    hops, bits = s.hops[route, back], (size + ETHERNET) * 8
    arrival, longest = now + _HOST_S, 0.0
    for place in range(len(hops)):
        direction = hops[place].direction
        if direction == SKIPPED:
            continue
        if direction == _ARRIVES:
            break
        if direction in (_CUT, _ASTRAY):
            return np.inf, place + 1, _PARTED if direction == _CUT else NONE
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
