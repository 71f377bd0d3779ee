"""DGI that goes on training on the live hosts.

Each host trains its own copy of the GAT on the messages that it heard; that needs no labels. To keep the
copies together, every message also carries one piece of the weights, and a host averages the pieces that it
hears with its own. The policy and the threshold stay as they were calibrated.
"""

import copy
import math
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.utils import parameters_to_vector

from detector.interface import Detector, Peers
from detector.learning.graph import adjacency, infomax_loss
from detector.learning.learner import Learner
from detector.learning.network import MESSAGE_BOUND

GRAPHS = 4  # past graphs in an update, as published; and windows between updates
PIECE = 64  # weights in a message
_LEARNING_RATE = 2e-3
_PULL = 0.01  # of the way back to the trained weights at each update, so that the policy still understands them


class Host:
    def __init__(self, learner: Learner, name: str) -> None:
        assert learner.network.graph
        self.graph = copy.deepcopy(learner.network.graph).requires_grad_(True)
        self.trained = parameters_to_vector(self.graph.parameters()).detach()
        self.weights = self.trained.clone()
        torch.nn.utils.vector_to_parameters(self.weights, self.graph.parameters())  # they become views of it
        self.state, self.windows = learner.start([name]), 0
        self._recent: deque[tuple[torch.Tensor, torch.Tensor]] = deque(maxlen=GRAPHS)

    def piece(self) -> np.ndarray:
        """Its number, then its weights."""
        number = self.windows % math.ceil(len(self.weights) / PIECE)
        weights = self.weights[number * PIECE :][:PIECE].numpy()
        return np.concatenate([[number], weights, np.zeros(PIECE - len(weights))])

    def average(self, pieces: np.ndarray) -> None:
        for number in set(pieces[:, 0].tolist()):
            own = self.weights[int(number) * PIECE :][:PIECE]
            own[:] = torch.from_numpy(pieces[pieces[:, 0] == number, 1 : 1 + len(own)].mean(axis=0))

    def learn(self, messages: np.ndarray, heard: np.ndarray) -> None:
        self._recent.append((torch.tensor(messages).clamp(-MESSAGE_BOUND, MESSAGE_BOUND), torch.tensor(heard)))
        self.windows += 1
        if self.windows % GRAPHS == 0:
            graphs, real = (torch.stack(part) for part in zip(*self._recent, strict=True))
            torch.default_generator.manual_seed(self.windows)  # so that both engines shuffle alike
            loss = infomax_loss(self.graph, graphs, adjacency(real), real)
            gradient = parameters_to_vector(torch.autograd.grad(loss, [*self.graph.parameters()]))
            self.weights -= _LEARNING_RATE * gradient / gradient.norm().clamp(min=1) + _PULL * (
                self.weights - self.trained
            )


class Online(Detector):
    stepwise = True

    def __init__(self, learner: Learner) -> None:
        self._learner, self.width, self.teachable = learner, learner.width + 1 + PIECE, learner.teachable

    def start(self, names: Sequence[str]) -> np.ndarray:
        return np.array([Host(self._learner, name) for name in names])

    def share(self, windows: np.ndarray, state: np.ndarray) -> np.ndarray:
        pieces = np.array([[host.piece()] for host in state], np.float32)
        return np.concatenate([self._learner.share(windows, _inner(state)), pieces], axis=2)

    def score(self, windows: np.ndarray, peers: Peers, state: np.ndarray) -> np.ndarray:
        (messages, pieces), scores = np.split(peers.values, [self._learner.width], axis=2), []
        for row, host in enumerate(state):
            one, heard = slice(row, row + 1), peers.heard[row, 0]
            expected = None if peers.expected is None else peers.expected[one]
            host.average(pieces[heard, 0])
            view = Peers(peers.names, peers.own[one], messages, peers.heard[one], expected)
            scores.append(self._learner.score_with(host.graph, windows[one], view, host.state))
            host.learn(messages[:, 0, : self._learner.options.message], heard)
        self.graph_s = self._learner.graph_s
        return np.concatenate(scores)

    def advise(self, verdicts: np.ndarray, state: np.ndarray) -> None:
        self._learner.advise(verdicts, _inner(state))


def _inner(state: np.ndarray) -> np.ndarray:
    return np.concatenate([host.state for host in state])
