"""The detector process of one host. It gets its own packets and its peers' messages, and nothing else."""

import contextlib
import functools
import math
import os
import pickle
import select
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from detector.classed_table import AGENT
from detector.gossip import wire
from detector.gossip.between import OrganisationExchange
from detector.gossip.exchange import START_S, Exchange
from detector.gossip.keys import Keyring, make_keyrings
from detector.gossip.routes import OF_EXCHANGE, SHARE, Send, places
from detector.gossip.transfer import Addressed, Transfer
from detector.interface import Detector
from detector.response.settings import CALLER
from notation import RunError
from testbed.engine.emulate.live.job import Clock, Job
from testbed.engine.emulate.live.sensor import open_capture
from testbed.engine.gossip_setup import (
    head_start,
    make_alerts,
    make_exchange,
    make_reports,
    make_tamperer,
    make_transfer,
    message_columns,
    message_width,
    summed_floats,
)
from testbed.engine.outcome import to_mask
from testbed.engine.step import Decision, Delivered, HostDetector, make_responder, meter_needs, step
from testbed.engine.window_meter import Reading, WindowMeter
from testbed.plan.analyst import judged
from testbed.plan.poisoning import Poisoning
from testbed.system.installed import memory_mib
from topology.plan import LIVE_PORT
from topology.probe import receive_stamped, stamped_socket
from topology.relay import request_real_time
from traffic.flows import OTHER_HEADERS, PACKET, UDP

_SETTLE_S = 0.001  # real seconds for the kernel to finish storing a window's last packets
_DRAIN_S = 1.0  # real seconds between reads of the capture ring
# Real-time priorities. Gossip goes before other agents' arithmetic, as it would with a CPU for each host.
_GOSSIP, _ARITHMETIC, _WAITING = 5, 3, 1
_NO_CAUSE = (-1, 0)


