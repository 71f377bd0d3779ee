"""Which monitored nodes exchange messages. A *peer group* is a set of them that all do, with each other.

A *delegation* is the hosts of one organisation within one peer group. Their agents are numbered in a row.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property

import numpy as np

from detector.settings import Gossip
from notation import SettingError
from testbed.plan.organisations import organisation_numbers
from topology.plan import Plan

_TRIPS_TO_DEADLINE = 8  # a message's own, three round trips for repair, and one to spare
_REPORT_S = 0.0006  # for each report that a host is sent and checks, since emulated hosts share this machine's cores
_MOST_OF_WINDOW = 0.9


def make_peer_groups(plan: Plan, nodes: Sequence[int], settings: Gossip) -> list[list[int]]:
    """An agent on a balancer, router or NAT is alone."""
    organisation = organisation_numbers(plan, nodes)
    reach = _reach(plan, nodes, settings)
    if _is_chosen(settings):
        groups = _grouped(sorted(nodes, key=organisation.__getitem__), reach.__getitem__)
        return [part for group in groups for part in _parts(_grouped(group, organisation.get), settings.neighbours)]
    pool = _pools(plan) if settings.graph == "pool" else {}
    groups = _grouped(nodes, lambda node: (pool.get(node, _subnet(plan, node)), reach[node]))
    if settings.graph == "learned":  # as many whole subnets as fit, since any of their hosts may turn out to be peers
        subnets, groups = groups, []
        for subnet in subnets:
            side = [group for group in groups if reach[group[0]] == reach[subnet[0]]]
            if side and len(side[-1]) + len(subnet) <= settings.neighbours:
                side[-1] += subnet
            else:
                groups.append(subnet)
    return [sample for group in groups for sample in _samples(group, settings.neighbours)]


class Peering:
    """What follows from the peer groups, which are ranges of `agents`."""

    def __init__(self, plan: Plan, agents: np.ndarray, peer_groups: Sequence[range], settings: Gossip) -> None:
        self._plan, self._agents, self._peer_groups, self._settings = plan, agents, peer_groups, settings
        self.organisation = [*organisation_numbers(plan, agents.tolist()).values()]  # by agent
        self.delegations = [  # by peer group
            [range(hosts[0], hosts[-1] + 1) for hosts in _grouped(members, self.organisation.__getitem__)]
            for members in peer_groups
        ]
        self.colleagues = [hosts for hosts in itertools.chain(*self.delegations) for _ in hosts]  # by agent
        reach, regions = _reach(plan, agents.tolist(), settings), defaultdict(list)
        for hosts in itertools.chain(*self.delegations):
            regions[reach[agents[hosts.start]]].append(hosts)
        self._regions = [*regions.values()]
        self.region = [regions[reach[node]] for node in agents]  # by agent: the delegations that its alerts reach

    @property
    def spans_organisations(self) -> bool:
        return any(len(own) > 1 for own in self.delegations)

    @cached_property
    def beyond_nats(self) -> list[int]:
        """The hidden hosts that gossip with others beyond their NAT."""
        hosts = []
        for region in self._regions:
            nodes = self._agents[[*itertools.chain(*region)]]
            if np.ptp(nats := self._plan.nat[nodes]):
                hosts += nodes[nats >= 0].tolist()
        return hosts

    @cached_property
    def longest_trip(self) -> float:
        """One way between peers, if they may be far apart: where they are chosen, or there are several routers."""
        if not _is_chosen(self._settings) and not self._plan.backbone.wan:
            return 0.0
        pairs = (np.meshgrid(self._agents[members], self._agents[members]) for members in self._peer_groups)
        return max(float(self._plan.trip(one, other)[one != other].max(initial=0)) for one, other in pairs)

    def suited(self, window: float) -> Gossip:
        """The settings with a deadline that suits the longest path and the number of reports, unless one was given."""
        reports = sum(len(hosts) * (len(own) - 1) for own in self.delegations for hosts in own)
        needed = max(_TRIPS_TO_DEADLINE * self.longest_trip, _REPORT_S * reports)
        settings, wanted = self._settings, round(min(needed, _MOST_OF_WINDOW * window), 3)
        if "deadline" in settings.model_fields_set or wanted <= settings.deadline:
            return settings
        return settings.model_copy(update={"deadline": wanted})


def _is_chosen(settings: Gossip) -> bool:
    """Peers are picked by who they are, and not by where they are."""
    return isinstance(settings.graph, list) or settings.graph in ("all", "organisation")


def _reach(plan: Plan, nodes: Sequence[int], settings: Gossip) -> dict[int, Hashable]:
    """By node: a key that it shares with all that it may ever send to."""
    organisation, hosts = organisation_numbers(plan, nodes), [node for node in nodes if node < plan.hosts]
    reach: dict[int, Hashable] = {node: plan.names[node] for node in nodes}
    if isinstance(settings.graph, list):
        reach |= _listed(plan, hosts, settings.graph)
    elif settings.graph == "all":
        reach |= dict.fromkeys(hosts, 0)
    elif settings.graph == "organisation":
        if not plan.organisations:
            raise SettingError("gossip.graph", "the scenario has no `organisations`; add them, or use `subnet`")
        reach |= {host: organisation[host] for host in hosts}
    else:
        reach |= {host: (organisation[host], plan.nat[host]) for host in hosts}
    return reach


def _listed(plan: Plan, hosts: Sequence[int], lists: Sequence[Sequence[str]]) -> dict[int, Hashable]:
    numbers: dict[int, Hashable] = {}
    for number, names in enumerate(lists):
        key = f"gossip.graph.{number}"
        listed = set(plan.resolve(names, key)) & set(hosts)
        if len(listed) < 2:
            problem = f"this list has {len(listed)} of the monitored hosts, and a peer group needs two"
            raise SettingError(key, f"{problem}; write each group as a list, as in [[web1, web2], [web3, web4]]")
        for host in sorted(listed):
            if numbers.setdefault(host, number) != number:
                raise SettingError(key, f"{plan.names[host]} is in an earlier list too; keep it in one")
    return numbers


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


def _parts(organisations: list[list[int]], most: int) -> list[list[int]]:
    """The fewest peer groups of about equal size. An organisation stays whole, unless it is too large by itself."""
    delegations = [sample for hosts in organisations for sample in _samples(hosts, most)]
    count = math.ceil(sum(map(len, delegations)) / most)
    while True:
        parts: list[list[int]] = [[] for _ in range(count)]
        for hosts in sorted(delegations, key=len, reverse=True):
            min(parts, key=len).extend(hosts)
        if max(map(len, parts)) <= most:
            return parts
        count += 1
