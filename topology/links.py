"""What one link does to one packet, and the records of packets on their way."""

from typing import Any

import numpy as np
from numba import njit

LOST, FULL = -1.0, -2.0
CAUSES = ("link_down", "partition", "random_loss", "full_queue")  # of a packet's loss
DOWN, PARTED, _RANDOM, _OVERFLOW = range(len(CAUSES))
GONE = 8  # plus the cause: the `hop` of a packet that was lost
AT_ROUTER = 2  # the `hop` of a packet that is between its two uplinks

# Which of a packet's addresses is forged, if any. A partition filters by address, so it stops neither sort.
# A packet to a forged address goes up its sender's uplink and through its balancer, and the router then drops it.
FORGED_SOURCE, FORGED_DESTINATION = 1, 2
FILTERED = 4  # is added to that for a packet that a filter drops before its receiver's uplink

# A packet under way. `balancer` is the node that it passes, or -1; `hop` counts the stages behind it.
# Indices are unsigned, here and in the kernels, which spares Numba a test for negative ones at each use.
JOURNEY = np.dtype(
    [
        ("time", "f8"),
        ("sender", "u4"),
        ("receiver", "u4"),
        ("balancer", "i4"),
        ("size", "u2"),
        ("hop", "u1"),
        ("forged", "u1"),
    ]
)
SIGHTING = np.dtype([("time", "f8"), ("row", "u4"), ("node", "i4")])


@njit(cache=True, error_model="numpy")
def cross(link: Any, busy: float, now: float, size: int, loss_draw: float, jitter_draw: float) -> float:
    """When a frame leaves a link whose last frame leaves at `busy`; or LOST, or FULL.

    This is netem's rule for a link with a rate, and the relay's too. The draws are in [0, 1).
    """
    if loss_draw < link.loss:
        return LOST
    if busy - now > link.delay + link.jitter + link.queue:
        return FULL
    return max(now + link.delay + link.jitter * (2 * jitter_draw - 1), busy) + size * 8 / link.rate


@njit(cache=True, inline="always")
def count_loss(link: Any, direction: int, overflowed: bool, counts: np.ndarray) -> int:
    """Returns the `hop` of the packet that this link direction has lost."""
    counts[1 if overflowed else 2, direction] += 1
    return GONE + (_OVERFLOW if overflowed else DOWN if link.loss >= 1 else _RANDOM)
