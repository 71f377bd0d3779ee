"""The two privacy mechanisms, and what each guarantees.

All their randomness is read from the operating system as it is needed. There is no generator to seed,
to guess (torch's keeps 32 bits of its seed), or to copy into a forked client.
"""

import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from opacus import GradSampleModuleFastGradientClipping
from opacus.accountants import PRVAccountant
from opacus.accountants.utils import get_noise_multiplier
from opacus.optimizers import DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from scipy import special, stats
from torch import nn

from detector.federated.preprocessing import Floats
from detector.federated.settings import Federation, Privacy


@dataclass(frozen=True)
class Guarantee:
    mechanism: str
    unit: str
    epsilon: float
    """The total over all rounds."""
    delta: float
    noise: float
    """The Laplace scale, or the Gaussian's deviation as a multiple of the gradient clip."""
    releases: int
    """Noisy rounds or steps that the total covers."""

    def __str__(self) -> str:
        return f"{self.mechanism} protects {self.unit}: total epsilon {self.epsilon:.3g}, delta {self.delta:g}"


def guarantee(settings: Federation) -> Guarantee | None:
    """What holds for each client against anyone who sees all of its updates."""
    privacy = settings.privacy
    if privacy is None:
        return None
    if privacy.mechanism == "laplace":
        # Two clipped updates can point opposite ways, so the sensitivity is twice the clip.
        scale = 2 * privacy.update_clip * settings.rounds / privacy.epsilon
        return Guarantee("laplace", "one client's records", privacy.epsilon, 0.0, scale, settings.rounds)
    steps = (settings.rounds + 1) * _round_steps(settings, privacy)  # the centre costs as much as a round
    noise, epsilon = _calibrate(privacy.epsilon, privacy.delta, privacy.sample_rate, steps)
    return Guarantee("dp_sgd", "one record", epsilon, privacy.delta, noise, steps)


def _round_steps(settings: Federation, privacy: Privacy) -> int:
    return round(settings.local_epochs / privacy.sample_rate)


@cache
def _calibrate(epsilon: float, delta: float, rate: float, steps: int) -> tuple[float, float]:
    """The noise multiplier that stays within `epsilon`, and the upper bound on what it spends."""
    error = epsilon / 200
    with warnings.catch_warnings():
        # A loose Renyi bound only widens the accountant's grid; log(0) arises at a sample rate of 1.
        warnings.filterwarnings("ignore", "Optimal order|divide by zero")
        noise = get_noise_multiplier(
            target_epsilon=epsilon,
            target_delta=delta,
            sample_rate=rate,
            steps=steps,
            accountant="prv",
            epsilon_tolerance=error,
            eps_error=error,
        )
        accountant = PRVAccountant()
        accountant.history = [(noise, rate, steps)]
        return noise, float(accountant.get_epsilon(delta, eps_error=error))


def _uniform(count: int) -> NDArray[np.float64]:
    """Strictly between 0 and 1, so that every quantile is finite."""
    return ((np.frombuffer(os.urandom(8 * count), np.uint64) >> 12) + 0.5) / 2**52


def _gaussian(like: torch.Tensor, deviation: float) -> torch.Tensor:
    return torch.from_numpy(special.ndtri(_uniform(like.numel())) * deviation).view_as(like)


def laplace(before: Floats, after: Floats, privacy: Privacy, promise: Guarantee) -> Floats:
    """`after`, with its change from `before` clipped and then noised."""
    # Training that diverged must not show through the noise as a NaN.
    change = np.nan_to_num(after.astype(np.float64) - before, posinf=0, neginf=0)
    change *= privacy.update_clip / max(np.abs(change).sum(), privacy.update_clip)
    noise = stats.laplace.ppf(_uniform(len(change)), scale=promise.noise)
    return (before + change + noise).astype(np.float32)


class _EntropyOptimizer(DPOptimizerFastGradientClipping):
    def add_noise(self) -> None:
        for weights in self.params:
            noise = _gaussian(weights, self.noise_multiplier * self.max_grad_norm)
            weights.grad = (weights.summed_grad + noise).float()


class DpSgd:
    """One client's training, in which every look at the records is one step that the guarantee counts."""

    def __init__(self, settings: Federation, privacy: Privacy, noise: float, features: torch.Tensor) -> None:
        self._privacy, self._noise, self._momentum = privacy, noise, settings.momentum
        self._steps, self._records = _round_steps(settings, privacy), len(features)
        self._expected_batch = privacy.sample_rate * self._records  # an actual batch's size is private
        # What all records share would fill each gradient's clip and say nothing about the label.
        self.centre = self._noisy_mean(features)
        self._features = features - self.centre

    def _batches(self) -> Iterator[torch.Tensor]:
        for _ in range(self._steps):
            yield torch.from_numpy(np.flatnonzero(_uniform(self._records) < self._privacy.sample_rate))

    def _noisy_mean(self, features: torch.Tensor) -> torch.Tensor:
        inputs = features.shape[1]
        clip = inputs**0.5 / 4  # the length of a typical row of encoded magnitudes
        clipped = features * (clip / features.norm(dim=1, keepdim=True).clamp(min=clip))
        sums = [clipped[batch].sum(0) + _gaussian(clipped[0], self._noise * clip) for batch in self._batches()]
        mean = torch.stack(sums).mean(0) / self._expected_batch
        # With few records the estimate is mostly noise, so shrink it by the noise's share of its length.
        error = inputs * (self._noise * clip / self._expected_batch) ** 2 / self._steps
        return (mean * (1 - error / mean.square().sum()).clamp(min=0)).float()

    def train(self, model: nn.Sequential, labels: torch.Tensor) -> None:
        """One round. The model comes and goes as a function of the uncentred features."""
        clip = self._privacy.gradient_clip
        step_size = self._privacy.learning_rate / self._expected_batch
        matrix, bias = (weights.data for weights in model[0].parameters())
        bias += matrix @ self.centre
        clipped = GradSampleModuleFastGradientClipping(model, max_grad_norm=clip, loss_reduction="sum")
        optimizer = _EntropyOptimizer(
            torch.optim.SGD(model.parameters(), step_size, self._momentum),
            noise_multiplier=self._noise,
            max_grad_norm=clip,
            expected_batch_size=None,
            loss_reduction="sum",
        )
        loss = DPLossFastGradientClipping(clipped, optimizer, nn.BCEWithLogitsLoss(reduction="sum"), "sum")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook")  # the features need no gradient
            for batch in self._batches():
                optimizer.zero_grad()
                loss(clipped(self._features.index_select(0, batch)), labels[batch]).backward()
                optimizer.step()
        bias -= matrix @ self.centre
