"""Doing once what is the same for all the hosts that heard the same peers."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

_T = TypeVar("_T")


def once_for_each_view(
    step: Callable[[Any, np.ndarray], tuple[Any, _T]], memory: np.ndarray, heard: np.ndarray
) -> Iterator[_T]:
    """Each host's `step` from its memory and what it heard to its next memory and a result. Hosts that have
    always heard the same share one memory, so a whole peer group mostly costs what one host does."""
    taken = {}
    for host, before in enumerate(memory.tolist()):
        if (view := (id(before), heard[host].tobytes())) not in taken:
            taken[view] = step(before, heard[host])
        memory[host], result = taken[view]
        yield result
