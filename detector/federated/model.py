"""The classifier: dense ReLU layers and one logit, whose weights travel as a flat float32 array."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from detector.federated.preprocessing import Floats
from detector.federated.settings import Federation
from notation import InputError


def _shapes(settings: Federation, inputs: int) -> list[tuple[int, int]]:
    return list(pairwise([inputs, *settings.layers, 1]))


def initial_weights(settings: Federation, inputs: int, seed: int) -> Floats:
    """Drawn as torch draws them, but from a stream of their own."""
    random = np.random.default_rng(seed)
    layers = [random.uniform(-1, 1, (a + 1) * b) / np.sqrt(a) for a, b in _shapes(settings, inputs)]
    return np.concatenate(layers).astype(np.float32)


def network(settings: Federation, inputs: int, weights: Floats) -> nn.Sequential:
    """A model from (records, inputs) to (records,) logits, holding a copy of `weights`."""
    shapes = _shapes(settings, inputs)
    size = sum((a + 1) * b for a, b in shapes)
    if weights.shape != (size,):
        raise InputError(
            f"{inputs} inputs and hidden layers {list(settings.layers)} take {size} weights, not "
            f"{weights.size}; give every party the same features and settings"
        )
    layers = [layer for a, b in shapes for layer in (nn.utils.skip_init(nn.Linear, a, b), nn.ReLU())]
    model = nn.Sequential(*layers[:-1], nn.Flatten(0))
    nn.utils.vector_to_parameters(torch.tensor(weights, dtype=torch.float32), model.parameters())
    return model


def response(settings: Federation, weights: NDArray) -> NDArray:
    """(inputs,): how the logit follows each input when every unit is active. Biases play no part."""
    widths, slopes = [*settings.layers, 1], np.ones(1)
    for inputs, outputs in reversed(list(pairwise(widths))):
        weights, matrix = np.split(weights[:-outputs], [-inputs * outputs])
        slopes = slopes @ matrix.reshape(outputs, inputs)
    return slopes @ weights[: -widths[0]].reshape(widths[0], -1)


def flatten(model: nn.Module) -> Floats:
    return nn.utils.parameters_to_vector(model.parameters()).detach().numpy()


def epochs(
    settings: Federation, model: nn.Module, features: torch.Tensor, labels: torch.Tensor, seed: list[int]
) -> Iterator[Floats]:
    """Train without noise for as long as the caller asks, giving the weights after each epoch."""
    random = np.random.default_rng(seed)
    adam = torch.optim.Adam(model.parameters(), settings.learning_rate, (settings.momentum, 0.999), fused=True)
    while True:
        for batch in torch.from_numpy(random.permutation(len(labels))).split(settings.batch_size):
            adam.zero_grad()
            logits = model(features.index_select(0, batch))
            nn.functional.binary_cross_entropy_with_logits(logits, labels[batch]).backward()
            adam.step()
        yield flatten(model)


class Scorer:
    """Logits of (records, inputs) features: above zero, an attack is the likelier."""

    def __init__(self, settings: Federation, inputs: int, weights: Floats) -> None:
        self._model = network(settings, inputs, weights).requires_grad_(False)

    def __call__(self, features: Floats) -> Floats:
        return self._model(torch.from_numpy(np.require(features, np.float32, ["C", "W"]))).numpy()
