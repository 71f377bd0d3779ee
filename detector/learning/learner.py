"""The learning detector: training its network, and running it behind the detector interface.

Shapes: R rows, N hosts in a row, T windows, F features.
"""

import copy
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from detector import discriminants
from detector.interface import Arrays, Detector, Episode, Peers, TrainingData, prefixed, score_episode, under
from detector.learning.graph import embed_views, infomax_loss
from detector.learning.network import MESSAGE_BOUND, Network, context
from detector.learning.ppo import CHUNK, Chunks, RecurrentPPO
from detector.learning.rows import Rows, disrupt
from detector.learning.trees import Trees, helpful_trees
from detector.scaling import Scaler
from detector.settings import LearnerOptions

_MINIBATCH_STEPS, _UPDATES_PER_ROLLOUT = 2560, 8
_MOST_EPOCHS, _FEWEST_EPOCHS = 60, 15  # the first over the same traffic, which the network would else learn by heart
_LEARNING_RATE, _WEIGHT_DECAY = 0.01, 0.05
SUPERVISED, _KINDS, _INFOMAX, _SPARSITY = 2.0, 1.0, 0.02, 0.004  # weights of the side losses, against PPO's 1
_OFFSET_SHARE = 3  # of the false-alert budget: more alerts give a steadier estimate
_SCARCE = 20_000  # labelled host-windows
_MOST_KINDS = 8  # that are told apart; rarer ones count as one


