"""Flows become packets, one stretch of time after another.

A flow's packets depend on that flow alone, so both engines get the same ones however they slice the time.
"""

from typing import Any

import numpy as np
from numba import njit

from traffic.flows import (
    ACK,
    CLOSED,
    FIN,
    HALF_OPEN,
    IN_TURNS,
    MIDSTREAM,
    MOST_TURN,
    MTU,
    OTHER_HEADERS,
    PLANNED,
    PSH,
    REFUSED,
    RESET,
    RST,
    SYN,
    TCP,
    TCP_HEADERS,
)
from traffic.outages import Outages

_STEP_S = 1e-6  # between packets that would otherwise tie

# A flow in progress. Arrays are indexed by side: 0 out, 1 back.
_CURSOR = np.dtype(
    [
        ("flow", "i8"),
        ("time", "f8"),  # of the last packet
        ("wake", "f8"),  # of the next, once known
        ("sent", "i8", 2),
        ("payload", "i8", 2),
        ("seq", "i8", 2),
    ]
)


class Schedule:
    """`flows` are in order of start. `script` holds, by time, the real packets of flows from a capture."""

    def __init__(self, flows: np.ndarray, script: np.ndarray | None = None, outages: Outages | None = None) -> None:
        self._outages, self.withheld = outages or Outages(), 0
        self._flows, self._script = flows, np.zeros(0, PLANNED) if script is None else script
        self._unscripted = np.ones(len(flows), bool)
        self._unscripted[self._script["flow"]] = False
        self._script_times = np.ascontiguousarray(self._script["time"])
        self._cursors, self._active, self._started, self._played = np.zeros(256, _CURSOR), 0, 0, 0
        self._buffer = np.empty(4096, PLANNED)

    def until(self, end: float) -> np.ndarray:
        """The PLANNED packets before `end` that have not been returned yet, in order."""
        packets = self._due(end)
        if len(self._outages.rows):
            withheld = self._outages.withheld(packets, self._flows)
            packets, self.withheld = packets[~withheld], self.withheld + int(withheld.sum())
        return packets

    def _due(self, end: float) -> np.ndarray:
        count = 0
        while True:
            count, self._active, self._started, done = _expand(
                self._flows, self._unscripted, self._started, self._cursors, self._active, end, self._buffer, count
            )  # fmt: skip
            if done:
                break
            if count == len(self._buffer):
                self._buffer = np.resize(self._buffer, 2 * count)
            else:
                self._cursors = np.resize(self._cursors, 2 * self._active)
        packets = self._buffer[:count]
        if self._played < len(self._script):
            first, self._played = self._played, int(self._script_times.searchsorted(end))
            packets = np.concatenate([self._script[first : self._played], packets], dtype=PLANNED)
            return packets.take(packets["time"].argsort(kind="stable"))  # a capture's ties keep their order
        return packets.take(packets["time"].argsort())


def as_logged(flows: np.ndarray, without_flags: bool) -> None:
    """Make the packets of FLOWs depend on just what a flow log says of a flow, so that those of generated flows
    and of logged ones cannot be told apart by how they were built.

    A TCP flow with large packets on either side is a transfer in full segments. Other flows spread their bytes evenly.
    """
    tcp, segment = flows["proto"] == TCP, MTU - TCP_HEADERS
    if without_flags:
        flows["state"][tcp] = MIDSTREAM
    flows["state"][~tcp] = 0
    shakes, large = flows["state"] != MIDSTREAM, np.zeros(len(flows), bool)
    for way, handshake_and_close in (("out", 4), ("back", 2)):
        packets = flows[f"packets_{way}"].astype(np.int64)
        carriers = np.maximum(packets - handshake_and_close * shakes, 1)
        large |= flows[f"bytes_{way}"] - packets * TCP_HEADERS > carriers * segment // 3
    flows["segment"] = np.where(tcp & large, segment, 0)


