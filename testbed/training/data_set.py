"""The simulated episodes that detectors learn from and are calibrated on, cached."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from detector.classed_table import WINDOW
from detector.interface import Episode, Traffic
from testbed.engine.observation import gather, observe
from testbed.engine.window_meter import WindowMeter
from testbed.plan.seeds import Purpose, RandomStreams
from testbed.plan.site import Site
from testbed.plan.truth import Truth, find_truth, join
from testbed.plan.workload import Workload
from testbed.system import cache
from testbed.system.progress import Progress
from testbed.training.episodes import make_episode
from testbed.training.sizing import episode_shape

_Observed = tuple[np.ndarray, np.ndarray, Truth]  # windows, and classed flows


@dataclass
class DataSet:
    """A site's episodes for one purpose, simulated when first needed.

    Those for validation are joined into one, so that a detector carries its state through them as in a long run.
    """

    site: Site
    purpose: Purpose
    progress: Progress
    needs: tuple[str, ...] = ()  # of the detector that it is for

    def needing(self, needs: tuple[str, ...]) -> "DataSet":
        """For a detector with those needs. One that has any sees addresses, so the hosts that attack vary."""
        return self if needs == self.needs else replace(self, needs=needs)

    @cached_property
    def key(self) -> str:
        site = self.site
        plain = site.scenario.plain()
        arrays = site.source.arrays() + [array for stream in site.benign + site.attacks for array in stream.arrays()]
        columns = [array[name] if name else array for array in arrays for name in array.dtype.names or [""]]
        recorded = [hashlib.sha256(column.tobytes()).hexdigest() for column in columns]
        shaping = [plain[key] for key in ("topology", "traffic", "attacks")]
        shaping.append([site.plan.backbone.routers, repr(site.plan.backbone.wan)])  # which a file may hold
        shaping.append(site.plan.organisations)  # which streams may name
        shaping.append([stream.kind.model_dump_json() for stream in site.benign + site.attacks])
        shaping += [[(s.host, s.settings.port, s.settings.connections, s.settings.patience) for s in site.listeners]]
        seed, shape = site.scenario.detectors.training.seed, episode_shape(site, self.purpose)
        varied = self.purpose, seed, shape, bool(self.needs)
        return cache.digest(cache.code(), shaping, recorded, site.names, site.window, *varied)

    @cached_property
    def data(self) -> list[_Observed]:
        return cache.remember(self.key, self._simulate)

    @property
    def truths(self) -> list[Truth]:
        return [truth for *_, truth in self.data]

    def episodes(self, placed: np.ndarray, as_run: bool = False) -> list[Episode]:
        """In the peer groups that detectors train on or, `as_run`, in the peer groups that exchange messages."""
        peers = self.site.peer_group if as_run else self.site.training_group
        rows = slice(None) if placed.all() else placed
        names = np.array(self.site.names)[rows].tolist()
        agents, episodes = np.flatnonzero(placed), []
        for number, (windows, classed, truth) in enumerate(self.data):
            traffic = partial(self._traffic, number, placed)
            episodes.append(Episode(names, peers[rows], windows[rows], truth.label[rows], traffic, classed, agents))
        return episodes

    def _traffic(self, number: int, placed: np.ndarray, labelled: bool = False) -> Iterator[list[Traffic]]:
        """That episode's, simulated again window by window."""
        site, agents = self.site, np.flatnonzero(placed).tolist()
        count, windows = episode_shape(site, self.purpose)
        for before, part in enumerate([number] if self.purpose == Purpose.TRAIN else range(count)):
            meter = WindowMeter(site.agent_of, self.needs, labelled, before * windows * site.window)
            for seen in observe(site, *self._planned(part), meter=meter):
                yield [seen.traffic[agent] for agent in agents]

    def _planned(self, number: int) -> tuple[Workload, RandomStreams]:
        workload = make_episode(self.site, self.purpose, number, other_attackers=bool(self.needs))
        return workload, RandomStreams(self.purpose, self.site.scenario.detectors.training.seed, number)

    def spread(self, scores: Sequence[np.ndarray], placed: np.ndarray) -> list[np.ndarray]:
        """Those agents' scores among all the site's."""
        full = np.full((len(scores), len(placed), scores[0].shape[1]), np.nan, np.float32)
        full[:, placed] = scores
        return list(full)

    def _simulate(self) -> list[_Observed]:
        site = self.site
        stage = f"Simulating {'training' if self.purpose == Purpose.TRAIN else 'calibration'} traffic"

        def episode(number: int) -> _Observed:
            workload, randomness = self._planned(number)
            return *gather(observe(site, workload, randomness)), find_truth(site, workload)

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
        windows, classed, truths = zip(*data, strict=True)
        for number, table in enumerate(classed):
            table[:, WINDOW] += number * windows[0].shape[1]
        return [(np.concatenate(windows, axis=1), np.concatenate(classed), join(truths))]
