"""The plain charts. Each draws rows that the page also saves as a table."""

import textwrap
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from notation import printable
from testbed.results.csv_and_latex import Row
from testbed.results.report.page import BLUE, GREY, INK, RED, sheet

_PARTS = {"link": ("link delay", BLUE), "timer": ("timer wait", GREY), "cpu": ("CPU wait", RED)}
_MARKERS = "osD^vPX"  # so that lines differ in print too
_ACROSS = 64  # characters in a line of a figure
TIME, CAUGHT, FALSE_ALERTS = "mean time to detect (s)", "caught (%)", "false alerts an hour"
_KEYS = {TIME: ("time_to_detect_s", "time_to_detect_interval")}
_KEYS[FALSE_ALERTS] = ("false_alerts_per_hour", "false_alerts_interval")


def _add_legend(figure: Figure, keys: Sequence[Artist], labels: Sequence[str]) -> None:
    """Above the axes. The figure grows to hold it."""
    columns = max(_ACROSS // (4 + max(map(len, labels))), 1)
    figure.set_figheight(figure.get_figheight() + 0.19 * -(-len(labels) // columns))
    figure.legend(keys, labels, loc="outside upper center", ncols=columns, columnspacing=1, handlelength=1.2)


def _measured(measure: str, results: Sequence[Row]) -> tuple[np.ndarray, np.ndarray]:
    """The values, and the (2, results) ends of their intervals. NaN is none."""
    if measure == CAUGHT:
        shares = [100 * result["caught"] / result["attacks"] if result.get("attacks") else None for result in results]
        return np.array(shares, float), np.full((2, len(results)), np.nan)
    key, interval = _KEYS[measure]
    ends = [result.get(interval) or (np.nan, np.nan) for result in results]
    return np.array([result.get(key) for result in results], float), np.array(ends).reshape(-1, 2).T


def _plot_measure(
    axes: Axes, measure: str, places: Sequence[float], results: Sequence[Row], style: int, across: bool = False
) -> Artist:
    """One detector's results, with their intervals. The measure runs up the axes, or else across them."""
    values, (low, high) = _measured(measure, results)
    thickness = 1.5 if across else max(4 - style, 1)  # where intervals lie on each other, all stay visible
    (axes.hlines if across else axes.vlines)(places, low, high, f"C{style}", linewidth=thickness, alpha=0.5)
    x, y = (values, places) if across else (places, values)
    return axes.plot(x, y, _MARKERS[style % len(_MARKERS)], color=f"C{style}", markersize=4, clip_on=False)[0]


def _limits(measure: str, groups: Sequence[Row]) -> tuple[float, float]:
    """An interval from a few runs can be so wide that it would flatten the means. It then runs off the axes."""
    if measure == CAUGHT:
        return 0, 103
    values, ends = _measured(measure, [result for detectors in groups for result in detectors.values()])
    highest = np.nanmax(values, initial=0)
    return 0, 1.05 * min(np.nanmax(ends, initial=highest), 3 * highest or np.inf) or 1


def _wrapped(words: str, width: int) -> str:
    """A control character in a recording's label would make the SVG unreadable."""
    return textwrap.fill(printable(words), width)


def add_setting(figure: Figure, setting: str) -> Figure:
    """Under the axes, so that its PDF says which setting it is of."""
    if setting := _wrapped(setting, _ACROSS - 4):
        figure.set_figheight(figure.get_figheight() + 0.18 * (1 + setting.count("\n")))
        figure.supxlabel(setting, size="medium")
    return figure


def _detectors(groups: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for detectors in groups for name in detectors))


def draw_shares(rows: list[Row]) -> Figure:
    figure = sheet(2.1)
    axes = figure.add_subplot(ylabel="share of flows")
    edges = np.arange(len(rows) + 1) - 0.5
    top, attack = (np.array([row[key] / row["total"] for row in rows]) for key in ("flows", "attack_flows"))
    axes.stairs(top - attack, edges, fill=True, color=BLUE, label="other flows")
    if attack.any():
        axes.stairs(top, edges, baseline=top - attack, fill=True, color=RED, label="attack")
    if len(rows) <= 60:
        axes.vlines(edges, 0, top.max(), "white", linewidth=70 / len(rows) ** 1.2)
    axes.stairs(
        [row["even_share"] for row in rows],
        edges,
        baseline=None,
        color=INK,
        linestyle="dashed",
        linewidth=0.8,
        label="even share",
    )
    fit = max((_ACROSS - 10) // (2 + max(len(row["host"]) for row in rows)), 1)  # labels across the axes
    ticks = range(0, len(rows), -(-len(rows) // fit))
    axes.set_xticks(ticks, [rows[tick]["host"] for tick in ticks])
    axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    axes.margins(x=0.01)
    _add_legend(figure, *axes.get_legend_handles_labels())
    return figure


def draw_trade_off(rows: list[Row], budget: float) -> Figure:
    figure = sheet(2.8)
    axes = figure.add_subplot(xlabel=FALSE_ALERTS, ylabel=TIME)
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
    _add_legend(figure, keys, [*names, "budget"])
    return figure


def draw_latency(rows: list[Row]) -> Figure:
    figure = sheet(1.5)
    axes = figure.add_subplot(xlabel="milliseconds")
    names, left = [textwrap.fill(row["what"], 14) for row in rows], np.zeros(len(rows))
    for part, (label, colour) in _PARTS.items():
        widths = [row[f"{part}_ms"] for row in rows]
        axes.barh(names, widths, 0.55, left, color=colour, label=label)
        left = left + widths
    for key, label, marker in (("p50_ms", "median", "o"), ("p99_ms", "99th percentile", "D")):
        axes.plot([row[key] for row in rows], names, marker, color=INK, mfc="white", markersize=5, label=label)
    axes.set_xlim(0, 1.05 * max(*left, *(row["p99_ms"] for row in rows)) or 1)
    axes.invert_yaxis()
    _add_legend(figure, *axes.get_legend_handles_labels())
    return figure


def draw_comparison(groups: Mapping[str, Row], measures: Sequence[str] = (TIME, FALSE_ALERTS)) -> Figure:
    """`groups` has the detectors of each setting or attack, by its label, which is written out above them."""
    names, labels = _detectors([*groups.values()]), [_wrapped(label, _ACROSS - 4) for label in groups]
    rows = 0.08 * len(names)  # inches, as are the other heights
    heights = np.array([0.16 * (1 + label.count("\n")) + rows + 0.12 for label in labels])
    bottoms = heights.cumsum()
    figure = sheet(0.55 + bottoms[-1])
    panels = figure.subplots(1, len(measures), sharey=True)
    for axes, measure in zip(panels, measures, strict=True):
        keys = []
        for place, name in enumerate(names):
            results, y = (
                [detectors.get(name, {}) for detectors in groups.values()],
                bottoms - rows + 0.08 * place - 0.02,
            )
            keys.append(_plot_measure(axes, measure, y, results, place, across=True))
        axes.set(xlabel=measure, xlim=_limits(measure, [*groups.values()]), ylim=(bottoms[-1], 0), yticks=[])
        axes.hlines(bottoms, 0, 1, GREY, linewidth=0.6, transform=axes.get_yaxis_transform())
        axes.grid(axis="x")
    behind = {"facecolor": "white", "linewidth": 0, "pad": 1}
    for label, top in zip(labels, bottoms - heights + 0.04, strict=True):
        figure.text(0, top, label, va="top", bbox=behind, transform=panels[0].get_yaxis_transform(), in_layout=False)
    _add_legend(figure, keys, names)
    return figure


def draw_curves(key: str, points: Sequence[tuple[float, str, Row]]) -> Figure:
    """`points` has each value of the key, in order: as a number, as it was written, and with its detectors."""
    x, labels, groups = zip(*points, strict=True)
    names, figure = _detectors(groups), sheet(4.6)
    panels = figure.subplots(3, sharex=True, height_ratios=(2, 1, 1.6))
    for axes, measure in zip(panels, (TIME, CAUGHT, FALSE_ALERTS), strict=True):
        keys = [_plot_measure(axes, measure, x, [g.get(name, {}) for g in groups], n) for n, name in enumerate(names)]
        for line in keys:
            line.set(linestyle="solid", linewidth=1.2)
        axes.set(ylabel=measure, ylim=_limits(measure, groups))
        axes.grid()
    logarithmic = x[0] > 0 and x[-1] / x[0] >= 8
    along = np.log(x) if logarithmic else np.array(x)
    room, ticks = np.ptp(along) * (2 + max(map(len, labels))) / (_ACROSS - 12), [0]
    for place in range(1, len(x)):
        if along[place] - along[ticks[-1]] >= room:
            ticks.append(place)
    axes.set(xscale="log" if logarithmic else "linear", xlabel=textwrap.fill(key, _ACROSS - 12))
    axes.set_xticks([x[tick] for tick in ticks], [labels[tick] for tick in ticks])
    axes.minorticks_off()
    _add_legend(figure, keys, names)
    return figure


def draw_gossip_cost(groups: Sequence[Row]) -> Figure:
    """`groups` has the detectors of each setting."""
    names, figure, keys = _detectors(groups), sheet(2.8), []
    axes = figure.add_subplot(xlabel="gossip, bytes a second from each host", ylabel=TIME)
    for place, name in enumerate(names):
        results = [detectors[name] for detectors in groups if detectors.get(name)]
        keys.append(_plot_measure(axes, TIME, [r["gossip"]["bytes_per_agent_s"] for r in results], results, place))
    axes.set(ylim=_limits(TIME, groups))
    axes.grid()
    _add_legend(figure, keys, names)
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
    _add_legend(figure, *axes.get_legend_handles_labels())
    return figure


class Panel(NamedTuple):
    x_label: str
    y_label: str
    lines: Mapping[str, Sequence[tuple[float, float]]]  # the points of each, by name
    levels: Mapping[str, float] = {}  # horizontal lines, by name
    log_x: bool = False


def draw_panels(title: str, panels: Sequence[Panel]) -> Figure:
    """One under the other."""
    title = "\n".join(textwrap.fill(line, _ACROSS) for line in title.splitlines())
    figure = sheet(3 * len(panels) + 0.16 * (2 + title.count("\n")))
    figure.suptitle(title)
    for place, panel in enumerate(panels, 1):
        axes = figure.add_subplot(len(panels), 1, place, xlabel=panel.x_label, ylabel=panel.y_label)
        drawn = [axes.plot(*zip(*points, strict=True), marker=".")[0] for points in panel.lines.values()]
        for level in panel.levels.values():
            drawn.append(axes.axhline(level, color=f"C{len(drawn)}", linestyle=":"))
        axes.legend(drawn, [*panel.lines, *panel.levels])
        if panel.log_x:
            axes.set_xscale("log")
            axes.xaxis.set(major_formatter="{x:,g}", minor_formatter="")  # the default needs mathtext, which is off
        else:
            axes.locator_params("x", integer=True)
        axes.grid()
    return figure
