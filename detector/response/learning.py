"""Training the policy with Tianshou's PPO, on sites whose traffic answers to its actions.

Shapes: R rows (sites), N hosts in a row, T windows.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical

from detector.learning.graph import adjacency, infomax_loss
from detector.learning.ppo import HeadPPO
from detector.response.policy import MEMORY, WIDTH, PolicyNetwork
from detector.response.settings import ACTIONS

_STEPS, _ROW_HOSTS = 24, 48  # of a rollout: T, and about R * N
_EPOCHS, _MINIBATCHES = 4, 2
_DISCOUNT, _LAMBDA = 0.85, 0.8
_LEARNING_RATE, _ENTROPY, _INFOMAX = 0.003, 0.02, 0.02
_UNHEARD = 0.02  # the share of host-windows in which a host is cut off from its peers


class Practice(Protocol):
    """One site, without end: when an episode is over, the next begins."""

    observed: np.ndarray  # (N, OBSERVED)
    fresh: bool  # an episode has just begun

    def step(self, actions: np.ndarray) -> np.ndarray:
        """Returns each host's reward."""


def train_policy(
    open_site: Callable[[], Practice],
    peer_group: np.ndarray,
    gossips: bool,
    steps: int,
    seed: int,
    progress: Callable[[float], None],
) -> PolicyNetwork:
    """`peer_group` is by host."""
    torch.manual_seed(seed)
    sites = [open_site() for _ in range(max(_ROW_HOSTS // len(peer_group), _MINIBATCHES))]
    network = PolicyNetwork(gossips, _sample(sites, min(2 * _STEPS, steps)))
    critic = nn.Sequential(nn.Linear(WIDTH, 64), nn.Tanh(), nn.Linear(64, 1))
    ppo = HeadPPO(network, critic, Categorical, len(ACTIONS), _LEARNING_RATE, gamma=_DISCOUNT, ent_coef=_ENTROPY)
    state, rollouts = torch.zeros(len(sites), len(peer_group), 2 * MEMORY), max(steps // (len(sites) * _STEPS), 1)
    for number in range(rollouts):
        left = 1 - number / rollouts
        ppo.rates[0]["lr"], ppo.ent_coef = _LEARNING_RATE * left, _ENTROPY * left
        state[torch.tensor([site.fresh for site in sites])] = 0
        groups = torch.tensor(peer_group).expand(len(sites), _STEPS + 1, -1)
        alone = -1 - torch.arange(len(peer_group))
        adjacent = adjacency(torch.where(torch.rand(groups.shape) < _UNHEARD, alone, groups))
        observed, columns, after = _roll_out(network, critic, sites, adjacent, state)
        for _ in range(_EPOCHS):
            for rows in torch.randperm(len(sites)).chunk(_MINIBATCHES):
                read, _, messages = network(observed[rows], adjacent[rows, :-1], state[rows])
                if network.graph:
                    graphs = adjacent[rows, :-1].flatten(0, 1)[::4]
                    everyone = torch.ones(graphs.shape[:2], dtype=torch.bool)
                    ppo.optim.side = _INFOMAX * infomax_loss(network.graph, messages[::4], graphs, everyone)
                ppo.descend(read.flatten(0, 2), **{name: column[rows].flatten() for name, column in columns.items()})
        state = after
        progress((number + 1) / rollouts)
    return network


def _observe(sites: Sequence[Practice]) -> Tensor:
    return torch.from_numpy(np.stack([site.observed for site in sites]))


def _sample(sites: Sequence[Practice], steps: int) -> Tensor:
    """Observations under random actions."""
    sample = []
    for _ in range(steps):
        for site in sites:
            site.step(np.full(len(site.observed), int(torch.randint(len(ACTIONS), ()))))
        sample.append(_observe(sites))
    return torch.stack(sample)


@torch.no_grad()
def _roll_out(
    network: PolicyNetwork, critic: nn.Module, sites: Sequence[Practice], adjacent: Tensor, state: Tensor
) -> tuple[Tensor, dict[str, Tensor], Tensor]:
    """The (R, T, N, OBSERVED) observations, PPO's (R, T, N) columns, and the state afterwards."""
    steps, values = [], []
    for step in range(_STEPS + 1):
        observed = _observe(sites)
        read, after, _ = network(observed[:, None], adjacent[:, step, None], state)
        values.append(critic(read[:, 0])[..., 0])
        if step == _STEPS:
            break
        # The hosts of a site share their random draw. A full link is relieved only if most of them block at once.
        logits, state = network.logit(read[:, 0]).log_softmax(dim=2), after
        action = (logits - torch.empty(len(sites), 1, len(ACTIONS)).exponential_().log()).argmax(dim=2)
        earned = np.stack([site.step(own) for site, own in zip(sites, action.numpy(), strict=True)])
        steps.append((observed, action, logits.gather(2, action[..., None])[..., 0], torch.tensor(earned).float()))
    observed, action, chosen, reward = (torch.stack(column, dim=1) for column in zip(*steps, strict=True))
    value = torch.stack(values, dim=1)
    advantage = reward + _DISCOUNT * value[:, 1:] - value[:, :-1]
    for step in reversed(range(_STEPS - 1)):
        advantage[:, step] += _DISCOUNT * _LAMBDA * advantage[:, step + 1]
    columns = {"act": action, "logp_old": chosen, "v_s": value[:, :-1], "adv": advantage}
    return observed, columns | {"returns": advantage + value[:, :-1]}, state
