"""A detector that stands before another, and lets it hear only some of its peers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from detector.interface import Peers
from detector.wrapper import Wrapper


class PeerFilter(Wrapper):
    def admit(self, peers: Peers, memory: np.ndarray) -> Peers:
        raise NotImplementedError

    def opinion(self, name: str, memory: Any) -> dict[str, Any]:
        raise NotImplementedError

    def score(self, windows: np.ndarray, peers: Peers, state: np.ndarray) -> np.ndarray:
        admitted = self.admit(peers, state["memory"])
        admitted.heard[np.arange(len(peers.own)), :, peers.own] = True
        scores = super().score(windows, admitted, state)
        if self.admitted is None:  # no filter within this one narrowed it further
            self.admitted = admitted.heard
        return scores

    def opinions(self, names: Sequence[str], state: np.ndarray) -> list[dict[str, Any]]:
        hosts = zip(super().opinions(names, state), names, state["memory"], strict=True)
        return [inner | (self.opinion(name, memory) if memory else {}) for inner, name, memory in hosts]
