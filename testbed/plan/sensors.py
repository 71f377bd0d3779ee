"""What a detector on a router or a NAT sees.

It sees flows as they look outside all NATs and balancers: from the client's public address to the one that the client
dialled. Features tell inbound from outbound, so a sensor has a *home*, as a real one does: a NAT its own address, and a
router the addresses that the scenario's traffic is sent to.
"""

from collections.abc import Iterable

import numpy as np

from topology.plan import Plan


def home_addresses(plan: Plan, served: Iterable[int]) -> dict[int, np.ndarray]:
    """By sensor. `served` are the nodes that traffic is sent to."""
    nodes = [*served]
    nodes += plan.servers(nodes)
    outside = np.unique([plan.nats.get(plan.gateway_of(node), plan.address[node]) for node in nodes])
    return {node: plan.address[[node]] if name in plan.nats else outside for name, node in plan.sensors.items()}


def leaves_home(packets: np.ndarray, home: np.ndarray) -> np.ndarray:
    """Which packets are outgoing. If both ends or neither are at home, the higher address is taken to be."""
    source, destination = np.isin(packets["src"], home), np.isin(packets["dst"], home)
    return np.where(source == destination, packets["src"] > packets["dst"], source)


def passes(plan: Plan, sensor: int, clients: np.ndarray, servers: np.ndarray, routes: np.ndarray) -> np.ndarray:
    """Which flows pass that sensor on the way to their server."""
    if plan.names[sensor] in plan.nats:
        nat = list(plan.nats).index(plan.names[sensor])
        return (plan.nat[clients] == nat) != (plan.nat[servers] == nat)
    start, router = plan.router[clients], plan.router[sensor]
    passed = start == router
    for directions in plan.backbone.hops(routes, start, plan.router[servers]):
        passed |= plan.backbone.leads_to(directions) == router
    behind_one_nat = (plan.nat[clients] >= 0) & (plan.nat[clients] == plan.nat[servers])
    return passed & ~behind_one_nat & (plan.subnet[clients] != plan.subnet[servers])
