"""The engine with a virtual clock: exactly repeatable, and in need of neither root nor Linux."""

from collections.abc import Sequence

import numpy as np

from detector.classed_table import AGENT
from detector.gossip.exchange import START_S
from detector.response.orders import ORDER
from detector.window import FEATURES
from testbed.engine.gossip_setup import head_start, summed_floats
from testbed.engine.models import Model
from testbed.engine.observation import Seen, observe
from testbed.engine.outcome import MASK_BYTES, Outcome
from testbed.engine.simulate.decisions import Decisions, explanations_of
from testbed.engine.simulate.gossip import SimulatedGossip
from testbed.engine.simulate.transfers import Surroundings
from testbed.engine.step import meter_needs
from testbed.engine.window_meter import WindowMeter
from testbed.plan.poisoning import Poisoning
from testbed.plan.seeds import Purpose, RandomStreams
from testbed.plan.site import Site
from testbed.plan.truth import Truth
from testbed.plan.workload import Workload
from testbed.system.progress import Progress


class Simulation:
    """No packet of a later window has been sent when `advance` returns, so its caller can act on the decisions."""

    seen: Seen  # of the window that was carried last

    def __init__(
        self, site: Site, workload: Workload, models: Sequence[Model], truth: Truth, poisoning: Poisoning | None
    ) -> None:
        randomness, shape = RandomStreams(Purpose.RUN, site.scenario.seed), (len(site.agents), site.windows)
        self._site, self._running, self.window = site, site.running(), 0  # `window` is the next to simulate
        self._seen, self._gossip = (
            observe(site, workload, randomness, tail=True, meter=WindowMeter(site.agent_of, meter_needs(site, models))),
            SimulatedGossip(site, summed_floats(site, models), randomness),
        )
        self._head_start = head_start(site, models)
        self._features = np.full((*shape, len(FEATURES)), np.nan, np.float32)
        self._heard, self._decided = np.zeros(shape, f"V{MASK_BYTES}"), np.full(shape, np.nan)
        self._classed: list[np.ndarray] = []  # by window
        self.decisions = {m.name: Decisions(site, m, self._features, self._heard, truth, poisoning) for m in models}

    def advance(self, windows: int, progress: Progress) -> None:
        """Carry the packets and gossip of so many windows, and then decide them. Many at once is quicker."""
        first, last = self.window, min(self.window + windows, self._site.windows)
        congestion = {}
        for window, seen in zip(range(first, last), self._seen, strict=False):
            self.seen = seen
            self._features[:, window] = np.where(self._running[:, window, None], seen.windows, np.nan)
            self._classed.append(seen.classed[self._running[seen.classed[:, AGENT], window]])
            congestion[window] = seen.congestion().astype(np.float32)
            self._gossip.links.meet(congestion[window])
            self._gossip.exchange(window, self._running, self._heard, self._decided)
            surroundings = Surroundings(congestion[window], self._decided[:, window], self._head_start)
            for decisions in self.decisions.values():
                if decisions.follows:
                    decisions.follow(window, self._classed[-1], seen.traffic, surroundings)
            progress("Simulating the run", (window + 1) / self._site.windows)
        classed = np.concatenate(self._classed[first:])
        for decisions in self.decisions.values():
            if not decisions.follows:
                decisions.advance(first, last, classed, progress)
        raised = np.any([decisions.raised[:, first:last] for decisions in self.decisions.values()], axis=0)
        for window in (first + np.flatnonzero(raised.any(axis=0))).tolist():
            alerting = np.flatnonzero(raised[:, window - first])
            self._gossip.links.meet(congestion[window])
            self._gossip.spread_alerts(window, self._running[:, window], alerting, self._alerted(window))
        self.window = last

    def _alerted(self, window: int) -> np.ndarray:
        """By agent: when the first of its detectors raised an alert in that window."""
        times = np.full(len(self._decided), np.inf)
        for decisions in self.decisions.values():
            decided = decisions.transfers.cost.deliveries["decided"] if decisions.transfers else self._decided
            np.minimum(times, decided[:, window], out=times, where=decisions.raised[:, window])
        return times

    def finish(self, progress: Progress) -> Outcome:
        """Simulate all that is left."""
        site = self._site
        if self.window < site.windows:
            self.advance(site.windows, progress)
        last = next(self._seen)  # with the packets that land after the last window
        counts = last.counts
        packets = {"planned": counts.sent, "sent": counts.sent, "captured": counts.seen, "expected": counts.seen}
        packets |= {"capture_drops": 0} | counts.losses()
        taken_up = np.array(site.stagger)[site.peer_group, None] + START_S
        alone = np.where(self._running, (np.arange(site.windows) + 1) * site.window + taken_up, np.nan)
        scores = {name: decisions.scores for name, decisions in self.decisions.items()}
        opinions = {name: decisions.opinions() for name, decisions in self.decisions.items()}
        log = np.concatenate(self._gossip.log)
        outcome = Outcome("simulate", self._features, self._heard, self._decided, alone, scores, log, packets, opinions)
        outcome.false_reports = self._gossip.false_reports()
        outcome.transfers = {name: own.transfers.cost for name, own in self.decisions.items() if own.transfers}
        outcome.explanations, outcome.classed = explanations_of(self.decisions.values()), np.concatenate(self._classed)
        if last.servers:
            outcome.results, outcome.orders = last.servers.state.results, np.array(last.servers.orders, ORDER)
        return outcome
