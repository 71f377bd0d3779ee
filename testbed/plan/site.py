"""A scenario with every name resolved: its network, its streams and where detectors run.

An *agent* is the detector process of one monitored node. Agents are numbered peer group by peer group.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from detector.gossip.exchange import START_S
from detector.interface import Deployment
from detector.response.settings import POLICY
from notation import SettingError, suggest
from testbed.config.document import Document
from testbed.config.faults import Fault
from testbed.config.response import check_response
from testbed.config.scenario import Scenario, validate
from testbed.plan.organisations import add_organisations
from testbed.plan.peer_groups import Peering, make_peer_groups
from testbed.plan.programs import Launch, plan_launches
from testbed.plan.recorded import load_profile, load_sessions
from testbed.plan.replay import load_trace
from testbed.plan.seeds import Purpose
from testbed.plan.sensors import home_addresses
from testbed.plan.servers import Listener, place_servers
from testbed.plan.source import Source
from testbed.plan.timeline import Phase, make_timeline, newcomers
from topology.plan import Plan, make_plan
from traffic.flows import BENIGN, MIDSTREAM, TCP
from traffic.generate import packets_per_flow
from traffic.kinds import WEB_PORT, Kind, all_kinds
from traffic.profiles import RateProfile
from traffic.requests import ACCESS_LOG
from traffic.servers.settings import Program
from traffic.sessions import Sessions
from traffic.settings import RESAMPLE, Replay, Stream

MAX_FLOWS, MAX_PACKETS, MAX_HOST_WINDOWS = 30_000_000, 2_000_000_000, 10_000_000
_STAGGER_S, _STAGGER_SHARE = 0.0016, 0.4  # for each agent in earlier peer groups; and at most, of the deadline


@dataclass(frozen=True)
class ResolvedStream:
    """A stream, and the nodes that it runs between."""

    name: str
    settings: Stream
    kind: Kind
    clients: list[int]
    targets: list[int]
    sessions: dict[Purpose, Sessions] | None = None  # if it is resampled
    profile: RateProfile | None = None

    @property
    def flows_per_s(self) -> float:
        return self.settings.flows_per_s(len(self.targets))

    @cached_property
    def packets_per_s(self) -> float:
        if self.sessions:
            flows = self.sessions[Purpose.TRAIN].flows
            return self.flows_per_s * float(flows["packets_out"].mean() + flows["packets_back"].mean())
        return self.flows_per_s * packets_per_flow(self.settings.kind, self.kind)

    def arrays(self) -> list[np.ndarray]:
        """All that it took from files."""
        sessions = [part.flows for part in (self.sessions or {}).values()]
        return [*sessions, self.profile.times, self.profile.counts] if self.profile else sessions

    def duty(self, duration: float) -> float:
        """The share of that time for which it is on."""
        left = max(duration - (self.settings.at or 0), 0)
        length = min(self.settings.length or left, left)
        return max(length, left * length / (self.settings.every or np.inf)) / duration


@dataclass(frozen=True)
class Site:
    scenario: Scenario
    plan: Plan
    duration: float
    benign: list[ResolvedStream]
    attacks: list[ResolvedStream]
    source: Source
    timeline: list[Phase]
    agents: np.ndarray  # their nodes
    peer_group: np.ndarray  # by agent: its place in `peer_groups`
    placement: dict[str, np.ndarray]  # by detector: which agents run it

    @property
    def window(self) -> float:
        return self.scenario.detectors.window

    @property
    def windows(self) -> int:
        return self.windows_in(self.duration)

    def windows_in(self, duration: float) -> int:
        return int(duration / self.window + 1e-9)

    @cached_property
    def names(self) -> list[str]:
        return [self.plan.names[node] for node in self.agents]

    @cached_property
    def listeners(self) -> list[Listener]:
        return place_servers(self.scenario, self.plan)

    @cached_property
    def launches(self) -> list[Launch]:
        return plan_launches(self.scenario, self.plan, self.duration)

    @cached_property
    def tapped(self) -> list[int]:
        """The nodes whose packets are saved."""
        return self.plan.resolve(self.scenario.pcaps or [], "pcaps", balancers=True)

    @property
    def runs_programs(self) -> bool:
        """Servers or others, so that the hosts' kernels take part in the traffic."""
        return bool(self.scenario.servers or self.scenario.programs)

    @cached_property
    def peer_groups(self) -> list[range]:
        ends = np.cumsum(np.bincount(self.peer_group)).tolist()
        return [range(start, end) for start, end in zip([0, *ends], ends, strict=False)]

    @cached_property
    def stagger(self) -> list[float]:
        """By peer group: how long after a window's end its agents take it up. If all did at once, they would
        queue for this machine's few cores, and their gossip would measure that."""
        step = min(_STAGGER_S, _STAGGER_SHARE * self.scenario.gossip.deadline / len(self.agents))
        return [members.start * step for members in self.peer_groups]

    @cached_property
    def peering(self) -> Peering:
        return Peering(self.plan, self.agents, self.peer_groups, self.scenario.gossip)

    @cached_property
    def agent_of(self) -> np.ndarray:
        """By node: its agent, or -1."""
        rows = np.full(len(self.plan.names), -1)
        rows[self.agents] = np.arange(len(self.agents))
        return rows

    @cached_property
    def homes(self) -> dict[int, np.ndarray]:
        """By sensor: the addresses that it guards."""
        if not self.plan.sensors:
            return {}
        return home_addresses(
            self.plan, self.source.monitored + [t for r in self.benign + self.attacks for t in r.targets]
        )

    @cached_property
    def training_group(self) -> np.ndarray:
        """By agent: a number for the peers with which it trains. That is its peer group, but a learned graph trains
        on what it should find: the hosts that the same benign streams reach."""
        if self.scenario.gossip.graph != "learned":
            return self.peer_group
        reached = [np.isin(self.agents, self.plan.servers(stream.targets)) for stream in self.benign]
        others = np.where(np.any(reached, axis=0), -1, self.plan.subnet[self.agents])
        numbers: dict[tuple, int] = {}
        return np.array(
            [numbers.setdefault(key, len(numbers)) for key in zip(self.peer_group, others, *reached, strict=True)]
        )

    @cached_property
    def deployment(self) -> Deployment:
        settings, joining = self.scenario.detectors, newcomers(self.scenario.faults, self.plan)
        lag = {"none": 0, "oracle": 1, "analyst": max(round(settings.analyst.delay / self.window), 1)}
        names = frozenset(self.plan.names[host] for host in joining)
        return Deployment(lag[settings.feedback], names, settings.newcomers, seed=self.scenario.seed)

    @cached_property
    def foreseen(self) -> "Site":
        """The site as training may know it: with no faults or programs, none of the `unforeseen` streams, and the
        attacks of `detectors.training.attacks` if that is given."""
        scenario, attacks = self.scenario, self.attacks
        if (taught := scenario.detectors.training.attacks) is not None:
            scenario = scenario.model_copy(update={"attacks": taught})
            attacks = _resolve(scenario, self.plan, self.duration, "attacks", taught)
        known = {
            section: {name: s for name, s in getattr(scenario, section).items() if not _is_unforeseen(s)}
            for section in ("traffic", "attacks")
        }
        benign, attacks = ([r for r in streams if not r.settings.unforeseen] for streams in (self.benign, attacks))
        scenario, timeline = scenario.model_copy(update=known | {"faults": []}), make_timeline([], self.plan, 0)
        return replace(self, scenario=scenario, benign=benign, attacks=attacks, timeline=timeline)

    def placed(self, detector: str) -> np.ndarray:
        """By agent: it runs that detector. One that stands in for the scenario's own runs where the first does."""
        if detector == POLICY:
            return self.agents < self.plan.hosts
        return self.placement.get(detector, next(iter(self.placement.values())))

    @cached_property
    def acting(self) -> list[int]:
        """The agents that can respond: those on hosts."""
        return np.flatnonzero(self.placed(POLICY)).tolist()

    def ports(self, stream: ResolvedStream, attack: bool = False) -> np.ndarray:
        """By target node: the destination port of the stream's flows; 0 where each flow draws its own.

        An attack goes to the port of the service that it imitates. On another, the port alone would give it away.
        """
        kind, plan = stream.kind, self.plan
        ports = np.full(len(plan.names), stream.settings.port or kind.fixed_port, np.uint16)
        if stream.settings.port or not kind.fixed_port:
            return ports
        for balancer in plan.balancers.values():
            ports[balancer.node] = balancer.port
        if not attack:
            return ports
        # Later lines win: any service for a web attack, then the balancer's, then benign streams of the same sort.
        streams = [(other, other.kind) for other in sorted(self.benign, key=lambda r: r.flows_per_s)]
        if kind.port == WEB_PORT:
            for other in (other for other, its in streams if its.proto == kind.proto and its.fixed_port):
                hosts = [target for target in other.targets if target < plan.hosts]
                ports[hosts] = self.ports(other)[hosts]
            for balancer in plan.balancers.values():
                ports[balancer.backends] = balancer.port
            for target, port in self._recorded_ports.items():
                ports[[target, *plan.servers([target])]] = port
        for other in (other for other, its in streams if (its.proto, its.port) == (kind.proto, kind.port)):
            theirs = self.ports(other)
            ports[other.targets] = theirs[other.targets]
            for balancer in (balancer for balancer in plan.balancers.values() if balancer.node in other.targets):
                ports[balancer.backends] = theirs[balancer.node]
        return ports

    @cached_property
    def _recorded_ports(self) -> dict[int, int]:
        """By target: its busiest TCP port in the recording's part for learning, unless it also serves the web's."""
        flows = self.source.part(Purpose.TRAIN, self.source.seconds(Purpose.TRAIN))[0]
        flows = flows[(flows["proto"] == TCP) & (flows["attack"] <= BENIGN)]
        services, counts = np.unique(flows["target"].astype(np.int64) << 16 | flows["dport"], return_counts=True)
        by_rank = services[np.lexsort((counts, services & 0xFFFF == WEB_PORT))].tolist()
        aimed_at = {target for stream in self.attacks for target in stream.targets}
        return {
            target: port for target, port in (divmod(service, 1 << 16) for service in by_rank) if target in aimed_at
        }

    @cached_property
    def logged(self) -> list[np.ndarray]:
        """The FLOWs that come from a recording and whose packets it does not give."""
        resampled = [part.flows for stream in self.benign + self.attacks for part in (stream.sessions or {}).values()]
        replayed = self.source.arrays()
        return resampled + (replayed if len(replayed) == 1 else [])

    @cached_property
    def logged_requests(self) -> list[np.ndarray]:
        """Those of them that come from a web server's access log."""
        parts = [part for stream in self.benign + self.attacks for part in (stream.sessions or {}).values()]
        replayed = self.source.arrays() if self.source.format == ACCESS_LOG else []
        return [part.flows for part in parts if part.format == ACCESS_LOG] + replayed

    @cached_property
    def logged_without_flags(self) -> bool:
        states = [flows["state"][flows["proto"] == TCP] for flows in self.logged]
        return any(map(len, states)) and all((own == MIDSTREAM).all() for own in states)

    def running(self, margin: float = START_S) -> np.ndarray:
        """(agents, windows): no fault stops it from the window's start until `margin` after its end."""
        return ~self._during([phase.stopped for phase in self.timeline], margin)

    @cached_property
    def counted(self) -> np.ndarray:
        """(agents, windows): it neither lies nor is absent."""
        return ~self._during([phase.ignored for phase in self.timeline], START_S)

    @cached_property
    def absent(self) -> np.ndarray:
        """(agents, windows)"""
        return self._during([phase.absent for phase in self.timeline], START_S)

    @cached_property
    def liars(self) -> np.ndarray:
        """By agent: it lies at some time."""
        return ~(self.counted | self.absent).all(axis=1)

    def tampering(self, fault: Fault) -> np.ndarray:
        """By agent: that `tamper` fault names it, and it has peers in other organisations."""
        named = np.isin(self.agents, self.plan.resolve(fault.tamper or [], ""))
        return named & (np.array([*map(len, self.peering.delegations)])[self.peer_group] > 1)

    def _during(self, marks: list[np.ndarray], margin: float) -> np.ndarray:
        """(agents, windows) that overlap a phase in which their node is marked."""
        marked, starts = np.zeros((len(self.agents), self.windows), bool), np.arange(self.windows) * self.window
        times = [*(phase.start for phase in self.timeline), np.inf]
        for nodes, (start, end) in zip(marks, itertools.pairwise(times), strict=True):
            first, last = starts.searchsorted([start - self.window - margin, end - 1e-9])
            marked[nodes[self.agents], first:last] = True
        return marked

    def estimate(self) -> tuple[float, float]:
        """About how many flows and packets the run has."""
        flows, packets = map(float, self.recorded())
        for stream in self.benign + self.attacks:
            seconds = stream.duty(self.duration) * self.duration
            flows, packets = flows + seconds * stream.flows_per_s, packets + seconds * stream.packets_per_s
        return flows, packets

    def recorded(self) -> tuple[int, int]:
        """How many flows and packets the run replays."""
        return self.source.count(Purpose.RUN, self.duration)


