"""Evidence that each fault happened, from what was recorded while it was on, and the time to recover."""

from typing import Any

import numpy as np

from testbed.engine.outcome import Outcome
from testbed.plan.site import Site


def measure_faults(site: Site, outcome: Outcome, got: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    """`got` is what `gossip.deliveries` gives."""
    log, reports = outcome.datagrams, []
    ends = (np.arange(outcome.decided.shape[1]) + 1) * site.window
    whole = ((got["reached"] == got["peers"]) & (np.isfinite(outcome.decided) >= _meant_to_run(site, ends))).all(axis=0)
    for fault, at, until in [(each, *span) for each in site.scenario.faults for span in each.spans(site.duration)]:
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


def _meant_to_run(site: Site, ends: np.ndarray) -> np.ndarray:
    """(agents, windows): no fault stops it at the window's end."""
    phase = np.searchsorted([phase.start for phase in site.timeline], ends, side="right") - 1
    return ~np.array([phase.stopped[site.agents] for phase in site.timeline])[phase].T
