"""The engine with a virtual clock: exactly repeatable, and in need of neither root nor Linux."""

from collections.abc import Sequence

import numpy as np

from detector.gossip.exchange import START_S
from detector.window import FEATURES
from testbed.decisions import Decisions
from testbed.lies import Lies
from testbed.models import Model
from testbed.observation import observe
from testbed.outcome import MASK_BYTES, Outcome
from testbed.peers import message_width
from testbed.post import Post
from testbed.seeds import Dice, Purpose
from testbed.site import Site
from testbed.truth import Truth
from testbed.view import Progress
from testbed.workload import Workload


class Simulation:
    """No packet of a later window has been sent when `advance` returns, so its caller can act on the decisions."""

    def __init__(
        self, site: Site, workload: Workload, models: Sequence[Model], truth: Truth, lies: Lies | None
    ) -> None:
        dice, shape = Dice(Purpose.RUN, site.scenario.seed), (len(site.agents), site.windows)
        self._site, self._running, self.window = site, site.running(), 0  # `window` is the next to simulate
        self._seen, self._post = observe(site, workload, dice, tail=True), Post(site, message_width(models), dice)
        self._features = np.full((*shape, len(FEATURES)), np.nan, np.float32)
        self._heard, self._decided = np.zeros(shape, f"V{MASK_BYTES}"), np.full(shape, np.nan)
        self.decisions = {m.name: Decisions(site, m, self._features, self._heard, truth, lies) for m in models}

    def advance(self, windows: int, progress: Progress) -> None:
        """Carry the packets and gossip of so many windows, and then decide them. Many at once is quicker."""
        first, last = self.window, min(self.window + windows, self._site.windows)
        congestion = {}
        for window, seen in zip(range(first, last), self._seen, strict=False):
            self._features[:, window] = np.where(self._running[:, window, None], seen.windows, np.nan)
            congestion[window] = seen.transit.congestion().astype(np.float32)
            self._post.courier.meet(congestion[window])
            self._post.exchange(window, self._running, self._heard, self._decided)
            progress("Simulating the run", (window + 1) / self._site.windows)
        for decisions in self.decisions.values():
            decisions.advance(first, last, progress)
        raised = np.any([decisions.raised[:, first:last] for decisions in self.decisions.values()], axis=0)
        for window in (first + np.flatnonzero(raised.any(axis=0))).tolist():
            alerting = np.flatnonzero(raised[:, window - first])
            self._post.courier.meet(congestion[window])
            self._post.spread_alerts(window, self._running[:, window], alerting, self._decided[:, window])
        self.window = last

    def finish(self, progress: Progress) -> Outcome:
        """Simulate all that is left."""
        site = self._site
        if self.window < site.windows:
            self.advance(site.windows, progress)
        counts = next(self._seen).counts  # with the packets that land after the last window
        packets = {"planned": counts.sent, "sent": counts.sent, "captured": counts.seen, "expected": counts.seen}
        packets |= {"capture_drops": 0} | counts.losses()
        taken_up = np.array(site.turns)[site.circle, None] + START_S
        alone = np.where(self._running, (np.arange(site.windows) + 1) * site.window + taken_up, np.nan)
        scores = {name: decisions.scores for name, decisions in self.decisions.items()}
        opinions = {name: decisions.opinions() for name, decisions in self.decisions.items()}
        log = np.concatenate(self._post.log)
        return Outcome("simulate", self._features, self._heard, self._decided, alone, scores, log, packets, opinions)
