"""The three published arms: recurrent PPO on rewards alone, trained on the first windows and scored on the rest.

Shapes: H hosts, T windows, F features. A policy drives N of the hosts: one, or all.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from detector.interface import Episode
from detector.learning.graph import Gat, adjacency, infomax_loss
from detector.learning.ppo import CHUNK, RecurrentPPO
from detector.scaling import Scaler
from testbed.commands.reproduce.decentralized.windows import cut

ARMS = ("Independent", "With DGI", "Shared")
EPISODES, PAST_GRAPHS = 3, 4
_HIDDEN, _VIEW, _DROPOUT = 32, 16, 0.1
_POLICY_RATE, _ENCODER_RATE = 0.01, 0.001
_ITERATIONS, _LONGEST_ITERATION, _EPOCHS = 5, 1000, 3  # at least so many in an episode; windows; steps on each


class Policy(nn.Module):
    """With `everyone`, each host also observes a learned projection of that many hosts' features."""

    def __init__(self, inputs: int, everyone: int = 0) -> None:
        super().__init__()
        self.view = nn.Linear(everyone * inputs, _VIEW) if everyone else None
        self.memory = nn.LSTM(inputs + _VIEW * bool(everyone), _HIDDEN, batch_first=True)
        self.head = nn.Linear(_HIDDEN, 1)

    def forward(self, inputs: dict[str, Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        seen = inputs["observation"]  # (rows, N, T, F)
        if self.view:
            view = torch.tanh(self.view(seen.transpose(1, 2).flatten(2)) / seen.shape[1])
            seen = torch.cat([seen, view[:, None].expand(-1, seen.shape[1], -1, -1)], dim=3)
        halves = tuple(half.contiguous() for half in state.flatten(0, 1)[None].chunk(2, dim=2))
        hidden, after = self.memory(seen.flatten(0, 1), halves)
        return hidden.unflatten(0, seen.shape[:2]), torch.cat(after, dim=2).view(state.shape)

    def logit(self, hidden: Tensor) -> Tensor:
        return self.head(hidden)[..., 0]


class OnlineEncoder:
    def __init__(self, features: int, subnet: np.ndarray) -> None:
        self.gat, self._adjacent = Gat(features, _DROPOUT), adjacency(torch.from_numpy(subnet)[None])
        self._optimiser = torch.optim.Adam(self.gat.parameters(), _ENCODER_RATE)

    def fine_tune(self, past: Tensor) -> None:
        graphs = past[:, torch.randint(past.shape[1], (PAST_GRAPHS,))].transpose(0, 1)
        self._optimiser.zero_grad()
        infomax_loss(
            self.gat.train(), graphs, self._adjacent, torch.ones(graphs.shape[:2], dtype=torch.bool)
        ).backward()
        self._optimiser.step()

    @torch.no_grad()
    def extend(self, features: Tensor) -> Tensor:
        """(H, T, F) -> (H, T, F + embedding)"""
        return torch.cat([features, self.gat.eval()(features.transpose(0, 1), self._adjacent).transpose(0, 1)], dim=2)


def train(arm: str, grid: Episode, split: int, seed: int) -> Iterator[np.ndarray]:
    """After each episode, the (H, T) log-odds of alerting in the windows from `split` on."""
    torch.manual_seed(seed)
    features = torch.from_numpy(Scaler.fitted([cut(grid, 0, split)])(grid.windows))
    past, label = features[:, :split], torch.from_numpy(grid.label[:, :split])
    hosts, _, inputs = features.shape
    encoder = OnlineEncoder(inputs, grid.peer_group) if arm == "With DGI" else None
    observe = encoder.extend if encoder else lambda features: features
    inputs += encoder.gat.size if encoder else 0
    teams = [slice(0, hosts)] if arm == "Shared" else [slice(host, host + 1) for host in range(hosts)]
    policies = [Policy(inputs, hosts if arm == "Shared" else 0) for _ in teams]
    trainers = [RecurrentPPO(policy, _HIDDEN, _POLICY_RATE) for policy in policies]
    stretch = CHUNK * max(1, min(split // _ITERATIONS, _LONGEST_ITERATION) // CHUNK)

    @torch.no_grad()
    def score(part: Tensor, state: Tensor) -> Tensor:
        seen, logits = observe(part), []
        for policy, team in zip(policies, teams, strict=True):
            hidden, state[:, team] = policy({"observation": seen[None, team]}, state[:, team])
            logits.append(policy.logit(hidden)[0])
        return torch.cat(logits)

    for _ in range(EPISODES):
        state = torch.zeros(1, hosts, 2 * _HIDDEN)
        for first in range(0, split, stretch):
            seen, truth = observe(past[:, first : first + stretch]), label[:, first : first + stretch]
            short = -truth.shape[1] % CHUNK
            seen, truth = functional.pad(seen, (0, 0, 0, short)), functional.pad(truth, (0, short), value=-1)
            for trainer, team in zip(trainers, teams, strict=True):
                steps = {"observation": seen[None, team], "label": truth[None, team]}
                chunks, state[:, team] = trainer.roll_out(steps, state[:, team].clone())
                for _ in range(_EPOCHS):
                    trainer.learn(chunks, torch.arange(len(chunks)))
            if encoder:
                encoder.fine_tune(past[:, : first + stretch])
        state.zero_()
        score(past[:, -CHUNK:], state)  # the final weights' own memory of the windows just before the test
        yield torch.cat([score(part, state) for part in features[:, split:].split(_LONGEST_ITERATION, 1)], 1).numpy()
