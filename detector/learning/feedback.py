"""A policy that each host goes on training from the verdicts that it is given.

Verdicts are few, so a host that has a trained policy learns only an offset to what that policy observes. Its
messages carry the offset, and a host that has just started takes the median of its peers'.
"""

import copy
import zlib
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from detector.interface import ROUND, Deployment, Peers
from detector.learning.learner import SUPERVISED, Learner
from detector.learning.network import Network
from detector.learning.ppo import RecurrentPPO

_KEPT = 40  # rounds of each kind
_STEPS, _LEARNING_RATE = 4, 0.02
_PULL = 0.01  # on the offset, towards none
_DOUBT = 0.1  # the chance that a verdict is wrong, as the loss has it
_SUREST = 4.0  # log-odds
_EXPLORING, _RANDOM_ALERTS = 100, 0.2  # windows; and how many of them get an alert, at first


class OnlinePolicy(nn.Module):
    """One host's policy, and what it learns from."""

    def __init__(self, policy: Network, name: str, lag: int, cold: bool) -> None:
        super().__init__()
        self.random, self.windows = np.random.default_rng(zlib.crc32(name.encode())), 0
        self.policy, self.offset = policy, nn.Parameter(torch.zeros(policy.observed))
        if cold:
            self._seed()
            self.policy = copy.deepcopy(policy)
            self.policy.forget()
        self.cold, self.state = cold, torch.zeros(1, policy.state_size)
        self.observations: deque[Tensor] = deque(maxlen=lag + 2 * ROUND)
        self.alerts: deque[bool] = deque(maxlen=lag + 2 * ROUND)
        self._attacks, self._false_alerts, self._calm = (deque[tuple[Tensor, Tensor]](maxlen=_KEPT) for _ in range(3))
        self._trainers: list[RecurrentPPO] = []  # a list, or torch would take the trainer for a part of this

    def forward(self, inputs: dict[str, Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        read, after = self.policy.think(inputs["observation"][:, 0] + self.offset, state[:, 0])
        return read[:, None], after[:, None]

    def logit(self, read: Tensor) -> Tensor:
        return self.policy.logit(read)

    def learn(self, verdicts: np.ndarray, rewarded: bool) -> None:
        """Keep the judged round, and train if it shows a mistake.

        An analyst judges only alerts, and a policy that learnt from those alone would alert ever more readily.
        So a round with no alert in or around it is taken to be benign.
        """
        if len(self.alerts) != self.alerts.maxlen:
            return
        alerts, attack = np.array(self.alerts), verdicts > 0
        raised = alerts[ROUND : 2 * ROUND]
        mistaken = not raised[attack].any() if attack.any() else raised[verdicts == 0].any()
        if attack.any() or mistaken:
            kept = self._attacks if attack.any() else self._false_alerts
        elif not alerts[: 3 * ROUND].any():
            kept, verdicts = self._calm, np.zeros_like(verdicts)
        else:
            return
        # The round before the judged one brings the policy's memory up to date.
        label = functional.pad(torch.tensor(verdicts), (ROUND, 0), value=-1)
        kept.append((torch.stack([*self.observations][: 2 * ROUND]), label))
        if mistaken:
            self._train([*self._attacks, *self._false_alerts, *self._calm], rewarded)

    def _train(self, rounds: list[tuple[Tensor, Tensor]], rewarded: bool) -> None:
        self._seed()
        if not self._trainers:
            self._trainers.append(RecurrentPPO(self, self.policy.width, _LEARNING_RATE))
        observation, label = (torch.stack(part)[:, None] for part in zip(*rounds, strict=True))
        start = torch.zeros(len(label), 1, self.policy.state_size)
        chunks, _ = self._trainers[0].roll_out({"observation": observation, "label": label}, start)
        for _ in range(_STEPS):
            self._trainers[0].learn(chunks, torch.arange(len(chunks)), self._side_loss, rewarded)

    def _side_loss(self, inputs: dict[str, Tensor], read: Tensor) -> Tensor:
        known = inputs["label"] >= 0
        logit = self.logit(read[known])
        logit = logit / (logit.detach().abs() / _SUREST).clamp(min=1)  # or a sure mistake would have no gradient
        chance = _DOUBT + (1 - 2 * _DOUBT) * logit.sigmoid()
        supervised = functional.binary_cross_entropy(chance, inputs["label"][known].float())
        return SUPERVISED * supervised + _PULL * self.offset.square().sum()

    def _seed(self) -> None:
        """So that both engines draw alike."""
        torch.default_generator.manual_seed(int(self.random.integers(1 << 32)))


class Adapting(Learner):
    teachable = True

    def __init__(self, learner: Learner, deployment: Deployment) -> None:
        vars(self).update(vars(learner))
        self._deployment, self._told = deployment, learner.width
        self.width += self.network.observed if learner.width else 0
        # The first optimiser takes seconds to import what it needs, which a live host cannot spare.
        RecurrentPPO(OnlinePolicy(self.network, "", 0, False), self.network.width, _LEARNING_RATE)

    def start(self, names: Sequence[str]) -> np.ndarray:
        hosts, deployment = np.empty(len(names), object), self._deployment
        for row, name in enumerate(names):
            cold = name in deployment.newcomers and deployment.start != "peers"
            hosts[row] = OnlinePolicy(self.policies[self.policy_of.get(name, 0)], name, deployment.lag, cold)
        return hosts

    def share(self, windows: np.ndarray, state: np.ndarray) -> np.ndarray:
        offsets = np.stack([host.offset.detach().numpy() for host in state])[:, None, : self.width - self._told]
        return np.concatenate([super().share(windows, state), offsets.repeat(windows.shape[1], axis=1)], axis=2)

    def score_with(self, graph: nn.Module | None, windows: np.ndarray, peers: Peers, state: np.ndarray) -> np.ndarray:
        scores = super().score_with(graph, windows, peers, state)
        for host, alerts in zip(state, scores > self._deployment.threshold, strict=True):
            host.alerts.extend(alerts)
        return scores

    def decide(self, observation: Tensor, peers: Peers, state: np.ndarray) -> np.ndarray:
        scores = np.empty(observation.shape[:2], np.float32)
        for row, host in enumerate(state):
            others = peers.heard[row, 0] & (np.arange(len(peers.names)) != peers.own[row])
            if not host.windows and not host.cold and self._told and others.any():
                host.offset.data[:] = torch.from_numpy(np.median(peers.values[others, 0, self._told :], axis=0))
            read, host.state = host.policy.think(observation[row, None] + host.offset, host.state)
            scores[row], ages = host.logit(read)[0].numpy(), host.windows + np.arange(len(scores[row]))
            if host.cold and self._deployment.start == "explore" and host.windows < _EXPLORING:
                scores[row, host.random.random(len(ages)) < _RANDOM_ALERTS * (1 - ages / _EXPLORING)] = 100
            host.observations.extend(observation[row])
            host.windows += len(ages)
        return scores

    def advise(self, verdicts: np.ndarray, state: np.ndarray) -> None:
        for host, own in zip(state, verdicts, strict=True):
            host.learn(own, self.options.ppo)
