"""The study's arms: what each one is, and one run of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import roc_curve

from detector.federated.model import Scorer
from detector.federated.rounds import alone, federate
from detector.federated.settings import Federation, Mode, Privacy, Rule
from detector.federated.shards import split
from testbed.metrics.classification import decisions, roc_auc
from testbed.results.csv_and_latex import Row

PUBLISHED_TPR = {"centralized": 0.9951, "federated": 0.9805, "private": 0.9531}
FPR_AT = {f"fpr_at_tpr_{tpr}": tpr for tpr in PUBLISHED_TPR.values()}
CURVES = {"tpr": "TPR", "fpr": "FPR", "accuracy": "Accuracy", "f1": "F1"}
RULES: dict[Rule, str] = {"fedavg": "FedAvg", "fedadam": "FedAdam", "fedadagrad": "FedAdagrad"}
DP_SGD_SWEEP, DP_SGD_EPSILON = (0.25, 1, 4), 1
LAPLACE_SWEEP, LAPLACE_EPSILON = (1, 100, 10_000, 100_000), 100_000  # it learns only at a huge epsilon


@dataclass(frozen=True)
class Arm:
    table: str
    name: str
    settings: Federation
    learner: Literal["federated", "centralized", "local"] = "federated"
    runs: int = 1
    """Each with its own seed. Only the headline arms have several, to keep the study short."""
    poison: Mode | None = None
    published: str | None = None


def private_name(rule: Rule, mechanism: str, epsilon: float) -> str:
    return f"{RULES[rule]}, {'DP-SGD' if mechanism == 'dp_sgd' else 'Laplace'} {epsilon:g}"


def list_arms(base: Federation) -> list[Arm]:
    def vary(**changes: Any) -> Federation:
        return base.model_copy(update=changes)

    def private(rule: Rule, mechanism: Literal["dp_sgd", "laplace"], epsilon: float) -> Arm:
        settings = vary(aggregator=rule, privacy=Privacy(mechanism=mechanism, epsilon=epsilon))
        published = "private" if (rule, mechanism) == ("fedavg", "laplace") else None
        name = private_name(rule, mechanism, epsilon)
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
        for poison in ("flip", "scale"):
            arms.append(Arm("poison", f"{name}, {poison}", settings, runs=runs, poison=poison))
    return arms


def measures(labels: NDArray, scores: NDArray) -> Row:
    fpr, tpr, _ = roc_curve(labels, scores, drop_intermediate=False)
    at = {name: float(fpr[np.argmax(tpr >= target)]) for name, target in FPR_AT.items()}
    return {"roc_auc": roc_auc(scores, labels)} | decisions(scores > 0, labels, CURVES) | at


def mean(rows: Sequence[Row]) -> Row:
    return {key: np.mean([row[key] for row in rows], axis=0).tolist() for key in rows[0]}


def run_arm(arm: Arm, seed: int, train: tuple[NDArray, NDArray], test: tuple[NDArray, NDArray]) -> Row:
    """The last round's measures and each measure's curve; for local-only, the mean over clients."""
    (features, labels), settings = train, arm.settings
    shards = [(features[rows], labels[rows]) for rows in split(settings, labels, seed)]
    if arm.learner == "federated":
        faults = {0: dict.fromkeys(range(settings.rounds), arm.poison)} if arm.poison else None
        trainings = [federate(settings, shards, seed, faults)]
    else:
        trainings = [alone(settings, *shard, seed) for shard in (shards if arm.learner == "local" else [train])]
    finals, curves = [], []
    for training in trainings:
        steps = []
        for outcome in training:
            scores = Scorer(settings, features.shape[1], outcome.weights)(test[0])
            steps.append(decisions(scores > 0, test[1], CURVES))
        finals.append(measures(test[1], scores))
        curves.append({measure: [step[measure] for step in steps] for measure in CURVES})
    return {"seed": seed, "final": mean(finals), "curves": mean(curves), "suspects": outcome.suspects}
