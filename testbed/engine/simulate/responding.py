"""A simulation in which hosts act on their decisions, and which therefore goes one window at a time."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from testbed.engine.simulate.simulation import Simulation
from testbed.engine.step import make_responder
from testbed.system.progress import Progress

ACTING_S = 0.02  # from a decision until the kernel has the new rules


class RespondingSimulation(Simulation):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._responders = {agent: make_responder(self._site, agent) for agent in self._site.acting}

    def advance(self, windows: int, progress: Progress) -> None:
        for _ in range(min(windows, self._site.windows - self.window)):
            self.watch(progress)
            cues: dict[int, dict[str, str]] = defaultdict(dict)
            for name, decisions in self.decisions.items():
                for agent, cue in decisions.cues.items():
                    cues[agent][name] = cue
            self.respond(cues)

    def watch(self, progress: Progress) -> None:
        """Carry and decide the next window."""
        super().advance(1, progress)

    def respond(self, cues: Mapping[int, Mapping[str, str]]) -> None:
        """To the window that was decided last. `cues` are by agent, as a `Responder` takes them."""
        window, decided = self.window - 1, self._decided[:, self.window - 1]
        for decisions in self.decisions.values():
            if decisions.transfers:
                decided = np.fmax(decided, decisions.transfers.cost.deliveries["decided"][:, window])
        assert self.seen.servers
        for agent, responder in self._responders.items():
            if self._running[agent, window]:
                suspects = self.seen.traffic[agent]["suspects"][0]
                self.seen.servers.obey(
                    responder.order(window, decided[agent] + ACTING_S, cues.get(agent, {}), suspects)
                )
            else:  # its filter stays as it was
                self._responders[agent] = make_responder(self._site, agent)
