"""CUSUM on the traffic mix: the classical baseline, given every fair advantage.

For each kind of attack in training, a linear discriminant over the inputs measures evidence that volume
alone does not explain, and one CUSUM sums it. Each has its own direction, drift and ceiling, tuned on the
training data for time to detect at the false-alert budget. The score is the highest sum, in units of that
sum's own threshold.

A pooled one sends each sum's evidence and variance and, to explain alerts, the counts of each kind's telling class
and of that class's parent.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numba import njit
from scipy.optimize import nnls

from detector import discriminants
from detector.classes.classes import Classes
from detector.classes.inputs import PLAIN, Inputs
from detector.interface import Arrays, Detector, Episode, Peers, Recent, TrainingData, prefixed, under

_VOLUME = [PLAIN.index("flows_in"), PLAIN.index("flows_out")]
_UNLABELLED = ("packets_in", "syns", "unfinished", "requests", "ports")  # watched when no attack is known
# A count of what is open carries over from window to window, and a sum would take it for fresh evidence.
_CARRIED_OVER = PLAIN.index("unfinished")
_DISTRUSTS = 0, 10, 100  # of changes that last, such as surges
_DRIFTS, _CEILINGS = (0.15, 0.25, 0.4, 0.6, 0.9, 1.4, 2.2), (2, 3, 5, 8, 12, 18, 30)


@dataclass(frozen=True)
class _Sum:
    weights: np.ndarray  # by input
    offset: float
    variance: np.ndarray  # at no flows, and for each flow
    drift: float = 0.5
    ceiling: float = 12.0  # on what is carried over, so that an alert ends soon after its attack
    unit: float = 1.0

    @staticmethod
    def along(weights: np.ndarray, benign: np.ndarray) -> "_Sum":
        evidence = benign @ weights
        scale = evidence.std() + 0.02 * np.linalg.norm(weights[4:]) + 1e-9  # benign traffic may never show it
        volume = np.column_stack([np.ones(len(benign)), benign[:, _VOLUME].sum(axis=1)])
        variance = nnls(volume, ((evidence - evidence.mean()) / scale) ** 2)[0]
        variance[0] += 0.1  # so that an idle host is not infinitely sure
        return _Sum(weights / scale, evidence.mean() / scale, variance)

    def evidence(self, windows: np.ndarray) -> np.ndarray:
        """(H, W, 2): the evidence and its variance. Both add up over hosts."""
        variance = self.variance[0] + windows[..., _VOLUME].sum(axis=2) * self.variance[1]
        return np.stack([windows @ self.weights - self.offset, variance], axis=2)

    def score(self, evidence: np.ndarray, carried: np.ndarray | None = None) -> np.ndarray:
        carried = np.zeros(len(evidence)) if carried is None else carried
        return _accumulate(evidence, carried, self.drift, self.ceiling) / self.unit


class Cusum(Detector):
    classes: Classes

    def fit(self, training: TrainingData) -> None:
        self.classes = Classes.learnt(training.train(), training.window)
        self._inputs = Inputs.fitted(self.classes, training.train())
        train = [replace(e, windows=self._inputs(e.with_counts(self.classes))) for e in training.train()]
        training, benign = replace(training, train=lambda: train), discriminants.benign_windows(train).astype(float)
        kinds = np.unique(np.concatenate([e.label[e.label > 0] for e in train])).tolist()
        self._sums = [] if kinds else [_Sum.along(_per_flow(name, benign), benign) for name in _UNLABELLED]
        fast, slow = (
            np.cov(benign.T) + 1e-4 * np.diag((benign.std(axis=0) + 0.1) ** 2),
            discriminants.slow_covariance(train),
        )
        for kind in kinds:
            shift, directions = discriminants.shift(train, kind), []
            for distrust, left_out in itertools.product(_DISTRUSTS, ([], [_CARRIED_OVER])):
                weights, used = np.zeros(len(shift)), np.setdiff1d(np.arange(len(shift)), left_out)
                weights[used] = np.linalg.solve((fast + distrust * slow)[np.ix_(used, used)], shift[used])
                directions.append(_Sum.along(weights, benign))
            share = max(1 / len(kinds), 0.25)  # of the budget; a smaller one could not be estimated
            rough = self._best(training, share, directions, [(0.4, 8), (0.9, 5), (0.9, 18)])
            self._sums.append(self._best(training, share, [rough], [*itertools.product(_DRIFTS, _CEILINGS)]))
            training.progress(len(self._sums) / len(kinds))
        if len(kinds) > 1:  # together they need a higher threshold than each alone, and so perhaps more headroom
            evidence = [[self._evidence_of(one, episode) for one in self._sums] for episode in train]
            banks = [[replace(one, ceiling=one.ceiling * more) for one in self._sums] for more in (1, 1.2, 1.5, 2)]
            self._sums = min(
                banks,
                key=lambda bank: training.evaluate([np.max([*map(_Sum.score, bank, e)], axis=0) for e in evidence], 1),
            )
        self._set_width()

    def _set_width(self) -> None:
        self.width = 2 * (len(self._sums) + len(self._inputs.telling)) if self.options.pooled else 0

    def save(self) -> Arrays:
        """A row for each sum."""
        return prefixed("classes", self._inputs.save()) | {
            "weights": np.array([one.weights for one in self._sums]),
            "offset": np.array([one.offset for one in self._sums]),
            "variance": np.array([one.variance for one in self._sums]),
            "drift": np.array([one.drift for one in self._sums]),
            "ceiling": np.array([one.ceiling for one in self._sums], np.float64),
            "unit": np.array([one.unit for one in self._sums]),
        }

    def restore(self, saved: Arrays) -> None:
        self._inputs = Inputs.restored(under("classes", saved))
        self.classes = self._inputs.classes
        tuning = (saved[name].tolist() for name in ("drift", "ceiling", "unit"))
        rows = zip(saved["weights"], saved["offset"], saved["variance"], *tuning, strict=True)
        self._sums = [_Sum(*row) for row in rows]
        self._set_width()

    def start(self, names: Sequence[str]) -> np.ndarray:
        return np.zeros((len(names), len(self._sums)))

    def share(self, windows: np.ndarray, state: np.ndarray) -> np.ndarray:
        if not self.width:
            return super().share(windows, state)
        return np.concatenate([self._evidence(windows), self._telling(windows)], axis=2, dtype=np.float32)

    def score(self, windows: np.ndarray, peers: Peers, state: np.ndarray) -> np.ndarray:
        if self.options.pooled:
            evidence = replace(peers, values=peers.values[..., : 2 * len(self._sums)]).total()
        else:
            evidence = self._evidence(windows)
        return np.max([*map(_Sum.score, self._sums, np.split(evidence, len(self._sums), axis=2), state.T)], axis=0)

    def explain(self, recent: Recent, state: np.ndarray) -> str:
        if not self._inputs.telling:
            return super().explain(recent, state)
        if self.options.pooled:
            hosts, counts = recent.messages(slice(2 * len(self._sums), None))
        else:
            hosts, counts = [recent.host], self._telling(recent.windows[None])
        return self.classes.held_to(self._inputs.telling, hosts, *np.split(counts, 2, axis=2)).reason(recent.seconds)[1]

    def _evidence(self, windows: np.ndarray) -> np.ndarray:
        inputs = self._inputs(windows)
        return np.concatenate([one.evidence(inputs) for one in self._sums], axis=2)

    def _telling(self, windows: np.ndarray) -> np.ndarray:
        layout, numbers = self.classes.layout, self._inputs.telling
        return windows[..., -self.classes.cells :] @ layout.members[:, [*numbers, *layout.parent[numbers]]]

    def _evidence_of(self, one: _Sum, episode: Episode) -> np.ndarray:
        evidence = one.evidence(episode.windows)
        if self.options.pooled:
            for rows in episode.peer_groups():
                evidence[rows] = evidence[rows].sum(axis=0)
        return evidence

    def _best(
        self, training: TrainingData, share: float, directions: list[_Sum], settings: list[tuple[float, int]]
    ) -> _Sum:
        trials = []
        for direction in directions:
            evidence = [self._evidence_of(direction, episode) for episode in training.train()]
            for drift, ceiling in settings:
                trial = replace(direction, drift=drift, ceiling=ceiling, unit=1.0)
                cost, threshold = training.evaluate([*map(trial.score, evidence)], share)
                trials.append((cost, replace(trial, unit=max(threshold, 1.0))))
        return min(trials, key=lambda trial: trial[0])[1]


def _per_flow(name: str, benign: np.ndarray) -> np.ndarray:
    """Weights for how far that count is above what is usual for so many flows."""
    weights = np.eye(benign.shape[1])[PLAIN.index(name)]
    weights[_VOLUME] -= (benign @ weights).sum() / max(benign[:, _VOLUME].sum(), 1)
    return weights


@njit(cache=True)
def _accumulate(evidence: np.ndarray, carried: np.ndarray, drift: float, ceiling: float) -> np.ndarray:
    scores = np.empty(evidence.shape[:2], np.float32)
    for host in range(evidence.shape[0]):
        for window in range(evidence.shape[1]):
            value, variance = evidence[host, window, 0], max(evidence[host, window, 1], 1e-6)
            scores[host, window] = total = carried[host] + value / np.sqrt(variance) - drift
            carried[host] = min(max(total, 0.0), ceiling)
    return scores
