"""A detector that stands before another, and lets it hear only some of its peers."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from detector.interface import Deployment, Detector, Peers, Recent, Traffic


class PeerFilter(Detector):
    """A host's state is the inner detector's, and a `memory` of the filter's own that is None at first."""

    def __init__(self, inner: Detector) -> None:
        self.inner, self.width, self.stepwise, self.teachable = inner, inner.width, inner.stepwise, inner.teachable
        self.needs, self.classes, self.counts = inner.needs, inner.classes, inner.counts

    def admit(self, peers: Peers, memory: np.ndarray) -> Peers:
        raise NotImplementedError

    def opinion(self, name: str, memory: Any) -> dict[str, Any]:
        raise NotImplementedError

    def deployed(self, deployment: Deployment) -> Detector:
        peer_filter = copy.copy(self)
        PeerFilter.__init__(peer_filter, self.inner.deployed(deployment))
        return peer_filter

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
        admitted = self.admit(peers, state["memory"])
        admitted.heard[np.arange(len(peers.own)), :, peers.own] = True
        scores = self.inner.score(windows, admitted, state["inner"])
        self.graph_s = self.inner.graph_s
        self.admitted = self.inner.admitted if isinstance(self.inner, PeerFilter) else admitted.heard
        return scores

    def explain(self, recent: Recent, state: np.ndarray) -> str:
        return self.inner.explain(recent, state["inner"])

    def advise(self, verdicts: np.ndarray, state: np.ndarray) -> None:
        self.inner.advise(verdicts, state["inner"])

    def opinions(self, names: Sequence[str], state: np.ndarray) -> list[dict[str, Any]]:
        hosts = zip(self.inner.opinions(names, state["inner"]), names, state["memory"], strict=True)
        return [inner | (self.opinion(name, memory) if memory else {}) for inner, name, memory in hosts]
