"""Evidence that each fault happened, from what was recorded while it was on, and what it did to detection."""

from typing import Any

import numpy as np

from testbed.config.faults import Fault
from testbed.config.scenario import Scenario
from testbed.engine.outcome import Outcome
from testbed.metrics.detection import false_incidents, watched
from testbed.plan.site import Site
from testbed.plan.truth import Truth


def fault_spans(scenario: Scenario, duration: float) -> list[tuple[Fault, float, float]]:
    """Each time that a fault begins, and until when it lasts. The metrics have an entry for each."""
    return [(fault, *span) for fault in scenario.faults for span in fault.spans(duration)]


def fault_names(fault: Fault) -> list[list[str]]:
    """The hosts or the link that it names: one list, or a partition's two."""
    if fault.partition:
        return [*fault.partition]
    return [[fault.link] if fault.link else getattr(fault, fault.kind)]


def measure_faults(site: Site, outcome: Outcome, got: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    """`got` is what `gossip.deliveries` gives."""
    log, reports = outcome.datagrams, []
    ends = (np.arange(outcome.decided.shape[1]) + 1) * site.window
    whole = ((got["reached"] == got["peers"]) & (np.isfinite(outcome.decided) >= _meant_to_run(site, ends))).all(axis=0)
    for fault, at, until in fault_spans(site.scenario, site.duration):
        windows, sent = (ends >= at) & (ends < until), (log["sent"] >= at) & (log["sent"] < until)
        healed = (ends >= until) & whole
        hops, pairs = (log["arrived"] - log["sent"])[sent & ~np.isnan(log["read"])], got["peers"][:, windows].sum()
        applied = [phase["applied_s"] for phase in outcome.health.get("phases", []) if phase["planned_s"] == at]
        reports.append(
            {
                "kind": fault.kind,
                "at_s": at,
                "applied_s": next(iter(applied), at if at < site.duration else None),
                "until_s": until if fault.length else None,
                "undecided_windows": int(np.isnan(outcome.decided[:, windows]).sum()),
                "datagrams_lost": int(np.isnan(log["read"][sent]).sum()),
                "slowest_hop_ms": float(hops.max() * 1e3) if len(hops) else None,
                "coverage": float(got["reached"][:, windows].sum() / pairs) if pairs else None,
                "recovered_after_s": float(ends[healed][0] - until) if healed.any() else None,
            }
        )
    return reports


def with_effects(
    reports: list[dict[str, Any]],
    scenario: Scenario,
    duration: float,
    truth: Truth,
    scores: dict[str, np.ndarray],
    detectors: dict[str, Any],
) -> list[dict[str, Any]]:
    """Adds where each fault was, and how each detector did while it lasted. A liar, for one, breaks nothing else.

    `detectors` are the metrics' entries.
    """
    if not reports:
        return []
    truth, effects = truth.since(scenario.warm_up), []
    ends = (np.arange(truth.label.shape[1]) + 1) * truth.window
    quiet = {name: watched(scores[name], truth) for name in detectors}
    false = {name: quiet[name] & (scores[name] > entry["threshold"]).any(axis=0) for name, entry in detectors.items()}
    for report, (fault, at, until) in zip(reports, fault_spans(scenario, duration), strict=True):
        windows, during = (ends >= at) & (ends < until), {}
        for name, entry in detectors.items():
            met = [
                attack["caught"] for attack in entry["per_attack"] if at < attack["end_s"] and attack["start_s"] < until
            ]
            incidents = false_incidents(false[name] & windows, truth) if quiet[name][windows].any() else None
            during[name] = {"attacks": len(met) - met.count(None), "caught": met.count(True), "false_alerts": incidents}
        where = " | ".join(", ".join(side) for side in fault_names(fault))
        effects.append({"kind": fault.kind, "where": where, "how": _how(fault)} | report | {"detectors": during})
    return effects


def _how(fault: Fault) -> str:
    """Such as "mode loud" or "delay 40ms, loss 20%"."""
    settings = fault.model_dump(mode="json", exclude_defaults=True, exclude={"at", "length", "every", fault.kind})
    return ", ".join(key if value is True else f"{key} {value}" for key, value in settings.items())


def _meant_to_run(site: Site, ends: np.ndarray) -> np.ndarray:
    """(agents, windows): no fault stops it at the window's end."""
    phase = np.searchsorted([phase.start for phase in site.timeline], ends, side="right") - 1
    return ~np.array([phase.stopped[site.agents] for phase in site.timeline])[phase].T
