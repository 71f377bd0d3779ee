"""Gossip on the virtual clock."""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from detector.gossip import wire
from detector.gossip.between import OrganisationExchange
from detector.gossip.exchange import START_S, Exchange
from detector.gossip.reports import ModelledSigner
from detector.gossip.routes import Send
from testbed.engine.gossip_setup import make_alerts, make_exchange, make_reports, make_tamperer
from testbed.engine.outcome import DATAGRAM, FalseReports, to_mask
from testbed.plan.seeds import RandomStreams
from testbed.plan.site import Site
from topology.transit import DatagramLinks

_START, _WAKE = -1, -2  # in place of a row, for the events that are no datagram's arrival
# The fields of a row of DATAGRAM. Rows are plain lists, since there is one for every datagram.
_WINDOW, _SENDER, _KIND, _ARRIVED, _READ, _NEW = map(
    (DATAGRAM.names or ()).index, ("window", "sender", "kind", "arrived", "read", "new")
)


class SimulatedGossip:
    """Drives the agents' gossip machines on the virtual clock, and logs their datagrams."""

    def __init__(self, site: Site, summed: np.ndarray, randomness: RandomStreams) -> None:
        self._site, self._width, self._nodes = site, len(summed), site.agents.tolist()
        self.links = DatagramLinks(site.plan, site.timeline, int(randomness("gossip").integers(1 << 32)))
        agents, organisation = range(len(site.agents)), site.peering.organisation
        self._reports = [make_reports(site, agent, summed, ModelledSigner(agent, organisation)) for agent in agents]
        self._tamperers = {
            agent: tamperer for agent in agents if (tamperer := make_tamperer(site, agent, self._reports[agent]))
        }
        self._exchanges = [self._new_exchange(agent) for agent in agents]
        self.log, self._logged = [np.zeros(0, DATAGRAM)], 0

    def false_reports(self) -> FalseReports:
        dropped = sum((reports.rejected for reports in self._reports if reports), Counter())
        return FalseReports(sum(tamperer.sent for tamperer in self._tamperers.values()), dropped)

    def _new_exchange(self, agent: int) -> Exchange | OrganisationExchange:
        return make_exchange(self._site, agent, self._width, self._reports[agent])

    def exchange(self, window: int, running: np.ndarray, heard: np.ndarray, decided: np.ndarray) -> None:
        site, end = self._site, (window + 1) * self._site.window
        deadline = end + site.scenario.gossip.deadline
        for agent in np.flatnonzero(running[:, window] & ~running[:, max(window - 1, 0)]).tolist():
            self._exchanges[agent] = self._new_exchange(agent)
        for members, stagger in zip(site.peer_groups, site.stagger, strict=True):
            machines = {agent: self._exchanges[agent] for agent in members if running[agent, window]}
            starts = [(end + stagger + START_S, agent) for agent in machines]
            news = self._play(machines, starts, lambda machine, now: machine.open(window, now, deadline), deadline)
            for agent, machine in machines.items():
                heard[agent, window] = to_mask(machine.heard)
                decided[agent, window] = news[agent] if machine.complete else deadline

    def spread_alerts(self, window: int, running: np.ndarray, alerting: np.ndarray, decided: np.ndarray) -> None:
        machines = {agent: make_alerts(self._site, agent) for agent in np.flatnonzero(running).tolist()}
        starts = [(float(decided[agent]), agent) for agent in alerting.tolist()]
        self._play(machines, starts, lambda machine, now: machine.alert(window, now), math.inf)

    def _play(
        self,
        machines: dict[int, Any],
        starts: list[tuple[float, int]],
        start: Callable[[Any, float], list[Send]],
        until: float,
    ) -> dict[int, float]:
        """Run until nothing is left to happen. Returns when each agent last learnt something."""
        rows: list[list[Any]] = []
        order, news, timers = itertools.count(), {}, dict.fromkeys(machines, math.inf)
        events: list[Any] = sorted((now, next(order), agent, _START, 0) for now, agent in starts)
        origin, nothing = events[0][0] if events else 0.0, to_mask(0)
        while events and events[0][0] <= until:
            now, _, agent, row, mask = heapq.heappop(events)
            machine, timer = machines[agent], 0.0
            if row == _START:
                sends, news[agent] = start(machine, now), now
            elif row == _WAKE:
                if now != machine.due:
                    continue
                sends, timer, timers[agent] = machine.wake(now), now - origin, math.inf
            else:
                datagram = rows[row]
                new, sends = machine.receive(datagram[_SENDER], datagram[_KIND], datagram[_WINDOW], mask, now)
                datagram[_ARRIVED], datagram[_READ], datagram[_NEW] = now, now, to_mask(new)
                if new:
                    news[agent] = now
            cause = row + self._logged if row >= 0 else -1
            if agent in self._tamperers:
                sends = self._tamperers[agent].change(sends, now)
            for receiver, kind, window, mask in sends:
                size = wire.size(kind, mask, self._width, self._reports[agent])
                arrival = self.links.arrival(self._nodes[agent], self._nodes[receiver], now, size)
                if arrival is not None and receiver in machines:
                    heapq.heappush(events, (arrival, next(order), receiver, len(rows), mask))
                rows.append([window, agent, receiver, kind, size, now, cause, timer, math.nan, math.nan, nothing])
            if (due := machine.due) != timers[agent] and due < math.inf:
                timers[agent] = due
                heapq.heappush(events, (due, next(order), agent, _WAKE, 0))
        self.log.append(np.array([*map(tuple, rows)], DATAGRAM))
        self._logged += len(rows)
        return news
