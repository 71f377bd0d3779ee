"""Detectors under several settings: the figures and tables that sweeps and runs side by side have in common.

A *group* is one setting, with its `label`, the `values` that set it apart, and its `detectors`.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter

from notation import BitsPerSecond, Bytes, PerSecond, Seconds, Share
from testbed.results.csv_and_latex import Row
from testbed.results.report import charts
from testbed.results.report.page import Page
from testbed.results.report.run import by_attack, caught_in
from testbed.results.sweep_summary import as_columns
from testbed.results.terminal import describe

_MOST_GROUPS = 40  # settings or attacks in one figure
_MOST_FIGURES = 8  # for one key, or by attack


def add_figures(page: Page, groups: Sequence[Row], lead: str) -> None:
    """`lead` says what a point is."""
    keys = list(dict.fromkeys(key for group in groups for key in group["values"]))
    curved = [key for key in keys if _add_curves(page, groups, key, lead)]
    if not keys or curved != keys:
        drawn = {group["label"]: group["detectors"] for group in groups[:_MOST_GROUPS]}
        page.figure("comparison", lead + _first(len(groups), _MOST_GROUPS), charts.draw_comparison(drawn))
    if any(_cost(result) for group in groups for result in group["detectors"].values()):
        costs: list[Row] = [{n: {} if _cost(r) is None else r for n, r in g["detectors"].items()} for g in groups]
        caption = f"Time to detect against gossip, with a point for each detector and setting. {lead}"
        page.figure("gossip_cost", caption, charts.draw_gossip_cost(costs))


def add_by_attack(page: Page, groups: Sequence[Row]) -> None:
    totals = [(group, own) for group in groups if (own := by_attack(group["detectors"]))]
    if not totals:
        return
    page.section("By attack")
    names = list(dict.fromkeys(name for group in groups for name in group["detectors"]))
    several = [(group, own) for group, own in totals if len(own) > 1]
    for number, (group, own) in enumerate(several[:_MOST_FIGURES], 1):
        # With every detector, so that each has one colour in all the figures.
        drawn = {attack: {name: own[attack].get(name, {}) for name in names} for attack in [*own][:_MOST_GROUPS]}
        figure = charts.draw_comparison(drawn, (charts.TIME, charts.CAUGHT))
        caption = f"{group['label']}.{_first(len(own), _MOST_GROUPS, 'attacks')}{_first(len(several), _MOST_FIGURES)}"
        page.figure(f"by_attack_{number}", caption, charts.add_setting(figure, group["label"]))
    rows, cells = [], [["setting", "attack", *names]]
    for group, own in totals:
        for attack, detectors in own.items():
            rows += [settings_of(group) | {"attack": attack, "detector": name} | d for name, d in detectors.items()]
            cells.append([group["label"], attack, *(caught_in(detectors.get(name)) for name in names)])
    page.table("by_attack", "Totals by attack: those caught, and the mean time to detect.", rows, cells, folded=False)


def settings_of(group: Row) -> Row:
    """The columns that say which it is."""
    return {"setting": group["label"]} | as_columns(group["values"])


def _cost(result: Row) -> float | None:
    """Gossip bytes, if it has a time to detect to set against them."""
    if result["time_to_detect_s"] is None:
        return None
    return (result.get("gossip") or {}).get("bytes_per_agent_s")


def _first(total: int, most: int, what: str = "settings") -> str:
    return f" Of {total:,} {what}, the first {most} are drawn." if total > most else ""


def _add_curves(page: Page, groups: Sequence[Row], key: str, lead: str) -> bool:
    """A figure for each setting of the other keys. Returns whether every group is on a curve."""
    series = defaultdict(list)
    for group in groups:
        if (number := as_number(group["values"].get(key))) is not None:
            others = describe({other: value for other, value in group["values"].items() if other != key})
            series[others].append((number, str(group["values"][key]), group["detectors"]))
    curves = {others: points for others, points in series.items() if len({point[0] for point in points}) > 1}
    name = "curve_" + re.sub(r"[^\w.-]", "_", key)[-100:]
    for place, (others, points) in enumerate([*curves.items()][:_MOST_FIGURES], 1):
        caption = f"Against {key}, with {others}." if others else f"Against {key}."
        figure = charts.add_setting(charts.draw_curves(key, sorted(points, key=lambda point: point[0])), others)
        page.figure(f"{name}_{place}", f"{caption} {lead}{_first(len(curves), _MOST_FIGURES)}", figure)
    return sum(map(len, curves.values())) == len(groups)


def as_number(value: Any) -> float | None:
    """A setting such as 5, "90/h" or "2ms", in its plain unit."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    for quantity in (Seconds, PerSecond, Share, BitsPerSecond, Bytes):
        with suppress(ValueError):
            return TypeAdapter(quantity).validate_python(value)
    return None
