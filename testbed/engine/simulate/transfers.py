"""One detector's messages of bytes on the virtual clock."""

import heapq
import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from detector.gossip.exchange import START_S
from detector.gossip.transfer import Addressed
from testbed.engine.gossip_setup import make_transfer
from testbed.engine.outcome import GossipCost
from testbed.plan.seeds import Purpose, RandomStreams
from testbed.plan.site import Site
from topology.transit import DatagramLinks

_START, _WAKE = "start", "wake"


@dataclass(frozen=True)
class Surroundings:
    """What one window's transfers meet."""

    congestion: np.ndarray  # of the links
    floats_in: np.ndarray  # by agent: when it stopped waiting for its peers' floats
    head_start: float


class SimulatedTransfers:
    """Drives the agents' machines. Their datagrams go link by link, and queue behind each other."""

    def __init__(self, site: Site, name: str) -> None:
        self._site, self._nodes = site, site.agents.tolist()
        seed = RandomStreams(Purpose.RUN, site.scenario.seed)("transfers").integers(1 << 32)
        self._links = DatagramLinks(site.plan, site.timeline, int(seed))
        self._machines = {
            agent: make_transfer(site, agent, name) for agent in np.flatnonzero(site.placed(name)).tolist()
        }
        self.cost = GossipCost.empty((len(site.agents), site.windows))

    def meet(self, surroundings: Surroundings) -> None:
        self._surroundings = surroundings
        self._links.meet(surroundings.congestion)

    def exchange(self, window: int, messages: dict[int, bytes]) -> dict[int, list[int]]:
        """Takes the messages of the running agents of one peer group. Returns whose each had by the deadline."""
        if not messages:
            return {}
        site, end = self._site, (window + 1) * self._site.window
        opened = end + site.stagger[site.peer_group[next(iter(messages))]] + START_S
        deadline = end + site.scenario.gossip.deadline
        finished = self._play(window, messages, opened, deadline)
        heard = {agent: [*self._machines[agent].messages] for agent in messages}
        for agent, senders in heard.items():
            decided = finished.get(agent, deadline)
            self.cost.deliveries[agent, window] = decided, decided - opened, len(senders) - 1
        return heard

    def _play(self, window: int, messages: dict[int, bytes], opened: float, deadline: float) -> dict[int, float]:
        """Returns when each agent had all its peers' messages, for those that did."""
        order, finished, timers = itertools.count(), dict[int, float](), dict.fromkeys(messages, math.inf)
        starts = self._surroundings.floats_in.clip(opened, opened + self._surroundings.head_start).tolist()
        events: list[Any] = sorted((starts[agent], next(order), agent, _START) for agent in messages)
        busy = self._links.backlog((window + 1) * self._site.window)  # by link direction: when its last frame leaves
        while events and events[0][0] <= deadline:
            now, _, agent, event = heapq.heappop(events)
            sends: list[Addressed]
            if event is _START:
                sends = self._machines[agent].open(window, messages[agent], now, deadline)
            elif event is _WAKE:
                if now != timers[agent]:
                    continue
                timers[agent] = math.inf
                sends = self._machines[agent].wake(now) if now >= self._machines[agent].due else []
            else:
                sender, part, path = event
                if path:
                    if (arrival := self._links.hop(path[0], now, part.size, busy)) is not None:
                        heapq.heappush(events, (arrival, next(order), agent, (sender, part, path[1:])))
                    continue
                if agent not in messages:
                    continue
                sends = self._machines[agent].receive(sender, part, now)
            for receiver, part in sends:
                self.cost.sent += part.size
                if (path := self._links.path(self._nodes[agent], self._nodes[receiver], now)) is not None:
                    heapq.heappush(events, (now, next(order), receiver, (agent, part, path)))
            if self._machines[agent].window != window:  # it has yet to begin
                continue
            if self._machines[agent].complete:
                finished.setdefault(agent, now)
            if (due := max(self._machines[agent].due, now)) < timers[agent]:
                timers[agent] = due
                heapq.heappush(events, (due, next(order), agent, _WAKE))
        return finished
