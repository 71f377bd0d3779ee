"""Linear discriminants: the direction in which each kind of attack stands out from benign windows."""

from collections.abc import Sequence

import numpy as np

from detector.interface import Episode

_SLOW_WINDOWS = 20


def benign_windows(episodes: Sequence[Episode]) -> np.ndarray:
    """(windows, F) that are not known to be attacks."""
    return np.concatenate([episode.windows[episode.label <= 0] for episode in episodes])


def shift(episodes: Sequence[Episode], kind: int) -> np.ndarray:
    """How far the features under that attack lie from the same hosts' benign ones."""
    total, count = np.zeros(episodes[0].windows.shape[2]), 1
    for episode in episodes:
        for windows, label in zip(episode.windows, episode.label, strict=True):
            if (label == kind).any():
                usual = windows[label == 0].mean(axis=0) if (label == 0).any() else 0
                total += (windows[label == kind] - usual).sum(axis=0)
                count += (label == kind).sum()
    return total / count


def slow_covariance(episodes: Sequence[Episode]) -> np.ndarray:
    """Of benign features averaged over a peer group and a minute or so: the changes that a sum would not forget."""
    means = [
        episode.windows[rows, first : first + _SLOW_WINDOWS].mean(axis=(0, 1))
        for episode in episodes
        for rows in episode.peer_groups()
        for first in range(0, episode.label.shape[1], _SLOW_WINDOWS)
        if not (episode.label[rows, max(first - 10, 0) : first + _SLOW_WINDOWS] > 0).any()
    ]
    return np.cov(np.array(means).T) if len(means) > 2 else np.zeros((episodes[0].windows.shape[2],) * 2)
