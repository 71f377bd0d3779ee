"""Run folders that earlier releases wrote."""

import json
import shutil
from pathlib import Path

import polars as pl
import pytest

from testbed import Results

STORED = Path(__file__).parents[2] / "stored"


@pytest.mark.parametrize("number", [2, 3])
def test_a_stored_run_opens_is_scored_again_and_exports(testbed, tmp_path, number):
    run = shutil.copytree(STORED / f"format-{number}", tmp_path / "run")
    results = Results(run)
    results.show()
    rows = {name: len(results.table(name)) for name in results.tables}
    assert rows.keys() == {"flows", "gossip", "nodes", "scores", "windows"}
    assert (rows["windows"], rows["scores"]) == (5 * 30, 3 * 5 * 30)

    (tmp_path / "syns.py").write_text(
        "class Syns:\n    def score(self, window, peers):\n        return window['syns']\n"
    )
    assert "cusum_pooled" in testbed("score", run, "--detector", f"{tmp_path}/syns.py:Syns", "--out", tmp_path / "new")
    assert pl.read_parquet(tmp_path / "new/scores.parquet")["score"].equals(results.table("windows")["syns"])
    assert json.loads((tmp_path / "new/metrics.json").read_text())["detectors"]["Syns"]["caught"] == 1

    testbed("score", run, "--detector", "novelty_pooled", "--out", tmp_path / "classes")  # which that run did not count
    assert "half-open" in pl.read_parquet(tmp_path / "classes/alerts.parquet")["reason"][0]

    testbed("export", run, "--out", tmp_path / "exported")
    flows = pl.read_csv(tmp_path / "exported/flows.csv")
    assert (flows["packets_out"] + flows["packets_back"]).sum() == results.metrics["packets"]["sent"] == 3783
