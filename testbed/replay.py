"""Fitting a recording onto the testbed: its hosts, its clock, and the parts for learning and for the run."""

import ipaddress
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from notation import SettingError
from testbed.scenario import Scenario
from topology.plan import LIVE_PORT, Plan, make_plan
from topology.settings import SUBNET_HOSTS
from traffic.flows import ICMP, OTHER, UNLABELLED
from traffic.settings import Replay

MOST_MONITORED = 64  # by default
MOST_HOSTS = 200  # past this many addresses, those that are not monitored become remotes
MOST_REMOTE_SUBNETS = 32_000
FEWEST_WINDOWS = 40


@dataclass(frozen=True)
class Playlist:
    """Training is [0, validation), calibration [validation, test), and the run [test, end)."""

    flows: np.ndarray  # FLOW, between the plan's nodes
    script: np.ndarray | None  # PLANNED
    categories: list[str]
    validation: float
    test: float
    end: float
    monitored: list[int]
    skipped: dict[str, int]

    @property
    def labelled(self) -> bool:
        return bool((self.flows["attack"] != UNLABELLED).any())

    def part(self, start: float, length: float) -> tuple[np.ndarray, np.ndarray | None]:
        """The flows that begin in that stretch and their scripted packets, on a clock that starts with it."""
        first, last = self.flows["start"].searchsorted([start, start + length])
        flows, script = self.flows[first:last].copy(), self.script
        flows["start"] -= start
        if script is not None:
            script = script[(script["flow"] >= first) & (script["flow"] < last)]
            script["flow"] -= first
            script["time"] -= start
        return flows, script

    def count(self, start: float, length: float) -> tuple[int, int]:
        flows = self.flows[slice(*self.flows["start"].searchsorted([start, start + length]))]
        return len(flows), int(flows["packets_out"].sum() + flows["packets_back"].sum())


