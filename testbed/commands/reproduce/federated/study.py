"""Every arm and the baselines on the two partitions, with the published figures beside the new ones."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_curve

from detector.federated.privacy import guarantee
from detector.federated.settings import Federation
from testbed.commands.reproduce.federated import output
from testbed.commands.reproduce.federated.arms import CURVES, PUBLISHED_TPR, Arm, list_arms, mean, measures, run_arm
from testbed.engine.models import use_one_thread
from testbed.results.csv_and_latex import Row
from testbed.system.progress import Progress
from testbed.training.federation.unsw_partition import INPUTS, Partition, read_pair

PUBLISHED_MSD = {"federated": 0.0082001, "private": 0.0148552}
CAVEAT = "Each epsilon covers one training run; the choice of settings and the other runs are outside it."
PUBLISHED = Federation(aggregator="fedavg")


def _summary(arm: Arm, runs: Sequence[Row]) -> Row:
    aucs = [run["final"]["roc_auc"] for run in runs]
    row = {"arm": arm.name, "runs": len(runs)} | mean([run["final"] for run in runs])
    row["roc_auc_sd"] = float(np.std(aucs, ddof=1)) if len(runs) > 1 else None
    if arm.published:
        row["published_tpr"] = PUBLISHED_TPR[arm.published]
    if promise := guarantee(arm.settings):
        row |= asdict(promise)
    return row


def _baselines(train: Partition, test: Partition) -> list[tuple[str, Row]]:
    fpr, tpr, thresholds = roc_curve(train.labels, train.ttl)
    lowest = min(thresholds[np.argmax(tpr - fpr)], 256)
    scores = [("main", "Alert on everything", np.ones(len(test.labels)))]
    scores.append(("main", "Source TTL alone", test.ttl - lowest + 0.5))
    for table, name in (("main", "Boosted trees"), ("no_ttl", "Boosted trees, no TTL")):
        trees = HistGradientBoostingClassifier(early_stopping=False, random_state=0)
        trees.fit(train.features(ttl=table == "main"), train.labels)
        scores.append((table, name, trees.decision_function(test.features(ttl=table == "main"))))
    return [(table, {"arm": name, "runs": 1} | measures(test.labels, score)) for table, name, score in scores]


def _differences(arm: Arm, runs: Sequence[Row], central: Sequence[Row]) -> Row:
    """Round r against centralized epoch r of the same seed. The thesis does not say of which measure."""
    row: Row = {"arm": arm.name}
    for measure in CURVES:
        pairs = zip(runs, central, strict=False)
        gaps = np.array([np.subtract(a["curves"][measure], b["curves"][measure]) for a, b in pairs])
        row |= {f"mad_{measure}": float(np.abs(gaps).mean()), f"msd_{measure}": float((gaps**2).mean())}
    return row | {"published_msd": PUBLISHED_MSD.get(arm.published or "")}


def _describe(role: str, part: Partition) -> Row:
    return {
        "role": role,
        "file": part.path.name,
        "rows": len(part.labels),
        "attacks": int(part.labels.sum()),
        "imputed_cells": sum(part.table[INPUTS].null_count().row(0)),
        "published": part.is_published(role),
        "sha256": part.sha256,
    }


def reproduce(
    files: Sequence[Path],
    out: Path,
    progress: Progress,
    *,
    settings: Federation = PUBLISHED,
) -> dict[str, Any]:
    """Run every arm, write tables, figures and metrics.json into `out`, and return the metrics."""
    progress("Reading the partitions", 0.0)
    use_one_thread()
    train, test, swapped = read_pair(files)
    described = [_describe("training", train), _describe("test", test)]
    others = " and ".join(file["role"] for file in described if not file["published"])
    arms = list_arms(settings)
    runs: dict[str, list[Row]] = {}
    done: dict[tuple[Any, ...], Row] = {}  # an arm may stand in two tables
    data = {ttl: [(part.features(ttl=ttl), part.labels) for part in (train, test)] for ttl in (True, False)}
    jobs = [(arm, seed) for arm in arms for seed in range(arm.runs)]
    for number, (arm, seed) in enumerate(jobs):
        progress(arm.name, number / (len(jobs) + 1))
        ttl = arm.table != "no_ttl"
        key = (arm.settings, arm.learner, arm.poison, ttl, seed)
        done[key] = done.get(key) or run_arm(arm, seed, *data[ttl])
        runs.setdefault(arm.name, []).append(done[key])
    del data
    progress("Baselines", len(jobs) / (len(jobs) + 1))
    rows = [(arm.table, _summary(arm, runs[arm.name])) for arm in arms] + _baselines(train, test)
    metrics = {
        "study": "federated",
        "data": "sample" if others else "published",
        "data_note": f"A sample, not a reproduction: by SHA-256, not the published {others} data."
        if others
        else "On the published partitions (SHA-256 matches).",
        "files": described,
        "swapped": swapped,
        "test_rows_seen_in_training": len(test.table.join(train.table, on=INPUTS, how="semi")),
        "privacy_note": CAVEAT,
        "tables": {table: [row for where, row in rows if where == table] for table in output.TABLES},
        "differences": [
            _differences(arm, runs[arm.name], runs["Centralized"])
            for arm in arms
            if arm.learner == "federated" and arm.table in ("main", "privacy")
        ],
        "settings": {arm.name: arm.settings.model_dump(mode="json") for arm in arms},
        "runs": runs,
    }
    output.write(metrics, out)
    progress("Done", 1.0)
    return metrics
