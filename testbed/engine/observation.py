"""What each monitored host sees of a workload that crosses the modelled links, window by window."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from detector.interface import Traffic
from testbed.engine.service.model import ServerModel
from testbed.engine.window_meter import WindowMeter
from testbed.plan.seeds import RandomStreams
from testbed.plan.site import Site
from testbed.plan.workload import Workload
from topology.links import CAUSES, FILTERED
from topology.transit import Transit
from traffic.answers import LostRequests
from traffic.flows import BENIGN, PLANNED


@dataclass
class Seen:
    """One window at every agent."""

    windows: np.ndarray  # (agents, features)
    classed: np.ndarray  # a table of classed flows
    traffic: list[Traffic]  # by agent, if the meter was asked for any
    packets: np.ndarray  # PACKET
    transit: Transit
    counts: "PacketCounts"  # of the whole run so far
    servers: ServerModel | None

    def congestion(self) -> np.ndarray:
        """That of the links, from all the traffic. It can be asked for once in a window."""
        return (self.servers or self.transit).congestion()


@dataclass
class PacketCounts:
    sent: int = 0
    seen: int = 0  # at monitored nodes
    withheld: int = 0  # because of an outage
    lost: np.ndarray = field(default_factory=lambda: np.zeros((2, len(CAUSES)), np.int64))  # benign, then attack

    def losses(self) -> dict[str, Any]:
        """As metrics.json has them."""
        benign, attack = (dict(zip(CAUSES, row, strict=True)) for row in self.lost.tolist())
        return {"lost": {"benign": benign, "attack": attack}, "withheld": self.withheld}


def observe(
    site: Site,
    workload: Workload,
    randomness: RandomStreams,
    tail: bool = False,
    meter: WindowMeter | None = None,
    orders: np.ndarray | None = None,
) -> Iterator[Seen]:
    """Send the workload across the links. With `tail`, a last item holds what comes after the last window.

    `orders` are those of a response in an earlier pass, which this one repeats.
    """
    schedule, meter, counts = workload.as_frames().schedule(), meter or WindowMeter(site.agent_of), PacketCounts()
    flows, lost_requests = workload.flows, LostRequests(workload.flows)
    transit = Transit(site.plan, site.timeline, site.agents.tolist(), randomness("links"))
    under_way, count = np.zeros(0, PLANNED), site.windows_in(workload.duration)
    restarted = restarts(site)
    servers = ServerModel(site, workload, randomness("servers")) if site.listeners else None
    if servers and orders is not None and len(orders):
        servers.obey(orders)
    for window in range(count + tail):
        if window in restarted:
            meter.forget(restarted[window])
        start, end = window * site.window, (window + 1) * site.window if window < count else math.inf
        sent = schedule.until(min(end, workload.duration))
        planned = np.concatenate([under_way.view(np.uint8), sent.view(np.uint8)]).view(PLANNED)
        journeys = workload.journeys(sent, site.plan)
        if servers:
            journeys["forged"][servers.advance(sent, min(end, workload.duration))] += FILTERED
        sightings, flying = transit.advance(journeys, end)
        packets, under_way = workload.seen(planned, sightings, site.plan), planned.take(flying)
        rows_seen = sightings["row"]
        if transit.dropped:
            rows, causes = transit.losses()
            lost = planned.take(rows)
            np.add.at(counts.lost, ((flows["attack"][lost["flow"]] > BENIGN).astype(int), causes), 1)
            lost_requests.note(lost, start)
            # A host's meter leaves out its own reply to such a packet; the client must not get that reply either.
            kept = ~(packets["reply"] & lost_requests.unasked(planned)[rows_seen] & ~packets["outgoing"])
            packets, rows_seen = packets[kept], rows_seen[kept]
        flows_seen = planned["flow"][rows_seen]
        if servers:
            packets, flows_seen = servers.add_seen(packets, flows_seen)
            counts.sent += servers.take_counts(counts.lost)
        counts.sent, counts.seen, counts.withheld = (
            counts.sent + len(sent),
            counts.seen + len(packets),
            schedule.withheld,
        )
        meter.feed(packets, np.sign(flows["attack"][flows_seen]) if meter.labelled else 0)
        yield Seen(*meter.read(window, start, end), packets, transit, counts, servers)


def gather(observed: Iterable[Seen]) -> tuple[np.ndarray, np.ndarray]:
    """The (agents, windows, features), and the table of all the classed flows."""
    windows, classed = zip(*((seen.windows, seen.classed) for seen in observed), strict=True)
    return np.stack(windows, axis=1), np.concatenate(classed)


def restarts(site: Site) -> dict[int, np.ndarray]:
    """By window: the nodes whose detector starts afresh in it."""
    if len(site.timeline) == 1:
        return {}
    running = site.running()
    fresh = running[:, 1:] & ~running[:, :-1]
    return {before + 1: site.agents[fresh[:, before]] for before in np.flatnonzero(fresh.any(axis=0)).tolist()}
