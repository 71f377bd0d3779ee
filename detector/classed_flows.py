"""Flow records become *classed flows*: each with its service, its outcome and its attributes, and with no address.

A flow is classed when it stalls without an answer, when it turns 5 s old and when it ends, so up to three times.
"""

import numpy as np
from numba import njit

from detector.classed_table import AGENT, COLUMNS, FLOWS, SERVICE, SHAPE
from detector.features import LONG_S, STALL_S

ICMP, TCP, UDP = 1, 6, 17
_SYN, _ACK, _RST = 2, 16, 4
_TCP_HEADERS, _OTHER_HEADERS = 40, 28

UNANSWERED, LONG, FINISHED, RESET, LEFT_OPEN, REFUSED, HALF_OPEN, ABANDONED = range(8)
OUTCOMES = (
    "with no answer",
    "open for 5 s",
    "finished",
    "reset",
    "left open",
    "ended with no request",
    "half-open",
    "abandoned",
)
UDP_OUTCOMES = 3  # the first so many apply to every protocol but TCP
WITH_ATTRIBUTES = 5  # and the first so many follow a request, so that their flows differ

# Attributes are kept as bins, two for each doubling. Durations count in units that a link's jitter seldom changes.
ATTRIBUTES, BIN_BITS, _UNIT_S = 3, 6, 0.05
BINS, DURATION = 1 << BIN_BITS, 2  # the other attributes are the bytes of payload sent and got
_SHAPES = len(OUTCOMES) * BINS**ATTRIBUTES


def amount(attribute: int, bin_number: int) -> str:
    """Where that bin begins."""
    value = 2 ** (bin_number / 2) - 1
    return f"{float(f'{value * _UNIT_S:.2g}'):g} s" if attribute == DURATION else f"{float(f'{value:.2g}'):,.0f} B"


def between(attribute: int, low: int, high: int) -> str:
    """The bins from `low` up to but not including `high`, in words."""
    verb, first, last = ("sent", "got", "lasted")[attribute], amount(attribute, low), amount(attribute, high)
    if not low:
        return f"{verb} under {last}"
    return f"{verb} over {first}" if high == BINS else f"{verb} {first} to {last}"


def service_name(service: int) -> str:
    protocol, port = divmod(service, 65536)
    return f"{'TCP' if protocol == TCP else 'UDP'} {port}"


@njit(cache=True, nogil=True)
def classify(records: np.ndarray, agents: np.ndarray, start: float, end: float) -> np.ndarray:
    """From the meter's records of the window [start, end). `agents[node]` is a node's number in the table."""
    keys, count = np.empty(2 * len(records), np.int64), 0
    for r in records:
        headers = _TCP_HEADERS if r.proto == TCP else _OTHER_HEADERS
        for outcome in _outcomes(r, headers, start, end):
            if outcome < 0:
                continue
            shape = outcome
            sent, got = r.bytes_out - headers * r.packets_out, r.bytes_back - headers * r.packets_back
            for value in (float(sent), float(got), (r.last - r.first) / _UNIT_S):
                shape = shape * BINS + min(int(2 * np.log2(1 + max(value, 0.0))), BINS - 1) * (
                    outcome < WITH_ATTRIBUTES
                )
            service = np.int64(r.proto) << 16 | (r.dport if r.proto == TCP or r.proto == UDP else 0)
            keys[count] = (np.int64(agents[r.node]) << 24 | service) * _SHAPES + shape
            count += 1
    keys = np.sort(keys[:count])
    table, rows = np.zeros((count, len(COLUMNS)), np.int32), 0
    for place, key in enumerate(keys):
        if not place or key != keys[place - 1]:
            table[rows, AGENT], table[rows, SERVICE] = divmod(key // _SHAPES, 1 << 24)
            table[rows, SHAPE] = key % _SHAPES
            rows += 1
        table[rows - 1, FLOWS] += 1
    return table[:rows].copy()


@njit(inline="always")
def _outcomes(r: np.record, headers: int, start: float, end: float) -> tuple[int, int]:
    """What became of one flow in this window, and LONG if it turned 5 s old. -1 stands for nothing."""
    stalled, turned_old = start <= r.last + STALL_S < end, start <= r.first + LONG_S < end
    if r.proto != TCP:
        long = LONG if turned_old and r.last + STALL_S > r.first + LONG_S else -1
        return ((FINISHED if r.packets_back else UNANSWERED) if stalled else -1), long
    if r.closed:
        if not r.fins + r.resets:  # it closed in an earlier window
            return -1, -1
        if not r.requests:
            return REFUSED, -1
        return (RESET if (r.flags_out | r.flags_back) & _RST else FINISHED), -1
    answered, outcome = r.bytes_back > headers * r.packets_back + 20, -1  # a SYN may carry 20 bytes of options
    if stalled and not r.requests and r.flags_out & _SYN:
        outcome = ABANDONED if r.flags_out & _ACK else HALF_OPEN
    elif stalled and not answered:
        outcome = UNANSWERED
    elif r.ended and answered:
        outcome = LEFT_OPEN
    return outcome, (LONG if turned_old and r.requests else -1)