def open_site(written: Document) -> Site:
    with written.locating():
        return make_site(validate(written))


def make_site(scenario: Scenario) -> Site:
    if len(replays := scenario.replays) > 1:
        raise SettingError("traffic", "only one entry can be a replay; list all the files under its `file`")
    source: Source
    if replays:
        plan, source = load_trace(scenario, *next(iter(replays.items())))
    elif scenario.topology.source:
        raise SettingError("topology.from", "there is no recording; add `traffic: {recorded: {kind: replay}}`")
    elif scenario.duration is None:
        raise SettingError("duration", "it is missing; add one, as in `duration: 60s`")
    else:
        plan, source = make_plan(scenario.topology), Source()
    duration = min(scenario.duration or np.inf, source.seconds(Purpose.RUN))
    add_organisations(plan, scenario.organisations)

    benign = _resolve(scenario, plan, duration, "traffic", scenario.traffic)
    attacks = _resolve(scenario, plan, duration, "attacks", scenario.attacks)
    if not benign and not attacks and not replays:
        problem = "detectors cannot learn from programs alone" if scenario.programs else "there is none"
        raise SettingError(
            "traffic", f"{problem}; add a stream, as in `web: {{kind: http, from: A, to: B, rate: 9/s}}`"
        )
    _resolve(scenario, plan, duration, "detectors.training.attacks", scenario.detectors.training.attacks or {})
    usual = source.monitored + [host for stream in benign + attacks for host in plan.servers(stream.targets)]
    for key, program in scenario.programs.items():
        usual += plan.servers(plan.resolve(program.to or [], f"{key}.to", balancers=True))
    placed = _place_detectors(scenario, plan, usual)
    peer_groups = make_peer_groups(plan, sorted(set().union(*placed.values())), scenario.gossip)
    agents, peer_group = np.concatenate(peer_groups), np.repeat(np.arange(len(peer_groups)), [*map(len, peer_groups)])
    placement = {name: np.isin(agents, nodes) for name, nodes in placed.items()}
    timeline = make_timeline(scenario.faults, plan, duration)
    site = Site(scenario, plan, duration, benign, attacks, source, timeline, agents, peer_group, placement)
    site = replace(site, scenario=scenario.model_copy(update={"gossip": site.peering.suited(site.window)}))
    _check(site)
    return site


