"""The plan, built as a Mininet network inside the seal.

Mininet owns the nodes, so its prompt and `pingAll` work. Devices and routes are made with one `ip -batch`
for each namespace, which is far quicker than Mininet's one shell command for each step.
"""

import os
import signal
import socket
import subprocess
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from mininet.link import Intf, Link
from mininet.net import Mininet
from mininet.node import Host

from notation import RunError
from topology import netem, rules, seal
from topology.paths import SKIPPED
from topology.plan import (
    FORGED,
    LIVE_PORT,
    Conditions,
    Plan,
    dotted,
    is_shaped,
    mac,
)
from topology.relay import Relay, open_tap
from topology.routing import balancer_device, lan_device, remote_block, route_changes, wan_device

BRIDGES = ""  # namespaces are known by their node's name; the bridges live in the seal's own
_NO_IPV6 = {"ipv6/conf/default/disable_ipv6": 1}
_NODE = _NO_IPV6 | {
    "ipv4/conf/all/accept_local": 1,  # the router's own probe comes back to it from a balancer
    "ipv4/ip_local_port_range": f"{LIVE_PORT + 1} 65534",  # the kernel logs a range of odd length
    **{f"ipv4/conf/{scope}/{key}": 0 for scope in ("all", "default") for key in ("rp_filter", "send_redirects")},
}


class _Node(Host):
    def startShell(self, mnopts: str | None = None) -> None:
        super().startShell("-d")  # -c would close every possible descriptor, one call each

    def _popen(self, cmd: list[str], **params: Any) -> subprocess.Popen:
        params["close_fds"] = True
        return subprocess.Popen(cmd, **params)


class _MadeIntf(Intf):
    def config(self, **_: Any) -> None:
        """The batch has configured it."""


class _MadeLink(Link):
    @classmethod
    def makeIntfPair(cls, *_: Any, **__: Any) -> None:
        """The batch has made it."""


def has_netem() -> bool:
    seal.require()
    try:
        seal.call(["tc", "-batch", "-"], netem.TRIAL)
    except RunError:
        return False
    return True


