"""The federated classifier as a detector: each host scores its own windows, one at a time, and shares nothing."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from detector.federated.model import Scorer
from detector.federated.preprocessing import Floats, magnitudes
from detector.federated.settings import Federation
from detector.interface import Arrays, Detector, Episode, Peers
from detector.window import FEATURES

# The smallest and largest amount that matters, by the start of a feature's name. Never fitted to windows.
_RANGES = {"bytes": (100, 1e8), "packets": (1, 1e5), "duration": (0.01, 100), "log": (32, 32), "size": (40, 1500)}
_UNIT, _TOP = np.array([_RANGES.get(name.partition("_")[0], (1, 1e4)) for name in FEATURES]).T


def encode(windows: np.ndarray) -> Floats:
    """(..., F) -> (windows, inputs)"""
    return magnitudes(windows.reshape(-1, len(FEATURES)), _UNIT, _TOP)


def own_records(episodes: Sequence[Episode], host: int) -> tuple[Floats, np.ndarray]:
    """One host's inputs and labels. Every window is a record, so their number says nothing about them."""
    return encode(np.stack([e.windows[host] for e in episodes])), np.concatenate([e.label[host] > 0 for e in episodes])


class Federated(Detector):
    """Its weights come from a federation, which needs the network and so cannot happen in `fit`."""

    options: Federation

    def save(self) -> Arrays:
        return {"weights": self.weights}

    def restore(self, saved: Arrays) -> None:
        self.weights: Floats = saved["weights"]

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self.options, encode(np.zeros(len(FEATURES))).shape[1], self.weights)

    def score(self, windows: np.ndarray, peers: Peers, state: np.ndarray) -> np.ndarray:
        return self._scorer(encode(windows)).reshape(windows.shape[:2])
