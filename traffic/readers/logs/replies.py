"""Joining one-way records, as NetFlow has them, into connections.

Sent on its own, a reply would open a connection from the server: a SYN-ACK would become a SYN.
"""

import numpy as np

from traffic.flows import ACK, HALF_OPEN, REFUSED, RST, SYN, TCP
from traffic.readers.states import from_server, tcp_state, turn_round

_LATEST_REPLY_S = 2.0  # after the record's end; many files count whole seconds


def join_replies(flows: np.ndarray, flags: np.ndarray) -> np.ndarray:
    """`flags` are each record's TCP flags, or 0. A pair is an attack if either record is."""
    first, second = _pairs(flows)
    joined, reply = flows[first], flows[second]
    joined["packets_back"], joined["bytes_back"] = reply["packets_out"], reply["bytes_out"]
    joined["duration"] = np.maximum(joined["duration"], reply["start"] - joined["start"] + reply["duration"])
    joined["attack"] = np.maximum(joined["attack"], reply["attack"])

    out, back = flags[first], flags[second]
    opens, answers = (way & (SYN | ACK) == SYN for way in (out, back))
    order_tells = (joined["start"] < reply["start"]) & ((out & back & SYN != 0) | (joined["proto"] != TCP))
    backwards = ~opens & (answers | (~order_tells & from_server(joined)))
    turn_round(joined, backwards)
    flagged = (out | back) != 0
    joined["state"][flagged] = tcp_state(np.where(backwards, back, out), np.where(backwards, out, back))[flagged]

    alone = np.ones(len(flows), bool)
    alone[first] = alone[second] = False
    # One packet with these flags is a reply, even if the file lacks what it answers.
    for answer, state in ((SYN | ACK, HALF_OPEN), (RST | ACK, REFUSED), (RST, REFUSED)):
        rows = alone & (flags & 0x3F == answer) & (flows["packets_out"] == 1) & (flows["packets_back"] == 0)
        turn_round(flows, rows)
        flows["state"][rows] = state
    flows[first], alone[first] = joined, True
    return flows[alone]


def _pairs(flows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows that run opposite ways between the same two ports, the second starting before the first is over."""
    source = flows["client"].astype(np.int64) << 16 | flows["sport"]
    target = flows["target"].astype(np.int64) << 16 | flows["dport"]
    low = np.minimum(source, target) << 8 | flows["proto"]
    order = np.lexsort((flows["start"], np.maximum(source, target), low))
    order = order[flows["packets_back"][order] == 0]
    one, other = order[:-1], order[1:]
    fits = (low[one] == low[other]) & (source[one] == target[other]) & (target[one] == source[other])
    fits &= flows["start"][other] <= flows["start"][one] + flows["duration"][one] + _LATEST_REPLY_S
    # Where several neighbours fit in a row, every other one is a pair, so that no record is used twice.
    place = np.arange(len(fits))
    fits &= (place - np.maximum.accumulate(np.where(fits, -1, place))) % 2 == 1
    return one[fits], other[fits]
