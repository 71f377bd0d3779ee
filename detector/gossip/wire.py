"""Gossip datagrams: their layout, their encryption, and the reasons for dropping one.

    serial (4) | window (4) | sender (2) | receiver (2) || kind (1) | mask (32) | float32 values, or reports

All that follows the || is encrypted, which adds a tag (16) that covers the whole. A sender's serials only rise, which
stops replays.

Messages of bytes travel in datagrams of their own, which begin with a zero where the others have their serial:

    0 (4) | window (4) | sender (2) | receiver (2) || serial (4) | detector (1) | kind (1) | mask (8) | length (4) |
    a piece of the message

There it is the window and the serial together that only rise, for each detector.
"""

import math
import struct
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from detector.gossip.reports import Reports, encode
from detector.gossip.routes import ACK, ALERT, ASK, CROSS, NEWS, SHARE, WANT, WITH_REPORTS
from detector.interface import MOST_BYTES

if TYPE_CHECKING:  # simulation needs only the sizes
    from detector.gossip.keys import Keyring

_HEADER, _TAG = struct.Struct("!IIHHB32s"), 16
_CLEAR = struct.Struct("!8xHH")  # the part of both headers that is not encrypted: it ends in sender and receiver
_AMONG_COLLEAGUES = {SHARE, WANT, ALERT, NEWS, ALERT + ACK, NEWS + ACK}
_OVERHEAD = 20 + 8 + _HEADER.size + _TAG  # with the IP and UDP headers
_SERIALS_PER_WINDOW = 2048  # so that a restarted agent carries on above its old serials
MOST_REPORT_BYTES = 1500 - _OVERHEAD
MOST_FLOATS = MOST_REPORT_BYTES // 4

PIECE, FETCH = 0, 1  # the kinds of Part
_PART_HEADER, _PART_MARK = struct.Struct("!4xIHHIBBQI"), bytes(4)
_PART_OVERHEAD = 20 + 8 + _PART_HEADER.size + _TAG
_FIRST_PIECE, _PIECE = 200, 1500 - _PART_OVERHEAD  # bytes


class Datagram(NamedTuple):
    serial: int
    sender: int
    kind: int
    window: int
    content: Any  # a mask, or a list of reports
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


def size(kind: int, content: Any, width: int, reports: Reports | None = None) -> int:
    """IP bytes."""
    if reports and kind in WITH_REPORTS:
        return _OVERHEAD + reports.size(content)
    return _OVERHEAD + (4 * width * content.bit_count() if kind == SHARE else 0)


class Wire:
    """`members` is the peer group. It has `reports` if it spans organisations."""

    def __init__(
        self, keys: "Keyring", me: int, members: Sequence[int], width: int, reports: Reports | None = None
    ) -> None:
        self._keys, self._me, self._members, self._width, self._reports = keys, me, set(members), width, reports
        self._colleagues = next(hosts for hosts in reports.delegations if me in hosts) if reports else self._members
        self._latest: dict[int, int] = {}
        self._latest_part: dict[tuple[int, int], tuple[int, int]] = {}  # by sender and detector
        self.serial = self._part_serial = 0
        self.rejected: Counter[str] = Counter()

    def pack(self, receiver: int, kind: int, window: int, content: Any, values: bytes = b"") -> bytes:
        self.serial = max(self.serial + 1, window * _SERIALS_PER_WINDOW)
        mask, values = (0, encode(content)) if kind in WITH_REPORTS else (content, values)
        header = _HEADER.pack(self.serial, window, self._me, receiver, kind, mask.to_bytes(32, "little"))
        return self._encrypted(receiver, header + values)

    def pack_part(self, receiver: int, detector: int, part: Part) -> bytes:
        self._part_serial += 1
        fields = part.window, self._me, receiver, self._part_serial, detector, part.kind, part.mask, part.length
        return self._encrypted(receiver, _PART_HEADER.pack(*fields) + part.data)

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
        clear = data[: _CLEAR.size]
        if (secret := self._keys.decrypt(_CLEAR.unpack(clear)[0], clear, data[_CLEAR.size :])) is None:
            return "forged"
        return self._read_part(clear + secret) if is_part else self._read_datagram(clear + secret)

    def _read_part(self, data: bytes) -> PartDatagram | str:
        window, sender, receiver, serial, detector, kind, mask, length = _PART_HEADER.unpack_from(data)
        if receiver != self._me or (window, serial) <= self._latest_part.get((sender, detector), (0, 0)):
            return "replayed"
        part, number = Part(kind, window, mask, length, data[_PART_HEADER.size :]), mask.bit_length() - 1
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
        mask, payload = int.from_bytes(bits, "little"), data[_HEADER.size :]
        if not self._may_send(sender, kind) or mask >> len(self._members):
            return "malformed"
        if self._reports and kind in WITH_REPORTS:
            if (reports := self._reports.decode(payload)) is None:
                return "malformed"
            self._latest[sender] = serial
            return Datagram(serial, sender, kind, window, reports, np.zeros((0, self._width)))
        if _OVERHEAD + len(payload) != size(kind, mask, self._width):
            return "malformed"
        values = np.frombuffer(payload, "<f4").reshape(mask.bit_count() if kind == SHARE else 0, self._width)
        if not np.isfinite(values).all():
            return "not_finite"
        self._latest[sender] = serial
        return Datagram(serial, sender, kind, window, mask, values)

    def _may_send(self, sender: int, kind: int) -> bool:
        if kind in _AMONG_COLLEAGUES:
            return sender in self._colleagues
        if kind in (*WITH_REPORTS, ASK):
            return self._reports is not None and sender in self._members
        return kind in (CROSS, CROSS + ACK)

    def _encrypted(self, receiver: int, data: bytes) -> bytes:
        clear = data[: _CLEAR.size]
        return clear + self._keys.encrypt(receiver, clear, data[_CLEAR.size :])
