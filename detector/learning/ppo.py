"""Recurrent PPO on Tianshou's loss and optimiser.

Tianshou's own update shuffles single steps and ignores the LSTM's state. Here a rollout keeps the state
before each chunk of steps, and an update replays whole chunks from it. An alert never changes the traffic,
so a rollout is one batched pass, and the discount is 0: each action has earned all that it will at once.

Shapes: R rows (independent streams), N hosts in a row, T steps.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
import torch
from tianshou.algorithm import PPO
from tianshou.algorithm.modelfree.reinforce import ProbabilisticActorPolicy
from tianshou.algorithm.optim import TorchOptimizerFactory
from tianshou.data import Batch
from torch import Tensor, nn
from torch.distributions import Bernoulli

CHUNK = 20  # steps of back-propagation
REWARDS = torch.tensor([[0.0, -0.5], [-0.2, 1.0]])  # [under attack][alerted]


@dataclass
class Chunks:
    """A rollout. Every tensor is (chunks, N, CHUNK, ...), except `state`, which has no time axis."""

    inputs: dict[str, Tensor]  # with `label`: 1 under attack, 0 not, -1 for padding and unknown windows
    state: Tensor
    action: Tensor
    log_probability: Tensor
    value: Tensor

    def __len__(self) -> int:
        return len(self.state)


class _Actor(nn.Module):
    """The policy's head, in the form that Tianshou calls. It holds the network so that all of it is trained."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network: Any = network

    def forward(self, hidden: Tensor, state: None = None, info: Any = None) -> tuple[Tensor, None]:
        return self.network.logit(hidden), None


class _WithSideLoss:
    def __init__(self, optimiser: Any) -> None:
        self._optimiser, self.side = optimiser, torch.zeros(())

    def step(self, loss: Tensor) -> None:
        self._optimiser.step(loss + self.side)


class HeadPPO(PPO):
    """PPO on hidden values that the caller works out. `network.logit(hidden)` gives what `distribution` takes."""

    def __init__(
        self,
        network: nn.Module,
        critic: nn.Module,
        distribution: Callable[..., Any],
        actions: int,
        learning_rate: float,
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        policy = ProbabilisticActorPolicy(
            actor=_Actor(network),
            dist_fn=lambda logits: distribution(logits=logits, validate_args=False),
            action_space=gymnasium.spaces.Discrete(actions),
            action_scaling=False,
        )
        optimiser = TorchOptimizerFactory(torch.optim.AdamW, lr=learning_rate, weight_decay=weight_decay, fused=True)
        super().__init__(policy=policy, critic=critic, optim=optimiser, max_grad_norm=1.0, **options)
        self.rates = self.optim._optim.param_groups  # type: ignore[has-type]
        self.optim = _WithSideLoss(self.optim)  # type: ignore[has-type]

    def descend(self, hidden: Tensor, **columns: Tensor) -> None:
        """One gradient step. The columns have Tianshou's names: act, logp_old, v_s, returns and adv."""
        steps = _Steps(obs=hidden, info=np.empty((len(hidden), 0)), **columns)
        self._update_with_batch(steps, batch_size=None, repeat=1)


class RecurrentPPO(HeadPPO):
    """`network` maps (R, N, T, ...) inputs by name and an (R, N, S) state to (R, N, T, width) hidden values and the
    next state. Its method `logit(hidden)` gives the log-odds of alerting."""

    def __init__(self, network: nn.Module, width: int, learning_rate: float, weight_decay: float = 0.0) -> None:
        rates = learning_rate, weight_decay
        super().__init__(network, nn.Linear(width, 1), Bernoulli, 2, *rates, gamma=0.0, advantage_normalization=False)

    @torch.no_grad()
    def roll_out(self, inputs: dict[str, Tensor], state: Tensor) -> tuple[Chunks, Tensor]:
        """Act on T steps, a multiple of CHUNK; returns them and the state afterwards."""
        network, states, hiddens = self.policy.actor.network, [], []
        split = {name: tensor.split(CHUNK, dim=2) for name, tensor in inputs.items()}
        for number in range(len(split["label"])):
            states.append(state)
            hidden, state = network({name: parts[number] for name, parts in split.items()}, state)
            hiddens.append(hidden)
        hidden = torch.cat(hiddens)
        choice = self.policy.dist_fn(network.logit(hidden))
        action = choice.sample()
        chunks = {name: torch.cat(parts) for name, parts in split.items()}
        return Chunks(chunks, torch.cat(states), action, choice.log_prob(action), self.critic(hidden)[..., 0]), state

    def replay(self, chunks: Chunks, picked: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """The inputs of those chunks, and their hidden values under the current weights."""
        inputs = {name: tensor[picked] for name, tensor in chunks.inputs.items()}
        return inputs, self.policy.actor.network(inputs, chunks.state[picked])[0]

    def learn(
        self,
        chunks: Chunks,
        picked: Tensor,
        side_loss: Callable[[dict[str, Tensor], Tensor], Tensor] | None = None,
        rewarded: bool = True,
    ) -> None:
        """One gradient step on those chunks. `side_loss` gets their inputs and hidden values."""
        inputs, hidden = self.replay(chunks, picked)
        known = inputs["label"] >= 0
        if not known.any():
            return
        action, value = chunks.action[picked][known], chunks.value[picked][known]
        reward = REWARDS[inputs["label"][known].long(), action.long()]
        self.optim.side = side_loss(inputs, hidden) if side_loss else torch.zeros(())
        if not rewarded:
            return self.optim.step(torch.zeros(()))
        chosen = chunks.log_probability[picked][known]
        self.descend(hidden[known], act=action, logp_old=chosen, v_s=value, returns=reward, adv=reward - value)


class _Steps(Batch):
    def split(self, *_: Any, **__: Any) -> list["_Steps"]:
        """This is a minibatch already, and shuffling it would only cost time."""
        return [self]
