"""Real namespaces, real packets, real detector processes."""

import json
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from detector.features import summarise
from testbed.results.run_folder import RunFolder
from traffic.flows import PACKET, RST, SYN
from traffic.meter import Meter


@pytest.fixture(scope="module")
def dos(testbed):
    """The main job, exactly as shipped, on both engines."""
    return {engine: testbed.run("scenarios/dos.yaml", engine) for engine in ("emulate", "simulate")}


def test_the_flood_is_caught_in_a_valid_run(dos):
    metrics = dos["emulate"].metrics
    assert (metrics["engine"], metrics["valid"], metrics["gossip"]["coverage"]) == ("emulate", True, 1)
    assert metrics["packets"]["captured"] == metrics["packets"]["expected"] > 30_000
    result = metrics["detectors"]["ppo_dgi"]
    assert (result["caught"], result["false_alerts"]) == (1, 0)
    assert result["time_to_detect_s"] < 7


def test_the_engines_agree(dos):
    live, model = (
        run.table("windows").group_by("host").agg(pl.sum("packets_in", "packets_out")).sort("host")
        for run in dos.values()
    )
    assert np.allclose(live.drop("host"), model.drop("host"), rtol=0.01)
    live, model = (run.table("scores") for run in dos.values())
    assert (live["alert"] == model["alert"]).mean() >= 0.98


