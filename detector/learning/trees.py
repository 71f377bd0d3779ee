"""Boosted trees over single windows: a second opinion where there is too little data for the network alone."""

from collections.abc import Sequence

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import average_precision_score

from detector.interface import Episode


class Trees:
    def __init__(self, episodes: Sequence[Episode]) -> None:
        self._model = HistGradientBoostingClassifier(early_stopping=False, random_state=0)
        self._model.fit(_known([e.windows for e in episodes], episodes), _attacked(episodes))

    def blend(self, scores: np.ndarray, windows: np.ndarray) -> np.ndarray:
        """The mean of those (H, W) log-odds and the trees' own."""
        own = self._model.decision_function(windows.reshape(-1, windows.shape[2])).reshape(scores.shape)
        return (scores + own.astype(np.float32)) / 2


def helpful_trees(
    train: Sequence[Episode], validation: Sequence[Episode], scores: Sequence[np.ndarray]
) -> Trees | None:
    """Trees, if blending them in ranks the validation windows better than those scores do."""
    if any(len(np.unique(_attacked(part))) < 2 for part in (train, validation)):
        return None
    trees = Trees(train)
    blended = [trees.blend(own, episode.windows) for own, episode in zip(scores, validation, strict=True)]
    before, after = (average_precision_score(_attacked(validation), _known(s, validation)) for s in (scores, blended))
    return trees if after > before else None


def _known(arrays: Sequence[np.ndarray], episodes: Sequence[Episode]) -> np.ndarray:
    return np.concatenate([array[episode.label >= 0] for array, episode in zip(arrays, episodes, strict=True)])


def _attacked(episodes: Sequence[Episode]) -> np.ndarray:
    return _known([episode.label for episode in episodes], episodes) > 0
