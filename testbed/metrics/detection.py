"""Scores against the truth: time to detect and false alerts. Every figure of detection comes from here.

Scores are (agents, windows), and NaN where a detector did not decide.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaincinv

from testbed.config.scenario import Scenario
from testbed.metrics.classification import decisions, pr_auc, roc_auc
from testbed.plan.truth import Truth

INCIDENT_S = 30.0  # one false incident covers this long
LEAST_MISS_S = 30.0  # what it costs to miss an attack, however short


class Delay(NamedTuple):
    """How a detector did on one attack. Both are None if an earlier attack's alert was still on when it began."""

    caught: bool | None
    seconds: float | None


def count_incidents(alerting: np.ndarray, window: float) -> int:
    """`alerting` lists, in order, the windows in which anyone alerts."""
    count, covered = 0, -np.inf
    for time in (alerting * window).tolist():
        if time >= covered - 1e-9:
            count, covered = count + 1, time + INCIDENT_S
    return count


def false_incidents(false: np.ndarray, truth: Truth) -> int:
    """`false` marks the attack-free windows in which anyone alerts."""
    # An alert that is on where idle time was cut out would have been on all through it.
    return count_incidents(np.flatnonzero(false), truth.window) + int(truth.cut_seconds(false) / INCIDENT_S)


def rate_interval(count: float, hours: float) -> list[float] | None:
    """The exact 95% Poisson interval."""
    if not hours:
        return None
    return [float(gammaincinv(count, 0.025)) / hours if count else 0.0, float(gammaincinv(count + 1, 0.975)) / hours]


def false_alert_figures(incidents: int, hours: float, budget: float, repeats: float = 1) -> dict[str, Any]:
    """`budget` is per second. Where each hour was scored `repeats` times, the interval counts it once."""
    interval = rate_interval(incidents / repeats, hours / repeats)
    return {
        "false_alerts_per_hour": incidents / hours if hours else None,
        "false_alerts_interval": interval,
        "false_alerts": incidents if hours else None,
        "attack_free_hours": hours,
        "over_budget": interval[0] > budget * 3600 if interval else None,
    }


def attack_figures(attacks: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Totals over `per_attack` entries, of one run or of many, and the same for each name."""
    by_name = defaultdict(list)
    for attack in attacks:
        by_name[attack["name"]].append(attack)
    return _totals(attacks) | {"per_name": {name: _totals(own) for name, own in by_name.items()}}


def _totals(attacks: Sequence[dict[str, Any]]) -> dict[str, Any]:
    timed = [attack for attack in attacks if attack["caught"] is not None]
    return {
        "attacks": len(timed),
        "caught": sum(attack["caught"] for attack in timed),
        "already_alerting": len(attacks) - len(timed),
        "time_to_detect_s": float(np.mean([attack["time_to_detect_s"] for attack in timed])) if timed else None,
    }


def onsets(scores: np.ndarray, threshold: float) -> np.ndarray:
    """Where an alert begins. One in a host's first window, or its first after a stop, begins there unless
    the host alerts in all its windows."""
    silent = scores <= threshold
    could_be_silent = silent.any(axis=1, keepdims=True)
    was_silent = np.concatenate([could_be_silent, (silent | np.isnan(scores) & could_be_silent)[:, :-1]], axis=1)
    return (scores > threshold) & was_silent


def delays(
    scores: np.ndarray, threshold: float, truth: Truth, decided: np.ndarray | None = None, deadline: float = 0.0
) -> list[Delay]:
    """For each attack. Only an alert that begins during it catches one. By default hosts decide at a window's end."""
    began, clear, results = onsets(scores, threshold), truth.clear(), []
    # By window: the first of the unbroken stretch in which attacks have been on, or have just ended.
    unrest_from = np.maximum.accumulate(np.where(clear, np.arange(len(clear)) + 1, 0))
    for attack in truth.attacks:
        during, agents = truth.windows_of(attack), np.array(attack.agents)
        alerting = agents[scores[agents, max(during.start - 1, 0)] > threshold]
        rows, columns = np.nonzero(began[agents, during])
        if began[alerting, unrest_from[during.start] : during.start].any():
            results.append(Delay(None, None))
        elif len(rows):
            columns += during.start
            times = (columns + 1) * truth.window if decided is None else decided[agents[rows], columns]
            results.append(Delay(True, float(times.min() - attack.start)))
        else:  # with long windows too, a miss costs no less than a catch in the first window would have
            end = max(attack.end, attack.start + LEAST_MISS_S, (during.start + 1) * truth.window + deadline)
            results.append(Delay(False, float(end - attack.start)))
    return results


def watched(scores: np.ndarray, truth: Truth) -> np.ndarray:
    """(windows,): attack-free, and decided by some host, so that a false alert was possible."""
    return truth.quiet() & ~np.isnan(scores).all(axis=0)


@dataclass(frozen=True)
class Scored:
    """One detector's part of a run."""

    name: str
    threshold: float
    scores: np.ndarray
    decided: np.ndarray  # (agents, windows): when
    placed: np.ndarray  # by agent: it runs there


@dataclass(frozen=True)
class Scorer:
    """What a run's detectors are held to."""

    truth: Truth  # without the warm-up
    budget: float  # false alerts a second
    deadline: float = 0.0

    @staticmethod
    def of(scenario: Scenario, truth: Truth) -> "Scorer":
        return Scorer(truth.since(scenario.warm_up), scenario.detectors.false_alerts, scenario.gossip.deadline)

    def detection(self, detector: Scored) -> dict[str, Any]:
        """Attacks caught, time to detect and false alerts."""
        truth, scores = self.truth, detector.scores
        found = delays(scores, detector.threshold, truth, detector.decided, self.deadline)
        per_attack = [
            {"name": attack.name, "start_s": float(attack.start), "end_s": float(attack.end)}
            | {"caught": delay.caught, "time_to_detect_s": delay.seconds}
            for attack, delay in zip(truth.attacks, found, strict=True)
        ]
        quiet = watched(scores, truth)
        false = (scores > detector.threshold).any(axis=0) & quiet
        hours = truth.seconds(quiet) / 3600
        return (
            attack_figures(per_attack)
            | false_alert_figures(false_incidents(false, truth), hours, self.budget)
            | {"threshold": detector.threshold, "per_attack": per_attack}
        )

    def measure(self, detector: Scored, names: Sequence[str], counted: np.ndarray | bool = True) -> dict[str, Any]:
        """`detection`, and the figures over host-windows. `counted` marks those whose decisions count."""
        label, scores, placed = self.truth.label, detector.scores, detector.placed
        alerts, attacked, known = scores > detector.threshold, label > 0, (label >= 0) & placed[:, None] & counted
        union = attacked[placed].any(axis=0)
        union_known = union | (label[placed] >= 0).all(axis=0)
        result: dict[str, Any] = self.detection(detector) | {
            **decisions(alerts[known], attacked[known]),
            "roc_auc": roc_auc(scores[known], attacked[known]),
            "pr_auc": pr_auc(scores[known], attacked[known]),
            "alerting_windows": int(alerts.sum()),
            "any_host": decisions(alerts[:, union_known].sum(axis=0) > 0, union[union_known]),
            "per_host": {
                names[a]: decisions(alerts[a, known[a]], attacked[a, known[a]]) for a in np.flatnonzero(placed).tolist()
            },
        }
        if not known.any():
            result |= {"attacks": None, "caught": None}
        if (label < 0).any() and not (label == 0).any():  # no alert could be shown false
            for figures in (result, result["any_host"], *result["per_host"].values()):
                figures |= {"precision": None, "f1": None}
        return result
