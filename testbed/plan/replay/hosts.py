"""Which node sends for each recorded address: one of its own, or a stand-in among the scenario's."""

import ipaddress
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice

import numpy as np

from notation import SettingError
from testbed.config.scenario import Scenario
from topology.plan import Plan, make_plan
from topology.settings import SUBNET_HOSTS
from traffic.settings import Replay

MOST_MONITORED = 64  # by default
MOST_HOSTS = 200  # past this many addresses, those that are not monitored become remotes
MOST_REMOTE_SUBNETS = 32_000
_NEARLY_ALL, _MANY_PEERS = 0.9, 10  # one host in this share of the flows, with so many servers, was recorded alone


def build_network(scenario: Scenario, addresses: list[str], flows: np.ndarray) -> tuple[Plan, np.ndarray, list[int]]:
    """The plan, the node of each address, and the nodes that are monitored by default."""
    used, watched = np.unique([flows["client"], flows["target"]]), _recorded_hosts(addresses, flows)
    detectors, streams = scenario.detectors, [*scenario.traffic.values(), *scenario.attacks.values()]
    lists = [detectors.hosts, *(c.hosts for c in detectors.run), *(n for s in streams for n in (s.source, s.to))]
    lists += [scenario.pcaps, *(server.hosts for server in scenario.servers.values())]
    real = {addresses[row] for row in (used if len(used) <= MOST_HOSTS else watched)}
    everyone = {addresses[row] for row in used}
    real |= {name for names in lists for name in names or ()} & everyone
    remotes = _by_subnet(everyone - real)
    if len(remotes) > MOST_REMOTE_SUBNETS:
        remotes = _in_groups([name for names in remotes for name in names])
    plan = make_plan(scenario.topology, _by_subnet(real), remotes)
    node_of = {name: node for node, name in enumerate(plan.names)}
    nodes = np.array([node_of.get(address, -1) for address in addresses])
    return plan, nodes, nodes[watched].tolist()


def _recorded_hosts(addresses: list[str], flows: np.ndarray) -> list[int]:
    """Those whose traffic the recording holds. Of an outside party it has only the few flows with one of them.

    On a small network those are its servers. Otherwise they are the fewest hosts that take part in nearly all flows.
    """
    targets = np.unique(flows["target"]).tolist()
    servers = list(islice((row for row in targets if _is_host(addresses[row])), MOST_MONITORED + 1))
    ends = np.array([flows["client"], flows["target"]])
    cover: list[int] = []
    while ends.shape[1] > (1 - _NEARLY_ALL) * len(flows) and len(cover) < MOST_MONITORED:
        cover.append(int(np.bincount(ends.ravel()).argmax()))
        ends = ends[:, (ends != cover[-1]).all(axis=0)]
        if 0 < len(servers) <= MOST_MONITORED and (len(cover) > 1 or len(servers) < _MANY_PEERS):
            return servers
    return [row for row in cover if _is_host(addresses[row])] or servers[:MOST_MONITORED] or cover


def _is_host(name: str) -> bool:
    """Group and broadcast addresses get a node to receive their packets, but no machine has them."""
    address = ipaddress.ip_address(name)
    return not (address.is_multicast or address.is_unspecified or name == "255.255.255.255")


def _by_subnet(names: Iterable[str]) -> list[list[str]]:
    """Hosts that share a /24, or an IPv6 /64."""
    subnets: dict[tuple[int, int], list[tuple[int, str]]] = defaultdict(list)
    for name in names:
        address = ipaddress.ip_address(name)
        subnets[address.version, int(address) >> (8 if address.version == 4 else 64)].append((int(address), name))
    return [group for key in sorted(subnets) for group in _in_groups([name for _, name in sorted(subnets[key])])]


def _in_groups(names: list[str]) -> list[list[str]]:
    return [names[first : first + SUBNET_HOSTS] for first in range(0, len(names), SUBNET_HOSTS)]


def stand_ins(plan: Plan, replay: Replay, key: str, addresses: int, flows: np.ndarray) -> list[np.ndarray]:
    """Deal the recording's clients and servers, busiest first, round the scenario's own hosts."""
    if not replay.source or not replay.to:
        raise SettingError(key, "say which hosts replay it with `from` and `to`, or set `topology.from: recorded`")
    clients, targets = plan.resolve(replay.source, f"{key}.from"), plan.resolve(replay.to, f"{key}.to", balancers=True)
    if set(clients) & set(targets):
        raise SettingError(f"{key}.to", "a host cannot stand in for both clients and servers; keep them apart")
    plan.check_reach(clients, targets, f"{key}.to")
    ranks = [
        np.argsort(-np.bincount(flows[end], minlength=addresses), kind="stable").argsort()
        for end in ("client", "target")
    ]
    return [np.array(nodes)[rank % len(nodes)] for nodes, rank in zip((clients, targets), ranks, strict=True)]
