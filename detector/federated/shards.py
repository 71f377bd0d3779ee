"""Which client holds which records."""

import numpy as np
from numpy.typing import NDArray

from detector.federated.settings import Federation
from notation import InputError


def split(settings: Federation, labels: NDArray, seed: int, hosts: NDArray | None = None) -> list[NDArray[np.intp]]:
    """Row numbers for each client: every row once, no client empty. `by_host` is in sorted host order."""
    if settings.partition == "by_host":
        if hosts is None or len(hosts) != len(labels):
            raise InputError("partition: by_host needs each record's host; without, use iid or dirichlet")
        return [np.flatnonzero(hosts == host) for host in np.unique(hosts)]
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
