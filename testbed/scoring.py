"""Scores against the truth: alerts, time to detect, false alerts, and the threshold that a budget allows.

Scores are (agents, windows), and NaN where a detector did not decide.
"""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import gammaincinv

from testbed.measures import decisions, pr_auc, roc_auc
from testbed.models import Model
from testbed.site import Site
from testbed.truth import Truth

INCIDENT_S = 30.0  # one false incident covers this long
SUSPECT, SUSPECT_WINDOWS = 0.25, 10  # the share of windows in which its peers set a host aside; and how many
SETTLED = 10  # the window from which a newcomer is compared with its peers
FEWEST_ALERTS = 3  # attack-free time worth fewer budgeted alerts than this cannot set a threshold
BY_BUDGET = "the budget"


def count_incidents(alerting: np.ndarray, window: float) -> int:
    """`alerting` lists, in order, the windows in which anyone alerts."""
    count, covered = 0, -np.inf
    for time in (alerting * window).tolist():
        if time >= covered - 1e-9:
            count, covered = count + 1, time + INCIDENT_S
    return count


def rate_interval(count: float, hours: float) -> list[float] | None:
    """The exact 95% Poisson interval."""
    if not hours:
        return None
    return [float(gammaincinv(count, 0.025)) / hours if count else 0.0, float(gammaincinv(count + 1, 0.975)) / hours]


def delays(
    alerts: np.ndarray, decided: np.ndarray | None, truth: Truth, deadline: float = 0.0
) -> list[tuple[bool, float]]:
    """(caught, seconds) for each attack. Only an alert that starts ringing catches one."""
    results = []
    for attack in truth.attacks:
        during = truth.windows_of(attack)
        before = alerts[attack.agents, during.start - 1 : during.start] if during.start else False
        rows, columns = np.nonzero(np.diff(alerts[attack.agents, during].astype(np.int8), prepend=before) == 1)
        if len(rows):
            columns += during.start
            times = (columns + 1) * truth.window if decided is None else decided[np.array(attack.agents)[rows], columns]
            results.append((True, float(times.min() - attack.start)))
        else:  # a miss costs the attack's length, and no less than a catch in its first window would have
            results.append((False, float(max(attack.end, (during.start + 1) * truth.window + deadline) - attack.start)))
    return results


def budget_threshold(scores: Sequence[np.ndarray], usable: Sequence[np.ndarray], window: float, budget: float) -> float:
    """Come down from the highest score in the usable windows until the budget (per second) is spent.

    A threshold under n incidents yields n + 1 on fresh data, on average; so one is held back.
    """
    gap = np.full(int(INCIDENT_S / window) + 1, -np.inf)  # no incident spans two episodes
    peaks = np.concatenate(
        [part for s, u in zip(scores, usable, strict=True) for part in (np.where(u, np.fmax.reduce(s), -np.inf), gap)]
    )
    allowed = max(int(budget * window * sum(u.sum() for u in usable)) - 1, 0)
    most = (allowed + 1) * len(gap)  # so many windows cannot fit into the allowed incidents
    levels = np.unique(np.sort(peaks[np.isfinite(peaks)])[-most:])[::-1]
    first_over = bisect.bisect_right(
        levels, allowed, key=lambda level: count_incidents(np.flatnonzero(peaks >= level), window)
    )
    return float(levels[first_over]) if first_over < len(levels) else float(levels[-1]) - 1e-3


def calibrate(scores: Sequence[np.ndarray], truths: Sequence[Truth], budget: float) -> tuple[float, str]:
    """The threshold, and how it was found."""
    window, quiet = truths[0].window, [truth.quiet() for truth in truths]
    seconds = window * sum(q.sum() for q in quiet)
    if seconds * budget >= FEWEST_ALERTS:
        return budget_threshold(
            scores, quiet, window, budget
        ), f"{BY_BUDGET}, on {seconds / 3600:.1f} attack-free hours"
    label, score = (np.concatenate([a.ravel() for a in arrays]) for arrays in ([t.label for t in truths], scores))
    known = (label >= 0) & np.isfinite(score)
    if (label[known] > 0).any() and (label[known] == 0).any():
        levels, level_of = np.unique(score[known], return_inverse=True)
        hits, alerts = (np.bincount(level_of, w, len(levels))[::-1].cumsum()[::-1] for w in (label[known] > 0, None))
        best = int(np.argmax(hits / (alerts + hits[0])))
        threshold = (float(levels[best - 1]) + float(levels[best])) / 2 if best else float(levels[0]) - 1e-3
        return threshold, f"best validation F1, not the budget: only {seconds:.0f} s of validation are attack-free"
    clear = [truth.clear() for truth in truths]
    if not any(c.any() for c in clear):
        clear = [np.ones_like(c) for c in clear]
    how = f"{window * sum(c.sum() for c in clear):.0f} s of validation taken to be benign; the budget is not assured"
    return budget_threshold(scores, clear, window, budget), how


def cost(scores: Sequence[np.ndarray], truths: Sequence[Truth], budget: float) -> tuple[float, float]:
    """What tuning lowers, and the threshold at which it holds.

    That is the geometric mean time to detect at the budget, or 1 - F1 if attack-free time is too short.
    """
    threshold, how = calibrate(scores, truths, budget)
    pairs = list(zip(scores, truths, strict=True))
    if not how.startswith(BY_BUDGET):
        alerts, label = (
            np.concatenate([a.ravel() for a in x]) for x in ([s > threshold for s in scores], [t.label for t in truths])
        )
        return 1 - (decisions(alerts[label >= 0], label[label >= 0] > 0)["f1"] or 0), threshold
    seconds = [seconds for s, truth in pairs for _, seconds in delays(s > threshold, None, truth)]
    return float(np.exp(np.mean(np.log(np.array(seconds) + truths[0].window)))) if seconds else 0.0, threshold


