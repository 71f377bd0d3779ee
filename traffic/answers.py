"""No answer without its request, for each turn of a UDP or ICMP flow.

Packets are sent on schedule, so a server sends its answer to a request that is late or lost. A request and its
answers carry the number of their turn, by which the server pairs them. The simulator knows which requests were lost,
and keeps their answers from the client too.
"""

import numpy as np

from traffic.flows import IN_TURNS, PACKET, PLANNED, TCP
from traffic.meter import IDLE_S

_REQUEST = np.dtype([("turn", "u8"), ("time", "f8")])
_MIXERS = np.random.default_rng(0).integers(1 << 63, size=7, dtype=np.uint64) * np.uint64(2) + np.uint64(1)


class Answers:
    """Holds a node's own answer back until the request arrives, and drops it if the request never does."""

    def __init__(self) -> None:
        self._requests = np.zeros(0, _REQUEST)  # that have arrived of late
        self._held, self._held_labels = np.zeros(0, PACKET), np.zeros(0, np.int8)

    def admit(self, packets: np.ndarray, labels: np.ndarray | int = 0) -> tuple[np.ndarray, np.ndarray | int]:
        """Takes PACKETs in time order, and gives those that count now. Each keeps its label."""
        numbered = (packets["proto"] != TCP) & (packets["ack"] > 0)
        if not numbered.any():
            return packets, labels
        long_ago = packets["time"][0] - IDLE_S
        self._note(packets[numbered & ~packets["outgoing"] & ~packets["reply"]], long_ago)
        recent = self._held["time"] > long_ago
        labels = np.concatenate([self._held_labels[recent], np.broadcast_to(labels, len(packets))])
        packets = np.concatenate([self._held[recent], packets], dtype=PACKET)
        answers = np.flatnonzero(
            (packets["proto"] != TCP) & (packets["ack"] > 0) & packets["outgoing"] & packets["reply"]
        )
        asked_at = self._arrivals(_turns(packets[answers], client="dst", server="src"))
        times = packets["time"].copy()
        times[answers] = np.maximum(times[answers], asked_at)
        waiting = np.isinf(times)
        self._held, self._held_labels = packets[waiting], labels[waiting]
        # An answer that has waited comes just after its request.
        order = np.lexsort((times > packets["time"], times))[: len(packets) - len(self._held)]
        packets["time"] = times
        return packets[order], labels[order]

    def _note(self, arrived: np.ndarray, long_ago: float) -> None:
        new = np.empty(len(arrived), _REQUEST)
        new["turn"], new["time"] = _turns(arrived, client="src", server="dst"), arrived["time"]
        requests = np.concatenate([self._requests[self._requests["time"] > long_ago], new])
        self._requests = requests[requests["turn"].argsort(kind="stable")]

    def _arrivals(self, turns: np.ndarray) -> np.ndarray:
        """When the request of each turn arrived; infinity if it has not."""
        if not len(self._requests):
            return np.full(len(turns), np.inf)
        nearest = self._requests.take(self._requests["turn"].searchsorted(turns), mode="clip")
        return np.where(nearest["turn"] == turns, nearest["time"], np.inf)


class LostRequests:
    """Of some FLOWs: those whose opening packet was lost, and the turns whose request was."""

    def __init__(self, flows: np.ndarray) -> None:
        self._flows, self._unopened, self._turns = flows, np.zeros(len(flows), bool), np.zeros(0, PLANNED)

    def note(self, lost: np.ndarray, now: float) -> None:
        """Takes PLANNED packets, of which none was lost before `now`."""
        lost = lost[~lost["back"]]
        in_turns = self._flows["state"][lost["flow"]] == IN_TURNS
        opening = lost["time"] < self._flows["start"][lost["flow"]] + 1e-7
        self._unopened[lost["flow"][opening & ~in_turns]] = True
        answered_by = self._turns["time"] + 2 * self._flows["lag"][self._turns["flow"]] + IDLE_S
        self._turns = np.concatenate([self._turns[answered_by > now], lost[in_turns]], dtype=PLANNED)

    def unasked(self, planned: np.ndarray) -> np.ndarray:
        """Which of those PLANNED packets, if they are replies, answer a request that was lost."""
        unasked = self._unopened[planned["flow"]]
        if len(self._turns):
            turns, lost = (rows["flow"].astype(np.int64) << 32 | rows["ack"] for rows in (planned, self._turns))
            unasked |= np.isin(turns, lost)
        return unasked


def _turns(packets: np.ndarray, client: str, server: str) -> np.ndarray:
    """A 64-bit hash of the node, the flow and the turn's number, given which address is whose."""
    ports = ("sport", "dport") if client == "src" else ("dport", "sport")
    fields = "node", "proto", "ack", client, server, *ports
    return np.sum(
        [packets[name].astype(np.uint64) * mixer for name, mixer in zip(fields, _MIXERS, strict=True)], axis=0
    )
