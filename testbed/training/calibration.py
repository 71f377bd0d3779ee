"""Setting a detector's threshold from the false-alert budget. Scores are (agents, windows)."""

import bisect
from collections.abc import Sequence

import numpy as np
from scipy.special import gammaincinv

from testbed.engine.models import Calibration
from testbed.metrics.classification import decisions
from testbed.metrics.detection import INCIDENT_S, count_incidents, delays
from testbed.plan.truth import Truth

FEWEST_ALERTS = 3  # attack-free time worth fewer budgeted alerts than this cannot set a threshold
_MOST_OVER = 1.5  # times the budget, at the upper end of the 95% interval of the calibrated rate


def allowed_incidents(budgeted: float) -> int:
    """How many false incidents a threshold may let through, in time that is worth `budgeted` of them.

    A threshold that lets n through yields n + 1 on fresh data, on average, so one is held back. On little data
    that average is uncertain, and more are held back.
    """
    expected = np.arange(1, int(budgeted) + 1)
    return max(int((gammaincinv(expected, 0.975) <= _MOST_OVER * budgeted).sum()) - 1, 0)


def budget_threshold(scores: Sequence[np.ndarray], usable: Sequence[np.ndarray], window: float, budget: float) -> float:
    """Come down from the highest score in the usable windows until the budget (per second) is spent."""
    gap = np.full(int(INCIDENT_S / window) + 1, -np.inf)  # no incident spans two episodes
    peaks = np.concatenate(
        [part for s, u in zip(scores, usable, strict=True) for part in (np.where(u, np.fmax.reduce(s), -np.inf), gap)]
    )
    allowed = allowed_incidents(min(budget * window, 1) * sum(u.sum() for u in usable))
    most = (allowed + 1) * len(gap)  # so many windows cannot fit into the allowed incidents
    levels = np.unique(np.sort(peaks[np.isfinite(peaks)])[-most:])[::-1]
    first_over = bisect.bisect_right(
        levels, allowed, key=lambda level: count_incidents(np.flatnonzero(peaks >= level), window)
    )
    return float(levels[first_over]) if first_over < len(levels) else float(levels[-1]) - 1e-3


def calibrate(scores: Sequence[np.ndarray], truths: Sequence[Truth], budget: float) -> Calibration:
    window, quiet = truths[0].window, [truth.quiet() for truth in truths]
    seconds = window * int(sum(q.sum() for q in quiet))
    if seconds * budget >= FEWEST_ALERTS:
        return Calibration(budget_threshold(scores, quiet, window, budget), "budget", seconds)
    label, score = _joined([truth.label for truth in truths]), _joined(scores)
    known = (label >= 0) & np.isfinite(score)
    if (label[known] > 0).any() and (label[known] == 0).any():
        return Calibration(_best_f1_threshold(score[known], label[known] > 0), "f1", seconds)
    clear = [truth.clear() for truth in truths]
    if not any(c.any() for c in clear):
        clear = [np.ones_like(c) for c in clear]
    seconds = window * int(sum(c.sum() for c in clear))
    return Calibration(budget_threshold(scores, clear, window, budget), "too_little_data", seconds)


def cost(scores: Sequence[np.ndarray], truths: Sequence[Truth], budget: float) -> tuple[float, float]:
    """What tuning lowers, and the threshold at which it holds.

    That is the geometric mean time to detect at the budget, or 1 - F1 if attack-free time is too short.
    """
    calibration = calibrate(scores, truths, budget)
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
