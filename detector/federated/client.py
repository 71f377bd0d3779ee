"""One holder of records, which lets only weights out."""

from collections.abc import Mapping
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray

from detector.federated import privacy
from detector.federated.model import epochs, flatten, network
from detector.federated.preprocessing import Floats
from detector.federated.settings import Federation, Mode
from notation import InputError, RunError

_SPOILT = {"zero": 0.0, "nan": np.nan, "infinite": np.inf}
_SCALE = np.float32(-10)


def tensors(features: NDArray, labels: NDArray) -> tuple[torch.Tensor, torch.Tensor]:
    """Checked copies of (records, inputs) features and (records,) labels."""
    if features.ndim != 2 or labels.shape != features.shape[:1] or not features.size:
        raise InputError(
            f"features of shape {features.shape} and labels of shape {labels.shape} cannot be learned; "
            "give at least one record, as a row of features with one label"
        )
    x, y = (torch.from_numpy(np.array(array, np.float32, order="C")) for array in (features, labels))
    if len(bad := np.flatnonzero(~np.isfinite(x.numpy()).all(axis=1) | ~np.isin(labels, (0, 1)))):
        raise InputError(f"record {bad[0]} cannot be learned; features must be finite and labels 0 or 1")
    return x, y


class Client:
    """Without privacy, an update depends only on the arguments here and those of `update`."""

    def __init__(
        self,
        settings: Federation,
        features: NDArray,
        labels: NDArray,
        *,
        seed: int,
        index: int,
        faults: Mapping[int, Mode] | None = None,
    ) -> None:
        """`faults` is by round. Being late or dead is for the transport to act out."""
        self.settings, self.index, self.faults = settings, index, faults or {}
        self.guarantee = privacy.guarantee(settings)
        self._features, self._labels = tensors(features, labels)
        self._seed = [seed, index]
        self._updates = 0
        self._dp_sgd: privacy.DpSgd | None = None

    def update(self, round_number: int, weights: Floats) -> Floats:
        """The weights to send back. Under privacy every call spends a round's budget, even a repeat."""
        if self.guarantee and self._updates == self.settings.rounds:
            raise RunError(f"the privacy budget is spent after {self._updates} updates ({self.guarantee})")
        fault, threads = self.faults.get(round_number), torch.get_num_threads()
        torch.set_num_threads(1)  # sums split over threads round differently
        try:
            trained = self._train(round_number, weights, 1 - self._labels if fault == "flip" else self._labels)
        finally:
            torch.set_num_threads(threads)
        self._updates += 1
        if fault in _SPOILT:
            return np.full_like(trained, _SPOILT[fault])
        return weights + _SCALE * (trained - weights) if fault == "scale" else trained

    def _train(self, round_number: int, weights: Floats, labels: torch.Tensor) -> Floats:
        settings = self.settings
        model = network(settings, self._features.shape[1], weights)
        if settings.dp_sgd and self.guarantee:
            # Built on first use, so that a client forked before then draws all of its own noise.
            if not self._dp_sgd:
                self._dp_sgd = privacy.DpSgd(settings, settings.dp_sgd, self.guarantee.noise, self._features)
            self._dp_sgd.train(model, labels)
            return flatten(model)
        training = epochs(settings, model, self._features, labels, [*self._seed, round_number])
        *_, trained = islice(training, settings.local_epochs)
        if settings.privacy and self.guarantee:
            return privacy.laplace(weights, trained, settings.privacy, self.guarantee)
        return trained
