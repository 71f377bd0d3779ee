"""The labelled Polars tables that a user's `fit` gets.

Polars is imported only when they are made, because live agents fork, and its threads do not survive that.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from detector.interface import Episode
from detector.window import FEATURES

MOST_ROWS = 2_000_000  # about, in a table of flows or packets
_LEAST_EPISODES = 4
_COUNTED_BY = {"flows": ("flows_in", "flows_out"), "packets": ("packets_in", "packets_out")}


def window_table(episodes: Sequence[Episode]) -> Any:
    import polars as pl

    return pl.concat(
        _known(
            pl.DataFrame(
                {
                    "episode": np.full(e.label.size, number),
                    "host": np.repeat(e.names, e.label.shape[1]),
                    "window": np.tile(np.arange(e.label.shape[1]), len(e.names)),
                    "label": np.sign(e.label).ravel(),
                    **dict(zip(FEATURES, e.windows.reshape(-1, len(FEATURES)).T.astype(np.float64), strict=True)),
                }
            )
        )
        for number, e in enumerate(episodes)
    )


def traffic_table(episodes: Sequence[Episode], need: str) -> Any:
    """The flows or packets of as many episodes as fit. If too few do, windows are taken at even steps."""
    import polars as pl

    columns = [FEATURES.index(name) for name in _COUNTED_BY[need]]
    totals = np.cumsum([episode.windows[..., columns].sum(dtype=np.float64) for episode in episodes])
    count = min(max(int((totals <= MOST_ROWS).sum()), _LEAST_EPISODES), len(episodes))
    step, tables = max(math.ceil(totals[count - 1] / MOST_ROWS), 1), []
    for number, episode in enumerate(episodes[:count]):
        windows = itertools.islice(episode.traffic(labelled=True), 0, None, step)
        parts = [host[need] for hosts in windows for host in hosts]
        rows = np.concatenate([part.view(np.uint8) for part in parts]).view(parts[0].dtype)
        window, host = np.divmod(np.repeat(np.arange(len(parts)), [*map(len, parts)]), len(episode.names))
        place = {"episode": np.full(len(rows), number), "host": pl.Series(episode.names).gather(host)}
        values = {name: np.ascontiguousarray(rows[name]) for name in rows.dtype.names or ()}
        tables.append(_known(pl.DataFrame(place | {"window": window * step} | values)))
    return pl.concat(tables)


def _known(table: Any) -> Any:
    """Without the rows that have no label, unless none has one."""
    labelled = table["label"] >= 0
    return table.filter(labelled) if labelled.any() else table
