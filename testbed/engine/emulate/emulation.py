"""The engine with real namespaces, seen from outside the seal: start it, follow it, and judge its health."""

import os
import pickle
import signal
import subprocess
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from detector.classed_table import AGENT, WINDOW
from detector.gossip.reports import ModelledSigner
from detector.gossip.wire import piece_count
from detector.interface import MOST_BYTES
from detector.window import FEATURES
from notation import RunError
from testbed.engine.emulate.follow import follow
from testbed.engine.emulate.live.job import Clock, Job
from testbed.engine.emulate.live.logs import Log, Logs
from testbed.engine.emulate.programs import collect_programs
from testbed.engine.emulate.terminal import lent_terminal
from testbed.engine.emulate.validity import check_validity, clock_steps, decisions_before_step
from testbed.engine.gossip_setup import make_reports, summed_floats
from testbed.engine.models import Model
from testbed.engine.observation import PacketCounts, observe
from testbed.engine.outcome import DATAGRAM, MASK_BYTES, GossipCost, Outcome
from testbed.engine.outside import suricata_sensors
from testbed.plan.poisoning import Poisoning
from testbed.plan.seeds import Purpose, RandomStreams
from testbed.plan.site import Site
from testbed.plan.source import Source
from testbed.plan.truth import Truth
from testbed.plan.workload import Workload
from testbed.system.progress import RunOutline, View
from testbed.system.subprocesses import sealed

_RING_FRAMES = 2048, 1 << 20
_PROGRAM_PACKETS = 30_000  # allowed for in a host's window, since what a program will send is not known


def open_prompt(site: Site) -> int:
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the command at the prompt
    with sealed("testbed.engine.emulate.live.prompt", site.plan) as child:
        return child.wait()


def emulate(
    site: Site,
    workload: Workload,
    models: Sequence[Model],
    truth: Truth,
    poisoning: Poisoning | None,
    view: View,
    prompt: bool = False,
    lend: Callable[[Logs], None] = lambda logs: None,
) -> Outcome:
    """With `prompt`, the Mininet prompt is open on this terminal meanwhile. `lend` is given the run's logs."""
    for members in site.peer_groups:  # refuse now what would not fit into a datagram
        make_reports(site, members.start, summed_floats(site, models), ModelledSigner(0, [0]))
    counts, busiest, queued = _expect(site, workload, view)
    with ExitStack() as stack:
        programs = [(own.key, own.host) for own in site.listeners] + [(own.key, own.host) for own in site.launches]
        programs += [(key, node) for key, node, _ in suricata_sensors(site, models)]
        logs = Logs(len(models), programs, site.tapped)
        stack.callback(logs.close)
        lend(logs)
        terminal = stack.enter_context(lent_terminal(logs)) if prompt else None
        secrets = [Log(), Log(), Log()]
        for log, secret in zip(secrets, (workload, truth, poisoning), strict=True):
            stack.callback(os.close, log.descriptor)
            with open(log.descriptor, "wb", closefd=False) as file:
                pickle.dump(secret, file)
        # Pieces of bytes pass through the ring too, both ways, and so do the requests for them.
        transfers = sum(model.shares_bytes for model in models) * max(map(len, site.peer_groups))
        busiest += 3 * piece_count(MOST_BYTES) * transfers
        if site.launches or prompt:
            busiest += _PROGRAM_PACKETS
        ring = int(np.clip(2 * busiest * max(1, 1 / site.window), *_RING_FRAMES))
        job = Job(
            replace(site, source=Source()),
            list(models),
            workload.port_maps,
            ring,
            logs,
            secrets[0],
            secrets[1],
            secrets[2],
            terminal,
        )
        view.progress("Starting the network", 0)
        display = _Display(job, view)
        descriptors = [*(log.descriptor for log in secrets), *(terminal or ())]
        status, printed = follow(
            "testbed.engine.emulate.live.supervisor", job, descriptors, display.look, display.interrupt
        )
        steps = clock_steps(logs)
        if steps and not len(decisions_before_step(logs)):
            raise RunError(steps[0])
        interrupted = display.interrupted or bool(steps)
        if not len(logs.decisions.read()) and not interrupted:
            raise RunError(f"the emulated run failed before its first decision; try `testbed doctor`\n{printed}")
        if not len(logs.decisions.read()):
            raise KeyboardInterrupt
        outcome = _collect(site, models, logs, interrupted)
        if status and not interrupted:
            outcome.invalid_reasons.append(f"the supervisor ended with status {status}")
        if printed:
            outcome.health["output"] = printed
        collect_programs(site, workload, models, logs, outcome)
        if interrupted or job.open_hosts:  # then the simulated pass does not say which packets were due
            check_validity(site, outcome, logs, None, None, False)
        else:
            sound = len(site.timeline) == 1 and not site.timeline[0].stopped.any() and not site.plan.links["loss"].any()
            check_validity(site, outcome, logs, counts.seen, counts.sent, sound and not counts.lost.any())
            outcome.packets |= counts.losses()
        outcome.queued = queued if outcome.health["shaping"] == "netem" else None
        return outcome


def _expect(site: Site, workload: Workload, view: View) -> tuple[PacketCounts, int, np.ndarray]:
    """From a simulated pass: the counts of packets, those of the busiest host-window, and the longest queues."""
    busiest, queued = 0, np.zeros(2 * len(site.plan.links))
    for window, seen in enumerate(observe(site, workload, RandomStreams(Purpose.RUN, site.scenario.seed), tail=True)):
        busiest = max(busiest, int(np.bincount(seen.packets["node"], minlength=1).max()))
        queued = np.maximum(queued, seen.congestion()[0])
        view.progress("Planning packets", window / site.windows)
    return seen.counts, busiest, queued