class Agent:
    def __init__(
        self, job: Job, detectors: Sequence[Detector], agent: int, keys: Keyring, verdicts: np.ndarray
    ) -> None:
        site, width = job.site, message_width(job.models)
        self._job, self._site, self._me = job, site, agent
        self._members = site.peer_groups[site.peer_group[agent]]
        node = int(site.agents[agent])
        self._is_host = node < site.plan.hosts
        self._endpoint = functools.cache(functools.partial(site.plan.gossip_endpoint, node))
        self._gossipers = {*site.plan.address[site.agents].tolist(), *site.plan.nats.values()}
        self._capture = open_capture(site, node, job.ring_frames)
        here = {number: model for number, model in enumerate(job.models) if site.placed(model.name)[agent]}
        self._meter = WindowMeter(np.zeros(node + 1, np.int64), meter_needs(site, here.values()))
        self._responder = make_responder(site, agent) if site.scenario.response and agent in site.acting else None
        self._transfers = {n: make_transfer(site, agent, model.name) for n, model in here.items() if model.shares_bytes}
        self._head_start = head_start(site, job.models) if self._transfers else 0.0
        self._transferred: Counter[int] = Counter()  # IP bytes sent, by detector
        self._unmetered, self._metered_until = np.zeros(0, PACKET), 0.0
        self._messages: dict[int, np.ndarray] = defaultdict(lambda: np.zeros((len(self._members), width), np.float32))
        self._reports = reports = make_reports(site, agent, summed_floats(site, job.models), keys)
        self._udp, self._wire = stamped_socket(LIVE_PORT), wire.Wire(keys, agent, self._members, width, reports)
        self._exchange = make_exchange(site, agent, width, reports, self._messages)
        self._alerts, self._tamperer = make_alerts(site, agent), make_tamperer(site, agent, reports)
        self._sent: list[tuple] = []
        self._received: list[tuple] = []
        self._columns = message_columns(job.models)
        # A user's code may spin, and must not take the machine with it.
        self._arithmetic = _ARITHMETIC if all(choice.entry for choice in site.scenario.detectors.run) else 0
        self._waiting = min(self._arithmetic, _WAITING)
        self._verdicts = verdicts[:, agent]
        poisoning = pickle.loads(job.poisoning.read().data) if site.liars[agent] else None
        self._clock, self._began = Clock(0, 1.0), math.inf  # what comes before its first window is left out
        self._drain(0.0)
        rehearse(job, detectors, agent)  # pays for the first touch of each page before the clock starts
        self._detectors = _start_detectors(job, detectors, agent, poisoning)

    def run(self, clock: Clock, first_window: int) -> None:
        self._clock, self._next_drain, self._opened = clock, 0.0, 0.0
        self._metered_until = self._began = first_window * self._site.window
        self._prioritise(self._waiting)
        try:
            for window in range(first_window, self._site.windows):
                self._decide(window)
                self._learn(window)
            self._window_end = math.inf
            self._serve(self._job.end)
        finally:
            self._prioritise(0)
            self._drain(math.inf)
            report = {
                "drops": self._capture.drops(),
                "rejected": self._wire.rejected,
                "memory_mib": memory_mib(os.getpid()),
            }
            report["false_sent"] = self._tamperer.sent if self._tamperer else 0
            report["false_dropped"] = [*self._reports.rejected.items()] if self._reports else []
            opinions = {number: detector.opinions() for number, detector in self._detectors.items()}
            self._job.logs.note("agent", report | {"opinions": opinions, "transferred": self._transferred})

    def _decide(self, window: int) -> None:
        """Wait for the window's end, take the step on it, and log what came of it."""
        site, numbers, detectors = self._site, [*self._detectors], [*self._detectors.values()]
        stagger = site.stagger[site.peer_group[self._me]]
        self._window_end = end = (window + 1) * site.window
        self._serve(end + stagger + _SETTLE_S / self._clock.slowdown)
        self._prioritise(self._arithmetic)
        began = time.thread_time()
        self._drain(end)
        features, classed, traffic = self._meter.read(window, window * site.window, end)
        classed[:, AGENT] = self._me
        self._window_end += site.window
        row = np.zeros(1, self._job.logs.decisions.dtype)[0]
        row["agent"], row["window"], row["features"], row["scores"] = self._me, window, features[0], np.nan
        row["transfers"] = np.nan, np.nan, 0
        index, alerted = (np.array([self._me]), slice(window, window + 1)), False
        gossip = functools.partial(self._gossip, row, stagger)
        reading, cues = Reading(features[None], classed, traffic), dict[str, str]()
        for decisions in step(site, detectors, index, reading, gossip, self._clock.now):
            now = self._clock.now()
            for place, decision in decisions.items():
                self._record(row, numbers[place], decision)
                if decision.cues:
                    cues[self._job.models[numbers[place]].name] = decision.cues[0]
            if not any(numbers[place] in self._transfers for place in decisions):
                row["decided"] = now
            row["policy_s"] += time.thread_time() - self._cpu_after_gossip
            if row["raised"].any() and not alerted:
                alerted = True
                self._send(self._alerts.alert(window, now))
        if self._responder:
            row["suspects"] = suspects = traffic[0]["suspects"][0]
            if not site.scenario.policy or site.scenario.policy.detector != CALLER:
                self._job.logs.orders.append(self._responder.order(window, self._clock.now(), cues, suspects))
        row["features_s"], row["graph_s"] = self._cpu_before_gossip - began, sum(d.detector.graph_s for d in detectors)
        row["policy_s"] -= row["graph_s"]
        self._prioritise(self._waiting)
        self._job.logs.classed.append(classed.view(self._job.logs.classed.dtype))
        self._job.logs.decisions.append(row)

    def _record(self, row: np.void, number: int, decision: Decision) -> None:
        row["scores"][number], row["raised"][number] = decision.scores.item(), decision.raised.item()
        if number in self._transfers:
            row["transfers"]["decided"][number] = decision.time
        elif not self._job.models[number].width:  # it shares nothing, and is not charged for the wait for gossip
            row["alone"] = max(row["alone"], decision.time - row["waited"])
        for text in decision.reasons.values():
            self._job.logs.explanations.append([(number, self._me, row["window"], text)])

    def _gossip(self, row: np.void, stagger: float, own: list[np.ndarray]) -> Iterator[Delivered]:
        """One message carries the floats of all the detectors, and each that shares bytes has a transfer of its own.
        Each of these ends when every peer's message is in, or at the deadline. `row` is told how they went."""
        window, shared = int(row["window"]), dict(zip(self._detectors, own, strict=True))
        messages, end = self._messages[window], (window + 1) * self._site.window
        self._messages.pop(window - 1, None)
        for number in shared.keys() - self._transfers.keys():
            messages[self._me - self._members.start, self._columns[number]] = shared[number][0, 0]
        self._cpu_before_gossip = time.thread_time()
        self._prioritise(_GOSSIP)
        self._serve(end + stagger + START_S)
        self._opened, deadline = self._clock.now(), end + self._site.scenario.gossip.deadline
        self._send(self._exchange.open(window, self._opened, deadline))
        pending: list[Exchange | OrganisationExchange | Transfer] = [self._exchange]
        if self._head_start:
            self._serve(min(self._opened + self._head_start, deadline), lambda: self._exchange.complete)
            if self._exchange.complete:
                yield self._delivered(pending.pop(), row)
        for number, transfer in self._transfers.items():
            self._send_parts(number, transfer.open(window, shared[number].item(), self._clock.now(), deadline))
            pending.append(transfer)
        while pending:
            self._serve(deadline, lambda: any(machine.complete for machine in pending))
            pending.remove(ended := next((machine for machine in pending if machine.complete), pending[0]))
            yield self._delivered(ended, row)

    def _delivered(self, machine: Exchange | OrganisationExchange | Transfer, row: np.void) -> Delivered:
        self._prioritise(self._arithmetic)
        waited, self._cpu_after_gossip = self._clock.now() - self._opened, time.thread_time()
        return self._bytes(machine, row, waited) if isinstance(machine, Transfer) else self._floats(row, waited)

    def _floats(self, row: np.void, waited: float) -> Delivered:
        messages, held = self._messages[self._exchange.window], self._exchange.heard
        row["alone"], row["waited"], row["heard"] = self._opened, waited, to_mask(held)
        heard = np.array([[[held >> place & 1 for place in range(len(self._members))]]], bool)
        return {
            place: (messages[np.ix_(detector.places, self._columns[number])][:, None], heard)
            for place, (number, detector) in enumerate(self._detectors.items())
            if number not in self._transfers
        }

    def _bytes(self, transfer: Transfer, row: np.void, waited: float) -> Delivered:
        [number] = (number for number, own in self._transfers.items() if own is transfer)
        row["transfers"][number] = np.nan, waited, len(transfer.messages) - 1
        messages = np.array([transfer.messages.get(member, b"") for member in self._members], object)
        heard = np.array([[[member in transfer.messages for member in self._members]]])
        return {[*self._detectors].index(number): (messages[self._detectors[number].places, None, None], heard)}

    def _learn(self, window: int) -> None:
        if due := judged(self._site, window + 1):
            self._prioritise(0)  # training must not hold up the peers that have yet to decide
            for number, detector in self._detectors.items():
                detector.advise(self._verdicts[number, None, due])
            self._prioritise(self._waiting)

    def _prioritise(self, priority: int) -> None:
        if not priority or not request_real_time(priority):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))

    def _serve(self, until: float, done: Callable[[], bool] = lambda: False) -> None:
        """Answer gossip until that time. What has already arrived is read even if we are late."""
        for _ in range(4 * len(self._members)):
            if not self._receive():
                break
        while not done() and (now := self._clock.now()) < until:
            if now >= self._exchange.due:
                waited = self._exchange.due - self._opened
                self._send(self._exchange.wake(now), timer=waited)
            elif now >= self._alerts.due:
                self._send(self._alerts.wake(now))
            elif due := [number for number, transfer in self._transfers.items() if now >= transfer.due]:
                self._send_parts(due[0], self._transfers[due[0]].wake(now))
            elif now >= self._next_drain:
                self._drain(min(now - _SETTLE_S, self._window_end))
            else:
                timers = (transfer.due for transfer in self._transfers.values())
                soonest = min(until, self._exchange.due, self._alerts.due, self._next_drain, *timers)
                if select.select([self._udp], [], [], (soonest - now) * self._clock.slowdown)[0]:
                    self._receive()

    def _receive(self) -> bool:
        try:
            data, _, arrived = receive_stamped(self._udp)
        except BlockingIOError:
            return False
        now, datagram = self._clock.now(), self._wire.unpack(data)
        if isinstance(datagram, wire.PartDatagram):
            if transfer := self._transfers.get(datagram.detector):
                self._send_parts(datagram.detector, transfer.receive(datagram.sender, datagram.part, now))
        elif datagram:
            serial, sender, kind, window, mask, values = datagram
            machine = self._exchange if kind in OF_EXCHANGE else self._alerts
            if kind == SHARE and window >= self._exchange.window:  # first, as this message may complete a report
                self._messages[window][[*places(mask)]] = values
            new, sends = machine.receive(sender, kind, window, mask, now)
            self._received.append((sender, serial, self._clock.at(arrived), now, to_mask(new)))
            self._send(sends, (sender, serial))
        return True

    def _send(self, sends: list[Send], cause: tuple[int, int] = _NO_CAUSE, timer: float = 0.0) -> None:
        if self._tamperer:
            sends = self._tamperer.change(sends, self._clock.now())
        for receiver, kind, window, mask in sends:
            values = self._messages[window][[*places(mask)]].tobytes() if kind == SHARE else b""
            data, now = self._wire.pack(receiver, kind, window, mask, values), self._clock.now()
            self._transmit(receiver, data)
            self._sent.append((self._me, self._wire.serial, receiver, kind, window, len(data) + 28, now, *cause, timer))

    def _send_parts(self, number: int, sends: list[Addressed]) -> None:
        for receiver, part in sends:
            self._transmit(receiver, self._wire.pack_part(receiver, number, part))
            self._transferred[number] += part.size

    def _transmit(self, receiver: int, data: bytes) -> None:
        with contextlib.suppress(BlockingIOError):  # a full socket is loss, which the protocols repair
            self._udp.sendto(data, self._endpoint(self._site.agents[receiver]))

    def _drain(self, until: float) -> None:
        """Meter and record the captured packets from before that time, and write out the gossip logs."""
        logs, clock = self._job.logs, self._clock
        packets = self._capture.read(clock.origin_ns, clock.slowdown)
        gossip = (packets["proto"] == UDP) & (packets["sport"] == LIVE_PORT) & (packets["dport"] >= LIVE_PORT)
        if gossip.any():
            gossip[gossip] = [{*ends} <= self._gossipers for ends in packets[gossip][["src", "dst"]].tolist()]
            # Pieces of bytes are not logged, and what passes a router or NAT is not its own.
            left = packets[gossip & packets["outgoing"] & (packets["seq"] > 0) & self._is_host]
            logs.left.append([(self._me, *row) for row in left[["seq", "time"]].tolist()])
        packets = np.concatenate([self._unmetered, packets[~gossip & (packets["time"] >= self._began)]], dtype=PACKET)
        # A packet that was stored after its window closed counts, here and in the capture, in the next.
        packets["time"] = np.maximum(packets["time"], self._metered_until)
        packets = packets.take(packets["time"].argsort(kind="stable"))
        due, self._unmetered = np.split(packets, [packets["time"].searchsorted(until)])
        self._meter.feed(due)
        self._metered_until = max(until, self._metered_until)
        for log, rows in ((logs.packets, due), (logs.sent, self._sent), (logs.received, self._received)):
            if len(rows):
                log.append(rows)
        self._sent, self._received = [], []
        self._next_drain = clock.now() + _DRAIN_S / clock.slowdown


