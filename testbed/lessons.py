"""The simulated episodes that detectors learn from and are calibrated on, cached."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from detector.interface import Episode
from testbed import cache
from testbed.observation import observe
from testbed.seeds import Dice, Purpose
from testbed.site import Site
from testbed.syllabus import episode_shape
from testbed.truth import Truth, find_truth, join
from testbed.variation import make_episode
from testbed.view import Progress


@dataclass
class Lessons:
    """A site's episodes for one purpose, simulated when first needed.

    Those for validation are joined into one, so that a detector carries its state through them as in a long run.
    """

    site: Site
    purpose: Purpose
    progress: Progress

    @cached_property
    def key(self) -> str:
        site = self.site
        plain = site.scenario.plain()
        arrays = site.source.arrays()
        recorded = [hashlib.sha256(a[name].tobytes()).hexdigest() for a in arrays for name in a.dtype.names or ()]
        shaping = [plain[key] for key in ("topology", "traffic", "attacks")]
        seed, shape = site.scenario.detectors.training.seed, episode_shape(site, self.purpose)
        return cache.digest(cache.code(), shaping, recorded, site.names, site.window, self.purpose, seed, shape)

    @cached_property
    def data(self) -> list[tuple[np.ndarray, Truth]]:
        return cache.remember(self.key, self._simulate)

    @property
    def truths(self) -> list[Truth]:
        return [truth for _, truth in self.data]

    def episodes(self, placed: np.ndarray, as_run: bool = False) -> list[Episode]:
        """In the cliques that detectors train on or, `as_run`, in the circles that exchange messages."""
        peers = self.site.circle if as_run else self.site.cliques
        rows = slice(None) if placed.all() else placed
        names = np.array(self.site.names)[rows].tolist()
        return [Episode(names, peers[rows], windows[rows], truth.label[rows]) for windows, truth in self.data]

    def spread(self, scores: Sequence[np.ndarray], placed: np.ndarray) -> list[np.ndarray]:
        """Those agents' scores among all the site's."""
        full = np.full((len(scores), len(placed), scores[0].shape[1]), np.nan, np.float32)
        full[:, placed] = scores
        return list(full)

    def _simulate(self) -> list[tuple[np.ndarray, Truth]]:
        site = self.site
        stage = f"Simulating {'training' if self.purpose == Purpose.TRAIN else 'calibration'} traffic"

        def episode(number: int) -> tuple[np.ndarray, Truth]:
            workload = make_episode(site, self.purpose, number)
            dice = Dice(self.purpose, site.scenario.detectors.training.seed, number)
            return np.stack([seen.windows for seen in observe(site, workload, dice)], axis=1), find_truth(
                site, workload
            )

        count, data = episode_shape(site, self.purpose)[0], []
        self.progress(stage, 0)
        threads = ThreadPoolExecutor(min(os.cpu_count() or 1, 4))  # the kernels release the GIL
        try:
            for result in threads.map(episode, range(count)):
                data.append(result)
                self.progress(stage, len(data) / count)
        finally:
            threads.shutdown(cancel_futures=True)
        if self.purpose == Purpose.TRAIN:
            return data
        return [(np.concatenate([windows for windows, _ in data], axis=1), join([truth for _, truth in data]))]
