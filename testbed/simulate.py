"""The engine with a virtual clock: exactly repeatable, and in need of neither root nor Linux."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from detector.features import summarise
from detector.gossip import wire
from detector.gossip.exchange import START_S
from detector.gossip.routes import Send
from detector.interface import score_subnet
from testbed.models import Model, Progress
from testbed.outcome import DATAGRAM, MASK_BYTES, Outcome, from_masks, to_mask
from testbed.peers import make_alerts, make_exchange, message_width
from testbed.site import Site
from testbed.syllabus import RUN
from testbed.workload import Dice, Workload
from topology.transit import Courier, Transit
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
    under_way, count = np.zeros(0, PLANNED), int(workload.duration / site.window + 1e-9)
    for window in range(count + tail):
        start, end = window * site.window, (window + 1) * site.window if window < count else math.inf
        sent = schedule.until(min(end, workload.duration))
        planned = np.concatenate([under_way.view(np.uint8), sent.view(np.uint8)]).view(PLANNED)
        sightings, flying = transit.advance(workload.journeys(sent, site.plan), end)
        packets, under_way = workload.seen(planned, sightings, site.plan), planned.take(flying)
        meter.feed(packets)
        yield Seen(
            summarise(meter.close(end), site.agent_of, len(site.agents), start, end), packets, len(sent), transit
        )


def simulate(site: Site, workload: Workload, models: Sequence[Model], progress: Progress) -> Outcome:
    dice, running = Dice(RUN, site.scenario.seed), site.running()
    post = _Post(site, message_width(models), dice)
    windows, congestion, sent, captured = [], [], 0, 0
    heard, decided = np.zeros(running.shape, f"V{MASK_BYTES}"), np.full(running.shape, np.nan)
    for window, seen in enumerate(observe(site, workload, dice, tail=True)):
        sent, captured = sent + seen.sent, captured + len(seen.packets)
        if window < site.windows:
            windows.append(seen.windows)
            congestion.append(seen.transit.congestion().astype(np.float32))
            post.courier.meet(congestion[-1])
            post.exchange(window, running, heard, decided)
            progress("Simulating the run", (window + 1) / site.windows)
    features = np.stack(windows, axis=1)
    features[~running] = np.nan
    scores = {model.name: score_recording(site, model, features, heard, progress) for model in models}
    rising = np.zeros(running.shape, bool)
    for model in models:
        rising |= np.diff((scores[model.name] > model.threshold).astype(np.int8), prepend=0) == 1
    for window in np.flatnonzero(rising.any(axis=0)).tolist():
        post.courier.meet(congestion[window])
        post.spread_alerts(window, running[:, window], np.flatnonzero(rising[:, window]), decided[:, window])
    packets = {"planned": sent, "sent": sent, "captured": captured, "expected": captured, "capture_drops": 0}
    return Outcome("simulate", features, heard, decided, scores, np.concatenate(post.log), packets)


def score_recording(site: Site, model: Model, windows: np.ndarray, heard: np.ndarray, progress: Progress) -> np.ndarray:
    """(agents, windows) scores from recorded features and who heard whom. A stopped detector forgets all."""
    detector, scores = model.load().deployed(), np.full(heard.shape, np.nan, np.float32)
    running = ~np.isnan(windows[..., 0])
    for members in site.circles:
        places = np.flatnonzero(site.placement[model.name][members])
        agents = places + members.start
        if not len(agents):
            continue
        names = [site.names[agent] for agent in agents]
        state, up = detector.start(names), running[agents]
        restarts = up[:, 1:] & ~up[:, :-1]
        cuts = sorted({*range(0, up.shape[1], 1000), *(np.flatnonzero(restarts.any(axis=0)) + 1).tolist(), up.shape[1]})
        for first, last in itertools.pairwise(cuts):
            if first and (fresh := restarts[:, first - 1]).any():
                state[fresh] = detector.start(names)[fresh]
            masks = (
                from_masks(heard[agents, first:last], len(members))[..., places]
                | np.eye(len(places), dtype=bool)[:, None]
            )
            scores[agents, first:last] = score_subnet(
                detector, names, np.nan_to_num(windows[agents, first:last]), masks, state
            )
            progress(f"Scoring with {model.name}", (members.start + len(members) * last / up.shape[1]) / len(running))
    scores[~running] = np.nan
    return scores


class _Post:
    """Drives the agents' gossip machines on the virtual clock, and logs their datagrams."""

    def __init__(self, site: Site, width: int, dice: Dice) -> None:
        self._site, self._width, self._nodes = site, width, site.agents.tolist()
        self.courier = Courier(site.plan, site.timeline, int(dice("gossip").integers(1 << 32)))
        self._exchanges = [make_exchange(site, agent, width) for agent in range(len(site.agents))]
        self.log, self._logged = [np.zeros(0, DATAGRAM)], 0

    def exchange(self, window: int, running: np.ndarray, heard: np.ndarray, decided: np.ndarray) -> None:
        site, end = self._site, (window + 1) * self._site.window
        deadline = end + site.scenario.gossip.deadline
        for agent in np.flatnonzero(running[:, window] & ~running[:, max(window - 1, 0)]).tolist():
            self._exchanges[agent] = make_exchange(site, agent, self._width)
        for members, turn in zip(site.circles, site.turns, strict=True):
            machines = {agent: self._exchanges[agent] for agent in members if running[agent, window]}
            starts = [(end + turn + START_S, agent) for agent in machines]
            news = self._play(machines, starts, lambda machine, now: machine.open(window, now, deadline), deadline)
            for agent, machine in machines.items():
                heard[agent, window] = to_mask(machine.held[window])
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
                new, sends = machine.receive(datagram[1], datagram[3], datagram[0], mask, now)
                datagram[8:] = now, now, to_mask(new)
                if new:
                    news[agent] = now
            cause = row + self._logged if row >= 0 else -1
            for receiver, kind, window, mask in sends:
                size = wire.size(kind, mask, self._width)
                arrival = self.courier.arrival(self._nodes[agent], self._nodes[receiver], now, size)
                if arrival is not None and receiver in machines:
                    heapq.heappush(events, (arrival, next(order), receiver, len(rows), mask))
                rows.append([window, agent, receiver, kind, size, now, cause, timer, math.nan, math.nan, nothing])
            if (due := machine.due) != timers[agent] and due < math.inf:
                timers[agent] = due
                heapq.heappush(events, (due, next(order), agent, _WAKE, 0))
        self.log.append(np.array([*map(tuple, rows)], DATAGRAM))
        self._logged += len(rows)
        return news


_START, _WAKE = -1, -2
