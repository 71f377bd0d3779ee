"""What this machine can do, found by trying it, with the fix for each lack."""

import os
import resource
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

import numpy as np

from notation import RunError, SettingError
from testbed.plan.programs import require_folders
from testbed.plan.site import Site
from testbed.system.installed import find_program
from topology import netem, rules, seal
from topology.plan import Plan, is_shaped, make_plan
from topology.port_maps import FIRST_PORT, MAPPED_PORT
from topology.settings import Balancer, Topology

MAX_EMULATED_HOSTS = 2000
_TOOLS = {
    "setpriv": "util-linux", "unshare": "util-linux", "mount": "mount", "ip": "iproute2", "tc": "iproute2",
    "nft": "nftables", "mnexec": "mininet", "ifconfig": "net-tools",
}  # fmt: skip
_MODULES = ("torch", "torch_geometric", "tianshou", "mininet", "scapy", "numba", "polars")
_DESCRIPTORS_PER_HOST = 8
_APPARMOR_BLOCK = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")


@dataclass(frozen=True)
class Finding:
    what: str
    works: bool
    fix: str
    needed: bool = True  # for the run at hand
    only_for: str = ""  # what a scenario must have to need it


def examine(
    hosts: int = 250, shaped: bool = True, translated: bool = True, partitioned: bool = True, fits_netem: bool = True
) -> Iterator[Finding]:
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
    yield Finding("sealed namespaces", not unsealed, _fix_for_namespaces())
    if unsealed:
        return
    devices = "ip link add br0 type bridge && ip link add v0 type veth peer name v1 && ip rule add ipproto udp dport 1"
    yield Finding("bridges, veth and routing rules", _works(devices), "sudo modprobe -a bridge veth")
    if translated:
        yield from _examine_translation()
    if partitioned:
        yield _examine_partitions()
    has_netem = _works("tc -batch -", netem.TRIAL)
    fix = "links use the relay instead; `sudo modprobe sch_netem` may bring it"
    yield Finding("netem", has_netem, fix, needed=False)
    if not has_netem or not fits_netem:
        fix = "links with delay, loss or rate need netem or access to /dev/net/tun; run it with sudo"
        if has_netem:
            fix = f"netem cannot give over {netem.MOST_JITTER_S} s of jitter, slowdown included; run it with sudo"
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
    if any(not listener.settings.run for listener in site.listeners):
        find_program("nginx")
    require_folders(site.scenario)
    if site.scenario.slowdown != 1 and any(choice.outside for choice in site.scenario.detectors.run):
        raise SettingError("slowdown", "Suricata's rules count real seconds; remove it, or use --engine simulate")
    shaped = any(is_shaped(phase.links).any() for phase in site.timeline)
    translated = bool(site.plan.nats or site.plan.balancers)
    partitioned = any(phase.sides.any() for phase in site.timeline)
    fits_netem = all(netem.can_shape(phase.links, site.scenario.slowdown) for phase in site.timeline)
    for finding in examine(site.plan.hosts, shaped, translated, partitioned, fits_netem):
        if finding.needed and not finding.works:
            raise RunError(f"cannot emulate without {finding.what}: {finding.fix}")


def _fix_for_namespaces() -> str:
    if not os.geteuid():
        return "in a container, add --privileged"
    cause = "this user may not make namespaces"
    if _APPARMOR_BLOCK.exists() and _APPARMOR_BLOCK.read_text().strip() == "1":
        cause = f"AppArmor blocks user namespaces (kernel.{_APPARMOR_BLOCK.name} is 1, the default of Ubuntu 24.04)"
    return f"{cause}; run it with sudo, or use --engine simulate"


def _examine_translation() -> Iterator[Finding]:
    """Load the very rules of a run's NAT and balancers. Stops at the first lack."""
    plan = _trial_plan()
    public, balancer = plan.nats["gate"], plan.balancers["store"]
    policies = get_args(Balancer.model_fields["policy"].annotation)
    balancing = [rules.live_balancer(plan, replace(balancer, policy=policy)) for policy in policies]
    port_maps = np.array([(0, balancer.node, h, FIRST_PORT + h, False) for h in balancer.backends], MAPPED_PORT)
    trials = [
        (
            "nftables with NAT",
            [rules.live_nat(public), *balancing],
            "sudo modprobe -a nf_tables nft_nat nft_chain_nat nft_numgen",
        ),
        (
            "address rewriting in nftables",
            ["table ip trial { chain rewrite { ip daddr set 127.0.0.1; }; }"],
            "NAT and balancers need it, and this kernel keeps it for root; run it with sudo, or use --engine simulate",
        ),
        (
            "nftables maps and untracked packets",
            [rules.planned_nat(plan, public, port_maps), rules.planned_balancer(plan, balancer, port_maps)],
            "sudo modprobe nft_ct; if that does not help, upgrade nftables",
        ),
    ]
    for what, scripts, fix in trials:
        works = all(_works("nft -f -", script + "\n") for script in scripts)
        yield Finding(what, works, fix, only_for="NAT and balancers")
        if not works:
            return


def _examine_partitions() -> Finding:
    plan = _trial_plan()
    sides = np.array([[1, 1, 0, 0], [0, 0, 1, 1]])  # the clients, and the servers
    works = _works("nft -f -", rules.partitions(plan, sides) + "\n")
    fix = "partitions need a kernel built with CONFIG_NF_TABLES_BRIDGE; use another, or --engine simulate"
    return Finding("nftables on bridges", works, fix, only_for="partitions")


def _trial_plan() -> Plan:
    """Two clients behind a NAT, and two servers behind a balancer."""
    settings = {
        "subnets": {"homes": {"hosts": {"client": 2}}, "shop": {"hosts": {"web": 2}}},
        "nat": {"gate": {"hides": "homes"}},
        "balancers": {"store": {"backends": "web"}},
    }
    return make_plan(Topology.model_validate(settings))


def _works(script: str, text: str = "") -> bool:
    """Run a shell script in a seal of its own, with that text as its input."""
    environment = os.environ | {"PATH": seal.search_path()}
    command = seal.command(["sh", "-c", script])
    return not subprocess.run(command, input=text.encode(), capture_output=True, env=environment).returncode
