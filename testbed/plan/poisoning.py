"""What poisoned hosts tell their peers.

A liar's detectors are shown its true window plus some multiple of the change that an attack brings. So one
method serves against every detector, a user's too, and its messages are well formed and rightly signed.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from detector.classed_table import AGENT, FLOWS, SERVICE, SHAPE, WINDOW
from detector.discriminants import shift
from detector.interface import Counting, Episode
from notation import SettingError
from testbed.plan.site import Site
from testbed.plan.truth import Truth

_PARTS = 10_000  # of a flow, in which `Poisoning.classed` counts


@dataclass(frozen=True)
class Poisoning:
    lean: np.ndarray  # (agents, windows): how many attacks' worth it adds
    attack: np.ndarray  # (features,)
    classed: np.ndarray  # a table of the flows of one host-window under attack (window 0), and of one that is not (1)

    def attack_on(self, classes: Counting | None) -> np.ndarray:
        """The change to the features, and to the counts of those classes."""
        if not classes:
            return self.attack
        [[attacked, benign]] = classes.count(self.classed, np.array([0]), 0, 2) / _PARTS
        return np.concatenate([self.attack, attacked - benign])

    def told(self, windows: np.ndarray, index: tuple, attack: np.ndarray) -> np.ndarray:
        """The windows at that index, as their detectors see them."""
        lean = self.lean[index][..., None]
        return np.where(lean != 0, np.maximum(windows + lean * attack, 0), windows)


def make_poisoning(site: Site, truth: Truth, episode: Episode) -> Poisoning:
    """The attack to imitate is the commonest in that episode of all the agents."""
    poisons = [(number, fault) for number, fault in enumerate(site.scenario.faults) if fault.poison]
    counts = np.bincount(episode.label[episode.label > 0])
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
    kind = int(counts.argmax())
    attacked = episode.label == kind
    benign = (episode.label == 0) & attacked.any(axis=1, keepdims=True)
    classed = [_mean_flows(episode, marked, window) for window, marked in enumerate((attacked, benign))]
    return Poisoning(lean, shift([episode], kind).astype(np.float32), np.concatenate(classed))


def _mean_flows(episode: Episode, marked: np.ndarray, window: int) -> np.ndarray:
    """The classed flows of the marked host-windows on average, as those of agent 0 in that window."""
    table = episode.classed[marked[episode.classed[:, AGENT], episode.classed[:, WINDOW]]]
    keys = table[:, SERVICE].astype(np.int64) << 32 | table[:, SHAPE]
    _, first, place = np.unique(keys, return_index=True, return_inverse=True)
    mean = np.bincount(place, table[:, FLOWS]) / max(marked.sum(), 1)
    table = table[first]
    table[:, WINDOW], table[:, AGENT], table[:, FLOWS] = window, 0, np.minimum(mean * _PARTS, 2**31 - 1).round()
    return table
