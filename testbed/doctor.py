"""What this machine can do, found by trying it, with the fix for each lack."""

import os
import resource
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec

from notation import RunError
from testbed.site import Site
from topology import seal
from topology.netem import TRIAL
from topology.plan import is_shaped

MAX_EMULATED_HOSTS = 2000
_TOOLS = {
    "setpriv": "util-linux", "unshare": "util-linux", "mount": "mount", "ip": "iproute2", "tc": "iproute2",
    "nft": "nftables", "mnexec": "mininet", "ifconfig": "net-tools",
}  # fmt: skip
_MODULES = ("torch", "torch_geometric", "tianshou", "mininet", "scapy", "numba", "polars")
_DESCRIPTORS_PER_HOST = 8


@dataclass(frozen=True)
class Finding:
    what: str
    works: bool
    fix: str
    needed: bool = True  # for the run at hand
    only_for: str = ""  # what a scenario must have to need it


def examine(hosts: int = 250, shaped: bool = True, translated: bool = True) -> Iterator[Finding]:
    """Stops at a lack that would make the later trials meaningless."""
    missing = [name for name in _MODULES if not find_spec(name)]
    fix = (
        f"{sys.executable} lacks {', '.join(missing)}; under sudo, name the right one: sudo .venv/bin/python -m testbed"
    )
    yield Finding("Python libraries", not missing, fix)
    yield Finding("Linux", sys.platform == "linux", "use `vagrant up`, or --engine simulate")
    if sys.platform != "linux":
        return
    packages = sorted({package for tool, package in _TOOLS.items() if not shutil.which(tool, path=seal.search_path())})
    yield Finding("network tools", not packages, f"sudo apt-get install {' '.join(packages)}")
    if packages:
        return
    unsealed = not _works("mount -t sysfs sysfs /sys")
    as_user = "this user may not make namespaces; run it with sudo, or use --engine simulate"
    yield Finding("sealed namespaces", not unsealed, as_user if os.geteuid() else "in a container, add --privileged")
    if unsealed:
        return
    devices = "ip link add br0 type bridge && ip link add v0 type veth peer name v1 && ip rule add ipproto udp dport 1"
    yield Finding("bridges, veth and routing rules", _works(devices), "sudo modprobe -a bridge veth")
    nat = "nft 'table ip t { chain c { type nat hook prerouting priority 0; dnat to 127.0.0.1; }; }'"
    yield Finding("nftables with NAT", _works(nat), "sudo modprobe -a nf_tables nft_nat nft_chain_nat")
    rewrite = "nft 'table ip t { chain c { ip daddr set 127.0.0.1; }; }'"
    fix = "NAT and balancers need it, and this kernel keeps it for root; run it with sudo, or use --engine simulate"
    yield Finding("address rewriting in nftables", _works(rewrite), fix, translated, "NAT and balancers")
    netem = _works(f"tc -batch - <<'END'\n{TRIAL}END")
    yield Finding("netem", netem, "links use the relay instead; `sudo modprobe sch_netem` may bring it", needed=False)
    if not netem:
        fix = "links with delay, loss or rate need netem or access to /dev/net/tun; run it with sudo"
        yield Finding("taps for the link relay", _works("ip tuntap add tap0 mode tap"), fix, shaped, "shaped links")
    yield Finding(
        "real-time scheduling", _works("chrt --fifo 1 true"), "timing is less exact under load; use sudo", needed=False
    )
    wanted = _DESCRIPTORS_PER_HOST * hosts + 200
    enough = resource.getrlimit(resource.RLIMIT_NOFILE)[1] >= wanted
    yield Finding(f"open files for {hosts} hosts", enough, f"raise the hard limit: `ulimit -n {wanted}` as root")


def require_emulation(site: Site) -> None:
    """Fail now rather than after training."""
    if site.plan.hosts > MAX_EMULATED_HOSTS:
        raise RunError(
            f"{site.plan.hosts:,} hosts is over the limit of {MAX_EMULATED_HOSTS:,} to emulate; use --engine simulate"
        )
    shaped = any(is_shaped(phase.links).any() for phase in site.timeline)
    for finding in examine(site.plan.hosts, shaped, bool(site.plan.nats or site.plan.balancers)):
        if finding.needed and not finding.works:
            raise RunError(f"cannot emulate without {finding.what}: {finding.fix}")


def _works(script: str) -> bool:
    environment = os.environ | {"PATH": seal.search_path()}
    return not subprocess.run(seal.command(["sh", "-c", script]), capture_output=True, env=environment).returncode
