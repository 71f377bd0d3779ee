"""Scores and alerts against time: a close-up of a few hosts, and a map of the whole run."""

import math

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from testbed.metrics.detection import Scored
from testbed.plan.truth import Truth
from testbed.results.report.page import AMBER, BLUE, GREY, INK, RED, sheet

_HOSTS, _WINDOWS = 10, 120  # of the close-up
_MAP = (100, 450)  # most rows and columns
_STATES = {  # where a pixel of the map holds several, the last one shows
    "nothing": "#f6f8fa",
    "attack, no alert": AMBER,
    "no decision": GREY,
    "alert beside or just after an attack": "#a9cdee",
    "alert": BLUE,
    "false alert": RED,
}


def close_up(truth: Truth, detectors: list[Scored]) -> tuple[list[np.ndarray], slice]:
    """Each detector's agents, and the windows, to show: around the first attack, whatever came of it."""
    windows, first = truth.label.shape[1], next(iter(truth.attacks), None)
    start = max(min(truth.windows_of(first).start - _WINDOWS // 4, windows - _WINDOWS), 0) if first else 0
    during = slice(start, min(start + _WINDOWS, windows))
    alerts = np.sum([(d.scores[:, during] > d.threshold).sum(axis=1) for d in detectors], axis=0)
    order = np.lexsort((-alerts, -(truth.label[:, during] > 0).sum(axis=1)))
    return [np.sort(order[detector.placed[order]][:_HOSTS]) for detector in detectors], during


def draw_scores(truth: Truth, detectors: list[Scored], hosts: list[str]) -> Figure:
    shown, during = close_up(truth, detectors)
    across = 2 if len(detectors) == 4 else min(len(detectors), 3)
    down = math.ceil(len(detectors) / across)
    figure = sheet(down * (0.75 + 0.25 * max(4, *map(len, shown))) + 0.3)
    edges = np.arange(during.start, during.stop + 1) * truth.window
    for place, (detector, agents) in enumerate(zip(detectors, shown, strict=True), 1):
        axes = figure.add_subplot(down, across, place, title=detector.name, xlabel="time (s)")
        scores = detector.scores[agents, during]
        # A flood's scores would flatten all else, so distance from the threshold is compressed.
        excess = np.clip(scores.astype(float) - detector.threshold, -1e30, 1e30)
        known = excess[~np.isnan(excess)]
        excess = np.arcsinh(excess / ((abs(np.percentile(known, 25)) if len(known) else 0) or 1))
        low, high = np.nanmin(excess, initial=-0.5), np.nanmax(excess, initial=0.5)
        rows = np.arange(len(agents))
        heights = rows[:, None] + 0.42 - 0.84 * (excess - low) / (high - low)
        for row, agent in enumerate(agents):
            changes = np.flatnonzero(np.diff(truth.label[agent, during] > 0, prepend=False, append=False))
            spans = [(start, end - start) for start, end in edges[changes].reshape(-1, 2)]
            axes.broken_barh(spans, (row - 0.47, 0.94), color=AMBER, linewidth=0)
        axes.hlines(rows + 0.42 + 0.84 * low / (high - low), edges[0], edges[-1], GREY, "dashed", linewidth=0.6)
        middles, alerts = edges[1:] - truth.window / 2, scores > detector.threshold
        axes.plot(middles, heights.T, color=INK, linewidth=0.7)
        axes.plot(middles[np.nonzero(alerts)[1]], heights[alerts], "o", color=BLUE, markersize=2.2)
        axes.set(xlim=(edges[0], edges[-1]), ylim=(max(len(agents), 4) - 0.5, -0.5))
        axes.set_yticks(rows, [hosts[agent] for agent in agents], size=8)
        repeated = (place - 1) % across and np.array_equal(agents, shown[place - 2])
        axes.tick_params(axis="y", length=0, labelleft=not repeated)
        axes.locator_params(axis="x", nbins=5)
    keys: list[Line2D | Patch] = [
        Line2D([], [], color=INK, linewidth=0.7, label="score"),
        Line2D([], [], color=GREY, linestyle="dashed", label="threshold"),
        Line2D([], [], color=BLUE, linestyle="", marker="o", markersize=4, label="alert"),
    ]
    if truth.attacks:
        keys.append(Patch(color=AMBER, label="under attack"))
    figure.legend(handles=keys, loc="outside upper right", ncols=len(keys))
    return figure


def draw_alerts(truth: Truth, detectors: list[Scored], hosts: list[str]) -> Figure:
    figure = sheet(0.7 + len(detectors) * (1.15 if len(hosts) <= _HOSTS else 1.6))
    seconds = truth.label.shape[1] * truth.window
    unit, length = (
        ("h", seconds / 3600) if seconds > 7200 else ("min", seconds / 60) if seconds > 600 else ("s", seconds)
    )
    colours, seen = ListedColormap(list(_STATES.values())), set()
    for axes, detector in zip(
        figure.subplots(len(detectors), sharex=True, squeeze=False)[:, 0], detectors, strict=True
    ):
        agents = np.flatnonzero(detector.placed)
        scores, label = detector.scores[agents], truth.label[agents]
        alerts = scores > detector.threshold
        cases = [label > 0, np.isnan(scores), alerts, alerts & (label != 0), alerts & truth.quiet()]
        state: np.ndarray = np.zeros(scores.shape, np.int8)
        for number, case in enumerate(cases, 1):
            state[case] = number
        for axis, (size, most) in enumerate(zip(state.shape, _MAP, strict=True)):
            state = np.maximum.reduceat(state, np.arange(min(size, most)) * size // min(size, most), axis)
        seen |= set(np.unique(state).tolist())
        extent = (0, length, len(agents) - 0.5, -0.5)
        axes.imshow(
            state, colours, vmin=-0.5, vmax=len(_STATES) - 0.5, extent=extent, aspect="auto", interpolation="none"
        )
        ticks = np.unique(np.linspace(0, len(agents) - 1, 6).round().astype(int))
        axes.set_yticks(ticks, [hosts[agent] for agent in agents[ticks]], size=8)
        axes.set_title(detector.name)
    axes.set_xlabel(f"time ({unit})")
    keys = [Patch(color=colour, label=name) for n, (name, colour) in enumerate(_STATES.items()) if n in seen]
    figure.legend(handles=keys, loc="outside upper right", ncols=len(keys))
    return figure
