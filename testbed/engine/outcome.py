"""What an engine hands back: the same record from both, and the arrays in it."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from detector.classed_table import NO_FLOWS
from detector.outside.alerts import Alert
from detector.response.orders import ORDER

MASK_BYTES = 32  # a bit for each place in a peer group

# One gossip datagram. `sent` and `arrived` are the kernel's times, `read` is the receiving process's; the
# last two are NaN if it was lost. It was sent on receipt of row `cause` or, if that is -1, after `timer`
# seconds of deliberate waiting. `new` marks what the receiver did not have yet.
DATAGRAM = np.dtype(
    [
        ("window", "i4"),
        ("sender", "i4"),
        ("receiver", "i4"),
        ("kind", "u1"),
        ("size", "u2"),
        ("sent", "f8"),
        ("cause", "i4"),
        ("timer", "f4"),
        ("arrived", "f8"),
        ("read", "f8"),
        ("new", f"V{MASK_BYTES}"),
    ]
)

# One detector's gossip at one host in one window: when it decided, how many seconds it had waited for its peers'
# messages, and how many it got. The times are NaN where it did not decide.
DELIVERY = np.dtype([("decided", "f8"), ("waited", "f4"), ("heard", "u2")])
EXPLANATION = np.dtype([("detector", "i4"), ("agent", "i4"), ("window", "i4"), ("text", "U200")])


@dataclass
class GossipCost:
    """What one detector's messages took."""

    deliveries: np.ndarray  # (agents, windows) of DELIVERY
    sent: int = 0  # IP bytes

    @staticmethod
    def empty(shape: tuple[int, ...]) -> "GossipCost":
        return GossipCost(np.full(shape, np.array((np.nan, np.nan, 0), DELIVERY)))


@dataclass
class FalseReports:
    sent: int = 0  # under `tamper` faults
    dropped: Counter[int] = field(default_factory=Counter)  # by the agent that sent them


@dataclass
class Outcome:
    engine: str
    windows: np.ndarray  # (agents, windows, features); NaN where no detector ran
    heard: np.ndarray  # (agents, windows) masks of whose messages each had when it decided
    decided: np.ndarray  # (agents, windows) when; NaN if it did not
    alone: np.ndarray  # the same for the detectors that share nothing, less the wait for gossip
    scores: dict[str, np.ndarray]  # by detector: (agents, windows)
    datagrams: np.ndarray
    packets: dict[str, Any]
    opinions: dict[str, dict[str, Any]] = field(default_factory=dict)  # by detector and host
    invalid_reasons: list[str] = field(default_factory=list)
    health: dict[str, Any] = field(default_factory=dict)
    captured: np.ndarray | None = None  # PACKET, as the agents saw them
    queued: np.ndarray | None = None  # on netem, by link direction: the traffic's longest queue in simulation, seconds
    waited: np.ndarray | None = None  # (agents, windows) seconds for the floats, if not `decided` less `alone`
    false_reports: FalseReports = field(default_factory=FalseReports)
    transfers: dict[str, GossipCost] = field(default_factory=dict)  # by detector that shares bytes
    classed: np.ndarray = field(default_factory=lambda: NO_FLOWS)  # a table of classed flows
    explanations: np.ndarray = field(default_factory=lambda: np.zeros(0, EXPLANATION))  # of alerts that begin
    results: np.ndarray | None = None  # RESULT by request; None without servers, or if a program was starved of CPU
    orders: np.ndarray = field(default_factory=lambda: np.zeros(0, ORDER))  # of a response, as they took effect
    programs: list[dict[str, Any]] = field(default_factory=list)  # how each start of a program ended
    outside: dict[str, list[Alert]] = field(default_factory=dict)  # by outside detector
    costs: dict[str, dict[str, float]] = field(default_factory=dict)  # of one process of each, in an emulation
    outputs: dict[str, np.ndarray] = field(default_factory=dict)  # what programs wrote, by path in the results


def to_mask(bits: int) -> bytes:
    return bits.to_bytes(MASK_BYTES, "little")


def from_masks(masks: np.ndarray, places: int) -> np.ndarray:
    """(..., places) booleans."""
    octets = np.ascontiguousarray(masks).view(np.uint8).reshape(*masks.shape, MASK_BYTES)
    return np.unpackbits(octets, axis=-1, count=places, bitorder="little").view(bool)
