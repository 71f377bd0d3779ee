"""Cutting a recording to what the testbed can send: its range, sizes, ports and clock."""

from typing import Any

import numpy as np

from notation import SettingError
from testbed.plan.replay.trace import during, follow
from topology.plan import LIVE_PORT
from traffic.flows import (
    FIN,
    ICMP,
    MTU,
    OTHER,
    OTHER_HEADERS,
    PLANNED,
    PSH,
    TCP,
    TCP_HEADERS,
    Recording,
)
from traffic.readers import read
from traffic.readers import source as limits
from traffic.settings import Replay, Stream

_TICKS = {"minute": 60, "second": 1}  # coarse clocks of logs


def read_recording(key: str, stream: Stream | Replay, **options: Any) -> Recording:
    """That stream's files, with their packets. `options` are those of `read`."""
    if not stream.file:
        raise SettingError(key, "no recording is given; add --data FILE, or `file:` here")
    return read(stream.file, stream.columns, packets=True, **options)


class Cut:
    """A recording as it is cut to fit, with an account of each change."""

    def __init__(self, recording: Recording) -> None:
        self.flows, self.script = recording.flows, recording.packets
        self.gaps = np.zeros((0, 2))  # for each one that is cut: when it now ends, and the seconds taken out
        self.skipped, self.notes = dict(recording.skipped), list(recording.notes)

    def note(self, count: float, text: str) -> None:
        if count:
            self.notes.append(text.format(f"{count:,.0f}"))

    def keep(self, wanted: np.ndarray, cause: str) -> None:
        if not wanted.all():
            self.skipped[cause], self.flows = self.skipped.get(cause, 0) + int((~wanted).sum()), self.flows[wanted]
            if self.script is not None:
                self.script = self.script[wanted[self.script["flow"]]]
                self.script["flow"] = (wanted.cumsum() - 1)[self.script["flow"]]

    def keep_range(self, begin: float, end: float) -> None:
        if self.script is None:
            inside = (self.flows["start"] >= begin) & (self.flows["start"] < end)
        else:
            self.script = during(self.script, "time", begin, end - begin)
            inside = np.bincount(self.script["flow"], minlength=len(self.flows)) > 0
        self.keep(inside, "outside the time range")

    def make_sendable(self, key: str) -> None:
        """Once the flows to keep are chosen."""
        _fit_ports(self.flows)
        self.fit_sizes(key)
        self._spread_within_ticks()

    def fit_sizes(self, key: str) -> None:
        """Every packet that is sent holds its headers, and fits a link."""
        flows, script = self.flows, self.script
        headers = np.where(flows["proto"] == TCP, TCP_HEADERS, OTHER_HEADERS).astype(np.uint16)
        if script is None:
            empty = (flows["packets_out"] == 0) & (flows["packets_back"] == 0)
            flows["packets_out"][empty], flows["bytes_out"][empty] = 1, np.maximum(flows["bytes_out"], headers)[empty]
            self.note(empty.sum(), "{} flows have a packet count of 0 in the file; each is sent as one packet.")
            small, large = np.zeros((2, len(flows)), bool)
            for way in ("out", "back"):
                packets, size = flows[f"packets_{way}"].astype(np.int64), flows[f"bytes_{way}"]
                small, large = small | (size < packets * headers), large | (size > packets * MTU)
                flows[f"bytes_{way}"] = size.clip(packets * headers, packets * MTU)
            self.note(small.sum(), "{} flows have fewer bytes than their packets' headers take, and are padded.")
            self.note(
                large.sum(), f"{{}} flows have more bytes than their packets hold at {MTU} each, and lose the rest."
            )
            return
        headers = headers[script["flow"]]
        self.note(
            (script["size"] < headers).sum(), "{} packets are shorter than the headers sent here, and are padded."
        )
        script["size"] = np.maximum(script["size"], headers)
        if oversized := int((script["size"] > MTU).sum()):
            self.note(oversized, f"{{}} packets are over {MTU} bytes, and are sent in pieces.")
            self.script = _segment(script, headers.astype(np.int32), key)

    def _spread_within_ticks(self) -> None:
        """Flows that all start on the tick of a coarse clock would be a burst that never was."""
        flows = self.flows
        unit = next((unit for unit, tick in _TICKS.items() if (flows["start"] % tick == 0).all()), None)
        if self.script is None and unit and flows["start"].any():
            flows["start"] += _TICKS[unit] * np.random.default_rng(0).random(len(flows))
            self.flows = flows.take(flows["start"].argsort())
            self.notes.append(f"The file counts whole {unit}s, so each flow starts at a random moment of its {unit}.")

    def set_clock(self, replay: Replay) -> None:
        """Gaps lie between a capture's packets, and between the starts of a log's flows."""
        flows = self.flows
        times = flows["start"] if self.script is None else self.script["time"]
        gaps = np.diff(times, prepend=times[:1]) / replay.speed
        self.note(
            (gaps > replay.longest_gap).sum(),
            f"{{}} idle gaps are cut to {replay.longest_gap:g}s, and count whole in false alerts an hour.",
        )
        times[:] = np.minimum(gaps, replay.longest_gap).cumsum()
        self.gaps = np.column_stack([times, gaps - replay.longest_gap])[gaps > replay.longest_gap]
        flows["duration"] /= replay.speed
        if self.script is not None:
            self.flows = follow(flows, self.script)


def _segment(script: np.ndarray, headers: np.ndarray, key: str) -> np.ndarray:
    """Split packets as a network card does, since a capture on the sender sees them before it has."""
    payload, room = script["size"] - headers, MTU - headers
    pieces = np.maximum(-(-payload // room), 1)
    if pieces.sum() > limits.MAX_PACKETS:
        problem = f"cut to {MTU} bytes, its {pieces.sum():,} packets are over the limit of {limits.MAX_PACKETS:,}"
        raise SettingError(key, f"{problem}; replay less with `begin` and `end`")
    row = np.repeat(np.arange(len(script)), pieces)
    before = (np.arange(len(row)) - (pieces.cumsum() - pieces)[row]) * room[row]  # payload in the earlier pieces
    script, left = script.take(row), payload[row] - before
    script["size"] = headers[row] + np.minimum(left, room[row])
    script["seq"] += (before * (headers[row] == TCP_HEADERS)).astype(np.uint32)
    script["flags"][left > room[row]] &= 0xFF ^ (FIN | PSH)
    return script.astype(PLANNED, copy=False)


def _fit_ports(flows: np.ndarray) -> None:
    """Protocols without ports get an identifier in the client's, and no flow takes gossip's pair."""
    portless = (flows["proto"] == ICMP) | (flows["proto"] == OTHER)
    flows["dport"][portless], flows["sport"][portless] = 0, 1 + np.arange(portless.sum()) % (LIVE_PORT - 1)
    flows["sport"] -= (flows["sport"] == LIVE_PORT) & (flows["dport"] == LIVE_PORT)
