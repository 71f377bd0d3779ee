"""Fitting a recording onto the testbed: its hosts, its clock, and the parts for learning and for the run."""

import numpy as np

from notation import SettingError
from testbed.config.scenario import Scenario
from testbed.plan.replay.cut import Cut, read_recording
from testbed.plan.replay.hosts import build_network, stand_ins
from testbed.plan.replay.trace import Trace
from testbed.plan.seeds import Purpose
from topology.plan import Plan, make_plan
from traffic.flows import (
    BENIGN,
    UNLABELLED,
)
from traffic.requests import ACCESS_LOG
from traffic.settings import Replay

FEWEST_WINDOWS = 40
MAX_LEARNT_PACKETS, MAX_LEARNT_HOST_WINDOWS = 2_000_000_000, 30_000_000  # in the part for learning
_TOO_SHORT = "the recording is too short to learn from"


def load_trace(scenario: Scenario, name: str, replay: Replay) -> tuple[Plan, Trace]:
    key = f"traffic.{name}"
    if replay.end is not None and replay.end <= replay.begin:
        raise SettingError(f"{key}.end", f"{replay.end:g}s is not after `begin`; both count from the first flow")
    if scenario.topology.source and (replay.source or replay.to):
        raise SettingError(key, "`from` and `to` are for a topology of your own; remove them, or `topology.from`")
    recording = read_recording(key, replay, labels=replay.labels, begin=replay.begin, end=replay.end)
    cut, last = Cut(recording), recording.flows["start"][-1]
    cut.keep_range(replay.begin, replay.end or np.inf)
    if not len(cut.flows):
        raise SettingError(f"{key}.begin", f"nothing is left between it and `end`; the last flow starts at {last:g}s")
    if recording.format == ACCESS_LOG and replay.labels is None:
        cut.flows["attack"] = BENIGN
        cut.notes.append(
            "An access log has no labels. Its requests are taken to be benign; `labels` can say otherwise."
        )
    if replay.attacks == "drop":
        cut.keep(cut.flows["attack"] <= BENIGN, "labelled as attacks, and dropped")
        if not len(cut.flows):
            raise SettingError(f"{key}.attacks", "every flow is an attack, so dropping them leaves nothing; keep them")
    cut.keep(cut.flows["client"] != cut.flows["target"], "from a host to itself")
    if not len(cut.flows):
        raise SettingError(
            key, f"{_TOO_SHORT}: each flow runs from a host to itself, over no link; record between hosts"
        )
    if scenario.topology.source:
        plan, clients, monitored = build_network(scenario, recording.addresses, cut.flows)
        targets, remote = clients, clients >= plan.hosts
        cut.keep(~(remote[cut.flows["client"]] & remote[cut.flows["target"]]), "between two unmonitored addresses")
    else:
        plan = make_plan(scenario.topology)
        clients, targets = stand_ins(plan, replay, key, len(recording.addresses), cut.flows)
        monitored = plan.servers(np.unique(targets[cut.flows["target"]]).tolist())
    cut.flows["client"], cut.flows["target"] = clients[cut.flows["client"]], targets[cut.flows["target"]]
    cut.make_sendable(key)
    cut.set_clock(replay)
    trace = Trace(cut.flows, cut.script, *_divide(scenario, replay, key, cut))
    trace.format, trace.categories, trace.monitored = recording.format, recording.categories, monitored
    trace.skipped, trace.notes, trace.gaps = cut.skipped, cut.notes, cut.gaps
    if not trace.labelled:
        cut.notes.append("No flow is labelled benign, so an alert outside a known attack is neither true nor false.")
    elif (cut.flows["attack"] > BENIGN).all():
        cut.notes.append("Every recorded flow is an attack, so the figures say nothing of benign traffic.")
    else:
        unknown = (cut.flows["attack"] == UNLABELLED).sum()
        cut.note(unknown, "{} flows have no label; a window that holds one and no known attack is not scored.")
    _check_size(trace, scenario.detectors.window, key)
    return plan, trace


def _divide(scenario: Scenario, replay: Replay, key: str, cut: Cut) -> tuple[float, float, float]:
    """Where validation starts, and where the run starts and ends."""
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


def _check_size(trace: Trace, window: float, key: str) -> None:
    seconds = trace.seconds(Purpose.CALIBRATE)
    for what, count, limit in (
        ("packets", trace.count(Purpose.TRAIN, seconds)[1], MAX_LEARNT_PACKETS),
        ("host-windows", seconds / window * len(trace.monitored), MAX_LEARNT_HOST_WINDOWS),
    ):
        if count > limit:
            problem = f"{count:,.0f} {what} to learn from is over the limit of {limit:,}"
            raise SettingError(key, f"{problem}; replay less with `begin` and `end`")
