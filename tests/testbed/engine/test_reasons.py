"""Every built-in detector says why it alerts."""

import re
from pathlib import Path

import numpy as np
import polars as pl

from testbed.engine.gossip_setup import message_columns, message_width
from testbed.engine.models import Model

TINY = Path(__file__).parents[2] / "stored" / "models-1" / "scenario.yaml"


def test_each_alert_has_a_reason_whose_figures_are_the_runs_own(testbed):
    run = testbed.run(
        TINY, duration="40s", attacks__flood="{at: 28s, for: 8s}", detectors__thresholds="{federated: -100}"
    )
    alerts, scores = run.table("alerts").filter(pl.col("detector") != "Mean"), run.table("scores")
    begun = scores.filter(pl.col("alert") & ~pl.col("alert").shift(fill_value=False).over("detector", "host"))
    assert sorted(run.table("alerts").select("detector", "host", "window").rows()) == sorted(begun[:, :3].rows())
    assert set(alerts["detector"]) == run.metrics["detectors"].keys() - {"Mean"}
    assert not alerts["reason"].has_nulls() and (alerts["time_s"] - alerts["window"]).is_between(1, 1.4).all()

    half_open = run.table("windows").group_by("window").agg(pl.col("half_open").sum()).sort("window")["half_open"]
    for name in ("novelty_pooled", "ppo_dgi", "cusum_pooled"):
        first = alerts.filter(pl.col("window") >= 28, detector=name).row(0, named=True)
        flows, seconds = re.fullmatch(
            r"TCP 80, half-open: (\d+) flows? on .* in (\d+) s, .* expected", first["reason"]
        ).groups()
        assert int(flows) == half_open[first["window"] + 1 - int(seconds) : first["window"] + 1].sum()


def test_detectors_with_the_same_classes_send_their_counts_once():
    shapes = [(5, ("one", 3)), (2, ("", 0)), (3, ("one", 3)), (0, ("", 0)), (4, ("other", 2))]
    models = [Model("", b"", "", width, None, counts=counts) for width, counts in shapes]
    columns = [*map(np.ndarray.tolist, message_columns(models))]
    assert columns == [[0, 1, 2, 3, 4], [5, 6], [0, 1, 2], [], [7, 8, 9, 10]] and message_width(models) == 11
