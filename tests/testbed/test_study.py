import json
import re
import shlex
import subprocess
import time

import numpy as np
import psutil
import pytest
from scipy import stats

from testbed.summary import _compare, interval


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


@pytest.mark.parametrize(("later", "verdict"), [(0.005, "inconclusive"), (0.1, "worse")])
def test_milliseconds_of_gossip_do_not_part_two_detectors_that_alert_together(make_site, later, verdict):
    def run(seed):
        counts = {"attacks": 1, "caught": 1, "false_alerts": 0, "attack_free_hours": 1, "per_attack": []}
        times = {"pooled": 2 + seed / 10 + later, "alone": 2 + seed / 10}
        results = {name: counts | {"time_to_detect_s": seconds} for name, seconds in times.items()}
        return {"settings": make_site(f"seed={seed}").scenario, "detectors": results}

    result = _compare([*map(run, range(3))])["detectors"]["pooled"]
    assert result["sooner_interval"][1] < 1 and result["verdict"] == verdict


def test_a_killed_sweep_resumes_and_gives_paired_verdicts(testbed, small, tmp_path):
    settings = {"duration": "4m", "attacks__flood": "{every: 1m, for: 10s}", "detectors__baseline": "any_flow"}
    settings |= {"detectors__run": "[cusum, any_flow, always]", "sweep": "{seed: [1, 2, 3, 4]}"}
    arguments = "run", small, "--engine", "simulate", "--out", tmp_path
    first = subprocess.Popen(testbed.argv(*arguments, **settings), stdout=subprocess.DEVNULL)
    for _ in range(2400):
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
