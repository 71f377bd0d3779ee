"""A recording that is ready to send, and any stretch of it."""

from collections import defaultdict

import numpy as np

from testbed.plan.seeds import Purpose
from testbed.plan.source import Source
from traffic.flows import (
    BENIGN,
    MIDSTREAM,
    SYN,
    TCP,
    UNLABELLED,
)


class Trace(Source):
    """Its clock has the part for training first, then that for validation, and then the run's."""

    finite = True
    gaps: np.ndarray  # as `Cut` has them

    def __init__(self, flows: np.ndarray, script: np.ndarray | None, validation: float, run: float, end: float) -> None:
        self.flows, self.script = flows, script  # FLOW between the plan's nodes, and PLANNED
        self._parts = {Purpose.TRAIN: (0, validation), Purpose.VALIDATE: (validation, run), Purpose.RUN: (run, end)}
        self._parts[Purpose.CALIBRATE] = 0, run
        self.labelled = bool((flows["attack"] == BENIGN).any() or (flows["attack"] != UNLABELLED).all())

    def seconds(self, purpose: Purpose) -> float:
        start, end = self._parts[purpose]
        return end - start

    def cut_time(self, purpose: Purpose, length: float, window: float) -> dict[int, float]:
        cut: dict[int, float] = defaultdict(float)
        for end, seconds in (self.gaps - [self._parts[purpose][0], 0]).tolist():
            if 0 <= (last_idle := int(end // window) - 1) < length / window - 0.5:
                cut[last_idle] += seconds
        return dict(cut)

    def arrays(self) -> list[np.ndarray]:
        return [self.flows] if self.script is None else [self.flows, self.script]

    def part(self, purpose: Purpose, length: float) -> tuple[np.ndarray, np.ndarray | None]:
        """A log's flows that begin in that stretch, or a capture's packets in it, on a clock that starts with it."""
        start = self._parts[purpose][0]
        if self.script is None:
            flows = during(self.flows, "start", start, length).copy()
            flows["start"] -= start
            return flows, None
        script = during(self.script, "time", start, length).copy()
        script["time"] -= start
        return follow(self.flows, script), script

    def count(self, purpose: Purpose, length: float) -> tuple[int, int]:
        start = self._parts[purpose][0]
        if self.script is not None:
            script = during(self.script, "time", start, length)
            return int(np.count_nonzero(np.bincount(script["flow"]))), len(script)
        flows = during(self.flows, "start", start, length)
        return len(flows), int(flows["packets_out"].sum() + flows["packets_back"].sum())


def during(rows: np.ndarray, time: str, start: float, length: float) -> np.ndarray:
    return rows[slice(*rows[time].searchsorted([start, start + length]))]


def follow(flows: np.ndarray, script: np.ndarray) -> np.ndarray:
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
