import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import yaml

from detector.interface import ROUND
from notation import InputError
from testbed.commands.score import rescore
from testbed.plan.analyst import Analyst, judged
from testbed.plan.seeds import Purpose
from testbed.plan.truth import find_truth
from testbed.plan.workload import plan_run
from testbed.system.progress import View
from testbed.training.data_set import DataSet
from testbed.training.prepare import prepare_poisoning

SPREAD = (
    "topology.subnets.shop={cidr: null, hosts: {web: 2, wiki: 1}, copies: 3}",
    "traffic.reading={kind: http, from: client, to: wiki, rate: 3/s}",
    "detectors.hosts=[web, wiki]",
)
LEARNER = "{use: ppo_dgi, updates: 150}"


def peer_groups(site):
    return [[site.names[agent] for agent in peer_group] for peer_group in site.peer_groups]


def test_backends_in_several_subnets_become_peers(make_site):
    webs = [f"web{n}" for n in range(1, 7)]
    assert peer_groups(make_site(*SPREAD)) == [webs, ["wiki1"], ["wiki2"], ["wiki3"]]
    assert peer_groups(make_site(*SPREAD, "gossip.graph=subnet"))[1] == ["web3", "web4", "wiki2"]
    learned = make_site(*SPREAD, "gossip.graph=learned")
    assert len(learned.peer_groups) == 1
    assert sorted(np.array(learned.names)[learned.training_group == learned.training_group[0]]) == webs
    assert [*map(len, make_site(*SPREAD, "gossip.graph=learned", "gossip.neighbours=7").peer_groups)] == [6, 3]


def test_a_large_subnet_is_dealt_into_samples(make_site):
    assert peer_groups(make_site("gossip.neighbours=4"))[:2] == [["web1", "web3", "web5"], ["web2", "web4", "web6"]]
    assert [*map(len, make_site("topology.subnets.shop.hosts.web=250").peer_groups)] == [125, 125, 2]


