"""Training and simulation, on one core."""

import time
from pathlib import Path

import gymnasium
import numpy as np
import torch
from tianshou.algorithm import PPO
from tianshou.algorithm.modelfree.reinforce import ProbabilisticActorPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Batch, Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.utils.torch_utils import policy_within_training_step
from torch import nn
from torch_geometric.nn import GATConv

from benchmarks.figures import rates
from detector.learning.graph import Gat, infomax_loss
from detector.learning.network import Network
from detector.learning.ppo import CHUNK, REWARDS, RecurrentPPO
from detector.settings import LearnerOptions
from detector.window import FEATURES
from testbed.config.scenario import open_scenario
from testbed.engine.observation import observe
from testbed.plan.seeds import Purpose, RandomStreams
from testbed.plan.site import open_site
from testbed.plan.workload import plan_run

HOSTS, MINIBATCH, ROLLOUT = 8, 2560, 20480  # the last two in steps, as in the default detector
_OPTIONS = LearnerOptions(graph="none")
WIDTH, STATE = Network(_OPTIONS).width, Network(_OPTIONS).state_size


def _per_second(step, amount, seconds=4):
    step()
    began, done = time.process_time(), 0
    while time.process_time() - began < seconds:
        step()
        done += amount
    return done / (time.process_time() - began)


class _Windows(gymnasium.Env):
    """One host's windows, `frames` at a time."""

    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, frames):
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (frames, len(FEATURES)))
        self._windows = np.random.default_rng(0).standard_normal((400 + frames, len(FEATURES)), np.float32)
        self._frames, self._rewards = frames, REWARDS.tolist()

    def reset(self, **_):
        self._now = 0
        return self._windows[: self._frames], {}

    def step(self, action):
        self._now += 1
        reward = self._rewards[int(self._windows[self._now, 0] > 0)][int(action)]
        return self._windows[self._now : self._now + self._frames], reward, False, self._now == 400, {}


class _Actor(nn.Module):
    def __init__(self, network, recurrent):
        super().__init__()
        self.network, self._recurrent = network, recurrent

    def hidden(self, frames, state=None):
        before = state.memory if state is not None else torch.zeros(len(frames), STATE)
        hidden, after = self.network.think(self.network.observe(torch.as_tensor(frames), None), before)
        return hidden[:, -1], Batch(memory=after) if self._recurrent else None

    def forward(self, frames, state=None, info=None):
        hidden, state = self.hidden(frames, state)
        return self.network.logit(hidden), state


class _Critic(nn.Module):
    def __init__(self, actor):
        super().__init__()
        self.actor, self.head = actor, nn.Linear(WIDTH, 1)

    def forward(self, frames):
        return self.head(self.actor.hidden(frames)[0])


def _collector(actor, frames):
    policy = ProbabilisticActorPolicy(
        actor=actor, dist_fn=lambda logits: torch.distributions.Bernoulli(logits=logits),
        action_space=_Windows.action_space, action_scaling=False,
    )  # fmt: skip
    envs = DummyVectorEnv([lambda: _Windows(frames)] * HOSTS)
    collector = Collector(policy, envs, VectorReplayBuffer(ROLLOUT, HOSTS))
    collector.reset()
    return policy, collector


def _ours():
    """The trainer, and functions that roll out and that update on the last rollout."""
    rows, last = ROLLOUT // HOSTS // CHUNK // 2, []
    trainer, features = (
        RecurrentPPO(Network(_OPTIONS), WIDTH, 0.01),
        torch.randn(rows, HOSTS, 2 * CHUNK, len(FEATURES)),
    )
    inputs = {"features": features, "label": (features[..., 0] > 0).to(torch.int8)}

    def roll_out():
        last[:] = trainer.roll_out(inputs, torch.zeros(rows, HOSTS, STATE))

    def update():
        for picked in torch.randperm(len(last[0])).split(MINIBATCH // HOSTS // CHUNK):
            trainer.learn(last[0], picked)

    return trainer, roll_out, update, _per_second(lambda: (roll_out(), update()), ROLLOUT)


def ppo_collector():
    trainer, _, update, ours = _ours()
    _, collector = _collector(_Actor(trainer.policy.actor.network, recurrent=True), 1)
    peer = _per_second(lambda: (collector.reset_buffer(), collector.collect(n_step=ROLLOUT), update()), ROLLOUT)
    return rates(
        ours, peer, "steps/s", f"the same network and update, fed by Tianshou's Collector from {HOSTS} environments"
    )


def ppo_stacked():
    actor = _Actor(Network(_OPTIONS), recurrent=False)
    policy, collector = _collector(actor, CHUNK)
    stock = PPO(policy=policy, critic=_Critic(actor), optim=AdamOptimizerFactory(), gamma=0.0, max_batchsize=MINIBATCH)

    def step():
        collector.reset_buffer()
        with policy_within_training_step(policy):
            collector.collect(n_step=ROLLOUT)
            stock.update(collector.buffer, MINIBATCH, 1)

    what = f"the Collector ({HOSTS} environments) and stock PPO on 20 stacked frames; same network, minibatch, epochs"
    return rates(_ours()[3], _per_second(step, ROLLOUT), "steps/s", what)


class _StockGat(Gat):
    def __init__(self, message, graphs, hosts):
        super().__init__(message)
        self.first, self.second = GATConv(message, self.size), GATConv(self.size, self.size)
        peer_group = torch.cartesian_prod(torch.arange(hosts), torch.arange(hosts)).T
        self._edges = torch.cat([peer_group + graph * hosts for graph in range(graphs)], dim=1)

    def forward(self, messages, _):
        nodes = messages.flatten(0, 1)
        hidden = nn.functional.elu(self.first(nodes, self._edges) + self.skip(nodes))
        return (self.second(hidden, self._edges) + hidden).unflatten(0, messages.shape[:2])


def dgi():
    messages, peer_group = torch.randn(4, 125, 8), torch.ones(1, 125, 125, dtype=torch.bool)

    def rate(encoder):
        optimiser = torch.optim.Adam(encoder.parameters(), fused=True)

        def step():
            optimiser.zero_grad()
            infomax_loss(encoder, messages, peer_group, torch.ones(4, 125, dtype=torch.bool)).backward()
            optimiser.step()

        return _per_second(step, 1)

    return rates(
        rate(Gat(8)), rate(_StockGat(8, 4, 125)), "updates/s", "DGI on 4 graphs of 125 hosts in one /24; stock GATConv"
    )


def simulation():
    site = open_site(open_scenario(Path("behind-nat"), ["duration=30m", "seed=77"]))

    def step():
        return max(seen.counts.sent for seen in observe(site, plan_run(site), RandomStreams(Purpose.RUN, 77)))

    return rates(
        _per_second(step, step()), 1e6, "packets/s", "behind-nat.yaml from plan to features; against a flat million"
    )
