"""Train stock Tianshou PPO on the environment: python examples/train_defender.py [STEPS [KEY=VALUE ...]]"""

import sys

import gymnasium
import numpy as np
import torch
from tianshou.algorithm import PPO
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Batch, Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OnPolicyTrainerParams
from tianshou.utils.net.common import Net
from tianshou.utils.net.discrete import DiscreteActor, DiscreteCritic

import testbed


class Together(gymnasium.Env):
    """One learner sees the mean of the hosts' observations, and all hosts take its action."""

    def __init__(self, hosts):
        self.hosts, first = hosts, hosts.possible_agents[0]
        self.observation_space, self.action_space = hosts.observation_space(first), hosts.action_space(first)
        self.usual = self.observe(hosts.reset()[0], 0)

    def observe(self, observations, usual):
        return np.mean([*observations.values()], axis=0) - usual

    def reset(self, seed=None, options=None):
        return self.observe(self.hosts.reset(seed)[0], self.usual), {}

    def step(self, action):
        observations, rewards, _, _, infos = self.hosts.step(dict.fromkeys(self.hosts.agents, action))
        self.service = next(iter(infos.values())).get("service")
        return self.observe(observations, self.usual), sum(rewards.values()) / 60 - 1, False, not self.hosts.agents, {}


def served(env, choose):
    """In a run whose seed training never uses."""
    observation, over = env.reset(seed=0)[0], False
    while not over:
        observation, _, _, over, _ = env.step(choose(observation))
    return env.service["served"]


steps, *settings = sys.argv[1:] or [20_000]
torch.manual_seed(0)
torch.set_num_threads(1)
env = Together(testbed.load("defend", *settings).env("simulate"))
actor_body, critic_body = (Net(state_shape=env.observation_space.shape, hidden_sizes=[64, 64]) for _ in range(2))
actor = DiscreteActor(preprocess_net=actor_body, action_shape=env.action_space.n, softmax_output=False)
policy = DiscreteActorPolicy(actor=actor, action_space=env.action_space)
critic = DiscreteCritic(preprocess_net=critic_body)
ppo = PPO(policy=policy, critic=critic, optim=AdamOptimizerFactory(lr=1e-3), gamma=0.85, gae_lambda=0.8)
collector = Collector(ppo, DummyVectorEnv([lambda: env]), VectorReplayBuffer(400, 1))
ppo.run_training(
    OnPolicyTrainerParams(
        training_collector=collector,
        max_epochs=1,
        epoch_num_steps=int(steps),
        collection_step_num_env_steps=min(400, int(steps)),
        update_step_num_repetitions=4,
        batch_size=100,
    )
)
print(f"Served with no response: {served(env, lambda _: 0):.1%}")
print(f"Served with the policy: {served(env, lambda seen: policy(Batch(obs=seen[None], info={})).act.item()):.1%}")