def test_a_balancer_uses_a_newcomer_only_while_it_is_there(make_site):
    site = make_site("duration=100s", "attacks.flood.for=90s", "faults=[{at: 20s, for: 10s, every: 50s, join: web6}]")
    workload, web6 = plan_run(site), site.names.index("web6")
    starts = workload.flows["start"][workload.flows["server"] == site.agents[web6]]
    assert set(starts // 10) == {2, 7}
    assert np.flatnonzero(site.running()[web6]).tolist() == [*range(20, 29), *range(70, 79)]
    assert np.array_equal(find_truth(site, workload).label[web6] > 0, site.running()[web6])


@pytest.mark.parametrize(
    ("setting", "problem"),
    [
        ("faults=[{at: 0s, poison: web1}]", "goes together with `mode`"),
        ("faults=[{at: 0s, poison: bot1, mode: loud}]", "no detector runs there"),
        ("faults=[{at: 0s, join: wbe1}]", 'did you mean "web1"'),
        ("faults=[{at: 0s, every: 5s, join: web1}]", "needs a `for`"),
        ("faults=[{at: 0s, join: store}]", 'no host, group or subnet "store"'),
        ("warm_up=6s", "leaves nothing"),
        ("detectors.newcomers=cold", "needs `feedback`"),
    ],
)
def test_mistakes_name_their_fix(make_site, setting, problem):
    with pytest.raises(InputError, match=problem):
        make_site(setting)


def test_training_knows_nothing_of_faults_or_unforeseen_streams(make_site):
    app = "traffic.app={kind: http, from: client, to: store, rate: 4/s, unforeseen: true}"
    plain, changed = make_site(), make_site(app, "faults=[{at: 2s, join: web6}]")
    assert len(plan_run(changed).flows) > len(plan_run(plain).flows)
    assert [route.name for route in changed.foreseen.benign] == [route.name for route in plain.benign]
    for purpose in (Purpose.TRAIN, Purpose.VALIDATE):
        assert DataSet(changed.foreseen, purpose, print).key == DataSet(plain.foreseen, purpose, print).key


def test_a_warm_up_leaves_out_its_windows_and_the_attack_that_begins_in_it(make_site):
    site = make_site("duration=200s", "attacks.flood={at: 10s, for: 20s, every: 100s}")
    truth = find_truth(site, plan_run(site))
    later = truth.since(20)
    assert later.attacks == truth.attacks[1:] and (later.label[:, :60] == -1).all()
    assert np.array_equal(later.quiet(), truth.quiet() & (np.arange(200) > 20))


def test_each_kind_of_liar_leans_when_it_should(make_site):
    modes = [f"{{at: 10s, poison: web{n}, mode: {mode}}}" for n, mode in enumerate(("quiet", "loud", "drift"), 1)]
    site = make_site("duration=30s", "attacks.flood={at: 15s, for: 5s}", f"faults=[{', '.join(modes)}]")
    truth = find_truth(site, plan_run(site))
    lean = prepare_poisoning(site, truth, lambda *_: None).lean
    assert not lean[3:].any() and not lean[:, :10].any()
    assert np.array_equal(lean[0], -1.0 * (truth.label[0] > 0)) and lean[0].any()
    assert (lean[1, 10:] == 1).all() and np.allclose(lean[2, 10:], np.arange(1, 21) / 20)


def test_the_analyst_is_late_partial_and_sometimes_wrong(make_site):
    site = make_site("duration=10000s", "detectors.feedback=analyst", "detectors.analyst.delay=25s", "attacks=null")
    analyst, alerts = Analyst(site, find_truth(site, plan_run(site))), np.arange(ROUND)[None] < 4
    due = {decided: windows for decided in range(site.windows) if (windows := judged(site, decided))}
    assert {decided - windows.stop for decided, windows in due.items()} == {25}
    verdicts = np.concatenate([analyst.verdicts(np.array([0]), windows, alerts) for windows in due.values()])
    assert (verdicts[:, 4:] == -1).all()
    assert (verdicts[:, 0] >= 0).mean() == pytest.approx(0.7, abs=0.05)
    assert verdicts[verdicts[:, 0] >= 0, 0].mean() == pytest.approx(0.1, abs=0.04)


def test_loud_liars_are_named_and_fool_only_the_trusting(testbed):
    run = testbed.run(
        duration="5m",
        attacks__flood="{at: 200s, for: 20s}",
        faults="[{at: 0s, poison: [web5, web6], mode: loud}]",
        detectors__run="[{use: cusum_pooled, name: vetting, vet: true}, cusum_pooled]",
    )
    vetting, trusting = run.metrics["detectors"].values()
    assert sorted(vetting["suspects"]) == ["web5", "web6"]
    assert vetting["caught"] == 1 and vetting["fpr"] < 0.02 and trusting["fpr"] > 0.3
    assert run.table("scores").filter(pl.col("host") == "web5")["score"].is_null().all()


def test_feedback_ends_the_false_alerts_of_a_shift_and_a_newcomer_inherits_that(testbed):
    changes = {
        "duration": "15m",
        "traffic__app": "{kind: syn_flood, from: client, to: store, rate: 15/s, unforeseen: true}",
        "attacks__flood": "{at: 14m, for: 20s, rate: 300/s}",
        "faults": "[{at: 12m, join: web6}]",
        "detectors__run": f"[{LEARNER}]",
        "detectors__analyst__delay": "10s",
    }

    def late_alerts(run):
        late = run.table("scores").filter(pl.col("window").is_between(725, 830), pl.col("host").str.starts_with("web"))
        return dict(late.group_by("host").agg(pl.col("alert").mean()).rows())

    assert min(late_alerts(testbed.run(**changes)).values()) > 0.5
    taught = testbed.run(detectors__feedback="analyst", **changes)
    assert max(late_alerts(taught).values()) < 0.1
    result = taught.metrics["detectors"]["ppo_dgi"]
    assert result["caught"] == 1 and result["newcomers"]["joins"] == 1 and result["newcomers"]["roc_auc"] > 0.9


def test_the_engines_agree_with_a_liar_a_newcomer_a_learned_graph_and_an_oracle(testbed, small):
    changes = {
        "duration": "35s",
        "traffic__app": "{kind: syn_flood, from: client, to: store, rate: 15/s, unforeseen: true}",
        "faults": "[{at: 3s, poison: web5, mode: loud, strength: 3}, {at: 4s, join: web6}]",
        "detectors__run": f"[{LEARNER}]",
        "detectors__feedback": "oracle",
        "gossip__graph": "learned",
    }
    live = testbed.run(small, "emulate", **changes)

    def offline(feedback):
        """On the packets that the hosts really saw: jitter moves some into other windows than simulation does."""
        run, out = shutil.copytree(live.folder, testbed.folder()), testbed.folder()
        settings = yaml.safe_load((run / "scenario.yaml").read_text())
        settings["detectors"]["feedback"] = feedback
        (run / "scenario.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
        rescore(run, [yaml.safe_load(LEARNER)], out, View())
        return pl.read_parquet(out / "scores.parquet")["score"].to_numpy()

    scores = offline("oracle")
    np.testing.assert_allclose(live.table("scores")["score"].to_numpy(), scores, atol=0.01)
    assert np.nanmax(np.abs(scores - offline("none"))) > 0.1
    result = live.metrics["detectors"]["ppo_dgi"]
    assert "web5" in result["suspects"] and set(result["neighbours"]) == set(live.table("scores")["host"])
    assert "Not deployable" in live.metrics["notes"][0]


def test_a_run_of_format_1_keeps_its_subnets_as_peer_groups(testbed, tmp_path):
    """Its balancer's backends lie in two subnets, which today would make them one peer group."""
    run = shutil.copytree(Path(__file__).parents[2] / "stored" / "format-1", tmp_path / "run")
    (tmp_path / "count.py").write_text("class Count:\n    def score(self, window, peers):\n        return len(peers)\n")
    testbed("score", run, "--detector", f"{tmp_path}/count.py:Count", "--out", tmp_path / "scored")
    peers = dict(pl.read_parquet(tmp_path / "scored" / "scores.parquet").select("host", "score").rows())
    assert peers == {"web1": 1, "web2": 1, "dns1": 2, "app1": 2, "app2": 2}
    assert json.loads((tmp_path / "scored" / "metrics.json").read_text())["recorded"]["cusum_pooled"]["caught"] == 1
    testbed("export", run, "--out", tmp_path / "exported")
    assert len(pl.read_csv(tmp_path / "exported" / "windows.csv")) == 25
