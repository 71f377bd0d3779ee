"""Which client holds which records."""

import numpy as np
from numpy.typing import NDArray

from detector.federated.settings import Federation
from notation import InputError


def split(settings: Federation, labels: NDArray, seed: int) -> list[NDArray[np.intp]]:
    """Row numbers of `data` for each client: every row once, no client empty."""
    clients = settings.clients
    if len(labels) < clients:
        raise InputError(f"clients: {clients} cannot share {len(labels)} records; use fewer clients")
    random = np.random.default_rng(seed)
    order = random.permutation(len(labels))
    owner = np.arange(len(labels)) % clients
    if settings.partition == "dirichlet":
        for label in np.unique(labels):
            rows = labels[order] == label
            rows[:clients] = False  # the first turn stays as dealt, so that everyone holds a record
            shares = random.dirichlet(np.full(clients, settings.alpha))
            owner[rows] = random.choice(clients, rows.sum(), p=shares)
    return [np.sort(order[owner == client]) for client in range(clients)]
