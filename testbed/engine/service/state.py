"""The arrays in which the model keeps all its state, so that it can stop after any window, and its queue of events."""

from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

CLIENT, SERVER = 0, 1  # the sides of a connection. A packet from the server travels "back".
UNOPENED, OPENING, OPEN, GONE = range(4)
NONE = -1
NEVER = np.inf

# For the parts of the model's loop. Numba's reference counts would take most of the time in functions this small.
compiled = register_jitable(error_model="numpy", _nrt=False, forceinline=True)

# One side of a connection. It counts segments and does not tell them apart; a FIN is the last one.
END = np.dtype(
    [
        ("retry", "f8"),  # when it retransmits
        ("act", "f8"),  # when its program next acts
        ("armed", "f8"),  # the time of its one timer that counts
        ("opened", "f8"),
        ("arrival", "f8"),  # of its last packet, since links keep the order
        ("echo", "f8"),  # the stamp of the last segment that it received
        *[(name, "f4") for name in ("window", "threshold", "rtt", "rtt_spread")],  # rtt is 0 until it is measured
        ("bytes", "i4"),  # of its whole message
        ("pieces", "i4"),  # if above 1, the message is cut into so many even segments
        ("written", "i4"),  # segments that its program has handed over
        ("highest", "i4"),  # how many of those it has sent at least once
        ("through", "i4"),  # how many will arrive. The sender does not know this.
        ("serial", "i4"),  # transmissions so far
        ("acked_serial", "i4"),
        ("acked", "i4"),
        ("lost", "i4"),  # transmissions known to have been in vain
        ("repaired", "i4"),  # its last retransmission
        ("heard_serial", "i4"),
        ("received", "i4"),
        ("received_bytes", "i4"),
        ("state", "u1"),
        ("tries", "u1"),  # time-outs in a row
        ("probed", "?"),
        ("reducing", "?"),  # its window, after a loss that it noticed without a time-out
        ("closed", "?"),  # its last written segment is a FIN
    ],
    align=True,
)
CONNECTION = np.dtype(
    [
        ("active", "f8"),  # when its server last sent or got data
        ("request", "i4"),
        ("route", "i4"),
        ("events", "i4"),  # that are queued for it; its row is free when none is left
        ("older", "i4"),  # its neighbours among its server's idle connections
        ("newer", "i4"),
        ("seed", "u4"),
        ("held", "?"),  # it takes one of the server's slots
        ("idle", "?"),  # the server may close it to make room
        ("queued", "?"),  # it is in the server's queue of handshakes
        ("attack", "?"),
    ],
    align=True,
)
LISTENER = np.dtype([(name, "i4") for name in ("slots", "held", "idle", "oldest", "newest", "handshakes")])

# A packet that will arrive at side `to`, or a timer of that side.
EVENT = np.dtype(
    [
        ("time", "f8"),
        ("stamp", "f8"),  # when it was sent; NONE if it is a retransmission, which tells nothing of the round trip
        ("echo", "f8"),
        *[(name, "i4") for name in ("connection", "serial", "through", "acked_serial", "acked")],
        *[("seq", "u4"), ("ack", "u4"), ("size", "u2"), ("flags", "u1"), ("to", "u1")],
    ],
    align=True,
)
COUNTS = np.dtype(
    [(name, "i8") for name in ("begun", "free", "packets", "timers", "seen", "sent", "random", "unswept")]
)


class State(NamedTuple):
    counts: np.ndarray  # one row of COUNTS
    requests: np.ndarray  # REQUEST
    results: np.ndarray  # RESULT, by request
    listeners: np.ndarray  # LISTENER
    connections: np.ndarray  # CONNECTION
    ends: np.ndarray  # (connections, 2) END
    free: np.ndarray  # the unused rows of `connections`
    packets: np.ndarray  # a heap of EVENTs
    timers: np.ndarray  # another
    links: np.ndarray  # LINK, by direction
    busy: np.ndarray  # by direction: when its last frame leaves
    offered: np.ndarray  # (2, directions): frames, and those that found the queue full
    hops: np.ndarray  # (routes, 2, hops) HOP: out, then back
    lost: np.ndarray  # (2, causes): benign packets, then those of attacks
    planned: np.ndarray  # PLANNED: the packets that monitored nodes saw
    nodes: np.ndarray  # who saw each
    # For a response. The first three are empty until there is an order.
    filters: np.ndarray  # by node: the ORDER in force
    inbound: np.ndarray  # (flows, 2) INBOUND
    buckets: np.ndarray  # when each token bucket will be full again
    filtered: np.ndarray  # by frame: a balancer or router drops it


@compiled
def push(heap: np.ndarray, size: int, time: float) -> Any:
    """Make room in a heap of that many EVENTs. Returns the new one, for the caller to fill in."""
    while size and heap[(size - 1) >> 1].time > time:
        heap[size] = heap[(size - 1) >> 1]
        size = (size - 1) >> 1
    heap[size].time = time
    return heap[size]


@compiled
def pop(heap: np.ndarray, size: int) -> None:
    """Remove the earliest of that many EVENTs."""
    place, last = 0, size - 1
    while 2 * place + 1 < last:
        child = 2 * place + 1
        child += heap[child + 1].time < heap[child].time
        if heap[child].time >= heap[last].time:
            break
        heap[place] = heap[child]
        place = child
    heap[place] = heap[last]


@compiled
def arm(s: State, connection: int, side: int) -> None:
    """Make sure that this side is woken for its next retransmission or act."""
    end, counts = s.ends[connection, side], s.counts[0]
    due = min(end.retry, end.act)
    if due < end.armed and end.state != GONE:
        timer = push(s.timers, counts.timers, due)
        timer.connection, timer.to, end.armed = connection, side, due
        counts.timers += 1
        s.connections[connection].events += 1
