"""Hosts whose kernels take part in the traffic, for scenarios with servers or programs."""

from pathlib import Path

from testbed.plan.site import Site
from testbed.system.installed import unprivileged_ids
from topology import seal
from topology.network import Network
from topology.plan import LIVE_PORT
from traffic.flows import HALF_OPEN_TOS, REPLY_TOS, SCHEDULED_TOS
from traffic.servers.nginx import SYN_ACK_RETRIES

# Each applies to one host's namespace. They make TCP the same on every machine, and as the model takes it to be.
_SETTINGS = {
    "tcp_congestion_control": "reno",  # the only one that every kernel allows here
    "tcp_timestamps": 0,  # so that headers have the size that the flow table gives them
    "tcp_syn_linear_timeouts": 0,  # since Linux 6.5; before, a SYN's wait always doubled
    "tcp_synack_retries": SYN_ACK_RETRIES,
    "tcp_syncookies": 1,
    "tcp_no_metrics_save": 1,  # or one connection's losses would slow all later ones from the same NAT
    "tcp_max_tw_buckets": 0,  # a planned port comes round again sooner than TIME-WAIT ends
    "tcp_reflect_tos": 1,  # the answer to a half-open flow's SYN keeps its mark
    "tcp_wmem": "4096 131072 4194304",  # the largest request fits at once
    "ip_unprivileged_port_start": 0,
}
# It removes the two rules by which `Network.arm` has hosts discard packets. With offloading, captures would show
# packets of 64 kB.
_UNMUTE = "rule del pref 2\nrule del pref 2\nlink set eth0 gso_max_segs 1\n"


def open_hosts(network: Network, site: Site) -> None:
    """Hosts answer every packet but the scheduled frames, which the sender marks."""
    group = unprivileged_ids()[1]
    settings = _SETTINGS | {"ping_group_range": f"{group} {group}"}
    for host in range(site.plan.hosts):
        ports = [listener.settings.port for listener in site.listeners if listener.host == host]
        with network.inside(network.name(host)):
            for key, value in settings.items():
                if (path := Path("/proc/sys/net/ipv4", key)).exists():
                    path.write_text(str(value))
            seal.call(["nft", "-f", "-"], _rules(ports))
            seal.call(["ip", "-batch", "-"], _UNMUTE)
    for nat in site.plan.nats:  # real pings need its connection tracking, which scheduled ones must bypass
        with network.inside(nat):
            seal.call(["nft", "insert rule ip planned inbound meta l4proto icmp ip dscp 0 accept"])


def _rules(ports: list[int]) -> str:
    scheduled = ", ".join(str(tos >> 2) for tos in (SCHEDULED_TOS, HALF_OPEN_TOS, REPLY_TOS))
    half_open = "\n".join(f"ip dscp {HALF_OPEN_TOS >> 2} tcp dport {port} tcp flags == syn accept" for port in ports)
    return f"""table ip host {{
        chain inbound {{ type filter hook prerouting priority 0
            {half_open}
            ip dscp {{ {scheduled} }} drop
        }}
        chain outbound {{ type filter hook output priority 0
            icmp type destination-unreachable @th,240,16 {LIVE_PORT} drop  # for gossip to a stopped detector
        }}
    }}
    """