def load_playlist(scenario: Scenario, name: str, replay: Replay) -> tuple[Plan, Playlist]:
    from traffic.readers import read

    key = f"traffic.{name}"
    if not replay.file:
        raise SettingError(key, "no recording is given; add --data FILE, or `file:` here")
    recording = read(replay.file, replay.columns, packets=True)
    flows, skipped = recording.flows.copy(), dict(recording.skipped)
    number = np.arange(len(flows))  # each flow's row in the recording

    def keep(wanted: np.ndarray, cause: str) -> None:
        nonlocal flows, number
        if not wanted.all():
            skipped[cause] = int((~wanted).sum())
            flows, number = flows[wanted], number[wanted]

    keep((flows["start"] >= replay.begin) & (flows["start"] < (replay.end or np.inf)), "outside the time range")
    keep(flows["client"] != flows["target"], "from a host to itself")
    if scenario.topology.source:
        plan, clients, monitored = _build_network(scenario, recording.addresses, flows)
        targets, remote = clients, clients >= plan.hosts
        keep(~(remote[flows["client"]] & remote[flows["target"]]), "between two unmonitored remote addresses")
    else:
        plan = make_plan(scenario.topology)
        clients, targets = _stand_ins(plan, replay, key, len(recording.addresses), flows)
        monitored = plan.servers(np.unique(targets[flows["target"]]).tolist())
    flows["client"], flows["target"] = clients[flows["client"]], targets[flows["target"]]
    _fit_ports(flows)

    if recording.packets is None and (flows["start"] % 1 == 0).all():
        # The file counts whole seconds, and flows that all start on the tick would be a burst that never was.
        flows["start"] += np.random.default_rng(0).random(len(flows))
        order = flows["start"].argsort()
        flows, number = flows[order], number[order]
    recorded_starts = flows["start"].copy()
    gaps = np.diff(recorded_starts, prepend=recorded_starts[:1]) / replay.speed
    flows["start"] = np.minimum(gaps, replay.longest_gap).cumsum()
    flows["duration"] /= replay.speed
    script = recording.packets
    if script is not None:
        row = np.full(len(recording.flows), -1)
        row[number] = np.arange(len(flows))
        script = script[row[script["flow"]] >= 0]
        script["flow"] = row[script["flow"]]
        script["time"] = (
            flows["start"][script["flow"]] + (script["time"] - recorded_starts[script["flow"]]) / replay.speed
        )
        script = script[script["time"].argsort(kind="stable")]

    window = scenario.detectors.window
    windows = int(flows["start"][-1] // window) + 1 if len(flows) else 0
    test = min(round(windows * replay.train), windows - 1)
    learns_here = scenario.detectors.training.scenario is None
    if windows < FEWEST_WINDOWS or test < (FEWEST_WINDOWS // 2 if learns_here else 4):
        raise SettingError(
            key,
            f"the recording is too short to learn from: its {len(flows):,} flows start within {windows} windows of "
            f"{window:g}s, {max(test, 0)} of them for learning, and it takes {FEWEST_WINDOWS} and "
            f"{FEWEST_WINDOWS // 2}; give a longer one, lower `speed`, shorten `detectors.window` or raise `train`",
        )
    cuts = round(test * 0.75) * window, test * window, windows * window
    return plan, Playlist(flows, script, recording.categories, *cuts, monitored, skipped)


def _build_network(scenario: Scenario, addresses: list[str], flows: np.ndarray) -> tuple[Plan, np.ndarray, list[int]]:
    """The plan, the node of each address, and the nodes that are monitored by default."""
    busy = np.bincount(np.concatenate([flows["client"], flows["target"]]), minlength=len(addresses))
    used, watched = np.flatnonzero(busy), np.unique(flows["target"])
    if len(watched) > MOST_MONITORED:
        watched = used[np.argsort(-busy[used], kind="stable")[:MOST_MONITORED]]
    detectors = scenario.detectors
    named = {name for names in (detectors.hosts, *(c.hosts for c in detectors.run)) for name in names or ()}
    real = {addresses[row] for row in (used if len(used) <= MOST_HOSTS else watched)}
    everyone = {addresses[row] for row in used}
    real |= named & everyone
    remotes = _by_subnet(everyone - real)
    if len(remotes) > MOST_REMOTE_SUBNETS:
        remotes = _in_groups([name for names in remotes for name in names])
    plan = make_plan(scenario.topology, _by_subnet(real), remotes)
    node_of = {name: node for node, name in enumerate(plan.names)}
    nodes = np.array([node_of.get(address, -1) for address in addresses])
    return plan, nodes, nodes[watched].tolist()


def _by_subnet(names: Iterable[str]) -> list[list[str]]:
    """Hosts that share a /24, or an IPv6 /64."""
    subnets: dict[tuple[int, int], list[tuple[int, str]]] = defaultdict(list)
    for name in names:
        address = ipaddress.ip_address(name)
        subnets[address.version, int(address) >> (8 if address.version == 4 else 64)].append((int(address), name))
    return [group for key in sorted(subnets) for group in _in_groups([name for _, name in sorted(subnets[key])])]


def _in_groups(names: list[str]) -> list[list[str]]:
    return [names[first : first + SUBNET_HOSTS] for first in range(0, len(names), SUBNET_HOSTS)]


def _stand_ins(plan: Plan, replay: Replay, key: str, addresses: int, flows: np.ndarray) -> list[np.ndarray]:
    """Deal the recording's clients and servers, busiest first, round the scenario's own hosts."""
    if not replay.source or not replay.to:
        raise SettingError(key, "say which hosts replay it with `from` and `to`, or set `topology.from: recorded`")
    clients, targets = plan.resolve(replay.source, f"{key}.from"), plan.resolve(replay.to, f"{key}.to", balancers=True)
    if set(clients) & set(targets):
        raise SettingError(f"{key}.to", "a host cannot stand in for both clients and servers; keep them apart")
    plan.check_reach(clients, targets, f"{key}.to")
    ranks = [
        np.argsort(-np.bincount(flows[end], minlength=addresses), kind="stable").argsort()
        for end in ("client", "target")
    ]
    return [np.array(nodes)[rank % len(nodes)] for nodes, rank in zip((clients, targets), ranks, strict=True)]


def _fit_ports(flows: np.ndarray) -> None:
    """Protocols without ports get an identifier in the client's, and no flow takes gossip's pair."""
    portless = (flows["proto"] == ICMP) | (flows["proto"] == OTHER)
    flows["dport"][portless], flows["sport"][portless] = 0, 1 + np.arange(portless.sum()) % (LIVE_PORT - 1)
    flows["sport"] -= (flows["sport"] == LIVE_PORT) & (flows["dport"] == LIVE_PORT)
