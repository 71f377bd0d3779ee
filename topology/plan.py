"""The network as plain data: who has which address, and what lies between two hosts.

Nodes are numbered: hosts, then balancers, then remotes. A remote is an address from a recording that has no
namespace of its own; a carrier host sends and receives for it. Link i is host i's own, and link
`hosts + s` is subnet s's uplink.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv4Network
from typing import Any

import numpy as np

from notation import SettingError, suggest
from topology.paths import directions, path_table
from topology.settings import MAX_HOSTS, SUBNET_HOSTS, Link, Topology

LIVE_PORT = 61000  # planned flows use source ports below this; gossip has it, and ordinary sockets the rest
GATEWAY = 254  # the last byte of its address
MAC_PREFIX = 0x0200 << 32  # followed by the IP address
UNLIMITED = 1e12  # bit/s
QUEUE_S = 0.1
CARRIERS = 4
REMOTE_BASE, REMOTE_PREFIX = int(IPv4Address("10.128.0.0")), 11  # one such block for each carrier
FORGED = IPv4Network("240.0.0.0/8")  # for spoofed sources: reserved by RFC 1112, and no subnet can lie in it
LINK = np.dtype([("delay", "f8"), ("jitter", "f8"), ("loss", "f8"), ("rate", "f8"), ("queue", "f8")])


@dataclass(frozen=True)
class SubnetPlan:
    name: str
    network: int
    hosts: range
    nat: int  # -1 if not hidden

    @property
    def gateway(self) -> int:
        return self.network + GATEWAY


@dataclass(frozen=True)
class BalancerPlan:
    node: int
    port: int
    policy: str
    backends: list[int]


@dataclass(frozen=True)
class Conditions:
    """The state of the network from `start` on."""

    start: float
    links: np.ndarray  # LINK
    # (2, hosts) bit masks: partition k separates the hosts with bit k in row 0 from those with it in row 1
    sides: np.ndarray

    @property
    def cuts_something(self) -> bool:
        return bool(self.sides.any() or (self.links["loss"] >= 1).any())


@dataclass
class Plan:
    names: list[str] = field(default_factory=list)
    groups: dict[str, list[int]] = field(default_factory=dict)  # every name that stands for hosts
    uplinks: dict[str, list[int]] = field(default_factory=dict)  # every name that stands for subnets
    subnets: list[SubnetPlan] = field(default_factory=list)
    nats: dict[str, int] = field(default_factory=dict)  # public addresses
    balancers: dict[str, BalancerPlan] = field(default_factory=dict)
    carriers: list[int] = field(default_factory=list)
    router: int = 0
    address: np.ndarray = field(init=False)  # by node
    owner: np.ndarray = field(init=False)  # by node: the host whose link it uses (a balancer's first backend)
    subnet: np.ndarray = field(init=False)  # by node: its owner's
    nat: np.ndarray = field(init=False)  # by node: the NAT that hides it, or -1
    links: np.ndarray = field(init=False)  # LINK
    paths: np.ndarray = field(init=False)  # PATH, by node

    @property
    def hosts(self) -> int:
        return self.subnets[-1].hosts.stop

    def resolve(self, names: Iterable[str], key: str, balancers: bool = False) -> list[int]:
        """The nodes that hosts, groups and subnets (and balancers, if allowed) stand for, each once."""
        known = self.groups | ({name: [b.node] for name, b in self.balancers.items()} if balancers else {})
        nodes: list[int] = []
        for name in names:
            if name not in known:
                what = "host or balancer" if balancers else "host, group or subnet"
                raise SettingError(key, f'no {what} "{name}"; {suggest(name, known)}')
            nodes += known[name]
        return list(dict.fromkeys(nodes))

    def servers(self, targets: Iterable[int]) -> list[int]:
        """The hosts that answer for those hosts and balancers."""
        backends = {balancer.node: balancer.backends for balancer in self.balancers.values()}
        return list(dict.fromkeys(host for target in targets for host in backends.get(target, [target])))

    def check_reach(self, clients: list[int], targets: list[int], key: str) -> None:
        if len(clients) == 1 and clients[0] in targets:
            raise SettingError(key, f"{self.names[clients[0]]} would send to itself; add senders or change targets")
        sides = set(self.nat[clients].tolist())
        for target in targets:
            name = self.names[target]
            if self.nat[target] >= 0 and sides != {self.nat[target]}:
                raise SettingError(key, f"{name} is hidden behind a NAT, so flows from outside cannot reach it")
            if target >= self.hosts and np.isin(self.subnet[clients], self.subnet[self.servers([target])]).any():
                problem = f"a sender shares a subnet with a backend of {name}, whose answers would bypass it"
                raise SettingError(key, f"{problem}; send from another subnet, or to the backends themselves")

    def links_named(self, name: str, key: str) -> list[int]:
        if name == "default":
            return list(range(len(self.links)))
        if name in self.uplinks:
            return [self.hosts + subnet for subnet in self.uplinks[name]]
        if name not in self.groups:
            raise SettingError(key, f'no link "{name}"; {suggest(name, ["default", *self.groups])}')
        return self.groups[name]

    def path(self, senders: Any, receivers: Any) -> np.ndarray:
        """(STAGES, ...) link directions between nodes, or between arrays of them."""
        return np.array(directions(self.paths[senders], self.paths[receivers]))

    def along(self, by_link: np.ndarray, senders: Any, receivers: Any) -> np.ndarray:
        """The sum of a value over the links between nodes."""
        by_direction = np.append(by_link.repeat(2), 0)  # the last is for SKIPPED
        own, up, down, other = (by_direction[d] for d in directions(self.paths[senders], self.paths[receivers]))
        return own + other + (up + down)

    def trip(self, senders: np.ndarray, receivers: np.ndarray) -> np.ndarray:
        """The longest one-way time between nodes on idle links."""
        return self.along(self.links["delay"] + self.links["jitter"], senders, receivers)

    def public(self, clients: np.ndarray, servers: np.ndarray, forged: np.ndarray | int = 0) -> np.ndarray:
        """The source address that each server sees. A NAT replaces a `forged` one like any other; 0 is none."""
        nat = self.nat[clients]
        hidden = (nat >= 0) & (nat != self.nat[servers])
        sent_as = np.where(forged, forged, self.address[clients])
        return np.where(hidden, np.array([*self.nats.values(), 0], np.uint32)[nat], sent_as)

    def conditions(self) -> Conditions:
        return Conditions(0.0, self.links.copy(), np.zeros((2, self.hosts), np.int64))


def dotted(address: int) -> str:
    return str(IPv4Address(int(address)))


def mac(address: int) -> str:
    return (MAC_PREFIX | int(address)).to_bytes(6).hex(":")


def is_shaped(links: np.ndarray) -> np.ndarray:
    return (links["delay"] > 0) | (links["loss"] > 0) | (links["rate"] < UNLIMITED)


def shape(links: np.ndarray, which: list[int], settings: Link, key: str) -> None:
    """Lay the settings that are given over those links."""
    for name in Link.model_fields:
        if (value := getattr(settings, name)) is not None:
            links[name][which] = value
    if (links["jitter"][which] > links["delay"][which]).any():
        raise SettingError(key, "the jitter is larger than the delay; raise the delay or lower the jitter")


def make_plan(
    settings: Topology, recorded: Sequence[Sequence[str]] = (), remotes: Sequence[Sequence[str]] = ()
) -> Plan:
    """`recorded` and `remotes` hold a recording's host names, a list for each /24."""
    plan = Plan()
    taken = {int(s.cidr.network_address) for s in settings.subnets.values() if s.cidr}
    free = (network for network in _networks("10.1.0.0", 32_000) if network not in taken)
    service = next(n for n in (*_networks("203.0.113.0", 1), *_networks("198.18.0.0", 512)) if n not in taken)
    plan.router = service + GATEWAY
    plan.nats = {name: service + 1 + number for number, name in enumerate(settings.nat)}
    for name in (*settings.nat, *settings.balancers):
        if name in ("default", "router") or (name in settings.nat and name in settings.balancers):
            raise SettingError("topology", f'the name "{name}" is taken; choose another')

    _add_subnets(plan, settings, free)
    for names in recorded:
        _add_subnet(plan, f"net{len(plan.subnets) + 1}", next(free), names)
    if remotes:
        _add_subnet(plan, "remote", next(free), [f"remote{n + 1}" for n in range(CARRIERS)])
        plan.carriers = list(plan.subnets[-1].hosts)
    if not plan.subnets:
        raise SettingError("topology", "no hosts; add `subnets: {lan: {hosts: {web: 2}}}` or `from: recorded`")

    address = [s.network + 1 + n for s in plan.subnets for n in range(len(s.hosts))]
    owner = list(range(plan.hosts))
    for name, balancer in settings.balancers.items():
        key = f"topology.balancers.{name}.backends"
        backends = plan.resolve(balancer.backends, key)
        if any(set(backends) & set(other.backends) for other in plan.balancers.values()):
            raise SettingError(key, "a host can serve only one balancer; give each its own backends")
        plan.balancers[name] = BalancerPlan(len(plan.names), balancer.port, balancer.policy, backends)
        plan.names.append(name)
        address.append(service + 100 + len(plan.balancers))
        owner.append(backends[0])
    for number, names in enumerate(remotes):
        block, carrier = divmod(number, CARRIERS)
        network = REMOTE_BASE + (carrier << (32 - REMOTE_PREFIX)) + (block << 8)
        plan.names += names
        address += range(network + 1, network + 1 + len(names))
        owner += [plan.carriers[carrier]] * len(names)
    plan.address, plan.owner = np.array(address, np.uint32), np.array(owner, np.int32)
    plan.subnet = np.repeat(np.arange(len(plan.subnets)), [len(s.hosts) for s in plan.subnets])[plan.owner]
    plan.paths = path_table(plan.owner, plan.subnet, plan.hosts)
    plan.nat = np.array([subnet.nat for subnet in plan.subnets])[plan.subnet]
    for name, placed in plan.balancers.items():
        if (plan.nat[placed.backends] >= 0).any():
            problem = "a backend is hidden behind a NAT, where the balancer cannot reach it; unhide its subnet"
            raise SettingError(f"topology.balancers.{name}.backends", problem)

    plan.links = np.zeros(plan.hosts + len(plan.subnets), LINK)
    plan.links["rate"], plan.links["queue"] = UNLIMITED, QUEUE_S
    named = {name: plan.links_named(name, f"topology.links.{name}") for name in settings.links}
    for name in sorted(named, key=lambda name: -len(named[name])):  # the narrowest name has the last word
        shape(plan.links, named[name], settings.links[name], f"topology.links.{name}")
    return plan


