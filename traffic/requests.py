"""The connection that is assumed for a request in a web server's access log, which gives only its sizes."""

from typing import Any

import numpy as np

from traffic.flows import CLOSED, MTU, RESET, TCP, TCP_HEADERS

ACCESS_LOG = "access-log"  # the name of the format
LEAST_S, _BYTES_PER_S = 0.1, 1e6
_SEGMENT = MTU - TCP_HEADERS


def connection(request: Any, response: Any) -> dict[str, Any]:
    """Columns of FLOW, from bytes of payload: as NumPy arrays or as Polars expressions."""
    asking, answering = ((size + _SEGMENT - 1) // _SEGMENT for size in (request, response))
    # The client opens and closes with four packets, and acknowledges every second segment.
    out, back = 4 + asking + answering // 2, 2 + answering
    return {
        "duration": LEAST_S + response / _BYTES_PER_S,
        "packets_out": out,
        "packets_back": back,
        "bytes_out": request + out * TCP_HEADERS,
        "bytes_back": response + back * TCP_HEADERS,
    }


def payload(flows: np.ndarray, way: str) -> np.ndarray:
    return flows[f"bytes_{way}"] - TCP_HEADERS * flows[f"packets_{way}"].astype(np.int64)


def as_requests(flows: np.ndarray, logged: np.ndarray, rng: np.random.Generator) -> None:
    """Leave generated FLOWs that a web server would have logged only the size of their answer, and give them the
    request of a `logged` one. Otherwise what was assumed for the log would tell the two apart."""
    answered = (flows["proto"] == TCP) & np.isin(flows["state"], (CLOSED, RESET)) & (payload(flows, "back") > 0)
    rows = np.flatnonzero(answered & (flows["segment"] > 0))  # flows that take turns are no web requests
    like = logged[rng.integers(len(logged), size=len(rows))]
    for name, values in connection(payload(like, "out"), payload(flows[rows], "back")).items():
        flows[name][rows] = values
    flows["state"][rows] = CLOSED
