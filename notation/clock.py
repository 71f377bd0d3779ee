"""The kernel's clocks, for the compiled loops of links and senders."""

import numpy as np
from numba import njit, types

REALTIME, MONOTONIC = 0, 1  # the kernel stamps packets with the first

_clock_gettime = types.ExternalFunction("clock_gettime", types.intc(types.intc, types.intp))


@njit(cache=True)
def now_ns(clock: int, timespec: np.ndarray) -> int:
    """For compiled loops, which cannot call `time`. `timespec` is room for two int64."""
    _clock_gettime(clock, timespec.ctypes.data)
    return timespec[0] * 1_000_000_000 + timespec[1]
