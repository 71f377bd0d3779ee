"""Detectors made ready for a run: trained on first use, calibrated to the budget, and cached."""

import hashlib
import os
import pickle
import pkgutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import cloudpickle
import numpy as np

from detector.interface import Course, Detector, Episode, score_episode
from detector.kinship import Kinship
from detector.plugin import Plugin
from detector.settings import Choice
from detector.trust import Trust
from notation import RunError
from testbed import cache, scoring
from testbed.federation import Federations
from testbed.lies import Lies, make_lies
from testbed.models import FIXED_RULE, Model, Progress, use_one_thread
from testbed.simulate import observe
from testbed.site import Site
from testbed.syllabus import TRAIN, VALIDATE, episode_shape, training_site
from testbed.truth import Truth, find_truth
from testbed.variation import make_episode
from testbed.workload import Dice

_DATA_CODE = (
    *(f"topology/{name}.py" for name in ("plan", "lanes", "transit")),
    *(f"traffic/{name}.py" for name in ("flows", "kinds", "generate", "schedule", "meter")),
    *(f"detector/{name}.py" for name in ("window", "features")),
    *(f"testbed/{name}.py" for name in ("syllabus", "variation", "workload", "truth")),
)
_MODEL_CODE = ("detector/*.py", "testbed/scoring.py", "testbed/training.py", "testbed/models.py")


@dataclass
class Lessons:
    """A site's episodes for one purpose, simulated when first needed."""

    site: Site
    purpose: int
    progress: Progress

    @cached_property
    def key(self) -> str:
        site, playlist = self.site, self.site.playlist
        plain = site.scenario.plain()
        arrays = [a for a in (playlist.flows, playlist.script) if a is not None] if playlist else []
        recorded = [hashlib.sha256(a[name].tobytes()).hexdigest() for a in arrays for name in a.dtype.names or ()]
        shaping = [plain[key] for key in ("topology", "traffic", "attacks")]
        seed, shape = site.scenario.detectors.training.seed, episode_shape(site, self.purpose)
        return cache.digest(
            cache.code(*_DATA_CODE), shaping, recorded, site.names, site.window, self.purpose, seed, shape
        )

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
        stage = f"Simulating {'training' if self.purpose == TRAIN else 'calibration'} traffic"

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
        return data


def prepare(site: Site, progress: Progress, federations: Federations | None = None) -> tuple[list[Model], list[str]]:
    """The models of the scenario's detectors, and notes on federations and on what cannot learn from this data."""
    notes, site = _feedback_notes(site), site.foreseen
    school, federations = training_site(site), federations or Federations()
    federations.check(school)
    train, validation = Lessons(school, TRAIN, progress), Lessons(school, VALIDATE, progress)
    calibration = validation if school is site else Lessons(site, VALIDATE, progress)
    cache.share(site.scenario.sure_to_be_cached(), lambda choice: _model(choice, train, validation, calibration))
    models = []
    for choice in site.scenario.detectors.run:
        if choice.entry and choice.entry.needs_labels and (lack := _lack(train)):
            notes.append(f"{choice.label} is left out: the part of the recording for learning has no {lack}.")
        elif choice.use != "federated":
            models.append(_model(choice, train, validation, calibration))
        elif trained := federations.train(choice, train):
            models.append(_model(choice, train, validation, calibration, trained))
        else:
            notes.append(f"{choice.label} is left out of the traffic run: it classifies flow records, not windows.")
    if len(models) < len(site.scenario.detectors.run) and not any(model.calibration != FIXED_RULE for model in models):
        label_free = [Choice(use="cusum"), Choice(use="autoencoder")]
        for placement in (site.placement, school.placement):
            placement |= dict.fromkeys((choice.label for choice in label_free), next(iter(placement.values())))
        models += [_model(choice, train, validation, calibration) for choice in label_free]
        notes.append("cusum and autoencoder, which need no labels, run instead.")
    return models, notes + federations.notes()


def prepare_lies(site: Site, truth: Truth, progress: Progress) -> Lies | None:
    if not any(fault.poison for fault in site.scenario.faults):
        return None
    return make_lies(site, truth, Lessons(site.foreseen, VALIDATE, progress).episodes(np.ones(len(site.agents), bool)))


