"""How well alerts and scores match labels, pooled over all the values given. What is undefined is None."""

from collections.abc import Callable, Iterable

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
    from sklearn.metrics import roc_auc_score  # slow to import

    return _ranked(roc_auc_score, scores, attacked)


def pr_auc(scores: np.ndarray, attacked: np.ndarray) -> float | None:
    from sklearn.metrics import average_precision_score

    return _ranked(average_precision_score, scores, attacked)


def _ranked(measure: Callable[..., float], scores: np.ndarray, attacked: np.ndarray) -> float | None:
    """A missing score, as of a dead detector, ranks lowest."""
    if attacked.all() or not attacked.any():
        return None
    return float(measure(attacked.ravel(), np.nan_to_num(scores.ravel().astype(np.float64), nan=-1e100)))
