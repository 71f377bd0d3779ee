"""Setting a detector's threshold from the false-alert budget. Scores are (agents, windows)."""

import bisect
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import gammaincinv, pdtrik

from testbed.engine.models import FEWEST_ALERTS, Calibration
from testbed.metrics.classification import decisions
from testbed.metrics.detection import INCIDENT_S, count_incidents, delays
from testbed.plan.truth import Truth

_LEAST_QUIET_S = 300.0  # less is no attack-free time to speak of
_MOST_OVER = 1.25  # times the budget, at the upper end of the 95% interval of the calibrated rate


def keeps_budget(alerting: np.ndarray, window: float, budgeted: float, with_margin: bool = True) -> bool:
    """Whether a threshold with false alerts in those windows will do, in time that is worth `budgeted` incidents.

    A threshold that lets n incidents through yields n + 1 on fresh data, on average. That average is uncertain if
    n is small, and more so if incidents come in runs, as when one long flow keeps an alert on.
    """
    runs = np.split(alerting, np.flatnonzero(np.diff(alerting) * window > 2 * INCIDENT_S) + 1)
    sizes = np.array([1, *(count_incidents(run, window) for run in runs)])
    expected, dispersion = sizes.sum(), (sizes**2).sum() / sizes.sum()
    if with_margin and dispersion * gammaincinv(expected / dispersion, 0.975) > _MOST_OVER * budgeted:
        return False
    return expected <= budgeted


def budget_threshold(
    scores: Sequence[np.ndarray], usable: Sequence[np.ndarray], window: float, budget: float, with_margin: bool
) -> float:
    """Come down from the highest score in the usable windows until the budget (per second) is spent."""
    gap = np.full(int(2 * INCIDENT_S / window) + 1, -np.inf)  # no run of incidents spans two episodes
    peaks = np.concatenate(
        [part for s, u in zip(scores, usable, strict=True) for part in (np.where(u, np.fmax.reduce(s), -np.inf), gap)]
    )
    budgeted = budget * window * sum(u.sum() for u in usable)
    most = int(min(budgeted + 1, len(peaks)) * (INCIDENT_S / window + 1))  # so many windows are over the budget
    levels = np.unique(np.sort(peaks[np.isfinite(peaks)])[-most:])[::-1]
    first_over = bisect.bisect_left(
        levels, True, key=lambda level: not keeps_budget(np.flatnonzero(peaks >= level), window, budgeted, with_margin)
    )
    return float(levels[first_over]) if first_over < len(levels) else float(levels[-1]) - 1e-3


def calibrate(
    scores: Sequence[np.ndarray], truths: Sequence[Truth], budget: float, with_margin: bool = True
) -> Calibration:
    window, quiet = truths[0].window, [truth.quiet() for truth in truths]
    seconds = sum(truth.seconds(own) for truth, own in zip(truths, quiet, strict=True))
    scored_s = window * int(sum(own.sum() for own in quiet))  # less, if a recording's gaps were cut
    if seconds * budget >= FEWEST_ALERTS:
        threshold = budget_threshold(scores, quiet, window, budget * (seconds / scored_s), with_margin)
        return Calibration(threshold, "budget", seconds)
    if with_margin and budget and seconds >= _LEAST_QUIET_S:
        threshold = budget_threshold(scores, quiet, window, FEWEST_ALERTS / scored_s, with_margin)
        return Calibration(threshold, "nearest_budget", seconds)
    label, score = _joined([truth.label for truth in truths]), _joined(scores)
    known = (label >= 0) & np.isfinite(score)
    if (label[known] > 0).any() and (label[known] == 0).any():
        return Calibration(_best_f1_threshold(score[known], label[known] > 0), "f1", seconds)
    clear = [truth.clear() for truth in truths]
    if not any(c.any() for c in clear):
        clear = [np.ones_like(c) for c in clear]
    seconds = window * int(sum(c.sum() for c in clear))
    return Calibration(budget_threshold(scores, clear, window, budget, with_margin), "too_little_data", seconds)


def calibrate_on_recording(scores: np.ndarray, truth: Truth, budget: float, unseen_from: int) -> Calibration | None:
    """On all of a recording's part for learning; None if that has no attack-free time to speak of.

    The detector has learnt from the windows before `unseen_from`, and may score them too low. So the threshold
    rises if the later ones are significantly over the budget.
    """
    calibration = calibrate([scores], [truth], budget)
    if calibration.method not in ("budget", "nearest_budget"):
        return None
    unseen = truth.quiet() & (np.arange(scores.shape[1]) >= unseen_from)
    if not unseen.any():
        return calibration
    expected = max(budget, FEWEST_ALERTS / calibration.seconds) * truth.seconds(unseen)
    most = (pdtrik(0.975, expected) + 2) / (unseen.sum() * truth.window)  # one is held back, and one rounded off
    floor = budget_threshold([scores], [unseen], truth.window, most, with_margin=False)
    return replace(calibration, threshold=max(calibration.threshold, floor))


def part_offsets(scores: Sequence[np.ndarray], truth: Truth, budgets: Sequence[float]) -> list[float]:
    """What to add to each part of a detector, for its threshold at its own budget to be that of the first part.

    Where the data supports no budget, the later parts stay silent in all windows that are not known as attacks.
    """
    found = [calibrate([own], [truth], budget, with_margin=False) for own, budget in zip(scores, budgets, strict=True)]
    thresholds = [calibration.threshold for calibration in found]
    for part, calibration in enumerate(found):
        if calibration.method != "budget" and (part or truth.seconds(truth.quiet()) >= _LEAST_QUIET_S):
            unattacked = truth.quiet() if truth.quiet().any() else truth.label <= 0
            thresholds[part] = float(np.nanmax(scores[part], where=unattacked, initial=np.nanmin(scores[part])))
    return [thresholds[0] - threshold for threshold in thresholds]


def cost(scores: Sequence[np.ndarray], truths: Sequence[Truth], budget: float) -> tuple[float, float]:
    """What tuning lowers, and the threshold at which it holds.

    That is the geometric mean time to detect at the budget, or 1 - F1 if attack-free time is too short.
    """
    calibration = calibrate(scores, truths, budget, with_margin=False)  # a margin would only add noise
    threshold = calibration.threshold
    if calibration.method != "budget":
        alerts, label = _joined(scores) > threshold, _joined([truth.label for truth in truths])
        return 1 - (decisions(alerts[label >= 0], label[label >= 0] > 0)["f1"] or 0), threshold
    found = [delay for own, truth in zip(scores, truths, strict=True) for delay in delays(own, threshold, truth)]
    seconds = np.array([delay.seconds for delay in found if delay.seconds is not None])
    return float(np.exp(np.mean(np.log(seconds + truths[0].window)))) if len(seconds) else 0.0, threshold


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([array.ravel() for array in arrays])


def _best_f1_threshold(scores: np.ndarray, attacked: np.ndarray) -> float:
    levels, level_of = np.unique(scores, return_inverse=True)
    hits, alerts = (np.bincount(level_of, w, len(levels))[::-1].cumsum()[::-1] for w in (attacked, None))
    best = int(np.argmax(hits / (alerts + hits[0])))
    return (float(levels[best - 1]) + float(levels[best])) / 2 if best else float(levels[0]) - 1e-3
