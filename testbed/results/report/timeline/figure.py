"""The timeline for a paper: attacks and faults behind each detector's highest score and its alerts."""

import numpy as np
import polars as pl
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from testbed.plan.truth import QUIET_S
from testbed.results.csv_and_latex import Row
from testbed.results.report.page import AMBER, BLUE, GREY, INK, PURPLE, RED, WIDTH, text
from testbed.results.report.record import Record
from testbed.results.report.timeline.scores import ALERTING, LEVELS, Scaled, pool

_POINTS = 800  # of a line
_CLOSE_WINDOWS = 60  # on either side of an alert


def close_up(record: Record, alerts: pl.DataFrame) -> tuple[float, float] | None:
    """Around the first scored attack on which an alert began, or else the first attack, or else the first alert."""
    attacks, true = record.scorer.truth.attacks, alerts.filter(verdict="true")["time_s"]
    margin = _CLOSE_WINDOWS * record.truth.window
    if len(true):
        start, end = true[0] - margin, true[0] + margin
    elif attacks:
        start, end = attacks[0].start - QUIET_S, attacks[0].end + QUIET_S
    elif len(alerts):
        start, end = alerts["time_s"][0] - margin, alerts["time_s"][0] + margin
    else:
        return None
    return max(start, 0), min(end, record.duration + record.truth.window)


def draw_timeline(record: Record, scaled: list[Scaled], alerts: pl.DataFrame, during: tuple[float, float]) -> Figure:
    (start, end), window = during, record.truth.window
    unit, seconds = ("h", 3600) if end - start > 7200 else ("min", 60) if end - start > 900 else ("s", 1)
    height = 0.8 + 0.9 * len(scaled)
    figure = Figure(figsize=(1.5 * WIDTH, height))
    axes = figure.add_axes((0.02, 0.45 / height, 0.95, 1 - 0.8 / height), xlabel=f"time ({unit})", yticks=[])
    axes.set(xlim=(start / seconds, end / seconds), ylim=(-len(scaled), 0))
    axes.spines["left"].set_visible(False)
    attacks = [(span.start, span.end) for span in record.truth.attacks]
    faults = [(fault["at_s"], fault["until_s"] or record.duration) for fault in record.metrics["faults"]]
    shaded: dict[str, tuple[list[tuple[float, float]], Row]] = {
        "warm-up": ([(0, record.scenario.warm_up)], {"facecolor": GREY, "alpha": 0.3}),
        "attack": (attacks, {"facecolor": AMBER}),
        "fault": (faults, {"facecolor": PURPLE, "alpha": 0.2}),
    }
    keys: list[Line2D | Patch] = []
    for label, (spans, style) in shaded.items():
        if bars := [(a / seconds, (b - a) / seconds) for a, b in spans if a < end and b > start]:
            axes.broken_barh(bars, (-len(scaled), len(scaled)), linewidth=0, **style)
            keys.append(Patch(label=label, linewidth=0, **style))

    windows = slice(int(start / window), int(end / window) + 1)
    alerts = alerts.filter(pl.col("time_s").is_between(start, end))
    for place, (detector, own) in enumerate(zip(record.detectors, scaled, strict=True), 1):
        heights = 0.03 + 0.75 * np.arange(LEVELS) / LEVELS - place  # by level
        heights[0] = np.nan
        highest, step = pool(own.levels[:, windows].max(axis=0), _POINTS)
        ends = (windows.start + (np.arange(len(highest)) + 1) * step) * window
        lines = axes.plot(ends / seconds, heights[highest], color=INK, linewidth=0.6, label="highest score")
        lines.append(axes.axhline(heights[ALERTING], color=INK, linestyle="dashed", linewidth=0.5, label="threshold"))
        for false, label, colour in ((False, "alert", BLUE), (True, "false alert", RED)):
            dots = alerts.filter((pl.col("verdict") == "false") == false, detector=detector.name)
            levels = own.levels[dots["agent"].to_numpy(), dots["window"].to_numpy()]
            lines += axes.plot(dots["time_s"] / seconds, heights[levels], "o", color=colour, ms=2.5, label=label)
        title = f"{detector.name} (threshold {text(detector.threshold)})"
        axes.text(start / seconds, 0.83 - place, title, color=INK)
    figure.legend(handles=lines + keys, loc="upper right", ncols=7, columnspacing=1, handlelength=1.3)
    return figure
