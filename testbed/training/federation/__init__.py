"""A scenario's `federated` detectors: each is trained by its `parties` on one of the `engines`, and leaves `notes`."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from detector.federated.shards import split
from detector.interface import Episode
from detector.settings import Choice, is_federated
from notation import RunError
from testbed.config.scenario import Engine
from testbed.metrics.classification import decisions, roc_auc
from testbed.plan.site import Site
from testbed.system import cache
from testbed.training.federation.engines import in_process, over_links
from testbed.training.federation.notes import run_notes
from testbed.training.federation.parties import Parties, Report, Shards, Trained, find_parties

if TYPE_CHECKING:
    from testbed.training.data_set import DataSet

_Run = Callable[[Parties, Shards], Trained]


@dataclass
class Federations:
    """Trains them for `training.prepare`, and keeps what each has to report."""

    engine: Engine = "simulate"
    reports: dict[str, Report] = field(default_factory=dict)

    @staticmethod
    def check(site: Site) -> None:
        """Refuse bad names before anything is trained."""
        for choice in site.scenario.detectors.run:
            if is_federated(choice.use):
                find_parties(site, choice)

    def train(self, choice: Choice, data_set: DataSet) -> tuple[bytes, str] | None:
        """The stored detector and its hash; nothing if it learnt from flow records, which no host has."""
        parties = find_parties(data_set.site, choice)
        options, placed = parties.options, data_set.site.placed(choice.label)
        from detector.federated.detector import Federated

        def progress(fraction: float) -> None:
            data_set.progress(f"Federating {choice.label}", fraction)

        def run(parties: Parties, shard: Shards) -> Trained:
            weights, report = (over_links if self.engine == "emulate" else in_process)(parties, shard, progress)
            return weights, _account(choice.label, parties, weights, report)

        def on_windows() -> Trained:
            # A recording repeats from episode to episode, and epsilon covers a window only if it is there once.
            once = options.privacy and data_set.site.source.finite
            return _on_windows(parties, data_set.episodes(placed)[: 1 if once else None], run)

        if options.data:
            weights, report = _on_partition(parties, run)
        elif self.engine == "emulate" or options.privacy:  # times are measured, and noise is drawn, in every run
            weights, report = on_windows()
        else:
            shaping = options.model_dump(mode="json", exclude_unset=True), parties.clients, data_set.key
            weights, report = cache.remember(cache.digest(shaping), on_windows)
        self.reports[choice.label] = report
        if options.data:
            return None
        key = cache.digest(cache.code(), options.layers, report["weights_sha256"])
        detector = Federated(options)
        detector.weights = weights
        return pickle.dumps(detector), key

    @property
    def invalid_reasons(self) -> list[str]:
        return [f"training {name}: {why}" for name, r in self.reports.items() for why in r["invalid_reasons"]]

    def notes(self) -> list[str]:
        return [line for name, r in self.reports.items() for line in run_notes(name, r)]


def _account(label: str, parties: Parties, weights: np.ndarray, report: Report) -> Report:
    """The report, with clients under their hosts' names."""
    from detector.federated.privacy import guarantee

    promise = guarantee(parties.options)
    names = [parties.plan.names[node] for node in parties.clients]
    for entry in report["rounds"]:
        entry["unused"] = {names[client]: why for client, why in entry["unused"]}
        entry["suspects"] = [names[client] for client in entry["suspects"]]
    if all(len(entry["unused"]) == len(names) for entry in report["rounds"]):
        raise RunError(f"{label}: no usable update came in any round; raise its `deadline`, or remove `faults`")
    return report | {
        "records": dict(zip(names, report["records"], strict=True)),
        "aggregator": parties.options.aggregator,
        "weights": len(weights),
        "weights_sha256": hashlib.sha256(weights.tobytes()).hexdigest(),
        "partition": None,
        "privacy": promise and asdict(promise),
    }


def _holding(parties: Parties, records: int) -> Parties:
    """A delta of one over a client's records would allow a whole record to be published, so the default keeps below."""
    privacy = parties.options.privacy
    if not privacy or "delta" in privacy.model_fields_set:
        return parties
    privacy = privacy.model_copy(update={"delta": min(privacy.delta, 10.0 ** -len(str(records)))})
    return replace(parties, options=parties.options.model_copy(update={"privacy": privacy}))


def _on_windows(parties: Parties, episodes: Sequence[Episode], run: _Run) -> Trained:
    """Robust rules and suspicion both side with the majority, so both fail if most clients never saw an attack."""
    from detector.federated.detector import own_records

    attacked = int(np.any([(episode.label > 0).any(axis=1) for episode in episodes], axis=0).sum())
    outvoted = 2 * attacked <= len(parties.clients)
    if outvoted and "aggregator" not in parties.options.model_fields_set:
        parties = replace(parties, options=parties.options.model_copy(update={"aggregator": "fedavg"}))
    parties = _holding(parties, sum(episode.label.shape[1] for episode in episodes))
    weights, report = run(parties, lambda client: own_records(episodes, client))
    for entry in report["rounds"] if outvoted else ():
        entry["suspects"] = []
    return weights, report | {"outvoted": outvoted}


def _on_partition(parties: Parties, run: _Run) -> Trained:
    from detector.federated.model import Scorer
    from testbed.training.federation.unsw_partition import read, read_pair

    options, files = parties.options, [Path(file) for file in parties.options.data or ()]
    train, test, swapped = read_pair(files) if len(files) > 1 else (read(files[0]), None, False)
    features, labels = train.features(), train.labels
    rows = split(options.model_copy(update={"clients": len(parties.clients)}), labels, parties.seed)
    parties = _holding(parties, max(map(len, rows)))
    weights, report = run(parties, lambda client: (features[rows[client]], labels[rows[client]]))
    published = train.is_published("training") and (not test or test.is_published("test"))
    found: Report = {"train": train.path.name, "test": None, "swapped": swapped, "sample": not published}
    if test:
        scores = Scorer(options, features.shape[1], weights)(test.features())
        found |= {
            "test": test.path.name,
            "roc_auc": roc_auc(scores, test.labels),
            **decisions(scores > 0, test.labels, ("tpr", "fpr")),
            "source_ttl_roc_auc": roc_auc(test.ttl, test.labels),
        }
    return weights, report | {"partition": found}
