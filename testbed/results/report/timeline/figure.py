"""The timeline for a paper: attacks and faults behind each detector's highest score and its alerts."""

import numpy as np
import polars as pl
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from testbed.plan.truth import QUIET_S
from testbed.results.csv_and_latex import Row
from testbed.results.report.page import AMBER, BLUE, GREEN, GREY, INK, PURPLE, RED, WIDTH, text
from testbed.results.report.record import Record
from testbed.results.report.timeline.scores import ALERTING, LEVELS, Scaled, pool
from testbed.results.report.timeline.service import Curve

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


def draw_timeline(
    record: Record, scaled: list[Scaled], curves: list[Curve], alerts: pl.DataFrame, during: tuple[float, float]
) -> Figure:
    (start, end), window = during, record.truth.window
    unit, seconds = ("h", 3600) if end - start > 7200 else ("min", 60) if end - start > 900 else ("s", 1)
    lanes = len(scaled) + len(curves)
    height = 0.8 + 0.9 * lanes
    figure = Figure(figsize=(1.5 * WIDTH, height))
    axes = figure.add_axes((0.02, 0.45 / height, 0.95, 1 - 0.8 / height), xlabel=f"time ({unit})", yticks=[])
    axes.set(xlim=(start / seconds, end / seconds), ylim=(-lanes, 0))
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
            axes.broken_barh(bars, (-lanes, lanes), linewidth=0, **style)
            keys.append(Patch(label=label, linewidth=0, **style))

    windows = slice(int(start / window), int(end / window) + 1)
    alerts = alerts.filter(pl.col("time_s").is_between(start, end))

    def draw_lane(place: int, title: str, levels: np.ndarray, falls: bool = False) -> tuple[Line2D, np.ndarray]:
        """Returns its line, and the height of each level."""
        heights = 0.03 + 0.75 * np.linspace(float(falls), float(not falls), LEVELS) - place
        heights[0] = np.nan
        highest, step = pool(levels[windows], _POINTS)
        ends = (windows.start + (np.arange(len(highest)) + 1) * step) * window
        axes.text(start / seconds, 0.83 - place, title, color=INK)
        return axes.plot(ends / seconds, heights[highest], color=INK, linewidth=0.6, label="highest score")[0], heights

    for place, curve in enumerate(curves, 1 + len(scaled)):
        draw_lane(place, curve.label, curve.levels, curve.falls)[0].set_color(GREEN)
    for place, (detector, own) in enumerate(zip(record.detectors, scaled, strict=True), 1):
        line, heights = draw_lane(
            place, f"{detector.name} (threshold {text(detector.threshold)})", own.levels.max(axis=0)
        )
        lines = [line]
        lines.append(axes.axhline(heights[ALERTING], color=INK, linestyle="dashed", linewidth=0.5, label="threshold"))
        for false, label, colour in ((False, "alert", BLUE), (True, "false alert", RED)):
            dots = alerts.filter((pl.col("verdict") == "false") == false, detector=detector.name)
            levels = own.levels[dots["agent"].to_numpy(), dots["window"].to_numpy()]
            times = dots["time_s"].to_numpy()
            # Of dots that would lie on each other, the earliest.
            _, apart = np.unique(times // ((end - start) / _POINTS) * LEVELS + levels // 16, return_index=True)
            lines += axes.plot(times[apart] / seconds, heights[levels[apart]], "o", color=colour, ms=2.5, label=label)
    figure.legend(handles=lines + keys, loc="upper right", ncols=7, columnspacing=1, handlelength=1.3)
    return figure
