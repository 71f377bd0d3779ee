"""A detector that needs no attack labels: how badly an autoencoder of benign windows rebuilds this one."""

import warnings
from collections.abc import Sequence

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPRegressor

from detector.discriminants import benign_windows
from detector.interface import Detector, Peers, TrainingData
from detector.scaling import Scaler

_MOST_WINDOWS = 50_000
_SMOOTHING = 0.3  # weight of the newest error


class Autoencoder(Detector):
    def fit(self, training: TrainingData) -> None:
        self._scale = Scaler(training.train())
        benign = np.random.default_rng(training.seed).permutation(benign_windows(training.train()))[:_MOST_WINDOWS]
        benign = self._scale(benign).astype(np.float64)
        epochs = min(200, 20 * _MOST_WINDOWS // len(benign))
        self._network = MLPRegressor(
            hidden_layer_sizes=(32, 4, 32), activation="tanh", learning_rate_init=3e-3, max_iter=epochs,
            random_state=training.seed,
        )  # fmt: skip
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # the budget is fixed
            self._network.fit(benign, benign)
        self._spread = (self._network.predict(benign) - benign).std(axis=0) + 0.1

    def start(self, names: Sequence[str]) -> np.ndarray:
        return np.zeros((len(names), len(self._spread)))

    def score(self, windows: np.ndarray, peers: Peers, state: np.ndarray) -> np.ndarray:
        """Signed errors are smoothed first, so that a small shift that lasts outweighs one odd window."""
        scaled = self._scale(windows).astype(np.float64)
        rebuilt = self._network.predict(scaled.reshape(-1, scaled.shape[2])).reshape(scaled.shape)
        errors = (scaled - rebuilt) / self._spread
        for window in range(errors.shape[1]):
            state += _SMOOTHING * (errors[:, window] - state)
            errors[:, window] = state
        return np.log1p((errors**2).mean(axis=2))
