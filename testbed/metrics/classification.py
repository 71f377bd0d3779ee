"""How well alerts and scores match labels, pooled over all the values given. What is undefined is None."""

from collections.abc import Iterable

import numpy as np


def decisions(
    alerts: np.ndarray, attacked: np.ndarray, names: Iterable[str] = ("precision", "recall", "f1", "fpr")
) -> dict[str, float | None]:
    hits, raised, attacks = int((alerts & attacked).sum()), int(alerts.sum()), int(attacked.sum())
    benign, false = attacked.size - attacks, raised - hits
    ratios = {
        "precision": (hits, raised),
        "recall": (hits, attacks),
        "tpr": (hits, attacks),
        "fpr": (false, benign),
        "f1": (2 * hits, raised + attacks),
        "accuracy": (hits + benign - false, attacked.size),
        "balanced_accuracy": (hits * benign + (benign - false) * attacks, 2 * attacks * benign),
    }
    return {name: ratios[name][0] / ratios[name][1] if ratios[name][1] else None for name in names}


def roc_auc(scores: np.ndarray, attacked: np.ndarray) -> float | None:
    """As scikit-learn's `roc_auc_score`, whose import would be a quarter of a short run."""
    if attacked.all() or not attacked.any():
        return None
    hits, false = _alerts_by_threshold(scores, attacked)
    return float(np.trapezoid(hits, false) / hits[-1] / false[-1])


def pr_auc(scores: np.ndarray, attacked: np.ndarray) -> float | None:
    """As scikit-learn's `average_precision_score`."""
    if attacked.all() or not attacked.any():
        return None
    hits, false = _alerts_by_threshold(scores, attacked)
    precision = hits[1:] / (hits + false)[1:]
    return float((np.diff(hits) * precision).sum() / hits[-1])


def _alerts_by_threshold(scores: np.ndarray, attacked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How many true and false alerts there are above all scores, and then at each lower score.

    A missing score, as of a dead detector, ranks lowest.
    """
    scores = np.nan_to_num(scores.ravel().astype(np.float64), nan=-1e100)
    thresholds, counts = np.unique(scores, return_counts=True)
    of_attacks = np.sort(scores[attacked.ravel() > 0])
    hits = len(of_attacks) - of_attacks.searchsorted(thresholds[::-1])
    return np.append(0, hits), np.append(0, counts[::-1].cumsum() - hits)