@njit(cache=True, inline="always")
def noise(seed: int, number: int) -> float:
    """A draw in [0, 1) that depends only on its arguments (SplitMix64)."""
    z = (np.uint64(seed) << np.uint64(32) | np.uint64(number)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.float64(z >> np.uint64(11)) / 2.0**53


@njit(cache=True, nogil=True)
def _expand(
    flows: np.ndarray,
    unscripted: np.ndarray,
    started: int,
    cursors: np.ndarray,
    active: int,
    end: float,
    packets: np.ndarray,
    count: int,
) -> tuple[int, int, int, bool]:
    """Returns early, not done, when `cursors` or `packets` is full; calling again carries on."""
    while started < len(flows) and flows[started].start < end:
        if active == len(cursors):
            return count, active, started, False
        if unscripted[started]:
            cursor, flow = cursors[active], flows[started]
            cursor.flow, cursor.time, cursor.wake = started, flow.start - _STEP_S, flow.start
            for side in range(2):
                cursor.sent[side] = cursor.payload[side] = 0
                cursor.seq[side] = int(noise(flow.seed, 0xFFFFFFFF - side) * 2**32)
            active += 1
        started += 1
    row = 0
    while row < active:
        cursor = cursors[row]
        flow = flows[cursor.flow]
        if cursor.wake < end:
            count = _advance(flow, cursor, end, packets, count)
            if count == len(packets):
                return count, active, started, False
        if cursor.sent[0] + cursor.sent[1] == flow.packets_out + flow.packets_back:
            active -= 1
            cursors[row] = cursors[active]
        else:
            row += 1
    return count, active, started, True


@njit(cache=True)
def _advance(flow: Any, cursor: Any, end: float, packets: np.ndarray, count: int) -> int:
    """Each side's packets are a head (handshake), a body that carries the payload, and a tail (closing)."""
    tcp = flow.proto == TCP
    unanswered = tcp and flow.state in (HALF_OPEN, REFUSED)
    shakes = tcp and not unanswered and flow.state != MIDSTREAM
    total: Any = (np.int64(flow.packets_out), np.int64(flow.packets_back))
    head = (min(total[0], 2 * shakes), min(total[1], 1 * shakes))
    closes, resets = shakes and flow.state == CLOSED, shakes and flow.state == RESET
    tail = (min(total[0] - head[0], 2 * closes + resets), min(total[1] - head[1], 1 * closes))
    body = (total[0] - head[0] - tail[0], total[1] - head[1] - tail[1])
    headers = TCP_HEADERS if tcp else OTHER_HEADERS
    payload = (max(flow.bytes_out - total[0] * headers, 0), max(flow.bytes_back - total[1] * headers, 0))
    heads, lag = head[0] + head[1], np.float64(flow.lag)
    asked = max(heads - 1, 0) * lag  # when the first packet after the handshake leaves
    spread = max(flow.duration - asked - lag, 0.0) / max(total[0] + total[1] - heads - 1, 1)

    in_turns, turn = flow.state == IN_TURNS, 0
    pace, answers = max(flow.duration - lag, 0.0) / max(total[0] - 1, 1), max(total[1] // max(total[0], 1), 1)
    uploads = flow.segment > 0 and payload[0] > flow.segment

    while count < len(packets):
        out, back = cursor.sent[0], cursor.sent[1]
        number = out + back
        if number == total[0] + total[1]:
            break
        if in_turns:
            answered = back // answers
            side = int(out == total[0] or answered * pace + lag < out * pace)
            flags, turn = 0, answered if side else out
            offset = turn * pace + side * lag
        elif number < heads:
            side = int(back < head[1] and out >= min(head[0], 1))
            flags, offset = (SYN | ACK if side else ACK if out else SYN), number * lag
        else:
            done_out, done_back = out - head[0], back - head[1]
            if done_out < body[0] or done_back < body[1]:  # the sides keep pace, and the client begins
                side = int(done_out >= body[0] or done_back * body[0] < done_out * body[1])
                flags = ((RST | ACK if flow.state == REFUSED else SYN | ACK) if side else SYN) if unanswered else ACK
            else:
                side = int(back < total[1] and (done_out > body[0] or out == total[0]))
                flags = RST | ACK if resets else FIN | ACK if side or done_out == body[0] else ACK
            step = number - heads
            offset = asked + (lag + spread * (step - noise(flow.seed, number)) if step else 0.0)
        time = max(flow.start + offset, cursor.time + _STEP_S)
        if time >= end:
            cursor.wake = time
            break

        # Only a recorded flow can have more payload than its body holds; then every packet takes a share.
        place, carriers = cursor.sent[side] - head[side], body[side]
        if payload[side] > carriers * (MTU - headers):
            place, carriers = cursor.sent[side], total[side]
        size = 0
        if 0 <= place < carriers:
            left = payload[side] - cursor.payload[side]
            size = min(max(-(-left // (carriers - place)), min(flow.segment, left)), MTU - headers)
            if side and uploads:  # the response waits for the request, and takes the last packets
                size = max(left - (carriers - place - 1) * flow.segment, 0)
            if size and flags == ACK and (size < MTU - headers or size == left):
                flags |= PSH
        packet = packets[count]
        packet.time, packet.flow, packet.back, packet.size = time, cursor.flow, side, headers + size
        packet.flags = flags if tcp else 0
        packet.seq = cursor.seq[side] & 0xFFFFFFFF if tcp else 0
        packet.ack = (cursor.seq[1 - side] + unanswered) & 0xFFFFFFFF if tcp and flags & ACK else 0
        if in_turns:
            packet.ack = turn % MOST_TURN + 1
        if not unanswered:  # retries repeat their sequence number
            cursor.seq[side] += size + (flags & (SYN | FIN) != 0)
        cursor.sent[side] += 1
        cursor.payload[side] += size
        cursor.time = time
        count += 1
    return count
