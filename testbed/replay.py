"""Fitting a recording onto the testbed: its hosts, its clock, and the parts for learning and for the run."""

import ipaddress
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

import numpy as np

from notation import SettingError
from testbed.scenario import Scenario
from topology.plan import LIVE_PORT, Plan, make_plan
from topology.settings import SUBNET_HOSTS
from traffic.flows import (
    BENIGN,
    FIN,
    ICMP,
    MIDSTREAM,
    MTU,
    OTHER,
    OTHER_HEADERS,
    PSH,
    SYN,
    TCP,
    TCP_HEADERS,
    UNLABELLED,
    Recording,
)
from traffic.readers import read
from traffic.readers import source as limits
from traffic.settings import Replay

MOST_MONITORED = 64  # by default
MOST_HOSTS = 200  # past this many addresses, those that are not monitored become remotes
MOST_REMOTE_SUBNETS = 32_000
FEWEST_WINDOWS = 40
MAX_STUDIED_PACKETS, MAX_STUDIED_HOST_WINDOWS = 2_000_000_000, 30_000_000  # in the part for learning
_TOO_SHORT = "the recording is too short to learn from"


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
    notes: list[str]
    format: str

    @property
    def labelled(self) -> bool:
        """Whether the labels can tell that a window is free of attacks."""
        return bool((self.flows["attack"] == BENIGN).any() or (self.flows["attack"] != UNLABELLED).all())

    def part(self, start: float, length: float) -> tuple[np.ndarray, np.ndarray | None]:
        """A log's flows that begin in that stretch, or a capture's packets in it, on a clock that starts with it."""
        if self.script is None:
            flows = _during(self.flows, "start", start, length).copy()
            flows["start"] -= start
            return flows, None
        script = _during(self.script, "time", start, length).copy()
        script["time"] -= start
        return _follow(self.flows, script), script

    def count(self, start: float, length: float) -> tuple[int, int]:
        if self.script is not None:
            script = _during(self.script, "time", start, length)
            return int(np.count_nonzero(np.bincount(script["flow"]))), len(script)
        flows = _during(self.flows, "start", start, length)
        return len(flows), int(flows["packets_out"].sum() + flows["packets_back"].sum())


def _during(rows: np.ndarray, time: str, start: float, length: float) -> np.ndarray:
    return rows[slice(*rows[time].searchsorted([start, start + length]))]


def _follow(flows: np.ndarray, script: np.ndarray) -> np.ndarray:
    """The flows as those packets of theirs show them, by start. Renumbers the script to match."""
    rows, first = np.unique(script["flow"], return_index=True)
    order, place = first.argsort(), np.zeros(len(flows), np.int32)
    place[rows[order]] = np.arange(len(rows))
    script["flow"], flows = place[script["flow"]], flows.take(rows[order])
    flows["start"], last = script["time"][first[order]], np.zeros(len(flows))
    np.maximum.at(last, script["flow"], script["time"])
    flows["duration"] = last - flows["start"]
    for way, packets in (("out", script[~script["back"]]), ("back", script[script["back"]])):
        flows[f"packets_{way}"] = np.bincount(packets["flow"], minlength=len(flows))
        flows[f"bytes_{way}"] = np.bincount(packets["flow"], packets["size"], len(flows))
    opened = np.bincount(script["flow"], script["flags"] & SYN, len(flows)) > 0
    flows["state"][(flows["proto"] == TCP) & ~opened] = MIDSTREAM
    return flows


