"""What hosts do with each window, on both engines: features, share, gossip, score, alert.

A live agent takes these steps for itself and one window. The simulator takes them for a whole peer group and many
windows at once. The engines differ only in where packets come from, and in how gossip is carried.

Shapes: H hosts at hand, G hosts in their peer group, N of those that run a detector, W windows, F features.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from detector.features import summarise
from detector.interface import Detector, Peers
from testbed.engine.models import Model
from testbed.plan.poisoning import Poisoning
from testbed.plan.site import Site
from traffic.meter import Meter

# Takes each detector's (H, W, floats) messages. Gives each one's (N, W, floats), and (H, W, G): who heard whom.
Gossip = Callable[[list[np.ndarray]], tuple[list[np.ndarray], np.ndarray]]


class WindowMeter(Meter):
    """Turns the packets of some monitored nodes into their features. `rows[node]` is a node's row, or -1."""

    def __init__(self, rows: np.ndarray) -> None:
        super().__init__()
        self._rows, self._hosts = rows, int(rows.max()) + 1

    def features(self, start: float, end: float) -> np.ndarray:
        """(H, F) of the window that ends now."""
        return summarise(self.close(end), self._rows, self._hosts, start, end)


@dataclass(frozen=True)
class Decision:
    """Of one detector."""

    scores: np.ndarray  # (H, W); NaN where a host is stopped, lying or absent
    raised: np.ndarray  # (H, W): an alert begins
    time: float  # by the engine's clock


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

    def share(self, windows: np.ndarray) -> np.ndarray:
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
    gossip: Gossip,
    poisoning: Poisoning | None = None,
    clock: Callable[[], float] = lambda: 0.0,
) -> list[Decision]:
    """`index` picks the agents and windows at hand. `features` are (H, W, F): NaN where a detector is stopped."""
    counted = site.counted[index] & ~np.isnan(features[..., 0])
    seen = np.nan_to_num(poisoning.told(features, index) if poisoning else features)
    messages, heard = gossip([detector.share(seen) for detector in detectors])
    decisions = {}
    # Those that share nothing go first, so that their time holds no other detector's work on gossip.
    for number in sorted(range(len(detectors)), key=lambda number: detectors[number].detector.width > 0):
        decisions[number] = Decision(*detectors[number].decide(seen, messages[number], heard, counted), clock())
    return [decisions[number] for number in range(len(detectors))]
