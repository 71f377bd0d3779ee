"""The engine with real namespaces, seen from outside the seal: start it, follow it, and judge its health."""

import os
import pickle
import signal
import subprocess
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from detector.window import FEATURES
from notation import RunError
from testbed.follow import follow
from testbed.lies import Lies
from testbed.live.job import Clock, Job
from testbed.live.logs import Log, Logs
from testbed.models import Model
from testbed.outcome import DATAGRAM, MASK_BYTES, Outcome
from testbed.peers import message_width
from testbed.processes import sealed
from testbed.simulate import observe
from testbed.site import Site
from testbed.syllabus import RUN
from testbed.truth import Truth
from testbed.view import View
from testbed.workload import Dice, Workload

LATE_S = 0.1  # past the deadline, before a decision counts as having missed it
_RING_FRAMES = 2048, 1 << 20


def open_prompt(site: Site) -> int:
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the command at the prompt
    with sealed("testbed.live.prompt", site.plan) as child:
        return child.wait()


def emulate(
    site: Site, workload: Workload, models: Sequence[Model], truth: Truth, lies: Lies | None, view: View
) -> Outcome:
    message_width(models)
    expected, planned, busiest, lossless = _expect(site, workload, view)
    with ExitStack() as stack:
        logs = Logs(len(models))
        stack.callback(logs.close)
        secrets = [Log(), Log(), Log()]
        for log, secret in zip(secrets, (workload, truth, lies), strict=True):
            stack.callback(os.close, log.descriptor)
            with open(log.descriptor, "wb", closefd=False) as file:
                pickle.dump(secret, file)
        ring = int(np.clip(2 * busiest * max(1, 1 / site.window), *_RING_FRAMES))
        job = Job(replace(site, playlist=None), list(models), workload.lanes, ring, logs, *secrets)
        view.progress("Starting the network", 0)
        display = _Display(job, view)
        descriptors = [log.descriptor for log in secrets]
        status, printed = follow("testbed.live.supervisor", job, descriptors, display.look, display.interrupt)
        interrupted = display.interrupted
        if not len(logs.decisions.read()) and not interrupted:
            raise RunError(f"the emulated run failed before its first decision; try `testbed doctor`\n{printed}")
        if not len(logs.decisions.read()):
            raise KeyboardInterrupt
        outcome = _collect(site, models, logs, interrupted)
        if status and not interrupted:
            outcome.invalid_reasons.append(f"the supervisor ended with status {status}")
        if printed:
            outcome.health["output"] = printed
        _judge(site, outcome, logs, *((expected, planned, lossless) if not interrupted else (None, None, False)))
        return outcome


def _expect(site: Site, workload: Workload, view: View) -> tuple[int, int, int, bool]:
    """From a simulated pass: packets at monitored hosts, packets in all, the busiest host-window, no loss."""
    expected = planned = busiest = 0
    for window, seen in enumerate(observe(site, workload, Dice(RUN, site.scenario.seed), tail=True)):
        expected, planned = expected + len(seen.packets), planned + seen.sent
        busiest = max(busiest, int(np.bincount(seen.packets["node"], minlength=1).max()))
        view.progress("Planning packets", window / site.windows)
    sound = len(site.timeline) == 1 and not site.timeline[0].stopped.any() and not site.plan.links["loss"].any()
    return expected, planned, busiest, sound and not seen.transit.dropped


class _Display:
    """Passes what is new in the logs on to the view."""

    def __init__(self, job: Job, view: View) -> None:
        self._job, self._view, self.interrupted = job, view, False
        self._clock: Clock | None = None
        self._decisions = self._slices = self._sent = 0

    def look(self) -> None:
        logs, site = self._job.logs, self._job.site
        if not self._clock and (origins := logs.notes("origin")):
            self._clock = Clock(origins[0], site.scenario.slowdown)
            self._view.progress("Starting the network", 1)
            self._view.begin(site, self._job.models)
        if self._clock:
            decisions, slices = logs.decisions.read(self._decisions), logs.slices.read(self._slices)
            self._decisions += len(decisions)
            self._slices += len(slices)
            self._sent += int(slices["sent"].sum())
            self._view.update(min(max(self._clock.now(), 0), site.duration), self._sent, decisions)

    def interrupt(self, child: subprocess.Popen) -> None:
        """A run that has begun gets time to write out what it has."""
        if self._clock and child.stdin:
            child.stdin.close()
            child.wait(30)
        self.interrupted = self._view.interrupted = True