def _is_unforeseen(entry: Stream | Replay | Program) -> bool:
    return isinstance(entry, Program) or (isinstance(entry, Stream) and entry.unforeseen)


def _resolve(
    scenario: Scenario, plan: Plan, duration: float, section: str, entries: Mapping[str, object]
) -> list[ResolvedStream]:
    kinds, resolved = all_kinds(scenario.kinds), []
    for name, settings in entries.items():
        if not isinstance(settings, Stream):
            continue
        key = f"{section}.{name}"
        clients = plan.resolve(settings.source, f"{key}.from")
        targets = plan.resolve(settings.to, f"{key}.to", balancers=True)
        plan.check_reach(clients, targets, f"{key}.to")
        sessions, kind = load_sessions(key, settings) if settings.kind == RESAMPLE else (None, kinds[settings.kind])
        profile = load_profile(f"{key}.profile", settings.profile, duration) if settings.profile else None
        resolved.append(ResolvedStream(key, settings, kind, clients, targets, sessions, profile))
    return resolved


def _place_detectors(scenario: Scenario, plan: Plan, usual: list[int]) -> dict[str, list[int]]:
    settings = scenario.detectors
    for hosts in (settings.hosts, *(choice.hosts for choice in settings.run)):
        plan.add_sensors(hosts or [])
    if settings.hosts:
        usual = plan.resolve(settings.hosts, "detectors.hosts", balancers=True)
    placed = {}
    for number, choice in enumerate(settings.run):
        key, placed[choice.label] = f"detectors.run.{number}", usual
        if choice.hosts:
            placed[choice.label] = plan.resolve(choice.hosts, f"{key}.hosts", balancers=True)
        elif choice.entry and choice.entry.at_balancers:
            if not plan.balancers:
                raise SettingError(key, f"{choice.use} runs on a balancer, and there is none; remove it or add one")
            placed[choice.label] = [balancer.node for balancer in plan.balancers.values()]
    if settings.baseline and settings.baseline not in placed:
        raise SettingError(
            "detectors.baseline", f'"{settings.baseline}" is not run; {suggest(settings.baseline, placed)}'
        )
    return placed


