"""CUSUM on the traffic mix: the classical baseline, given every fair advantage.

For each kind of attack in training, a linear discriminant over the counts measures evidence that volume
alone does not explain, and one CUSUM sums it. Each has its own direction, drift and ceiling, tuned on the
training data for time to detect at the false-alert budget. The score is the highest sum, in units of that
sum's own threshold.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numba import njit
from scipy.optimize import nnls

from detector import discriminants
from detector.interface import Arrays, Detector, Episode, Peers, TrainingData
from detector.window import COUNTS, FEATURES

_VOLUME = [FEATURES.index("flows_in"), FEATURES.index("flows_out")]
_UNLABELLED = ("packets_in", "opened", "unfinished", "unanswered", "ports")  # watched when no attack is known
# Counts of what is open carry over from window to window, and a sum would take them for fresh evidence.
_FEATURE_SETS = [[n for n, name in enumerate(COUNTS) if name not in out] for out in ((), ("unfinished", "lingering"))]
_DISTRUSTS = 0, 10, 100  # of changes that last, such as surges
_DRIFTS, _CEILINGS = (0.15, 0.25, 0.4, 0.6, 0.9, 1.4, 2.2), (2, 3, 5, 8, 12, 18, 30)


@dataclass(frozen=True)
class _Sum:
    weights: np.ndarray  # by count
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
        return np.stack([windows[..., : len(COUNTS)] @ self.weights - self.offset, variance], axis=2)

    def score(self, evidence: np.ndarray, carried: np.ndarray | None = None) -> np.ndarray:
        carried = np.zeros(len(evidence)) if carried is None else carried
        return _accumulate(evidence, carried, self.drift, self.ceiling) / self.unit


class Cusum(Detector):
    def fit(self, training: TrainingData) -> None:
        train = training.train()
        benign = discriminants.benign_windows(train)[:, : len(COUNTS)].astype(np.float64)
        kinds = np.unique(np.concatenate([e.label[e.label > 0] for e in train])).tolist()
        self._sums = [] if kinds else [_Sum.along(np.eye(len(COUNTS))[FEATURES.index(n)], benign) for n in _UNLABELLED]
        fast, slow = (
            np.cov(benign.T) + 1e-4 * np.diag((benign.std(axis=0) + 0.1) ** 2),
            discriminants.slow_covariance(train)[: len(COUNTS), : len(COUNTS)],
        )
        for kind in kinds:
            shift, directions = discriminants.shift(train, kind), []
            for distrust, used in itertools.product(_DISTRUSTS, _FEATURE_SETS):
                weights = np.zeros(len(COUNTS))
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
        self.width = 2 * len(self._sums) * self.options.pooled

    def save(self) -> Arrays:
        """A row for each sum."""
        return {
            "weights": np.array([one.weights for one in self._sums]),
            "offset": np.array([one.offset for one in self._sums]),
            "variance": np.array([one.variance for one in self._sums]),
            "drift": np.array([one.drift for one in self._sums]),
            "ceiling": np.array([one.ceiling for one in self._sums], np.float64),
            "unit": np.array([one.unit for one in self._sums]),
        }

    def restore(self, saved: Arrays) -> None:
        tuning = (saved[name].tolist() for name in ("drift", "ceiling", "unit"))
        rows = zip(saved["weights"], saved["offset"], saved["variance"], *tuning, strict=True)
        self._sums = [_Sum(*row) for row in rows]
        self.width = 2 * len(self._sums) * self.options.pooled

    def start(self, names: Sequence[str]) -> np.ndarray:
        return np.zeros((len(names), len(self._sums)))

    def share(self, windows: np.ndarray, state: np.ndarray) -> np.ndarray:
        return self._evidence(windows)[..., : self.width].astype(np.float32)

    def score(self, windows: np.ndarray, peers: Peers, state: np.ndarray) -> np.ndarray:
        evidence = np.split(peers.total() if self.options.pooled else self._evidence(windows), len(self._sums), axis=2)
        return np.max([*map(_Sum.score, self._sums, evidence, state.T)], axis=0)

    def _evidence(self, windows: np.ndarray) -> np.ndarray:
        return np.concatenate([one.evidence(windows) for one in self._sums], axis=2)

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


@njit(cache=True)
def _accumulate(evidence: np.ndarray, carried: np.ndarray, drift: float, ceiling: float) -> np.ndarray:
    scores = np.empty(evidence.shape[:2], np.float32)
    for host in range(evidence.shape[0]):
        for window in range(evidence.shape[1]):
            value, variance = evidence[host, window, 0], max(evidence[host, window, 1], 1e-6)
            scores[host, window] = total = carried[host] + value / np.sqrt(variance) - drift
            carried[host] = min(max(total, 0.0), ceiling)
    return scores
