"""Everything that is sent in one run or training episode, and where each packet is seen."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise

import numpy as np
from numba import njit

from testbed.plan.seeds import Purpose, RandomStreams
from testbed.plan.sensors import leaves_home
from testbed.plan.servers import holding_ports, plan_requests
from testbed.plan.site import ResolvedStream, Site
from topology import port_maps
from topology.links import FORGED_DESTINATION, FORGED_SOURCE, JOURNEY
from topology.plan import FORGED, Plan
from topology.transit import severed
from traffic.flows import BENIGN, FLOW, IN_TURNS, PACKET, REFUSED, SYN, TCP, TCP_HEADERS
from traffic.generate import generate, spans
from traffic.kinds import WEB_PORT
from traffic.meter import IDLE_S
from traffic.outages import OUTAGE, Outages
from traffic.profiles import STEADY
from traffic.requests import as_requests
from traffic.schedule import Schedule, as_logged
from traffic.servers.requests import REQUEST

_ANSWER_S = 0.001  # a host takes this long to answer


@dataclass(frozen=True)
class Burst:
    """One time that a stream is on."""

    stream: ResolvedStream
    span: tuple[float, float]
    attack: bool


@dataclass(frozen=True)
class Attack:
    name: str
    kind: str
    recorded: bool = False


@dataclass(frozen=True)
class Workload:
    duration: float
    flows: np.ndarray  # FLOW, by start
    script: np.ndarray | None
    attacks: list[Attack]  # what `attack` 1, 2, ... stand for
    port_maps: np.ndarray
    public: np.ndarray  # by flow: the client's address as its server sees it
    forged: np.ndarray  # by flow: the address that its client sends from, if that is spoofed; else 0
    dialled: np.ndarray  # by flow: the address that its client sends to
    outages: Outages = field(default_factory=Outages)
    cut_time: dict[int, float] = field(default_factory=dict)  # see `Source`
    requests: np.ndarray = field(default_factory=lambda: np.zeros(0, REQUEST))  # of the flows that go to servers
    homes: dict[int, np.ndarray] = field(default_factory=dict)  # see `Site`

    def schedule(self) -> Schedule:
        return Schedule(self.flows, self.script, self.outages)

    def subset(self, rows: np.ndarray) -> "Workload":
        """Just those flows, whose rows are in order."""

        def renumbered(table: np.ndarray) -> np.ndarray:
            table = table[np.isin(table["flow"], rows)]
            table["flow"] = rows.searchsorted(table["flow"])
            return table

        script, outages = None if self.script is None else renumbered(self.script), renumbered(self.outages.rows)
        by_flow = {name: getattr(self, name)[rows] for name in ("flows", "public", "forged", "dialled")}
        return replace(self, **by_flow, script=script, outages=Outages(outages), requests=renumbered(self.requests))

    def as_frames(self, with_syns: bool = False) -> "Workload":
        """Flows to servers are made by sockets or by their model, and have no packets here. `with_syns`, the
        half-open ones keep their SYN, which no socket could send."""
        if not len(self.requests):
            return self
        flows, rows, syns = self.flows.copy(), self.requests["flow"], self.requests["half_open"] & with_syns
        flows["packets_out"][rows], flows["bytes_out"][rows] = syns, syns * TCP_HEADERS
        flows["packets_back"][rows] = flows["bytes_back"][rows] = 0
        return replace(self, flows=flows)

    def attack_times(self) -> list[tuple[str, float, float, float]]:
        """Of each attack: its name, when its first and its last flow begin, and when its flows are planned to end."""
        flows = self.flows[self.flows["attack"] > BENIGN]
        flows, times = flows[flows["attack"].argsort(kind="stable")], []
        for own in np.split(flows, np.flatnonzero(np.diff(flows["attack"])) + 1) if len(flows) else []:
            name, starts = self.attacks[own["attack"][0] - 1].name, own["start"]
            times.append((name, float(starts[0]), float(starts[-1]), float((starts + own["duration"]).max())))
        return times

    def packets(self, step: float) -> Iterator[np.ndarray]:
        """The schedule, `step` seconds at a time."""
        schedule = self.schedule()
        for number in range(int(np.ceil(self.duration / step))):
            yield schedule.until(min((number + 1) * step, self.duration))

    def journeys(self, planned: np.ndarray, plan: Plan) -> np.ndarray:
        journeys = np.empty(len(planned), JOURNEY)
        _journeys(planned, self.flows, self.forged, plan.owner, journeys)
        return journeys

    def seen(self, planned: np.ndarray, sightings: np.ndarray, plan: Plan) -> np.ndarray:
        """The PACKETs that those SIGHTINGs of rows of `planned` show."""
        packets = np.empty(len(sightings), PACKET)
        _seen(planned, sightings, self.flows, self.public, self.forged, self.dialled, plan.address, plan.owner, packets)
        for sensor, home in self.homes.items():
            own = packets["node"] == sensor
            packets["outgoing"][own] = leaves_home(packets[own], home)
        return packets


def plan_run(site: Site) -> Workload:
    randomness = RandomStreams(Purpose.RUN, site.scenario.seed)
    bursts = [
        Burst(stream, span, attack)
        for attack, streams in ((False, site.benign), (True, site.attacks))
        for stream in streams
        for span in spans(stream.settings, site.duration, randomness(f"{stream.name} starts"))
    ]
    return build(site, bursts, site.duration, randomness)


def build(site: Site, bursts: Sequence[Burst], duration: float, randomness: RandomStreams) -> Workload:
    plan = site.plan
    recorded, script = site.source.part(randomness.purpose, duration)
    attacks = [Attack(name, name, recorded=True) for name in site.source.categories]
    parts, repeats = [recorded], dict.fromkeys((burst.stream.name for burst in bursts), 0)
    sources, in_turns = [np.zeros(len(recorded), np.uint32)], [np.zeros(len(recorded), bool)]
    for burst in bursts:
        stream, settings = burst.stream, burst.stream.settings
        repeats[stream.name] += 1
        part = _flows(site, burst, duration, randomness, repeats[stream.name])
        if burst.attack:
            attacks.append(Attack(stream.name.partition(".")[2], settings.kind))
            part["attack"] = len(attacks)
        part["seed"] = randomness(f"{stream.name} packets", repeats[stream.name]).integers(1 << 32, size=len(part))
        parts.append(part)
        sources.append(np.zeros(len(part), np.uint32))
        in_turns.append(np.full(len(part), stream.kind.takes_turns and not stream.sessions))
        if settings.spoof:
            rng = randomness(f"{stream.name} sources", repeats[stream.name])
            sources[-1][:] = rng.integers(int(FORGED[1]), int(FORGED[-1]), len(part))
    recorded["seed"] = randomness("recorded packets").integers(1 << 32, size=len(recorded))

    flows = np.concatenate([part.view(np.uint8) for part in parts]).view(FLOW)
    order = flows["start"].argsort(kind="stable")
    flows, forged = flows.take(order), np.concatenate(sources).take(order)
    if script is not None:
        script["flow"] = order.argsort()[script["flow"]]
    turns, stretches = (
        randomness("balancers"),
        [next(p) for _, p in groupby(site.timeline, lambda p: p.absent.tobytes())],
    )
    cuts = flows["start"].searchsorted([phase.start for phase in stretches[1:]])
    for phase, part, spoofed in zip(stretches, np.split(flows, cuts), np.split(forged, cuts), strict=True):
        part["server"] = port_maps.balance(plan, part["client"], part["target"], turns, phase.absent, spoofed)
    flows["lag"] = _trips(site, flows) + _ANSWER_S
    requests = np.zeros(0, REQUEST)
    if site.listeners:
        requests = plan_requests(site.listeners, flows, order >= len(recorded), np.concatenate(in_turns)[order])
    if site.logged:
        as_logged(flows, site.logged_without_flags)
    # A recorded flow keeps its port, unless a NAT or a balancer has to know it by one.
    ported = (order >= len(recorded)) | port_maps.rewritten(plan, flows["client"], flows["server"])
    holding = holding_ports(flows, requests)
    flows["sport"][ported], table = port_maps.assign_ports(
        plan, holding if ported.all() else holding[ported], randomness("ports"), forged[ported] > 0
    )
    public = plan.public(flows["client"], flows["server"], forged)
    cut_time = site.source.cut_time(randomness.purpose, duration, site.window)
    dialled, outages = plan.dialled(flows["client"], flows["target"]), _outages(site, flows, forged)
    return Workload(
        duration, flows, script, attacks, table, public, forged, dialled, outages, cut_time, requests, site.homes
    )


def _trips(site: Site, flows: np.ndarray) -> np.ndarray:
    """By flow: the one-way time over the longest route that it takes, so that no answer precedes its request."""
    trips = site.plan.trip(flows["client"], flows["server"])
    for phase, end in zip(site.timeline, [*(phase.start for phase in site.timeline[1:]), np.inf], strict=True):
        if phase.routes is not site.plan.routes:
            during = (flows["start"] < end) & (flows["start"] + flows["duration"] + 5 * trips >= phase.start)
            detours = site.plan.trip(flows["client"][during], flows["server"][during], phase.routes)
            trips[during] = np.maximum(trips[during], detours)
    return trips


def _flows(site: Site, burst: Burst, duration: float, randomness: RandomStreams, repeat: int) -> np.ndarray:
    stream, load, rng = burst.stream, STEADY, randomness(burst.stream.name, repeat)
    if stream.profile and randomness.purpose == Purpose.RUN:
        load = stream.profile.of_run(duration)
    elif stream.profile:  # streams with the same profile rise and fall together
        load = stream.profile.elsewhere(duration, randomness("profile"))
    where = stream.clients, stream.targets, burst.span, duration
    if stream.sessions:
        flows = stream.sessions[min(randomness.purpose, Purpose.VALIDATE)].draw(stream.settings, *where, rng, load)
    else:
        flows = generate(stream.settings, stream.kind, *where, rng, load)
        if site.logged_requests and (stream.settings.port or stream.kind.port) == WEB_PORT:
            as_requests(flows, site.logged_requests[0], rng)
    ports = site.ports(stream, burst.attack)[flows["target"]]
    # Of a recording's flows, those of its commonest service take the stream's port.
    moved = (ports > 0) & (flows["dport"] == stream.kind.port if stream.sessions else True)
    flows["dport"][moved] = ports[moved]
    return flows


def _outages(site: Site, flows: np.ndarray, forged: np.ndarray) -> Outages:
    """When a link that is down, or a partition, lies between the two ends of a flow."""
    times = pairwise([*(phase.start for phase in site.timeline), np.inf])
    phases = [(phase, span) for phase, span in zip(site.timeline, times, strict=True) if phase.cuts_something]
    if not phases:
        return Outages()
    starts, rows = np.ascontiguousarray(flows["start"]), []
    ends = starts + flows["duration"] + 5 * flows["lag"]  # a handshake may outlast the duration
    all_ended = np.maximum.accumulate(ends)
    for phase, (start, end) in phases:
        during = np.arange(all_ended.searchsorted(start), starts.searchsorted(end))
        during = during[ends[during] >= start]
        client, target, server = (flows[name][during] for name in ("client", "target", "server"))
        cut = during[severed(site.plan, phase, client, server, target != server, forged[during] > 0)]
        rows.append(np.zeros(len(cut), OUTAGE))
        rows[-1]["flow"], rows[-1]["start"], rows[-1]["end"] = cut, start, end
    return Outages(np.concatenate(rows))


@njit(cache=True, nogil=True)
def _journeys(
    planned: np.ndarray, flows: np.ndarray, forged: np.ndarray, owner: np.ndarray, journeys: np.ndarray
) -> None:
    for row in range(len(planned)):
        p, j = planned[row], journeys[row]
        flow = flows[p.flow]
        j.time, j.size, j.hop = p.time, p.size, 0
        j.sender, j.receiver = (
            owner[flow.server if p.back else flow.client],
            owner[flow.client if p.back else flow.server],
        )
        j.balancer = flow.target if flow.target != flow.server else -1
        j.forged = (FORGED_DESTINATION if p.back else FORGED_SOURCE) if forged[p.flow] else 0


@njit(cache=True, nogil=True)
def _seen(
    planned: np.ndarray,
    sightings: np.ndarray,
    flows: np.ndarray,
    public: np.ndarray,
    forged: np.ndarray,
    dialled: np.ndarray,
    address: np.ndarray,
    owner: np.ndarray,
    packets: np.ndarray,
) -> None:
    for row in range(len(sightings)):
        s, seen = sightings[row], packets[row]
        p = planned[s.row]
        flow = flows[p.flow]
        at_client = s.node == owner[flow.client]
        client = (forged[p.flow] or address[flow.client]) if at_client else public[p.flow]
        server = dialled[p.flow]
        if s.node == owner[flow.server]:
            server = address[flow.server]
        elif s.node == flow.target:
            server = address[flow.target]
        seen.src, seen.dst = (server, client) if p.back else (client, server)
        seen.sport, seen.dport = (flow.dport, flow.sport) if p.back else (flow.sport, flow.dport)
        seen.time, seen.node, seen.outgoing = s.time, s.node, p.back != at_client
        seen.seq, seen.ack, seen.size, seen.proto, seen.flags = p.seq, p.ack, p.size, flow.proto, p.flags
        opening = flow.proto != TCP or p.flags & SYN != 0 or flow.state == REFUSED
        answers = flow.state == IN_TURNS or (opening and flow.packets_out > 0 and p.time - flow.start < IDLE_S)
        seen.reply = p.back and answers
