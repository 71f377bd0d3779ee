"""Which monitored nodes exchange messages. A *peer group* is a set of them that all do, with each other."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from detector.settings import Gossip
from topology.plan import Plan


def make_peer_groups(plan: Plan, nodes: Sequence[int], settings: Gossip) -> list[list[int]]:
    """A peer group never spans a NAT, and an agent on a balancer is alone."""
    pool = _pools(plan) if settings.graph == "pool" else {}
    groups = _grouped(nodes, lambda node: (pool.get(node, _subnet(plan, node)), plan.nat[node]))
    if settings.graph == "learned":  # as many whole subnets as fit, since any of their hosts may turn out to be peers
        subnets, groups = groups, []
        for subnet in subnets:
            side = [g for g in groups if max(g[0], subnet[0]) < plan.hosts and plan.nat[g[0]] == plan.nat[subnet[0]]]
            if side and len(side[-1]) + len(subnet) <= settings.neighbours:
                side[-1] += subnet
            else:
                groups.append(subnet)
    return [sample for group in groups for sample in _samples(group, settings.neighbours)]


def _subnet(plan: Plan, node: int) -> Hashable:
    return int(plan.subnet[node]) if node < plan.hosts else plan.names[node]


def _pools(plan: Plan) -> dict[int, Hashable]:
    """By backend: the first balancer that it serves and whose backends lie in several subnets."""
    spread = [b for b in plan.balancers.values() if len(set(plan.subnet[b.backends].tolist())) > 1]
    return {host: ("pool", balancer.node) for balancer in reversed(spread) for host in balancer.backends}


def _grouped(nodes: Iterable[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    groups = defaultdict(list)
    for node in nodes:
        groups[key(node)].append(node)
    return list(groups.values())


def _samples(group: list[int], most: int) -> list[list[int]]:
    """Every k-th host, so that each sample holds its share of each kind of host."""
    count = math.ceil(len(group) / most)
    return [group[first::count] for first in range(count)]
