"""Who forwards what to whom inside a peer group.

Hosts have places on a ring, and a set of them is a bit mask. In round r each host sends what it holds to the
`fanout` hosts that lie multiples of (fanout + 1) ** r places ahead. Every message so follows a tree of its
own and reaches each host once, in ceil(log(N) / log(fanout + 1)) rounds, sharing datagrams all the way.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

# Kinds of datagram. An acknowledgement is the kind that it answers, plus ACK.
SHARE, WANT, ALERT, NEWS, CROSS, REPORT, PASSED, ASK, ACK = range(9)
WITH_REPORTS = REPORT, PASSED
WITH_MESSAGES = SHARE, *WITH_REPORTS
OF_EXCHANGE = *WITH_MESSAGES, WANT, ASK  # the other kinds spread alerts

Send = tuple[int, int, int, Any]  # receiving agent, kind, window, and a mask or a list of reports


def places(mask: int) -> Iterator[int]:
    while mask:
        yield (mask & -mask).bit_length() - 1
        mask &= mask - 1


@lru_cache(maxsize=8192)
def rounds(place: int, size: int, fanout: int, down: int = 0) -> list[dict[int, int]]:
    """For each round, {place to send to: whose messages}.

    A peer that is `down` is still sent to, so that its return is noticed, but its job is done for it too.
    """
    plan: list[dict[int, int]] = []
    stride = 1
    while stride < size:
        sends: dict[int, int] = {}
        for jump in range(stride, min(size, stride * fanout + 1), stride):
            origins = sum(1 << (place - behind) % size for behind in range(min(stride, size - jump)))
            _route(sends, (place + jump) % size, origins, len(plan) + 1, size, fanout, down)
        plan.append(sends)
        stride *= fanout + 1
    return plan


def _route(sends: dict[int, int], peer: int, origins: int, next_round: int, size: int, fanout: int, down: int) -> None:
    sends[peer] = sends.get(peer, 0) | origins
    if down >> peer & 1:
        for number, onward in enumerate(rounds(peer, size, fanout)[next_round:], next_round):
            for further, theirs in onward.items():
                if origins & theirs:
                    _route(sends, further, origins & theirs, number + 1, size, fanout, down)
