"""Detectors made ready for a run: trained on first use, calibrated to the budget, and cached."""

from contextlib import ExitStack, closing
from functools import partial

import numpy as np

from detector.settings import Choice, is_federated
from testbed import cache
from testbed.federation import Federations
from testbed.lessons import Lessons
from testbed.lies import Lies, make_lies
from testbed.models import Model
from testbed.processes import has_spare_core
from testbed.recipe import Recipe
from testbed.seeds import Purpose
from testbed.site import Site
from testbed.syllabus import training_site
from testbed.truth import Truth
from testbed.view import Progress, View
from testbed.worker import Worker


def prepare(site: Site, progress: Progress, federations: Federations | None = None) -> tuple[list[Model], list[str]]:
    """The models of the scenario's detectors, and notes on federations and on what cannot learn from this data."""
    site, federations = site.foreseen, federations or Federations()
    lessons, models, notes = _lessons(site, progress), [], site.scenario.detectors.caveats()
    train = lessons[0]
    federations.check(train.site)
    recipes = [Recipe(choice, *lessons) for choice in _sure_to_be_cached(site)]
    untrained = [r for r in recipes if r.choice.entry and r.choice.entry.needs_labels and not cache.holds(r.key)]
    with ExitStack() as stack:
        if len(untrained) > 1 and has_spare_core():
            stack.enter_context(closing(Worker())).begin(partial(_train_all_but_the_first, site))
        ready = {model.name: model for model in cache.share(recipe.model for recipe in recipes)}
        for choice in site.scenario.detectors.run:
            if choice.label in ready:
                models.append(ready[choice.label])
            elif choice.entry and choice.entry.needs_labels and (lack := _lack(train)):
                notes.append(f"{choice.label} is left out: the part of the recording for learning has no {lack}.")
            elif not is_federated(choice.use):
                models.append(Recipe(choice, *lessons).model())
            elif trained := federations.train(choice, train):
                models.append(Recipe(choice, *lessons, trained).model())
            else:
                notes.append(f"{choice.label} is left out of the traffic run: it classifies flow records, not windows.")
    if len(models) < len(site.scenario.detectors.run) and all(m.calibration.method == "fixed" for m in models):
        models += [Recipe(Choice(use=use), *lessons).model() for use in ("cusum", "autoencoder")]
        notes.append("cusum and autoencoder, which need no labels, run instead.")
    return models, notes + federations.notes()


def _sure_to_be_cached(site: Site) -> list[Choice]:
    """Not a user's class or a federation, nor what a recording's labels may rule out."""
    built_in = [(choice, choice.entry) for choice in site.scenario.detectors.run if choice.entry]
    return [c for c, entry in built_in if not entry.federated and not (site.source.finite and entry.needs_labels)]


def _lessons(site: Site, progress: Progress) -> tuple[Lessons, Lessons, Lessons]:
    """To train on, to validate on, and to calibrate on."""
    school = training_site(site)
    validation = Lessons(school, Purpose.VALIDATE, progress)
    calibration = validation if school is site else Lessons(site, Purpose.VALIDATE, progress)
    return Lessons(school, Purpose.TRAIN, progress), validation, calibration


def _train_all_but_the_first(site: Site, view: View) -> None:
    """For a second process, which hands its models over through the cache."""
    lessons = _lessons(site, view.progress)
    cache.share(Recipe(choice, *lessons).model for choice in _sure_to_be_cached(site)[1:])


def prepare_lies(site: Site, truth: Truth, progress: Progress) -> Lies | None:
    if not any(fault.poison for fault in site.scenario.faults):
        return None
    return make_lies(
        site, truth, Lessons(site.foreseen, Purpose.VALIDATE, progress).episodes(np.ones(len(site.agents), bool))
    )


def _lack(train: Lessons) -> str | None:
    """What keeps a detector that needs labels from learning."""
    if train.site.source.finite and not any((truth.label > 0).any() for truth in train.truths):
        return "labelled attack"
    if train.site.source.finite and not any((truth.label == 0).any() for truth in train.truths):
        return "traffic known to be benign"
    return None