def _check_ports(site: Site) -> None:
    """Flows from outside a NAT must go to ports that it forwards."""
    for attack, streams in ((False, site.benign), (True, site.attacks)):
        for stream in streams:
            ports, flows = site.ports(stream, attack), [part.flows for part in (stream.sessions or {}).values()]
            others = {port for own in flows for port in np.unique(own["dport"]).tolist()} - {stream.kind.port}
            for target in stream.targets:
                site.plan.check_forwarded(stream.clients, target, {int(ports[target]), *others}, f"{stream.name}.to")
    for name in site.scenario.replays:
        recorded = site.source.arrays()[0]
        for target in site.plan.forwards:
            own = recorded[recorded["target"] == target]
            site.plan.check_forwarded(own["client"], target, set(own["dport"].tolist()), f"traffic.{name}.to")


def _check(site: Site) -> None:
    deadline = site.scenario.gossip.deadline
    if deadline >= site.window:
        problem = f"{deadline:g}s is not shorter than the window of {site.window:g}s; try {site.window / 3:.2g}s"
        raise SettingError("gossip.deadline", problem)
    if not site.windows:
        raise SettingError("duration", f"{site.duration:g}s does not hold one window of {site.window:g}s; lengthen it")
    if site.scenario.warm_up >= site.duration:
        raise SettingError("warm_up", f"it leaves nothing of the run's {site.duration:g}s; shorten it")
    if not site.source.finite and all(stream.settings.unforeseen for stream in site.benign + site.attacks):
        raise SettingError("traffic", "every stream is unforeseen, which leaves nothing to learn from; unmark one")
    for number, fault in enumerate(site.scenario.faults):
        if fault.poison and not np.isin(site.plan.resolve(fault.poison, ""), site.agents).any():
            raise SettingError(f"faults.{number}.poison", "no detector runs there; name a monitored host")
        if fault.tamper and not site.tampering(fault).any():
            problem = "no detector there has peers in another organisation, so it has nothing to tamper with"
            raise SettingError(
                f"faults.{number}.tamper", f"{problem}; name an organisation, and use `gossip.graph: all`"
            )
    if (site.listeners or site.launches) and site.scenario.slowdown != 1:
        problem = "it cannot stretch TCP's timers, so servers and programs need real time"
        raise SettingError("slowdown", f"{problem}; remove it, and lower the rates if the run is invalid")
    if site.scenario.response:
        check_response(site.scenario, site.plan, site.agents, site.placement)
    if site.plan.forwards:
        _check_ports(site)
    watched = {"pcaps": site.tapped}
    for number, choice in enumerate(site.scenario.detectors.run):
        if choice.outside:
            watched[f"detectors.run.{number}"] = site.agents[site.placed(choice.label)].tolist()
    for key, nodes in watched.items():
        if max(nodes, default=0) >= site.plan.hosts + len(site.plan.balancers):
            raise SettingError(key, f"it captures only on hosts and balancers; leave out {site.plan.names[max(nodes)]}")
    flows, packets = site.estimate()
    for what, count, limit in (
        ("flows", flows, MAX_FLOWS),
        ("packets", packets, MAX_PACKETS),
        ("host-windows", site.windows * len(site.agents), MAX_HOST_WINDOWS),
    ):
        if count > limit:
            problem = f"about {count:,.0f} {what} is over the limit of {limit:,} for one run"
            raise SettingError("duration", f"{problem}; shorten it and sweep over `seed`, or lower the rates")
