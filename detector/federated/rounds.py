"""Whole trainings in one process: the federation, and the lone learner that it is compared with."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from numpy.typing import NDArray

from detector.federated.aggregator import Aggregator, Round
from detector.federated.client import Client, tensors
from detector.federated.model import epochs, initial_weights, network
from detector.federated.settings import Federation, Mode
from notation import InputError


def federate(
    settings: Federation,
    shards: Sequence[tuple[NDArray, NDArray]],
    seed: int,
    faults: Mapping[int, Mapping[int, Mode]] | None = None,
) -> Iterator[Round]:
    """Each round's outcome, from each client's (features, labels). `faults` is by client, then by round from 0."""
    clients = [Client(settings, *own, seed=seed, index=i, faults=(faults or {}).get(i)) for i, own in enumerate(shards)]
    start = initial_weights(settings, shards[0][0].shape[1], seed)
    server = Aggregator(settings, start, [len(labels) for _, labels in shards])
    for number in range(settings.rounds):
        in_time = [i for i, client in enumerate(clients) if client.faults.get(number) not in ("late", "dead")]
        yield server.step({i: clients[i].update(number, server.weights) for i in in_time})


def alone(settings: Federation, features: NDArray, labels: NDArray, seed: int) -> Iterator[Round]:
    """Centralized training on all records, or local-only on one client's.

    It starts from the federation's weights and passes over each record as often, with one optimiser
    throughout.
    """
    if settings.privacy:
        raise InputError("privacy: a lone learner sends no update to protect; remove the key")
    x, y = tensors(features, labels)
    model = network(settings, x.shape[1], initial_weights(settings, x.shape[1], seed))
    each = settings.local_epochs
    for weights in islice(epochs(settings, model, x, y, [seed]), each - 1, settings.rounds * each, each):
        yield Round(weights, {}, [])
