import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from detector.window import FEATURES
from testbed.engine.observation import observe
from testbed.engine.simulate.simulation import Simulation
from testbed.metrics.gossip import deliveries, measure_gossip
from testbed.plan.seeds import Purpose, RandomStreams
from testbed.plan.truth import find_truth
from testbed.plan.workload import plan_run
from testbed.training.data_set import DataSet
from testbed.training.prepare import prepare

WIDE = {"topology__subnets__shop__hosts__web": 25, "detectors__hosts": "web", "duration": "60s"}


def test_it_repeats_exactly_from_an_empty_cache_and_from_a_damaged_one(testbed, tmp_path, monkeypatch):
    settings = {"detectors__run": "[{use: ppo_dgi, updates: 20}, cusum]", "topology__links__default__loss": "2%"}
    settings |= {"traffic__browsing__rate": "2/s", "attacks__flood__rate": "5/s", "detectors__false_alerts": "60/h"}
    monkeypatch.setenv("TESTBED_CACHE", str(tmp_path))
    first = testbed.run(**settings)
    damaged = {entry: entry.read_bytes()[:-9] for entry in tmp_path.iterdir()}
    for entry, stored in damaged.items():
        entry.write_bytes(stored)
    second = testbed.fresh.run(**settings)
    assert damaged and all(entry.read_bytes() != stored for entry, stored in damaged.items())
    assert first.metrics == second.metrics
    assert all(first.table(name).equals(second.table(name)) for name in ("windows", "scores", "flows", "gossip"))


