"""One detector, from its entry in a scenario to a trained and calibrated model."""

import pickle
import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import cloudpickle
import numpy as np

from detector.interface import Arrays, Detector, Episode, TrainingData, prefixed, score_episode, under
from detector.load import Allowance, AllowingForLoad
from detector.peer_filters.learned_graph import LearnedGraph
from detector.peer_filters.organisations import Organisations
from detector.peer_filters.vetting import Vetting
from detector.plugins.adapter import Plugin
from detector.settings import Choice
from detector.window import FEATURES
from notation import InputError, RunError, SettingError
from testbed.config.files import dependencies, identity
from testbed.engine.models import Calibration, Model, use_one_thread
from testbed.plan.seeds import Purpose
from testbed.plan.site import Site
from testbed.system import cache
from testbed.training.calibration import cost
from testbed.training.data_set import DataSet
from testbed.training.saved_models import Recipe, SavedModel, model_files, recipe
from testbed.training.sizing import episode_shape
from testbed.training.thresholds import Calibrator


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
        key, made, plugin = self.key, recipe(self.choice), None  # before the user's files can change
        if not self.choice.entry:
            plugin = Plugin(self.choice.use, self.choice.options(), site.scenario.detectors.training.seed)
            if (declared := dependencies(self.choice, plugin.depends_on())) is None:  # so it may depend on anything
                return self._finish(self._fit(plugin), self.key, made, self._given)
            key = cache.digest(key, declared)

        def make() -> Model:
            stored = self.trained[0] if self.trained else cache.remember(key, lambda: self._fit(plugin))
            return self._finish(stored, self.key, made, self._given)

        live = self._vets, bool(site.deployment.lag), site.scenario.gossip.graph == "learned", site.plan.organisations
        peers, given = (site.peer_group.tolist(), site.placed(name).tolist()), self._given and self._given.threshold
        finished = cache.digest(key, self.calibration.key, live, peers, made[0], given)
        return replace(cache.remember(finished, make), name=name)

    def loaded(self, saved: SavedModel) -> Model:
        site, choice, theirs = self.calibration.site, self.choice, saved.description
        detector = self._built_in() if choice.entry else Plugin(choice.use, choice.options())
        arrays = saved.arrays if saved.same_peers else {}
        try:
            detector.restore(saved.arrays)
            if choice.entry:  # arrays that do not fit together should fail here, and not during the run
                _try_out(detector, arrays, site, choice.label)
        except (KeyError, ValueError, TypeError, IndexError, RuntimeError, InputError) as error:
            problem = f"{saved.folder}: its arrays are not those of {theirs.detector} ({type(error).__name__}: {error})"
            raise SettingError(f"detectors.load.{choice.label}", f"{problem}; get the model again") from None
        calibration = self._given if choice.label in site.scenario.detectors.thresholds else theirs.calibration
        return self._finish(self._stored(detector), theirs.hash, recipe(choice), calibration, arrays)

    @property
    def _given(self) -> Calibration | None:
        threshold = self.calibration.site.scenario.detectors.thresholds.get(self.choice.label, "calibrate")
        return None if threshold == "calibrate" else Calibration(threshold, "given")

    @property
    def _vets(self) -> bool:
        return getattr(self.choice.options(), "vet", False)

    def _built_in(self) -> Detector:
        assert self.choice.entry
        return pkgutil.resolve_name(self.choice.entry.where)(self.choice.options())

    def _fit(self, plugin: Plugin | None) -> bytes:
        choice, train = self.choice, self.train
        settings, placed = train.site.scenario.detectors, train.site.placed(choice.label)
        detector = plugin or self._built_in()
        use_one_thread()
        train = train.needing(detector.needs)

        def evaluate(scores: Sequence[np.ndarray], share: float) -> tuple[float, float]:
            return cost(train.spread(scores, placed), train.truths, share * settings.false_alerts)

        training = TrainingData(
            lambda: train.episodes(placed),
            lambda: self.validation.needing(detector.needs).episodes(placed),
            evaluate,
            settings.window,
            settings.training.seed,
            lambda fraction: train.progress(f"Training {choice.label}", fraction),
            episode_shape(train.site, Purpose.TRAIN)[0] if train.site.source.finite else 1,
        )
        training.progress(0)
        detector.fit(training)
        training.progress(1)
        return self._stored(detector)

    def _stored(self, detector: Detector) -> bytes:
        try:
            return cloudpickle.dumps(detector)
        except (TypeError, pickle.PicklingError) as error:
            problem = f"each host needs a copy, but {error}; keep only data on `self`"
            raise RunError(f"{self.choice.use}: {problem}") from None

    def _finish(
        self, stored: bytes, key: str, made: Recipe, calibration: Calibration | None, saved: Arrays | None = None
    ) -> Model:
        """Adds what belongs to the site that it runs on. The threshold is learnt unless given.

        `saved` is None unless the model was loaded, and then has its arrays if they were learnt for these peers.
        """
        data_set, site, name = self.calibration, self.calibration.site, self.choice.label
        load = Model(name, stored, key, 0, Calibration(0.0, "fixed")).load
        detector, placed = load(), site.placed(name)
        data_set, width = data_set.needing(detector.needs), detector.deployed(site.deployment).width

        hears_reports = bool(detector.width and self.choice.entry and site.peering.spans_organisations)

        def in_graph(inner: Detector) -> Detector:
            if hears_reports:
                members = site.plan.organisations.items()
                return Organisations(inner, {site.plan.names[host]: own for own, hosts in members for host in hosts})
            if not inner.width or site.scenario.gossip.graph != "learned":
                return inner
            names = np.array(site.names)[placed].tolist()
            return LearnedGraph(inner, names, site.plan.subnet[site.agents[placed]], site.training_group[placed])

        vetting, allowance = under("vetting", saved or {}), under("load", saved or {})
        is_log = bool(self.choice.entry) and site.source.finite
        if detector.threshold is not None:
            calibration = calibration or Calibration(detector.threshold, "fixed")
        elif calibration is None or (saved is None and (is_log or detector.parts())):
            # As for hosts that trust all their peers, as they mostly do.
            calibrator = Calibrator(name, detector, in_graph, data_set, self.train.site.scenario.detectors.false_alerts)
            found, measured = calibrator.run(for_load=is_log)
            calibration, allowance = calibration or found, measured.save() if measured else {}
            if not self.choice.entry:  # scoring has moved a user's class on
                detector = load()
        vetted, arrays = detector, detector.save()
        if detector.width and self._vets and not hears_reports:
            vetted = Vetting.restored(detector, vetting) if vetting else Vetting(detector, *data_set.episodes(placed))
            arrays |= prefixed("vetting", vetted.save())
        if isinstance(running := in_graph(vetted), Organisations):
            running.learn_to_vet(data_set.episodes(placed)[0], colleagues=self._vets)
        if allowance:
            running = AllowingForLoad(running, Allowance.restored(allowance))
            arrays |= prefixed("load", allowance)
        files, stored = model_files(site, name, made, key, calibration, arrays), cloudpickle.dumps(running)
        counts = (detector.classes.key, detector.counts) if detector.classes and detector.counts else ("", 0)
        return Model(name, stored, key, width, calibration, files, detector.needs, detector.shares_bytes, counts)


def _try_out(detector: Detector, saved: Arrays, site: Site, name: str) -> None:
    if vetting := under("vetting", saved):
        detector = Vetting.restored(detector, vetting)
    if allowance := under("load", saved):
        detector = AllowingForLoad(detector, Allowance.restored(allowance))
    placed = site.placed(name)
    names, windows = np.array(site.names)[placed].tolist(), np.zeros((placed.sum(), 1, len(FEATURES)), np.float32)
    score_episode(detector, Episode(names, site.peer_group[placed], windows, np.zeros(windows.shape[:2])))
