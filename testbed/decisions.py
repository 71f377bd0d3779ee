"""Detectors' scores from recorded windows and who heard whom: the simulator's last step, and all of `score`."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from detector.interface import ROUND, score_circle
from testbed.analyst import Analyst, judged
from testbed.lies import Lies
from testbed.models import Model, Progress
from testbed.outcome import from_masks
from testbed.site import Site
from testbed.truth import Truth

_BLOCK = 1000  # windows


def score_recording(
    site: Site,
    models: Sequence[Model],
    windows: np.ndarray,
    heard: np.ndarray,
    truth: Truth,
    lies: Lies | None,
    progress: Progress,
) -> tuple[dict[str, np.ndarray], dict[str, dict[str, Any]]]:
    """By detector: (agents, windows) scores, and each host's opinions at the end."""
    scores, opinions, analyst = {}, {}, Analyst(site, truth)
    for model in models:
        scores[model.name], opinions[model.name] = _score(site, model, windows, heard, analyst, lies, progress)
    return scores, opinions


def _score(
    site: Site,
    model: Model,
    windows: np.ndarray,
    heard: np.ndarray,
    analyst: Analyst,
    lies: Lies | None,
    progress: Progress,
) -> tuple[np.ndarray, dict[str, Any]]:
    """A stopped detector forgets all."""
    detector = model.deploy(site.deployment)
    opinions: dict[str, Any] = {}
    scores, running = np.full(heard.shape, np.nan, np.float32), ~np.isnan(windows[..., 0])
    counted = running & site.counted[:, : heard.shape[1]]
    for members in site.circles:
        places = np.flatnonzero(site.placement[model.name][members])
        agents = places + members.start
        if not len(agents):
            continue
        names, up = [site.names[agent] for agent in agents], running[agents]
        state, restarts, length = detector.start(names), up[:, 1:] & ~up[:, :-1], up.shape[1]
        cuts = {*range(0, length, ROUND if detector.teachable else _BLOCK), length}
        for first, last in itertools.pairwise(sorted(cuts.union((np.flatnonzero(restarts.any(axis=0)) + 1).tolist()))):
            if first and (fresh := restarts[:, first - 1]).any():
                state[fresh] = detector.start(np.array(names)[fresh].tolist())
            cells, own = np.s_[agents, first:last], np.eye(len(places), dtype=bool)[:, None]
            seen = np.nan_to_num(lies.told(windows[cells], cells) if lies else windows[cells])
            masks = from_masks(heard[cells], len(members))[..., places] | own
            scores[cells] = np.where(counted[cells], score_circle(detector, names, seen, masks, state), np.nan)
            if detector.teachable and (due := judged(site, last)):
                detector.advise(analyst.verdicts(agents, due, scores[agents, due] > model.threshold), state)
            progress(f"Scoring with {model.name}", (members.start + len(members) * last / length) / len(running))
        opinions |= dict(zip(names, detector.opinions(names, state), strict=True))
    return scores, opinions
