"""Boosted trees over single windows: a second opinion where there is too little data for the network alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numba import njit

from detector.interface import Arrays, Episode


@dataclass(frozen=True)
class Trees:
    """The nodes of all the trees in one table. A node's children come after it, and a leaf has none."""

    baseline: float
    roots: np.ndarray
    feature: np.ndarray
    value: np.ndarray  # a leaf's log-odds; for other nodes, the highest value of the feature that goes left
    children: np.ndarray  # (nodes, 3): left, right, and where NaN goes; all 0 for a leaf

    @staticmethod
    def fitted(episodes: Sequence[Episode]) -> "Trees":
        from sklearn.ensemble import HistGradientBoostingClassifier  # slow to import, and scoring does without

        model = HistGradientBoostingClassifier(early_stopping=False, random_state=0)
        model.fit(_known([e.windows for e in episodes], episodes), _attacked(episodes))
        # scikit-learn has no public way to these trees' nodes. A test holds the scores to its own.
        trees = [predictor.nodes for [predictor] in model._predictors]
        sizes, nodes = [*map(len, trees)], np.concatenate(trees)
        roots, leaf = np.cumsum([0, *sizes[:-1]]), nodes["is_leaf"] > 0
        missing = np.where(nodes["missing_go_to_left"], nodes["left"], nodes["right"])
        children = np.column_stack([nodes["left"], nodes["right"], missing]) + roots.repeat(sizes)[:, None]
        children[leaf] = 0
        value = np.where(leaf, nodes["value"], nodes["num_threshold"])
        return Trees(model._baseline_prediction.item(), roots, nodes["feature_idx"].astype(np.int64), value, children)

    def save(self) -> Arrays:
        nodes = {"feature": self.feature, "value": self.value, "children": self.children}
        return {"baseline": np.array(self.baseline), "roots": self.roots} | nodes

    @staticmethod
    def restored(saved: Arrays) -> "Trees":
        roots, feature, children = (saved[name].astype(np.int64) for name in ("roots", "feature", "children"))
        inner = np.flatnonzero(children[:, 0])
        if (children[inner] <= inner[:, None]).any():
            raise ValueError("a tree has a loop")
        return Trees(float(saved["baseline"]), roots, feature, saved["value"].astype(np.float64), children)

    def blend(self, scores: np.ndarray, windows: np.ndarray) -> np.ndarray:
        """The mean of those (H, W) log-odds and the trees' own."""
        rows = np.ascontiguousarray(windows.reshape(-1, windows.shape[2]), np.float64)
        own = _log_odds(rows, self.baseline, self.roots, self.feature, self.value, self.children)
        return (scores + own.reshape(scores.shape).astype(np.float32)) / 2


@njit(cache=True, nogil=True, boundscheck=True)
def _log_odds(
    rows: np.ndarray, baseline: float, roots: np.ndarray, feature: np.ndarray, value: np.ndarray, children: np.ndarray
) -> np.ndarray:
    total = np.full(len(rows), baseline)
    for root in roots:
        for row in range(len(rows)):
            node = root
            while children[node, 0]:
                seen = rows[row, feature[node]]
                node = children[node, 2 if np.isnan(seen) else int(seen > value[node])]
            total[row] += value[node]
    return total


def helpful_trees(
    train: Sequence[Episode], validation: Sequence[Episode], scores: Sequence[np.ndarray]
) -> Trees | None:
    """Trees, if blending them in ranks the validation windows better than those scores do."""
    from sklearn.metrics import average_precision_score

    if any(len(np.unique(_attacked(part))) < 2 for part in (train, validation)):
        return None
    trees = Trees.fitted(train)
    blended = [trees.blend(own, episode.windows) for own, episode in zip(scores, validation, strict=True)]
    before, after = (average_precision_score(_attacked(validation), _known(s, validation)) for s in (scores, blended))
    return trees if after > before else None


def _known(arrays: Sequence[np.ndarray], episodes: Sequence[Episode]) -> np.ndarray:
    return np.concatenate([array[episode.label >= 0] for array, episode in zip(arrays, episodes, strict=True)])


def _attacked(episodes: Sequence[Episode]) -> np.ndarray:
    return _known([episode.label for episode in episodes], episodes) > 0
