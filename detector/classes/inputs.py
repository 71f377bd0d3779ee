"""What the detectors that learn from labels read: a window's plain counts, and evidence of each known kind of attack.

A kind's evidence is the log-likelihood ratio of the window's classed flows, less its mean for that many flows of each
service, so that it does not rise with the load.

Shapes: K cells, C classes, E kinds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from detector.classes.classes import Classes
from detector.discriminants import shift
from detector.interface import Arrays, Episode
from detector.window import COUNTS, FEATURES

_CLASSED = [
    "talkative",
    "refused",
    "closed_small",
    "closed_talkative",
    "unanswered",
    "half_open",
    "abandoned",
    "lingering",
]
PLAIN = [name for name in COUNTS if name not in _CLASSED]  # classes tell all that those and the spreads do
_PLAIN = [FEATURES.index(name) for name in PLAIN]
MOST_KINDS = 8  # with evidence of their own
_RARE = 0.01  # flows in a window: a service with fewer is no measure of the load


@dataclass(frozen=True)
class Inputs:
    classes: Classes
    weights: np.ndarray  # (K, E)
    telling: list[int]  # (E,) the class that best shows each kind

    @staticmethod
    def fitted(classes: Classes, episodes: Sequence[Episode]) -> "Inputs":
        layout, usual = classes.layout, classes.rates.mean(axis=0)
        windows = np.bincount(np.concatenate([e.label[e.label > 0] for e in episodes]))
        kinds = np.sort(np.argsort(-windows, kind="stable")[: min(np.count_nonzero(windows), MOST_KINDS)])
        counted = [replace(episode, windows=classes.of(episode)) for episode in episodes]
        added = np.maximum([shift(counted, kind) for kind in kinds], 0).reshape(len(kinds), classes.cells).T
        # A cell is the narrowest class that holds it, and a flow is in one cell for each attribute that is cut.
        by_width = np.where(layout.members > 0, layout.members.sum(axis=0), np.inf)[:, ::-1]
        own = len(usual) - 1 - by_width.argmin(axis=1)
        weights = np.log1p(added / usual[own, None]) / classes.cells_per_flow[:, None]
        for service in np.flatnonzero(layout.parent == 0)[1:]:
            inside = layout.parent[own] == service
            weights -= np.outer(layout.members[:, service], usual[own] * inside @ weights) / (usual[service] + _RARE)
        more = layout.members.T @ added
        divergence = (more + usual[:, None]) * np.log1p(more / usual[:, None]) - more
        divergence[layout.parent == 0] = -1
        return Inputs(classes, weights.astype(np.float32), divergence.argmax(axis=0).tolist())

    def save(self) -> Arrays:
        return self.classes.save() | {"evidence": self.weights, "telling": np.array(self.telling, int)}

    @staticmethod
    def restored(saved: Arrays) -> "Inputs":
        return Inputs(Classes.restored(saved), saved["evidence"], saved["telling"].tolist())

    def __call__(self, windows: np.ndarray) -> np.ndarray:
        """(..., F + K) -> (..., len(PLAIN) + E)"""
        return np.concatenate([windows[..., _PLAIN], windows[..., len(FEATURES) :] @ self.weights], axis=-1)

    def steadied(self, windows: np.ndarray) -> np.ndarray:
        """The same, with the evidence of a busy window scaled down to vary no more than that of a usual one."""
        inputs, rates = self(windows), self.classes.rates[:, 0]
        load = windows[..., len(FEATURES) :] @ self.classes.layout.members[:, :1] / (rates @ rates / rates.sum() + 1)
        inputs[..., len(PLAIN) :] /= np.sqrt(np.maximum(load / 1.5, 1))
        return inputs
