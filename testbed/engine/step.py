"""What hosts do with each window, on both engines: features, share, gossip, score, alert.

A live agent takes these steps for itself and one window. The simulator takes them for a whole peer group and many
windows at once. The engines differ only in where packets come from, and in how gossip is carried.

Shapes: H hosts at hand, G hosts in their peer group, N of those that run a detector, W windows, F features.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from detector.classes.excess import SPANS
from detector.interface import Detector, Peers, Recent, Traffic, with_counts
from detector.response.orders import Responder
from notation import printable
from testbed.engine.models import Model, needs_of
from testbed.engine.window_meter import Reading
from testbed.plan.poisoning import Poisoning
from testbed.plan.site import Site

# Takes each detector's (H, W, D) messages. Whenever some detectors have got all that they will, it yields for each
# one's number the (N, W, D) messages of all, and (H, W, G): who heard whom.
Delivered = dict[int, tuple[np.ndarray, np.ndarray]]
Gossip = Callable[[list[np.ndarray]], Iterable[Delivered]]
_RECALLED = int(SPANS[-1])  # windows that the reason for an alert may speak of


@dataclass(frozen=True)
class Decision:
    """Of one detector."""

    scores: np.ndarray  # (H, W); NaN where a host is stopped, lying or absent
    raised: np.ndarray  # (H, W): an alert begins
    time: float  # by the engine's clock
    reasons: dict[tuple[int, int], str]  # by row and window, for the alerts that begin
    cues: dict[int, str]  # by row, for a response to the one window: the action, or the reason for an alert that is on


class HostDetector:
    """One detector on some hosts of one peer group, with what it remembers there."""

    def __init__(
        self, site: Site, model: Model, detector: Detector, agents: np.ndarray, poisoning: Poisoning | None = None
    ) -> None:
        members = site.peer_groups[site.peer_group[agents[0]]]
        self.detector, self._threshold = detector, model.threshold
        self.places = np.flatnonzero(site.placed(model.name)[members])  # in the peer group, of those that run it
        self._names = [site.names[members[place]] for place in self.places]
        self._own = self.places.searchsorted(agents - members.start)
        self._own_names = [self._names[row] for row in self._own]
        self._state, self._alerting = detector.start(self._own_names), np.zeros((len(agents), 1), bool)
        self._lying = poisoning and (poisoning, poisoning.attack_on(detector.classes))
        self._seconds, self._past = site.window, deque[tuple[np.ndarray, ...]](maxlen=_RECALLED)
        self._acts = bool(site.scenario.policy and site.scenario.policy.detector == model.name)
        self._heeded = any(rule.when == model.name for rule in site.scenario.rules)

    def restart(self, hosts: np.ndarray) -> None:
        """The marked hosts forget all."""
        self._state[hosts] = self.detector.start(np.array(self._own_names)[hosts].tolist())

    def share(
        self, index: tuple[np.ndarray, slice], features: np.ndarray, classed: np.ndarray, traffic: Sequence[Traffic]
    ) -> np.ndarray:
        agents, first = index[0], index[1].start
        windows = with_counts(self.detector.classes, features, classed, agents, first)
        if self._lying:
            windows = self._lying[0].told(windows, index, self._lying[1])
        self._windows = np.where(np.isnan(features[..., :1]), 0, windows)
        self.detector.see(first, traffic, self._state)
        return self.detector.share(self._windows, self._state)

    def decide(self, messages: np.ndarray, heard: np.ndarray, counted: np.ndarray, clock: Callable) -> Decision:
        windows = self._windows
        peers = Peers(self._names, self._own, messages, heard[..., self.places])
        peers.heard[np.arange(len(self._own)), :, self._own] = True
        scores = np.where(counted, self.detector.score(windows, peers, self._state).astype(np.float32), np.nan)
        alerts = np.concatenate([self._alerting, scores > self._threshold], axis=1)
        self._alerting, raised, time = alerts[:, -1:], alerts[:, 1:] & ~alerts[:, :-1], clock()
        block = windows, messages, peers.heard if self.detector.admitted is None else self.detector.admitted
        explained = alerts[:, 1:] if self._heeded else raised
        reasons = self._explain(block, scores, explained) if explained.any() else {}
        cues = {row: reason for (row, _), reason in reasons.items()} if self._heeded else {}
        if self._acts:
            cues = dict(enumerate(self.detector.act(windows, self._state)))
        if windows.shape[1] >= _RECALLED:
            self._past.clear()
        self._past.append(tuple(part[:, -_RECALLED:].copy() for part in block))
        return Decision(scores, raised, time, {key: text for key, text in reasons.items() if raised[key]}, cues)

    def _explain(self, block: tuple, scores: np.ndarray, raised: np.ndarray) -> dict[tuple[int, int], str]:
        """Each is one line, with nothing in it that a terminal would obey."""
        windows, messages, heard = (np.concatenate(parts, axis=1) for parts in zip(*self._past, block, strict=True))
        reasons, before = {}, windows.shape[1] - scores.shape[1]
        for row, window in np.argwhere(raised).tolist():
            span = slice(max(before + window + 1 - _RECALLED, 0), before + window + 1)
            known = self._names, self._own[row], windows[row, span], messages[:, span], heard[row, span]
            recent = Recent(self._seconds, window, scores[row, window], *known)
            line = self.detector.explain(recent, self._state[row : row + 1])
            reasons[row, window] = printable(line).strip()
        return reasons

    def rehearse_reason(self) -> None:
        """Load the code that explains an alert, so that the first one is not late."""
        first = np.ones((1, 1), bool)
        self._explain(self._past[-1], np.full((1, 1), np.inf), first)

    def advise(self, verdicts: np.ndarray) -> None:
        self.detector.advise(verdicts, self._state)

    def opinions(self) -> dict[str, dict[str, Any]]:
        """By host."""
        return dict(zip(self._own_names, self.detector.opinions(self._own_names, self._state), strict=True))


def make_responder(site: Site, agent: int) -> Responder:
    return Responder(int(site.agents[agent]), site.scenario.rules, site.scenario.policy, site.window)


def meter_needs(site: Site, models: Iterable[Model]) -> set[str]:
    """The tables that those detectors, and the site's response, take from each window."""
    return needs_of(models) | ({"suspects"} if site.scenario.response else set())


def step(
    site: Site,
    detectors: Sequence[HostDetector],
    index: tuple[np.ndarray, slice],
    reading: Reading,
    gossip: Gossip,
    clock: Callable[[], float] = lambda: 0.0,
) -> Iterator[dict[int, Decision]]:
    """Yields decisions by the detectors' numbers, as their gossip ends.

    `index` picks the agents and windows at hand. The features are (H, W, F): NaN where a detector is stopped.
    """
    counted = site.counted[index] & ~np.isnan(reading.features[..., 0])
    for delivered in gossip([detector.share(index, *reading) for detector in detectors]):
        decisions = {}
        # Those that share nothing go first, so that their time holds no other detector's work on gossip.
        for number in sorted(delivered, key=lambda number: detectors[number].detector.width > 0):
            decisions[number] = detectors[number].decide(*delivered[number], counted, clock)
        yield decisions
