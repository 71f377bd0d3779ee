"""An episode on the virtual clock, which waits for its caller."""

from collections.abc import Sequence

import numpy as np

from detector.response.settings import CALLER
from testbed.engine.models import Model
from testbed.engine.outcome import Outcome
from testbed.engine.simulate.responding import RespondingSimulation
from testbed.environment.episode import Episode, Window
from testbed.plan.site import Site
from testbed.system.progress import View
from traffic.servers.requests import PENDING, SERVED


class SimulatedEpisode(Episode):
    def __init__(self, site: Site, models: Sequence[Model]) -> None:
        super().__init__(site, models)
        self._simulation, self._progress = RespondingSimulation(*self._run), View().progress
        self._running, self._starts = site.running(), np.ascontiguousarray(self._workload.requests["start"])
        self._waiting, self._begun = np.zeros(0, int), 0  # honest requests with no outcome yet

    def watch(self) -> Window:
        simulation, acting, window = self._simulation, self._site.acting, self._simulation.window
        simulation.watch(self._progress)
        seen, begun = simulation.seen, int(self._starts.searchsorted((window + 1) * self._site.window))
        assert seen.servers
        waiting = np.concatenate([self._waiting, self._begun + np.flatnonzero(self._honest[self._begun : begun])])
        outcomes = seen.servers.state.results["outcome"][waiting]
        self._waiting, self._begun = waiting[outcomes == PENDING], begun
        running, suspects = self._running[acting, window], np.concatenate([seen.traffic[a]["suspects"] for a in acting])
        suspects[~running] = 0
        scores = np.column_stack([decisions.scores[acting, window] for decisions in simulation.decisions.values()])
        features = np.where(running[:, None], seen.windows[acting], np.nan)
        return Window(features, suspects, scores, self._count(waiting[outcomes == SERVED]))

    def respond(self, actions: Sequence[str]) -> None:
        self._simulation.respond({a: {CALLER: action} for a, action in zip(self._site.acting, actions, strict=True)})

    def _outcome(self) -> Outcome:
        return self._simulation.finish(self._progress)
