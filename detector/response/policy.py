"""The learned policy. One copy runs on each host, behind the interface of detectors, whose gossip it shares.

    observation -> digest -> message ~~ gossip ~~> GAT -> embedding
    digest and embedding -> LSTM -> a logit for each action

Shapes: R rows (sites), N hosts in a row, T windows.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from detector.interface import Detector, Peers, Traffic
from detector.learning.graph import EMBEDDING, Gat, embed_views
from detector.response.observations import LAST_ACTION, OBSERVED, note_actions, observation
from detector.response.settings import ACTIONS

_DIGEST, _MESSAGE, MEMORY = 64, 8, 32
WIDTH = _DIGEST + EMBEDDING + MEMORY  # of what the heads read
_BOUND = 6.0  # on a standardised observation


class PolicyNetwork(nn.Module):
    def __init__(self, gossips: bool, sample: Tensor) -> None:
        """It standardises observations as that (..., OBSERVED) sample suggests."""
        super().__init__()
        self._mean, self._spread = sample.flatten(0, -2).mean(dim=0), sample.flatten(0, -2).std(dim=0) + 0.1
        self._digest = nn.Sequential(
            nn.Linear(len(OBSERVED), _DIGEST), nn.Tanh(), nn.Linear(_DIGEST, _DIGEST), nn.Tanh()
        )
        self.message = nn.Sequential(nn.Linear(_DIGEST, _MESSAGE), nn.Tanh())
        self.graph = Gat(_MESSAGE) if gossips else None
        self._core = nn.LSTM(_DIGEST + EMBEDDING, MEMORY, batch_first=True)
        self.logit = nn.Linear(WIDTH, len(ACTIONS))
        self.logit.weight.data *= 0.1

    def digest(self, observed: Tensor) -> Tensor:
        return self._digest(((observed - self._mean) / self._spread).clamp(-_BOUND, _BOUND))

    def think(self, digest: Tensor, embedding: Tensor | None, state: Tensor) -> tuple[Tensor, Tensor]:
        """From (hosts, T, ...) and (hosts, 2 * MEMORY): what the heads read, and the state afterwards."""
        seen = torch.cat([digest, torch.zeros(*digest.shape[:2], EMBEDDING) if embedding is None else embedding], dim=2)
        memory, after = self._core(seen, tuple(half[None].contiguous() for half in state.chunk(2, dim=1)))
        return torch.cat([seen, memory], dim=2), torch.cat([after[0][0], after[1][0]], dim=1)

    def forward(self, observed: Tensor, adjacent: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From (R, T, N, OBSERVED), (R, T, N, N) and (R, N, 2 * MEMORY): (R, T, N, WIDTH), the state, and messages."""
        rows, steps, hosts = observed.shape[:3]
        digest, embedding = self.digest(observed), None
        messages = self.message(digest).flatten(0, 1)
        if self.graph:
            embedding = self.graph(messages, adjacent.flatten(0, 1)).unflatten(0, (rows, steps))
            embedding = embedding.transpose(1, 2).flatten(0, 1)
        read, state = self.think(digest.transpose(1, 2).flatten(0, 1), embedding, state.flatten(0, 1))
        return read.unflatten(0, (rows, hosts)).transpose(1, 2), state.unflatten(0, (rows, hosts)), messages


class LearnedPolicy(Detector):
    """It takes the likeliest action, and never alerts."""

    stepwise = acts = True

    def __init__(self, network: PolicyNetwork) -> None:
        self._network, self.width = network.eval().requires_grad_(False), _MESSAGE if network.graph else 0

    def start(self, names: Sequence[str]) -> np.ndarray:
        return np.zeros(len(names), [("memory", "f4", 2 * MEMORY), ("last", LAST_ACTION)])

    def see(self, window: int, traffic: Sequence[Traffic], state: np.ndarray) -> None:
        self._suspects = np.concatenate([own["suspects"] for own in traffic])

    @torch.inference_mode()
    def share(self, windows: np.ndarray, state: np.ndarray) -> np.ndarray:
        observed = observation(windows[:, 0], self._suspects, state["last"])
        self._digest = self._network.digest(torch.from_numpy(observed[:, None]))
        return self._network.message(self._digest)[..., : self.width].numpy()

    @torch.inference_mode()
    def score(self, windows: np.ndarray, peers: Peers, state: np.ndarray) -> np.ndarray:
        embedding = None
        if graph := self._network.graph:
            embedding = embed_views(graph, *map(torch.tensor, (peers.values, peers.heard, peers.own)))
        read, memory = self._network.think(self._digest, embedding, torch.tensor(state["memory"].copy()))
        state["memory"] = memory.numpy()
        note_actions(state["last"], self._network.logit(read[:, 0]).argmax(dim=1).numpy())
        return np.zeros(windows.shape[:2], np.float32)

    def act(self, windows: np.ndarray, state: np.ndarray) -> list[str]:
        return [ACTIONS[number] for number in state["last"]["action"]]
