"""A stream's settings become flows. Benign and attack flows take this one path."""

from collections.abc import Sequence

import numpy as np

from traffic.flows import CLOSED, FLOW, HALF_OPEN, OPEN, OTHER_HEADERS, REFUSED, RESET, TCP, TCP_HEADERS, UDP
from traffic.kinds import KINDS, MSS, Kind
from traffic.settings import Stream

LATE_START_S = 3.0  # so that onsets do not line up with windows


def spans(stream: Stream, duration: float, rng: np.random.Generator) -> list[tuple[float, float]]:
    """(start, length) of each time that the stream is on. The last may run past the duration."""
    if stream.at is None and stream.every is None:
        return [(0.0, stream.length or duration)]
    starts = np.arange(stream.at or 0.0, duration, stream.every or duration)
    starts += rng.uniform(0, LATE_START_S, len(starts))
    return [(start, stream.length or duration - start) for start in starts.tolist() if start < duration]


def generate(
    stream: Stream,
    clients: Sequence[int],
    targets: Sequence[int],
    span: tuple[float, float],
    duration: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """FLOWs in order of start, with their shape and ends; the network decides the rest."""
    kind, (begin, length) = KINDS[stream.kind], span
    within = min(length, duration - begin)
    peak = stream.flows_per_s(len(targets)) * (1 + stream.swing)
    offsets = np.sort(rng.uniform(0, within, rng.poisson(peak * within)))
    phase = rng.uniform(0, 2 * np.pi)
    level = (1 + stream.swing * np.sin(phase + 2 * np.pi * offsets / stream.swing_period)) / (1 + stream.swing)
    if stream.shape == "ramped":
        level *= offsets / length
    elif stream.shape == "pulsed":
        level *= offsets % stream.pulse < stream.pulse / 2
    offsets = offsets[rng.random(len(offsets)) < level]  # thinning a Poisson process leaves one

    count = len(offsets)
    flows = np.zeros(count, FLOW)
    flows["start"], flows["proto"] = begin + offsets, kind.proto
    aims = np.arange(count) % len(targets) if kind.in_order else rng.integers(len(targets), size=count)
    flows["target"] = np.array(targets)[aims]
    senders, picks = np.array(clients), rng.integers(len(clients), size=count)
    flows["client"] = senders[(picks + (senders[picks] == flows["target"])) % len(clients)]  # never itself
    if kind.proto in (TCP, UDP):
        flows["dport"] = stream.port or kind.port or rng.integers(1, 1024, count)
    _fill(flows, kind, stream.abandon, rng)
    return flows


def _fill(flows: np.ndarray, kind: Kind, abandon: float, rng: np.random.Generator) -> None:
    count = len(flows)
    seconds, request, response = (
        np.broadcast_to(draw(rng, count), count) for draw in (kind.seconds, kind.request, kind.response)
    )
    if kind.turns:
        out = np.floor(kind.turns(rng, count) + kind.turns_per_s * seconds)
        back = out * ((response > 0) | (kind.proto == TCP))  # TCP acknowledges even when it has no answer
        request, response = np.floor(request) * out, np.floor(response) * out
    else:
        back = np.ceil(np.floor(response) / MSS)
        out = (request > 0) + back // 2  # one acknowledgement for every two segments
        flows["segment"] = MSS
    if kind.states:
        state = rng.choice(list(kind.states), count, p=list(kind.states.values()))
        silent = rng.random(count) < abandon
        state[silent] = OPEN
        talks = ~silent & (state != HALF_OPEN) & (state != REFUSED)
        seconds, request, response = seconds * talks, request * talks, response * talks
        established = (state != HALF_OPEN) & (state != REFUSED)
        out = out * talks + 1 + established + 2 * (state == CLOSED) + (state == RESET)
        back = back * talks + 1 + (state == CLOSED)
        flows["state"] = state
    headers = TCP_HEADERS if kind.proto == TCP else OTHER_HEADERS
    flows["duration"], flows["packets_out"], flows["packets_back"] = seconds, out, back
    flows["bytes_out"], flows["bytes_back"] = request + out * headers, response + back * headers
