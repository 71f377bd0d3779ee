"""Whether an emulated run kept up, from the logs that left the seal."""

from collections import Counter

import numpy as np

from testbed.engine.emulate.live.logs import Logs
from testbed.engine.outcome import Outcome
from testbed.plan.site import Site

LATE_S = 0.1  # past the deadline, before a decision counts as having missed it


def check_validity(
    site: Site, outcome: Outcome, logs: Logs, expected: int | None, planned: int | None, lossless: bool
) -> None:
    """Fill in the packet counts, the health figures and the reasons for which the run is invalid."""
    slices, agents, reasons = logs.slices.read(), logs.notes("agent"), outcome.invalid_reasons
    relay, captured = next(iter(logs.notes("relay")), None), len(logs.packets.read())
    planned = int(slices["planned"].sum()) if planned is None else planned
    drops = sum(agent["drops"] for agent in agents) + int(relay["overflow"] if relay else 0)
    if lossless and expected:  # then whatever is missing was lost by the machine, wherever that was
        drops = max(drops, expected - captured)
    on_time = int(slices["on_time"].sum())
    outcome.packets = {
        "planned": planned, "sent": int(slices["sent"].sum()), "sent_on_time": on_time,
        "captured": captured, "expected": expected, "capture_drops": drops,
    }  # fmt: skip
    deadline, count = site.scenario.gossip.deadline, outcome.decided.shape[1]
    due = site.running(deadline + LATE_S)[:, :count]
    decided = np.fmax.reduce([outcome.decided, *(cost.deliveries["decided"] for cost in outcome.transfers.values())])
    lateness = decided - (np.arange(count) + 1) * site.window - deadline
    missed = int((due & ~(lateness <= LATE_S)).sum())
    outcome.health |= logs.notes("links")[0] | {
        "latest_packet_ms": float(slices["latest"].max(initial=0) * 1e3),
        "missed_deadlines": missed,
        "memory_mib_per_agent": float(np.mean([agent["memory_mib"] for agent in agents])) if agents else None,
        "rejected_datagrams": dict(sum((Counter(agent["rejected"]) for agent in agents), Counter())),
        "phases": logs.notes("phase"),
    }
    strain = []
    if on_time < 0.99 * planned:
        strain.append(f"only {on_time / planned:.1%} of the planned packets were sent within 100 ms of schedule")
    if drops > 0.001 * max(expected or captured, 1):
        strain.append(f"{drops:,} packets were lost that the scenario did not ask to lose")
    if missed > 0.01 * due.sum():
        strain.append(f"{missed} of {due.sum()} decisions missed their deadline")
    if relay and relay["frames"]:
        outcome.health["relay_lateness_ms"] = relay["late_s"] / relay["frames"] * 1e3 / site.scenario.slowdown
        outcome.health["relay_drops"] = {"lost": int(relay["lost"]), "full_queue": int(relay["full"])}
        if relay["late"] > 0.01 * relay["frames"]:
            strain.append(f"the link relay fell behind on {relay['late'] / relay['frames']:.1%} of its frames")
    lost = clock_steps(logs) + logs.notes("lost")
    remedy = "lower the rates" if site.runs_programs else f"try --set slowdown={cure(site, outcome):g}"
    advice = "" if lost else f"; stop other work on this machine, or {remedy}"
    reasons += lost + [reason + advice for reason in strain]


def clock_steps(logs: Logs) -> list[str]:
    """The kernel stamps packets by the wall clock, so a step of it ends the run."""
    steps = [note["seconds"] for note in logs.notes("clock_step")]
    return [
        f"the wall clock stepped {'forward' if step > 0 else 'back'} by {abs(step):,.3f} s, which spoils packet times; "
        "run again, and keep the machine from sleeping or setting its clock meanwhile"
        for step in steps
    ]


def decisions_before_step(logs: Logs) -> np.ndarray:
    """After a step forward, the agents rush through windows that have not happened."""
    rows = logs.decisions.read()
    for note in logs.notes("clock_step"):
        rows = rows[rows["decided"] <= note["noticed_s"]]
    return rows


def cure(site: Site, outcome: Outcome) -> float:
    """A slowdown under which the latest packet and the latest decision would have been in time, twice over."""
    waits = outcome.decided - (np.arange(outcome.decided.shape[1]) + 1) * site.window
    backlog = max(outcome.health["latest_packet_ms"] / 1e3, float(np.nanmax(waits)) - site.scenario.gossip.deadline)
    overload = max(1 + backlog / site.window, outcome.packets["planned"] / max(outcome.packets["sent"], 1))
    return float(np.ceil(2 * site.scenario.slowdown * overload))