def measure_all(
    site: Site,
    models: Sequence[Model],
    scores: dict[str, np.ndarray],
    opinions: dict[str, Any],
    decided: np.ndarray,
    alone: np.ndarray,
    truth: Truth,
) -> dict[str, Any]:
    """A detector that shares nothing is timed by `alone`, which leaves out the wait for gossip."""
    results, counted = {}, site.counted[:, : decided.shape[1]]
    truth, deadline = truth.since(site.scenario.warm_up), site.scenario.gossip.deadline
    for model in models:
        own, placed = scores[model.name], site.placement[model.name]
        results[model.name] = (
            measure(
                own, model.threshold, decided if model.width else alone, truth, site.names, placed, counted, deadline
            )
            | {"calibration": model.calibration, "floats_shared": model.width}
            | _of_peers(opinions.get(model.name, {}))
            | _of_newcomers(site, own, truth, placed[:, None] & counted)
        )
    return results


def _of_peers(opinions: dict[str, dict[str, Any]]) -> dict[str, Any]:
    records = defaultdict(list)
    for opinion in opinions.values():
        for peer, (strayed, heard) in opinion.get("strayed", {}).items():
            records[peer].append((strayed / heard, strayed))
    usual = {peer: np.median(values, axis=0).tolist() for peer, values in records.items()}
    suspects = {peer: share for peer, (share, count) in usual.items() if share >= SUSPECT and count >= SUSPECT_WINDOWS}
    neighbours = {host: opinion["neighbours"] for host, opinion in opinions.items() if "neighbours" in opinion}
    return ({"suspects": suspects} if records else {}) | ({"neighbours": neighbours} if neighbours else {})


def _of_newcomers(site: Site, scores: np.ndarray, truth: Truth, counted: np.ndarray) -> dict[str, Any]:
    """ROC-AUC from the tenth window after each join, beside that of the settled hosts in the same windows."""
    absent = site.absent[:, : scores.shape[1]]
    steps = np.arange(absent.shape[1])
    age = steps - np.maximum.accumulate(np.where(absent, steps, -1), axis=1)  # 1 in its first window
    joined = np.isin(site.names, [*site.deployment.newcomers])[:, None]
    new = joined & (age >= SETTLED) & counted & (truth.label >= 0)
    if not new.any():
        return {}
    beside = np.zeros(new.shape, bool)
    np.logical_or.at(beside, site.circle, new)
    old = beside[site.circle] & ~joined & counted & (truth.label >= 0)
    areas = [roc_auc(scores[cells], truth.label[cells] > 0) for cells in (new, old)]
    return {"newcomers": {"joins": int((new & (age == SETTLED)).sum()), "roc_auc": areas[0], "peers_roc_auc": areas[1]}}


def watched(scores: np.ndarray, truth: Truth) -> np.ndarray:
    """(windows,): attack-free, and decided by some host, so that a false alert was possible."""
    return truth.quiet() & ~np.isnan(scores).all(axis=0)


def measure(
    scores: np.ndarray,
    threshold: float,
    decided: np.ndarray,
    truth: Truth,
    names: Sequence[str],
    placed: np.ndarray,
    counted: np.ndarray | bool = True,
    deadline: float = 0.0,
) -> dict[str, Any]:
    """One detector's entry in metrics.json. `placed` marks the agents that run it, `counted` their windows."""
    alerts, quiet = scores > threshold, watched(scores, truth)
    caught = delays(alerts, decided, truth, deadline)
    incidents = count_incidents(np.flatnonzero(alerts.any(axis=0) & quiet), truth.window)
    hours = float(quiet.sum() * truth.window / 3600)
    known, attacked = (truth.label >= 0) & placed[:, None] & counted, truth.label > 0
    union = attacked[placed].any(axis=0)
    union_known = union | (truth.label[placed] >= 0).all(axis=0)
    labelled = bool(known.any())
    result: dict[str, Any] = {
        "attacks": len(caught) if labelled else None,
        "caught": sum(hit for hit, _ in caught) if labelled else None,
        "time_to_detect_s": float(np.mean([seconds for _, seconds in caught])) if caught else None,
        "false_alerts_per_hour": incidents / hours if hours else None,
        "false_alerts_interval": rate_interval(incidents, hours),
        "false_alerts": incidents if hours else None,
        "attack_free_hours": hours,
        **decisions(alerts[known], attacked[known]),
        "roc_auc": roc_auc(scores[known], attacked[known]),
        "pr_auc": pr_auc(scores[known], attacked[known]),
        "alerting_windows": int(alerts.sum()),
        "threshold": threshold,
        "per_attack": [
            {
                "name": a.name,
                "start_s": float(a.start),
                "end_s": float(a.end),
                "caught": hit,
                "time_to_detect_s": seconds,
            }
            for a, (hit, seconds) in zip(truth.attacks, caught, strict=True)
        ],
        "any_host": decisions(alerts[:, union_known].sum(axis=0) > 0, union[union_known]),
        "per_host": {
            names[a]: decisions(alerts[a, known[a]], attacked[a, known[a]]) for a in np.flatnonzero(placed).tolist()
        },
    }
    if (truth.label < 0).any() and not (truth.label == 0).any():  # no alert could be shown false
        for figures in (result, result["any_host"], *result["per_host"].values()):
            figures |= {"precision": None, "f1": None}
    return result