class Learner(Detector):
    options: LearnerOptions
    _trees: Trees | None = None

    def fit(self, training: TrainingData) -> None:
        torch.manual_seed(training.seed)
        options, self.scale = self.options, Scaler.fitted(training.train())
        train, kinds = _prepared(training.train(), self.scale, min(_MOST_KINDS, options.message))
        self.network = Network(options, train[0].windows.shape[2], kinds)
        self.network.start_from(_discriminants(train, kinds))
        self.width = options.message if self.network.graph else 0
        rows, passes = Rows(train), max(_MOST_EPOCHS // training.repeats, _FEWEST_EPOCHS)
        self._train(self.network, rows.inputs, options.updates, passes, _LEARNING_RATE, training.progress)
        self.policies = [self.network]
        self.policy_of: dict[str, int] = {}
        if options.policy != "shared":
            owners = train[0].peer_groups() if options.policy == "subnet" else np.arange(len(train[0].names))[:, None]
            for number, hosts in enumerate(owners):
                self._specialise(train, hosts)
                training.progress((number + 1) / len(owners))
        self._offsets = [0.0], [0.0]
        if sum(np.count_nonzero(episode.label >= 0) for episode in train) < _SCARCE:
            validation = training.validation()
            self._trees = helpful_trees(training.train(), validation, [score_episode(self, e) for e in validation])
        if self.width:
            self._measure_offsets(rows, training)

    def save(self) -> Arrays:
        """Policy 0 is the shared one."""
        saved = self.scale.save() | {"offsets": np.array(self._offsets), "policies": np.array(len(self.policies))}
        saved |= {"hosts": np.array([*self.policy_of], str), "host_policy": np.array([*self.policy_of.values()], int)}
        for number, policy in enumerate(self.policies):
            saved |= prefixed(f"policy{number}", policy.save())
        return saved | prefixed("trees", self._trees.save() if self._trees else {})

    def restore(self, saved: Arrays) -> None:
        self.policies = [Network.restored(self.options, under(f"policy{n}", saved)) for n in range(saved["policies"])]
        self.policy_of = dict(zip(saved["hosts"].tolist(), saved["host_policy"].tolist(), strict=True))
        self.scale, self.network = Scaler.restored(saved), self.policies[0]
        self._offsets = tuple(saved["offsets"].tolist())
        self.width = self.options.message if self.network.graph else 0
        if trees := under("trees", saved):
            self._trees = Trees.restored(trees)

    def start(self, names: Sequence[str]) -> np.ndarray:
        """The network's state, and then the number of the host's policy."""
        state = np.zeros((len(names), self.network.state_size + 1), np.float32)
        state[:, -1] = [self.policy_of.get(name, 0) for name in names]
        return state

    @torch.inference_mode()
    def share(self, windows: np.ndarray, state: np.ndarray) -> np.ndarray:
        if not self.width:
            return super().share(windows, state)
        return self.network.message(torch.from_numpy(self.scale(windows))).numpy()

    def score(self, windows: np.ndarray, peers: Peers, state: np.ndarray) -> np.ndarray:
        return self.score_with(self.network.graph, windows, peers, state)

    @torch.inference_mode()
    def score_with(self, graph: nn.Module | None, windows: np.ndarray, peers: Peers, state: np.ndarray) -> np.ndarray:
        began, around = time.thread_time(), None
        if graph:
            messages = torch.tensor(peers.values[..., : self.options.message]).clamp(-MESSAGE_BOUND, MESSAGE_BOUND)
            heard = torch.tensor(peers.heard)
            around = context(embed_views(graph, messages, heard, torch.tensor(peers.own)), heard)
        self.graph_s = time.thread_time() - began
        scores = self.decide(self.network.observe(torch.from_numpy(self.scale(windows)), around), peers, state)
        expected = len(peers.names) if peers.expected is None else peers.expected[:, None]
        offset = np.interp(np.log2(expected / peers.heard.sum(axis=2)), *self._offsets)
        return self._blend(scores, windows) - offset.astype(np.float32)

    def _blend(self, scores: np.ndarray, windows: np.ndarray) -> np.ndarray:
        return self._trees.blend(scores, windows) if self._trees else scores

    def decide(self, observation: Tensor, peers: Peers, state: np.ndarray) -> np.ndarray:
        scores = np.empty(observation.shape[:2], np.float32)
        for number in set(state[:, -1].tolist()):
            policy, rows = self.policies[int(number)], state[:, -1] == number
            read, after = policy.think(observation[rows], torch.from_numpy(state[rows, :-1]))
            state[rows, :-1], scores[rows] = after.numpy(), policy.logit(read).numpy()
        return scores

    @torch.no_grad()
    def _measure_offsets(self, rows: Rows, training: TrainingData) -> None:
        """How much higher benign scores run when one peer is missing, or half of them, or all. Scores are then
        lowered by that much, so that one threshold keeps the budget through faults and with peers set aside."""
        features, peer_group = rows.inputs["features"], rows.inputs["peer_group"]
        count, hosts, _ = peer_group.shape
        place, windows = torch.arange(hosts)[:, None].expand_as(peer_group), [e.windows for e in training.train()]
        # By log2 of how many times fewer are heard. A host whose number is -2 is the one that is missing.
        splits = {0.0: peer_group, 1.0: 2 * peer_group + place % 2, max(math.log2(hosts), 1.01): place}
        if hosts > 2:
            splits[math.log2(hosts / (hosts - 1))] = torch.where(place == peer_group, -2, peer_group)
        thresholds = {}
        for fewer, split in sorted(splits.items()):
            state, scores = torch.zeros(count, hosts, self.network.state_size), []
            for part, heard in zip(features.split(CHUNK, dim=2), split.split(CHUNK, dim=2), strict=True):
                read, state = self.network({"features": part, "peer_group": heard}, state)
                scores.append(self.network.logit(read).masked_fill(heard == -2, -100))
            blended = map(self._blend, rows.by_episode(torch.cat(scores, dim=2)), windows)
            thresholds[fewer] = training.evaluate([*blended], _OFFSET_SHARE)[1]
        self._offsets = [*thresholds], [max(t - thresholds[0], 0.0) for t in thresholds.values()]

    def _specialise(self, train: Sequence[Episode], hosts: np.ndarray) -> None:
        """A policy for those hosts of one peer group. What makes and reads messages stays as all have it."""
        policy = copy.deepcopy(self.network)
        for part in policy.deciding():
            part.requires_grad_(True)
        peer_group = np.flatnonzero(train[0].peer_group == train[0].peer_group[hosts[0]])
        own = np.isin(peer_group, hosts)[:, None]
        episodes = [
            Episode([], e.peer_group[peer_group], e.windows[peer_group], np.where(own, e.label[peer_group], -1))
            for e in train
        ]
        self._train(policy, Rows(episodes).inputs, self.options.updates // 20 + 1, _MOST_EPOCHS, _LEARNING_RATE / 10)
        self.policy_of |= {train[0].names[host]: len(self.policies) for host in hosts.tolist()}
        self.policies.append(policy)

    def _train(
        self,
        network: Network,
        rows: dict[str, Tensor],
        updates: int,
        passes: int,
        rate: float,
        progress: Callable = lambda _: None,
    ) -> None:
        chunks_in_all = rows["label"][:, 0].numel() // CHUNK
        size = max(1, min(_MINIBATCH_STEPS // (rows["label"].shape[1] * CHUNK), chunks_in_all // 4))
        updates = min(updates, passes * math.ceil(chunks_in_all / size))
        trainer = RecurrentPPO(network, network.width, rate, _WEIGHT_DECAY)
        side_loss = functools.partial(self._side_loss, network)
        for update, (chunks, picked) in zip(range(updates), self._minibatches(trainer, rows, size), strict=False):
            for group in trainer.rates:
                group["lr"] = rate * min((update + 1) / 20, 1 - update / updates)
            trainer.learn(chunks, picked, side_loss, rewarded=self.options.ppo)
            progress((update + 1) / updates)
        network.eval().requires_grad_(False).zero_grad()

    def _minibatches(
        self, trainer: RecurrentPPO, rows: dict[str, Tensor], size: int
    ) -> Iterator[tuple[Chunks, Tensor]]:
        """Without end: roll out the next stretch of every row, and deal its chunks out `size` at a time."""
        count, hosts, length = rows["label"].shape
        stretch = CHUNK * max(1, _UPDATES_PER_ROLLOUT * size // count)
        while True:
            state = torch.zeros(count, hosts, self.network.state_size)
            for first in range(0, length, stretch):
                inputs = {name: tensor[:, :, first : first + stretch] for name, tensor in rows.items()}
                chunks, state = trainer.roll_out(inputs | {"peer_group": disrupt(inputs["peer_group"])}, state)
                for picked in torch.randperm(len(chunks)).tensor_split(max(1, len(chunks) // size)):
                    yield chunks, picked

    def _side_loss(self, network: Network, inputs: dict[str, Tensor], hidden: Tensor) -> Tensor:
        """Rewards alone let the policy collapse on rare attacks, and leave its logit a poor ranking."""
        known = inputs["label"] >= 0
        read, kind = hidden[known], inputs["kind"][known].long()
        loss = SUPERVISED * functional.binary_cross_entropy_with_logits(network.logit(read), (kind > 0).float())
        loss = loss + _KINDS * functional.cross_entropy(network.kind_logits(read), kind)
        loss = loss + _SPARSITY * network.digest.weight.norm(dim=0).sum()  # drops features that are only noise
        if self.options.graph == "gat" and self.options.dgi:
            assert network.graph
            sample = {name: tensor[:, :, :4] for name, tensor in inputs.items()}
            real = sample["peer_group"].transpose(1, 2).flatten(0, 1) >= 0
            loss = loss + _INFOMAX * infomax_loss(network.graph, *network.graphs(sample), real)
        return loss


def _prepared(episodes: Sequence[Episode], scale: Scaler, most: int) -> tuple[list[Episode], int]:
    """Scaled, with the kinds of attack numbered from the commonest; and how many kinds there are."""
    counts = np.bincount(np.concatenate([e.label[e.label > 0] for e in episodes]), minlength=2)[1:]
    rank = np.minimum(np.argsort(-counts, kind="stable").argsort() + 1, most)
    number = np.array([0, *rank, -1], np.int8)  # by old label, -1 included
    kinds = int(np.clip(np.count_nonzero(counts), 1, most))
    return [replace(e, windows=scale(e.windows), label=number[e.label]) for e in episodes], kinds


def _discriminants(episodes: Sequence[Episode], kinds: int) -> np.ndarray:
    """(kinds, F), each with about unit spread on benign windows."""
    fast = np.cov(discriminants.benign_windows(episodes).T)
    ridge, shifts = np.eye(len(fast)), [discriminants.shift(episodes, kind + 1) for kind in range(kinds)]
    weights = np.linalg.solve(fast + 10 * discriminants.slow_covariance(episodes) + 0.01 * ridge, np.array(shifts).T).T
    return weights / np.sqrt((weights @ (fast + 0.05 * ridge) * weights).sum(axis=1, keepdims=True) + 1e-12)
