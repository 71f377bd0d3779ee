"""What each monitored host sees of a workload that crosses the modelled links, window by window."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from detector.features import summarise
from testbed.site import Site
from testbed.workload import Dice, Workload
from topology.transit import Transit
from traffic.flows import PLANNED
from traffic.meter import Meter
from traffic.schedule import Schedule


@dataclass
class Seen:
    """One window at every agent."""

    windows: np.ndarray  # (agents, features)
    packets: np.ndarray  # PACKET
    sent: int
    transit: Transit


def observe(site: Site, workload: Workload, dice: Dice, tail: bool = False) -> Iterator[Seen]:
    """Send the workload across the links. With `tail`, a last item holds what comes after the last window."""
    schedule, meter = Schedule(workload.flows, workload.script), Meter()
    transit = Transit(site.plan, site.timeline, site.agents.tolist(), dice("links"))
    under_way, count = np.zeros(0, PLANNED), site.windows_in(workload.duration)
    stopped = ~site.running() if len(site.timeline) > 1 else np.zeros((0, 0), bool)
    for window in range(count + tail):
        if 0 < window < stopped.shape[1] and (fresh := stopped[:, window - 1] & ~stopped[:, window]).any():
            meter.forget(site.agents[fresh])
        start, end = window * site.window, (window + 1) * site.window if window < count else math.inf
        sent = schedule.until(min(end, workload.duration))
        planned = np.concatenate([under_way.view(np.uint8), sent.view(np.uint8)]).view(PLANNED)
        sightings, flying = transit.advance(workload.journeys(sent, site.plan), end)
        packets, under_way = workload.seen(planned, sightings, site.plan), planned.take(flying)
        meter.feed(packets)
        yield Seen(
            summarise(meter.close(end), site.agent_of, len(site.agents), start, end), packets, len(sent), transit
        )
