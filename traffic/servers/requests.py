"""What a flow to a server does, as plain data that the real client and the model both follow.

A flow carries one fixed HTTP request, padded to its planned size, which asks for a response of its planned size.
"""

import numpy as np

from traffic.flows import HALF_OPEN, OPEN, REFUSED, RESET, TCP_HEADERS

IDLE_S = 60  # nginx closes a connection that has been silent, or has not finished its request, for this long
MOST_REQUEST, MOST_RESPONSE = 60_000, 1 << 30  # bytes; larger ones are cut to these
_HEAD = b"GET / HTTP/1.1\r\nHost: testbed\r\nRange: bytes=0-%010d\r\nPad: "
_END = b"\r\n\r\n"
LEAST_REQUEST = len(_HEAD % 0 + _END)
RESPONSE_HEAD = 242  # bytes before nginx's body, if that has four digits in its length

REQUEST = np.dtype(
    [
        ("start", "f8"),
        ("pace", "f8"),  # from one piece to the next
        ("gives_up", "f8"),  # when, unless it has its answer; or its connection, if it expects no answer
        ("closes", "f8"),  # when, at the earliest
        ("flow", "i4"),
        ("listener", "i4"),  # the server on one host that it goes to
        ("size", "i4"),  # of the request, in bytes
        ("response", "i4"),  # bytes; 0 if the request is never finished
        ("pieces", "i4"),  # in which the request is written; 0 if nothing is
        ("resets", "?"),  # it ends with a reset
        ("half_open", "?"),  # it is only a SYN, which is sent as a frame and reaches the server's kernel
    ],
    align=True,
)

# What became of a request. One that is never finished stays PENDING, unless it is refused or never connects.
OUTCOMES = ("pending", "served", "refused", "timed_out", "error")
PENDING, SERVED, TURNED_AWAY, TIMED_OUT, ERROR = range(len(OUTCOMES))
RESULT = np.dtype([("time", "f8"), ("request", "i4"), ("outcome", "u1")], align=True)


def make_requests(flows: np.ndarray, in_turns: np.ndarray, patience: np.ndarray) -> np.ndarray:
    """A REQUEST for each of those TCP FLOWs, without its `flow` and `listener`. A flow `in_turns` sends a piece of
    its request in each turn."""
    requests, state, lasts = np.zeros(len(flows), REQUEST), flows["state"], flows["duration"]
    asked, answered = (flows[f"bytes_{way}"] - flows[f"packets_{way}"] * TCP_HEADERS for way in ("out", "back"))
    half_open = (state == HALF_OPEN) | (state == REFUSED)  # a server's port refuses nobody
    talks = ~half_open & ((asked > 0) | (answered > 0))
    finishes = talks & ((answered > 0) | (state != OPEN))
    requests["size"] = np.clip(asked * talks, finishes * LEAST_REQUEST, MOST_REQUEST)
    requests["response"] = finishes * np.clip(answered, RESPONSE_HEAD + 1, MOST_RESPONSE)
    turns = flows["packets_out"] - np.select([state == OPEN, state == RESET], [2, 3], 4)  # less handshake and close
    pieces = np.minimum(np.where(in_turns, np.maximum(turns, 1), 1), requests["size"])
    requests["pieces"], requests["pace"] = pieces, lasts / np.maximum(pieces, 1)
    requests["start"], requests["resets"], requests["half_open"] = flows["start"], state == RESET, half_open
    requests["gives_up"] = last_piece(requests) + patience
    left_to_server = (state == OPEN) & (lasts == 0)
    requests["closes"] = flows["start"] + np.where(left_to_server, IDLE_S + patience, lasts)
    return requests


def no_results(count: int) -> np.ndarray:
    """A RESULT for each of so many requests, all PENDING."""
    results = np.zeros(count, RESULT)
    results["request"] = np.arange(count)
    return results


def last_piece(requests: np.ndarray) -> np.ndarray:
    """When each would be complete if the network took no time. Latency counts from then."""
    return requests["start"] + requests["pace"] * np.maximum(requests["pieces"] - 1, 0)


def request_text(size: int, response: int) -> bytes:
    """Of that size. If no response is expected, it is the beginning of a longer request."""
    head = _HEAD % max(response - RESPONSE_HEAD - 1, 0)
    if not response:
        return head.ljust(size, b"0")[:size]
    return head.ljust(size - len(_END), b"0") + _END
