import json
import re
import shlex
import subprocess
import time

import numpy as np
import psutil
import pytest
from scipy import stats

from testbed import load
from testbed.metrics.detection import attack_figures
from testbed.metrics.sweep_verdict import compare, interval


def test_with_one_kind_of_seed_the_interval_is_students():
    values = np.random.default_rng(0).normal(size=7)
    seeds = np.column_stack([np.arange(7), np.zeros(7)])
    assert interval(values, seeds) == pytest.approx(list(stats.ttest_1samp(values, 0).confidence_interval()))
    assert interval(values[:1], seeds[:1]) is None


def test_the_interval_covers_the_truth_when_runs_share_traffic_and_models():
    rng, seeds = np.random.default_rng(0), np.array([(run, model) for run in range(5) for model in range(3)])
    draws = [
        rng.normal(size=5)[seeds[:, 0]] + rng.normal(size=3)[seeds[:, 1]] + 0.3 * rng.normal(size=15)
        for _ in range(1000)
    ]
    assert np.mean([low < 0 < high for low, high in (interval(values, seeds) for values in draws)]) > 0.93


def as_run(scenario, **times):
    """The metrics of a run in which each detector caught the attacks in those times."""
    results = {}
    for name, own in times.items():
        attacks = [{"name": "flood", "caught": True, "time_to_detect_s": float(seconds)} for seconds in own]
        results[name] = attack_figures(attacks) | {"per_attack": attacks, "false_alerts": 0, "attack_free_hours": 1}
    return {"settings": scenario, "detectors": results}


@pytest.fixture(scope="module")
def seeded(make_site):
    return [make_site(f"seed={seed}", "detectors.window=3s").scenario for seed in range(3)]


@pytest.mark.parametrize(("later", "verdict"), [(0.005, "inconclusive"), (3, "worse")])
def test_milliseconds_of_gossip_do_not_part_two_detectors_that_alert_together(seeded, later, verdict):
    runs = [as_run(scenario, pooled=[2 + later] * 8, alone=[2] * 8) for scenario in seeded]
    result = compare(runs)["detectors"]["pooled"]
    low, high = result["sooner_interval"]
    assert result["sooner"] < 1 and high > 1.1 * low and result["verdict"] == verdict


@pytest.mark.parametrize(("attacks", "prompt"), [(1, 0.5), (2, 0.5), (3, 0.8), (10, 0.3)])
def test_two_equal_detectors_get_a_verdict_in_at_most_5_percent_of_sweeps(seeded, attacks, prompt):
    """Each alerts in any one window with the same chance. At worst they never tie: one of them is a window sooner."""
    rng, verdicts = np.random.default_rng(attacks), {"apart": [], "never tied": []}
    for _ in range(200):
        offsets, windows = rng.uniform(0.5, 3, (3, 1, attacks)), rng.geometric(prompt, (3, 2, attacks)) - 1
        first = rng.integers(2, size=(3, attacks))
        for case, late in (("apart", windows), ("never tied", np.stack([first, 1 - first], axis=1))):
            runs = [as_run(scenario, a=a, b=b) for scenario, (a, b) in zip(seeded, offsets + 3 * late, strict=True)]
            verdicts[case].append(compare(runs)["detectors"]["a"]["verdict"] != "inconclusive")
    assert max(map(np.mean, verdicts.values())) <= 0.05


@pytest.mark.parametrize(("per_cell", "models"), [("false", 1), ("true", 2)])
def test_a_sweep_over_an_attack_tests_one_model(small, tmp_path, per_cell, models):
    settings = "detectors={run: [cusum], false_alerts: 120/h}", f"detectors.training.per_cell={per_cell}"
    sweep = load(small, *settings, "sweep={attacks.flood.rate: [5/s, 20/s]}").run(
        "simulate", tmp_path, jobs=1, quiet=True
    )
    hashes = {json.loads((cell.folder / "manifest.json").read_text())["models"]["cusum"] for _, cell in sweep.cells}
    thresholds = {cell.metrics["detectors"]["cusum"]["threshold"] for _, cell in sweep.cells}
    assert len(hashes) == len(thresholds) == models
    assert len({len(cell.table("flows")) for _, cell in sweep.cells}) == 2


def test_a_killed_sweep_resumes_and_gives_paired_verdicts(testbed, small, tmp_path):
    settings = {"duration": "4m", "attacks__flood": "{every: 1m, for: 10s}", "detectors__baseline": "any_flow"}
    settings |= {"detectors__run": "[cusum, any_flow, always]", "sweep": "{seed: [1, 2, 3, 4]}"}
    arguments = "run", small, "--engine", "simulate", "--out", tmp_path
    first = subprocess.Popen(testbed.argv(*arguments, **settings), stdout=subprocess.DEVNULL)
    for _ in range(6000):
        if done := list(tmp_path.glob("cells/*/metrics.json")):
            break
        time.sleep(0.05)
    children = psutil.Process(first.pid).children()
    first.kill()
    first.wait()
    assert children and psutil.wait_procs(children, 20)[1] == []
    (done[0].parent / "report.html").unlink(missing_ok=True)
    (tmp_path / "cells/0004/windows.parquet").write_bytes(b"half")  # as a kill between two renames would leave
    written = done[0].stat().st_mtime_ns
    assert not (tmp_path / "metrics.json").exists()

    assert "better" in testbed(*arguments, **settings)
    assert done[0].stat().st_mtime_ns == written
    assert len([*tmp_path.glob("cells/*/report.html")]) == 4
    [group] = json.loads((tmp_path / "metrics.json").read_text())["groups"]
    assert (group["runs"], group["detectors"]["cusum"]["attacks"]) == (4, 16)
    assert [d["verdict"] for d in group["detectors"].values()] == ["better", "baseline", "inconclusive"]
    assert "holds another sweep" in testbed(*arguments, status=2, **settings | {"duration": "5m"})


def test_a_cell_that_fails_or_crashes_stays_listed_and_harms_no_other(testbed, small, tmp_path):
    (tmp_path / "mine.py").write_text(
        "class Mine:\n    def score(self, window, peers):\n        raise OSError('no')\n"
        "class Crash(Mine):\n    def __init__(self):\n        print('bye', flush=True); __import__('os')._exit(9)\n"
    )
    sweep = f"{{detectors.run: [[{tmp_path}/mine.py:Crash], [always], [{tmp_path}/mine.py:Mine]]}}"
    settings = {"sweep": sweep, "detectors__false_alerts": "120/h"}
    out = tmp_path / "a b; $(id)"
    said = testbed("run", small, "--engine", "simulate", "--out", out, "--jobs", 1, status=1, **settings)
    cells = json.loads((out / "metrics.json").read_text())["cells"]
    assert [cell["status"] for cell in cells] == ["failed", "valid", "failed"]
    assert cells[0]["reasons"] == [f"{tmp_path}/mine.py: Crash ended its process with status 9"]
    assert "mine.py:3: Mine raised OSError" in cells[2]["reasons"][0]
    assert "FAILED cells/0003" in said
    assert shlex.split(re.search("repeat the command with (.*)", said)[1]) == ["--out", str(out)]