def _collect(site: Site, models: Sequence[Model], logs: Logs, interrupted: bool) -> Outcome:
    rows = logs.decisions.read()
    count = site.windows
    if interrupted:  # the last window may have been decided by only some
        whole = np.bincount(rows["window"])[-1] == site.running()[:, rows["window"].max()].sum()
        count = max(int(rows["window"].max()) + bool(whole), 1)
        rows = rows[rows["window"] < count]
    shape, cells = (len(site.agents), count), (rows["agent"], rows["window"])

    def grid(values: np.ndarray) -> np.ndarray:
        full = np.full(shape + values.shape[1:], np.nan, values.dtype)
        full[cells] = values
        return full

    heard = np.zeros(shape, f"V{MASK_BYTES}")
    heard[cells] = rows["heard"]
    scores = {model.name: grid(rows["scores"][:, number]) for number, model in enumerate(models)}
    datagrams = _join_datagrams(logs)
    features = grid(rows["features"].reshape(-1, len(FEATURES)))
    outcome = Outcome(
        "emulate", features, heard, grid(rows["decided"]), scores, datagrams, {}, captured=logs.packets.read()
    )
    for agent in logs.notes("agent"):
        for number, opinion in agent["opinions"].items():
            outcome.opinions.setdefault(models[int(number)].name, {})[agent["name"]] = opinion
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


def _judge(site: Site, outcome: Outcome, logs: Logs, expected: int | None, planned: int | None, lossless: bool) -> None:
    """Fill in the packet counts, the health figures and the reasons for which the run is invalid."""
    slices, agents, reasons = logs.slices.read(), logs.notes("agent"), outcome.invalid_reasons
    relay, captured = next(iter(logs.notes("relay")), None), len(logs.packets.read())
    planned = int(slices["planned"].sum()) if planned is None else planned
    drops = sum(agent["drops"] for agent in agents) + int(relay["overflow"] if relay else 0)
    if lossless and expected:  # then whatever is missing was lost by the machine, wherever that was
        drops = max(drops, expected - captured)
    on_time = int(slices["on_time"].sum())
    outcome.packets = {
        "planned": planned, "sent": int(slices["sent"].sum()), "sent_on_time": on_time,
        "captured": captured, "expected": expected, "capture_drops": drops,
    }  # fmt: skip
    deadline, count = site.scenario.gossip.deadline, outcome.decided.shape[1]
    due = site.running(deadline + LATE_S)[:, :count]
    lateness = outcome.decided - (np.arange(count) + 1) * site.window - deadline
    missed = int((due & ~(lateness <= LATE_S)).sum())
    outcome.health |= logs.notes("links")[0] | {
        "latest_packet_ms": float(slices["latest"].max(initial=0) * 1e3),
        "missed_deadlines": missed,
        "memory_mib_per_agent": float(np.mean([agent["memory_mib"] for agent in agents])) if agents else None,
        "rejected_datagrams": dict(sum((Counter(agent["rejected"]) for agent in agents), Counter())),
        "phases": logs.notes("phase"),
    }
    strain = []
    if on_time < 0.99 * planned:
        strain.append(f"only {on_time / planned:.1%} of the planned packets were sent within 100 ms of schedule")
    if drops > 0.001 * max(expected or captured, 1):
        strain.append(f"{drops:,} packets were lost that the scenario did not ask to lose")
    if missed > 0.01 * due.sum():
        strain.append(f"{missed} of {due.sum()} decisions missed their deadline")
    if relay and relay["frames"]:
        outcome.health["relay_lateness_ms"] = relay["late_s"] / relay["frames"] * 1e3 / site.scenario.slowdown
        if relay["late"] > 0.01 * relay["frames"]:
            strain.append(f"the link relay fell behind on {relay['late'] / relay['frames']:.1%} of its frames")
    lost = logs.notes("lost")
    advice = "" if lost else f"; stop other work on this machine, or try --set slowdown={cure(site, outcome):g}"
    reasons += lost + [reason + advice for reason in strain]


def cure(site: Site, outcome: Outcome) -> float:
    """A slowdown under which the latest packet and the latest decision would have been in time, twice over."""
    waits = outcome.decided - (np.arange(outcome.decided.shape[1]) + 1) * site.window
    backlog = max(outcome.health["latest_packet_ms"] / 1e3, float(np.nanmax(waits)) - site.scenario.gossip.deadline)
    overload = max(1 + backlog / site.window, outcome.packets["planned"] / max(outcome.packets["sent"], 1))
    return float(np.ceil(2 * site.scenario.slowdown * overload))
