"""A detector that is ready to run, in the form in which it travels to the cache and into the seal."""

import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

from detector.interface import Deployment, Detector
from testbed.calibration import Calibration

Progress = Callable[[str, float], None]  # a stage, and how much of it is done


@dataclass(frozen=True)
class Model:
    name: str
    stored: bytes  # left pickled, so that only a process that scores has to import torch
    hash: str
    width: int
    calibration: Calibration

    @property
    def threshold(self) -> float:
        return self.calibration.threshold

    def load(self) -> Detector:
        detector = pickle.loads(self.stored)
        use_one_thread()
        return detector

    def deploy(self, deployment: Deployment) -> Detector:
        return self.load().deployed(replace(deployment, threshold=self.threshold))


def use_one_thread() -> None:
    """These networks are too small to gain from more, and results then do not depend on the core count."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
