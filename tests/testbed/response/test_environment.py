import gc
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from pettingzoo.test import parallel_api_test, parallel_seed_test

import testbed
from notation import InputError, RunError
from tests.command import ROOT

FOUR = Path(__file__).with_name("four.yaml")
RIGHT = {"web1": "close_idle", "web2": "limit_new", "web3": "block_source", "web4": "block_class"}
SHORT = "duration=2s"
RESPONSE = "response={policy: ppo_dgi, idle: 500ms, limit: 8/s, where: %s}"


def play(env, actions):
    """The counts that each host observed in the last three windows, the sum of the rewards, and the last info."""
    observed, total = [env.reset(seed=3)[0]], 0
    while env.agents:
        observations, rewards, _, _, infos = env.step(actions)
        observed.append(observations)
        total += sum(rewards.values())
    means = {host: np.sinh([one[host] for one in observed[-3:]]).mean(axis=0) for host in actions}
    return (
        {host: dict(zip(env.observation_names, row, strict=True)) for host, row in means.items()},
        total,
        infos["web1"],
    )


def resources():
    children = psutil.Process().children(recursive=True)  # an ended one of an earlier test has no command line
    seals = [child for child in children if "supervisor" in " ".join(child.as_dict(["cmdline"])["cmdline"] or ())]
    return seals, len(os.listdir("/proc/self/fd")), threading.active_count()


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_simulated_environment_passes_pettingzoos_tests():
    parallel_api_test(testbed.load(FOUR).env("simulate"))
    parallel_seed_test(lambda: testbed.load(FOUR).env("simulate"))


def test_a_seed_fixes_the_episode_and_the_next_one_differs():
    env = testbed.load(FOUR).env()
    first, following, again = (env.reset(seed)[0]["web1"] for seed in (5, None, 5))
    assert (first == again).all() and (first != following).any()
    assert env.observation_space("web1").contains(first)


def test_allowing_everything_is_the_run_with_no_response(tmp_path):
    env = testbed.load(FOUR).env()
    *_, info = play(env, dict.fromkeys(env.possible_agents, 0))
    service = testbed.load(FOUR, "seed=3").run("simulate", tmp_path / "run", quiet=True).metrics["service"]
    assert info["service"]["served"] == service["served"] < 0.95
    assert info["service"]["latency_ms"] == service["latency_ms"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"web1": 5}, "web1 cannot take the action 5"),
        ({"web1": -1}, "cannot take the action -1"),
        ({"web1": 1.0}, "cannot take the action 1.0"),
        ({"web1": "block"}, '3 or "block_source"'),
        ({"web5": 0}, 'no agent "web5"'),
    ],
)
def test_a_wrong_action_is_refused_and_costs_no_step(change, message):
    env = testbed.load(FOUR, SHORT).env()
    env.reset()
    with pytest.raises(InputError, match=message):
        env.step(RIGHT | change)
    with pytest.raises(InputError, match="web2 has no action"):
        env.step({"web1": 0})
    assert all(env.step(RIGHT | {"web1": np.int64(1)})[3].values())
    with pytest.raises(InputError, match="call reset"):
        env.step(RIGHT)


def test_a_filter_at_the_host_comes_after_its_capture_and_one_at_the_balancer_spares_direct_flows():
    at_host, at_balancer = (play(testbed.load(FOUR, RESPONSE % at).env(), RIGHT)[0] for at in ("host", "balancer"))
    assert at_host["web4"]["udp"] > 30 and at_balancer["web4"]["udp"] > 30
    assert at_host["web3"]["syns"] > 30 and at_host["web3"]["asked"] < 10 and at_balancer["web3"]["asked"] > 30


def test_each_action_does_the_same_to_real_packets():
    before, experiment = resources(), testbed.load(FOUR, RESPONSE % "router")
    undefended = play(experiment.env("simulate"), dict.fromkeys(RIGHT, "allow"))
    runs = [play(experiment.env(engine), RIGHT) for engine in ("simulate", "emulate")]
    assert undefended[2]["service"]["served"] < 0.95
    for seen, rewards, info in runs:
        assert info["valid"], info["invalid_reasons"]
        assert info["service"]["served"] > 0.97
        assert rewards == pytest.approx(info["service"]["requests"], rel=0.2)
        assert seen["web1"]["resets"] > 8
        assert 10 < seen["web2"]["opened"] < 18 < 35 < undefended[0]["web2"]["opened"]
        assert 2 < seen["web3"]["opened"] < 10 < 35 < undefended[0]["web3"]["opened"]
        assert seen["web4"]["udp"] == 0 < seen["web4"]["tcp"]
    assert resources() == before


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_emulated_environment_passes_the_api_test_and_leaves_nothing_behind():
    before, env = resources(), testbed.load(FOUR).env("emulate")
    parallel_api_test(env, num_cycles=1)
    assert resources()[0]
    del env
    gc.collect()
    assert resources() == before


def test_a_late_step_is_an_error():
    before, env = resources(), testbed.load(FOUR).env("emulate")
    env.reset()
    time.sleep(1.05)
    with pytest.raises(RunError, match="real packets do not wait"):
        env.step(RIGHT)
    assert not env.agents and resources() == before


def test_the_example_trains_with_stock_tianshou():
    settings = "duration=30s", "detectors.run=[always]"
    command = [sys.executable, ROOT / "examples/train_defender.py", "20", *settings]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert "Served with the policy: " in done.stdout, done.stderr
