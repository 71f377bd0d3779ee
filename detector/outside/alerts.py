"""An outside detector's alerts, and what stands in for it among the hosts' detectors."""

from typing import NamedTuple

import numpy as np

from detector.interface import Detector, Peers

THRESHOLD = 0.5  # its score is the number of its alerts in a window


class Alert(NamedTuple):
    time: float  # of the scenario
    agent: int
    reason: str


class Outside(Detector):
    """It never alerts. When the run is over, the program's alerts take the place of its scores."""

    threshold = THRESHOLD

    def score(self, windows: np.ndarray, peers: Peers, state: np.ndarray) -> np.ndarray:
        return np.zeros(windows.shape[:2])
