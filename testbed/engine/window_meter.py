"""From the packets of monitored nodes to what their detectors get for each window, on both engines."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from detector.classed_flows import classify
from detector.classed_table import WINDOW
from detector.features import summarise
from detector.interface import Traffic
from detector.response.suspects import Suspects
from traffic.answers import Answers
from traffic.flows import PACKET
from traffic.meter import Meter

# The columns that detectors get. Those of flows are the meter's, but for the names of the two addresses.
_RENAMED = {"client": "src", "server": "dst"}
_FLOW_COLUMNS = [
    *("client", "server", "sport", "dport", "proto", "inbound", "first", "last", "closed", "flags_out", "flags_back"),
    *("packets_out", "packets_back", "bytes_out", "bytes_back", "requests"),
    *("new_packets_out", "new_packets_back", "new_bytes_out", "new_bytes_back", "new_requests"),
]
_PACKET_COLUMNS = ["src", "dst", "sport", "dport", "proto", "time", "outgoing", "size", "flags", "seq", "ack"]
_TIMES = {"first", "last", "time"}
_FED = np.dtype([("packet", PACKET), ("serial", "i8"), ("label", "i1")])


class Reading(NamedTuple):
    """What the monitored hosts saw."""

    features: np.ndarray  # by host
    classed: np.ndarray  # a table of classed flows
    traffic: list[Traffic]  # by host, if any is needed


class WindowMeter(Meter):
    """`rows[node]` is a node's row, or -1. `needs` names the tables to make beside the features.

    Only those for training are `labelled`. Their times are counted from `origin`.
    """

    def __init__(
        self, rows: np.ndarray, needs: Collection[str] = (), labelled: bool = False, origin: float = 0
    ) -> None:
        super().__init__()
        self._rows, self._hosts = rows, int(rows.max()) + 1
        self._needs, self.labelled, self._origin = needs, labelled, origin
        self._keeps_packets = labelled or "packets" in needs
        self._fed, self._answers = [np.zeros(0, _FED)], Answers()
        self._suspects = Suspects(rows, self._hosts) if "suspects" in needs else None
        self._unread = [np.zeros(0, np.uint8)]  # the bytes of this window's PACKETs, for the suspects

    def forget(self, nodes: np.ndarray) -> None:
        super().forget(nodes)
        if self._suspects:
            self._suspects.forget(nodes)

    def feed(self, packets: np.ndarray, labels: np.ndarray | int = 0) -> np.ndarray:
        packets, labels = self._answers.admit(packets, labels)
        serials = super().feed(packets)
        if self._suspects:
            self._unread.append(packets.view(np.uint8))
        if self._keeps_packets:
            fed = np.empty(len(packets), _FED)
            fed["packet"], fed["serial"], fed["label"] = packets, serials, labels
            self._fed.append(fed)
        return serials

    def read(self, window: int, start: float, end: float) -> Reading:
        """Of the window that ends now."""
        records = self.close(end)
        features = summarise(records, self._rows, self._hosts, start, end)
        classed = classify(records, self._rows, start, end)
        classed[:, WINDOW] = window
        if not self._needs:
            return Reading(features, classed, [])
        fed, tables = self._counted(records), {}
        if "packets" in self._needs:
            tables["packets"] = self._by_host(fed["packet"], _PACKET_COLUMNS, fed["label"])
        if "flows" in self._needs:
            active = records.take(np.flatnonzero(records["new_packets_out"] + records["new_packets_back"]))
            labels = np.full(len(active), -1, np.int8)
            np.maximum.at(labels, active["serial"].searchsorted(fed["serial"]), fed["label"])
            tables["flows"] = self._by_host(active, _FLOW_COLUMNS, labels)
        if self._suspects:
            packets, self._unread = np.concatenate(self._unread).view(PACKET), self._unread[:1]
            tables["suspects"] = [*self._suspects.read(packets)[:, None]]
        traffic = [dict(zip(tables, own, strict=True)) for own in zip(*tables.values(), strict=True)]
        return Reading(features, classed, traffic)

    def _counted(self, records: np.ndarray) -> np.ndarray:
        """The packets of those RECORDs. A reply that the meter holds back is kept for as long as its flow is."""
        if not self._keeps_packets:
            return self._fed[0]
        fed = np.concatenate([part.view(np.uint8) for part in self._fed]).view(_FED)
        counted = np.isin(fed["serial"], records["serial"])
        held = fed[~counted]
        self._fed = [held[np.isin(held["serial"], self._table["serial"][: self._count])]]
        return fed[counted] if len(held) else fed

    def _by_host(self, rows: np.ndarray, columns: list[str], labels: np.ndarray) -> list[np.ndarray]:
        layout = [(_RENAMED.get(name, name), rows.dtype[name]) for name in columns]
        table = np.empty(len(rows), [*layout, ("label", np.int8)] if self.labelled else layout)
        for name in columns:
            table[_RENAMED.get(name, name)] = rows[name] + self._origin if name in _TIMES else rows[name]
        if self.labelled:
            table["label"] = labels
        hosts = self._rows[rows["node"]]
        ends = np.bincount(hosts, minlength=self._hosts).cumsum()
        return np.split(table.take(hosts.argsort(kind="stable")), ends[:-1])
