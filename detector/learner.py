"""The learning detector: a narrow message, a graph encoder over the subnet's messages, a recurrent policy.

Shapes: R rows, N hosts in a row, T windows, F features. A row holds whole subnets of one episode.
"""

import math
import time
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from detector.graph import Gat, Mean, adjacency, embed_views, infomax_loss
from detector.interface import Course, Detector, Episode, Peers
from detector.ppo import CHUNK, Chunks, RecurrentPPO
from detector.scaling import Scaler
from detector.settings import LearnerOptions
from detector.window import FEATURES

_MESSAGE_BOUND = 8.0
_DIGEST = 16  # features are first mixed down to this many
_MINIBATCH_STEPS, _UPDATES_PER_ROLLOUT, _MOST_EPOCHS = 2560, 8, 60
_LEARNING_RATE, _WEIGHT_DECAY = 0.01, 0.05
_SUPERVISED, _INFOMAX, _SPARSITY = 2.0, 0.02, 0.004  # weights of the side losses, against PPO's 1


class Network(nn.Module):
    def __init__(self, options: LearnerOptions, features: int = len(FEATURES)) -> None:
        super().__init__()
        self.graph: Gat | Mean | None = None
        self.digest, inputs = nn.Linear(features, _DIGEST, bias=False), _DIGEST
        if options.graph != "none":
            self.encode = nn.Linear(inputs, options.message)
            self.graph = Mean(options.message) if options.graph == "mean" else Gat(options.message)
            self.graph.requires_grad_(options.graph != "untrained_gat")
            inputs += self.graph.size + 1
        self.memory = nn.LSTM(inputs, options.hidden, batch_first=True) if options.memory else None
        self.reflex = None if options.memory else nn.Linear(inputs, options.hidden)
        self.policy = nn.Linear(options.hidden, 1)

    def message(self, features: Tensor) -> Tensor:
        return _MESSAGE_BOUND * torch.tanh(self.encode(self.digest(features)) / _MESSAGE_BOUND)

    def graphs(self, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Messages and adjacency, with one graph for each row and window."""
        messages = self.message(inputs["features"]).transpose(1, 2).flatten(0, 1)
        return messages, adjacency(inputs["clique"].transpose(1, 2).flatten(0, 1))

    def forward(self, inputs: dict[str, Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        features, context = inputs["features"], None
        rows, hosts, steps = features.shape[:3]
        if self.graph:
            messages, adjacent = self.graphs(inputs)
            context = _context(self.graph(messages, adjacent), adjacent)
            context = context.unflatten(0, (rows, steps)).transpose(1, 2).flatten(0, 1)
        hidden, state = self.think(features.flatten(0, 1), context, state.flatten(0, 1))
        return hidden.unflatten(0, (rows, hosts)), state.unflatten(0, (rows, hosts))

    def think(self, features: Tensor, context: Tensor | None, state: Tensor) -> tuple[Tensor, Tensor]:
        """(hosts, T, ...) observations and (hosts, 2 * hidden) state."""
        observation = self.digest(features) if context is None else torch.cat([self.digest(features), context], dim=2)
        if self.reflex:
            return torch.tanh(self.reflex(observation)), state
        assert self.memory
        hidden, after = self.memory(observation, tuple(half[None].contiguous() for half in state.chunk(2, dim=1)))
        return hidden, torch.cat(after, dim=2)[0]

    def logit(self, hidden: Tensor) -> Tensor:
        return self.policy(hidden)[..., 0]


def _context(embedding: Tensor, heard: Tensor) -> Tensor:
    """The embedding, and how noisy a mean over that many hosts is."""
    return torch.cat([embedding, heard.sum(dim=-1, keepdim=True).rsqrt()], dim=-1)


class Learner(Detector):
    options: LearnerOptions

    def fit(self, course: Course) -> None:
        torch.manual_seed(course.seed)
        train = course.train()
        self.scale, self.network = Scaler(train), Network(self.options, train[0].windows.shape[2])
        self.width = self.options.message if self.network.graph else 0
        rows = _pack(train, self.scale)
        size = max(
            1, min(_MINIBATCH_STEPS // (rows["label"].shape[1] * CHUNK), rows["label"][:, 0].numel() // CHUNK // 4)
        )
        updates = min(self.options.updates, _MOST_EPOCHS * math.ceil(rows["label"][:, 0].numel() / CHUNK / size))
        trainer = RecurrentPPO(self.network, self.options.hidden, _LEARNING_RATE, _WEIGHT_DECAY)
        for update, (chunks, picked) in zip(range(updates), self._minibatches(trainer, rows, size), strict=False):
            for group in trainer.rates:
                group["lr"] = _LEARNING_RATE * min((update + 1) / 20, 1 - update / updates)
            if self.options.ppo:
                trainer.learn(chunks, picked, self._side_loss)
            else:
                trainer.optim.side = self._side_loss(*trainer.replay(chunks, picked))
                trainer.optim.step(torch.zeros(()))
            course.progress((update + 1) / updates)
        self.network.eval().requires_grad_(False).zero_grad()

    def start(self, names: Sequence[str]) -> np.ndarray:
        return np.zeros((len(names), 2 * self.options.hidden), np.float32)

    @torch.inference_mode()
    def share(self, windows: np.ndarray, state: np.ndarray) -> np.ndarray:
        if not self.width:
            return super().share(windows, state)
        return self.network.message(torch.from_numpy(self.scale(windows))).numpy()

    @torch.inference_mode()
    def embed(self, peers: Peers) -> Tensor | None:
        if not self.network.graph:
            return None
        messages, heard = torch.tensor(peers.values), torch.tensor(peers.heard)
        messages = messages.clamp(-_MESSAGE_BOUND, _MESSAGE_BOUND)
        return _context(embed_views(self.network.graph, messages, heard, torch.tensor(peers.own)), heard)

    @torch.inference_mode()
    def score(self, windows: np.ndarray, peers: Peers, state: np.ndarray) -> np.ndarray:
        began, context = time.thread_time(), self.embed(peers)
        self.graph_s = time.thread_time() - began
        hidden, after = self.network.think(torch.from_numpy(self.scale(windows)), context, torch.from_numpy(state))
        state[:] = after.numpy()
        return self.network.logit(hidden).numpy()

    def _minibatches(
        self, trainer: RecurrentPPO, rows: dict[str, Tensor], size: int
    ) -> Iterator[tuple[Chunks, Tensor]]:
        """Without end: roll out the next stretch of every row, and deal its chunks out `size` at a time."""
        count, hosts, length = rows["label"].shape
        stretch = CHUNK * max(1, _UPDATES_PER_ROLLOUT * size // count)
        while True:
            state = torch.zeros(count, hosts, 2 * self.options.hidden)
            for first in range(0, length, stretch):
                inputs = {name: tensor[:, :, first : first + stretch] for name, tensor in rows.items()}
                chunks, state = trainer.roll_out(inputs | {"clique": _disrupt(inputs["clique"])}, state)
                for picked in torch.randperm(len(chunks)).tensor_split(max(1, len(chunks) // size)):
                    yield chunks, picked

    def _side_loss(self, inputs: dict[str, Tensor], hidden: Tensor) -> Tensor:
        """Rewards alone let the policy collapse on rare attacks, and leave its logit a poor ranking."""
        known = inputs["label"] >= 0
        logit = self.network.logit(hidden)[known]
        loss = _SUPERVISED * functional.binary_cross_entropy_with_logits(logit, inputs["label"][known].float())
        loss = loss + _SPARSITY * self.network.digest.weight.norm(dim=0).sum()  # drops features that are only noise
        if self.options.graph == "gat" and self.options.dgi:
            assert self.network.graph
            sample = {name: tensor[:, :, :4] for name, tensor in inputs.items()}
            real = sample["clique"].transpose(1, 2).flatten(0, 1) >= 0
            loss = loss + _INFOMAX * infomax_loss(self.network.graph, *self.network.graphs(sample), real)
        return loss


def _pack(episodes: Sequence[Episode], scale: Scaler) -> dict[str, Tensor]:
    """Subnets packed side by side into rows as wide as the largest, padded to whole chunks."""
    subnets = sorted(((e, rows) for e in episodes for rows in e.subnets()), key=lambda pair: -len(pair[1]))
    width, filled, places = len(subnets[0][1]), [0], []
    for _, rows in subnets:
        row = min(range(len(filled)), key=filled.__getitem__)
        if filled[row] + len(rows) > width:
            row = len(filled)
            filled.append(0)
        places.append((row, filled[row]))
        filled[row] += len(rows)
    shape = (len(filled), width, CHUNK * math.ceil(max(e.label.shape[1] for e in episodes) / CHUNK))
    features = np.zeros((*shape, episodes[0].windows.shape[2]), np.float32)
    label, clique = np.full(shape, -1, np.int8), np.full(shape, -1, np.int32)
    for (episode, rows), (row, first) in zip(subnets, places, strict=True):
        at = np.s_[row, first : first + len(rows), : episode.label.shape[1]]
        features[at], label[at], clique[at] = scale(episode.windows[rows]), np.sign(episode.label[rows]), first
    return {
        "features": torch.from_numpy(features),
        "label": torch.from_numpy(label),
        "clique": torch.from_numpy(clique),
    }


def _disrupt(clique: Tensor) -> Tensor:
    """Cut some rows' cliques in two, and now and then cut one host off, as faults and loss will."""
    rows, hosts, _ = clique.shape
    parted = (torch.rand(rows, 1, 1) < 0.15) & (torch.rand(rows, hosts, 1) < torch.rand(rows, 1, 1))
    alone = (torch.rand(clique.shape) < 0.01) | (torch.rand(rows, hosts, 1) < 0.02)
    disrupted = torch.where(alone, 2 * hosts + torch.arange(hosts)[:, None], clique + hosts * parted)
    return torch.where(clique < 0, clique, disrupted)
