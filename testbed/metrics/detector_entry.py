"""Each detector's entry in metrics.json: its scoring, and what it made of its peers and of newcomers."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from testbed.engine.models import Model
from testbed.engine.outcome import GossipCost
from testbed.metrics.classification import roc_auc
from testbed.metrics.detection import Scored, Scorer
from testbed.plan.site import Site
from testbed.plan.truth import Truth

SUSPECT, SUSPECT_WINDOWS = 0.25, 10  # the share of windows in which its peers set a host aside; and how many
SETTLED = 10  # the window from which a newcomer is compared with its peers


def measure_all(
    site: Site,
    models: Sequence[Model],
    scores: dict[str, np.ndarray],
    opinions: dict[str, Any],
    decided: np.ndarray,
    alone: np.ndarray,
    truth: Truth,
    transfers: dict[str, GossipCost],
    gossip: dict[str, dict[str, Any]],
) -> dict[str, Any]:
    """`gossip` has the figures of those whose messages were carried."""
    results, counted, scorer = {}, site.counted[:, : decided.shape[1]], Scorer.of(site.scenario, truth)
    for model in models:
        own, placed, calibration = scores[model.name], site.placed(model.name), model.calibration
        scored = Scored(model.name, model.threshold, own, decision_times(model, decided, alone, transfers), placed)
        results[model.name] = (
            scorer.measure(scored, site.names, counted)
            | {"calibration": str(calibration), "calibrated_by": calibration.method, "floats_shared": model.width}
            | {"gossip": gossip.get(model.name)}
            | _of_peers(opinions.get(model.name, {}))
            | _by_organisation(site, scorer, scored)
            | _of_newcomers(site, own, scorer.truth, placed[:, None] & counted)
        )
    return results


def decision_times(
    model: Model, decided: np.ndarray, alone: np.ndarray, transfers: dict[str, GossipCost]
) -> np.ndarray:
    """A detector that shares nothing is timed by `alone`, which leaves out the wait for gossip, and one that shares
    bytes by its own transfers. An outside detector has its alerts' times there."""
    if model.name in transfers:
        return transfers[model.name].deliveries["decided"]
    return decided if model.width else alone


def _by_organisation(site: Site, scorer: Scorer, scored: Scored) -> dict[str, Any]:
    """How each one's own hosts did, on the attacks that reached them."""
    figures, truth = {}, scorer.truth
    for name, hosts in site.plan.organisations.items():
        own = np.isin(site.agents, hosts) & scored.placed
        if not own.any():
            continue
        attacks = [replace(attack, agents=[agent for agent in attack.agents if own[agent]]) for attack in truth.attacks]
        elsewhere = [attack for attack in attacks if not attack.agents]
        theirs = replace(truth, attacks=[a for a in attacks if a.agents], unscored=truth.unscored + elsewhere)
        scores = np.where(own[:, None], scored.scores, np.nan)
        found = replace(scorer, truth=theirs).detection(replace(scored, scores=scores))
        figures[name] = {key: found[key] for key in ("attacks", "caught", "time_to_detect_s", "false_alerts_per_hour")}
    return {"per_organisation": figures} if figures else {}


def _of_peers(opinions: dict[str, dict[str, Any]]) -> dict[str, Any]:
    records = defaultdict(list)
    for opinion in opinions.values():
        for peer, (strayed, heard) in opinion.get("strayed", {}).items():
            records[peer].append((strayed / heard, strayed))
    usual = {peer: np.median(values, axis=0).tolist() for peer, values in records.items()}
    suspects = {peer: share for peer, (share, count) in usual.items() if share >= SUSPECT and count >= SUSPECT_WINDOWS}
    neighbours = {host: opinion["neighbours"] for host, opinion in opinions.items() if "neighbours" in opinion}
    return ({"suspects": suspects} if records else {}) | ({"neighbours": neighbours} if neighbours else {})


def _of_newcomers(site: Site, scores: np.ndarray, truth: Truth, counted: np.ndarray) -> dict[str, Any]:
    """ROC-AUC from the tenth window after each join, beside that of the settled hosts in the same windows."""
    absent = site.absent[:, : scores.shape[1]]
    steps = np.arange(absent.shape[1])
    age = steps - np.maximum.accumulate(np.where(absent, steps, -1), axis=1)  # 1 in its first window
    joined = np.isin(site.names, [*site.deployment.newcomers])[:, None]
    new = joined & (age >= SETTLED) & counted & (truth.label >= 0)
    if not new.any():
        return {}
    beside = np.zeros(new.shape, bool)
    np.logical_or.at(beside, site.peer_group, new)
    old = beside[site.peer_group] & ~joined & counted & (truth.label >= 0)
    areas = [roc_auc(scores[picked], truth.label[picked] > 0) for picked in (new, old)]
    return {"newcomers": {"joins": int((new & (age == SETTLED)).sum()), "roc_auc": areas[0], "peers_roc_auc": areas[1]}}
