"""The service that a run's servers gave, and what the response did: lanes of the timeline, and tables."""

from typing import NamedTuple

import numpy as np
import polars as pl

from testbed.results.csv_and_latex import flatten
from testbed.results.report.page import Page, clock, text
from testbed.results.report.record import Record
from testbed.results.report.timeline.scores import LEVELS
from testbed.results.terminal import number

_PERIODS = ("before", "during", "after")
_MOST_ACTIONS = 10_000  # on a page


class Curve(NamedTuple):
    """A figure for each window, as levels like those of scores. A higher level is worse, and 0 is no figure."""

    label: str
    unit: str
    levels: np.ndarray  # (windows,)
    values: np.ndarray  # by level
    falls: bool  # it is drawn with the worst at the bottom


def service_curves(record: Record) -> list[Curve]:
    if (table := record.service) is None:
        return []
    served = table.select(100 * pl.col("served") / pl.col("requests")).to_series().to_numpy()
    latency = table["latency_p95_ms"].to_numpy()
    slowest = float(np.nanmax(latency, initial=0)) or 1.0
    return [
        _curve("honest requests served, 0 to 100%", "%", served, 100, 0),
        _curve(f"95th percentile of latency, 0 to {text(slowest)} ms", " ms", latency, 0, slowest),
    ]


def _curve(label: str, unit: str, values: np.ndarray, best: float, worst: float) -> Curve:
    levels = np.nan_to_num(1 + (LEVELS - 2) * (values - best) / (worst - best)).round().astype(np.uint8)
    return Curve(label, unit, levels, np.interp(np.arange(LEVELS), [1, LEVELS - 1], [best, worst]), worst < best)


def add_harm(page: Page, record: Record) -> None:
    attacks = (record.metrics.get("service") or {}).get("per_attack", [])
    names, marks = [*record.metrics["detectors"]], []
    cells = [["attack", "start", *(f"served {when}" for when in _PERIODS), "lost"]]
    cells[0] += [f"lost before {name} alerted" for name in names]
    for attack in attacks:
        shares = [number(attack[when]["served"], ".1%") for when in _PERIODS]
        lost = [number(value, ",") for value in (attack["lost"], *map(attack["lost_before_alert"].get, names))]
        cells.append([attack["name"], clock(attack["start_s"]), *shares, *lost])
        said = "{} of honest requests were served before it, {} during it and {} after it.".format(*shares)
        lines = [(f"{attack['name']} at {clock(attack['start_s'])}", f"{said} It cost {lost[0]} of them.")]
        marks.append(page.mark({"start": attack["start_s"], "end": attack["end_s"], "agents": [], "lines": lines}))
    caption = "What each attack did to honest requests."
    page.table("harm", caption, [*map(flatten, attacks)], cells, folded=False, marks=marks)


def add_actions(page: Page, record: Record) -> None:
    if record.actions is None:
        return
    actions = record.actions.sort("start_s", "host", "action")
    agents = {host: agent for agent, host in enumerate(record.hosts)}
    caption = "Each time that an action was on."
    if len(actions) > _MOST_ACTIONS:
        caption += f" These are the longest {_MOST_ACTIONS:,} of {len(actions):,}."
        actions = actions.filter((pl.col("start_s") - pl.col("end_s")).rank("ordinal") <= _MOST_ACTIONS)
    rows, marks, cells = actions.to_dicts(), [], [["start", "end", "action", "for host", "at", "against"]]
    for row in rows:
        start, end, target = clock(row["start_s"]), clock(row["end_s"]), text(row["target"])
        lines = [(f"{row['action']} for {row['host']} from {start} to {end}", f"{target}, at the {row['where']}.")]
        mark = {"kind": "action", "lane": row["action"], "start": row["start_s"], "end": row["end_s"], "lines": lines}
        marks.append(page.mark(mark | {"agents": [agents[row["host"]]]}))
        cells.append([start, end, row["action"], row["host"], row["where"], target])
    page.table("actions", caption, rows, cells, marks=marks)
