"""An outside detector's alerts as scores by host and window, so that it is scored like any other."""

import pickle
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from detector.outside.alerts import THRESHOLD, Alert, Outside
from notation import InputError, printable
from testbed.engine.models import Calibration, Model
from testbed.engine.outcome import EXPLANATION, GossipCost, Outcome
from testbed.plan.site import Site
from testbed.plan.truth import Truth
from topology.plan import dotted
from traffic.readers.alerts import read_alerts


@dataclass(frozen=True)
class OutsideScores:
    scores: np.ndarray  # (agents, windows): how many alerts
    timing: GossipCost  # it is `decided` at its first alert, and does not wait for the window's end
    explanations: np.ndarray  # EXPLANATION, where alerts begin


def stand_in(name: str) -> Model:
    return Model(name, pickle.dumps(Outside(None)), "", 0, Calibration(THRESHOLD, "fixed"))


def suricata_sensors(site: Site, models: Sequence[Model]) -> list[tuple[str, int, str]]:
    """Each Suricata of an emulated run: the key of its output, its node and its rules."""
    return [
        (f"detectors.{model.name}", node, model.rules)
        for model in models
        if model.rules
        for node in site.agents[site.placed(model.name)].tolist()
    ]


def score_alerts(site: Site, truth: Truth, alerts: Iterable[Alert], watched: np.ndarray, number: int) -> OutsideScores:
    """`watched` marks the (agents, windows) that count. `number` is the detector's place among the models."""
    scores = np.where(watched, 0, np.nan).astype(np.float32)
    times = np.where(watched, (np.arange(watched.shape[1]) + 1) * site.window, np.nan)
    # An alert that comes before an attack, in its first window, cannot give the time at which that was caught.
    earliest = np.zeros(watched.shape)
    for attack in truth.attacks:
        earliest[attack.agents, truth.windows_of(attack).start] = attack.start
    reasons: dict[tuple[int, int], str] = {}
    for time, agent, reason in sorted(alerts):
        window = int(time // site.window)
        if 0 <= window < watched.shape[1] and watched[agent, window]:
            scores[agent, window] += 1
            reasons.setdefault((agent, window), printable(reason))
            if time >= earliest[agent, window]:
                times[agent, window] = min(times[agent, window], time)
    rows = [
        (number, agent, window, reason)
        for (agent, window), reason in reasons.items()
        if not window or not scores[agent, window - 1] > THRESHOLD
    ]
    timing = GossipCost.empty(watched.shape)
    timing.deliveries["decided"] = times
    return OutsideScores(scores, timing, np.array(rows, EXPLANATION))


def take_alerts(site: Site, truth: Truth, models: Sequence[Model], outcome: Outcome) -> None:
    """Put the outside detectors' alerts in the place of their stand-ins' scores."""
    for number, model in enumerate(models):
        if model.rules:
            watched = ~np.isnan(outcome.scores[model.name])
            own = score_alerts(site, truth, outcome.outside[model.name], watched, number)
            outcome.scores[model.name], outcome.transfers[model.name] = own.scores, own.timing
            outcome.explanations = np.concatenate([outcome.explanations, own.explanations])


def alerts_from_file(site: Site, path: Path) -> Sequence[Alert]:
    """Each belongs to the monitored host that it names or, failing that, to its destination or its source."""
    agents = {dotted(address): agent for agent, address in enumerate(site.plan.address[site.agents])}
    agents |= {name: agent for agent, name in enumerate(site.names)}
    alerts = []
    for line, time, places, reason in read_alerts(path):
        if not 0 <= time <= site.duration + 60:
            advice = "count seconds from the run's start, as its pcaps do"
            raise InputError(f"{path}:{line}: {time:,.0f} s is outside the run's {site.duration:g} s; {advice}")
        if (agent := next((agents[place] for place in places if place in agents), None)) is None:
            known = ", ".join(site.names[:6]) + (", ..." if len(site.names) > 6 else "")
            problem = f"{' or '.join(map(ascii, places))} is not monitored" if places else "it names no host"
            raise InputError(f"{path}:{line}: {problem}; give a `host`, `dst` or `src` that is one of {known}")
        alerts.append(Alert(time, agent, reason))
    return alerts