class _Display:
    """Passes what is new in the logs on to the view."""

    def __init__(self, job: Job, view: View) -> None:
        self._job, self._view, self.interrupted = job, view, False
        self._clock: Clock | None = None
        self._decisions = self._slices = self._sent = self._explained = 0

    def look(self) -> None:
        logs, site = self._job.logs, self._job.site
        if not self._clock and (origins := logs.notes("origin")):
            self._clock = Clock(origins[0], site.scenario.slowdown)
            self._view.progress("Starting the network", 1)
            thresholds = {model.name: model.threshold for model in self._job.models}
            self._view.begin(RunOutline(site.names, thresholds, site.window, site.duration))
        if self._clock:
            decisions, slices = logs.decisions.read(self._decisions), logs.slices.read(self._slices)
            self._decisions += len(decisions)
            self._slices += len(slices)
            self._sent += int(slices["sent"].sum())
            if len(explanations := logs.explanations.read(self._explained)):  # each is logged before its decision
                self._explained += len(explanations)
                self._view.explain(explanations.tolist())
            self._view.update(min(max(self._clock.now(), 0), site.duration), self._sent, decisions)

    def interrupt(self, child: subprocess.Popen) -> None:
        """A run that has begun gets time to write out what it has."""
        if self._clock and child.stdin:
            child.stdin.close()
            child.wait(30)
        self.interrupted = self._view.interrupted = True


def _collect(site: Site, models: Sequence[Model], logs: Logs, interrupted: bool) -> Outcome:
    rows = decisions_before_step(logs)
    count = site.windows
    if interrupted:  # the last window may have been decided by only some
        whole = np.bincount(rows["window"])[-1] == site.running()[:, rows["window"].max()].sum()
        count = max(int(rows["window"].max()) + bool(whole), 1)
        rows = rows[rows["window"] < count]
    shape, index = (len(site.agents), count), (rows["agent"], rows["window"])

    def grid(values: np.ndarray) -> np.ndarray:
        full = np.full(shape + values.shape[1:], np.nan, values.dtype)
        full[index] = values
        return full

    heard = np.zeros(shape, f"V{MASK_BYTES}")
    heard[index] = rows["heard"]
    scores = {model.name: grid(rows["scores"][:, number]) for number, model in enumerate(models)}
    datagrams = _join_datagrams(logs)
    features, times = grid(rows["features"].reshape(-1, len(FEATURES))), (grid(rows["decided"]), grid(rows["alone"]))
    outcome = Outcome("emulate", features, heard, *times, scores, datagrams, {}, captured=logs.packets.read())
    outcome.orders = logs.obeyed.read()
    outcome.waited, explanations = grid(rows["waited"]), logs.explanations.read()
    outcome.explanations, classed = explanations[explanations["window"] < count], logs.classed.read()["row"]
    classed = classed[classed[:, WINDOW] < count]
    outcome.classed = classed[np.lexsort((classed[:, AGENT], classed[:, WINDOW]))]
    for number, model in enumerate(models):
        if model.shares_bytes:
            cost = outcome.transfers[model.name] = GossipCost.empty(shape)
            cost.deliveries[index] = rows["transfers"][:, number]
            cost.sent = sum(agent["transferred"].get(str(number), 0) for agent in logs.notes("agent"))
    for agent in logs.notes("agent"):
        outcome.false_reports.sent += agent["false_sent"]
        outcome.false_reports.dropped.update(dict(agent["false_dropped"]))
        for number, opinion in agent["opinions"].items():
            outcome.opinions.setdefault(models[int(number)].name, {}).update(opinion)
    outcome.health["cpu_ms_per_window"] = {
        step: float(np.median(rows[f"{step}_s"]) * 1e3) for step in ("features", "graph", "policy")
    }
    if interrupted:
        outcome.invalid_reasons.append(f"interrupted after {count * site.window:g} s of {site.duration:g} s")
    return outcome


def _join_datagrams(logs: Logs) -> np.ndarray:
    sent, left, received = logs.sent.read(), logs.left.read(), logs.received.read()
    datagrams = np.zeros(len(sent), DATAGRAM)
    if not len(sent):
        return datagrams
    keys = sent["sender"].astype(np.int64) << 32 | sent["serial"]
    order = keys.argsort()

    def find(senders: np.ndarray, serials: np.ndarray) -> np.ndarray:
        wanted = senders.astype(np.int64) << 32 | serials
        rows = order[np.minimum(keys[order].searchsorted(wanted), len(keys) - 1)]
        return np.where(keys[rows] == wanted, rows, -1)

    for name in ("window", "sender", "receiver", "kind", "size", "timer"):
        datagrams[name] = sent[name]
    datagrams["sent"], datagrams["cause"] = sent["handed"], find(sent["cause_sender"], sent["cause_serial"])
    datagrams["arrived"] = datagrams["read"] = np.nan
    for log, columns in ((left, {"sent": "time"}), (received, {name: name for name in ("arrived", "read", "new")})):
        rows = find(log["sender"], log["serial"])
        for name, source in columns.items():
            datagrams[name][rows[rows >= 0]] = log[source][rows >= 0]
    return datagrams
