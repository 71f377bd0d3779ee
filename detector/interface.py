"""The interface of every detector.

Detectors work on the hosts of one *peer group*, which exchange messages, over a block of windows, with their state
in plain view. The simulator passes a whole peer group and many windows; a live host passes itself and one window.

Shapes: H hosts at hand, N hosts in their peer group, W windows, F features, D floats shared.
A detector that has `classes` gets their counts as further features.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from detector.classed_table import NO_FLOWS
from detector.window import COUNTS
from notation import rounded

ROUND = 10  # windows that get their verdicts together
NEEDS = ("flows", "packets")
MOST_BYTES = 65_536  # in a message
_LATEST = 2  # windows that the default reason for an alert speaks of
Traffic = dict[str, np.ndarray]  # what one host saw in one window: a table for each of the NEEDS that was asked for

Arrays = dict[str, np.ndarray]  # of numbers or text, by name


def prefixed(prefix: str, arrays: Arrays) -> Arrays:
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def under(prefix: str, arrays: Arrays) -> Arrays:
    """Undoes `prefixed`. Empty if no name begins so."""
    return {name.removeprefix(f"{prefix}."): a for name, a in arrays.items() if name.startswith(f"{prefix}.")}


@dataclass(frozen=True)
class Peers:
    names: Sequence[str]  # (N,)
    own: np.ndarray  # (H,) the places of the hosts at hand
    values: np.ndarray  # (N, W, D), or (N, W, 1) objects if they are bytes; anything where not heard
    heard: np.ndarray  # (H, W, N) whose message each host had when it decided; always its own
    expected: np.ndarray | None = None  # (H,) how many each usually hears, if not all N

    def total(self) -> np.ndarray:
        """(H, W, D): the sum of what each host heard."""
        return np.einsum("hwn,nwd->hwd", self.heard.astype(np.float64), self.values.astype(np.float64))


@dataclass(frozen=True)
class Recent:
    """What one host knew in the last T windows up to an alert."""

    seconds: float  # of a window
    window: int  # the alert's place in the block that was scored last
    score: float
    names: Sequence[str]  # (N,)
    own: int  # its place among them
    windows: np.ndarray  # (T, F)
    values: np.ndarray  # (N, T, D)
    heard: np.ndarray  # (T, N), less the peers that it set aside

    @property
    def host(self) -> str:
        return self.names[self.own]

    def messages(self, columns: slice) -> tuple[list[str], np.ndarray]:
        """The hosts that it heard at all, and that part of their messages: zeros where it did not."""
        rows = np.flatnonzero(self.heard.any(axis=0)).tolist()
        return [self.names[row] for row in rows], np.where(
            self.heard.T[rows, :, None], self.values[rows, :, columns], 0
        )


class Counting(Protocol):
    """Classes of flows, as the engines use them."""

    @property
    def key(self) -> str: ...

    def count(self, table: np.ndarray, agents: np.ndarray, first: int, last: int) -> np.ndarray: ...


def with_counts(
    classes: Counting | None, windows: np.ndarray, classed: np.ndarray, agents: np.ndarray, first: int
) -> np.ndarray:
    """Those agents' windows from number `first` on, with the counts from a table of classed flows."""
    if not classes:
        return windows
    return np.concatenate([windows, classes.count(classed, agents, first, first + windows.shape[1])], axis=2)


@dataclass(frozen=True)
class Episode:
    """A stretch of labelled windows from every monitored host."""

    names: Sequence[str]  # (H,)
    peer_group: np.ndarray  # (H,) hosts with the same number hear each other
    windows: np.ndarray  # (H, W, F)
    label: np.ndarray  # (H, W): 0 benign, -1 unknown, else the kind of attack, numbered from 1
    # For a detector with `needs`: each window's Traffic by host. It is too large to keep, so each call simulates it.
    traffic: Callable[..., Iterator[Sequence[Traffic]]] = lambda labelled=False: iter(())
    classed: np.ndarray = field(default_factory=lambda: NO_FLOWS)  # a table of classed flows
    placed: np.ndarray | None = None  # (H,) the hosts' numbers in that table, in order, if they are not 0, 1, ...

    @property
    def agents(self) -> np.ndarray:
        return np.arange(len(self.label)) if self.placed is None else self.placed

    def with_counts(self, classes: Counting | None, rows: Any = slice(None), first: int = 0) -> np.ndarray:
        return with_counts(classes, self.windows[rows, first:], self.classed, self.agents[rows], first)

    def peer_groups(self) -> list[np.ndarray]:
        return [np.flatnonzero(self.peer_group == number) for number in np.unique(self.peer_group)]


