"""The detector process of one host. It gets its own packets and its peers' messages, and nothing else."""

import contextlib
import functools
import math
import os
import pickle
import select
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from detector.features import summarise
from detector.gossip import wire
from detector.gossip.exchange import START_S
from detector.gossip.routes import SHARE, WANT, Send, places
from detector.interface import Detector, Peers
from notation import RunError
from testbed.analyst import judged
from testbed.live.job import Clock, Job
from testbed.outcome import to_mask
from testbed.peers import make_alerts, make_exchange, message_width
from topology.plan import LIVE_PORT, dotted
from topology.probe import receive_stamped, stamped_socket
from topology.relay import hurry
from traffic.capture import Capture
from traffic.flows import OTHER_HEADERS, PACKET, UDP
from traffic.meter import Meter

_SETTLE_S = 0.001  # real seconds for the kernel to finish storing a window's last packets
_DRAIN_S = 1.0  # real seconds between reads of the capture ring
# Real-time priorities. Gossip goes before other agents' arithmetic, as it would with a CPU for each host.
_GOSSIP, _ARITHMETIC, _WAITING = 5, 3, 1
_NO_CAUSE = (-1, 0)
_dotted = functools.cache(dotted)


class Mind:
    """One host's detectors: the 1 x 1 case of the array interface."""

    def __init__(self, job: Job, detectors: Sequence[Detector], agent: int) -> None:
        site = job.site
        members = site.circles[site.circle[agent]]
        self._parts, column = [], 0
        for number, (model, detector) in enumerate(zip(job.models, detectors, strict=True)):
            columns, column = slice(column, column + model.width), column + model.width
            if site.placement[model.name][agent]:
                among = np.flatnonzero(site.placement[model.name][members])
                names, own = [site.names[members[p]] for p in among], np.flatnonzero(among == agent - members.start)
                self._parts.append((number, detector, detector.start([site.names[agent]]), columns, among, names, own))
        self.scores, self._width = np.full(len(detectors), np.nan, np.float32), column

    def share(self, window: np.ndarray) -> np.ndarray:
        message = np.zeros(self._width, np.float32)
        for _, detector, state, columns, *_ in self._parts:
            message[columns] = detector.share(window[None], state)[0, 0]
        return message

    def score(self, window: np.ndarray, messages: np.ndarray, heard: np.ndarray, sharing: bool) -> None:
        """Fills in `scores` for the detectors that share, or for those that do not."""
        for number, detector, state, columns, among, names, own in self._parts:
            if bool(detector.width) == sharing:
                peers = Peers(names, own, messages[among, None, columns], heard[None, None, among])
                self.scores[number] = detector.score(window[None], peers, state)[0, 0]

    @property
    def graph_s(self) -> float:
        return sum(detector.graph_s for _, detector, *_ in self._parts)

    def advise(self, verdicts: np.ndarray) -> None:
        for number, detector, state, *_ in self._parts:
            detector.advise(verdicts[number, None], state)

    def opinions(self, name: str) -> dict[int, dict[str, Any]]:
        return {number: detector.opinions([name], state)[0] for number, detector, state, *_ in self._parts}


