"""Detectors made ready for a run: trained on first use, calibrated to the budget, and cached."""

from contextlib import ExitStack, closing
from functools import partial

import numpy as np

from detector.settings import Choice, is_federated
from notation import SettingError
from testbed.engine.models import Model
from testbed.plan.poisoning import Poisoning, make_poisoning
from testbed.plan.seeds import Purpose
from testbed.plan.site import Site
from testbed.plan.truth import Truth
from testbed.system import cache
from testbed.system.progress import Progress, View
from testbed.system.subprocesses import has_spare_core
from testbed.system.worker import Worker
from testbed.training.data_set import DataSet
from testbed.training.federation import Federations
from testbed.training.saved_models import open_models
from testbed.training.sizing import training_site
from testbed.training.suricata import suricata_model
from testbed.training.trainer import Trainer


def prepare(site: Site, progress: Progress, federations: Federations | None = None) -> tuple[list[Model], list[str]]:
    """The models of the scenario's detectors, and notes on federations and on what cannot learn from this data."""
    lies = [number for number, fault in enumerate(site.scenario.faults) if fault.poison]
    site, federations = site.foreseen, federations or Federations()
    data_sets, models, notes = _data_sets(site, progress), [], site.scenario.detectors.caveats()
    train = data_sets[0]
    federations.check(train.site)
    saved = open_models(site)
    trainers = [Trainer(choice, *data_sets) for choice in _sure_to_be_cached(site)]
    untrained = [r for r in trainers if r.choice.entry and r.choice.entry.needs_labels and not cache.holds(r.key)]
    with ExitStack() as stack:
        if len(untrained) > 1 and has_spare_core():
            stack.enter_context(closing(Worker())).begin(partial(_train_all_but_the_first, site))
        ready = {model.name: model for model in cache.share(trainer.model for trainer in trainers)}
        for choice in site.scenario.detectors.run:
            if choice.label in ready:
                models.append(ready[choice.label])
            elif choice.outside:
                models.append(suricata_model(choice, data_sets[2]))
            elif choice.label in saved:
                models.append(Trainer(choice, *data_sets).loaded(saved[choice.label]))
                notes.append(_note_on_loading(site, choice.label))
            elif choice.entry and choice.entry.needs_labels and (lack := _lack(train)):
                notes.append(f"{choice.label} is left out: the part of the recording for learning has no {lack}.")
            elif not is_federated(choice.use):
                models.append(Trainer(choice, *data_sets).model())
            elif trained := federations.train(choice, train):
                models.append(Trainer(choice, *data_sets, trained).model())
            else:
                notes.append(f"{choice.label} is left out of the traffic run: it classifies flow records, not windows.")
    if len(models) < len(site.scenario.detectors.run) and all(m.calibration.method == "fixed" for m in models):
        models += [Trainer(Choice(use=use), *data_sets).model() for use in ("cusum", "autoencoder")]
        notes.append("cusum and autoencoder, which need no labels, run instead.")
    if lies and (unaffected := [model for model in models if model.needs]):
        problem = f"a liar falsifies features only, and {unaffected[0].name} reads {unaffected[0].needs[0]}"
        raise SettingError(f"faults.{lies[0]}.poison", f"{problem}; remove the fault, or lie in its own `share`")
    return models, notes + federations.notes()


def _note_on_loading(site: Site, name: str) -> str:
    if name in site.scenario.detectors.thresholds:
        return f"{name} is a saved model, and was not trained for this run."
    return f"{name} is a saved model, and was neither trained nor calibrated for this run."


def _sure_to_be_cached(site: Site) -> list[Choice]:
    """Not a user's class, a saved model, a federation or Suricata, nor what a recording's labels may rule out."""
    settings = site.scenario.detectors
    built_in = [(choice, choice.entry) for choice in settings.run if choice.entry and choice.label not in settings.load]
    own = [(choice, entry) for choice, entry in built_in if not entry.federated and not entry.outside]
    return [choice for choice, entry in own if not (site.source.finite and entry.needs_labels)]


def _data_sets(site: Site, progress: Progress) -> tuple[DataSet, DataSet, DataSet]:
    """To train on, to validate on, and to calibrate on."""
    trained_on = training_site(site)
    validation = DataSet(trained_on, Purpose.VALIDATE, progress)
    calibration = validation if trained_on is site else DataSet(site, Purpose.VALIDATE, progress)
    return DataSet(trained_on, Purpose.TRAIN, progress), validation, calibration


def _train_all_but_the_first(site: Site, view: View) -> None:
    """For a second process, which hands its models over through the cache."""
    data_sets = _data_sets(site, view.progress)
    cache.share(Trainer(choice, *data_sets).model for choice in _sure_to_be_cached(site)[1:])


def prepare_poisoning(site: Site, truth: Truth, progress: Progress) -> Poisoning | None:
    if not any(fault.poison for fault in site.scenario.faults):
        return None
    return make_poisoning(
        site, truth, *DataSet(site.foreseen, Purpose.VALIDATE, progress).episodes(np.ones(len(site.agents), bool))
    )


def _lack(train: DataSet) -> str | None:
    """What keeps a detector that needs labels from learning."""
    if train.site.source.finite and not any((truth.label > 0).any() for truth in train.truths):
        return "labelled attack"
    if train.site.source.finite and not any((truth.label == 0).any() for truth in train.truths):
        return "traffic known to be benign"
    return None
