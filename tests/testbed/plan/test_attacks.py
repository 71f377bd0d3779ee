"""Whom an attack labels, which port it takes, and how a run's attacks are counted."""

import pytest

from testbed import Results
from testbed.plan.seeds import Purpose
from testbed.plan.truth import find_truth
from testbed.plan.workload import plan_run
from testbed.training.episodes import make_episode


def test_a_monitored_sender_of_an_attack_is_labelled(make_site):
    site = make_site("attacks.flood={from: web1, to: dns}", "detectors.hosts=web")
    truth = find_truth(site, plan_run(site))
    [attack] = truth.attacks
    assert [site.names[agent] for agent in attack.agents] == ["web1"]
    assert (truth.label > 0).any(axis=1).tolist() == [True] + [False] * 5
    assert not truth.quiet()[truth.windows_of(attack)].any()


@pytest.mark.parametrize(
    ("settings", "port"),
    [
        (["attacks.flood.to=web5"], 443),
        (["attacks.flood.to=web5", "traffic.browsing=null"], 443),
        (["attacks.flood.to=web5", "traffic.browsing={to: web, port: 8080}"], 8080),
        (["traffic.browsing.port=8443"], 8443),
        (["attacks.flood.to=dns", "traffic.lookups.kind=bulk"], 443),
        (["attacks.flood={to: dns, kind: udp_flood}", "traffic.lookups.port=5353"], 5353),
        (["attacks.flood={to: web5, kind: brute_force}"], 22),
        (["attacks.flood={to: web5, port: 80}"], 80),
    ],
)
def test_an_attack_goes_to_the_port_of_its_targets_service(make_site, settings, port):
    flows = plan_run(make_site("topology.balancers.store.port=443", *settings)).flows
    assert set(flows["dport"][flows["attack"] > 0]) == {port}


@pytest.mark.parametrize("kind", ["syn_flood", "udp_flood"])
def test_variations_that_aim_at_backends_keep_the_balancers_port(make_site, kind):
    site = make_site("topology.balancers.store.port=443", f"attacks.flood={{kind: {kind}, rate: 2/s}}")
    flows = make_episode(site, Purpose.TRAIN, 0).flows
    attacks = flows[flows["attack"] > 0]
    assert (attacks["target"] == attacks["server"]).any() and set(attacks["dport"]) == {443}


def test_the_terminal_the_metrics_and_the_report_count_the_same_attacks(testbed, small, tmp_path):
    """A warm-up hides two floods, and a stronger one starts inside each of the other two."""
    (tmp_path / "mine.py").write_text(
        "class Syns:\n    def score(self, window, peers):\n        return window['syns']\n"
    )
    settings = {"duration": "4m", "warm_up": "2m", "attacks__flood": "{at: 10s, for: 15s, every: 1m, rate: 200/s}"}
    settings["attacks__second"] = "{kind: syn_flood, from: bot, to: store, rate: 300/s, at: 17s, for: 3s, every: 1m}"
    settings["detectors"] = f"{{run: ['{tmp_path}/mine.py:Syns', always], false_alerts: 30/h}}"
    said = testbed("run", small, "--engine", "simulate", "--out", tmp_path / "run", **settings)
    results = Results(tmp_path / "run")
    own, always = results.metrics["detectors"].values()
    assert (own["attacks"], own["caught"], own["already_alerting"]) == (2, 2, 2)
    assert (always["attacks"], always["caught"], always["time_to_detect_s"], always["over_budget"]) == (4, 0, 30, True)
    assert own["per_name"]["flood"]["time_to_detect_s"] == own["time_to_detect_s"] < 2
    assert "Significantly over the budget of false alerts: always" in said and "second" in said
    keys = "attacks", "caught", "time_to_detect_s", "false_alerts_per_hour"
    used = results.table("trade_off").filter(used=True)
    assert used.select(keys).rows() == [tuple(result[key] for key in keys) for result in (own, always)]