class Agent:
    def __init__(self, job: Job, detectors: Sequence[Detector], agent: int, key: bytes, verdicts: np.ndarray) -> None:
        site, width = job.site, message_width(job.models)
        self._job, self._site, self._me = job, site, agent
        self._members = site.circles[site.circle[agent]]
        self._addresses = site.plan.address[site.agents]
        node, self._endpoints = int(site.agents[agent]), set(self._addresses.tolist())
        self._capture = Capture("eth0", int(site.plan.address[node]), node, job.ring_frames)
        self._rows, self._meter = np.zeros(node + 1, np.int64), Meter()
        self._unmetered, self._metered_until = np.zeros(0, PACKET), 0.0
        self._udp, self._wire = stamped_socket(LIVE_PORT), wire.Wire(key, agent, self._members, width)
        self._exchange, self._alerts = make_exchange(site, agent, width), make_alerts(site, agent)
        self._messages: dict[int, np.ndarray] = defaultdict(lambda: np.zeros((len(self._members), width), np.float32))
        self._sent: list[tuple] = []
        self._received: list[tuple] = []
        self._thresholds = np.array([model.threshold for model in job.models])
        # A user's code may spin, and must not take the machine with it.
        self._arithmetic = _ARITHMETIC * all(choice.entry for choice in site.scenario.detectors.run)
        self._verdicts = verdicts[:, agent]
        self._lies = pickle.loads(job.lies.read().data) if site.liars[agent] else None
        self._clock, self._began = Clock(0, 1.0), math.inf  # what comes before its first window is left out
        self._drain(0.0)
        rehearse(job, detectors, agent)  # pays for the first touch of each page before the clock starts
        self._mind = Mind(job, detectors, agent)

    def run(self, clock: Clock, first_window: int) -> None:
        self._clock, self._next_drain, self._opened = clock, 0.0, 0.0
        site, ringing = self._site, np.zeros(len(self._thresholds), bool)
        self._metered_until = self._began = first_window * site.window
        turn = site.turns[site.circle[self._me]]
        self._prioritise(min(self._arithmetic, _WAITING))
        try:
            for window in range(first_window, site.windows):
                self._window_end = end = (window + 1) * site.window
                self._serve(end + turn + _SETTLE_S / clock.slowdown)
                self._prioritise(self._arithmetic)
                began = time.thread_time()
                self._drain(end)
                features = summarise(self._meter.close(end), self._rows, 1, window * site.window, end)
                self._window_end += site.window
                seen = self._lies.told(features, (self._me, window)) if self._lies else features
                self._messages[window][self._me - self._members.start] = self._mind.share(seen)
                self._messages.pop(window - 1, None)
                features_s = time.thread_time() - began

                self._prioritise(_GOSSIP)
                self._serve(end + turn + START_S)
                self._opened, deadline = clock.now(), end + site.scenario.gossip.deadline
                self._send(self._exchange.open(window, self._opened, deadline))
                self._serve(deadline, lambda: self._exchange.complete)
                self._prioritise(self._arithmetic)

                began, heard = time.thread_time(), self._exchange.held[window]
                among = np.array([heard >> place & 1 for place in range(len(self._members))], bool)
                # Those that share nothing come after the gossip, which they would hold up, and are not charged for it.
                waited = clock.now() - self._opened
                self._mind.score(seen, self._messages[window], among, sharing=False)
                alone = clock.now() - waited
                self._mind.score(seen, self._messages[window], among, sharing=True)
                scores = np.where(site.counted[self._me, window], self._mind.scores, np.nan)
                decided, graph_s = clock.now(), self._mind.graph_s
                costs = features_s, graph_s, time.thread_time() - began - graph_s
                if ((scores > self._thresholds) & ~ringing).any():
                    self._send(self._alerts.alert(window, decided))
                self._prioritise(min(self._arithmetic, _WAITING))
                ringing = scores > self._thresholds
                self._job.logs.decisions.append(
                    [(self._me, window, decided, alone, to_mask(heard), features[0], scores, *costs)]
                )
                if due := judged(site, window + 1):
                    self._prioritise(0)  # training must not hold up the peers that have yet to decide
                    self._mind.advise(self._verdicts[:, due])
                    self._prioritise(min(self._arithmetic, _WAITING))
            self._window_end = math.inf
            self._serve(self._job.end)
        finally:
            self._prioritise(0)
            self._drain(math.inf)
            report = {"drops": self._capture.drops(), "rejected": self._wire.rejected, "memory_mib": _memory_mib()}
            name = site.names[self._me]
            self._job.logs.note("agent", report | {"name": name, "opinions": self._mind.opinions(name)})

    def _prioritise(self, priority: int) -> None:
        if not priority or not hurry(priority):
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
            elif now >= self._next_drain:
                self._drain(min(now - _SETTLE_S, self._window_end))
            else:
                soonest = min(until, self._exchange.due, self._alerts.due, self._next_drain)
                if select.select([self._udp], [], [], (soonest - now) * self._clock.slowdown)[0]:
                    self._receive()

    def _receive(self) -> bool:
        try:
            data, _, arrived = receive_stamped(self._udp)
        except BlockingIOError:
            return False
        now = self._clock.now()
        if datagram := self._wire.unpack(data):
            serial, sender, kind, window, mask, values = datagram
            machine = self._exchange if kind in (SHARE, WANT) else self._alerts
            new, sends = machine.receive(sender, kind, window, mask, now)
            if new and kind == SHARE:
                origins = [*places(mask)]
                fresh = [row for row, origin in enumerate(origins) if new >> origin & 1]
                self._messages[window][[*places(new)]] = values[fresh]
            self._received.append((sender, serial, self._clock.at(arrived), now, to_mask(new)))
            self._send(sends, (sender, serial))
        return True

    def _send(self, sends: list[Send], cause: tuple[int, int] = _NO_CAUSE, timer: float = 0.0) -> None:
        for receiver, kind, window, mask in sends:
            values = self._messages[window][[*places(mask)]].tobytes() if kind == SHARE else b""
            data, now = self._wire.pack(receiver, kind, window, mask, values), self._clock.now()
            with contextlib.suppress(BlockingIOError):  # a full socket is loss, which the protocol repairs
                self._udp.sendto(data, (_dotted(self._addresses[receiver]), LIVE_PORT))
            self._sent.append((self._me, self._wire.serial, receiver, kind, window, len(data) + 28, now, *cause, timer))

    def _drain(self, until: float) -> None:
        """Meter and record the captured packets from before that time, and write out the gossip logs."""
        logs, clock = self._job.logs, self._clock
        packets = self._capture.read(clock.origin_ns, clock.slowdown)
        gossip = (packets["proto"] == UDP) & (packets["sport"] == LIVE_PORT) & (packets["dport"] == LIVE_PORT)
        if gossip.any():
            gossip[gossip] = [{*ends} <= self._endpoints for ends in packets[gossip][["src", "dst"]].tolist()]
            logs.left.append(
                [(self._me, *row) for row in packets[gossip & packets["outgoing"]][["seq", "time"]].tolist()]
            )
        packets = np.concatenate([self._unmetered, packets[~gossip & (packets["time"] >= self._began)]], dtype=PACKET)
        # A packet that was stored after its window closed counts, here and in the recording, in the next.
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


def rehearse(job: Job, detectors: Sequence[Detector], agent: int) -> None:
    """One throw-away window, so that all code is loaded."""
    meter, mind = Meter(), Mind(job, detectors, agent)
    packet = np.zeros(1, PACKET)
    packet["size"], packet["proto"] = OTHER_HEADERS, UDP
    meter.feed(packet)
    features = summarise(meter.close(1.0), np.zeros(1, np.int64), 1, 0.0, 1.0)
    count = len(job.site.circles[job.site.circle[agent]])
    make_exchange(job.site, agent, 1).open(0, 0.0, 1.0)
    ends = wire.Wire(b"", 0, [0], 1)
    ends.unpack(ends.pack(0, SHARE, 0, 1, bytes(4)))
    with contextlib.suppress(RunError):  # a user's detector need not cope with a window that its site never sees
        messages = np.tile(mind.share(features), (count, 1))
        for sharing in (False, True):
            mind.score(features, messages, np.ones(count, bool), sharing)


def _memory_mib() -> float:
    """Proportional set size: pages shared with other agents are split between them."""
    rollup = Path("/proc/self/smaps_rollup").read_text().split()
    return int(rollup[rollup.index("Pss:") + 1]) / 1024
