"""The nftables rule sets of NAT nodes, balancers and partitions, as text.

Live rules track connections and serve ordinary sockets. Planned rules run before them, and rewrite the
run's own flows by their port map's port alone.

The rules suit nftables 1.0.2, which Ubuntu 22.04 has. Before 1.0.3, words such as `in` and `echo` cannot be names,
and `icmp id` cannot be part of a key. So a ping's id is copied into the packet's mark, which can.
"""

from collections.abc import Iterable

import numpy as np

from topology.plan import FORGED, LIVE_PORT, BalancerPlan, Plan, dotted
from topology.port_maps import source_hash, sources
from topology.routing import lan_device

_ICMP = "icmp type { echo-request, echo-reply }"
_PORTED = "meta l4proto != icmp"
_MARK_PING = f"{_ICMP} meta mark set icmp id map @marks"


def live_nat(public: int) -> str:
    return f"""table ip live {{
        chain outbound {{ type nat hook postrouting priority srcnat
            oifname eth0 meta l4proto {{ tcp, udp }} snat to {dotted(public)}:{LIVE_PORT + 1}-65535
            oifname eth0 snat to {dotted(public)}
        }}
    }}"""


def live_services(plan: Plan, public: int) -> str:
    """More rules for a NAT, if it forwards ports or hides balancers.

    What a balancer's backends send passes the NAT twice, before the balancer and after. Only the last is tracked.
    """
    hidden = [b for b in plan.balancers.values() if plan.nats.get(plan.gateway_of(b.node)) == public]
    backends = [dotted(plan.address[host]) for balancer in hidden for host in balancer.backends]
    forwards = [
        f"iifname eth0 meta l4proto {{ tcp, udp }} th dport {port} dnat to {address}"
        for port, address in _forwards(plan, public)
    ]
    if not backends and not forwards:
        return ""
    return f"""table ip live {{
        set backends {{ typeof ip saddr; {_elements(backends)} }}
        chain first {{ type filter hook prerouting priority raw
            iifname "{lan_device("*")}" ip saddr @backends notrack
        }}
        chain inbound {{ type nat hook prerouting priority dstnat
            {"; ".join(forwards)}
        }}
    }}"""


def live_balancer(plan: Plan, balancer: BalancerPlan) -> str:
    backends = [dotted(plan.address[host]) for host in balancer.backends]
    if balancer.policy == "source_hash":
        addresses = [*plan.address[: plan.hosts], *plan.nats.values(), *plan.backbone.addresses]
        choice = "ip saddr map " + _set(f"{dotted(s)} : {backends[source_hash(s) % len(backends)]}" for s in addresses)
    else:
        counter = "inc" if balancer.policy == "round_robin" else "random"
        choice = f"numgen {counter} mod {len(backends)} map " + _set(f"{n} : {b}" for n, b in enumerate(backends))
    return f"""table ip live {{
        chain inbound {{ type nat hook prerouting priority dstnat
            ip daddr {dotted(plan.address[balancer.node])} meta l4proto {{ tcp, udp }} dnat to {choice}
        }}
    }}"""


def planned_nat(plan: Plan, public: int, port_maps: np.ndarray) -> str:
    """The answer to a spoofed flow gets a forged address back, and so goes out to the router, which drops it."""
    port_maps, text = port_maps[sources(plan, port_maps) == public], _addresses(plan)
    dialled = plan.dialled(port_maps["client"], port_maps["target"]).tolist()
    spelled = {address: dotted(address) for address in set(dialled)}
    owners = [
        f"{spelled[address]} . {port} : {FORGED[0] if spoofed else text[client]}"
        for address, (client, _, _, port, spoofed) in zip(dialled, port_maps.tolist(), strict=True)
    ]
    forwards = [f"{port} : {address}" for port, address in _forwards(plan, public)]
    return f"""table ip planned {{
        map owner {{ typeof ip saddr . th dport : ip daddr; {_elements(owners)} }}
        map pinger {{ typeof ip saddr . meta mark : ip daddr; {_elements(owners)} }}
        map forwarded {{ typeof th dport : ip daddr; {_elements(forwards)} }}
        {_marks(port_maps)}
        chain inbound {{ type filter hook prerouting priority raw
            {_MARK_PING}
            iifname eth0 {_PORTED} ip daddr set th dport map @forwarded notrack
            iifname eth0 {_PORTED} ip daddr set ip saddr . th dport map @owner notrack
            iifname eth0 {_ICMP} ip daddr set ip saddr . meta mark map @pinger notrack
            iifname != eth0 {_PORTED} th sport < {LIVE_PORT} notrack
            iifname != eth0 {_ICMP} notrack
        }}
        chain outbound {{ type filter hook postrouting priority 0
            oifname eth0 ct state untracked ip saddr set {dotted(public)}
        }}
    }}"""


def gossip_nat(plan: Plan, hosts: Iterable[int]) -> str:
    """More rules for a NAT: the detectors on those hosts send from its address, and each gets a port of it."""
    forwards = [f"{plan.gossip_port(host)} : {dotted(plan.address[host])}" for host in hosts]
    return f"""table ip planned {{
        map detector {{ typeof udp dport : ip daddr; {_elements(forwards)} }}
        chain inbound {{
            iifname eth0 udp sport {LIVE_PORT} ip daddr set udp dport map @detector udp dport set {LIVE_PORT} notrack
            iifname != eth0 udp sport {LIVE_PORT} notrack
        }}
    }}"""


