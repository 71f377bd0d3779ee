"""Flow records become one row of features for each host and window.

No feature holds an address, a port number, a TTL or the time of day.
"""

import numpy as np
from numba import njit

from detector.window import WINDOW

STALL_S = 0.5  # a connection that has not asked for anything after this much silence has stalled
LONG_S = 5.0
SMALL_BYTES = 3000
_ICMP, _TCP, _UDP = 1, 6, 17
_SYN, _ACK = 2, 16


def summarise(records: np.ndarray, rows: np.ndarray, hosts: int, start: float, end: float) -> np.ndarray:
    """(hosts, features) from the meter's records of the window [start, end). `rows[node]` is a node's row."""
    windows = np.zeros(hosts, WINDOW)
    _summarise(records, rows, start, end, windows)
    return windows.view(np.float64).reshape(hosts, -1).astype(np.float32)


@njit(cache=True, inline="always")
def _is_new(seen: np.ndarray, key: int) -> bool:
    slot = np.int64((np.uint64(key) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(33)) % len(seen)
    while seen[slot] != key:
        if seen[slot] < 0:
            seen[slot] = key
            return True
        slot = (slot + 1) % len(seen)
    return False


@njit(cache=True, nogil=True)
def _summarise(records: np.ndarray, rows: np.ndarray, start: float, end: float, windows: np.ndarray) -> None:
    seen = np.full(4 * len(records) + 1, -1, np.int64)
    for r in records:
        w = windows[rows[r.node]]
        tcp, packets, seconds = r.proto == _TCP, r.new_packets_out + r.new_packets_back, r.last - r.first
        if tcp and not r.closed and not r.ended:
            w.unfinished += 1
            w.lingering += r.requests > 0 and end - r.first > LONG_S
        if not r.closed and start <= r.last + STALL_S < end:
            if r.packets_back == 0:
                w.unanswered += 1
            elif tcp and r.requests == 0 and r.flags_out & _SYN:
                w.abandoned += r.flags_out & _ACK != 0
                w.half_open += r.flags_out & _ACK == 0
        if packets == 0:
            continue

        w.packets_in += r.new_packets_out if r.inbound else r.new_packets_back
        w.packets_out += r.new_packets_back if r.inbound else r.new_packets_out
        w.bytes_in += r.new_bytes_out if r.inbound else r.new_bytes_back
        w.bytes_out += r.new_bytes_back if r.inbound else r.new_bytes_out
        w.flows_in += r.inbound
        w.flows_out += not r.inbound
        w.tcp += tcp
        w.udp += r.proto == _UDP
        w.icmp += r.proto == _ICMP
        w.other += not tcp and r.proto != _UDP and r.proto != _ICMP
        w.syns += r.syns
        w.fins += r.fins
        w.resets += r.resets
        w.pushes += r.pushes
        w.requests += r.new_requests
        w.opened += r.first >= start
        w.asked += r.new_requests > 0 and r.new_requests == r.requests
        w.talkative += r.requests > 3
        if r.closed:
            w.closed += 1
            w.refused += r.requests == 0 and r.packets_out + r.packets_back <= 3
            w.closed_small += r.requests > 0 and r.bytes_back < SMALL_BYTES
            w.closed_talkative += r.requests > 3 and seconds < LONG_S
        if r.inbound:
            w.sources += _is_new(seen, np.int64(r.node) << 33 | r.client)
            w.ports += _is_new(seen, np.int64(r.node) << 33 | 1 << 32 | r.dport)

        # Means and spreads are sums until the last loop.
        size = np.log2(r.bytes_out + r.bytes_back)
        w.duration_mean += seconds
        w.duration_std += seconds**2
        w.duration_max = max(w.duration_max, seconds)
        w.log_bytes_mean += size
        w.log_bytes_std += size**2
        w.log_bytes_max = max(w.log_bytes_max, size)
        w.log_bytes_min = min(w.log_bytes_min, size) if w.log_bytes_min else size
        w.size_std += r.size_squares
        w.size_max = max(w.size_max, r.size_max)
        w.size_min = min(w.size_min, r.size_min) if w.size_min else r.size_min
    for w in windows:
        flows, packets = max(w.flows_in + w.flows_out, 1), max(w.packets_in + w.packets_out, 1)
        w.duration_mean /= flows
        w.log_bytes_mean /= flows
        w.size_mean = (w.bytes_in + w.bytes_out) / packets
        w.duration_std = np.sqrt(max(w.duration_std / flows - w.duration_mean**2, 0))
        w.log_bytes_std = np.sqrt(max(w.log_bytes_std / flows - w.log_bytes_mean**2, 0))
        w.size_std = np.sqrt(max(w.size_std / packets - w.size_mean**2, 0))
