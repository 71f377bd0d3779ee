"""The array layouts in which traffic is handed around.

"Out" is from the side that opened the flow, "back" is towards it. Sizes count the IP packet, headers
included. Times are seconds of scenario time.
"""

from dataclasses import dataclass, field

import numpy as np

ICMP, TCP, UDP = 1, 6, 17
OTHER = 253  # every other IP protocol travels under this number, which RFC 3692 sets aside for experiments
FIN, SYN, RST, PSH, ACK = 1, 2, 4, 8, 16
MTU = 1500
REPLY_TOS = 0x0C  # marks a `reply` on the wire: DSCP 3, which RFC 2474 leaves for local use
# Where hosts' kernels take part in the traffic, these mark the frames that they must discard, and the SYNs that only
# a server's may see.
SCHEDULED_TOS, HALF_OPEN_TOS = 0x04, 0x08

# How a TCP flow opens and ends.
CLOSED = 0  # handshake, then a FIN each way
OPEN = 1  # handshake, never closed
RESET = 2  # handshake, ended by a reset
HALF_OPEN = 3  # SYNs, and SYN-ACKs if anything comes back
REFUSED = 4  # SYNs answered by resets
MIDSTREAM = 5  # neither end is seen
# In place of those, for a generated UDP or ICMP flow: several requests at a steady pace, each answered on arrival.
IN_TURNS = 6
MOST_TURN = 0xFFFF  # the numbers of turns go round from 1 to this

BENIGN, UNLABELLED = 0, -1

FLOW = np.dtype(
    [
        ("start", "f8"),
        ("duration", "f8"),
        ("bytes_out", "i8"),
        ("bytes_back", "i8"),
        ("packets_out", "i4"),
        ("packets_back", "i4"),
        ("client", "i4"),  # node numbers
        ("target", "i4"),  # the node addressed: a host or a balancer
        ("server", "i4"),  # the host that answers: the target, or the backend that the balancer picks
        ("attack", "i4"),  # BENIGN, UNLABELLED, or the attack's number from 1
        ("lag", "f4"),  # one-way trip, so that no answer leaves before its question arrives
        ("seed", "u4"),  # decides sequence numbers and the spacing of packets
        ("sport", "u2"),
        ("dport", "u2"),
        ("segment", "u2"),  # fill packets to this payload, first ones first; 0 spreads the bytes evenly
        ("proto", "u1"),
        ("state", "u1"),
    ],
    align=True,
)

# A packet of the schedule. Its addresses depend on where it is seen, and follow from its flow.
PLANNED = np.dtype(
    [
        ("time", "f8"),
        ("flow", "i4"),
        ("seq", "u4"),
        ("ack", "u4"),  # for a flow IN_TURNS, the number of the turn
        ("size", "u2"),
        ("flags", "u1"),
        ("back", "?"),
    ],
    align=True,
)

# A packet as one node sees it. ICMP echoes show their identifier as the client's port.
PACKET = np.dtype(
    [
        ("time", "f8"),
        ("node", "i4"),
        ("src", "u4"),
        ("dst", "u4"),
        ("seq", "u4"),
        ("ack", "u4"),  # outside TCP, the IP identification, which numbers the turns of a flow IN_TURNS
        ("sport", "u2"),
        ("dport", "u2"),
        ("size", "u2"),
        ("proto", "u1"),
        ("flags", "u1"),
        ("outgoing", "?"),
        ("reply", "?"),  # it answers the packet that opened its flow, or its turn
    ],
    align=True,
)

TCP_HEADERS, OTHER_HEADERS = 40, 28  # bytes before the payload


@dataclass(frozen=True)
class Recording:
    """Flows read from users' files."""

    format: str
    flows: np.ndarray  # FLOW by start, from 0; `client`, `target` and `server` index `addresses`
    addresses: list[str]  # IPv4, then IPv6, each in numeric order
    epoch: float  # Unix time of start 0
    categories: list[str] = field(default_factory=list)  # names `attack` 1, 2, ...
    skipped: dict[str, int] = field(default_factory=dict)  # rows left out, by cause
    packets: np.ndarray | None = None  # PLANNED by time, if the file is a capture
    notes: list[str] = field(default_factory=list)  # what the files left open, and what was assumed
    lacks: str = ""  # what a replay needs and the files do not have, such as "addresses or times"