def _feedback_notes(site: Site) -> list[str]:
    oracle = site.scenario.detectors.feedback == "oracle"
    return ["Not deployable: an oracle told the learning detectors the true label of every window."] * oracle


def _lack(train: Lessons) -> str | None:
    """What keeps a detector that needs labels from learning."""
    if train.site.playlist and not any((truth.label > 0).any() for truth in train.truths):
        return "labelled attack"
    if train.site.playlist and not any((truth.label == 0).any() for truth in train.truths):
        return "traffic known to be benign"
    return None


def _model(
    choice: Choice, train: Lessons, validation: Lessons, calibration: Lessons, trained: tuple[bytes, str] | None = None
) -> Model:
    """`trained` is a stored detector and its hash, which then needs only its threshold."""
    settings, placed = train.site.scenario.detectors, train.site.placement[choice.label]
    options = choice.options().model_dump() if choice.entry else choice.options()
    vet, site = bool(choice.entry) and options.pop("vet", False), calibration.site
    source = (
        choice.entry.where if choice.entry else [choice.use, Path(choice.use.rpartition(":")[0]).read_bytes().hex()]
    )
    peers = train.site.cliques.tolist(), placed.tolist()
    key = cache.digest(cache.code(*_MODEL_CODE), train.key, source, options, peers, settings.false_alerts)
    key = cache.digest(key, trained[1]) if trained else key

    def fit() -> bytes:
        detector: Detector
        if choice.entry:
            detector = pkgutil.resolve_name(choice.entry.where)(choice.options())
        else:
            detector = Plugin(choice.use, options)
        use_one_thread()
        course = Course(
            lambda: train.episodes(placed),
            lambda: validation.episodes(placed),
            lambda scores, share: scoring.cost(
                train.spread(scores, placed), train.truths, share * settings.false_alerts
            ),
            settings.window,
            settings.training.seed,
            lambda fraction: train.progress(f"Training {choice.label}", fraction),
        )
        course.progress(0)
        detector.fit(course)
        course.progress(1)
        try:
            return cloudpickle.dumps(detector)
        except (TypeError, pickle.PicklingError) as error:
            raise RunError(f"{choice.use}: each host needs a copy, but {error}; keep only data on `self`") from None

    def calibrate(stored: Callable[[], bytes]) -> Model:
        model = Model(choice.label, stored(), key, 0, 0.0, FIXED_RULE)
        detector, here = model.load(), site.placement[choice.label]
        model = replace(model, width=detector.deployed(site.deployment).width)
        if detector.threshold is not None:
            return replace(model, threshold=detector.threshold)
        scores, episodes = [], calibration.episodes(here, as_run=True)

        def in_graph(inner: Detector) -> Detector:
            if not inner.width or site.scenario.gossip.graph != "learned":
                return inner
            return Kinship(inner, episodes[0].names, site.plan.subnet[site.agents[here]], site.cliques[here])

        # The threshold is that of hosts which trust all their peers, as they mostly do.
        vetted = Trust(detector, calibration.episodes(here)) if detector.width and vet else detector
        model, detector = replace(model, stored=cloudpickle.dumps(in_graph(vetted))), in_graph(detector)
        for episode in episodes:
            scores.append(score_episode(detector, episode))
            calibration.progress(f"Calibrating {choice.label}", len(scores) / len(episodes))
        threshold, how = scoring.calibrate(calibration.spread(scores, here), calibration.truths, settings.false_alerts)
        hours = sum(int(truth.quiet().sum()) * truth.window for truth in calibration.truths) / 3600
        return replace(model, threshold=threshold, calibration=how, quiet_hours=hours)

    if not choice.entry:  # a user's class may read files or import modules that no hash here would cover
        return calibrate(fit)
    live = vet, bool(site.deployment.lag), site.scenario.gossip.graph == "learned", site.circle.tolist()
    calibrated = cache.digest(key, calibration.key, site.placement[choice.label].tolist(), live)
    model = cache.remember(calibrated, lambda: calibrate(lambda: trained[0] if trained else cache.remember(key, fit)))
    return replace(model, name=choice.label)