class Network:
    """`timeline` holds every state that the links will be put in; they start as the plan has them."""

    def __init__(self, plan: Plan, timeline: Sequence[Conditions] = (), slowdown: float = 1.0, seed: int = 0) -> None:
        seal.require()
        self.plan, self.slowdown = plan, slowdown
        states = np.array([plan.links, *(conditions.links for conditions in timeline)])
        self._shaped = np.flatnonzero(is_shaped(states).any(axis=(0, 2)))
        self.shaping = "none"
        if len(self._shaped):
            self.shaping = "netem" if netem.can_shape(states, slowdown) and has_netem() else "relay"
        self.relay: Relay | None = None
        self._sides, self._routes = plan.conditions().sides, np.full_like(plan.routes, SKIPPED)
        self._scripts: dict[str, list[str]] = defaultdict(list)
        self._applied: dict[str, tuple[float, ...]] = {}
        self._taps: dict[int, list[int]] = defaultdict(list)  # by link

        Mininet.inited = True  # skips fixLimits, which changes sysctls of the whole machine
        self.mininet = Mininet(controller=None, build=False, link=_MadeLink, intf=_MadeIntf)
        self._start_nodes()
        self._wire()
        self._ip(BRIDGES, self._scripts.pop(BRIDGES))
        self._each(lambda name: self._ip(name, self._scripts[name]), list(self._scripts))
        for name, public in plan.nats.items():
            self._nft(name, rules.live_nat(public) + "\n" + rules.live_services(plan, public))
        for name, balancer in plan.balancers.items():
            self._nft(name, rules.live_balancer(plan, balancer))
        if self._taps:
            taps = [tap for link in sorted(self._taps) for tap in self._taps[link]]
            self.relay = Relay(taps, plan.links[self._shaped], seed, catch_up=bool(plan.backbone.wan))
        self.apply(plan.conditions())
        self.mininet.built = True

    def name(self, node: int) -> str:
        """A node's name in Mininet; a recorded address would not do as one."""
        name = self.plan.names[node]
        return name if name[0].isalpha() and ":" not in name and "." not in name else f"h{node + 1}"

    def namespace(self, name: str) -> int:
        return self._namespaces[name]

    @contextmanager
    def inside(self, name: str) -> Iterator[None]:
        seal.join(self._namespaces[name])
        try:
            yield
        finally:
            seal.join(self._namespaces[BRIDGES])

    def wire_socket(self, host: int) -> socket.socket:
        """A socket that puts whole frames on a host's link."""
        with self.inside(self.name(host)):
            wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
            wire.bind(("eth0", 0))
        return wire

    def arm(self, port_maps: np.ndarray, gossiping: Sequence[int] = ()) -> None:
        """Get ready for planned flows: load their port maps, and keep hosts' kernels from answering them.

        The `gossiping` hosts have peers beyond their NAT, which forwards a port to each.
        """
        for number, (name, public) in enumerate(self.plan.nats.items()):
            script = rules.planned_nat(self.plan, public, port_maps)
            if hidden := [host for host in gossiping if self.plan.nat[host] == number]:
                script += "\n" + rules.gossip_nat(self.plan, hidden)
            self._nft(name, script)
        for name, balancer in self.plan.balancers.items():
            self._nft(name, rules.planned_balancer(self.plan, balancer, port_maps))
        mute = [
            f"rule add pref 1 iif eth0 ipproto udp sport {LIVE_PORT} dport {LIVE_PORT} lookup local",
            "rule add pref 2 iif eth0 blackhole",
            "rule add pref 2 iif lo ipproto icmp blackhole",  # or gossip to a dead detector would draw errors
            "rule add pref 3 lookup local",
            "rule del pref 0",
        ]
        self._each(lambda name: self._ip(name, mute), [self.name(host) for host in range(self.plan.hosts)])

    def apply(self, conditions: Conditions) -> None:
        links = conditions.links[self._shaped]
        for column in ("delay", "jitter", "queue"):
            links[column] *= self.slowdown
        links["rate"] /= self.slowdown
        if self.relay:
            self.relay.links[:] = links
        elif len(links):
            devices = [f"{device}{number}" for number in self._shaped for device in ("up", "down")]
            script = [
                netem.commands(device, link)
                for device, link in zip(devices, links.ravel(), strict=True)
                if self._applied.get(device) != link.item()  # setting a link anew refills its policer
            ]
            seal.call(["tc", "-batch", "-"], "".join(script))
            self._applied = dict(zip(devices, links.ravel().tolist(), strict=True))
        if changes := route_changes(self.plan, self._routes, conditions.routes):
            self._each(lambda name: self._ip(name, changes[name]), list(changes))
            self._routes = conditions.routes
        if (conditions.sides != self._sides).any():
            self._nft(BRIDGES, rules.partitions(self.plan, conditions.sides))
            self._sides = conditions.sides

    def stop(self) -> None:
        """End the nodes' shells and the relay. The kernel removes the rest when the seal closes."""
        shells = [node.shell for node in self.mininet.nameToNode.values()]
        for shell in shells:
            shell.kill()
        if self.relay:
            os.kill(self.relay.pid, signal.SIGKILL)
            os.waitpid(self.relay.pid, 0)
        for shell in shells:
            shell.wait()

    def _each(self, step: Callable[[str], Any], names: list[str]) -> list[Any]:
        with ThreadPoolExecutor(2 * (os.cpu_count() or 1)) as threads:  # all ended before anyone forks
            return list(threads.map(step, names))

    def _ip(self, name: str, lines: list[str]) -> None:
        with self.inside(name):
            seal.call(["ip", "-batch", "-"], "\n".join(lines) + "\n")

    def _nft(self, name: str, script: str) -> None:
        with self.inside(name):
            seal.call(["nft", "-f", "-"], script + "\n")

    def _tune(self, name: str, settings: dict[str, Any]) -> None:
        with self.inside(name):
            for key, value in settings.items():
                if (path := Path("/proc/sys/net", key)).exists():  # IPv6 and bridge filtering are optional
                    path.write_text(str(value))

    def _start_nodes(self) -> None:
        plan = self.plan
        hosts = [self.name(host) for host in range(plan.hosts)]
        forwarders = [*plan.backbone.routers, *plan.nats, *plan.balancers]
        bridges = [subnet.name for subnet in plan.subnets]
        names = hosts + forwarders + bridges
        _Node.checkSetup()
        nodes = self._each(lambda name: _Node(name, inNamespace=name not in bridges), names)
        self.mininet.nameToNode = dict(zip(names, nodes, strict=True))
        self.mininet.hosts, self.mininet.switches = nodes[: plan.hosts], nodes[plan.hosts :]
        self._namespaces = {BRIDGES: os.open("/proc/self/ns/net", os.O_RDONLY)}
        self._tune(BRIDGES, _NO_IPV6 | {f"bridge/bridge-nf-call-{t}tables": 0 for t in ("ip", "ip6", "arp")})
        for name in hosts + forwarders:
            self._namespaces[name] = os.open(f"/proc/{self.mininet[name].pid}/ns/net", os.O_RDONLY)
            self._tune(name, _NODE | {"ipv4/ip_forward": int(name in forwarders)})
            self._scripts[name].append("link set lo up")

    def _wire(self) -> None:
        plan, scripts = self.plan, self._scripts
        routers = plan.backbone.routers
        for name, address in zip(routers, plan.backbone.addresses, strict=True):
            scripts[name].append(f"address add {dotted(address)}/32 dev lo")
            scripts[name].append(f"route add blackhole {FORGED}")  # answers to spoofed flows end here, with no error
        for link, ends in enumerate(plan.backbone.ends.tolist(), plan.backbone.first_link):
            self._join_routers(link, ends)
        for number, subnet in enumerate(plan.subnets):
            # The bridge learns each host from the probe, and must not forget a quiet one.
            scripts[BRIDGES].append(f"link add br{number} up type bridge ageing_time 100000000 mcast_snooping 0")
            gateway = plan.gateway_of(subnet.hosts[0])
            addresses = plan.address[subnet.hosts].tolist()
            neighbours = [_neighbour(address, "eth0") for address in [*addresses, subnet.gateway]]
            for place, host in enumerate(subnet.hosts):
                self._plug(host, self.name(host), "eth0", addresses[place], number)
                scripts[self.name(host)] += neighbours[:place] + neighbours[place + 1 :]
                scripts[self.name(host)].append(f"route add default via {dotted(subnet.gateway)}")
            self._plug(plan.hosts + number, gateway, lan_device(number), subnet.gateway, number)
            scripts[gateway] += [_neighbour(address, lan_device(number)) for address in addresses]
        for block, carrier in enumerate(plan.carriers):
            scripts[plan.gateway_of(carrier)].append(
                f"route add {remote_block(block)} via {dotted(plan.address[carrier])}"
            )
        for number, (name, public) in enumerate(plan.nats.items()):
            router = plan.router_of_nat(name)
            self._attach(name, public, routers[router], f"nat{number}", plan.backbone.addresses[router])
        for number, (name, balancer) in enumerate(plan.balancers.items()):
            address, table, gateway = int(plan.address[balancer.node]), 1000 + number, plan.gateway_of(balancer.node)
            next_hop = plan.nats.get(gateway, plan.backbone.addresses[plan.router[balancer.node]])
            self._attach(name, address, gateway, balancer_device(number), next_hop)
            scripts[gateway].append(
                f"route add default via {dotted(address)} dev {balancer_device(number)} onlink table {table}"
            )
            scripts[gateway] += [
                f"rule add pref 100 from {dotted(plan.address[host])} iif {lan_device(plan.subnet[host])} table {table}"
                for host in balancer.backends
            ]

    def _cable(self, link: int, lower: tuple[str, str], upper: tuple[str, str]) -> None:
        """Make the plan's link of that number. Each end is a namespace and a device; upstream leads to `upper`."""
        near, far = (
            f"name {device}" + (f" netns {self.mininet[name].pid}" if name else "") for name, device in (lower, upper)
        )
        if link not in self._shaped:
            self._scripts[BRIDGES].append(f"link add {far} type veth peer {near}")
        elif self.shaping == "relay":
            for name, device in (lower, upper):
                with self.inside(name):
                    self._taps[link].append(open_tap(device))
                self._scripts[name].append(f"link set {device} txqueuelen 30000")
        else:
            # Netem sits on a stretch of its own: on the host's device it would delay and drop packets
            # before the host's capture saw them.
            self._scripts[BRIDGES] += [
                f"link add span{link} up type bridge mcast_snooping 0",
                f"link add down{link} master span{link} up type veth peer {near}",
                f"link add up{link} master span{link} up type veth peer {far}",
            ]

    def _plug(self, link: int, name: str, device: str, address: int, subnet: int) -> None:
        """Join a host or a gateway to a subnet's bridge by the plan's link of that number."""
        port, own = f"port{link}", self._scripts[name]
        if link < self.plan.hosts:
            self._cable(link, (name, device), (BRIDGES, port))
        else:
            self._cable(link, (BRIDGES, port), (name, device))
        if self.shaping == "netem":  # or live TCP would be lost and policed 64 kB at a time
            own.append(f"link set {device} gso_max_segs 1")
        self._scripts[BRIDGES].append(f"link set {port} master br{subnet} up")
        own += [f"link set {device} address {mac(address)} up", f"address add {dotted(address)}/24 dev {device}"]
        self._describe(name, device, address, self.plan.subnets[subnet].name, port)

    def _join_routers(self, link: int, ends: list[int]) -> None:
        backbone, device = self.plan.backbone, wan_device(link)
        names, addresses = [backbone.routers[end] for end in ends], [backbone.addresses[end] for end in ends]
        self._cable(link, (names[0], device), (names[1], device))
        for name, own, other in zip(names, addresses, reversed(addresses), strict=True):
            self._scripts[name] += [f"link set {device} address {mac(own)} up", _neighbour(other, device)]
        self._describe(names[0], device, addresses[0], names[1], device)

    def _attach(self, name: str, address: int, gateway: str, device: str, next_hop: int) -> None:
        """Join a NAT to its router, or a balancer to its router or NAT, with no delay. `device` is the gateway's."""
        near, far = (self.mininet[node].pid for node in (gateway, name))
        self._scripts[BRIDGES].append(f"link add {device} netns {near} type veth peer name eth0 netns {far}")
        self._scripts[gateway] += [
            f"link set {device} address {mac(next_hop)} up",
            f"route add {dotted(address)}/32 dev {device}",
            _neighbour(address, device),
        ]
        self._scripts[name] += [
            f"link set eth0 address {mac(address)} up",
            f"address add {dotted(address)}/32 dev eth0",
            f"route add default via {dotted(next_hop)} dev eth0 onlink",
            _neighbour(next_hop, "eth0"),
        ]
        self._describe(name, "eth0", address, gateway, device)

    def _describe(self, name: str, device: str, address: int, other: str, other_device: str) -> None:
        link = self.mininet.addLink(name, other, intfName1=device, intfName2=other_device, addr1=mac(address))
        link.intf1.ip, link.intf1.prefixLen = dotted(address), 24


def _neighbour(address: int, device: str) -> str:
    """Static ARP: the kernel's limit on learned neighbours cannot be raised from inside the seal."""
    return f"neighbour add {dotted(address)} lladdr {mac(address)} dev {device} nud permanent"
