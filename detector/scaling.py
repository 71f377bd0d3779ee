"""Bringing features to a common scale for the neural detectors."""

from collections.abc import Sequence

import numpy as np

from detector.discriminants import benign_windows
from detector.interface import Episode


class Scaler:
    """Linear across the benign range, where weak attacks hide, and logarithmic beyond it."""

    def __init__(self, episodes: Sequence[Episode]) -> None:
        benign = benign_windows(episodes)
        self._mean = benign.mean(axis=0, dtype=np.float64).astype(np.float32)
        self._spread = np.hypot(benign.std(axis=0, dtype=np.float64), 0.2).astype(np.float32)

    def __call__(self, windows: np.ndarray) -> np.ndarray:
        return 3 * np.arcsinh((windows - self._mean) / (3 * self._spread))
