"""The `topology` section of a scenario."""

from ipaddress import IPv4Network
from typing import Annotated, Literal

from pydantic import Field, field_validator

from notation import BitsPerSecond, Name, Names, Seconds, Settings, Share

SUBNET_HOSTS = 253  # .1 to .253; the gateway is .254
MAX_HOSTS = 20_000
# RFC 1918 (private), RFC 5737 (documentation) and RFC 2544 (benchmarking).
_RANGES = "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 192.0.2.0/24 198.51.100.0/24 203.0.113.0/24 198.18.0.0/15"


class Subnet(Settings):
    hosts: dict[Name, Annotated[int, Field(ge=1, le=SUBNET_HOSTS)]] = Field(min_length=1)
    """Groups and their sizes: `{web: 6}` makes `web1` to `web6`."""
    cidr: IPv4Network | None = None
    """A /24 in a private, documentation or benchmarking range. By default a free one."""
    copies: int = Field(1, ge=1, le=2000)
    """Repeat the subnet. Its groups span the copies, numbered straight through."""

    @field_validator("cidr")
    @classmethod
    def _is_unroutable(cls, cidr: IPv4Network | None) -> IPv4Network | None:
        if cidr and (cidr.prefixlen != 24 or not any(cidr.subnet_of(IPv4Network(r)) for r in _RANGES.split())):
            raise ValueError(f"{cidr} is not a /24 inside one of {_RANGES}; try 10.1.0.0/24, or leave it out")
        return cidr


class Nat(Settings):
    hides: Names
    """Subnets that reach the rest through one address."""


class Balancer(Settings):
    backends: Names
    """Hosts that serve its address."""
    port: int = Field(80, ge=1, le=60999)
    """Where flows to it are aimed, unless they name a port."""
    policy: Literal["random", "round_robin", "source_hash"] = "random"
    """How each new flow's backend is chosen."""


class Link(Settings):
    """Unless set, a link has no delay, jitter, loss or limit on its rate."""

    delay: Seconds | None = Field(None, le=10)
    """One-way delay."""
    jitter: Seconds | None = Field(None, le=10)
    """The delay varies evenly by this much either way; packets keep their order."""
    loss: Share | None = None
    """Share of packets lost, in each direction."""
    rate: BitsPerSecond | None = None
    """Capacity in each direction, behind a 100 ms queue."""


class Topology(Settings):
    source: Literal["recorded"] | None = Field(None, alias="from")
    """`recorded` builds hosts and /24s from the replayed recording."""
    subnets: dict[Name, Subnet] = {}
    """The /24s, joined by a router."""
    nat: dict[Name, Nat] = Field({}, max_length=100)
    """NAT nodes."""
    balancers: dict[Name, Balancer] = Field({}, max_length=100)
    """Load balancers."""
    links: dict[str, Link] = {}
    """`default` is every link; a subnet names its uplink; a group or host, its own. The narrowest name wins."""
