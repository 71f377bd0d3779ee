"""A detector that stands before another, and passes on whatever it does not alter."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from detector.interface import Deployment, Detector, Peers, Recent, Traffic


class Wrapper(Detector):
    """A host's state is the inner detector's, and a `memory` of the wrapper's own that is None at first."""

    def __init__(self, inner: Detector) -> None:
        self.inner, self.width, self.stepwise, self.teachable = inner, inner.width, inner.stepwise, inner.teachable
        self.needs, self.classes, self.counts, self.acts = inner.needs, inner.classes, inner.counts, inner.acts

    def deployed(self, deployment: Deployment) -> Detector:
        wrapper = copy.copy(self)
        Wrapper.__init__(wrapper, self.inner.deployed(deployment))
        return wrapper

    def start(self, names: Sequence[str]) -> np.ndarray:
        inner = self.inner.start(names)
        state = np.empty(len(names), [("inner", inner.dtype, inner.shape[1:]), ("memory", object)])
        state["inner"] = inner
        return state

    def see(self, window: int, traffic: Sequence[Traffic], state: np.ndarray) -> None:
        self.inner.see(window, traffic, state["inner"])

    def share(self, windows: np.ndarray, state: np.ndarray) -> np.ndarray:
        return self.inner.share(windows, state["inner"])

    def score(self, windows: np.ndarray, peers: Peers, state: np.ndarray) -> np.ndarray:
        scores = self.inner.score(windows, peers, state["inner"])
        self.graph_s, self.admitted = self.inner.graph_s, self.inner.admitted
        return scores

    def explain(self, recent: Recent, state: np.ndarray) -> str:
        return self.inner.explain(recent, state["inner"])

    def act(self, windows: np.ndarray, state: np.ndarray) -> list[str]:
        return self.inner.act(windows, state["inner"])

    def advise(self, verdicts: np.ndarray, state: np.ndarray) -> None:
        self.inner.advise(verdicts, state["inner"])

    def opinions(self, names: Sequence[str], state: np.ndarray) -> list[dict[str, Any]]:
        return self.inner.opinions(names, state["inner"])