def planned_balancer(plan: Plan, balancer: BalancerPlan, port_maps: np.ndarray) -> str:
    """All that backends send through the router passes here; only answers on the balancer's port maps change."""
    port_maps = port_maps[port_maps["target"] == balancer.node]
    text, own = _addresses(plan), dotted(plan.address[balancer.node])
    forged = sources(plan, port_maps) == int(FORGED[0])
    seen, ends = sources(plan, port_maps[~forged]).tolist(), port_maps[~forged][["port", "server"]].tolist()
    spelled = {source: dotted(source) for source in set(seen)}
    rows = [(spelled[source], port, text[server]) for source, (port, server) in zip(seen, ends, strict=True)]
    backends = _elements([f"{source} . {port} : {server}" for source, port, server in rows])
    answers = _elements([f"{source} . {port} . {server}" for source, port, server in rows])
    rules = f"""table ip planned {{
        map backend {{ typeof ip saddr . th sport : ip daddr; {backends} }}
        map pinged {{ typeof ip saddr . meta mark : ip daddr; {backends} }}
        set answer {{ typeof ip daddr . th dport . ip saddr; {answers} }}
        set echoed {{ typeof ip daddr . meta mark . ip saddr; {answers} }}
        {_marks(port_maps)}
        chain inbound {{ type filter hook prerouting priority raw
            {_MARK_PING}
            ip daddr {own} {_PORTED} ip daddr set ip saddr . th sport map @backend notrack accept
            ip daddr {own} {_ICMP} ip daddr set ip saddr . meta mark map @pinged notrack accept
            ip daddr != {own} {_PORTED} th dport < {LIVE_PORT} notrack
            {_ICMP} notrack
        }}
        chain outbound {{ type filter hook postrouting priority 0
            {_PORTED} ip daddr . th dport . ip saddr @answer ip saddr set {own}
            {_ICMP} ip daddr . meta mark . ip saddr @echoed ip saddr set {own}
        }}
    }}"""
    return f"{rules}\n{_forged_sources(own, port_maps[forged], text)}" if forged.any() else rules


def _forged_sources(own: str, port_maps: np.ndarray, text: list[str]) -> str:
    """More rules for a balancer. Every such flow has another address, so the port alone names its backend."""
    ends = port_maps[["port", "server"]].tolist()
    backends = _elements([f"{port} : {text[server]}" for port, server in ends])
    answers = _elements([f"{port} . {text[server]}" for port, server in ends])
    return f"""table ip planned {{
        map forged_backend {{ typeof th sport : ip daddr; {backends} }}
        map forged_pinged {{ typeof meta mark : ip daddr; {backends} }}
        set forged_answer {{ typeof th dport . ip saddr; {answers} }}
        set forged_echoed {{ typeof meta mark . ip saddr; {answers} }}
        chain inbound {{
            ip saddr {FORGED} ip daddr {own} {_PORTED} ip daddr set th sport map @forged_backend notrack
            ip saddr {FORGED} ip daddr {own} {_ICMP} ip daddr set meta mark map @forged_pinged notrack
        }}
        chain outbound {{
            ip daddr {FORGED} {_PORTED} th dport . ip saddr @forged_answer ip saddr set {own}
            ip daddr {FORGED} {_ICMP} meta mark . ip saddr @forged_echoed ip saddr set {own}
        }}
    }}"""


def partitions(plan: Plan, sides: np.ndarray) -> str:
    """Replaces the bridges' filter with one that keeps each partition's two sides apart."""
    rules = []
    for bit in range(int(sides.max()).bit_length()):
        one, other = (np.flatnonzero(side >> bit & 1) for side in sides)
        if not len(one):
            continue
        for senders, receivers in ((one, other), (other, one)):
            sources, destinations = (_set(map(dotted, plan.address[hosts])) for hosts in (senders, receivers))
            rules.append(f"ip saddr {sources} ip daddr {destinations} drop")
            if hidden := receivers[plan.nat[receivers] >= 0].tolist():
                ends = _set(f"{dotted(plan.nats[plan.gateway_of(h)])} . {plan.gossip_port(h)}" for h in hidden)
                rules.append(f"ip saddr {sources} udp sport {LIVE_PORT} ip daddr . udp dport {ends} drop")
    chain = "\n".join(["type filter hook forward priority 0", *rules])
    return f"add table bridge parted\ndelete table bridge parted\ntable bridge parted {{ chain cut {{ {chain}\n}}\n}}"


def _forwards(plan: Plan, public: int) -> list[tuple[int, str]]:
    """The ports that one NAT forwards, and to which addresses."""
    own = [node for node in plan.forwards if plan.nats[plan.gateway_of(node)] == public]
    return [(port, dotted(plan.address[node])) for node in own for port in sorted(plan.forwards[node])]


def _marks(port_maps: np.ndarray) -> str:
    pairs = [f"{port} : {port}" for port in np.unique(port_maps["port"]).tolist()]
    return f"map marks {{ typeof icmp id : meta mark; {_elements(pairs)} }}"


def _addresses(plan: Plan) -> list[str]:
    return [dotted(address) for address in plan.address[: plan.hosts + len(plan.balancers)]]


def _set(elements: Iterable[str]) -> str:
    return "{ " + ", ".join(elements) + " }"


def _elements(elements: list[str]) -> str:
    return f"elements = {_set(elements)};" if elements else ""