class _Cut:
    """A recording as it is cut to fit, with an account of each change."""

    def __init__(self, recording: Recording) -> None:
        self.flows, self.script = recording.flows, recording.packets
        self.skipped, self.notes = dict(recording.skipped), list(recording.notes)

    def note(self, count: float, text: str) -> None:
        if count:
            self.notes.append(text.format(f"{count:,.0f}"))

    def keep(self, wanted: np.ndarray, cause: str) -> None:
        if not wanted.all():
            self.skipped[cause], self.flows = int((~wanted).sum()), self.flows[wanted]
            if self.script is not None:
                self.script = self.script[wanted[self.script["flow"]]]
                self.script["flow"] = (wanted.cumsum() - 1)[self.script["flow"]]

    def keep_range(self, begin: float, end: float) -> None:
        if self.script is None:
            inside = (self.flows["start"] >= begin) & (self.flows["start"] < end)
        else:
            self.script = _during(self.script, "time", begin, end - begin)
            inside = np.bincount(self.script["flow"], minlength=len(self.flows)) > 0
        self.keep(inside, "outside the time range")

    def fit_sizes(self, key: str) -> None:
        """Every packet that is sent holds its headers, and fits a link."""
        flows, script = self.flows, self.script
        headers = np.where(flows["proto"] == TCP, TCP_HEADERS, OTHER_HEADERS).astype(np.uint16)
        if script is None:
            empty = (flows["packets_out"] == 0) & (flows["packets_back"] == 0)
            flows["packets_out"][empty], flows["bytes_out"][empty] = 1, np.maximum(flows["bytes_out"], headers)[empty]
            self.note(empty.sum(), "{} flows have a packet count of 0 in the file; each is sent as one packet.")
            small, large = np.zeros((2, len(flows)), bool)
            for way in ("out", "back"):
                packets, size = flows[f"packets_{way}"].astype(np.int64), flows[f"bytes_{way}"]
                small, large = small | (size < packets * headers), large | (size > packets * MTU)
                flows[f"bytes_{way}"] = size.clip(packets * headers, packets * MTU)
            self.note(small.sum(), "{} flows have fewer bytes than their packets' headers take, and are padded.")
            self.note(
                large.sum(), f"{{}} flows have more bytes than their packets hold at {MTU} each, and lose the rest."
            )
            return
        headers = headers[script["flow"]]
        self.note(
            (script["size"] < headers).sum(), "{} packets are shorter than the headers sent here, and are padded."
        )
        script["size"] = np.maximum(script["size"], headers)
        if oversized := int((script["size"] > MTU).sum()):
            self.note(oversized, f"{{}} packets are over {MTU} bytes, and are sent in pieces.")
            self.script = _segment(script, headers.astype(np.int32), key)

    def set_clock(self, replay: Replay) -> None:
        """Gaps lie between a capture's packets, and between the starts of a log's flows."""
        flows = self.flows
        if self.script is None and len(flows) and (flows["start"] % 1 == 0).all():
            # Flows that all start on the tick would be a burst that never was.
            flows["start"] += np.random.default_rng(0).random(len(flows))
            self.flows = flows = flows.take(flows["start"].argsort())
            self.notes.append("The file counts whole seconds, so each flow starts at a random moment of its second.")
        times = flows["start"] if self.script is None else self.script["time"]
        gaps = np.diff(times, prepend=times[:1]) / replay.speed
        self.note((gaps > replay.longest_gap).sum(), f"{{}} idle gaps are cut to {replay.longest_gap:g}s.")
        times[:] = np.minimum(gaps, replay.longest_gap).cumsum()
        flows["duration"] /= replay.speed
        if self.script is not None:
            self.flows = _follow(flows, self.script)


