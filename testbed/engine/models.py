"""A detector that is ready to run, in the form in which it travels to the cache and into the seal."""

import pickle
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from detector.interface import Deployment, Detector
from notation import spoken

FEWEST_ALERTS = 3  # attack-free time that is worth fewer alerts than this cannot support a budget
Method = Literal["budget", "nearest_budget", "f1", "too_little_data", "fixed", "given"]
_EXPLANATIONS = {
    "budget": "the budget, on {hours:.1f} attack-free hours",
    "nearest_budget": "{supported:.3g} false alerts an hour, the nearest budget that {length} without attacks supports",
    "f1": "best validation F1, not the budget: only {seconds:.0f} s of validation are attack-free",
    "too_little_data": "{seconds:.0f} s of validation taken to be benign; the budget is not assured",
    "fixed": "a fixed rule",
    "given": "`detectors.thresholds`, not the budget",
}


@dataclass(frozen=True)
class Calibration:
    threshold: float
    method: Method
    seconds: float = 0.0  # of the attack-free time behind it

    def __str__(self) -> str:
        hours = self.seconds / 3600
        figures = {"hours": hours, "length": spoken(self.seconds), "supported": FEWEST_ALERTS / (hours or 1)}
        return _EXPLANATIONS[self.method].format(seconds=self.seconds, **figures)


@dataclass(frozen=True)
class Model:
    name: str
    stored: bytes  # left pickled, so that only a process that scores has to import torch
    hash: str
    width: int
    calibration: Calibration
    files: dict[str, bytes] = field(default_factory=dict)  # of its folder in a run's results, by name
    needs: tuple[str, ...] = ()
    shares_bytes: bool = False
    counts: tuple[str, int] = ("", 0)  # its floats begin with so many counts, of the classes with that key
    rules: str = ""  # Suricata's, if it stands in for that program

    @property
    def threshold(self) -> float:
        return self.calibration.threshold

    def load(self) -> Detector:
        detector = pickle.loads(self.stored)
        use_one_thread()
        return detector

    def deploy(self, deployment: Deployment) -> Detector:
        return self.load().deployed(replace(deployment, threshold=self.threshold))


def needs_of(models: Iterable[Model]) -> set[str]:
    return {need for model in models for need in model.needs}


def use_one_thread() -> None:
    """These networks are too small to gain from more, and results then do not depend on the core count."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
