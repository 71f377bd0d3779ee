"""Gossip datagrams: their layout, their authentication, and the reasons for dropping one.

    serial (4) | window (4) | sender (2) | receiver (2) | kind (1) | mask (32) | float32 values | tag (16)

The tag is a truncated HMAC-SHA256 under the run's key. A sender's serials only rise, which stops replays.
"""

import hmac
import struct
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from detector.gossip.routes import ACK, ALERT, CROSS, NEWS, SHARE, WANT

_HEADER, _TAG = struct.Struct("!IIHHB32s"), 16
_KINDS = {SHARE, WANT, ALERT, NEWS, CROSS, ALERT + ACK, NEWS + ACK, CROSS + ACK}
_OVERHEAD = 20 + 8 + _HEADER.size + _TAG  # with the IP and UDP headers
_SERIALS_PER_WINDOW = 2048  # so that a restarted agent carries on above its old serials
MOST_FLOATS = (1500 - _OVERHEAD) // 4


class Datagram(NamedTuple):
    serial: int
    sender: int
    kind: int
    window: int
    mask: int
    values: np.ndarray  # (messages, width)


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
        self.serial = 0
        self.rejected: Counter[str] = Counter()

    def pack(self, receiver: int, kind: int, window: int, mask: int, values: bytes = b"") -> bytes:
        self.serial = max(self.serial + 1, window * _SERIALS_PER_WINDOW)
        body = _HEADER.pack(self.serial, window, self._me, receiver, kind, mask.to_bytes(32, "little")) + values
        return body + self._tag(body)

    def unpack(self, data: bytes) -> Datagram | None:
        result = self._read(data)
        if isinstance(result, str):
            self.rejected[result] += 1
            return None
        self._latest[result.sender] = result.serial
        return result

    def _read(self, data: bytes) -> Datagram | str:
        if len(data) < _HEADER.size + _TAG:
            return "truncated"
        if not hmac.compare_digest(self._tag(data[:-_TAG]), data[-_TAG:]):
            return "forged"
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
        return Datagram(
            serial, sender, kind, window, mask, values.reshape(mask.bit_count() * (kind == SHARE), self._width)
        )

    def _tag(self, body: bytes) -> bytes:
        return hmac.digest(self._key, body, "sha256")[:_TAG]
