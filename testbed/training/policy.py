"""A response's policy made ready for a run: a built-in one is trained in simulation on first use, and cached."""

import itertools
import math
from collections.abc import Sequence

import cloudpickle

from detector.response.settings import LEARNED, POLICY, Policy
from notation import SettingError
from testbed.engine.models import Calibration, Model, use_one_thread
from testbed.plan.seeds import Purpose
from testbed.plan.site import Site
from testbed.system import cache
from testbed.system.progress import Progress
from testbed.training.data_set import DataSet
from testbed.training.practice import Practice


def prepare_policy(site: Site, models: Sequence[Model], progress: Progress) -> list[Model]:
    """The model that has to run beside the detectors' `models`, if any."""
    policy = site.scenario.policy
    if not policy:
        return []
    if policy.policy not in LEARNED:
        if not any(model.load().acts for model in models if model.name == policy.policy):
            problem = f"{policy.policy} has no `act` method"
            raise SettingError("response.policy", f"{problem}; add one, or write a rule with `when: {policy.policy}`")
        return []
    known = site.foreseen
    key = cache.digest(DataSet(known, Purpose.TRAIN, progress).key, policy.model_dump(), site.peer_group.tolist())
    return [cache.remember(key, lambda: _train(known, policy, key, progress))]


def _train(site: Site, policy: Policy, key: str, progress: Progress) -> Model:
    from detector.response.learning import train_policy
    from detector.response.policy import LearnedPolicy

    use_one_thread()
    episodes = itertools.count()
    network = train_policy(
        lambda: Practice(site, episodes),
        site.peer_group[site.acting],
        policy.policy == "ppo_dgi",
        policy.steps,
        site.scenario.detectors.training.seed,
        lambda fraction: progress(f"Training the policy {policy.policy}", fraction),
    )
    learned = LearnedPolicy(network)
    return Model(POLICY, cloudpickle.dumps(learned), key, learned.width, Calibration(math.inf, "fixed"))
