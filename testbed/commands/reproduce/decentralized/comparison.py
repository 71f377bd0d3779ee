"""Our default detector and its baselines: forward chaining, measures, and a paired block bootstrap."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier

from detector.interface import Episode, TrainingData, score_episode
from detector.learning.learner import Learner
from detector.settings import LearnerOptions
from testbed.commands.reproduce.decentralized.windows import WINDOW_S, cut
from testbed.metrics.classification import decisions, roc_auc
from testbed.plan.truth import Truth
from testbed.training.calibration import calibrate, cost

CUTS = (0.4, 0.6, 0.8, 1.0)  # each stretch between two is scored by a model of all that precedes it
FITTED = 0.75  # of what precedes; the rest sets the threshold
MEASURES = ("precision", "recall", "accuracy", "f1", "balanced_accuracy", "fpr")
_DRAWS = 2000
_NO_BUDGET = 0.0  # so that `calibrate` takes the threshold of best F1, which is what the study compares

# (all windows up to a stretch's end, where it starts) -> (H, T) scores of the stretch; over 0 is an alert
Method = Callable[[Episode, int], np.ndarray]


def folds(grid: Episode) -> list[tuple[int, int]]:
    return list(pairwise(int(share * grid.label.shape[1]) for share in CUTS))


def chain(method: Method, grid: Episode) -> np.ndarray:
    return np.hstack([method(cut(grid, 0, end), start) for start, end in folds(grid)])


def any_flow(grid: Episode, start: int) -> np.ndarray:
    return ((grid.windows[:, start:, 0] > 0) & grid.label[:, :start].any(axis=1, keepdims=True)) - 0.5


def default_detector(grid: Episode, start: int, *, seed: int, options: LearnerOptions) -> np.ndarray:
    fitted, learner = int(FITTED * start), Learner(options)
    train, validation = cut(grid, 0, fitted), cut(grid, fitted, start)

    def evaluate(scores: Sequence[np.ndarray], share: float) -> tuple[float, float]:
        return cost(scores, [Truth(WINDOW_S, train.label, [])], _NO_BUDGET)

    learner.fit(TrainingData(lambda: [train], lambda: [validation], evaluate, WINDOW_S, seed, lambda _: None))
    return _calibrated(score_episode(learner, cut(grid, fitted, grid.label.shape[1])), validation)


def boosting(grid: Episode, start: int, *, calibrated: bool = True) -> np.ndarray:
    """On the default detector's windows; or, not calibrated, fitted on all of them and alerting above even odds."""
    fitted = int(FITTED * start) if calibrated else start
    active = grid.windows[..., 0] > 0  # an idle window is never an attack
    trees = HistGradientBoostingClassifier(early_stopping=False, random_state=0)
    trees.fit(grid.windows[:, :fitted][active[:, :fitted]], grid.label[:, :fitted][active[:, :fitted]])
    found = trees.decision_function(grid.windows[:, fitted:][active[:, fitted:]])
    scores = np.full(active[:, fitted:].shape, min(found.min(), 0) - 1)
    scores[active[:, fitted:]] = found
    return _calibrated(scores, cut(grid, fitted, start)) if calibrated else scores


def _calibrated(scores: np.ndarray, validation: Episode) -> np.ndarray:
    """Scores that begin with the validation windows become the later ones' margins over the threshold."""
    known, later = np.hsplit(scores, [validation.label.shape[1]])
    return later - calibrate([known], [Truth(WINDOW_S, validation.label, [])], _NO_BUDGET).threshold


def measures(scores: np.ndarray, label: np.ndarray) -> dict[str, float | None]:
    return decisions(scores > 0, label > 0, MEASURES) | {"roc_auc": roc_auc(scores, label > 0)}


def mean_f1(alerts: np.ndarray, label: np.ndarray) -> float:
    """Over the seeds of (seeds, H, T) alerts."""
    above, below = _f1_terms(alerts, label).sum(axis=2)
    return float(np.mean(above / below))


def _f1_terms(alerts: np.ndarray, label: np.ndarray) -> np.ndarray:
    """(2, seeds, T): each window's part of the numerator and of the denominator."""
    return np.stack([2 * (alerts & (label > 0)).sum(axis=1), alerts.sum(axis=1) + (label > 0).sum(axis=0)])


def f1_interval(ours: np.ndarray, theirs: np.ndarray, label: np.ndarray) -> list[float]:
    """95% for the difference in mean F1, given (seeds, H, T) alerts.

    Both sides get the same circular blocks of sqrt(T) windows, all hosts together. Seeds are resampled too.
    """
    random, length = np.random.default_rng(0), label.shape[1]
    block = math.isqrt(length)
    starts, means = random.integers(length, size=(_DRAWS, math.ceil(length / block))), []
    for alerts in (ours, theirs):
        terms = _f1_terms(alerts, label)
        above, below = np.sum([np.roll(terms, -step, axis=2) for step in range(block)], axis=0)[..., starts].sum(axis=3)
        seeds = random.integers(len(alerts), size=above.shape)
        means.append(np.take_along_axis(above / np.maximum(below, 1), seeds, axis=0).mean(axis=0))
    return np.quantile(means[0] - means[1], [0.025, 0.975]).tolist()
