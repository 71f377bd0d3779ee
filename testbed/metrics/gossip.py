"""Gossip figures from the datagram log, each split into link delay, timer wait and CPU wait.

A hop's link delay runs from the kernel's time of sending to the kernel's time of arrival. A message's time
to complete is split along the chain of datagrams that led to its last delivery: what is neither link delay
nor a timer on that chain was spent waiting for a CPU.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from detector.gossip import wire
from detector.gossip.routes import ALERT, CROSS, NEWS, OF_EXCHANGE, SHARE, WANT, WITH_MESSAGES, WITH_REPORTS
from notation import ETHERNET
from testbed.engine.gossip_setup import message_width
from testbed.engine.models import Model
from testbed.engine.outcome import GossipCost, Outcome, from_masks
from testbed.plan.site import Site
from topology.paths import SKIPPED

INFLATED = 0.2  # the CPU share above which a latency says more about this machine than about the network


def deliveries(site: Site, outcome: Outcome, kinds: Sequence[int] = WITH_MESSAGES) -> dict[str, np.ndarray]:
    """By (agent, window) of origin: `peers` that should get the message, those `reached` by the deadline,
    when it was `first_sent`, and the `last` delivery's row in the log. Only datagrams of those kinds count."""
    log, shape = outcome.datagrams, outcome.decided.shape
    running = ~np.isnan(outcome.decided)
    rows = np.flatnonzero(np.isin(log["kind"], WITH_MESSAGES) & (log["window"] < shape[1]))
    first_sent, reached, last = np.full(shape, np.inf), np.zeros(shape, np.int64), np.full(shape, -1)
    np.minimum.at(first_sent, (log["sender"][rows], log["window"][rows]), log["sent"][rows])
    rows = rows[np.isin(log["kind"][rows], kinds)]
    in_time = log["read"][rows] <= (log["window"][rows] + 1) * site.window + site.scenario.gossip.deadline
    rows = rows[in_time & running[log["receiver"][rows], log["window"][rows]]]
    rows = rows[log["read"][rows].argsort(kind="stable")]
    starts, widest = np.array([members.start for members in site.peer_groups]), max(map(len, site.peer_groups))
    for part in np.array_split(rows, 1 + len(rows) // 100_000):
        which, places = np.nonzero(from_masks(log["new"][part], widest))
        index = starts[site.peer_group[log["receiver"][part[which]]]] + places, log["window"][part[which]]
        np.add.at(reached, index, 1)
        last[index] = part[which]  # of repeated indices, NumPy keeps the last
    peers = (np.add.reduceat(running.astype(np.int64), starts)[site.peer_group] - 1) * running
    return {"peers": peers, "reached": reached * running, "first_sent": first_sent, "last": last}


def measure_gossip(site: Site, outcome: Outcome, got: dict[str, np.ndarray]) -> dict[str, Any]:
    log = outcome.datagrams
    # The relay stands in for the wire, but the time by which it is late is this machine's.
    late_links = 1 if site.plan.backbone.wan else 2  # with several routers, the relay catches up on all but the last
    slip = late_links * outcome.health.get("relay_lateness_ms", 0) / 1e3
    link = np.maximum(log["arrived"] - log["sent"] - slip, 0)
    if outcome.queued is not None:  # netem is late too on a busy machine, and does not say by how much
        link = np.minimum(link, longest_link_delay(site, log, outcome.queued))
    hops = np.isin(log["kind"], WITH_MESSAGES) & ~np.isnan(log["read"])
    hop = _figures((log["read"] - log["sent"])[hops], link[hops], np.zeros(hops.sum()))

    whole = (got["reached"] == got["peers"]) & (got["peers"] > 0)
    row = got["last"][whole]
    total, on_links, on_timers = log["read"][row] - got["first_sent"][whole], np.zeros(len(row)), np.zeros(len(row))
    while (more := row >= 0).any():
        on_links[more] += np.nan_to_num(link[row[more]])
        on_timers[more] += log["timer"][row[more]]
        row[more] = log["cause"][row[more]]
    on_links = np.minimum(on_links, total)  # the chain can begin before this message was first sent
    complete = _figures(total, on_links, np.minimum(on_timers, total - on_links))

    shares = [figure["cpu"] / (figure["cpu"] + figure["link"]) for figure in (hop, complete) if figure["link"]]
    share = max(shares, default=None)
    cure = None
    if share and share > INFLATED and site.plan.links["delay"].any():
        cure = math.ceil(1.25 * site.scenario.slowdown * share / (1 - share) * (1 - INFLATED) / INFLATED)
    agent_seconds = np.isfinite(outcome.decided).sum() * site.window
    return {
        "agents": len(site.agents),
        "peer_groups": len(site.peer_groups),
        "coverage": float(got["reached"].sum() / got["peers"].sum()) if got["peers"].any() else None,
        "hop_ms": hop,
        "complete_ms": complete,
        "cpu_share": share,
        "slowdown_to_cure": cure,
        "bytes_per_agent_s": float(log["size"].sum(dtype=np.int64) / agent_seconds) if agent_seconds else None,
        "datagrams": len(log),
        "datagrams_lost": int(np.isnan(log["read"]).sum()),
        "alerts": _alerts(site, outcome),
    } | ({"organisations": _organisations(site, outcome)} if site.plan.organisations else {})


def _organisations(site: Site, outcome: Outcome) -> dict[str, Any]:
    """A message reaches colleagues as it is, and other organisations in reports."""
    log, running, names = outcome.datagrams, np.isfinite(outcome.decided), [*site.plan.organisations]
    colleagues = np.array([running[hosts].sum(axis=0) - 1 for hosts in site.peering.colleagues]) * running
    figures: dict[str, Any] = {"count": len(names)}
    for scope, kinds in (("within", [SHARE]), ("between", WITH_REPORTS)):
        got = deliveries(site, outcome, kinds)
        peers = colleagues if scope == "within" else got["peers"] - colleagues
        whole = (got["reached"] == peers) & (peers > 0)
        spans = 1e3 * (log["read"][got["last"][whole]] - got["first_sent"][whole])
        figures[scope] = {
            "coverage": float(got["reached"].sum() / peers.sum()) if peers.any() else None,
            "complete_ms": {
                f"p{q}": round(float(np.percentile(spans, q)), 4) if len(spans) else None for q in (50, 99)
            },
        }
    dropped: Counter[str] = Counter()
    for sender, count in outcome.false_reports.dropped.items():
        dropped[names[site.peering.organisation[sender]]] += count
    false = {
        "sent": outcome.false_reports.sent,
        "dropped": dropped.total(),
        "dropped_from": dict(sorted(dropped.items())),
    }
    figures["longest_path_ms"] = round(1e3 * site.peering.longest_trip, 4)
    return figures | {"alert_ms": _alert_spans(site, outcome), "false_reports": false}


def gossip_by_detector(site: Site, models: Sequence[Model], outcome: Outcome) -> dict[str, dict[str, Any]]:
    """One that shares floats is charged for its own, and for the headers of the datagrams that carry them."""
    log, width = outcome.datagrams, message_width(models)
    sizes, header = log["size"][np.isin(log["kind"], OF_EXCHANGE)], wire.size(WANT, 0, 0)
    headers = header * len(sizes)
    floats, figures = int(sizes.sum(dtype=np.int64)) - headers, {}
    for model in models:
        if model.shares_bytes:
            figures[model.name] = measure_cost(site, outcome.transfers[model.name])
        elif model.width:
            cost = _float_deliveries(site, outcome, site.placed(model.name))
            cost.sent = headers + floats * model.width // width
            figures[model.name] = measure_cost(site, cost, senders=int(np.isfinite(outcome.decided).sum()))
        else:
            figures[model.name] = {"bytes_per_agent_s": 0.0, "wait_ms": 0.0, "coverage": None}
    return figures


def _float_deliveries(site: Site, outcome: Outcome, placed: np.ndarray) -> GossipCost:
    cost = GossipCost.empty(outcome.decided.shape)
    waited = outcome.decided - outcome.alone if outcome.waited is None else outcome.waited
    for members in site.peer_groups:
        for agent in members.start + np.flatnonzero(placed[members]):
            own, heard = cost.deliveries[agent], from_masks(outcome.heard[agent], len(members)) & placed[members]
            own["decided"], own["waited"] = outcome.decided[agent], waited[agent]
            own["heard"] = np.maximum(heard.sum(axis=1) - 1, 0)
    return cost


def measure_cost(site: Site, cost: GossipCost, senders: int | None = None) -> dict[str, Any]:
    """`senders` counts the host-windows that sent its bytes, if those are more than the detector's own."""
    running = np.isfinite(cost.deliveries["decided"])
    together = np.add.reduceat(running.astype(np.int64), [members.start for members in site.peer_groups])
    due, seconds = int((together * (together - 1)).sum()), (senders or int(running.sum())) * site.window
    return {
        "bytes_per_agent_s": cost.sent / seconds if seconds else None,
        "wait_ms": 1e3 * float(cost.deliveries["waited"][running].mean(dtype=np.float64)) if running.any() else None,
        "coverage": min(int(cost.deliveries["heard"][running].sum()) / due, 1.0) if due else None,
    }


def longest_link_delay(site: Site, log: np.ndarray, queued: np.ndarray) -> np.ndarray:
    """By datagram: the most that its links can account for. That is their worst settings, the traffic's queue
    by direction, and a wait for all the other gossip of its window."""
    plan, links = site.plan, np.stack([phase.links.ravel() for phase in site.timeline])
    slowest, rate = (links["delay"] + links["jitter"]).max(axis=0), links["rate"].min(axis=0)
    senders, receivers = site.agents[log["sender"]], site.agents[log["receiver"]]
    phase_of = np.searchsorted([phase.start for phase in site.timeline[1:]], log["sent"], side="right")
    total, window, bits = np.zeros(len(log)), log["window"].astype(np.int64), 8.0 * (log["size"] + ETHERNET)
    for routes in {id(phase.routes): phase.routes for phase in site.timeline}.values():
        rows = np.array([phase.routes is routes for phase in site.timeline])[phase_of]
        for direction in plan.path(senders[rows], receivers[rows], routes):
            crossed = direction != SKIPPED
            together = np.unique(window[rows] * len(queued) + direction, return_inverse=True)[1]
            waiting = np.bincount(together, bits[rows] * crossed)[together] / rate[direction]
            total[rows] += crossed * (slowest[direction] + queued[direction] + waiting)
    return total


def _figures(total: np.ndarray, link: np.ndarray, timer: np.ndarray) -> dict[str, Any]:
    """Percentiles of the total, and the means of its parts, in milliseconds."""
    if not len(total):
        return dict.fromkeys(("p50", "p99", "link", "timer", "cpu"))
    values = *np.percentile(total, [50, 99]), link.mean(), timer.mean(), (total - link - timer).mean()
    return {
        name: abs(round(1e3 * float(v), 4))
        for name, v in zip(("p50", "p99", "link", "timer", "cpu"), values, strict=True)
    }


def _when_alerted(site: Site, outcome: Outcome) -> tuple[np.ndarray, np.ndarray]:
    """The windows in which alerts were gossiped and, by agent and those, when it knew of one; infinite if never."""
    log = outcome.datagrams
    log = log[np.isin(log["kind"], (ALERT, NEWS, CROSS)) & (log["window"] < outcome.decided.shape[1])]
    windows, column = np.unique(log["window"], return_inverse=True)
    knew = np.full((len(site.agents), len(windows)), np.inf)
    np.fmin.at(knew, (log["receiver"], column), log["read"])
    np.fmin.at(knew, (log["sender"], column), log["sent"])
    return windows, knew


def _alert_spans(site: Site, outcome: Outcome) -> dict[str, float | None]:
    """Medians of the time from the first who knew to the last: among colleagues, and among organisations."""
    knew = np.ma.masked_invalid(_when_alerted(site, outcome)[1])
    by_organisation = [knew[np.isin(site.agents, hosts)] for hosts in site.plan.organisations.values()]
    if not (by_organisation := [own for own in by_organisation if own.size]):
        return {"within": None, "between": None}
    firsts = np.ma.stack([own.min(axis=0) for own in by_organisation])
    figures = {}
    for scope, groups in (("within", by_organisation), ("between", [firsts])):
        spans = np.concatenate([own.ptp(axis=0)[own.count(axis=0) > 1].compressed() for own in groups])
        figures[scope] = round(1e3 * float(np.median(spans)), 4) if len(spans) else None
    return figures


def _alerts(site: Site, outcome: Outcome) -> dict[str, Any]:
    """For each window in which alerts were gossiped: who came to know of one, and how soon the last did."""
    windows, knew = _when_alerted(site, outcome)
    region = np.array([delegations[0].start for delegations in site.peering.region])
    told = np.zeros(knew.shape, bool)
    np.logical_or.at(told, region, np.isfinite(knew))
    due = told[region] & np.isfinite(outcome.decided[:, windows])
    spans = np.where(due, knew, -np.inf).max(axis=0, initial=-np.inf) - knew.min(axis=0, initial=np.inf)
    spans = spans[np.isfinite(spans)]
    return {
        "windows": len(windows),
        "coverage": float(np.isfinite(knew[due]).mean()) if due.any() else None,
        "last_host_ms": float(np.median(spans) * 1e3) if len(spans) else None,
    }
