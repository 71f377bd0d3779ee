"""Gossip datagrams: their layout, their authentication, and the reasons for dropping one.

    serial (4) | window (4) | sender (2) | receiver (2) | kind (1) | mask (32) | float32 values | tag (16)

The tag is a truncated HMAC-SHA256 under the run's key. A sender's serials only rise, which stops replays.

Messages of bytes travel in datagrams of their own, which begin with a zero where the others have their serial:

    0 (4) | window (4) | serial (4) | sender (2) | receiver (2) | detector (1) | kind (1) | mask (8) | length (4) |
    a piece of the message | tag (16)

There it is the window and the serial together that only rise, for each detector.
"""

import hmac
import math
import struct
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from detector.gossip.routes import ACK, ALERT, CROSS, NEWS, SHARE, WANT
from detector.interface import MOST_BYTES

_HEADER, _TAG = struct.Struct("!IIHHB32s"), 16
_KINDS = {SHARE, WANT, ALERT, NEWS, CROSS, ALERT + ACK, NEWS + ACK, CROSS + ACK}
_OVERHEAD = 20 + 8 + _HEADER.size + _TAG  # with the IP and UDP headers
_SERIALS_PER_WINDOW = 2048  # so that a restarted agent carries on above its old serials
MOST_FLOATS = (1500 - _OVERHEAD) // 4

PIECE, FETCH = 0, 1  # the kinds of Part
_PART_HEADER, _PART_MARK = struct.Struct("!4xIIHHBBQI"), bytes(4)
_PART_OVERHEAD = 20 + 8 + _PART_HEADER.size + _TAG
_FIRST_PIECE, _PIECE = 200, 1500 - _PART_OVERHEAD  # bytes


class Datagram(NamedTuple):
    serial: int
    sender: int
    kind: int
    window: int
    mask: int
    values: np.ndarray  # (messages, width)


class Part(NamedTuple):
    """A piece of a message of bytes, or a request for some."""

    kind: int
    window: int
    mask: int  # a bit for each piece
    length: int = 0  # of the whole message
    data: bytes = b""

    @property
    def size(self) -> int:
        """IP bytes."""
        return _PART_OVERHEAD + len(self.data)


class PartDatagram(NamedTuple):
    sender: int
    detector: int
    part: Part


def piece_count(length: int) -> int:
    return 1 + math.ceil(max(length - _FIRST_PIECE, 0) / _PIECE)


def piece_span(number: int) -> slice:
    end = _FIRST_PIECE + number * _PIECE
    return slice(max(end - _PIECE, 0), end)


def capacity(width: int) -> int:
    """Messages of that many floats that fit into one datagram."""
    return MOST_FLOATS // max(width, 1)


def size(kind: int, mask: int, width: int) -> int:
    """IP bytes."""
    return _OVERHEAD + (4 * width * mask.bit_count() if kind == SHARE else 0)


class Wire:
    def __init__(self, key: bytes, me: int, members: Sequence[int], width: int) -> None:
        self._key, self._me, self._members, self._width = key, me, set(members), width
        self._latest: dict[int, int] = {}
        self._latest_part: dict[tuple[int, int], tuple[int, int]] = {}  # by sender and detector
        self.serial = self._part_serial = 0
        self.rejected: Counter[str] = Counter()

    def pack(self, receiver: int, kind: int, window: int, mask: int, values: bytes = b"") -> bytes:
        self.serial = max(self.serial + 1, window * _SERIALS_PER_WINDOW)
        body = _HEADER.pack(self.serial, window, self._me, receiver, kind, mask.to_bytes(32, "little")) + values
        return body + self._tag(body)

    def pack_part(self, receiver: int, detector: int, part: Part) -> bytes:
        self._part_serial += 1
        ends = self._me, receiver, detector
        body = _PART_HEADER.pack(part.window, self._part_serial, *ends, part.kind, part.mask, part.length) + part.data
        return body + self._tag(body)

    def unpack(self, data: bytes) -> Datagram | PartDatagram | None:
        result = self._read(data)
        if isinstance(result, str):
            self.rejected[result] += 1
            return None
        return result

    def _read(self, data: bytes) -> Datagram | PartDatagram | str:
        is_part = data.startswith(_PART_MARK)
        if len(data) < (_PART_HEADER if is_part else _HEADER).size + _TAG:
            return "truncated"
        if not hmac.compare_digest(self._tag(data[:-_TAG]), data[-_TAG:]):
            return "forged"
        return self._read_part(data) if is_part else self._read_datagram(data)

    def _read_part(self, data: bytes) -> PartDatagram | str:
        window, serial, sender, receiver, detector, kind, mask, length = _PART_HEADER.unpack_from(data)
        if receiver != self._me or (window, serial) <= self._latest_part.get((sender, detector), (0, 0)):
            return "replayed"
        part, number = Part(kind, window, mask, length, data[_PART_HEADER.size : -_TAG]), mask.bit_length() - 1
        if kind == PIECE:
            exists = mask.bit_count() == 1 and length <= MOST_BYTES and number < piece_count(length)
            sound = exists and len(part.data) == len(range(length)[piece_span(number)])
        else:
            sound = kind == FETCH and not part.data
        if not sound or sender not in self._members:
            return "malformed"
        self._latest_part[sender, detector] = window, serial
        return PartDatagram(sender, detector, part)

    def _read_datagram(self, data: bytes) -> Datagram | str:
        serial, window, sender, receiver, kind, bits = _HEADER.unpack_from(data)
        if receiver != self._me or serial <= self._latest.get(sender, 0):
            return "replayed"
        mask = int.from_bytes(bits, "little")
        in_place = sender in self._members or kind & ~ACK == CROSS
        if (
            kind not in _KINDS
            or not in_place
            or mask >> len(self._members)
            or len(data) + 28 != size(kind, mask, self._width)
        ):
            return "malformed"
        values = np.frombuffer(data[_HEADER.size : -_TAG], "<f4")
        if not np.isfinite(values).all():
            return "not_finite"
        self._latest[sender] = serial
        return Datagram(
            serial, sender, kind, window, mask, values.reshape(mask.bit_count() * (kind == SHARE), self._width)
        )

    def _tag(self, body: bytes) -> bytes:
        return hmac.digest(self._key, body, "sha256")[:_TAG]
