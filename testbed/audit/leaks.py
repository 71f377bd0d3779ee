"""Leak checks: ways in which labels, the future or the run's own traffic could reach a detector."""

from dataclasses import replace

import numpy as np
from sklearn.metrics import roc_auc_score
from sklearn.tree import DecisionTreeClassifier

from testbed.audit.traces import Audit, Finding
from testbed.lessons import Lessons
from testbed.syllabus import TRAIN, VALIDATE, training_site
from testbed.variation import make_episode
from testbed.workload import plan_run

GIVEAWAY_AUC, CLOCK_AUC = 0.8, 0.62


def giveaways(audit: Audit) -> list[Finding]:
    """No header field that is not part of an attack's shape tells the label, and neither does the clock."""
    workload, findings = audit.attacked.workload, []
    flows = workload.flows
    rows = np.flatnonzero(np.isin(flows["server"], flows["server"][flows["attack"] > 0]))
    rows = rows[:: len(rows) // 200_000 + 1]
    fields = {
        "source address": workload.public,
        "source port": flows["sport"],
        "sequence number": flows["seed"],  # from which it is drawn
        "round-trip time": flows["lag"],
        "time within the window": flows["start"] % audit.site.window,
    }
    for name, values in fields.items():
        findings.append(_predicts(name, values[rows], flows["attack"][rows] > 0, GIVEAWAY_AUC))
    truths = Lessons(training_site(audit.site), TRAIN, lambda *_: None).truths
    attacked = np.array([(truth.label > 0).any(axis=0) for truth in truths])
    clock = np.broadcast_to(np.arange(attacked.shape[1]), attacked.shape)
    if len(truths) < 20:
        return [*findings, (True, f"the clock in training: not tested, with only {len(truths)} episodes")]
    return [*findings, _predicts("the clock in training", clock.ravel(), attacked.ravel(), CLOCK_AUC)]


def _predicts(name: str, values: np.ndarray, attack: np.ndarray, limit: float) -> Finding:
    """Can a small tree, grown on the first half, tell the second half's labels from this one value?"""
    half = len(values) // 2
    if len(np.unique(attack[half:])) < 2:
        return True, f"{name}: not tested, since these hosts get no benign flows"
    column = values.astype(np.float64)[:, None] - float(values.min())
    tree = DecisionTreeClassifier(max_leaf_nodes=32, random_state=0).fit(column[:half], attack[:half])
    auc = roc_auc_score(attack[half:], tree.predict_proba(column[half:])[:, -1])
    return auc < limit, f"{name}: ROC-AUC {auc:.2f}"


def truncation(audit: Audit) -> list[Finding]:
    """Cutting the trace short leaves the earlier scores as they were: nothing reads the future."""
    whole = audit.attacked
    cut = audit.trace(
        replace(whole.workload, duration=(whole.truth.windows_of(whole.truth.attacks[0]).start + 3) * audit.site.window)
    )
    findings = []
    for model in audit.models:
        short = audit.score(model, cut)
        change = np.nanmax(abs(short - audit.score(model, whole)[:, : short.shape[1]]) / (1 + abs(short)))
        findings.append((change < 1e-3, f"{model.name}: scores change by at most {change:.1e}"))
    return findings


def seeds(audit: Audit) -> list[Finding]:
    """Training, calibration and the run draw different flows, even when given the same seed."""
    scenario = audit.site.scenario
    same_seed = replace(
        audit.site,
        scenario=scenario.model_copy(update={"seed": scenario.detectors.training.seed}),
        duration=min(audit.site.duration, 600),
    )
    drawn = {
        "the run": plan_run(same_seed),
        "training": make_episode(training_site(audit.site), TRAIN, 0),
        "calibration": make_episode(audit.site, VALIDATE, 0),
    }
    names, findings = list(drawn), []
    for one, other in zip(names, names[1:] + names[:1], strict=True):
        shared = np.isin(drawn[one].flows["seed"], drawn[other].flows["seed"]).mean()
        findings.append((shared < 0.01, f"{one} shares {shared:.1%} of its flows' draws with {other}"))
    return findings
