"""A detector's decisions on all hosts, from windows and who heard whom: simulated ones, or those of a stored run."""

import itertools
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from detector.interface import ROUND, Traffic
from testbed.engine.models import Model
from testbed.engine.outcome import EXPLANATION, from_masks
from testbed.engine.simulate.transfers import SimulatedTransfers, Surroundings
from testbed.engine.step import Delivered, HostDetector, step
from testbed.engine.window_meter import Reading
from testbed.plan.analyst import Analyst, judged
from testbed.plan.poisoning import Poisoning
from testbed.plan.site import Site
from testbed.plan.truth import Truth
from testbed.system.progress import Progress

_BLOCK = 1000  # windows between two reports of progress


class Decisions:
    """`features` and `heard` are by agent and window. They may be filled in as the run goes on.

    Each call takes a table of classed flows that covers its windows.
    """

    def __init__(
        self,
        site: Site,
        model: Model,
        features: np.ndarray,
        heard: np.ndarray,
        truth: Truth,
        poisoning: Poisoning | None,
    ) -> None:
        self._site, self._model, self._features, self._heard, self._poisoning = site, model, features, heard, poisoning
        self._detector = model.deploy(site.deployment)
        self._analyst = Analyst(site, truth) if self._detector.teachable else None
        self._hosts: dict[range, HostDetector] = {}  # by peer group
        self.scores, self.raised = np.full(heard.shape, np.nan, np.float32), np.zeros(heard.shape, bool)
        self.explanations: list[tuple[int, int, str]] = []  # agent, window, text
        self.transfers = SimulatedTransfers(site, model.name) if model.shares_bytes else None
        self.reads_classes = self._detector.classes is not None
        # Whether it takes each window through `follow`.
        self.follows = bool(model.needs or model.shares_bytes or site.scenario.response)
        self.cues: dict[int, str] = {}  # by agent: those of the window that it followed last

    def follow(self, window: int, classed: np.ndarray, traffic: Sequence[Traffic], surroundings: Surroundings) -> None:
        """Decide the next window, while its traffic and the state of the links are at hand."""
        if self.transfers:
            self.transfers.meet(surroundings)
        self.cues = {}
        self.advance(window, window + 1, classed, lambda *_: None, traffic)

    def advance(
        self, first: int, last: int, classed: np.ndarray, progress: Progress, traffic: Sequence[Traffic] = ()
    ) -> None:
        """Decide those windows, which follow the ones decided so far."""
        site, name = self._site, self._model.name
        for members in site.peer_groups:
            agents = members.start + np.flatnonzero(site.placed(name)[members])
            if not len(agents):
                continue
            if not first:
                self._hosts[members] = HostDetector(site, self._model, self._detector, agents, self._poisoning)
            for start, end in itertools.pairwise(self._cuts(agents, first, last)):
                own = [traffic[agent] for agent in agents.tolist()] if traffic else []
                self._decide(members, agents, start, end, classed, own)
                progress(f"Scoring with {name}", (members.start + len(members) * end / last) / len(site.agents))

    def opinions(self) -> dict[str, Any]:
        """By host."""
        return {name: opinion for hosts in self._hosts.values() for name, opinion in hosts.opinions().items()}

    def _restarts(self, agents: np.ndarray, first: int, last: int) -> np.ndarray:
        """(agents, windows): it runs, and did not in the window before."""
        running = ~np.isnan(self._features[agents, max(first - 1, 0) : last, 0])
        return np.diff(running.astype(np.int8), prepend=running[:, :1])[:, first - last :] > 0

    def _cuts(self, agents: np.ndarray, first: int, last: int) -> list[int]:
        """Windows are taken in blocks, which end where verdicts come or a detector starts afresh."""
        every, restarts = ROUND if self._analyst else _BLOCK, self._restarts(agents, first, last).any(axis=0)
        return sorted({first, last, *range(first + -first % every, last, every), *(first + np.flatnonzero(restarts))})

    def _decide(
        self, members: range, agents: np.ndarray, first: int, last: int, classed: np.ndarray, traffic: list[Traffic]
    ) -> None:
        hosts, batch = self._hosts[members], self._detector.batch(len(agents))
        if (fresh := self._restarts(agents, first, first + 1)[:, 0]).any():
            hosts.restart(fresh)
        for start in range(first, last, batch):
            index = np.s_[agents, start : min(start + batch, last)]
            gossip = partial(self._gossip, members, index)
            reading = Reading(self._features[index], classed, traffic)
            [[decision]] = map(dict.values, step(self._site, [hosts], index, reading, gossip))
            self.scores[index], self.raised[index] = decision.scores, decision.raised
            self.explanations += [(agents[row], start + n, text) for (row, n), text in decision.reasons.items()]
            self.cues |= {int(agents[row]): cue for row, cue in decision.cues.items()}
        if self._analyst and (due := judged(self._site, last)):
            hosts.advise(self._analyst.verdicts(agents, due, self.scores[agents, due] > self._model.threshold))

    def _gossip(self, members: range, index: tuple[np.ndarray, slice], shared: list[np.ndarray]) -> list[Delivered]:
        """All the hosts that run the detector are at hand. For floats, who heard whom is known already."""
        (agents, windows), [messages] = index, shared
        if not self.transfers:
            return [{0: (messages, from_masks(self._heard[index], len(members)))}]
        running = ~np.isnan(self._features[agents, windows.start, 0])
        sent = dict(zip(agents[running].tolist(), messages[running, 0, 0], strict=True))
        heard = np.zeros((len(agents), 1, len(members)), bool)
        for agent, senders in self.transfers.exchange(windows.start, sent).items():
            heard[agents.searchsorted(agent), 0, np.array(senders) - members.start] = True
        return [{0: (messages, heard)}]


def explanations_of(all_decisions: Iterable[Decisions]) -> np.ndarray:
    rows = [(number, *row) for number, decisions in enumerate(all_decisions) for row in decisions.explanations]
    return np.array(rows, EXPLANATION)