def test_it_needs_no_root_and_loads_nothing_for_emulation_or_learning(testbed, small, tmp_path):
    program = "import sys; from testbed.cli import main\ntry: main()\nfinally: print('loaded', *sys.modules)"
    arguments = ["run", small, "--engine", "simulate", "--out", tmp_path / "out"]
    powerless = ["setpriv", "--bounding-set=-all,+dac_read_search"]  # the checkout may be in a user's home
    done = subprocess.run([*powerless, sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    loaded = set(done.stdout.partition("loaded")[2].split())
    assert "testbed.engine.simulate.simulation" in loaded
    assert not loaded & {"mininet", "torch", "topology.network", "topology.seal", "traffic.capture"}


def test_the_runs_own_seed_length_and_faults_do_not_reach_training(make_site):
    def key(*settings):
        return DataSet(make_site(*settings), Purpose.TRAIN, lambda *_: None).key

    assert key() == key("seed=7", "duration=1h", "slowdown=3", "faults=[{at: 1s, stop_host: web1}]")
    assert (
        len({key(), key("detectors.training.seed=1"), key("attacks.flood.rate=9/s"), key("detectors.window=2s")}) == 4
    )


def test_the_order_of_attacks_is_part_of_what_is_cached(make_site):
    scan = "attacks.scan={kind: port_scan, from: bot, to: store, rate: 1/s}"
    flood = "attacks.flood={kind: syn_flood, from: bot, to: store, rate: 1/s}"
    sites = (make_site("attacks=null", *both) for both in ((scan, flood), (flood, scan), (scan, flood)))
    one, other, again = (DataSet(site, Purpose.TRAIN, print).key for site in sites)
    assert one == again != other


def test_a_restarted_detector_knows_none_of_the_flows_that_were_open(make_site):
    def unfinished(*settings):
        site = make_site("traffic.browsing.abandon=100%", *settings)
        windows = np.array([seen.windows for seen in observe(site, plan_run(site), RandomStreams(0, 1))])
        return windows[5, :6, FEATURES.index("unfinished")], windows[5, :6, FEATURES.index("flows_in")]

    always, active = unfinished()
    restarted, _ = unfinished("faults=[{at: 3s, for: 2s, stop_detector: web1}]")
    assert restarted[0] <= active[0] + 2 < always[0] and np.array_equal(restarted[1:], always[1:])


def test_calibration_is_one_long_stretch_that_is_mostly_free_of_attacks(make_site):
    site = make_site("traffic={browsing: {rate: 1/s}, lookups: null}", "detectors={window: 3s, false_alerts: 5/h}")
    [(windows, _, truth)] = DataSet(site, Purpose.VALIDATE, lambda *_: None).data
    assert windows.shape[1] * 3 > truth.attacks[0].start > 4 * 3600
    assert truth.quiet().sum() * 3 / 3600 > 25 / 5
    assert all((truth.label[attack.agents, truth.windows_of(attack).start] > 0).all() for attack in truth.attacks)


def test_window_by_window_gives_what_all_at_once_does_and_lets_a_caller_act(make_site):
    settings = (
        "detectors={run: [cusum_pooled, cusum], false_alerts: 60/h}",
        "faults=[{at: 2s, for: 1s, stop_detector: web1}]",
    )

    def run(step, react=lambda site: None):
        site = make_site(*settings, "duration=10s", "attacks.flood.for=8s")
        workload, quiet = plan_run(site), lambda *_: None
        simulation = Simulation(site, workload, prepare(site, quiet)[0], find_truth(site, workload), None)
        while simulation.window < site.windows:
            simulation.advance(step, quiet)
            if simulation.decisions["cusum"].raised.any():
                react(site)
        return simulation.finish(quiet)

    def cut_the_bots_off(site):
        for phase in site.timeline:
            phase.links["loss"][site.plan.groups["bot"]] = 1

    whole, stepped, defended = run(10), run(1), run(1, cut_the_bots_off)
    assert np.array_equal(whole.windows, stepped.windows, equal_nan=True) and whole.packets == stepped.packets
    assert all(np.allclose(whole.scores[name], stepped.scores[name], equal_nan=True) for name in whole.scores)
    assert len(whole.datagrams) == len(stepped.datagrams)
    syns = [outcome.windows[:, 7:, FEATURES.index("syns")].sum() for outcome in (whole, defended)]
    assert syns[1] < syns[0] / 3


def test_an_attack_leaves_the_benign_flows_as_they_were(make_site):
    with_attack, without = (plan_run(make_site(*settings)).flows for settings in ([], ["attacks.flood=null"]))
    columns = ["start", "client", "bytes_back", "seed"]
    assert with_attack[with_attack["attack"] == 0][columns].tolist() == without[columns].tolist()


@pytest.mark.parametrize(
    ("kind", "feature", "share"),
    [
        ("syn_flood", "half_open", 1),
        ("abandoned_connections", "abandoned", 1),
        ("udp_flood", "udp", None),
        ("port_scan", "refused", 0.97),
        ("brute_force", "talkative", None),
        ("http_flood", "closed_small", 0.98),
        ("host_sweep", "opened", 1),
        ("slow_connections", "lingering", None),
    ],
)
def test_each_attack_shows_in_its_feature(make_site, kind, feature, share):
    site = make_site("duration=20s", "traffic.browsing=null", "traffic.lookups=null", f"attacks.flood.kind={kind}")
    workload = plan_run(site)
    total = sum(seen.windows[:, FEATURES.index(feature)].sum() for seen in observe(site, workload, RandomStreams(0, 1)))
    assert total == pytest.approx(share * len(workload.flows), rel=0.06) if share else total > len(workload.flows)


def test_gossip_is_complete_on_clean_links_and_repairs_loss(testbed):
    clean = testbed.run(**WIDE).metrics["gossip"]
    assert (clean["coverage"], clean["alerts"]["coverage"]) == (1, 1)
    assert clean["complete_ms"]["p50"] == pytest.approx(3 * clean["hop_ms"]["p50"], rel=0.05)
    lossy = testbed.run(**WIDE, topology__links__default__loss="5%").metrics["gossip"]
    assert lossy["datagrams_lost"] > 0.08 * lossy["datagrams"]
    assert lossy["coverage"] >= 0.999
    assert lossy["complete_ms"]["timer"] > 0


def test_the_published_protocol_costs_more_and_does_not_repair(testbed):
    settings = WIDE | {"topology__links__default__loss": "20%"}
    ours, published = (
        testbed.run(**settings, gossip__protocol=name).metrics["gossip"] for name in ("tree", "published")
    )
    assert 0.9 < published["coverage"] < ours["coverage"]


def test_alerts_cross_subnets_but_not_a_nat(testbed):
    only_web1 = "[{use: always, hosts: web1}, {use: any_flow, hosts: [web, dns, client]}]"
    run = testbed.run(detectors__run=only_web1, attacks__flood__to="web1")
    names = run.table("nodes").filter(pl.col("agent") >= 0)["name"]
    told = run.table("gossip").filter(pl.col("kind").is_in([2, 3, 4]), pl.col("window") == 0)["receiver"]
    assert {"web2", "web6", "dns1", "dns2"} <= set(names.gather(told))
    assert not any(name.startswith("client") for name in names.gather(told))


def test_a_flood_that_fills_a_link_delays_and_drops_the_gossip_on_it(testbed):
    flood = {"attacks__flood": "{kind: udp_flood, to: web1, rate: 100/s, at: null, for: null}", "duration": "30s"}
    wide, narrow = (
        testbed.run(**flood, topology__links__web1__rate=rate).metrics["gossip"] for rate in ("100Mbit", "2Mbit")
    )
    assert wide["hop_ms"]["p99"] < 3 < 80 < narrow["hop_ms"]["p99"]
    assert wide["datagrams_lost"] == 0 < narrow["datagrams_lost"]


def test_results_are_never_overwritten_and_belong_to_whoever_called_sudo(testbed, small, tmp_path, monkeypatch):
    monkeypatch.setenv("SUDO_UID", "4321")
    arguments = "run", small, "--engine", "simulate", "--out", tmp_path / "new" / "out"
    testbed(*arguments)
    assert {path.stat().st_uid for path in tmp_path.rglob("*")} == {4321}
    before = (tmp_path / "new/out/metrics.json").read_bytes()
    assert "never overwritten" in testbed(*arguments, seed=2, status=2)
    assert (tmp_path / "new/out/metrics.json").read_bytes() == before


def test_the_unsw_sample_replays_with_the_any_flow_rule_beside_the_learners(testbed, shared_data):
    run = testbed.run(Path("replay"), "simulate", "--data", shared_data / "unsw-nb15/UNSW-NB15_1.first20000.csv")
    detectors = run.metrics["detectors"]
    assert list(detectors) == ["ppo_dgi", "ppo", "any_flow"]
    assert min(d["f1"] for d in detectors.values()) > 0.7
    assert "F1" in detectors["ppo"]["calibration"]
    nodes = dict(run.table("nodes").select("name", "address").iter_rows())
    assert nodes["149.171.126.0"] >> 8 == nodes["149.171.126.19"] >> 8 != nodes["59.166.0.1"] >> 8
    assert set(np.array(list(nodes.values())) >> 24) == {10}


@pytest.mark.parametrize("links", ["{delay: 1ms, rate: 100Mbit}", "{delay: 5ms, jitter: 2ms, rate: 10Mbit}"])
def test_on_netem_what_the_links_cannot_account_for_is_cpu_wait(make_site, links):
    site = make_site(
        f"topology.links.default={links}", "topology.subnets.shop={cidr: null, hosts: {web: 3}, copies: 2}"
    )
    workload, quiet = plan_run(site), lambda *_: None
    outcome = Simulation(site, workload, prepare(site, quiet)[0], find_truth(site, workload), None).finish(quiet)
    outcome.queued = np.zeros(2 * len(site.plan.links))
    on_time = measure_gossip(site, outcome, deliveries(site, outcome))
    for column in ("arrived", "read"):
        outcome.datagrams[column] += 0.02
    late = measure_gossip(site, outcome, deliveries(site, outcome))
    assert on_time["cpu_share"] < 0.01 and late["cpu_share"] > 0.3 and late["slowdown_to_cure"]
