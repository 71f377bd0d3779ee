"""A host's filter as nftables rules. It meets only packets for that host, so each host's is a table of its own."""

import numpy as np

from detector.response.orders import HOST, burst
from topology.plan import LIVE_PORT, dotted


def filter_rules(order: np.void, place: int, ports: list[int]) -> str:
    """What an ORDER asks for at that place. `ports` are those of the host's servers."""
    rules = []
    if order["block_source"] == place:
        rules.append(f"ip saddr {dotted(order['source'])} drop")
    if order["block_class"] == place:
        port = f"th dport {order['port']}" if order["port"] else ""
        rules.append(f"meta l4proto {order['proto']} {port} ip length {order['least']}-{order['most']} drop")
    if order["limit_new"] == place and ports:
        limit = f"limit rate over {round(order['limit'] * 3600)}/hour burst {burst(order['limit'])} packets"
        opening = f"tcp dport {{ {', '.join(map(str, ports))} }} tcp flags == syn"
        rules.append(f"{opening} update @sources {{ ip saddr {limit} }} drop")
    return "\n".join(rules)


def replace_table(address: int, place: int, rules: str) -> str:
    """For the host with that address, in one transaction. Gossip always passes."""
    table = f"table ip respond{address}"
    return f"""add {table}
    delete {table}
    {table} {{
        set sources {{ type ipv4_addr; flags dynamic, timeout; timeout 20s; size 1000000; }}
        chain inbound {{ type filter hook {"input" if place == HOST else "forward"} priority 0
            ip daddr != {dotted(address)} accept
            udp sport {LIVE_PORT} udp dport {LIVE_PORT} accept
            {rules}
        }}
    }}
    """
