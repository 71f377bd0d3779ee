"""What really happened, taken from the schedule alone. No detector sees any of this while it runs."""

import math
from dataclasses import dataclass, replace

import numpy as np

from testbed.site import Site
from testbed.workload import Workload
from traffic.flows import BENIGN, UNLABELLED

QUIET_S = 30.0  # after an attack, before alerts count as false; and between a recording's bursts


@dataclass(frozen=True)
class Span:
    """One attack."""

    name: str
    start: float  # its first packet is sent
    end: float  # its last packet is seen
    agents: list[int]  # that it reaches


@dataclass(frozen=True)
class Truth:
    window: float
    label: np.ndarray  # (agents, windows): 0 benign, -1 unknown, else the kind of attack, from 1
    attacks: list[Span]

    def windows_of(self, attack: Span, after: float = 0.0) -> slice:
        return slice(int(attack.start // self.window), int((attack.end + after) // self.window) + 1)

    def clear(self) -> np.ndarray:
        """(windows,): no known attack is on, nor has just ended, anywhere."""
        clear = np.ones(self.label.shape[1], bool)
        for attack in self.attacks:
            clear[self.windows_of(attack, QUIET_S)] = False
        return clear

    def quiet(self) -> np.ndarray:
        """(windows,): known to be attack-free."""
        return self.clear() & (self.label == BENIGN).all(axis=0)

    def since(self, start: float) -> "Truth":
        """What comes before that time is unknown, and so is all of an attack that has begun by then."""
        label = self.label.copy()
        label[:, : math.ceil(start / self.window)] = UNLABELLED
        for attack in (attack for attack in self.attacks if attack.start < start):
            label[:, self.windows_of(attack, QUIET_S)] = UNLABELLED
        return Truth(self.window, label, [attack for attack in self.attacks if attack.start >= start])

    def until(self, windows: int) -> "Truth":
        end = windows * self.window
        attacks = [replace(attack, end=min(attack.end, end)) for attack in self.attacks if attack.start < end]
        return Truth(self.window, self.label[:, :windows], attacks)


def find_truth(site: Site, workload: Workload) -> Truth:
    """A generated attack labels its hosts from its first packet to its last; a recorded one, the windows that
    hold its packets, since a recording does not say what its attacker meant between them.
    """
    window, windows = site.window, site.windows_in(workload.duration)
    label = np.zeros((len(site.agents), windows), np.int8)
    if site.playlist and not site.playlist.labelled:
        label[:] = UNLABELLED
    kinds = sorted({attack.kind for attack in workload.attacks} | {route.stream.kind for route in site.attacks})
    code = np.array([UNLABELLED, BENIGN, *(min(1 + kinds.index(a.kind), 127) for a in workload.attacks)], np.int8)
    generated = np.array([False, False, *(not attack.recorded for attack in workload.attacks)])

    rows = np.flatnonzero((workload.flows["attack"] != BENIGN) & (workload.flows["start"] < workload.duration))
    flows, script = workload.flows.take(rows), workload.script
    if script is not None:
        script = script[workload.flows["attack"][script["flow"]] != BENIGN]
        script["flow"] = rows.searchsorted(script["flow"])
    first, last = np.full(len(flows), np.inf), np.zeros(len(flows))
    server, target, client = (site.agent_of[flows[end]] for end in ("server", "target", "client"))
    recorded = ~generated[flows["attack"] + 1]
    # A recorded flow to a host that nobody monitors counts where it comes from: an infected device, say.
    reached = np.array([np.where(recorded & (server < 0) & (target < 0), client, server), target])
    doubtful = np.where(flows["attack"] == UNLABELLED, client, -1)  # such a flow vouches for neither of its ends
    for planned in replace(workload, flows=flows, script=script).packets(100 * window):
        flow = planned["flow"]
        time = planned["time"] + ~planned["back"] * flows["lag"][flow]
        np.minimum.at(first, flow, planned["time"])
        np.maximum.at(last, flow, time)
        for agents in (*reached[:, flow], doubtful[flow]):
            hit = recorded[flow] & (agents >= 0) & (time < windows * window)
            cell, mark = (agents[hit], (time[hit] // window).astype(int)), code[flows["attack"][flow[hit]] + 1]
            unknown = (mark < 0) & (label[cell] == BENIGN)
            label[cell[0][unknown], cell[1][unknown]] = UNLABELLED
            label[cell[0][mark > 0], cell[1][mark > 0]] = mark[mark > 0]

    truth = Truth(window, label, [])
    order = np.argsort(flows["attack"], kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(flows["attack"][order])) + 1) if len(flows) else []:
        number, agents = flows["attack"][members[0]], np.unique(reached[:, members])
        if generated[number + 1] and agents[-1] >= 0:
            name = workload.attacks[number - 1].name
            span = Span(name, first[members].min(), last[members].max(), agents[agents >= 0].tolist())
            label[span.agents, truth.windows_of(span)] = code[number + 1]
            truth.attacks.append(span)
    known = recorded & (flows["attack"] > 0)
    for agent in np.unique(reached[0, known & (reached[0] >= 0)]).tolist():
        members = np.flatnonzero(known & (reached[0] == agent))
        gaps = first[members[1:]] - np.maximum.accumulate(last[members])[:-1]
        for burst in np.split(members, np.flatnonzero(gaps >= QUIET_S) + 1):
            name, agents = workload.attacks[flows["attack"][burst[0]] - 1].name, np.unique(reached[:, burst])
            truth.attacks.append(Span(name, first[burst].min(), last[burst].max(), agents[agents >= 0].tolist()))
    if len(site.timeline) > 1:
        label[site.absent & (label > 0)] = BENIGN
    truth.attacks.sort(key=lambda attack: attack.start)
    return truth.until(windows)
