"""A trained detector's threshold on the site where it runs: which data it is scored on, and what else that sets."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from detector.interface import Detector, score_episode
from detector.load import Allowance
from testbed.engine.models import Calibration
from testbed.plan.seeds import Purpose, RandomStreams
from testbed.system import cache
from testbed.training.calibration import calibrate, calibrate_on_recording, part_offsets
from testbed.training.data_set import DataSet
from testbed.training.episodes import busier
from testbed.training.sizing import can_be_busier, episode_shape

_COPIES = 2  # of a log's benign flows, on top of it


class _BusierDataSet(DataSet):
    @cached_property
    def key(self) -> str:
        return cache.digest(super().key, _COPIES)


@dataclass
class Calibrator:
    name: str
    detector: Detector
    in_graph: Callable[[Detector], Detector]
    validation: DataSet
    budget: float

    def run(self, for_load: bool) -> tuple[Calibration, Allowance | None]:
        """A detector of several parts is aligned too. `for_load` asks for an allowance, which only a log can give."""
        site = self.validation.site
        if site.source.finite:
            whole = replace(self.validation, purpose=Purpose.CALIBRATE)
            scores, unseen_from = self._aligned_scores(whole), episode_shape(site, Purpose.TRAIN)[1]
            allowance = self._allowance(whole, scores) if for_load and can_be_busier(site, _COPIES) else None
            scores -= self._allowed(allowance, whole) if allowance else 0
            if calibration := calibrate_on_recording(scores, whole.truths[0], self.budget, unseen_from):
                return calibration, allowance
        return calibrate([self._aligned_scores(self.validation)], self.validation.truths, self.budget), None

    @property
    def _placed(self) -> np.ndarray:
        return self.validation.site.placed(self.name)

    def _scores(self, detector: Detector, data_set: DataSet) -> np.ndarray:
        [episode] = data_set.episodes(self._placed, as_run=True)
        data_set.progress(f"Calibrating {self.name}", 0)
        return data_set.spread([score_episode(self.in_graph(detector), episode)], self._placed)[0]

    def _aligned_scores(self, data_set: DataSet) -> np.ndarray:
        if not (parts := self.detector.parts()):
            return self._scores(self.detector, data_set)
        scores = [self._scores(part, data_set) for part, _ in parts]
        offsets = part_offsets(scores, data_set.truths[0], [self.budget * share for _, share in parts])
        self.detector.align(offsets)
        return np.max([own + np.float32(offset) for own, offset in zip(scores, offsets, strict=True)], axis=0)

    def _allowance(self, whole: DataSet, scores: np.ndarray) -> Allowance | None:
        """From how much higher the threshold would be if the log were busier."""
        if (usual := calibrate([scores], whole.truths, self.budget)).method != "budget":
            return None
        site = whole.site
        rng = RandomStreams(Purpose.CALIBRATE, site.scenario.detectors.training.seed)("copies")
        busy = _BusierDataSet(busier(site, Purpose.CALIBRATE, _COPIES, rng), Purpose.CALIBRATE, whole.progress)
        rise = calibrate([self._scores(self.detector, busy)], busy.truths, self.budget).threshold - usual.threshold
        return Allowance.measured(whole.episodes(self._placed)[0], rise / np.log(1 + _COPIES)) if rise > 0 else None

    def _allowed(self, allowance: Allowance, data_set: DataSet) -> np.ndarray:
        [episode] = data_set.episodes(self._placed)
        amounts = allowance(episode.names, episode.windows, np.ones(len(episode.names)))
        return data_set.spread([amounts], self._placed)[0]
