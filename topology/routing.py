"""The routers' devices and routes, as commands for `ip -batch`."""

from collections import defaultdict

import numpy as np

from topology.paths import SKIPPED
from topology.plan import REMOTE_BASE, REMOTE_PREFIX, Plan, dotted


def lan_device(subnet: int | str) -> str:
    return f"lan{subnet}"


def balancer_device(number: int) -> str:
    return f"lb{number}"


def wan_device(link: int) -> str:
    """At both ends of the link."""
    return f"wan{link}"


def remote_block(number: int) -> str:
    """The addresses of the remotes for which that carrier sends and receives."""
    return f"{dotted(REMOTE_BASE + (number << (32 - REMOTE_PREFIX)))}/{REMOTE_PREFIX}"


def route_changes(plan: Plan, old: np.ndarray, new: np.ndarray) -> dict[str, list[str]]:
    """By router: what turns one table of routes into another. Where no way is left, packets end with no error."""
    changes: dict[str, list[str]] = defaultdict(list)
    backbone, prefixes = plan.backbone, _prefixes(plan)
    for router, destination in np.argwhere(old != new).tolist():
        if (direction := int(new[router, destination])) == SKIPPED:
            lines = [f"route replace blackhole {prefix}" for prefix in prefixes[destination]]
        else:
            way = f"via {dotted(backbone.addresses[backbone.leads_to(direction)])} dev {wan_device(direction // 2)}"
            lines = [f"route replace {prefix} {way} onlink" for prefix in prefixes[destination]]
        changes[backbone.routers[router]] += lines
    return changes


def _prefixes(plan: Plan) -> list[list[str]]:
    """By router: the addresses at it that the rest of the network can reach."""
    prefixes = [[f"{dotted(address)}/32"] for address in plan.backbone.addresses]
    for subnet in plan.subnets:
        if subnet.nat < 0:
            prefixes[subnet.router].append(f"{dotted(subnet.network)}/24")
    for name, public in plan.nats.items():
        prefixes[plan.router_of_nat(name)].append(f"{dotted(public)}/32")
    for balancer in plan.balancers.values():
        if plan.nat[balancer.node] < 0:
            prefixes[plan.router[balancer.node]].append(f"{dotted(plan.address[balancer.node])}/32")
    for number, carrier in enumerate(plan.carriers):
        prefixes[plan.router[carrier]].append(remote_block(number))
    return prefixes
