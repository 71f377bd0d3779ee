"""Packets back to flow records: one incremental meter for live captures, simulation and files."""

import numpy as np
from numba import njit

from traffic.flows import ACK, FIN, OTHER_HEADERS, PSH, RST, SYN, TCP, TCP_HEADERS

IDLE_S = 15.0  # a flow silent for this long has ended, as in NetFlow's default
LINGER_S = 1.0  # a closed connection waits this long for its last acknowledgement
_SLICE = 1 << 16  # packets per step, which bounds the spare room in the table

# One flow at one node, as it stands when a window closes. `new_*` and what follows cover that window.
RECORD = np.dtype(
    [
        ("first", "f8"),
        ("last", "f8"),
        ("serial", "i8"),  # flows are numbered as they are first seen
        ("bytes_out", "i8"),
        ("bytes_back", "i8"),
        ("packets_out", "i4"),
        ("packets_back", "i4"),
        ("requests", "i4"),  # packets out that carried a payload
        ("node", "i4"),
        ("client", "u4"),
        ("server", "u4"),
        ("opening_seq", "u4"),
        ("sport", "u2"),
        ("dport", "u2"),
        ("proto", "u1"),
        ("flags_out", "u1"),
        ("flags_back", "u1"),
        ("inbound", "?"),  # another host opened it
        ("closed", "?"),  # by a reset, or a FIN each way
        ("ended", "?"),  # this is the flow's last record
        ("unasked", "?"),  # it holds only replies, to a packet that has not arrived; such a flow is not reported
        ("new_bytes_out", "i8"),
        ("new_bytes_back", "i8"),
        ("new_packets_out", "i4"),
        ("new_packets_back", "i4"),
        ("new_requests", "i4"),
        ("syns", "i4"),
        ("fins", "i4"),
        ("resets", "i4"),
        ("pushes", "i4"),
        ("size_min", "u2"),
        ("size_max", "u2"),
        ("size_squares", "f8"),
    ],
    align=True,
)


class Meter:
    """Feed it PACKETs in time order; close a window to get a RECORD for each flow that has not ended.

    Packets are sent on schedule, so a host may send its reply to an opening packet that is late or lost. The reply
    counts from when that packet arrives, and never if it does not.
    """

    def __init__(self, idle: float = IDLE_S) -> None:
        self._idle = idle
        self._table = np.zeros(64, RECORD)
        self._index = np.full(128, -1, np.int32)  # open addressing into the table
        self._count = self._serial = 0

    def feed(self, packets: np.ndarray) -> np.ndarray:
        """Returns the serial of each packet's flow."""
        serials = np.empty(len(packets), np.int64)
        for start in range(0, len(packets), _SLICE):
            part = packets[start : start + _SLICE]
            self._reserve(self._count + len(part))
            count = _absorb(part, serials[start:], self._table, self._count, self._index, self._serial, self._idle)
            self._serial += count - self._count
            self._count = count
        return serials

    def close(self, end: float) -> np.ndarray:
        """Close the window at time `end`; infinity ends every flow."""
        records = np.empty(self._count, RECORD)
        self._count, reported = _close(self._table, records, end, self._idle)
        _reindex(self._table, self._count, self._index)
        return records[:reported]

    def forget(self, nodes: np.ndarray) -> None:
        """Drop those nodes' open flows, as if their meters had just started."""
        flows = self._table[: self._count]
        flows = flows[~np.isin(flows["node"], nodes)]
        self._count = len(flows)
        self._table[: self._count] = flows
        _reindex(self._table, self._count, self._index)

    def _reserve(self, flows: int) -> None:
        if flows > len(self._table):
            table = np.zeros(1 << flows.bit_length(), RECORD)
            table[: self._count] = self._table[: self._count]
            self._table, self._index = table, np.empty(2 * len(table), np.int32)
            _reindex(table, self._count, self._index)


