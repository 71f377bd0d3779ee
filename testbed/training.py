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
from detector.plugin import Plugin
from detector.settings import Choice
from notation import RunError
from testbed import cache, faults, scoring
from testbed.federation import Federations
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

    def episodes(self, placed: np.ndarray) -> list[Episode]:
        rows = slice(None) if placed.all() else placed
        names = np.array(self.site.names)[rows].tolist()
        return [
            Episode(names, self.site.circle[rows], windows[rows], truth.label[rows]) for windows, truth in self.data
        ]

    def spread(self, scores: Sequence[np.ndarray], placed: np.ndarray) -> list[np.ndarray]:
        """Those agents' scores among all the site's."""
        full = np.full((len(scores), len(placed), scores[0].shape[1]), np.nan, np.float32)
        full[:, placed] = scores
        return list(full)

    def _simulate(self) -> list[tuple[np.ndarray, Truth]]:
        site = replace(self.site, timeline=faults.timeline([], self.site.plan))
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
    school, federations = training_site(site), federations or Federations()
    federations.check(school)
    train, validation = Lessons(school, TRAIN, progress), Lessons(school, VALIDATE, progress)
    calibration = validation if school is site else Lessons(site, VALIDATE, progress)
    cache.share(site.scenario.sure_to_be_cached(), lambda choice: _model(choice, train, validation, calibration))
    models, notes = [], []
    for choice in site.scenario.detectors.run:
        if choice.entry and choice.entry.needs_labels and (lack := _lack(train)):
            notes.append(f"{choice.label} is left out: the part of the recording for learning has no {lack}.")
        elif choice.use != "federated":
            models.append(_model(choice, train, validation, calibration))
        elif trained := federations.train(choice, train):
            models.append(_model(choice, train, validation, calibration, trained))
        else:
            notes.append(f"{choice.label} is left out of the traffic run: it classifies flow records, not windows.")
    if notes and not any(model.calibration != FIXED_RULE for model in models):
        label_free = [Choice(use="cusum"), Choice(use="autoencoder")]
        for placement in (site.placement, school.placement):
            placement |= dict.fromkeys((choice.label for choice in label_free), next(iter(placement.values())))
        models += [_model(choice, train, validation, calibration) for choice in label_free]
        notes.append("cusum and autoencoder, which need no labels, run instead.")
    return models, notes + federations.notes()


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
    source = (
        choice.entry.where if choice.entry else [choice.use, Path(choice.use.rpartition(":")[0]).read_bytes().hex()]
    )
    key = cache.digest(cache.code(*_MODEL_CODE), train.key, source, options, placed.tolist(), settings.false_alerts)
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
        detector, here = model.load(), calibration.site.placement[choice.label]
        if detector.threshold is not None:
            return replace(model, width=detector.deployed().width, threshold=detector.threshold)
        scores, episodes = [], calibration.episodes(here)
        for episode in episodes:
            scores.append(score_episode(detector, episode))
            calibration.progress(f"Calibrating {choice.label}", len(scores) / len(episodes))
        threshold, how = scoring.calibrate(calibration.spread(scores, here), calibration.truths, settings.false_alerts)
        hours = sum(int(truth.quiet().sum()) * truth.window for truth in calibration.truths) / 3600
        return replace(model, width=detector.deployed().width, threshold=threshold, calibration=how, quiet_hours=hours)

    if not choice.entry:  # a user's class may read files or import modules that no hash here would cover
        return calibrate(fit)
    calibrated = cache.digest(key, calibration.key, calibration.site.placement[choice.label].tolist())
    model = cache.remember(calibrated, lambda: calibrate(lambda: trained[0] if trained else cache.remember(key, fit)))
    return replace(model, name=choice.label)
