"""What hosts do with each window, on both engines: features, share, gossip, score, alert.

A live agent takes these steps for itself and one window. The simulator takes them for a whole peer group and many
windows at once. The engines differ only in where packets come from, and in how gossip is carried.

Shapes: H hosts at hand, G hosts in their peer group, N of those that run a detector, W windows, F features.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from detector.interface import Detector, Peers, Traffic
from testbed.engine.models import Model
from testbed.plan.poisoning import Poisoning
from testbed.plan.site import Site

# Takes each detector's (H, W, D) messages. Whenever some detectors have got all that they will, it yields for each
# one's number the (N, W, D) messages of all, and (H, W, G): who heard whom.
Delivered = dict[int, tuple[np.ndarray, np.ndarray]]
Gossip = Callable[[list[np.ndarray]], Iterable[Delivered]]


@dataclass(frozen=True)
class Decision:
    """Of one detector."""

    scores: np.ndarray  # (H, W); NaN where a host is stopped, lying or absent
    raised: np.ndarray  # (H, W): an alert begins
    time: float  # by the engine's clock
    explanations: dict[int, str]  # by row, for the alerts that begin in the last window


class HostDetector:
    """One detector on some hosts of one peer group, with what it remembers there."""

    def __init__(self, site: Site, model: Model, detector: Detector, agents: np.ndarray) -> None:
        members = site.peer_groups[site.peer_group[agents[0]]]
        self.detector, self._threshold = detector, model.threshold
        self.places = np.flatnonzero(site.placed(model.name)[members])  # in the peer group, of those that run it
        self._names = [site.names[members[place]] for place in self.places]
        self._own = self.places.searchsorted(agents - members.start)
        self._own_names = [self._names[row] for row in self._own]
        self._state, self._alerting = detector.start(self._own_names), np.zeros((len(agents), 1), bool)

    def restart(self, hosts: np.ndarray) -> None:
        """The marked hosts forget all."""
        self._state[hosts] = self.detector.start(np.array(self._own_names)[hosts].tolist())

    def share(self, first: int, windows: np.ndarray, traffic: Sequence[Traffic]) -> np.ndarray:
        self.detector.see(first, traffic, self._state)
        return self.detector.share(windows, self._state)

    def decide(
        self, windows: np.ndarray, messages: np.ndarray, heard: np.ndarray, counted: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The scores, and where an alert begins."""
        peers = Peers(self._names, self._own, messages, heard[..., self.places])
        peers.heard[np.arange(len(self._own)), :, self._own] = True
        scores = np.where(counted, self.detector.score(windows, peers, self._state).astype(np.float32), np.nan)
        alerts = np.concatenate([self._alerting, scores > self._threshold], axis=1)
        self._alerting = alerts[:, -1:]
        return scores, alerts[:, 1:] & ~alerts[:, :-1]

    def explain(self, raised: np.ndarray) -> dict[int, str]:
        """By row, for the marked hosts: one line, with nothing in it that a terminal would obey."""
        if not raised.any():
            return {}
        lines = (
            "".join(c if c.isprintable() else " " for c in line) for line in self.detector.explain(self._state[raised])
        )
        return dict(zip(np.flatnonzero(raised).tolist(), map(str.strip, lines), strict=False))

    def advise(self, verdicts: np.ndarray) -> None:
        self.detector.advise(verdicts, self._state)

    def opinions(self) -> dict[str, dict[str, Any]]:
        """By host."""
        return dict(zip(self._own_names, self.detector.opinions(self._own_names, self._state), strict=True))


def step(
    site: Site,
    detectors: Sequence[HostDetector],
    index: tuple[np.ndarray, slice],
    features: np.ndarray,
    traffic: Sequence[Traffic],
    gossip: Gossip,
    poisoning: Poisoning | None = None,
    clock: Callable[[], float] = lambda: 0.0,
) -> Iterator[dict[int, Decision]]:
    """Yields decisions by the detectors' numbers, as their gossip ends.

    `index` picks the agents and windows at hand. `features` are (H, W, F): NaN where a detector is stopped.
    """
    counted = site.counted[index] & ~np.isnan(features[..., 0])
    seen = np.nan_to_num(poisoning.told(features, index) if poisoning else features)
    for delivered in gossip([detector.share(index[1].start, seen, traffic) for detector in detectors]):
        decisions = {}
        # Those that share nothing go first, so that their time holds no other detector's work on gossip.
        for number in sorted(delivered, key=lambda number: detectors[number].detector.width > 0):
            scores, raised = detectors[number].decide(seen, *delivered[number], counted)
            decisions[number] = Decision(scores, raised, clock(), detectors[number].explain(raised[:, -1]))
        yield decisions