def _networks(first: str, count: int) -> range:
    return range(int(IPv4Address(first)), int(IPv4Address(first)) + (count << 8), 256)


def _add_subnet(plan: Plan, name: str, network: int, hosts: Sequence[str], nat: int = -1) -> None:
    nodes = range(len(plan.names), len(plan.names) + len(hosts))
    plan.names += hosts
    plan.groups |= {host: [node] for host, node in zip(hosts, nodes, strict=True)} | {name: list(nodes)}
    plan.uplinks[name] = [len(plan.subnets)]
    plan.subnets.append(SubnetPlan(name, network, nodes, nat))


def _add_subnets(plan: Plan, settings: Topology, free: Iterator[int]) -> None:
    total = sum(subnet.copies * sum(subnet.hosts.values()) for subnet in settings.subnets.values())
    if total > MAX_HOSTS:
        raise SettingError("topology.subnets", f"{total:,} hosts is over the limit of {MAX_HOSTS:,}")
    hidden: dict[str, int] = {}
    for number, (name, nat) in enumerate(settings.nat.items()):
        for subnet_name in nat.hides:
            key = f"topology.nat.{name}.hides"
            if subnet_name not in settings.subnets:
                raise SettingError(key, f'no subnet "{subnet_name}"; {suggest(subnet_name, settings.subnets)}')
            if hidden.setdefault(subnet_name, number) != number:
                raise SettingError(key, f'another NAT already hides "{subnet_name}"; list it once')

    meanings = dict.fromkeys(["default", "router"], "reserved word")
    meanings |= dict.fromkeys(settings.nat, "NAT") | dict.fromkeys(settings.balancers, "balancer")

    def claim(name: str, meaning: str, key: str) -> str:
        if meanings.setdefault(name, meaning) != meaning:
            raise SettingError(key, f'"{name}" would name both a {meanings[name]} and a {meaning}; rename one')
        return name

    for name, subnet in settings.subnets.items():
        key = f"topology.subnets.{name}"
        if (size := sum(subnet.hosts.values())) > SUBNET_HOSTS:
            raise SettingError(f"{key}.hosts", f"a /24 holds {SUBNET_HOSTS} hosts, not {size}; use `copies`")
        if subnet.cidr and subnet.copies > 1:
            raise SettingError(f"{key}.copies", "copies cannot share one cidr; remove the cidr")
        if subnet.cidr and any(s.network == int(subnet.cidr.network_address) for s in plan.subnets):
            raise SettingError(f"{key}.cidr", f"another subnet already has {subnet.cidr}; choose a free one")
        first_host, first_subnet = len(plan.names), len(plan.subnets)
        for copy in range(subnet.copies):
            hosts: list[str] = []
            for group, count in subnet.hosts.items():
                members = plan.groups.setdefault(claim(group, "group", f"{key}.hosts.{group}"), [])
                for _ in range(count):
                    members.append(len(plan.names) + len(hosts))
                    hosts.append(claim(f"{group}{len(members)}", f"host of {group}", f"{key}.hosts.{group}"))
            network = int(subnet.cidr.network_address) if subnet.cidr else next(free)
            own_name = claim(f"{name}{copy + 1}", f"copy of {name}", key) if subnet.copies > 1 else name
            _add_subnet(plan, own_name, network, hosts, hidden.get(name, -1))
        plan.groups[claim(name, "subnet", key)] = list(range(first_host, len(plan.names)))
        plan.uplinks[name] = list(range(first_subnet, len(plan.subnets)))
