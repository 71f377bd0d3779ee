"""What poisoned hosts tell their peers.

A liar's detectors are shown its true window plus some multiple of the change that an attack brings. So one
method serves against every detector, a user's too, and its messages are well formed and rightly signed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from detector.discriminants import shift
from detector.interface import Episode
from notation import SettingError
from testbed.plan.site import Site
from testbed.plan.truth import Truth


@dataclass(frozen=True)
class Poisoning:
    lean: np.ndarray  # (agents, windows): how many attacks' worth it adds
    attack: np.ndarray  # (features,)

    def told(self, windows: np.ndarray, index: tuple) -> np.ndarray:
        """The (agents, windows, features) at that index, as their detectors see them."""
        lean = self.lean[index][..., None]
        return np.where(lean != 0, np.maximum(windows + lean * self.attack, 0), windows)


def make_poisoning(site: Site, truth: Truth, episodes: Sequence[Episode]) -> Poisoning:
    """The attack to imitate is the commonest in those episodes."""
    poisons = [(number, fault) for number, fault in enumerate(site.scenario.faults) if fault.poison]
    counts = np.bincount(np.concatenate([e.label[e.label > 0] for e in episodes]))
    if not len(counts):
        problem = "liars imitate or hide an attack, and the calibration data has none"
        raise SettingError(f"faults.{poisons[0][0]}.poison", f"{problem}; add one under `attacks`")
    lean, ends = np.zeros(truth.label.shape, np.float32), (np.arange(truth.label.shape[1]) + 1) * site.window
    for _, fault in poisons:
        agents = np.flatnonzero(np.isin(site.agents, site.plan.resolve(fault.poison or [], "")))
        for start, end in fault.spans(site.duration):
            during = np.flatnonzero((ends > start) & (ends <= end))
            shapes: dict[str | None, Any] = {
                "quiet": -1.0 * (truth.label[np.ix_(agents, during)] > 0),
                "loud": 1.0,
                "drift": (ends[during] - start) / (min(end, site.duration) - start),
            }
            lean[np.ix_(agents, during)] = shapes[fault.mode] * (fault.strength or 1)
    return Poisoning(lean, shift(episodes, int(counts.argmax())).astype(np.float32))
