"""Records of pcap and pcapng to packets. Compiled code checks no index, so each read is guarded here."""

from typing import Any

import numpy as np
from numba import njit

from traffic.flows import ICMP, PACKET, TCP, UDP, UNLABELLED
from traffic.readers.source import LAST_TIME, MAX_RECORD

# Why `walk` stopped.
MORE, FULL, DAMAGED, DESCRIPTION = range(4)
# Why a frame is left out, as indexes into the counters.
CAUSES = ("not IP", "headers cut or malformed", "unsupported link type", "no timestamp")
_NOT_IP, _MALFORMED, _UNSUPPORTED, _NO_TIME, _DECODED = range(5)

SECTION, INTERFACE = 0x0A0D0D0A, 1
_OLD_PACKET, _SIMPLE_PACKET, _PACKET = 2, 3, 6
INTERFACE_ROW = np.dtype([("link", "i8"), ("ticks", "i8"), ("offset", "i8")])  # ticks a second; seconds
# A PACKET that may be over 65,535 bytes, as with BIG TCP. `datagram` is 0, or what a datagram's fragments share.
_FIELDS = {name: PACKET[name] for name in PACKET.names or ()} | {"node": "i1", "size": "u4", "datagram": "u2"}
_FIELDS |= {"attack": "i2"}
CAPTURED = np.dtype(sorted(_FIELDS.items(), key=lambda field: -np.dtype(field[1]).itemsize), align=True)
MAPPED = 0xFFFF << 32  # an IPv4 address is kept as ::ffff:a.b.c.d
_CARRIED = (0x0800, 0x86DD, 0x0806, 0x8100, 0x88A8, 0x9100, 0x8864, 0x8847, 0x8848)  # Ethernet types
_MIX = -0x61C8864680B583EB  # 2**64 over the golden ratio, signed


@njit(cache=True, inline="always")
def _u8(data: np.ndarray, at: int) -> int:
    """Signed, since numba makes a float of unsigned plus signed."""
    return np.int64(data[at])  # type: ignore[return-value]


@njit(cache=True, inline="always")
def _u16(data: np.ndarray, at: int, big: bool) -> int:
    first, second = _u8(data, at), _u8(data, at + 1)
    return first << 8 | second if big else second << 8 | first


@njit(cache=True, inline="always")
def _u32(data: np.ndarray, at: int, big: bool) -> int:
    first, second = _u16(data, at, big), _u16(data, at + 2, big)
    return first << 16 | second if big else second << 16 | first


@njit(cache=True)
def walk(
    data: np.ndarray,
    at: int,
    blocks: bool,
    big: bool,
    interfaces: np.ndarray,
    base: np.ndarray,
    hosts: np.ndarray,
    index: np.ndarray,
    outcomes: np.ndarray,
    labels: np.ndarray,
    packets: np.ndarray,
) -> tuple[int, int, int]:
    """Decode records (pcapng `blocks`, or pcap's) from `at`. Returns why and where it stopped, and the count.

    Times count from the second in `base[0]`, which the first packet sets, so that nanoseconds survive.
    `outcomes` counts frames by CAUSES, and then those decoded. `labels` holds each frame's `attack`, or nothing.
    """
    count = 0
    while count < len(packets):
        if at + (12 if blocks else 16) > len(data):
            return MORE, at, count
        kind = _u32(data, at, big) if blocks else _PACKET
        if kind == SECTION:
            return DESCRIPTION, at, count
        length = _u32(data, at + 4, big) if blocks else 16 + _u32(data, at + 8, big)
        if length < 12 or length > MAX_RECORD:
            return DAMAGED, at, count
        if at + length > len(data):
            return MORE, at, count
        if blocks and _u32(data, at + length - 4, big) != length:
            return DAMAGED, at, count
        if kind == INTERFACE:
            return DESCRIPTION, at, count
        if kind != _PACKET and kind != _OLD_PACKET:
            outcomes[_NO_TIME] += kind == _SIMPLE_PACKET
            at += length
            continue
        if blocks:
            number = _u32(data, at + 8, big) if kind == _PACKET else _u16(data, at + 8, big)
            if length < 32 or number >= len(interfaces) or _u32(data, at + 20, big) > length - 32:
                return DAMAGED, at, count
            interface, frame = interfaces[number], at + 28
            ticks = _u32(data, at + 12, big) << 32 | _u32(data, at + 16, big)
            second, tick = ticks // interface.ticks + interface.offset, ticks % interface.ticks
        else:
            interface, frame = interfaces[0], at + 16
            second, tick = _u32(data, at, big), _u32(data, at + 4, big)
        if second < 0 or (base[0] >= 0 and abs(second - base[0]) > LAST_TIME):
            return DAMAGED, at, count
        end, wire_end = frame + _u32(data, frame - 8, big), frame + _u32(data, frame - 4, big)
        start = _ip_header(data, frame, end, wire_end, interface.link)
        outcome = -start - 1
        if start >= 0:
            outcome = _decode(data, start, end, wire_end, hosts, index, packets[count])
        if outcome == _DECODED:
            if base[0] < 0:
                base[0] = second
            packets[count].time = second - base[0] + tick / interface.ticks
            frame_number = outcomes.sum() if len(labels) else 0
            packets[count].attack = labels[frame_number] if frame_number < len(labels) else UNLABELLED
            count += 1
        outcomes[outcome] += 1
        at += length
    return FULL, at, count


