"""Scores as one byte each, on a scale that is compressed far from the threshold, for the timeline and its PDFs."""

from typing import NamedTuple

import numpy as np

from testbed.metrics.detection import Scored

LEVELS, ALERTING = 256, 128  # level 0 is no decision, and from ALERTING on a score is over the threshold
_SAMPLE = 100_000  # scores that set the scale


class Scaled(NamedTuple):
    levels: np.ndarray  # (agents, windows)
    values: np.ndarray  # by level: about the score that it stands for


def scale_scores(detector: Scored) -> Scaled:
    """On a linear scale, a flood's scores would flatten all else."""
    excess = np.clip(detector.scores - np.float32(detector.threshold), -1e30, 1e30)
    known = excess[~np.isnan(excess)]
    unit = 1.0
    if len(known):
        unit = abs(float(np.percentile(known[:: 1 + len(known) // _SAMPLE], 25))) or unit
    height = np.arcsinh(excess / np.float32(max(unit, 1e-8)))
    low, high = np.nanmin(height, initial=0) or -1, np.nanmax(height, initial=0) or 1
    below, above = ALERTING - 1 - height / low * (ALERTING - 2), ALERTING + height / high * (LEVELS - 1 - ALERTING)
    levels = np.nan_to_num(np.where(detector.scores > detector.threshold, above, below)).round().astype(np.uint8)
    heights = np.interp(np.arange(LEVELS), [1, ALERTING - 1, ALERTING, LEVELS - 1], [low, 0, 0, high])
    return Scaled(levels, detector.threshold + max(unit, 1e-8) * np.sinh(heights))


def pool(levels: np.ndarray, most: int) -> tuple[np.ndarray, int]:
    """At most that many columns, each the highest of some windows, so that no alert is lost; and of how many."""
    step = -(-levels.shape[-1] // max(most, 1))
    if step == 1:
        return levels, step
    return np.maximum.reduceat(levels, np.arange(0, levels.shape[-1], step), axis=-1), step
