import json
from pathlib import Path

import polars as pl
import pytest

from detector.gossip import wire
from detector.gossip.routes import SHARE
from notation import InputError

FOUR = Path(__file__).with_name("four.yaml")
PLUGINS = """
class Watcher:
    needs = "flows"

    def score(self, window, peers):
        return float(len(window.flows))

class Flagger:
    def score(self, window, peers):
        self.udp = window["udp"]
        return window["unfinished"] + window["udp"]

    def explain(self):
        return "UDP" if self.udp else "held"

class Actor(Flagger):
    def act(self, window):
        return "block_source" if window.host == "web3" and window.suspects.source_count > 0 else "allow"

class Confused(Flagger):
    def act(self, window):
        return "panic"
"""


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """The settings that run one of those classes, untrained."""
    (file := tmp_path_factory.mktemp("own") / "own.py").write_text(PLUGINS)
    return lambda name: {
        "detectors__run": f"['{file}:{name}']",
        "detectors__thresholds": f"{{{name}: 10}}",
        "detectors__false_alerts": "120/h",
    }


@pytest.fixture(scope="module")
def ruled(testbed, own):
    rules = [
        {"when": "Flagger", "reason": "UDP", "action": "block_class", "for": "3s"},
        {"when": "Flagger", "reason": "held", "action": "close_idle", "idle": "500ms"},
    ]
    return testbed.run(FOUR, response=json.dumps(rules), **own("Flagger"))


def test_rules_act_on_the_reason_of_an_alert_and_are_recorded(ruled):
    actions = ruled.table("actions")
    assert set(actions.select("host", "action", "where", "target").rows()) == {
        ("web1", "close_idle", "host", "idle for 0.5 s"),
        ("web4", "block_class", "router", "UDP 53 with 1,052 to 2,075 B"),
    }
    blocks = actions.filter(action="block_class")
    assert blocks.select("start_s", "end_s").row(0) == pytest.approx((1, 4), abs=0.1)
    share = (blocks["end_s"] - blocks["start_s"]).sum() / 8 / 4
    assert ruled.metrics["response"]["actions"]["block_class"] == {"times": 2, "share": pytest.approx(share)}
    assert ruled.table("windows").filter(host="web4")["udp"][2:4].sum() == 0
    assert "UDP 53 with 1,052" in (ruled.folder / "tables/actions.csv").read_text()


def test_score_shows_a_watcher_the_defended_traffic_and_refuses_an_actor(testbed, ruled, own):
    watcher, actor = (own(name)["detectors__run"].strip("[']") for name in ("Watcher", "Actor"))
    testbed("score", ruled.folder, "--detector", watcher, "--out", folder := testbed.folder())
    flows = pl.read_parquet(folder / "scores.parquet").filter(host="web4")["score"]
    assert flows[2] < 15 < flows[0]
    assert "Actor acts" in testbed("score", ruled.folder, "--detector", actor, status=2)


def test_a_plugin_acts_only_as_the_policy(testbed, own):
    acted = testbed.run(FOUR, response="{policy: Actor}", **own("Actor")).table("actions")
    assert set(acted.select("host", "action", "target").rows()) == {("web3", "block_source", "10.1.0.3")}
    run = "run", FOUR, "--engine", "simulate", "--out", testbed.folder()
    assert "has no `act`" in testbed(*run, response="{policy: Flagger}", status=2, **own("Flagger"))
    assert "returned 'panic'" in testbed(*run, response="{policy: Confused}", status=1, **own("Confused"))


def test_the_learned_policy_runs_on_real_packets_with_its_gossip(testbed):
    run = testbed.run(FOUR, "emulate", response="{policy: ppo_dgi, steps: 1}", duration="3s")
    assert run.metrics["valid"] and run.metrics["response"]["by"] == "ppo_dgi"
    assert [*run.metrics["detectors"]] == ["always"]
    assert run.table("orders")["host"].n_unique() == 4
    assert run.table("gossip")["size"].max() >= wire.size(SHARE, 1, 8)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["response={when: cusum, action: close_idle}"], 'response.when: "cusum" is not in `detectors.run`'),
        (["response=[{when: always, action: block}]"], "response.0.action: .*'block_source'"),
        (["response={when: always, action: allow, fro: 3s}"], 'did you mean "for"'),
        (["response={when: always, action: allow, reason: UDP}"], "`always` gives no reason"),
        (["response={polcy: ppo}"], 'did you mean "policy"'),
        (["response={policy: pop_dgi}"], 'did you mean "ppo_dgi"'),
        (["response={policy: ppo}", "servers=null"], "add some, as in `servers"),
        (["response={policy: ppo}", "detectors.hosts=[store]"], "only hosts act"),
        (["response={policy: ppo, where: balancer}", "detectors.hosts=[client1]"], "client1 is behind no balancer"),
    ],
)
def test_a_response_that_cannot_work_is_refused(make_site, settings, message):
    with pytest.raises(InputError, match=message):
        make_site(*settings, scenario=FOUR)
