"""The table of a run's alerts, each with its reason."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from testbed.engine.models import Model
from testbed.engine.outcome import GossipCost
from testbed.metrics.detector_entry import decision_times
from testbed.plan.site import Site


def alert_table(
    site: Site,
    models: Sequence[Model],
    explanations: np.ndarray,
    decided: np.ndarray,
    alone: np.ndarray,
    transfers: dict[str, GossipCost],
) -> pl.DataFrame:
    """A row for each EXPLANATION, that is, for each alert that begins."""
    times = np.zeros(len(explanations))
    for number, model in enumerate(models):
        own = explanations["detector"] == number
        when = decision_times(model, decided, alone, transfers)
        times[own] = when[explanations["agent"][own], explanations["window"][own]]
    columns = {
        "detector": pl.Series([model.name for model in models]).gather(explanations["detector"]),
        "host": pl.Series(site.names).gather(explanations["agent"]),
        "window": explanations["window"].astype(np.int64),
        "time_s": times,
        "reason": pl.Series([text or None for text in explanations["text"].tolist()], dtype=pl.String),
    }
    return pl.DataFrame(columns).sort("window", "detector", "host")