def _segment(script: np.ndarray, headers: np.ndarray, key: str) -> np.ndarray:
    """Split packets as a network card does, since a capture on the sender sees them before it has."""
    payload, room = script["size"] - headers, MTU - headers
    pieces = np.maximum(-(-payload // room), 1)
    if pieces.sum() > limits.MAX_PACKETS:
        problem = f"cut to {MTU} bytes, its {pieces.sum():,} packets are over the limit of {limits.MAX_PACKETS:,}"
        raise SettingError(key, f"{problem}; replay less with `begin` and `end`")
    row = np.repeat(np.arange(len(script)), pieces)
    before = (np.arange(len(row)) - (pieces.cumsum() - pieces)[row]) * room[row]  # payload in the earlier pieces
    script, left = script.take(row), payload[row] - before
    script["size"] = headers[row] + np.minimum(left, room[row])
    script["seq"] += (before * (headers[row] == TCP_HEADERS)).astype(np.uint32)
    script["flags"][left > room[row]] &= 0xFF ^ (FIN | PSH)
    return script


def load_playlist(scenario: Scenario, name: str, replay: Replay) -> tuple[Plan, Playlist]:
    key = f"traffic.{name}"
    if not replay.file:
        raise SettingError(key, "no recording is given; add --data FILE, or `file:` here")
    if replay.end is not None and replay.end <= replay.begin:
        raise SettingError(f"{key}.end", f"{replay.end:g}s is not after `begin`; both count from the first flow")
    if scenario.topology.source and (replay.source or replay.to):
        raise SettingError(key, "`from` and `to` are for a topology of your own; remove them, or `topology.from`")
    recording = read(replay.file, replay.columns, packets=True)
    cut, last = _Cut(recording), recording.flows["start"][-1]
    cut.keep_range(replay.begin, replay.end or np.inf)
    if not len(cut.flows):
        raise SettingError(f"{key}.begin", f"nothing is left between it and `end`; the last flow starts at {last:g}s")
    cut.keep(cut.flows["client"] != cut.flows["target"], "from a host to itself")
    if not len(cut.flows):
        raise SettingError(
            key, f"{_TOO_SHORT}: each flow runs from a host to itself, over no link; record between hosts"
        )
    if scenario.topology.source:
        plan, clients, monitored = _build_network(scenario, recording.addresses, cut.flows)
        targets, remote = clients, clients >= plan.hosts
        cut.keep(~(remote[cut.flows["client"]] & remote[cut.flows["target"]]), "between two unmonitored addresses")
    else:
        plan = make_plan(scenario.topology)
        clients, targets = _stand_ins(plan, replay, key, len(recording.addresses), cut.flows)
        monitored = plan.servers(np.unique(targets[cut.flows["target"]]).tolist())
    cut.flows["client"], cut.flows["target"] = clients[cut.flows["client"]], targets[cut.flows["target"]]
    _fit_ports(cut.flows)
    cut.fit_sizes(key)
    cut.set_clock(replay)
    cuts = _divide(scenario, replay, key, cut)
    playlist = Playlist(
        cut.flows, cut.script, recording.categories, *cuts, monitored, cut.skipped, cut.notes, recording.format
    )
    if not playlist.labelled:
        cut.notes.append("No flow is labelled benign, so an alert outside a known attack is neither true nor false.")
    elif (cut.flows["attack"] > BENIGN).all():
        cut.notes.append("Every recorded flow is an attack, so the figures say nothing of benign traffic.")
    else:
        unknown = (cut.flows["attack"] == UNLABELLED).sum()
        cut.note(unknown, "{} flows have no label; a window that holds one and no known attack is not scored.")
    _check_study(playlist, scenario.detectors.window, key)
    return plan, playlist


def _divide(scenario: Scenario, replay: Replay, key: str, cut: _Cut) -> tuple[float, float, float]:
    """Where calibration starts, and where the run starts and ends."""
    window, times = scenario.detectors.window, cut.flows["start"] if cut.script is None else cut.script["time"]
    windows = int(times[-1] // window) + 1
    test = min(round(windows * replay.train), windows - 1)
    least = FEWEST_WINDOWS // 2 if scenario.detectors.training.scenario is None else 4
    if windows < FEWEST_WINDOWS or test < least:
        raise SettingError(
            key,
            f"{_TOO_SHORT}: its {len(cut.flows):,} flows span {windows} windows of "
            f"{window:g}s, {test} of them for learning, and it takes {FEWEST_WINDOWS} and {least}; give a longer "
            "one, lower `speed`, shorten `detectors.window` or raise `train`",
        )
    return round(test * 0.75) * window, test * window, windows * window


def _check_study(playlist: Playlist, window: float, key: str) -> None:
    for what, count, limit in (
        ("packets", playlist.count(0, playlist.test)[1], MAX_STUDIED_PACKETS),
        ("host-windows", playlist.test / window * len(playlist.monitored), MAX_STUDIED_HOST_WINDOWS),
    ):
        if count > limit:
            problem = f"{count:,.0f} {what} to learn from is over the limit of {limit:,}"
            raise SettingError(key, f"{problem}; replay less with `begin` and `end`")


def _build_network(scenario: Scenario, addresses: list[str], flows: np.ndarray) -> tuple[Plan, np.ndarray, list[int]]:
    """The plan, the node of each address, and the nodes that are monitored by default."""
    busy = np.bincount(np.concatenate([flows["client"], flows["target"]]), minlength=len(addresses))
    used = np.flatnonzero(busy)
    hosts = (row for row in used[np.argsort(-busy[used], kind="stable")].tolist() if _is_host(addresses[row]))
    busiest = list(islice(hosts, MOST_MONITORED)) or used[:MOST_MONITORED].tolist()
    servers = (row for row in np.unique(flows["target"]).tolist() if _is_host(addresses[row]))
    watched = list(islice(servers, MOST_MONITORED + 1))
    if not 0 < len(watched) <= MOST_MONITORED:
        watched = busiest
    detectors, streams = scenario.detectors, [*scenario.traffic.values(), *scenario.attacks.values()]
    lists = [detectors.hosts, *(c.hosts for c in detectors.run), *(n for s in streams for n in (s.source, s.to))]
    real = {addresses[row] for row in (used if len(used) <= MOST_HOSTS else watched)}
    everyone = {addresses[row] for row in used}
    real |= {name for names in lists for name in names or ()} & everyone
    remotes = _by_subnet(everyone - real)
    if len(remotes) > MOST_REMOTE_SUBNETS:
        remotes = _in_groups([name for names in remotes for name in names])
    plan = make_plan(scenario.topology, _by_subnet(real), remotes)
    node_of = {name: node for node, name in enumerate(plan.names)}
    nodes = np.array([node_of.get(address, -1) for address in addresses])
    return plan, nodes, nodes[watched].tolist()


def _is_host(name: str) -> bool:
    """Group and broadcast addresses get a node to receive their packets, but no machine has them."""
    address = ipaddress.ip_address(name)
    return not (address.is_multicast or address.is_unspecified or name == "255.255.255.255")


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