def test_live_features_equal_offline_ones_on_the_same_packets(dos):
    run = dos["emulate"]
    packets, live = run.rows("packets", PACKET), run.grids(3)[0]
    packets, meter, rows = (
        packets[packets["time"].argsort(kind="stable")],
        Meter(),
        run.table("nodes")["agent"].to_numpy(),
    )
    for window in range(20):
        meter.feed(packets[packets["time"] // 3 == window])
        offline = summarise(meter.close(3.0 * window + 3), rows, 8, 3.0 * window, 3.0 * window + 3)
        assert np.array_equal(offline, live[:, window])


def test_scores_from_real_gossip_equal_those_computed_centrally(dos, testbed):
    out = testbed.folder()
    testbed("score", dos["emulate"].folder, "--detector", "ppo_dgi", "--out", out)
    live = dos["emulate"].table("scores").filter(detector="ppo_dgi")["score"]
    assert np.allclose(pl.read_parquet(out / "scores.parquet")["score"], live, atol=1e-3)


def test_no_kernel_answers_the_replayed_packets(dos):
    run = dos["emulate"]
    resets = run.table("packets").filter(pl.col("flags") & RST > 0)
    assert not resets["outgoing"].any()
    assert len(resets) <= (run.table("flows")["state"] == 2).sum()


@pytest.mark.parametrize("policy", ["random", "round_robin", "source_hash"])
def test_backends_see_only_the_nat_address_and_their_share_of_flows(testbed, policy):
    settings = {"topology__balancers__store__policy": policy, "detectors__hosts": "[web, client, store]"}
    settings |= {"traffic__browsing__rate": "36/s", "attacks__flood": "{at: 0s, for: 2s, rate: 120/s}"}
    run = testbed.run(engine="emulate", duration="2s", **settings)
    assert run.metrics["packets"]["captured"] == run.metrics["packets"]["expected"]
    nodes = run.table("nodes").with_row_index("node")
    incoming = run.table("packets").filter(~pl.col("outgoing")).join(nodes, on="node")
    at_backends = incoming.filter(pl.col("name").str.starts_with("web"))
    assert at_backends["src"].unique().to_list() == [0xCB007101]  # 203.0.113.1
    answers = incoming.filter(pl.col("name").str.starts_with("client"), pl.col("sport") == 80)
    assert answers["src"].unique().to_list() == nodes.filter(name="store")["address"].to_list()

    shares = at_backends.filter(flags=SYN)["name"].value_counts()["count"]
    assert shares.sum() > 200
    if policy == "source_hash":
        assert len(shares) == 1
    else:
        spread = shares.max() - shares.min()
        assert len(shares) == 6
        assert spread <= 1 if policy == "round_robin" else 1 < spread < 6 * shares.mean() ** 0.5


def test_a_network_that_holds_over_1024_descriptors_runs(testbed):
    run = testbed.run(engine="emulate", duration="2s", topology__subnets__idle="{hosts: {spare: 40}, copies: 9}")
    assert run.metrics["packets"]["captured"] == run.metrics["packets"]["expected"] > 0


def test_ten_more_milliseconds_on_each_link_add_twenty_to_a_hop(testbed):
    near, far = (
        testbed.run(engine="emulate", topology__links__default__delay=delay).metrics["gossip"]
        for delay in ("1ms", "11ms")
    )
    assert far["hop_ms"]["p50"] - near["hop_ms"]["p50"] == pytest.approx(20, abs=1)


def test_slowdown_stretches_the_run_and_leaves_results_in_scenario_time(testbed):
    run = testbed.run(engine="emulate", slowdown=3, duration="3s")
    assert run.metrics["gossip"]["hop_ms"]["link"] == pytest.approx(2, abs=0.3)
    assert run.metrics["packets"]["captured"] == run.metrics["packets"]["expected"]


def test_faults_happen_alike_on_both_engines_and_heal(testbed):
    faults = """[{at: 1.5s, for: 2s, link: web1, down: true}, {at: 4.5s, for: 2s, stop_detector: [web2, web3]},
        {at: 8.5s, for: 2s, partition: [[web1, web2], [web3, web4, web5, web6]]},
        {at: 11.5s, for: 1s, stop_host: web6}]"""
    live, model = (testbed.run(engine=engine, faults=faults, duration="15s") for engine in ("emulate", "simulate"))
    heard = live.table("windows").with_columns(pl.col("heard").arr.first())
    assert heard.filter(host="web1")["heard"][:4].to_list() == [63, 1, 1, 63]  # a cut link stops peer data
    assert heard.filter(host="web4")["heard"].to_list() == [63, 62, 62, 63, 57, 57, 57, 63, 60, 60, 63, 31, 31, 63, 63]
    assert live.table("windows")["heard"].equals(model.table("windows")["heard"])
    for feature in ("packets_in", "unfinished"):  # a restarted detector begins afresh, with its first whole window
        own, modelled = (run.table("windows").filter(host="web2", window=7)[feature].item() for run in (live, model))
        assert own == pytest.approx(modelled, abs=2)
    assert set(live.table("packets")["proto"]) == {6, 17}  # no kernel's complaint reaches a detector's features
    for run in (live, model):
        assert run.metrics["valid"]
        assert [fault["undecided_windows"] for fault in run.metrics["faults"]] == [0, 4, 0, 1]
        assert max(fault["recovered_after_s"] for fault in run.metrics["faults"]) <= 2


@pytest.mark.parametrize("engine", ["emulate", "simulate"])
def test_a_detector_that_shares_nothing_does_not_wait_for_a_dead_peer(testbed, engine):
    run = testbed.run(engine=engine, faults="[{at: 0s, stop_detector: web6}]", detectors__run="[cusum, cusum_pooled]")
    windows, results = run.table("windows").filter(host="web1"), run.metrics["detectors"]
    assert (windows["decided_s"] - windows["window"]).min() >= 1.4  # the deadline
    alone, pooled = (results[name]["per_attack"][0] for name in ("cusum", "cusum_pooled"))
    assert alone["caught"] and pooled["caught"]
    assert (alone["start_s"] + alone["time_to_detect_s"] + 0.01) % 1 < 0.4
    assert (pooled["start_s"] + pooled["time_to_detect_s"] + 0.01) % 1 > 0.4


def test_recorded_flows_of_any_protocol_and_port_cross_nat_and_balancer(testbed, tmp_path):
    rows = ["start,duration,src,dst,sport,dport,proto,state,packets_out,packets_back,bytes_out,bytes_back,label"]
    for number in range(1200):
        proto, port = [(6, 62000), (17, 61000), (1, 0), (89, 0)][number % 4]
        rows.append(
            f"{1e9 + number / 20},0.1,10.9.0.{number % 7 + 1},10.8.0.1,{port},{port},{proto},"
            "midstream,3,2,300,200,benign"
        )
    (tmp_path / "flows.csv").write_text("\n".join(rows))
    replay = f"{{kind: replay, file: {tmp_path / 'flows.csv'}, from: client, to: store, train: 90%}}"
    run = testbed.run(engine="emulate", traffic__recorded=replay, detectors__hosts="[web, client]", duration="3s")
    assert run.metrics["packets"]["captured"] == run.metrics["packets"]["expected"]
    assert set(run.table("packets").filter(~pl.col("outgoing"), pl.col("node") < 6)["proto"]) == {1, 6, 17, 253}


def machine_state():
    commands = "ip -o link; ip -o address; ip route show table all; ip rule; nft list ruleset; ip netns"
    settings = "sysctl -a -r '^(net[.](core|ipv4[.](neigh|conf|tcp_[rw]mem|ip_forward))|kernel.pty.max|fs.file-max)'"
    script = f"{commands}; {settings}; find /etc -printf '%p %T@\\n'"
    printed = subprocess.run(script, shell=True, capture_output=True, text=True, check=True).stdout
    return [line.partition(" valid_lft")[0].partition(" expires")[0] for line in printed.splitlines()]


def marked_processes(mark):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            found += [int(process.name)] * (mark.encode() in (process / "environ").read_bytes())
        except OSError:
            continue
    return found


def start(testbed, small, folder, stage, **settings):
    """Start a run whose processes all carry its folder's name, and wait until it prints that line."""
    command = testbed.argv("run", small, "--out", folder, **settings)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    run = subprocess.Popen(command, env=os.environ | {"MARK": str(folder)}, **options)
    assert any(stage in line for line in run.stdout)
    return run


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
@pytest.mark.parametrize(
    ("stage", "wait"),
    [("Simulating training", 0.3), ("Starting the network", 0.05), ("Starting the network", 0.7), ("ALERT", 1.2)],
)
def test_a_stopped_run_leaves_nothing_behind(testbed, small, how, stage, wait):
    before, folder = machine_state(), testbed.folder()
    untrained = {"detectors__run": "[cusum]", "detectors__training__seed": 100 + how}  # which no other run caches
    training = untrained if "training" in stage else {}
    run = start(testbed, small, folder, stage, duration="60s", **training)
    time.sleep(wait)
    (os.killpg if how == signal.SIGINT else os.kill)(run.pid, how)
    assert "Traceback" not in run.communicate(timeout=60)[0]
    assert run.returncode != 0
    for _ in range(400):
        time.sleep(0.05)
        if not marked_processes(str(folder)):
            break
    assert marked_processes(str(folder)) == []
    assert machine_state() == before
    if (how, stage) == (signal.SIGINT, "ALERT"):
        kept = RunFolder(folder)
        assert "interrupted" in kept.metrics["invalid_reasons"][0]
        assert kept.table("windows")["packets_in"].sum() > 0
    elif stage == "ALERT":
        testbed("run", small, "--out", folder, duration="1s")


def test_two_runs_at_once_do_not_collide_and_a_lost_process_makes_one_invalid(testbed, small):
    folders = testbed.folder(), testbed.folder()
    runs = [subprocess.Popen(testbed.argv("run", small, "--out", folders[0]), stdout=subprocess.DEVNULL)]
    runs.append(start(testbed, small, folders[1], "ALERT"))
    statuses = {pid: Path(f"/proc/{pid}/status").read_text() for pid in marked_processes(str(folders[1]))}
    in_seal = {
        int(found[1]): pid for pid, text in statuses.items() if (found := re.search(r"NSpid:.*\d\t(\d+)\n", text))
    }
    os.kill(in_seal[max(in_seal)], signal.SIGKILL)  # the agent that was started last
    runs[1].communicate(timeout=60)
    assert [run.wait(60) for run in runs] == [0, 1]
    sound, harmed = (json.loads((folder / "metrics.json").read_text()) for folder in folders)
    assert sound["packets"]["captured"] == sound["packets"]["expected"]
    assert "the detector on dns2 ended with signal 9" in harmed["invalid_reasons"]


def test_an_overloaded_run_is_invalid_and_names_a_slowdown(testbed, tmp_path):
    (tmp_path / "slow.py").write_text(
        "import sys, time\nclass Slow:\n    def score(self, window, peers):\n"
        "        time.sleep(0.7 * ('supervisor' in sys.argv[0]))\n        return 0\n"
    )
    detectors = f"{{run: [{tmp_path}/slow.py:Slow], false_alerts: 120/h}}"
    run = testbed.run(engine="emulate", status=1, duration="3s", detectors=detectors)
    [reason] = run.metrics["invalid_reasons"]
    assert "missed their deadline" in reason and "--set slowdown=" in reason
