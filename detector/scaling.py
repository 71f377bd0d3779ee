"""Bringing features to a common scale for the neural detectors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from detector.discriminants import benign_windows
from detector.interface import Arrays, Episode


@dataclass(frozen=True)
class Scaler:
    """Linear across the benign range, where weak attacks hide, and logarithmic beyond it."""

    mean: np.ndarray
    spread: np.ndarray

    @staticmethod
    def fitted(episodes: Sequence[Episode]) -> "Scaler":
        benign = benign_windows(episodes)
        mean = benign.mean(axis=0, dtype=np.float64).astype(np.float32)
        return Scaler(mean, np.hypot(benign.std(axis=0, dtype=np.float64), 0.2).astype(np.float32))

    def save(self) -> Arrays:
        return {"scale.mean": self.mean, "scale.spread": self.spread}

    @staticmethod
    def restored(saved: Arrays) -> "Scaler":
        return Scaler(saved["scale.mean"], saved["scale.spread"])

    def __call__(self, windows: np.ndarray) -> np.ndarray:
        return 3 * np.arcsinh((windows - self.mean) / (3 * self.spread))
