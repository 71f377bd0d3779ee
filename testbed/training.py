"""Detectors made ready for a run: trained on first use, calibrated to the budget, and cached."""

from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np

from detector.settings import Choice
from testbed import cache, pool
from testbed.federation import Federations
from testbed.lessons import Lessons
from testbed.lies import Lies, make_lies
from testbed.models import Model, Progress
from testbed.processes import has_spare_core
from testbed.recipe import Recipe
from testbed.site import Site
from testbed.syllabus import TRAIN, VALIDATE, training_site
from testbed.truth import Truth
from testbed.view import View


def prepare(site: Site, progress: Progress, federations: Federations | None = None) -> tuple[list[Model], list[str]]:
    """The models of the scenario's detectors, and notes on federations and on what cannot learn from this data."""
    notes, site, federations = site.scenario.detectors.caveats(), site.foreseen, federations or Federations()
    lessons = _lessons(site, progress)
    train, models = lessons[0], []
    federations.check(train.site)
    recipes = [Recipe(choice, *lessons) for choice in site.scenario.sure_to_be_cached()]
    untrained = [r for r in recipes if r.choice.entry and r.choice.entry.needs_labels and not cache.holds(r.key)]
    with pool.beside(_Aide(site)) if len(untrained) > 1 and has_spare_core() else nullcontext():
        ready = {model.name: model for model in cache.share(recipe.model for recipe in recipes)}
        for choice in site.scenario.detectors.run:
            if choice.label in ready:
                models.append(ready[choice.label])
            elif choice.entry and choice.entry.needs_labels and (lack := _lack(train)):
                notes.append(f"{choice.label} is left out: the part of the recording for learning has no {lack}.")
            elif choice.use != "federated":
                models.append(Recipe(choice, *lessons).model())
            elif trained := federations.train(choice, train):
                models.append(Recipe(choice, *lessons, trained).model())
            else:
                notes.append(f"{choice.label} is left out of the traffic run: it classifies flow records, not windows.")
    if len(models) < len(site.scenario.detectors.run) and all(m.calibration.method == "fixed" for m in models):
        label_free = [Choice(use="cusum"), Choice(use="autoencoder")]
        for placement in (site.placement, train.site.placement):
            placement |= dict.fromkeys((choice.label for choice in label_free), next(iter(placement.values())))
        models += [Recipe(choice, *lessons).model() for choice in label_free]
        notes.append("cusum and autoencoder, which need no labels, run instead.")
    return models, notes + federations.notes()


def _lessons(site: Site, progress: Progress) -> tuple[Lessons, Lessons, Lessons]:
    """To train on, to validate on, and to calibrate on."""
    school = training_site(site)
    validation = Lessons(school, VALIDATE, progress)
    calibration = validation if school is site else Lessons(site, VALIDATE, progress)
    return Lessons(school, TRAIN, progress), validation, calibration


@dataclass
class _Aide:
    """Trains on another core, from the second detector on, and hands over through the cache."""

    site: Site
    command = ()

    def run(self, view: View) -> None:
        lessons = _lessons(self.site, view.progress)
        cache.share(Recipe(choice, *lessons).model for choice in self.site.scenario.sure_to_be_cached()[1:])


def prepare_lies(site: Site, truth: Truth, progress: Progress) -> Lies | None:
    if not any(fault.poison for fault in site.scenario.faults):
        return None
    return make_lies(site, truth, Lessons(site.foreseen, VALIDATE, progress).episodes(np.ones(len(site.agents), bool)))


def _lack(train: Lessons) -> str | None:
    """What keeps a detector that needs labels from learning."""
    if train.site.playlist and not any((truth.label > 0).any() for truth in train.truths):
        return "labelled attack"
    if train.site.playlist and not any((truth.label == 0).any() for truth in train.truths):
        return "traffic known to be benign"
    return None
