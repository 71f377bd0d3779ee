"""The kinds of generated flow. A new kind is one entry here.

Attacks are shapes only: flags, sizes and timing around a filler payload.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from traffic.flows import CLOSED, HALF_OPEN, MTU, OPEN, REFUSED, RESET, TCP, TCP_HEADERS, UDP

MSS = MTU - TCP_HEADERS
WEB_PORT = 80
Draw = Callable[[np.random.Generator, int], np.ndarray | float]


def tail(median: float, sigma: float, most: float) -> Draw:
    """Log-normal: most values near the median, a few far above it."""
    return lambda rng, count: np.minimum(rng.lognormal(np.log(median), sigma, count), most)


def between(low: float, high: float) -> Draw:
    return lambda rng, count: rng.uniform(low, high, count)


def always(value: float) -> Draw:
    return lambda rng, count: value


_NOTHING = always(0)


@dataclass(frozen=True)
class Kind:
    proto: int
    port: int | None  # None: another low port for each flow
    packets: float  # about how many a flow has, for estimates
    states: dict[int, float] | None = None  # how TCP flows end, with their shares
    seconds: Draw = _NOTHING
    # A transfer is one request and one response, in full segments.
    request: Draw = _NOTHING  # payload bytes; of each turn, in a dialogue
    response: Draw = _NOTHING
    # A dialogue instead takes small turns: so many at once, and so many more for each second that it lasts.
    turns: Draw | None = None
    turns_per_s: float = 0
    in_order: bool = False  # visit the targets one after another


_ORDINARY = {CLOSED: 0.96, RESET: 0.03, HALF_OPEN: 0.01}
_REQUEST = tail(400, 0.4, MSS)

BENIGN_KINDS = {
    "http": Kind(TCP, 80, 20, _ORDINARY, tail(0.3, 1.0, 30), _REQUEST, tail(5300, 1.3, 5e6)),
    "dns": Kind(UDP, 53, 2, None, tail(0.005, 1.0, 0.5), between(28, 60), tail(110, 0.5, 1200), always(1)),
    "ssh": Kind(TCP, 22, 150, _ORDINARY, tail(15, 1.2, 1800), between(36, 100), tail(150, 0.8, MSS), between(8, 16), 2),
    "bulk": Kind(TCP, 443, 620, _ORDINARY, tail(2, 0.8, 120), _REQUEST, tail(300e3, 1.2, 100e6)),
}  # fmt: skip
ATTACKS = {
    "syn_flood": Kind(TCP, 80, 2, {HALF_OPEN: 1}),
    "udp_flood": Kind(UDP, 53, 8, None, between(0.05, 1), between(28, MSS), _NOTHING, between(1, 16)),
    "http_flood": Kind(TCP, 80, 9, _ORDINARY, tail(0.1, 0.5, 5), _REQUEST, tail(1500, 0.3, 5000)),
    "slow_connections": Kind(TCP, 80, 20, {OPEN: 1}, between(20, 50), between(8, 40), _NOTHING, always(1), 0.2),
    "abandoned_connections": Kind(TCP, 80, 3, {OPEN: 1}),
    "port_scan": Kind(TCP, None, 2, {REFUSED: 0.97, HALF_OPEN: 0.03}),
    "host_sweep": Kind(TCP, 22, 2, {REFUSED: 0.5, HALF_OPEN: 0.5}, in_order=True),
    "brute_force": Kind(TCP, 22, 28, _ORDINARY, between(1, 4), between(36, 100), tail(120, 0.3, MSS), between(9, 14)),
}  # fmt: skip
KINDS = BENIGN_KINDS | ATTACKS
