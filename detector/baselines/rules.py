"""Fixed rules, which show what a result is worth."""

from collections.abc import Sequence

import numpy as np

from detector.interface import Arrays, Detector, Peers, Recent, TrainingData
from detector.window import FEATURES


class Always(Detector):
    threshold = 0.5

    def score(self, windows: np.ndarray, peers: Peers, state: np.ndarray) -> np.ndarray:
        return np.ones(windows.shape[:2])

    def explain(self, recent: Recent, state: np.ndarray) -> str:
        return f"it alerts on {recent.host} whatever the traffic"


class AnyFlow(Detector):
    """Alerts on any flow to a host that was attacked in training; to any host, if none was."""

    threshold = 0.5

    def fit(self, training: TrainingData) -> None:
        self._victims = {
            name for e in training.train() for name, row in zip(e.names, e.label, strict=True) if row.max() > 0
        }

    def save(self) -> Arrays:
        return {"victims": np.array(sorted(self._victims), str)}

    def restore(self, saved: Arrays) -> None:
        self._victims = set(saved["victims"].tolist())

    def start(self, names: Sequence[str]) -> np.ndarray:
        return np.array([[name in self._victims or not self._victims] for name in names])

    def score(self, windows: np.ndarray, peers: Peers, state: np.ndarray) -> np.ndarray:
        return (windows[..., FEATURES.index("flows_in")] > 0) & state

    def explain(self, recent: Recent, state: np.ndarray) -> str:
        flows = recent.windows[-1, FEATURES.index("flows_in")]
        return f"flows_in: {flows:,.0f} on {recent.host} in {recent.seconds:g} s, none expected"
