"""CUSUM on the traffic mix: the classical baseline, given every fair advantage.

For each kind of attack in training, a linear discriminant over the counts measures evidence that volume
alone does not explain. One CUSUM sums each, and the score is the highest. The drift, the ceiling and the
distrust of slow changes are tuned on the training data, for time to detect at the false-alert budget.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from numba import njit
from scipy.optimize import nnls

from detector.interface import Course, Detector, Episode, Peers
from detector.window import COUNTS, FEATURES

_VOLUME = [FEATURES.index("flows_in"), FEATURES.index("flows_out")]
_UNLABELLED = ("packets_in", "opened", "unfinished", "unanswered", "ports")  # watched when no attack is known
# Counts of what is open carry over from window to window, and a sum would take them for fresh evidence.
_FEATURE_SETS = [[n for n, name in enumerate(COUNTS) if name not in out] for out in ((), ("unfinished", "lingering"))]
_SLOW_WINDOWS = 20
_DISTRUSTS, _DRIFTS, _CEILINGS = (0, 10, 100), (0.15, 0.25, 0.4, 0.6, 0.9, 1.4, 2.2), (3, 5, 8, 12, 18, 30)


class Cusum(Detector):
    def fit(self, course: Course) -> None:
        train = course.train()
        counts = np.concatenate([e.windows[..., : len(COUNTS)].reshape(-1, len(COUNTS)) for e in train])
        label = np.concatenate([e.label.ravel() for e in train])
        benign = counts[label <= 0].astype(np.float64)
        self._mean, scale = benign.mean(axis=0), benign.std(axis=0) + 0.1
        self._drift, self._ceiling = 0.5, 12.0
        if not (label > 0).any():
            self._aim(np.eye(len(COUNTS))[:, [FEATURES.index(name) for name in _UNLABELLED]], benign)
            return
        shifts = np.array([_shift(train, kind) for kind in np.unique(label[label > 0])]).T
        fast, slow = np.cov(benign.T) + 1e-4 * np.diag(scale**2), _slow_covariance(train)
        trials: list[tuple[float, int, float, float, np.ndarray]] = []
        for distrust, used in itertools.product(_DISTRUSTS, _FEATURE_SETS):
            weights = np.zeros_like(shifts)
            weights[used] = np.linalg.solve((fast + distrust * slow)[np.ix_(used, used)], shifts[used])
            self._aim(weights, benign)
            surprises = [self._surprise_of(episode) for episode in train]
            for drift, ceiling in itertools.product(_DRIFTS, _CEILINGS):
                scores = [_accumulate(z, np.zeros((len(z), z.shape[2])), drift, ceiling) for z in surprises]
                trials.append((course.judge(scores), len(trials), drift, ceiling, weights))
                course.progress(len(trials) / math.prod(map(len, (_DISTRUSTS, _FEATURE_SETS, _DRIFTS, _CEILINGS))))
        _, _, self._drift, self._ceiling, weights = min(trials)
        self._aim(weights, benign)

    def start(self, names: Sequence[str]) -> np.ndarray:
        return np.zeros((len(names), self._weights.shape[1]))

    def share(self, windows: np.ndarray, state: np.ndarray) -> np.ndarray:
        return self._evidence(windows)[..., : self.width].astype(np.float32)

    def score(self, windows: np.ndarray, peers: Peers, state: np.ndarray) -> np.ndarray:
        evidence = peers.total() if self.options.pooled else self._evidence(windows)
        return _accumulate(_surprise(evidence), state, self._drift, self._ceiling)

    def _aim(self, weights: np.ndarray, benign: np.ndarray) -> None:
        """Take these (counts, kinds) directions, and fit how their variance grows with the volume."""
        evidence = (benign - self._mean) @ weights
        scale = evidence.std(axis=0) + 0.02 * np.linalg.norm(weights[4:], axis=0) + 1e-9
        self._weights = weights / scale
        volume = np.column_stack([np.ones(len(benign)), benign[:, _VOLUME].sum(axis=1)])
        self._variance = np.array([nnls(volume, column**2)[0] for column in (evidence / scale).T]).T
        self._variance[0] += 0.1  # so that an idle host is not infinitely sure
        self.width = 2 * weights.shape[1] * self.options.pooled

    def _evidence(self, windows: np.ndarray) -> np.ndarray:
        """(H, W, 2 * kinds): evidence, then its variance. Both add up over hosts."""
        variance = self._variance[0] + windows[..., _VOLUME].sum(axis=2, keepdims=True) * self._variance[1]
        return np.concatenate([(windows[..., : len(COUNTS)] - self._mean) @ self._weights, variance], axis=2)

    def _surprise_of(self, episode: Episode) -> np.ndarray:
        evidence = self._evidence(episode.windows)
        if self.options.pooled:
            for rows in episode.subnets():
                evidence[rows] = evidence[rows].sum(axis=0)
        return _surprise(evidence)


def _surprise(evidence: np.ndarray) -> np.ndarray:
    value, variance = np.split(evidence, 2, axis=2)
    return value / np.sqrt(np.maximum(variance, 1e-6))


def _shift(episodes: Sequence[Episode], kind: int) -> np.ndarray:
    """How far the counts under that attack lie from the same hosts' benign ones."""
    total, windows = np.zeros(len(COUNTS)), 1
    for episode in episodes:
        for counts, label in zip(episode.windows[..., : len(COUNTS)], episode.label, strict=True):
            if (label == kind).any():
                usual = counts[label == 0].mean(axis=0) if (label == 0).any() else 0
                total += (counts[label == kind] - usual).sum(axis=0)
                windows += (label == kind).sum()
    return total / windows


def _slow_covariance(episodes: Sequence[Episode]) -> np.ndarray:
    """Of benign counts averaged over a subnet and a minute or so: the changes that a sum would not forget."""
    means = [
        episode.windows[rows, first : first + _SLOW_WINDOWS, : len(COUNTS)].mean(axis=(0, 1))
        for episode in episodes
        for rows in episode.subnets()
        for first in range(0, episode.label.shape[1], _SLOW_WINDOWS)
        if not (episode.label[rows, max(first - 10, 0) : first + _SLOW_WINDOWS] > 0).any()
    ]
    return np.cov(np.array(means).T) if len(means) > 2 else np.zeros((len(COUNTS),) * 2)


@njit(cache=True)
def _accumulate(surprise: np.ndarray, sums: np.ndarray, drift: float, ceiling: float) -> np.ndarray:
    """The ceiling bounds what is carried over, so that an alert ends soon after its attack."""
    scores = np.full(surprise.shape[:2], -np.inf, np.float32)
    for host in range(surprise.shape[0]):
        for window in range(surprise.shape[1]):
            for kind in range(surprise.shape[2]):
                total = sums[host, kind] + surprise[host, window, kind] - drift
                scores[host, window] = max(scores[host, window], total)
                sums[host, kind] = min(max(total, 0.0), ceiling)
    return scores