@njit(cache=True, inline="always")
def _slot(node: int, a: int, a_port: int, b: int, b_port: int, slots: int) -> int:
    """The same for both directions of a flow."""
    key = np.uint64((a * 65599 + a_port) + (b * 65599 + b_port) + (node << 40))
    return np.int64((key * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(33)) & (slots - 1)  # type: ignore[return-value]


@njit(cache=True, nogil=True)
def _reindex(table: np.ndarray, count: int, index: np.ndarray) -> None:
    index[:] = -1
    for row in range(count):
        flow = table[row]
        if not flow.ended:
            slot = _slot(flow.node, flow.client, flow.sport, flow.server, flow.dport, len(index))
            while index[slot] >= 0:
                slot = (slot + 1) & (len(index) - 1)
            index[slot] = row


@njit(cache=True, nogil=True)
def _absorb(
    packets: np.ndarray,
    serials: np.ndarray,
    table: np.ndarray,
    count: int,
    index: np.ndarray,
    serial: int,
    idle: float,
) -> int:
    blank = np.zeros(1, table.dtype)
    for number in range(len(packets)):
        p = packets[number]
        slot = _slot(p.node, p.src, p.sport, p.dst, p.dport, len(index))
        out = True
        while index[slot] >= 0:
            flow = table[index[slot]]
            if flow.node == p.node and flow.proto == p.proto:
                out = (flow.client, flow.sport, flow.server, flow.dport) == (p.src, p.sport, p.dst, p.dport)
                if out or (flow.server, flow.dport, flow.client, flow.sport) == (p.src, p.sport, p.dst, p.dport):
                    break
            slot = (slot + 1) & (len(index) - 1)
        handshake = p.flags & (SYN | ACK)
        opening_seq = np.uint32(p.ack - 1) if handshake == SYN | ACK or p.reply else p.seq
        fresh = index[slot] < 0
        if not fresh:
            flow = table[index[slot]]
            # A SYN with another sequence number is a new connection on the same ports, not a retry.
            fresh = p.time - flow.last > idle or (handshake == SYN and opening_seq != flow.opening_seq)
            if flow.unasked and out:  # links keep the order, so a later packet means that the SYN was lost
                fresh |= p.proto == TCP and handshake != SYN
                flow.unasked, flow.first = fresh, p.time
            flow.ended = fresh
        if fresh:
            index[slot] = count
            table[count] = blank[0]
            flow = table[count]
            out, flow.unasked = handshake != SYN | ACK and not p.reply, p.reply and p.outgoing
            flow.client, flow.server = (p.src, p.dst) if out else (p.dst, p.src)
            flow.sport, flow.dport = (p.sport, p.dport) if out else (p.dport, p.sport)
            flow.node, flow.proto, flow.first, flow.serial = p.node, p.proto, p.time, serial
            flow.inbound, flow.opening_seq, flow.size_min = out != p.outgoing, opening_seq, 0xFFFF
            count += 1
            serial += 1
        flow = table[index[slot]]
        serials[number] = flow.serial
        flow.last = p.time
        if out:
            request = p.size > (TCP_HEADERS if p.proto == TCP else OTHER_HEADERS) and not p.flags & SYN
            flow.new_packets_out += 1
            flow.new_bytes_out += p.size
            flow.new_requests += request
            flow.flags_out |= p.flags
        else:
            flow.new_packets_back += 1
            flow.new_bytes_back += p.size
            flow.flags_back |= p.flags
        flow.syns += handshake == SYN
        flow.fins += p.flags & FIN != 0
        flow.resets += p.flags & RST != 0
        flow.pushes += p.flags & PSH != 0
        flow.size_min, flow.size_max = min(flow.size_min, p.size), max(flow.size_max, p.size)
        flow.size_squares += np.float64(p.size) ** 2
    return count


@njit(cache=True, nogil=True)
def _close(table: np.ndarray, records: np.ndarray, end: float, idle: float) -> tuple[int, int]:
    """Returns how many flows stay in the table, and how many are reported."""
    kept = reported = 0
    for row in range(len(records)):
        flow = table[row]
        if flow.unasked:
            table[kept] = flow
            kept += not flow.ended and end - flow.last <= idle
            continue
        flow.packets_out += flow.new_packets_out
        flow.packets_back += flow.new_packets_back
        flow.bytes_out += flow.new_bytes_out
        flow.bytes_back += flow.new_bytes_back
        flow.requests += flow.new_requests
        flow.closed = ((flow.flags_out | flow.flags_back) & RST) | (flow.flags_out & flow.flags_back & FIN) != 0
        flow.ended |= end - flow.last > (LINGER_S if flow.closed else idle)
        records[reported] = flow
        reported += 1
        if not flow.ended:
            flow.new_packets_out = flow.new_packets_back = flow.new_bytes_out = flow.new_bytes_back = 0
            flow.new_requests = flow.syns = flow.fins = flow.resets = flow.pushes = flow.size_max = 0
            flow.size_min, flow.size_squares = 0xFFFF, 0.0
            table[kept] = flow
            kept += 1
    return kept, reported
