"""One detector, from its entry in a scenario to a trained and calibrated model."""

import pickle
import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import cloudpickle
import numpy as np

from detector.interface import Detector, TrainingData, score_episode
from detector.peer_filters.learned_graph import LearnedGraph
from detector.peer_filters.vetting import Vetting
from detector.plugins.adapter import Plugin
from detector.settings import Choice
from notation import RunError
from testbed.config.files import identity
from testbed.engine.models import Calibration, Model, use_one_thread
from testbed.system import cache
from testbed.training.calibration import calibrate, cost
from testbed.training.data_set import DataSet


@dataclass
class Trainer:
    choice: Choice
    train: DataSet
    validation: DataSet  # of the site that it learns from
    calibration: DataSet  # of the site that it runs on
    trained: tuple[bytes, str] | None = None  # a stored detector and its hash, which then needs only its threshold

    @cached_property
    def key(self) -> str:
        """Of the trained detector. Vetting comes afterwards."""
        choice, trained_on = self.choice, self.train.site
        if choice.entry:
            source = [choice.entry.where, choice.options().model_dump(exclude={"vet"})]
        else:
            source = identity(choice)
        peers = trained_on.training_group.tolist(), trained_on.placed(choice.label).tolist()
        budget, trained = trained_on.scenario.detectors.false_alerts, self.trained and self.trained[1]
        return cache.digest(self.train.key, source, peers, budget, trained)

    def model(self) -> Model:
        site, name = self.calibration.site, self.choice.label
        if not self.choice.entry:  # a user's class may read files or import modules that no hash here would cover
            return self._calibrate(self._fit())

        def make() -> Model:
            return self._calibrate(self.trained[0] if self.trained else cache.remember(self.key, self._fit))

        live = self._vets, bool(site.deployment.lag), site.scenario.gossip.graph == "learned"
        peers = site.peer_group.tolist(), site.placed(name).tolist()
        return replace(cache.remember(cache.digest(self.key, self.calibration.key, live, peers), make), name=name)

    @property
    def _vets(self) -> bool:
        return getattr(self.choice.options(), "vet", False)

    def _fit(self) -> bytes:
        choice, train = self.choice, self.train
        settings, placed = train.site.scenario.detectors, train.site.placed(choice.label)
        detector: Detector
        if choice.entry:
            detector = pkgutil.resolve_name(choice.entry.where)(choice.options())
        else:
            detector = Plugin(choice.use, choice.options(), settings.training.seed)
        use_one_thread()

        def evaluate(scores: Sequence[np.ndarray], share: float) -> tuple[float, float]:
            return cost(train.spread(scores, placed), train.truths, share * settings.false_alerts)

        training = TrainingData(
            lambda: train.episodes(placed),
            lambda: self.validation.episodes(placed),
            evaluate,
            settings.window,
            settings.training.seed,
            lambda fraction: train.progress(f"Training {choice.label}", fraction),
        )
        training.progress(0)
        detector.fit(training)
        training.progress(1)
        try:
            return cloudpickle.dumps(detector)
        except (TypeError, pickle.PicklingError) as error:
            raise RunError(f"{choice.use}: each host needs a copy, but {error}; keep only data on `self`") from None

    def _calibrate(self, stored: bytes) -> Model:
        data_set, site, name = self.calibration, self.calibration.site, self.choice.label
        model = Model(name, stored, self.key, 0, Calibration(0.0, "fixed"))
        detector, placed = model.load(), site.placed(name)
        model = replace(model, width=detector.deployed(site.deployment).width)
        if detector.threshold is not None:
            return replace(model, calibration=Calibration(detector.threshold, "fixed"))
        [episode], [truth] = data_set.episodes(placed, as_run=True), data_set.truths

        def in_graph(inner: Detector) -> Detector:
            if not inner.width or site.scenario.gossip.graph != "learned":
                return inner
            return LearnedGraph(
                inner, episode.names, site.plan.subnet[site.agents[placed]], site.training_group[placed]
            )

        # The threshold is that of hosts which trust all their peers, as they mostly do.
        vetted = Vetting(detector, data_set.episodes(placed)) if detector.width and self._vets else detector
        stored, trusting = cloudpickle.dumps(in_graph(vetted)), in_graph(detector)
        data_set.progress(f"Calibrating {name}", 0)
        scores = data_set.spread([score_episode(trusting, episode)], placed)
        calibration = calibrate(scores, [truth], self.train.site.scenario.detectors.false_alerts)
        return replace(model, stored=stored, calibration=calibration)
