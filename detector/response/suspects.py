"""At whom a host would aim a block: the source, and the class of packets, that are furthest above their usual count.

A class is a protocol, a port, and a range of packet sizes whose payload spans one doubling. A source counts its SYNs
and its packets with a payload, and a class counts only the latter: acknowledgements look alike in all traffic.
"""

from typing import Any

import numpy as np
from numba import njit

from detector.classed_flows import TCP, UDP
from detector.response.orders import CLASS

# `count` is of this window and `usual` of the earlier ones. `excess` is their difference, in standard deviations.
_STANDING = ("count", "usual", "excess")
STANDINGS = [f"{kind}_{name}" for kind in ("source", "class") for name in _STANDING]
SUSPECTS = np.dtype([("source", "u4"), *CLASS, *((name, "f4") for name in STANDINGS)])

_TCP_HEADERS, _OTHER_HEADERS = 40, 28
_SYN, _PSH, _MOST_OPTIONS = 2, 8, 40
_SLOT_BITS = 11  # usual counts are kept by hash, so that forged sources cannot fill the memory
_MEMORY = 50  # windows
_TRUSTED = 2  # windows at the start. Later counts are cut short, so that an attack does not soon become usual.


class Suspects:
    """Of some hosts. `rows[node]` is a node's row."""

    def __init__(self, rows: np.ndarray, hosts: int) -> None:
        self._rows, self._windows = rows, np.zeros(hosts, np.int64)
        self._usual = np.zeros((hosts, 2, 1 << _SLOT_BITS), np.float32)  # of sources, then of classes

    def read(self, packets: np.ndarray) -> np.ndarray:
        """SUSPECTS by host, from the packets of a window."""
        suspects = np.zeros(len(self._windows), SUSPECTS)
        self._windows += 1
        _find(packets, self._rows, self._windows, self._usual, suspects)
        return suspects

    def forget(self, nodes: np.ndarray) -> None:
        self._windows[self._rows[nodes]] = self._usual[self._rows[nodes]] = 0


@njit(cache=True, nogil=True)
def _find(packets: np.ndarray, rows: np.ndarray, windows: np.ndarray, usual: np.ndarray, suspects: np.ndarray) -> None:
    counts: dict[Any, int] = {(0, 0, 0): 0}  # by host, kind and key
    for p in packets:
        payload = p.size - _headers(p.proto)
        carries = p.proto != TCP or p.flags & _PSH != 0 or payload > _MOST_OPTIONS
        if not p.outgoing and (carries or p.flags == _SYN):
            source = np.int64(rows[p.node]), 0, np.int64(p.src)
            counts[source] = counts.get(source, 0) + 1
        if not p.outgoing and carries and payload > 0:
            port = p.dport if p.proto == TCP or p.proto == UDP else 0
            code = np.int64(p.proto) << 24 | np.int64(port) << 8 | np.int64(np.log2(np.float64(payload)))
            of_class = np.int64(rows[p.node]), 1, code
            counts[of_class] = counts.get(of_class, 0) + 1
    learnt = np.zeros_like(usual)
    for (host, kind, key), count in counts.items():
        slot = np.uint64(key) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - _SLOT_BITS)
        expected, s = usual[host, kind, slot], suspects[host]
        learnt[host, kind, slot] += count if windows[host] <= _TRUSTED else min(count, 2 * expected + 3)
        excess = (count - expected) / np.sqrt(expected + 1)
        if not kind and excess > s.source_excess:
            s.source, s.source_count, s.source_usual, s.source_excess = key, count, expected, excess
        elif kind and excess > s.class_excess:
            s.class_count, s.class_usual, s.class_excess = count, expected, excess
            s.proto, s.port, least = key >> 24, key >> 8 & 0xFFFF, 1 << (key & 0xFF)
            s.least, s.most = _headers(s.proto) + least, min(_headers(s.proto) + 2 * least - 1, 0xFFFF)
    for host in range(len(usual)):
        weight, own, new = np.float32(1 / min(windows[host], _MEMORY)), usual[host].ravel(), learnt[host].ravel()
        for place in range(len(own)):
            own[place] += weight * (new[place] - own[place])


@njit(inline="always")
def _headers(proto: int) -> int:
    return _TCP_HEADERS if proto == TCP else _OTHER_HEADERS
