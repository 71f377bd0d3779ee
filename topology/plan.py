"""The network as plain data: who has which address, and what lies between two hosts.

Nodes are numbered: hosts, then balancers, then remotes, then sensors. A remote is an address from a recording that
has no namespace of its own; a carrier host sends and receives for it. A sensor is a router or NAT that runs a detector.
Link i is host i's own, link `hosts + s` is subnet s's uplink, and the links between routers come last.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv4Network
from typing import Any

import numpy as np

from notation import SettingError, suggest
from topology.paths import SKIPPED, directions, path_table
from topology.settings import LIVE_PORT, MAX_HOSTS, SUBNET_HOSTS, Direction, Link, Topology
from topology.wan.backbone import ROUTER, Backbone, make_backbone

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
    router: int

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
    links: np.ndarray  # (links, 2) of LINK: upstream and downstream
    # (2, hosts) bit masks: partition k separates the hosts with bit k in row 0 from those with it in row 1
    sides: np.ndarray
    routes: np.ndarray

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
    forwards: dict[int, set[int]] = field(default_factory=dict)  # by hidden node: the ports that its NAT forwards
    sensors: dict[str, int] = field(default_factory=dict)  # nodes
    organisations: dict[str, list[int]] = field(default_factory=dict)  # their hosts
    backbone: Backbone = field(init=False)
    routes: np.ndarray = field(init=False)  # with every link up
    address: np.ndarray = field(init=False)  # by node
    owner: np.ndarray = field(init=False)  # by node: the host whose link it uses (a balancer's first backend)
    subnet: np.ndarray = field(init=False)  # by node: its owner's
    nat: np.ndarray = field(init=False)  # by node: the NAT that hides it, or -1
    router: np.ndarray = field(init=False)  # by node: its subnet's
    links: np.ndarray = field(init=False)  # (links, 2) of LINK
    paths: np.ndarray = field(init=False)  # PATH, by node

    @property
    def hosts(self) -> int:
        return self.subnets[-1].hosts.stop

    def resolve(self, names: Iterable[str], key: str, balancers: bool = False) -> list[int]:
        """The nodes that hosts, groups and subnets (and balancers and sensors, if allowed) stand for, each once."""
        known = dict(self.groups)
        if balancers:
            known |= {name: [balancer.node] for name, balancer in self.balancers.items()}
            known |= {name: [node] for name, node in self.sensors.items()}
        nodes: list[int] = []
        for name in names:
            if name not in known:
                what = "host or balancer" if balancers else "host, group or subnet"
                raise SettingError(key, f'no {what} "{name}"; {suggest(name, known)}')
            nodes += known[name]
        return list(dict.fromkeys(nodes))

    def add_sensors(self, names: Iterable[str]) -> None:
        """Make a node of each router and NAT among those names."""
        for name in names:
            if name in self.sensors:
                continue
            if name in self.nats:
                address, router = self.nats[name], self.router_of_nat(name)
            elif (router := self.backbone.number.get(name, -1)) >= 0:
                address = self.backbone.addresses[router]
            else:
                continue
            self.sensors[name] = len(self.names)
            self.names.append(name)
            for column, value in {"address": address, "router": router, "nat": -1, "owner": 0, "subnet": 0}.items():
                old = getattr(self, column)
                setattr(self, column, np.append(old, old.dtype.type(value)))
        self.paths = path_table(self.owner, self.subnet, self.hosts)

    def router_of_nat(self, name: str) -> int:
        number = list(self.nats).index(name)
        return next(subnet.router for subnet in self.subnets if subnet.nat == number)

    def gateway_of(self, node: int) -> str:
        """The NAT or router that a node's subnet, or a balancer, is attached to."""
        return list(self.nats)[self.nat[node]] if self.nat[node] >= 0 else self.backbone.routers[self.router[node]]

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
            if self.nat[target] >= 0 and sides != {self.nat[target]} and target not in self.forwards:
                problem = f"{name} is hidden behind a NAT, so flows from outside cannot reach it"
                fix = f"forward a port, as in `{self.gateway_of(target)}: {{forward: {{80: {name}}}}}`"
                raise SettingError(key, f"{problem}; {fix}")
            if target >= self.hosts and np.isin(self.subnet[clients], self.subnet[self.servers([target])]).any():
                problem = f"a sender shares a subnet with a backend of {name}, whose answers would bypass it"
                raise SettingError(key, f"{problem}; send from another subnet, or to the backends themselves")

    def check_forwarded(self, clients: Any, target: int, ports: set[int], key: str) -> None:
        """Port 0 stands for flows that have none, or that each draw their own."""
        if not self.hidden(target, clients).any() or not (closed := ports - self.forwards[target]):
            return
        name, nat, port = self.names[target], self.gateway_of(target), min(self.forwards[target])
        if 0 in closed:
            problem = f"these flows have no one TCP or UDP port, and {nat} lets only forwarded ones through to {name}"
            raise SettingError(key, f"{problem}; send TCP or UDP with `port: {port}`")
        problem = f"{nat} does not forward port {min(closed)} to {name}"
        raise SettingError(key, f"{problem}; add it to `topology.nat.{nat}.forward`, or send to `port: {port}`")

    def links_named(self, name: str, key: str) -> list[int]:
        if name == "default":
            return list(range(len(self.links)))
        if name in self.uplinks:
            return [self.hosts + subnet for subnet in self.uplinks[name]]
        known = self.groups | self.backbone.link_names()
        if name not in known:
            raise SettingError(key, f'no link "{name}"; {suggest(name, ["default", *known])}')
        return known[name]

    def path(self, senders: Any, receivers: Any, routes: np.ndarray | None = None) -> np.ndarray:
        """(steps, ...) link directions between nodes, or between arrays of them. Some steps may be SKIPPED."""
        own, up, down, other = directions(self.paths[senders], self.paths[receivers])
        return np.array([own, up, *self._hops(senders, receivers, routes), down, other])

    def along(self, values: np.ndarray, senders: Any, receivers: Any, routes: np.ndarray | None = None) -> np.ndarray:
        """The sum of a (links, 2) value over the links from some nodes to others."""
        by_direction = np.append(values, 0)  # the last is for SKIPPED
        own, up, down, other = (by_direction[d] for d in directions(self.paths[senders], self.paths[receivers]))
        return sum((by_direction[hop] for hop in self._hops(senders, receivers, routes)), own + other + (up + down))

    def _hops(self, senders: Any, receivers: Any, routes: np.ndarray | None) -> Iterable[np.ndarray]:
        if not self.backbone.wan:
            return ()
        routes = self.routes if routes is None else routes
        return self.backbone.hops(routes, self.router[senders], self.router[receivers])

    def unrouted(self, senders: Any, receivers: Any, routes: np.ndarray) -> Any:
        """Whether no way is left between the nodes' routers."""
        start, end = self.router[senders], self.router[receivers]
        return (start != end) & (routes[start, end] == SKIPPED)

    def trip(self, senders: Any, receivers: Any, routes: np.ndarray | None = None) -> np.ndarray:
        """The longest one-way time between nodes on idle links, in either direction."""
        longest = self.links["delay"] + self.links["jitter"]
        there = self.along(longest, senders, receivers, routes)
        if not self.backbone.wan and (longest[:, 0] == longest[:, 1]).all():
            return there
        return np.maximum(there, self.along(longest, receivers, senders, routes))

    def hidden(self, nodes: Any, others: Any) -> Any:
        """Whether a NAT hides each node from the other one."""
        return (self.nat[nodes] >= 0) & (self.nat[nodes] != self.nat[others])

    def public(self, clients: np.ndarray, servers: np.ndarray, forged: np.ndarray | int = 0) -> np.ndarray:
        """The source address that each server sees. A NAT replaces a `forged` one like any other; 0 is none."""
        sent_as = np.where(forged, forged, self.address[clients])
        of_nat = np.array([*self.nats.values(), 0], np.uint32)[self.nat[clients]]
        return np.where(self.hidden(clients, servers), of_nat, sent_as)

    def dialled(self, clients: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The address that each client sends to: its target's, or that of the NAT which forwards to it."""
        return self.public(targets, clients)

    def gossip_port(self, host: int) -> int:
        """The port that a hidden host's NAT forwards to its detector."""
        return LIVE_PORT + 1 + int(np.count_nonzero(self.nat[:host] == self.nat[host]))

    def gossip_endpoint(self, sender: int, receiver: int) -> tuple[str, int]:
        """The address and port at which one host's detector reaches another's."""
        if self.hidden(receiver, sender):
            return dotted(self.nats[self.gateway_of(receiver)]), self.gossip_port(receiver)
        return dotted(self.address[receiver]), LIVE_PORT

    def conditions(self) -> Conditions:
        return Conditions(0.0, self.links.copy(), np.zeros((2, self.hosts), np.int64), self.routes)


def dotted(address: int) -> str:
    return str(IPv4Address(int(address)))


def mac(address: int) -> str:
    return (MAC_PREFIX | int(address)).to_bytes(6).hex(":")


def is_shaped(links: np.ndarray) -> np.ndarray:
    return (links["delay"] > 0) | (links["loss"] > 0) | (links["rate"] < UNLIMITED)


def shape(links: np.ndarray, which: list[int], settings: Link, key: str) -> None:
    """Lay the settings that are given over those links."""
    for ways, own in ((slice(None), settings), (0, settings.upstream), (1, settings.downstream)):
        for name in Direction.model_fields:
            if (value := getattr(own, name, None)) is not None:
                links[name][which, ways] = value
    if (links["jitter"][which] > links["delay"][which]).any():
        raise SettingError(key, "the jitter is larger than the delay; raise the delay or lower the jitter")


def make_plan(
    settings: Topology, recorded: Sequence[Sequence[str]] = (), remotes: Sequence[Sequence[str]] = ()
) -> Plan:
    """`recorded` and `remotes` hold a recording's host names, a list for each /24."""
    plan = Plan()
    plan.backbone = backbone = make_backbone(settings)
    taken = {int(s.cidr.network_address) for s in settings.subnets.values() if s.cidr}
    free = (network for network in _networks("10.1.0.0", 32_000) if network not in taken)
    services = (n for n in (*_networks("203.0.113.0", 1), *_networks("198.18.0.0", 512)) if n not in taken)
    service = next(services)
    plan.nats = {name: service + 1 + number for number, name in enumerate(settings.nat)}
    others = (network + last for network in services for last in range(1, GATEWAY + 1))
    backbone.addresses = [service + GATEWAY, *itertools.islice(others, len(backbone.routers) - 1)]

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
        if looped := [other for other in balancer.backends if other in settings.balancers]:
            raise SettingError(key, f'"{looped[0]}" is a balancer, which could make a loop; name hosts or their group')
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
    plan.router = np.array([subnet.router for subnet in plan.subnets])[plan.subnet]
    for name, placed in plan.balancers.items():
        if len(gateways := sorted({plan.gateway_of(host) for host in placed.backends})) > 1:
            problem = f"some are behind {gateways[0]} and some behind {gateways[1]}, and a balancer stands at one"
            raise SettingError(f"topology.balancers.{name}.backends", f"{problem}; give each place its own")
    _add_forwards(plan, settings)
    _add_links(plan, settings)
    return plan


def _add_forwards(plan: Plan, settings: Topology) -> None:
    for number, (name, nat) in enumerate(settings.nat.items()):
        for port, target in nat.forward.items():
            key = f"topology.nat.{name}.forward.{port}"
            if target in settings.nat:
                raise SettingError(key, f'"{target}" is a NAT, which could make a loop; name a host or balancer')
            node, *others = plan.resolve([target], key, balancers=True)
            if others:
                fix = f"name one, such as {plan.names[node]}, or a balancer over them"
                raise SettingError(key, f"the port would be forwarded to {1 + len(others)} hosts at once; {fix}")
            if plan.nat[node] != number:
                raise SettingError(key, f"{target} is not behind {name}; name a host or balancer that it hides")
            plan.forwards.setdefault(node, set()).add(int(port))


def _add_links(plan: Plan, settings: Topology) -> None:
    """The narrowest name has the last word, and a `wan` link's own settings come after the default."""
    backbone = plan.backbone
    backbone.first_link = plan.hosts + len(plan.subnets)
    plan.links = np.zeros((backbone.first_link + len(backbone.wan), 2), LINK)
    plan.links["rate"], plan.links["queue"] = UNLIMITED, QUEUE_S
    named = {name: plan.links_named(name, f"topology.links.{name}") for name in settings.links}
    if "default" in named:
        shape(plan.links, named.pop("default"), settings.links["default"], "topology.links.default")
    for link, (name, own) in enumerate(backbone.wan.items(), backbone.first_link):
        shape(plan.links, [link], own, f"topology.wan.{name}" if name in settings.wan else "topology.backbone")
    for name in sorted(named, key=lambda name: (-len(named[name]), name in backbone.wan)):
        shape(plan.links, named[name], settings.links[name], f"topology.links.{name}")
    plan.routes = backbone.find_routes(plan.links["delay"], np.zeros(len(plan.links), bool))
    backbone.check_joined(plan.routes, "topology.backbone" if settings.backbone else "topology.routers")


def _networks(first: str, count: int) -> range:
    return range(int(IPv4Address(first)), int(IPv4Address(first)) + (count << 8), 256)


def _add_subnet(plan: Plan, name: str, network: int, hosts: Sequence[str], nat: int = -1, router: int = 0) -> None:
    nodes = range(len(plan.names), len(plan.names) + len(hosts))
    plan.names += hosts
    plan.groups |= {host: [node] for host, node in zip(hosts, nodes, strict=True)} | {name: list(nodes)}
    plan.uplinks[name] = [len(plan.subnets)]
    plan.subnets.append(SubnetPlan(name, network, nodes, nat, router))


def _add_subnets(plan: Plan, settings: Topology, free: Iterator[int]) -> None:
    total = sum(subnet.copies * sum(subnet.hosts.values()) for subnet in settings.subnets.values())
    if total > MAX_HOSTS:
        raise SettingError("topology.subnets", f"{total:,} hosts is over the limit of {MAX_HOSTS:,}")
    routers = {
        name: plan.backbone.router_named(subnet.router, f"topology.subnets.{name}.router")
        for name, subnet in settings.subnets.items()
    }
    hidden: dict[str, int] = {}
    for number, (name, nat) in enumerate(settings.nat.items()):
        for subnet_name in nat.hides:
            key = f"topology.nat.{name}.hides"
            if subnet_name not in settings.subnets:
                raise SettingError(key, f'no subnet "{subnet_name}"; {suggest(subnet_name, settings.subnets)}')
            if hidden.setdefault(subnet_name, number) != number:
                raise SettingError(key, f'another NAT already hides "{subnet_name}"; list it once')
        if len({routers[subnet_name] for subnet_name in nat.hides}) > 1:
            raise SettingError(key, "these subnets are at different routers; give each router a NAT of its own")

    meanings = {"default": "reserved word", ROUTER: "router"}

    def claim(name: str, meaning: str, key: str) -> str:
        if meanings.setdefault(name, meaning) != meaning:
            raise SettingError(key, f'"{name}" would name both a {meanings[name]} and a {meaning}; rename one')
        return name

    for meaning, names, key in (
        ("router", plan.backbone.routers, "topology.routers"),
        ("link", plan.backbone.wan, "topology.wan"),
        ("NAT", settings.nat, "topology.nat"),
        ("balancer", settings.balancers, "topology.balancers"),
    ):
        for name in names:
            claim(name, meaning, f"{key}.{name}")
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
            _add_subnet(plan, own_name, network, hosts, hidden.get(name, -1), routers[name])
        plan.groups[claim(name, "subnet", key)] = list(range(first_host, len(plan.names)))
        plan.uplinks[name] = list(range(first_subnet, len(plan.subnets)))