def _start_detectors(
    job: Job, detectors: Sequence[Detector], agent: int, poisoning: Poisoning | None = None
) -> dict[int, HostDetector]:
    """Those that run on this host, by their place among the models."""
    return {
        number: HostDetector(job.site, model, detector, np.array([agent]), poisoning)
        for number, (model, detector) in enumerate(zip(job.models, detectors, strict=True))
        if job.site.placed(model.name)[agent]
    }


def rehearse(job: Job, detectors: Sequence[Detector], agent: int) -> None:
    """One throw-away window, so that all code is loaded."""
    site, own = job.site, [*_start_detectors(job, detectors, agent).values()]
    meter, packet = WindowMeter(np.zeros(1, np.int64), meter_needs(site, job.models)), np.zeros(1, PACKET)
    packet["size"], packet["proto"] = OTHER_HEADERS, UDP
    meter.feed(packet)
    make_exchange(site, agent, 1).open(0, 0.0, 1.0)
    [keys] = make_keyrings([0])
    keys.verify(0, b"", keys.sign(b""))
    ends = wire.Wire(keys, 0, [0], 1)
    ends.unpack(ends.pack(0, SHARE, 0, 1, bytes(4)))

    def echo(messages: list[np.ndarray]) -> list[Delivered]:
        heard = np.ones((1, 1, len(site.peer_groups[site.peer_group[agent]])), bool)
        return [{place: (messages[place].repeat(len(d.places), axis=0), heard) for place, d in enumerate(own)}]

    features, classed, traffic = meter.read(0, 0.0, 1.0)
    with contextlib.suppress(RunError):  # a user's detector need not cope with a window that its site never sees
        list(step(site, own, (np.array([agent]), slice(0, 1)), Reading(features[None], classed, traffic), echo))
        for detector in own:
            detector.rehearse_reason()
