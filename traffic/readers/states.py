"""How a TCP flow opened and ended, and which end is its server, from what a file says of it."""

import re
from collections.abc import Mapping

import numpy as np

from traffic.flows import ACK, CLOSED, FIN, HALF_OPEN, MIDSTREAM, OPEN, PSH, REFUSED, RESET, RST, SYN, TCP, UDP

UNKNOWN = -1
SOME_RESET = -2  # Argus has one state for a refusal and a later reset; see `settle_resets`
STATES = {"closed": CLOSED, "open": OPEN, "reset": RESET, "half_open": HALF_OPEN, "refused": REFUSED}
STATES |= {"midstream": MIDSTREAM}
_ARGUS = {CLOSED: "fin clo", OPEN: "con est tim", SOME_RESET: "rst", HALF_OPEN: "req acc int"}
_ZEEK = {CLOSED: "sf", OPEN: "s1 s2 s3", RESET: "rsto rstr", REFUSED: "rej", MIDSTREAM: "oth"}
_ZEEK |= {HALF_OPEN: "s0 rstos0 rstrh sh shr"}
ARGUS_STATES = {name: state for state, names in _ARGUS.items() for name in names.split()}
ZEEK_STATES = {name: state for state, names in _ZEEK.items() for name in names.split()}

_FLAG_LETTERS = {"f": FIN, "s": SYN, "r": RST, "p": PSH, "a": ACK}
# What `ra -z` prints, and the flags out and back that each letter proves.
_ARGUS_STEPS = {"s": (SYN, 0), "S": (0, SYN | ACK), "E": (ACK, ACK), "f": (FIN, 0), "F": (0, FIN), "R": (0, RST)}
_BARE_RESET, _BARE_SYN = 46, 64  # the most IP bytes: padded to Ethernet's least, and with the usual options


def tcp_state(out: np.ndarray, back: np.ndarray) -> np.ndarray:
    """From all the flags sent each way; `back` is 0 where a record covers one direction, or both in one."""
    unfinished = out & ACK == 0
    rules = {
        MIDSTREAM: (out | back) & SYN == 0,
        REFUSED: unfinished & (back & (SYN | RST) == RST),
        HALF_OPEN: unfinished,
        CLOSED: (out & FIN != 0) & ((back & FIN != 0) | (back == 0)),
        RESET: (out | back) & RST != 0,
    }
    return np.select(list(rules.values()), list(rules), OPEN)


def named_state(names: Mapping[str, int], text: str) -> int:
    """A state's name, or the letters of Argus: steps as in `sSEfF`, or flags as in `SRA_SA` and `SRA`."""
    if not text or text.lower() in names:
        return names.get(text.lower(), MIDSTREAM)
    if re.fullmatch("s?S?E?f?F?R?", text) and text not in ("S", "SR"):  # which are the client's flags too
        ways = np.bitwise_or.reduce([_ARGUS_STEPS[letter] for letter in text])
    elif flags := re.fullmatch("([fsrpauec78]*)_?([fsrpauec78]*)", text.lower()):
        ways = np.array([letter_flags(way) for way in flags.groups()])
    else:
        return UNKNOWN
    return int(tcp_state(*ways))


def letter_flags(text: str) -> int:
    return sum(bit for letter, bit in _FLAG_LETTERS.items() if letter in text)


def with_acks(flags: np.ndarray, flows: np.ndarray) -> np.ndarray:
    """For logs that show ACK only beside a SYN: a side that closed, or sent a payload, also acknowledged."""
    talked = (flags & FIN != 0) | (flows["bytes_out"] > _BARE_SYN * flows["packets_out"].astype(np.int64))
    return np.where(talked, flags | ACK, flags)


def counted_state(flows: np.ndarray, counts: Mapping[int, np.ndarray]) -> np.ndarray:
    """From how many packets, both ways together, have each flag."""
    flags = np.sum([bit * (count > 0) for bit, count in counts.items()], axis=0)
    states = tcp_state(flags, np.zeros_like(flags))
    states[(states == CLOSED) & (counts[FIN] < 2) & (counts[RST] > 0)] = RESET
    # Every packet back has an ACK, so only those beyond can complete the handshake.
    unfinished = (counts[SYN] > 0) & (counts[ACK] <= flows["packets_back"])
    states[unfinished] = HALF_OPEN
    each_reset = (counts[RST] == flows["packets_out"]) & (counts[RST] == flows["packets_back"])
    states[unfinished & each_reset] = REFUSED
    return states


def settle_resets(states: np.ndarray, flows: np.ndarray) -> None:
    """Make each SOME_RESET a RESET, unless its packets leave no room for a handshake."""
    rows = np.flatnonzero(states == SOME_RESET)
    reset, states[rows] = flows[rows], RESET
    out, back = reset["packets_out"].astype(np.int64), reset["packets_back"].astype(np.int64)
    no_payload = reset["bytes_out"] <= _BARE_SYN * out
    only_resets = reset["bytes_back"] <= _BARE_RESET * back
    states[rows[(out == back) & ((out == 1) | (no_payload & only_resets))]] = REFUSED
    states[rows[(out == 2) & (back == 1) & no_payload]] = HALF_OPEN  # SYN, SYN-ACK, reset


def from_server(flows: np.ndarray) -> np.ndarray:
    """Whether the ports say that a flow's first packet came from its server. Use it where no handshake says.

    Ports from 512 to 1023 also serve clients, as in NFS. Unanswered UDP from a service's port may be a reflected
    flood, and keeps its direction.
    """
    sport, dport = flows["sport"], flows["dport"]
    service, ephemeral = (sport < 512) & (dport >= 1024), (sport < 32768) & (dport >= 32768)
    answered_udp = (flows["proto"] == UDP) & (flows["packets_back"] > 0)
    return (flows["proto"] == TCP) & (service | ephemeral) | answered_udp & service


def turn_round(flows: np.ndarray, rows: np.ndarray) -> None:
    """Swap those flows' clients and servers."""
    pairs = [("client", "target"), ("sport", "dport"), ("packets_out", "packets_back"), ("bytes_out", "bytes_back")]
    for one, other in pairs:
        flows[one][rows], flows[other][rows] = flows[other][rows], flows[one][rows]
