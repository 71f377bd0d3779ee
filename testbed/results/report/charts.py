"""The plain charts. Each draws rows that the page also saves as a table."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from testbed.results.csv_and_latex import Row
from testbed.results.report.page import BLUE, GREY, INK, RED, sheet

_PARTS = {"link": ("link delay", BLUE), "timer": ("timer wait", GREY), "cpu": ("CPU wait", RED)}
_MARKERS = "osD^vPX"  # so that lines differ in print too


def draw_shares(rows: list[Row]) -> Figure:
    figure = sheet(2.3)
    axes = figure.add_subplot(ylabel="share of flows")
    edges = np.arange(len(rows) + 1) - 0.5
    top, attack = (np.array([row[key] / row["total"] for row in rows]) for key in ("flows", "attack_flows"))
    axes.stairs(top - attack, edges, fill=True, color=BLUE, label="not labelled as attack")
    if attack.any():
        axes.stairs(top, edges, baseline=top - attack, fill=True, color=RED, label="attack")
    if len(rows) <= 60:
        axes.vlines(edges, 0, top.max(), "white", linewidth=150 / len(rows) ** 1.2)
    axes.stairs(
        [row["even_share"] for row in rows],
        edges,
        baseline=None,
        color=INK,
        linestyle="dashed",
        linewidth=0.8,
        label="even share",
    )
    fit = 100 // (2 + max(len(row["host"]) for row in rows))  # labels across the page
    ticks = range(0, len(rows), -(-len(rows) // fit))
    axes.set_xticks(ticks, [rows[tick]["host"] for tick in ticks])
    axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    axes.margins(x=0.01)
    figure.legend(loc="outside upper right", ncols=3)
    return figure


def draw_trade_off(rows: list[Row], budget: float) -> Figure:
    figure = sheet(3.4)
    axes = figure.add_subplot(xlabel="false alerts an hour", ylabel="mean time to detect (s)")
    names, keys = list(dict.fromkeys(row["detector"] for row in rows)), []
    for place, (name, marker) in enumerate(zip(names, cycle(_MARKERS))):
        own = [row for row in rows if row["detector"] == name]
        x, y = ([row[key] for row in own] for key in ("false_alerts_per_hour", "time_to_detect_s"))
        used = [row["used"] for row in own].index(True)
        size = max(12 - 1.5 * place, 7)  # equal results stay visible, one inside the other
        keys += axes.plot(x[used], y[used], marker, color=f"C{place}", markersize=size, mec="white", zorder=3)
        axes.step(x, y, where="post", color=f"C{place}", linewidth=1.2)
    keys.append(axes.axvline(budget, color=INK, linestyle="dashed", linewidth=0.8))
    axes.set_xscale("symlog", linthresh=1, linscale=0.5)
    most = max(budget, 1, *(row["false_alerts_per_hour"] for row in rows))
    axes.set_xticks(
        ticks := [t for t in (0, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500) if t <= 1.2 * most], map(str, ticks)
    )
    axes.set(xlim=(-0.05, 1.2 * most), ylim=(0, 1.12 * max(row["time_to_detect_s"] for row in rows)))
    axes.grid()
    figure.legend(keys, [*names, "budget"], loc="outside right upper", ncols=1 + len(names) // 14)
    return figure


def draw_latency(rows: list[Row]) -> Figure:
    figure = sheet(1.8)
    axes = figure.add_subplot(xlabel="milliseconds")
    names, left = [row["what"] for row in rows], np.zeros(len(rows))
    for part, (label, colour) in _PARTS.items():
        widths = [row[f"{part}_ms"] for row in rows]
        axes.barh(names, widths, 0.55, left, color=colour, label=label)
        left = left + widths
    for key, label, marker in (("p50_ms", "median", "o"), ("p99_ms", "99th percentile", "D")):
        axes.plot([row[key] for row in rows], names, marker, color=INK, mfc="white", markersize=5, label=label)
    axes.set_xlim(0, 1.05 * max(*left, *(row["p99_ms"] for row in rows)) or 1)
    axes.invert_yaxis()
    figure.legend(loc="outside upper right", ncols=5)
    return figure


def draw_comparison(groups: dict[str, Row]) -> Figure:
    """`groups` has each setting's detectors, by its label."""
    names = list(dict.fromkeys(name for detectors in groups.values() for name in detectors))
    figure = sheet(1.1 + len(groups) * (0.25 + 0.13 * len(names)))
    measures = {
        "mean time to detect (s)": ("time_to_detect_s", "time_to_detect_interval"),
        "false alerts an hour": ("false_alerts_per_hour", "false_alerts_interval"),
    }
    for axes, (title, (key, interval)) in zip(figure.subplots(1, 2, sharey=True), measures.items(), strict=True):
        keys = []
        for place, (name, marker) in enumerate(zip(names, cycle(_MARKERS))):
            results = [detectors.get(name, {}) for detectors in groups.values()]
            y = np.arange(len(groups)) + 0.7 * ((place + 0.5) / len(names) - 0.5)
            low, high = np.array([result.get(interval) or (np.nan, np.nan) for result in results]).T
            axes.hlines(y, low, high, f"C{place}")
            x = np.array([result.get(key) for result in results], float)
            keys += axes.plot(x, y, marker, color=f"C{place}", markersize=5, clip_on=False)
        axes.set(xlabel=title, xlim=(0, None), ylim=(len(groups) - 0.5, -0.5))
        axes.set_yticks(range(len(groups)), [label if len(label) < 46 else f"…{label[-44:]}" for label in groups])
        axes.grid(axis="x")
    figure.legend(keys, names, loc="outside upper right", ncols=min(len(names), 6))
    return figure


def draw_scalability(rows: list[Row]) -> Figure:
    figure = sheet(3)
    axes = figure.add_subplot(xlabel="agents", ylabel="milliseconds")
    labels = {
        "hop_ms": "one hop, median",
        "complete_ms": "complete, median",
        "complete_p99_ms": "complete, 99th percentile",
    }
    for (key, label), marker in zip(labels.items(), _MARKERS, strict=False):
        axes.plot([row["agents"] for row in rows], np.array([row[key] for row in rows], float), marker, label=label)
    axes.set(xlim=(0, None), ylim=(0, 1.1 * axes.get_ylim()[1]))
    axes.grid()
    figure.legend(loc="outside upper right", ncols=3)
    return figure


class Panel(NamedTuple):
    x_label: str
    y_label: str
    lines: Mapping[str, Sequence[tuple[float, float]]]  # the points of each, by name
    levels: Mapping[str, float] = {}  # horizontal lines, by name
    log_x: bool = False


def draw_panels(title: str, panels: Sequence[Panel]) -> Figure:
    """Two abreast."""
    across, down = min(len(panels), 2), (len(panels) + 1) // 2
    figure = sheet(3 * down + 0.5)
    figure.suptitle(title)
    for place, panel in enumerate(panels, 1):
        axes = figure.add_subplot(down, across, place, xlabel=panel.x_label, ylabel=panel.y_label)
        drawn = [axes.plot(*zip(*points, strict=True), marker=".")[0] for points in panel.lines.values()]
        for level in panel.levels.values():
            drawn.append(axes.axhline(level, color=f"C{len(drawn)}", linestyle=":"))
        axes.legend(drawn, [*panel.lines, *panel.levels], fontsize=7)
        if panel.log_x:
            axes.set_xscale("log")
            axes.xaxis.set(major_formatter="{x:,g}", minor_formatter="")  # the default needs mathtext, which is off
        else:
            axes.locator_params("x", integer=True)
        axes.grid()
    return figure
