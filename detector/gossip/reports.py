"""A *report* is all that leaves an organisation of one window's floats, under its signature.

    its delegation's number (1) | mask of the hosts that it covers | float32 values | signature (64)

The values are the mean over those hosts of each float of the built-in detectors, and then each host's own floats of
users' detectors, which need not add up. A *delegation* is the hosts of one organisation within one peer group.
"""

import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from detector.gossip.routes import places

SIGNATURE = 64  # bytes


class Report(NamedTuple):
    delegation: int
    body: bytes  # the mask and the values
    signature: bytes


class Signer(Protocol):
    def sign(self, data: bytes) -> bytes: ...

    def verify(self, agent: int, data: bytes, signature: bytes) -> bool: ...


class ModelledSigner:
    """For simulation: what it signs verifies only unaltered and in its organisation's name. It has no secret."""

    def __init__(self, me: int, organisation_of: Sequence[int]) -> None:
        self._me, self._organisation_of = me, organisation_of

    def sign(self, data: bytes) -> bytes:
        return self._signature(self._me, data)

    def verify(self, agent: int, data: bytes, signature: bytes) -> bool:
        return signature == self._signature(agent, data)

    def _signature(self, agent: int, data: bytes) -> bytes:
        return hashlib.blake2b(self._organisation_of[agent].to_bytes(4) + data).digest()


class Reports:
    """One host's way of making and reading its peer group's reports.

    `summed` marks the floats of a message that leave only as a mean.
    """

    def __init__(self, delegations: Sequence[range], summed: np.ndarray, signer: Signer) -> None:
        self.delegations, self._summed, self._signer = delegations, summed, signer
        self._mask_bytes = [(len(hosts) + 7) // 8 for hosts in delegations]
        floats = [int(summed.sum() + len(hosts) * (~summed).sum()) for hosts in delegations]
        self.sizes = [1 + mask + 4 * count + SIGNATURE for mask, count in zip(self._mask_bytes, floats, strict=True)]
        self.rejected: Counter[int] = Counter()  # by the agent that sent them

    def delegation_of(self, agent: int) -> int:
        return next(number for number, hosts in enumerate(self.delegations) if agent in hosts)

    def make(self, delegation: int, window: int, hosts: int, messages: np.ndarray | None) -> Report:
        """From the peer group's (N, D) messages. Simulation has none, and leaves the values out."""
        body = hosts.to_bytes(self._mask_bytes[delegation], "little")
        if messages is not None:
            own = messages[self.rows(delegation)]
            means = own[[*places(hosts)]][:, self._summed].mean(axis=0, dtype=np.float64)
            body += np.append(means, own[:, ~self._summed]).astype("<f4").tobytes()
        return Report(delegation, body, self._signer.sign(self._signed(delegation, window, body)))

    def forged(self, delegation: int, window: int) -> Report:
        """Well formed and in that delegation's name, but under our own signature."""
        return self.make(delegation, window, 1, np.zeros((self.rows(delegation).stop, len(self._summed))))

    def check(self, report: Report, window: int, sender: int) -> bool:
        """Whether it is rightly signed and well formed. One that is not is counted."""
        hosts, signed = self.delegations[report.delegation], self._signed(report.delegation, window, report.body)
        sound = (
            self._signer.verify(hosts.start, signed, report.signature)
            and 0 < self.hosts(report) < 1 << len(hosts)
            and bool(np.isfinite(self._values(report)).all())
        )
        if not sound:
            self.rejected[sender] += 1
        return sound

    def hosts(self, report: Report) -> int:
        return int.from_bytes(report.body[: self._mask_bytes[report.delegation]], "little")

    def rows(self, delegation: int) -> slice:
        """Its hosts' places in the peer group."""
        hosts, first = self.delegations[delegation], self.delegations[0].start
        return slice(hosts.start - first, hosts.stop - first)

    def fill(self, report: Report, messages: np.ndarray) -> None:
        """Each of its hosts gets the means, and its own other floats."""
        own, values, count = messages[self.rows(report.delegation)], self._values(report), int(self._summed.sum())
        own[:, self._summed], own[:, ~self._summed] = values[:count], values[count:].reshape(len(own), -1)

    def size(self, reports: Sequence[Report]) -> int:
        return sum(self.sizes[report.delegation] for report in reports)

    def decode(self, data: bytes) -> list[Report] | None:
        """None if they are not whole reports of this peer group."""
        reports = []
        while data:
            if data[0] >= len(self.sizes) or len(data) < (size := self.sizes[data[0]]):
                return None
            reports.append(Report(data[0], data[1 : size - SIGNATURE], data[size - SIGNATURE : size]))
            data = data[size:]
        return reports

    def _values(self, report: Report) -> np.ndarray:
        return np.frombuffer(report.body[self._mask_bytes[report.delegation] :], "<f4")

    def _signed(self, delegation: int, window: int, body: bytes) -> bytes:
        """So that a report is good for no other window or peer group."""
        return self.delegations[delegation].start.to_bytes(4) + window.to_bytes(4) + body


def encode(reports: Sequence[Report]) -> bytes:
    return b"".join(bytes([report.delegation]) + report.body + report.signature for report in reports)
