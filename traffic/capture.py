"""Capturing a host's own packets: the kernel fills a ring with their headers, and we read it in bulk."""

import mmap
import socket
import struct

import numpy as np
from numba import njit

from traffic.flows import ICMP, OTHER, PACKET, REPLY_TOS, TCP, UDP

# From linux/if_packet.h and linux/if_ether.h.
_SOL_PACKET, _RX_RING, _STATISTICS, _VERSION, _TPACKET_V2 = 263, 5, 6, 10, 1
_EVERY_PROTOCOL, _IPV4, _TO_HOST, _OUTGOING = 3, 0x0800, 0, 4
_FRAME = 128  # 80 bytes of the kernel's, then room for the IP and TCP headers; the rest is cut off
_BLOCK = 1 << 16
_ANY_DEVICE = -1  # in place of a node


class Capture:
    """The packets to and from `address` on one device of the current namespace.

    Unless the node `forwards` others' packets, all that it sends are its own, even under a forged address.

    With no device, it takes all that arrive on any, and each packet's `node` is the index of its device.
    """

    def __init__(self, device: str | None, address: int, node: int, frames: int, forwards: bool = False) -> None:
        self._forwards = forwards
        self._address, self._node, self._next = address, node if device else _ANY_DEVICE, 0
        blocks = -(-frames * _FRAME // _BLOCK)
        # A socket that names a protocol is given only the packets that arrive.
        self._socket = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, 0 if device else socket.htons(_IPV4))
        self._socket.setsockopt(_SOL_PACKET, _VERSION, _TPACKET_V2)
        request = struct.pack("4I", _BLOCK, blocks, _FRAME, blocks * _BLOCK // _FRAME)
        self._socket.setsockopt(_SOL_PACKET, _RX_RING, request)
        self._ring = np.frombuffer(mmap.mmap(self._socket.fileno(), blocks * _BLOCK), np.uint8).reshape(-1, _FRAME)
        if device:
            self._socket.bind((device, _EVERY_PROTOCOL))

    def read(self, origin_ns: int, slowdown: float = 1.0) -> np.ndarray:
        """The PACKETs since the last call, timed by the kernel, with 0 at Unix nanosecond `origin_ns`."""
        words = self._ring.view(np.uint32)
        packets = np.empty(_waiting(words, self._next), PACKET)
        own = self._address, self._forwards, self._node
        kept = _parse(self._ring, words, self._next, packets, *own, origin_ns, 1e9 * slowdown)
        self._next = (self._next + len(packets)) % len(self._ring)
        return packets[:kept]

    def drops(self) -> int:
        """Packets that found the ring full since the last call."""
        return struct.unpack("2I", self._socket.getsockopt(_SOL_PACKET, _STATISTICS, 8))[1]


@njit(cache=True)
def _waiting(words: np.ndarray, first: int) -> int:
    for count in range(len(words)):
        if not words[(first + count) % len(words), 0] & 1:  # TP_STATUS_USER
            return count
    return len(words)


@njit(cache=True, inline="always")
def _number(frame: np.ndarray, at: int, width: int) -> int:
    value = 0
    for place in range(at, at + width):
        value = value << 8 | frame[place]
    return value


@njit(cache=True)
def _parse(
    ring: np.ndarray,
    words: np.ndarray,
    first: int,
    packets: np.ndarray,
    address: int,
    forwards: bool,
    node: int,
    origin: int,
    unit: float,
) -> int:
    """A frame starts with struct tpacket2_hdr, and struct sockaddr_ll follows at byte 32."""
    kept = 0
    for number in range(len(packets)):
        frame, header = ring[(first + number) % len(ring)], words[(first + number) % len(ring)]
        ip, outgoing = header[3] >> 16, frame[42] == _OUTGOING
        # Other hosts' frames reach this one whenever its bridge floods.
        ours = _number(frame, 34, 2) == _IPV4 and (outgoing or frame[42] == _TO_HOST)
        own = (outgoing and not forwards) or _number(frame, ip + (12 if outgoing else 16), 4) == address
        if ours and (own or node == _ANY_DEVICE):
            p, l4 = packets[kept], ip + min((frame[ip] & 15) * 4, 32)
            p.time = (np.int64(header[4]) * 1_000_000_000 + np.int64(header[5]) - origin) / unit
            p.node, p.outgoing, p.size = node, outgoing, _number(frame, ip + 2, 2)
            if node == _ANY_DEVICE:
                p.node = header[9]  # sll_ifindex
            p.reply = frame[ip + 1] == REPLY_TOS
            p.src, p.dst = _number(frame, ip + 12, 4), _number(frame, ip + 16, 4)
            p.proto = frame[ip + 9] if frame[ip + 9] in (TCP, UDP, ICMP) else OTHER
            p.sport, p.dport = _number(frame, l4, 2), _number(frame, l4 + 2, 2)
            p.seq, p.ack, p.flags = 0, _number(frame, ip + 4, 2), 0
            if p.proto == TCP:
                p.seq, p.ack, p.flags = _number(frame, l4 + 4, 4), _number(frame, l4 + 8, 4), frame[l4 + 13]
            elif p.proto == UDP and p.size >= 32:
                p.seq = _number(frame, l4 + 8, 4)  # the payload's first word, where gossip has its serial
            elif p.proto == ICMP:
                p.sport, p.dport = (_number(frame, l4 + 4, 2), 0) if frame[l4] else (0, _number(frame, l4 + 4, 2))
            kept += 1
        header[0] = 0  # TP_STATUS_KERNEL
    return kept
