"""The `topology` section of a scenario."""

from ipaddress import IPv4Network
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, field_validator

from notation import BitsPerSecond, Name, Names, Seconds, Settings, Share

SUBNET_HOSTS = 253  # .1 to .253; the gateway is .254
MAX_HOSTS, MAX_ROUTERS = 20_000, 1000
LIVE_PORT = 61000  # planned flows use source ports below this; gossip has it, and ordinary sockets the rest
# RFC 1918 (private), RFC 5737 (documentation) and RFC 2544 (benchmarking).
_RANGES = "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 192.0.2.0/24 198.51.100.0/24 203.0.113.0/24 198.18.0.0/15"


class Subnet(Settings):
    hosts: dict[Name, Annotated[int, Field(ge=1, le=SUBNET_HOSTS)]] = Field(min_length=1)
    """Groups and their sizes: `{web: 6}` makes `web1` to `web6`."""
    cidr: IPv4Network | None = None
    """A /24 in a private, documentation or benchmarking range. By default a free one."""
    copies: int = Field(1, ge=1, le=2000)
    """Repeat the subnet. Its groups span the copies, numbered straight through."""
    router: str | None = None
    """The router that its uplink leads to. By default the first."""

    @field_validator("cidr")
    @classmethod
    def _is_unroutable(cls, cidr: IPv4Network | None) -> IPv4Network | None:
        if cidr and (cidr.prefixlen != 24 or not any(cidr.subnet_of(IPv4Network(r)) for r in _RANGES.split())):
            raise ValueError(f"{cidr} is not a /24 inside one of {_RANGES}; try 10.1.0.0/24, or leave it out")
        return cidr


class Nat(Settings):
    hides: Names
    """Subnets that reach the rest through one address."""
    forward: dict[str, str] = Field({}, max_length=1000)
    """By TCP and UDP port of that address: the hidden host or balancer that serves it, on the same port."""

    @field_validator("forward")
    @classmethod
    def _are_ports(cls, forward: dict[str, str]) -> dict[str, str]:
        ports = []
        for port in forward:
            if not port.isdecimal() or not 0 < int(port) < LIVE_PORT:
                raise ValueError(f'"{port}" is not a port from 1 to {LIVE_PORT - 1}; write it as in {{80: web1}}')
            if int(port) in ports:
                raise ValueError(f"port {int(port)} is forwarded twice; keep one, or forward it to a balancer")
            ports.append(int(port))
        return forward


class Balancer(Settings):
    backends: Names
    """Hosts that serve its address."""
    port: int = Field(80, ge=1, le=60999)
    """Where flows to it are aimed, unless they name a port."""
    policy: Literal["random", "round_robin", "source_hash"] = "random"
    """How each new flow's backend is chosen."""


class Direction(Settings):
    """What is set here applies to one direction of a link, and overrides the link's own setting."""

    delay: Seconds | None = Field(None, le=10)
    """One-way delay."""
    jitter: Seconds | None = Field(None, le=10)
    """The delay varies evenly by this much either way; packets keep their order."""
    loss: Share | None = None
    """Share of packets lost, in each direction."""
    rate: BitsPerSecond | None = None
    """Capacity in each direction."""
    queue: Seconds | None = Field(None, gt=0, le=10)
    """The longest that a packet waits for a link with a rate; later ones are dropped. By default 100 ms."""


class Link(Direction):
    """Unless set, a link has no delay, jitter, loss or limit on its rate."""

    upstream: Direction | None = None
    """Towards the router. On a `wan` link, from the first router of `between` to the second."""
    downstream: Direction | None = None
    """The other direction."""


class WanLink(Link):
    between: tuple[str, str]
    """The two routers that it joins."""


class Topology(Settings):
    source: Literal["recorded"] | None = Field(None, alias="from")
    """`recorded` builds hosts and /24s from the replayed recording."""
    routers: list[Name] = Field([], max_length=MAX_ROUTERS)
    """Without these or a `backbone` there is one, called `router`."""
    wan: dict[Name, WanLink] = {}
    """Links between routers. Routes are the shortest by delay, over the links that are up."""
    backbone: Path | None = None
    """A file of routers and links in GraphML, GML or node-link JSON. `routers` and `wan` add to it."""
    subnets: dict[Name, Subnet] = {}
    """The /24s, joined by the routers."""
    nat: dict[Name, Nat] = Field({}, max_length=100)
    """NAT nodes."""
    balancers: dict[Name, Balancer] = Field({}, max_length=100)
    """Load balancers."""
    links: dict[str, Link] = {}
    """`default` is every link; a subnet names its uplink; a group or host, its own; a router, all its `wan` links.
    A `wan` link has its own name. The narrowest name wins."""
