"""A detector that needs no attack labels: how badly an autoencoder of benign windows rebuilds this one."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from detector.discriminants import benign_windows
from detector.interface import Arrays, Detector, Peers, TrainingData
from detector.scaling import Scaler
from detector.window import COUNTS, FEATURES

_MOST_WINDOWS = 50_000
_FLOWS = [FEATURES.index("flows_in"), FEATURES.index("flows_out")]
_MEANS = [FEATURES.index("duration_mean"), FEATURES.index("log_bytes_mean")]  # the other spreads grow with the load
_HIDDEN = 32, 4, 32
_SMOOTHING = 0.3  # weight of the newest error


class Autoencoder(Detector):
    def fit(self, training: TrainingData) -> None:
        from sklearn.exceptions import ConvergenceWarning  # slow to import, and scoring does without
        from sklearn.neural_network import MLPRegressor

        self._usual = _sums(benign_windows(training.train())).mean(axis=0, dtype=np.float64).astype(np.float32)
        train = [replace(episode, windows=self._mix(episode.windows)) for episode in training.train()]
        self._scale = Scaler.fitted(train)
        benign = np.random.default_rng(training.seed).permutation(benign_windows(train))[:_MOST_WINDOWS]
        benign = self._scale(benign).astype(np.float64)
        epochs = min(200, 20 * _MOST_WINDOWS // len(benign))
        network = MLPRegressor(
            hidden_layer_sizes=_HIDDEN, activation="tanh", learning_rate_init=3e-3, max_iter=epochs,
            random_state=training.seed,
        )  # fmt: skip
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # the budget is fixed
            network.fit(benign, benign)
        self._layers = [*zip(network.coefs_, network.intercepts_, strict=True)]
        self._spread = (self._rebuild(benign) - benign).std(axis=0) + 0.1

    def save(self) -> Arrays:
        saved = self._scale.save() | {"error_spread": self._spread, "usual": self._usual}
        for number, (weights, bias) in enumerate(self._layers):
            saved |= {f"layer{number}.weights": weights, f"layer{number}.bias": bias}
        return saved

    def restore(self, saved: Arrays) -> None:
        self._scale, self._spread, self._usual = Scaler.restored(saved), saved["error_spread"], saved["usual"]
        self._layers = [(saved[f"layer{n}.weights"], saved[f"layer{n}.bias"]) for n in range(len(_HIDDEN) + 1)]

    def _mix(self, windows: np.ndarray) -> np.ndarray:
        """Each sum becomes its distance from what is usual for so many flows, which the load leaves alone."""
        flows, usual = windows[..., _FLOWS].sum(axis=-1, keepdims=True), self._usual[_FLOWS].sum() + 1e-6
        return (_sums(windows) - flows / usual * self._usual) / np.sqrt((flows + 1) / (usual + 1))

    def _rebuild(self, rows: np.ndarray) -> np.ndarray:
        *hidden, (last, last_bias) = self._layers
        for weights, bias in hidden:
            rows = np.tanh(rows @ weights + bias)
        return rows @ last + last_bias

    def start(self, names: Sequence[str]) -> np.ndarray:
        return np.zeros((len(names), len(self._spread)))

    def score(self, windows: np.ndarray, peers: Peers, state: np.ndarray) -> np.ndarray:
        """Signed errors are smoothed first, so that a small shift that lasts outweighs one odd window."""
        scaled = self._scale(self._mix(windows)).astype(np.float64)
        rebuilt = self._rebuild(scaled.reshape(-1, scaled.shape[2])).reshape(scaled.shape)
        errors = (scaled - rebuilt) / self._spread
        for window in range(errors.shape[1]):
            state += _SMOOTHING * (errors[:, window] - state)
            errors[:, window] = state
        return np.log1p((errors**2).mean(axis=2))


def _sums(windows: np.ndarray) -> np.ndarray:
    """The counts, and the totals behind two means."""
    flows = windows[..., _FLOWS].sum(axis=-1, keepdims=True)
    return np.concatenate([windows[..., : len(COUNTS)], flows * windows[..., _MEANS]], axis=-1)
