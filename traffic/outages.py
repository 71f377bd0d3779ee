"""What becomes of flows while nothing can pass between their two ends.

Only packets that answer nothing are still sent: a client's SYNs, and its datagrams. A flow that opens during an
outage is never answered. One that was open before goes on afterwards. In a flow that takes turns,
each request that gets through is answered.
"""

import numpy as np

from traffic.flows import IN_TURNS, SYN, TCP

OUTAGE = np.dtype([("flow", "i4"), ("start", "f8"), ("end", "f8")])


class Outages:
    def __init__(self, rows: np.ndarray | None = None) -> None:
        rows = np.zeros(0, OUTAGE) if rows is None else rows
        self.rows = np.sort(rows, order=["flow", "start"])
        self._keys = self.rows["flow"] + 1j * self.rows["start"]  # NumPy orders these by flow, then by time

    def cut_off(self, flows: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Whether each of those flows has an outage at its time."""
        if not len(self.rows):
            return np.zeros(len(flows), bool)
        last = self.rows[np.maximum(self._keys.searchsorted(flows + 1j * times, "right") - 1, 0)]
        return (last["flow"] == flows) & (last["start"] <= times) & (times < last["end"])

    def withheld(self, planned: np.ndarray, flows: np.ndarray) -> np.ndarray:
        """Which PLANNED packets of those FLOWs are not sent."""
        flow = planned["flow"]
        unprompted = ~planned["back"] & ((flows["proto"][flow] != TCP) | (planned["flags"] & SYN > 0))
        asked = np.where(flows["state"][flow] == IN_TURNS, planned["time"] - flows["lag"][flow], flows["start"][flow])
        return ~unprompted & (self.cut_off(flow, planned["time"]) | self.cut_off(flow, asked))
