"""The server's half of a round: from the updates that arrived to the next global weights."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from detector.federated.preprocessing import Floats
from detector.federated.settings import Federation
from detector.federated.suspicion import Suspicion

# FedAdam and FedAdagrad follow Algorithm 2 of Reddi et al. (2021), which has no bias correction.
BETA1, BETA2, TAU = 0.9, 0.99, 1e-3


@dataclass(frozen=True)
class Round:
    weights: Floats
    unused: dict[int, str]
    """Clients left out, and why: missing, wrong size, not finite or zero."""
    suspects: list[int]
    """Clients that have worked against the rest over the rounds so far. Being named changes nothing."""


class Aggregator:
    def __init__(self, settings: Federation, weights: Floats, records: Sequence[int]) -> None:
        """`records` counts each client's records once, so that no update can claim more influence."""
        self.settings, self.weights, self.records = settings, weights, np.asarray(records)
        self._mean = np.zeros(len(weights))
        self._square = np.full(len(weights), TAU**2)
        self._suspicion = Suspicion(settings, len(records))

    def step(self, updates: Mapping[int, Floats]) -> Round:
        """Combine new weights by client index, in any order of arrival. With none usable, nothing moves."""
        faults = [self._fault(updates.get(client)) for client in range(len(self.records))]
        used = [client for client, fault in enumerate(faults) if not fault]
        usable = np.array([updates[client] for client in used], np.float64)
        suspects = self._suspicion.evaluate(self.weights, used, usable)
        if used:
            moved = self.weights + self._combine(usable - self.weights, self.records[used])
            limit = np.finfo(np.float32).max
            self.weights = moved.clip(-limit, limit).astype(np.float32)
        return Round(self.weights, {client: fault for client, fault in enumerate(faults) if fault}, suspects)

    def _fault(self, update: Floats | None) -> str | None:
        if update is None:
            return "missing"
        if update.shape != self.weights.shape:
            return "wrong size"
        if not np.isfinite(update).all():
            return "not finite"
        if not update.any() or np.array_equal(update, self.weights):
            return "zero"
        return None

    def _combine(self, changes: NDArray, records: NDArray) -> NDArray:
        """From (clients, weights) changes to the one that is applied."""
        rule, clients = self.settings.aggregator, len(changes)
        if rule == "median":
            return np.median(changes, axis=0)
        if rule == "trimmed_mean":
            cut = min(math.ceil(round(self.settings.trim * clients, 9)), (clients - 1) // 2)
            return np.sort(changes, axis=0)[cut : clients - cut].mean(axis=0)
        change = np.average(changes, axis=0, weights=records)
        if rule == "fedavg":
            return change
        if rule == "fedadam":
            self._mean = BETA1 * self._mean + (1 - BETA1) * change
            self._square = BETA2 * self._square + (1 - BETA2) * change**2
        else:
            self._mean = change
            self._square += change**2
        return self.settings.server_learning_rate * self._mean / (np.sqrt(self._square) + TAU)