@dataclass(frozen=True)
class TrainingData:
    """All that a detector may learn from. Its threshold is set afterwards, on `validation`."""

    train: Callable[[], Sequence[Episode]]  # simulated when first asked for
    validation: Callable[[], Sequence[Episode]]
    # Takes (H, W) scores for each training episode, and a share of the false-alert budget. Returns their
    # cost within that share, and the threshold that keeps to it.
    evaluate: Callable[[Sequence[np.ndarray], float], tuple[float, float]]
    window: float  # seconds
    seed: int
    progress: Callable[[float], None]
    repeats: int = 1  # how many times the training episodes hold the same recorded traffic


@dataclass(frozen=True)
class Deployment:
    """What a run tells its detectors, and training never knew."""

    lag: int = 0  # windows from the end of a round to its verdicts; 0 if there are none
    newcomers: frozenset[str] = frozenset()
    start: str = "peers"  # theirs: see `detectors.newcomers`
    threshold: float = 0.0  # that of this detector
    seed: int = 0  # the run's


class Detector:
    width = 0  # D
    classes: Counting | None = None
    counts = (
        0  # of the floats, the first so many are the counts of its classes, which travel once for all that send them
    )
    needs: tuple[str, ...] = ()  # of NEEDS; such a detector is stepwise
    shares_bytes = False  # True if its messages are bytes and not floats; such a detector is stepwise too
    threshold: float | None = None  # a fixed rule brings its own; the others are calibrated
    stepwise = False  # True if `share` and `score` must alternate, window by window
    teachable = False  # True if `advise` has any effect
    acts = False  # True if it has an `act`, and so can be a response's policy
    graph_s = 0.0  # CPU seconds of the last `score` that went into the graph encoder
    admitted: np.ndarray | None = None  # `heard` in the last `score`, if it sets peers aside

    def __init__(self, options: Any) -> None:
        self.options = options

    def fit(self, training: TrainingData) -> None:
        """Rules have nothing to learn."""

    def save(self) -> Arrays:
        """All that `fit` learnt. The names are part of the format of saved models, so `restore` must keep to them."""
        if type(self).fit is not Detector.fit:
            raise NotImplementedError(f"{type(self).__name__} learns, so it needs `save` and `restore`")
        return {}

    def restore(self, saved: Arrays) -> None:
        """In place of `fit`. The arrays may come from a stranger."""

    def parts(self) -> list[tuple["Detector", float]]:
        """If its score is the highest of several: a detector for each, and its share of the false-alert budget."""
        return []

    def align(self, offsets: Sequence[float]) -> None:
        """What to add to each part's score, so that one threshold gives each its share."""

    def deployed(self, deployment: Deployment) -> "Detector":
        """What runs on the hosts, if that is not the detector as it was calibrated."""
        return self

    def batch(self, hosts: int) -> int:
        """The most windows to score at once in a peer group of that size. It bounds the (W, N, N) arrays."""
        return 1 if self.stepwise else max(1, min(200_000 // hosts**2, 20_000 // hosts))

    def start(self, names: Sequence[str]) -> np.ndarray:
        """The state of hosts that have seen nothing, a row for each. `share` and `score` update it in place."""
        return np.zeros((len(names), 0))

    def see(self, window: int, traffic: Sequence[Traffic], state: np.ndarray) -> None:
        """Comes before `share`, with the number of the first window and, if it has `needs`, each host's traffic."""

    def share(self, windows: np.ndarray, state: np.ndarray) -> np.ndarray:
        """(H, W, F) -> (H, W, D) float32, or (H, W, 1) objects that are bytes"""
        return np.zeros((*windows.shape[:2], 0), np.float32)

    def score(self, windows: np.ndarray, peers: Peers, state: np.ndarray) -> np.ndarray:
        """(H, W, F) -> (H, W); higher is more suspicious."""
        raise NotImplementedError

    def explain(self, recent: Recent, state: np.ndarray) -> str:
        """Why the one host in `state` alerts. By default, the count that has risen most against its earlier windows."""
        earlier, latest = np.split(recent.windows[:, : len(COUNTS)], [-min(len(recent.windows), _LATEST)])
        seen, usual = latest.mean(axis=0), earlier.sum(axis=0) / max(len(earlier), 1)
        spread = np.sqrt(((earlier - usual) ** 2).sum(axis=0) / max(len(earlier), 1) + usual + 0.1)
        most = int(((seen - usual) / spread).argmax())
        before = f", {rounded(usual[most])} expected from the windows before" if len(earlier) else ""
        where = f"on {recent.host} for {len(latest) * recent.seconds:g} s"
        return f"{[*COUNTS][most]}: {rounded(seen[most])} in a window {where}{before}"

    def act(self, windows: np.ndarray, state: np.ndarray) -> list[str]:
        """Each host's action after the one window that was scored last. Its traffic had a table of `suspects`."""
        raise NotImplementedError

    def advise(self, verdicts: np.ndarray, state: np.ndarray) -> None:
        """(H, ROUND) verdicts on the round that ended `lag` windows ago: 1 an attack, 0 none, -1 no verdict."""

    def opinions(self, names: Sequence[str], state: np.ndarray) -> list[dict[str, Any]]:
        """What each host has come to think of its peers, for the results."""
        return [{} for _ in state]


def score_peer_group(
    detector: Detector,
    names: Sequence[str],
    windows: np.ndarray,
    heard: np.ndarray,
    state: np.ndarray,
    first_window: int = 0,
    traffic: Sequence[Traffic] = (),
) -> np.ndarray:
    """(N, W) scores of a whole peer group, given who heard whom. With `traffic`, W is 1."""
    count, length = windows.shape[:2]
    step = detector.batch(count)
    scores = np.empty((count, length), np.float32)
    for first in range(0, length, step):
        part = np.s_[:, first : first + step]
        detector.see(first_window + first, traffic, state)
        peers = Peers(names, np.arange(count), detector.share(windows[part], state), heard[part])
        scores[part] = detector.score(windows[part], peers, state)
    return scores


def score_episode(detector: Detector, episode: Episode) -> np.ndarray:
    """(H, W) scores when every message arrives."""
    if detector.needs:
        return _score_traffic(detector, episode)
    scores = np.empty(episode.label.shape, np.float32)
    for rows in episode.peer_groups():
        names, step = [episode.names[row] for row in rows], detector.batch(len(rows))
        state = detector.start(names)
        for first in range(0, episode.label.shape[1], step):
            part = np.s_[rows, first : first + step]
            windows = with_counts(detector.classes, episode.windows[part], episode.classed, episode.agents[rows], first)
            heard = np.broadcast_to(True, (len(rows), windows.shape[1], len(rows)))
            scores[part] = score_peer_group(detector, names, windows, heard, state, first)
    return scores


def _score_traffic(detector: Detector, episode: Episode) -> np.ndarray:
    """All peer groups go window by window, so that only one window's traffic is in memory."""
    scores, groups = np.empty(episode.label.shape, np.float32), []
    for rows in episode.peer_groups():
        names = [episode.names[row] for row in rows]
        groups.append((rows, names, np.ones((len(rows), 1, len(rows)), bool), detector.start(names)))
    for window, traffic in zip(range(episode.label.shape[1]), episode.traffic(), strict=True):
        for rows, names, heard, state in groups:
            index, own = np.s_[rows, window : window + 1], [traffic[row] for row in rows]
            scores[index] = score_peer_group(detector, names, episode.windows[index], heard, state, window, own)
    return scores
