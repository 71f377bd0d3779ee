"""What really happened, taken from the schedule alone. No detector sees any of this while it runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from testbed.plan.sensors import passes
from testbed.plan.site import Site
from testbed.plan.workload import Workload
from traffic.flows import BENIGN, UNLABELLED

QUIET_S = 30.0  # after an attack, before alerts count as false; and between a recording's bursts
_CLIENT = 2  # the agents that see a flow are those at its server, its target and its client, and then the sensors


@dataclass(frozen=True)
class Span:
    """One attack."""

    name: str
    start: float  # its first packet is sent
    end: float  # its last packet is seen
    agents: list[int]  # that it reaches or comes from


@dataclass(frozen=True)
class Truth:
    window: float
    label: np.ndarray  # (agents, windows): 0 benign, -1 unknown, else the kind of attack, from 1
    attacks: list[Span]
    unscored: list[Span] = field(default_factory=list)  # those that began in the warm-up
    cut_time: dict[int, float] = field(default_factory=dict)  # by window: a recording's idle seconds left out there

    def windows_of(self, attack: Span, after: float = 0.0) -> slice:
        return slice(int(attack.start // self.window), int((attack.end + after) // self.window) + 1)

    def clear(self) -> np.ndarray:
        """(windows,): no known attack is on, nor has just ended, anywhere."""
        clear = np.ones(self.label.shape[1], bool)
        for attack in self.unscored + self.attacks:
            clear[self.windows_of(attack, QUIET_S)] = False
        return clear

    def quiet(self) -> np.ndarray:
        """(windows,): known to be attack-free."""
        return self.clear() & (self.label == BENIGN).all(axis=0)

    def seconds(self, windows: np.ndarray) -> float:
        """The real time that the marked windows stand for."""
        return self.window * int(windows.sum()) + self.cut_seconds(windows)

    def cut_seconds(self, windows: np.ndarray) -> float:
        return sum(seconds for window, seconds in self.cut_time.items() if window < len(windows) and windows[window])

    def since(self, start: float) -> "Truth":
        """What comes before that time is unknown, and so is all of an attack that has begun by then."""
        label = self.label.copy()
        label[:, : math.ceil(start / self.window)] = UNLABELLED
        early = [attack for attack in self.attacks if attack.start < start]
        for attack in early:
            label[:, self.windows_of(attack, QUIET_S)] = UNLABELLED
        return replace(self, label=label, attacks=[a for a in self.attacks if a.start >= start], unscored=early)

    def until(self, windows: int) -> "Truth":
        end = windows * self.window
        attacks = [replace(attack, end=min(attack.end, end)) for attack in self.attacks if attack.start < end]
        return replace(self, label=self.label[:, :windows], attacks=attacks)


def join(truths: Sequence[Truth]) -> Truth:
    """Stretches of equal length, one after another. A recording comes as one."""
    length = truths[0].label.shape[1] * truths[0].window
    attacks = [
        replace(attack, start=attack.start + number * length, end=attack.end + number * length)
        for number, truth in enumerate(truths)
        for attack in truth.attacks
    ]
    return replace(truths[0], label=np.concatenate([truth.label for truth in truths], axis=1), attacks=attacks)


def find_truth(site: Site, workload: Workload) -> Truth:
    """An attack labels the monitored hosts that send it, and those that it reaches.

    A generated attack labels them from its first packet to its last. A recorded one labels the windows that hold
    its packets, since a recording does not say what its attacker meant between them.
    """
    windows = site.windows_in(workload.duration)
    truth = Truth(site.window, np.zeros((len(site.agents), windows), np.int8), [], cut_time=workload.cut_time)
    if not site.source.labelled:
        truth.label[:] = UNLABELLED
    kinds = sorted({attack.kind for attack in workload.attacks} | {stream.settings.kind for stream in site.attacks})
    codes = [min(1 + kinds.index(attack.kind), 127) for attack in workload.attacks]
    flows = _follow_flows(site, workload, codes, truth.label)

    flows = flows[(flows["attack"] > BENIGN) & np.isfinite(flows["first"])]
    for own in _groups(flows, flows["attack"]):
        attack, code = workload.attacks[own["attack"][0] - 1], codes[own["attack"][0] - 1]
        if attack.recorded:
            truth.attacks.extend(_campaigns(attack.name, own))
        elif (span := _span(attack.name, own)).agents:
            truth.label[span.agents, truth.windows_of(span)] = code
            truth.attacks.append(span)
    for span in _program_attacks(site):
        truth.label[span.agents, truth.windows_of(span)] = min(len(kinds) + 1, 127)
        truth.attacks.append(span)
    if len(site.timeline) > 1:
        truth.label[site.absent & (truth.label > 0)] = BENIGN
    truth.attacks.sort(key=lambda attack: attack.start)
    return truth.until(windows)


def _program_attacks(site: Site) -> list[Span]:
    """What a program sends is not known, so it labels its hosts and targets for all the time that it is given."""
    nodes: dict[tuple[str, float, float], set[int]] = {}
    for launch in site.launches:
        if launch.attack:
            targets = [] if launch.target is None else [launch.target]
            own = nodes.setdefault((launch.key.partition(".")[2], launch.start, launch.end), set())
            own.update([launch.host, *targets, *site.plan.servers(targets)])
    spans = [Span(*when, sorted({*site.agent_of[[*own]].tolist()} - {-1})) for when, own in nodes.items()]
    return [span for span in spans if span.agents]


def _follow_flows(site: Site, workload: Workload, codes: list[int], label: np.ndarray) -> np.ndarray:
    """For each flow that is not known to be benign: its first and last packets, and the agents that see it, or -1.
    Labels the windows of recorded packets."""
    rows = np.flatnonzero((workload.flows["attack"] != BENIGN) & (workload.flows["start"] < workload.duration))
    part = workload.subset(rows)
    flows = part.flows
    ends = np.column_stack(
        [*(site.agent_of[flows[end]] for end in ("server", "target", "client")), *_sensors(site, flows)]
    )
    sighted = np.zeros(len(rows), [("attack", "i4"), ("first", "f8"), ("last", "f8"), ("agents", "i4", ends.shape[1])])
    sighted["attack"], sighted["first"], sighted["agents"] = flows["attack"], np.inf, -1
    marks = np.array([UNLABELLED, BENIGN, *codes], np.int8)[flows["attack"] + 1]
    recorded = np.array([True, True, *(attack.recorded for attack in workload.attacks)])[flows["attack"] + 1]
    for planned in part.packets(100 * site.window):
        flow, sent, back = planned["flow"], planned["time"], planned["back"]
        arrives, lag = ~part.outages.cut_off(flow, sent), flows["lag"][flow]
        at_server, at_client, visible = sent + ~back * lag, sent + back * lag, arrives | (ends[flow, 2] >= 0)
        np.minimum.at(sighted["first"], flow[visible], sent[visible])
        np.maximum.at(sighted["last"], flow[visible], at_server[visible])
        for end in range(ends.shape[1]):
            sees, times = (visible, at_client) if end == _CLIENT else (arrives, at_server)
            sighted["agents"][flow[sees], end] = ends[flow[sees], end]
            hit = sees & recorded[flow] & (ends[flow, end] >= 0) & (times < label.shape[1] * site.window)
            _mark(label, ends[flow[hit], end], (times[hit] // site.window).astype(int), marks[flow[hit]])
    return sighted


def _sensors(site: Site, flows: np.ndarray) -> list[np.ndarray]:
    """For each sensor, by flow: its agent if the flow begins on a route that passes it, and else -1."""
    phase_of = np.searchsorted([phase.start for phase in site.timeline[1:]], flows["start"], side="right")
    columns = []
    for sensor in site.plan.sensors.values():
        passing = np.zeros(len(flows), bool)
        for number, phase in enumerate(site.timeline):
            own = phase_of == number
            passing[own] = passes(site.plan, sensor, flows["client"][own], flows["server"][own], phase.routes)
        columns.append(np.where(passing, site.agent_of[sensor], -1))
    return columns


def _mark(label: np.ndarray, agents: np.ndarray, windows: np.ndarray, marks: np.ndarray) -> None:
    """A flow with no label vouches for neither of its ends, and a known attack outranks it."""
    unknown, attack = (marks < 0) & (label[agents, windows] == BENIGN), marks > 0
    label[agents[unknown], windows[unknown]] = UNLABELLED
    label[agents[attack], windows[attack]] = marks[attack]


def _campaigns(name: str, flows: np.ndarray) -> list[Span]:
    """The recorded flows of one label, as attacks: bursts at each host, joined where they overlap in time."""
    flows = flows[(flows["agents"] >= 0).any(axis=1)]
    hosts, bursts = flows["agents"][np.arange(len(flows)), (flows["agents"] >= 0).argmax(axis=1)], []
    for own in _groups(flows, hosts):
        gaps = own["first"][1:] - np.maximum.accumulate(own["last"])[:-1]
        bursts += [_span(name, burst) for burst in np.split(own, np.flatnonzero(gaps >= QUIET_S) + 1)]
    campaigns: list[Span] = []
    for burst in sorted(bursts, key=lambda burst: burst.start):
        if campaigns and burst.start <= campaigns[-1].end:
            last = campaigns.pop()
            burst = Span(name, last.start, max(last.end, burst.end), sorted({*last.agents, *burst.agents}))
        campaigns.append(burst)
    return campaigns


def _groups(flows: np.ndarray, keys: np.ndarray) -> list[np.ndarray]:
    """The flows of each key, in their order."""
    order = keys.argsort(kind="stable")
    return np.split(flows[order], np.flatnonzero(np.diff(keys[order])) + 1) if len(flows) else []


def _span(name: str, flows: np.ndarray) -> Span:
    agents = np.unique(flows["agents"])
    return Span(name, flows["first"].min(), flows["last"].max(), agents[agents >= 0].tolist())
