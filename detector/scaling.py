"""Bringing features to a common scale for the neural detectors."""

from collections.abc import Sequence

import numpy as np

from detector.interface import Episode


def benign_windows(episodes: Sequence[Episode]) -> np.ndarray:
    """(windows, F) that are not known to be attacks."""
    return np.concatenate([episode.windows[episode.label <= 0] for episode in episodes])


class Scaler:
    """Linear across the benign range, where weak attacks hide, and logarithmic beyond it."""

    def __init__(self, episodes: Sequence[Episode]) -> None:
        benign = benign_windows(episodes)
        self._mean = benign.mean(axis=0, dtype=np.float64).astype(np.float32)
        self._spread = np.hypot(benign.std(axis=0, dtype=np.float64), 0.2).astype(np.float32)

    def __call__(self, windows: np.ndarray) -> np.ndarray:
        return 3 * np.arcsinh((windows - self._mean) / (3 * self._spread))
