"""Nasir (2023): a per-flow classifier on UNSW-NB15, trained centrally, federated, and with privacy."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from rich import box
from rich.console import Console
from rich.table import Column, Table
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import auc, roc_curve

from detector.federated.model import Scorer
from detector.federated.privacy import guarantee
from detector.federated.rounds import alone, federate
from detector.federated.settings import Federation, Poison, Privacy, Rule
from detector.federated.shards import split
from testbed.reproduce.artefacts import Panel, write_figure, write_table
from testbed.reproduce.partition import INPUTS, SHA256, Partition, read_pair

Row = dict[str, Any]

PUBLISHED_TPR = {"centralized": 0.9951, "federated": 0.9805, "private": 0.9531}
PUBLISHED_MSD = {"federated": 0.0082001, "private": 0.0148552}
FPR_AT = {f"fpr_at_tpr_{tpr}": tpr for tpr in PUBLISHED_TPR.values()}
CURVES = {"tpr": "TPR", "fpr": "FPR", "accuracy": "Accuracy", "f1": "F1"}
RULES: dict[Rule, str] = {"fedavg": "FedAvg", "fedadam": "FedAdam", "fedadagrad": "FedAdagrad"}
DP_SGD_SWEEP, DP_SGD_EPSILON = (0.25, 1, 4), 1
LAPLACE_SWEEP, LAPLACE_EPSILON = (1, 100, 10_000, 100_000), 100_000  # it learns only at a huge epsilon
TABLES = {
    "main": "Centralized and federated training",
    "privacy": "Private training",
    "no_ttl": "Without the TTL columns",
    "skew": "Clients with different label mixes (Dirichlet)",
    "poison": "One dishonest client",
}
CAVEAT = "Each epsilon covers one training run; the choice of settings and the other runs are outside it."
PUBLISHED = Federation(aggregator="fedavg")


@dataclass(frozen=True)
class Arm:
    table: str
    name: str
    settings: Federation
    learner: Literal["federated", "centralized", "local"] = "federated"
    runs: int = 1
    """Each with its own seed. Only the headline arms have several, to keep the study short."""
    poison: Poison | None = None
    published: str | None = None


def _private(rule: Rule, mechanism: str, epsilon: float) -> str:
    return f"{RULES[rule]}, {'DP-SGD' if mechanism == 'dp_sgd' else 'Laplace'} {epsilon:g}"


def _arms(base: Federation) -> list[Arm]:
    def vary(**changes: Any) -> Federation:
        return base.model_copy(update=changes)

    def private(rule: Rule, mechanism: Literal["dp_sgd", "laplace"], epsilon: float) -> Arm:
        settings = vary(aggregator=rule, privacy=Privacy(mechanism=mechanism, epsilon=epsilon))
        published = "private" if (rule, mechanism) == ("fedavg", "laplace") else None
        name = _private(rule, mechanism, epsilon)
        runs = 1 if (rule, mechanism) != ("fedavg", "dp_sgd") else 10 if epsilon == DP_SGD_EPSILON else 3
        return Arm("privacy", name, settings, runs=runs, published=published)

    adaptive = list(RULES)[1:]
    central = Arm("main", "Centralized", vary(local_epochs=1), "centralized", 3, published="centralized")
    fedavg = Arm("main", "FedAvg", base, runs=3, published="federated")
    local = Arm("main", "Local only", base, "local")
    dp_sgd = private("fedavg", "dp_sgd", DP_SGD_EPSILON)
    deep = vary(hidden=base.layers, privacy=Privacy(epsilon=DP_SGD_EPSILON, learning_rate=0.2))
    arms = [central, Arm("main", "Centralized, equal budget", base, "centralized", 3), local, fedavg]
    arms += [Arm("main", RULES[rule], vary(aggregator=rule)) for rule in adaptive]
    arms += [private("fedavg", "dp_sgd", epsilon) for epsilon in DP_SGD_SWEEP]
    arms += [replace(dp_sgd, name=f"{dp_sgd.name}, DNN", settings=deep, runs=1)]
    arms += [private(rule, "dp_sgd", DP_SGD_EPSILON) for rule in adaptive]
    arms += [private("fedavg", "laplace", epsilon) for epsilon in LAPLACE_SWEEP]
    arms += [private(rule, "laplace", LAPLACE_EPSILON) for rule in adaptive]
    for arm in (central, fedavg, dp_sgd):
        arms.append(replace(arm, table="no_ttl", name=f"{arm.name}, no TTL", runs=1, published=None))
    for arm in (local, fedavg):
        arms.append(Arm("skew", f"{arm.name}, Dirichlet", vary(partition="dirichlet"), arm.learner))
    for rule, name in {"fedavg": "FedAvg", "median": "Median", "trimmed_mean": "Trimmed mean"}.items():
        settings, runs = vary(aggregator=rule), 3 if rule == Federation().aggregator else 1
        arms += [Arm("poison", f"{name}, clean", settings, runs=runs)]
        for poison in (Poison(mode="flip"), Poison(mode="scale")):
            arms.append(Arm("poison", f"{name}, {poison.mode}", settings, runs=runs, poison=poison))
    return arms


def _decisions(labels: NDArray, scores: NDArray) -> Row:
    alerts = scores > 0
    hits, attacks, raised = int((alerts & labels).sum()), int(labels.sum()), int(alerts.sum())
    return {
        "tpr": hits / attacks,
        "fpr": (raised - hits) / (len(labels) - attacks),
        "accuracy": float((alerts == labels).mean()),
        "f1": 2 * hits / (raised + attacks),
    }


def _measures(labels: NDArray, scores: NDArray) -> Row:
    fpr, tpr, _ = roc_curve(labels, scores, drop_intermediate=False)
    at = {name: float(fpr[np.argmax(tpr >= target)]) for name, target in FPR_AT.items()}
    return {"roc_auc": float(auc(fpr, tpr))} | _decisions(labels, scores) | at


def _mean(rows: Sequence[Row]) -> Row:
    return {key: np.mean([row[key] for row in rows], axis=0).tolist() for key in rows[0]}


def _run(arm: Arm, seed: int, train: tuple[NDArray, NDArray], test: tuple[NDArray, NDArray]) -> Row:
    """The last round's measures and each measure's curve; for local-only, the mean over clients."""
    (features, labels), settings = train, arm.settings
    shards = [(features[rows], labels[rows]) for rows in split(settings, labels, seed)]
    if arm.learner == "federated":
        trainings = [federate(settings, shards, seed, {0: arm.poison} if arm.poison else None)]
    else:
        trainings = [alone(settings, *shard, seed) for shard in (shards if arm.learner == "local" else [train])]
    finals, curves, suspected = [], [], np.zeros(len(shards), int)
    for training in trainings:
        steps = []
        for outcome in training:
            scores = Scorer(settings, features.shape[1], outcome.weights)(test[0])
            steps.append(_decisions(test[1], scores))
            suspected[outcome.suspects] += 1
        finals.append(_measures(test[1], scores))
        curves.append({measure: [step[measure] for step in steps] for measure in CURVES})
    return {"seed": seed, "final": _mean(finals), "curves": _mean(curves), "suspected": suspected.tolist()}


def _summary(arm: Arm, runs: Sequence[Row]) -> Row:
    aucs = [run["final"]["roc_auc"] for run in runs]
    row = {"arm": arm.name, "runs": len(runs)} | _mean([run["final"] for run in runs])
    row["roc_auc_sd"] = float(np.std(aucs, ddof=1)) if len(runs) > 1 else None
    if arm.published:
        row["published_tpr"] = PUBLISHED_TPR[arm.published]
    if promise := guarantee(arm.settings):
        row |= asdict(promise)
    return row


def _baselines(train: Partition, test: Partition) -> list[tuple[str, Row]]:
    ttl = [part.table["sttl"].fill_null(0).to_numpy() for part in (train, test)]
    fpr, tpr, thresholds = roc_curve(train.labels, ttl[0])
    lowest = min(thresholds[np.argmax(tpr - fpr)], 256)
    scores = [("main", "Alert on everything", np.ones(len(test.labels)))]
    scores.append(("main", "Source TTL alone", ttl[1] - lowest + 0.5))
    for table, name in (("main", "Boosted trees"), ("no_ttl", "Boosted trees, no TTL")):
        trees = HistGradientBoostingClassifier(early_stopping=False, random_state=0)
        trees.fit(train.features(ttl=table == "main"), train.labels)
        scores.append((table, name, trees.decision_function(test.features(ttl=table == "main"))))
    return [(table, {"arm": name, "runs": 1} | _measures(test.labels, score)) for table, name, score in scores]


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
        "published": part.sha256 == SHA256[role],
        "sha256": part.sha256,
    }


def reproduce(
    files: Sequence[Path],
    out: Path,
    progress: Callable[[str, float], None],
    *,
    settings: Federation = PUBLISHED,
) -> dict[str, Any]:
    """Run every arm, write tables, figures and metrics.json into `out`, and return the metrics."""
    progress("Reading the partitions", 0.0)
    train, test, swapped = read_pair(files)
    described = [_describe("training", train), _describe("test", test)]
    others = " and ".join(file["role"] for file in described if not file["published"])
    arms = _arms(settings)
    runs: dict[str, list[Row]] = {}
    done: dict[tuple[Any, ...], Row] = {}  # an arm may stand in two tables
    data = {ttl: [(part.features(ttl=ttl), part.labels) for part in (train, test)] for ttl in (True, False)}
    jobs = [(arm, seed) for arm in arms for seed in range(arm.runs)]
    for number, (arm, seed) in enumerate(jobs):
        progress(arm.name, number / (len(jobs) + 1))
        ttl = arm.table != "no_ttl"
        key = (arm.settings, arm.learner, arm.poison, ttl, seed)
        done[key] = done.get(key) or _run(arm, seed, *data[ttl])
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
        "tables": {table: [row for where, row in rows if where == table] for table in TABLES},
        "differences": [
            _differences(arm, runs[arm.name], runs["Centralized"])
            for arm in arms
            if arm.learner == "federated" and arm.table in ("main", "privacy")
        ],
        "settings": {arm.name: arm.settings.model_dump(mode="json") for arm in arms},
        "runs": runs,
    }
    (out / "metrics.json").write_text(json.dumps(metrics, indent=1, allow_nan=False), encoding="utf-8")
    _write_tables(metrics, out)
    _write_figures(metrics, out)
    progress("Done", 1.0)
    return metrics


def _write_tables(metrics: Row, out: Path) -> None:
    tables = {name: (TABLES[name], rows) for name, rows in metrics["tables"].items()}
    tables["differences"] = ("Mean absolute and squared differences from centralized", metrics["differences"])
    tables["data"] = ("The files", metrics["files"])
    for name, (caption, rows) in tables.items():
        marked = [row | {"data": metrics["data"]} for row in rows]
        write_table(out, name, f"{caption}. {metrics['data_note']}", marked)


def _write_figures(metrics: Row, out: Path) -> None:
    note = metrics["data_note"]
    differences = {row["arm"]: row for row in metrics["differences"]}
    for rule, title in RULES.items():
        names = [title, _private(rule, "dp_sgd", DP_SGD_EPSILON), _private(rule, "laplace", LAPLACE_EPSILON)]
        curves = {name: _mean([run["curves"] for run in metrics["runs"][name]]) for name in ["Centralized", *names]}
        rounds = range(1, len(curves[title]["tpr"]) + 1)
        panels = [
            Panel("Round (centralized: epoch)", label, {name: (rounds, c[key]) for name, c in curves.items()})
            for key, label in CURVES.items()
        ]
        write_figure(out, f"curves_{rule}", f"{title}; numbers are total epsilon.\n{note}", panels)
    sweeps = {
        label: [row for row in metrics["tables"]["privacy"] if row["arm"] in names]
        for label, names in {
            "DP-SGD: one record": [_private("fedavg", "dp_sgd", e) for e in DP_SGD_SWEEP],
            "Laplace: one client": [_private("fedavg", "laplace", e) for e in LAPLACE_SWEEP],
        }.items()
    }
    plain = next(row for row in metrics["tables"]["main"] if row["arm"] == "FedAvg")
    panels = []
    for key, label in {"tpr": "TPR", "fpr": "FPR", "roc_auc": "ROC-AUC", "f1": "F1"}.items():
        lines = {name: ([r["epsilon"] for r in rows], [r[key] for r in rows]) for name, rows in sweeps.items()}
        panels.append(Panel("Total epsilon", label, lines, {"No noise": plain[key]}, log_x=True))
    write_figure(out, "epsilon", f"FedAvg by total epsilon.\n{note}", panels)
    panels = []
    for kind, words in {"mad": "Mean absolute", "msd": "Mean squared"}.items():
        for key in ("tpr", "fpr"):
            lines = {
                name: ([r["epsilon"] for r in rows], [differences[r["arm"]][f"{kind}_{key}"] for r in rows])
                for name, rows in sweeps.items()
            }
            level = {"No noise": differences["FedAvg"][f"{kind}_{key}"]}
            panels.append(Panel("Total epsilon", f"{words} {CURVES[key]} difference", lines, level, log_x=True))
    write_figure(out, "differences", f"FedAvg against the centralized curve.\n{note}", panels)


def show(metrics: dict[str, Any]) -> None:
    console = Console(width=80, markup=False, highlight=False, emoji=False)

    def table(title: str, rows: Sequence[Row], columns: dict[str, tuple[str, str]]) -> None:
        """`columns` maps a row's key to its heading and number format."""
        heads = [Column(head, justify="right") for head, _ in columns.values()]
        shown = Table("", *heads, title=title, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for row in rows:
            cells = ("" if row.get(key) is None else format(row[key], f) for key, (_, f) in columns.items())
            shown.add_row(row["arm"], *cells)
        console.print(shown)

    console.print(metrics["data_note"], style="bold")
    if metrics["swapped"]:
        console.print("The files were swapped: by their contents, the first is the test partition.", style="bold")
    for file in metrics["files"]:
        kind = "as published" if file["published"] else "a sample"
        imputed = f", {file['imputed_cells']:,} blank cells imputed" if file["imputed_cells"] else ""
        console.print(f"{file['role']}: {file['file']}, {file['rows']:,} rows, {kind}{imputed}")
    console.print(f"{metrics['test_rows_seen_in_training']:,} test rows repeat a training row's inputs.\n")
    columns = {"runs": ("Runs", "d"), "roc_auc": ("AUC", ".4f"), "tpr": ("TPR", ".3f"), "fpr": ("FPR", ".3f")}
    columns |= {key: (f"FPR at\n{tpr:.2%}", ".3f") for key, tpr in FPR_AT.items()}
    for name, rows in metrics["tables"].items():
        table(TABLES[name], rows, columns)
    gaps = {f"{k}_{m}": (f"{k.upper()}\n{CURVES[m]}", ".4f") for k in ("mad", "msd") for m in ("tpr", "fpr")}
    gaps["published_msd"] = ("Published\nMSD", ".4f")
    table("Differences from the centralized curve", metrics["differences"], gaps)
    published = ", ".join(f"{tpr:.2%} {name}" for name, tpr in PUBLISHED_TPR.items())
    console.print(f"AUC is ROC-AUC. Published TPRs, given without FPR or epsilon: {published}.")
    console.print("The number after a mechanism is its total epsilon over all rounds.")
    for mechanism, unit, delta in dict.fromkeys(
        (row["mechanism"], row["unit"], row["delta"]) for row in metrics["tables"]["privacy"]
    ):
        console.print(f"{mechanism} protects {unit}, with delta {delta:g}.")
    console.print("DP-SGD trains no hidden layers, except where marked DNN.")
    console.print("An epsilon of 100 or more promises nothing.", metrics["privacy_note"])