@njit(cache=True, inline="always")
def _ip_header(data: np.ndarray, at: int, end: int, wire_end: int, link: int) -> int:
    """Where the frame's IP packet starts; else minus one, minus the cause. Link types are tcpdump.org's."""
    if link in (12, 14, 101, 228, 229):  # raw IP
        return at
    if link not in (0, 1, 108, 113, 276):
        return -1 - _UNSUPPORTED
    header = 14 if link == 1 else 16 if link == 113 else 20 if link == 276 else 4
    if at + header > end:
        return -1 - _MALFORMED
    if header == 4:  # BSD loopback: the address family, in either byte order
        return at + 4 if _u8(data, at) | _u8(data, at + 3) in (2, 10, 23, 24, 28, 30) else -1 - _NOT_IP
    kind = _u16(data, at if link == 276 else at + header - 2, True)
    at += header
    while at + 8 <= end:
        if kind in (0x8100, 0x88A8, 0x9100):  # a VLAN tag
            kind, at = _u16(data, at + 2, True), at + 4
        elif kind == 0x8864 and _u16(data, at + 6, True) in (0x21, 0x57):  # PPPoE
            return at + 8
        elif kind not in (0x8847, 0x8848):
            break
        elif not data[at + 2] & 1:  # an MPLS label, not the last
            at += 4
        elif _is_ip(data, at + 4, end, wire_end):  # MPLS does not say what follows its last label
            return at + 4
        elif data[at + 4] >> 4 == 0 and at + 22 <= end and _u16(data, at + 20, True) in _CARRIED:
            kind, at = _u16(data, at + 20, True), at + 22  # a control word, then Ethernet again
        elif at + 18 <= end:
            kind, at = _u16(data, at + 16, True), at + 18  # Ethernet with no control word
        else:
            return -1 - _MALFORMED
    return at if kind in (0x0800, 0x86DD) else -1 - _NOT_IP


@njit(cache=True)
def _is_ip(data: np.ndarray, at: int, end: int, wire_end: int) -> bool:
    """A MAC address may start like an IP header, but not with 0x45, nor with the length of the rest of the frame."""
    if at + 6 > end or data[at] >> 4 not in (4, 6):
        return False
    size = _u16(data, at + 2, True) if data[at] >> 4 == 4 else 40 + _u16(data, at + 4, True)
    return data[at] == 0x45 or wire_end - at - size in (0, 4)  # the frame may end with its checksum


@njit(cache=True, inline="always")
def _decode(
    data: np.ndarray,
    at: int,
    end: int,
    wire_end: int,
    hosts: np.ndarray,
    index: np.ndarray,
    packet: Any,  # one CAPTURED
) -> int:
    if at + 20 > end:
        return _MALFORMED
    version = data[at] >> 4
    if version == 4 and data[at] & 15 >= 5:
        size, proto, body = _u16(data, at + 2, True), _u8(data, at + 9), at + 4 * (_u8(data, at) & 15)
        size = size or wire_end - at  # segmentation offload leaves the length at 0
        identity, piece = _u16(data, at + 4, True), _u16(data, at + 6, True)
        later, more = piece & 0x1FFF != 0, piece & 0x2000 != 0
    elif version == 6 and at + 40 <= end:
        size, proto, body = 40 + _u16(data, at + 4, True), _u8(data, at + 6), at + 40
        size = size if size > 40 or proto == 59 else wire_end - at
        identity, later, more = 0, False, False
        while proto in (0, 43, 44, 60) and body + 8 <= end and not later:  # extension headers
            step = 8 if proto == 44 else 8 + 8 * _u8(data, body + 1)
            if proto == 44:
                identity, piece = _u32(data, body + 4, True), _u16(data, body + 2, True)
                later, more = piece >> 3 != 0, piece & 1 != 0
            proto, body = _u8(data, body), body + step
        proto = ICMP if proto == 58 else proto
    else:
        return _MALFORMED
    needed = 0 if later else 14 if proto == TCP else 4 if proto == UDP else 6 if proto == ICMP else 0
    if not body - at + needed <= size <= MAX_RECORD or (needed and body + needed > end):
        return _MALFORMED
    packet.src = _host(data, at + (12 if version == 4 else 8), version, hosts, index)
    packet.dst = _host(data, at + (16 if version == 4 else 24), version, hosts, index)
    packet.size, packet.proto = size, proto
    packet.datagram = identity % 0xFFFF + 1 if later or more else 0
    packet.sport = packet.dport = packet.seq = packet.ack = packet.flags = 0
    if needed and proto == ICMP:
        packet.sport = _u16(data, body + 4, True) if data[body] == (8 if version == 4 else 128) else 0
        packet.dport = _u16(data, body + 4, True) if data[body] == (0 if version == 4 else 129) else 0
    elif needed:
        packet.sport, packet.dport = _u16(data, body, True), _u16(data, body + 2, True)
    if needed and proto == TCP:
        packet.seq, packet.ack = _u32(data, body + 4, True), _u32(data, body + 8, True)
        packet.flags = data[body + 13]
    return _DECODED


@njit(cache=True)
def _host(data: np.ndarray, at: int, version: int, hosts: np.ndarray, index: np.ndarray) -> int:
    """The address's row in `hosts` (n, 2), which fits 32 bits where IPv6 does not. Row 0 holds the count."""
    high, low = 0, MAPPED | _u32(data, at, True)
    if version == 6:
        high = _u32(data, at, True) << 32 | _u32(data, at + 4, True)
        low = _u32(data, at + 8, True) << 32 | _u32(data, at + 12, True)
    slot = (high * _MIX + low) * _MIX >> 40 & len(index) - 1
    while index[slot]:
        if hosts[index[slot], 0] == high and hosts[index[slot], 1] == low:
            return index[slot]
        slot = slot + 1 & len(index) - 1
    hosts[0, 0] += 1
    index[slot] = hosts[0, 0]
    hosts[index[slot], 0], hosts[index[slot], 1] = high, low
    return index[slot]
