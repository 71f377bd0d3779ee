"""A stream's settings become flows. Benign and attack flows take this one path."""

from collections.abc import Sequence

import numpy as np

from traffic.flows import CLOSED, FLOW, HALF_OPEN, IN_TURNS, OPEN, REFUSED, RESET
from traffic.kinds import Kind, built_in, draw
from traffic.profiles import STEADY, Load
from traffic.servers.settings import Program
from traffic.settings import Stream

LATE_START_S = 3.0  # so that onsets do not line up with windows
_SAMPLE = 4000  # flows
_STATES = {"closed": CLOSED, "open": OPEN, "reset": RESET, "half_open": HALF_OPEN, "refused": REFUSED}


def spans(stream: Stream | Program, duration: float, rng: np.random.Generator) -> list[tuple[float, float]]:
    """(start, length) of each time that the stream is on. The last may run past the duration."""
    if stream.at is None and stream.every is None:
        return [(0.0, stream.length or duration)]
    starts = np.arange(stream.at or 0.0, duration, stream.every or duration)
    starts += rng.uniform(0, LATE_START_S, len(starts))
    return [(start, stream.length or duration - start) for start in starts.tolist() if start < duration]


def generate(
    stream: Stream,
    kind: Kind,
    clients: Sequence[int],
    targets: Sequence[int],
    span: tuple[float, float],
    duration: float,
    rng: np.random.Generator,
    load: Load = STEADY,
) -> np.ndarray:
    """FLOWs in order of start, with their shape and ends; the network decides the rest."""
    begin, length = span
    within = min(length, duration - begin)
    offsets = np.sort(rng.uniform(0, within, rng.poisson(peak_rate(stream, len(targets), load) * within)))
    shares = share_of_peak(stream, span, offsets, load, rng)
    offsets = offsets[rng.random(len(offsets)) < shares]  # thinning a Poisson process leaves one

    count = len(offsets)
    flows = np.zeros(count, FLOW)
    flows["start"], flows["proto"] = begin + offsets, kind.protocol
    aims = np.arange(count) % len(targets) if kind.in_order else rng.integers(len(targets), size=count)
    flows["target"] = np.array(targets)[aims]
    flows["client"] = pick_clients(clients, flows["target"], rng)
    if kind.port:
        flows["dport"] = stream.port or kind.fixed_port or rng.integers(1, 1024, count)
    _fill(flows, kind, stream.abandon, rng)
    return flows


def peak_rate(stream: Stream, targets: int, load: Load) -> float:
    return stream.flows_per_s(targets) * (1 + stream.swing) * load.factors.max()


def share_of_peak(
    stream: Stream, span: tuple[float, float], offsets: np.ndarray, load: Load, rng: np.random.Generator
) -> np.ndarray:
    """The stream's rate at those seconds into a span, as a share of its `peak_rate`."""
    phase = rng.uniform(0, 2 * np.pi)
    shares = (1 + stream.swing * np.sin(phase + 2 * np.pi * offsets / stream.swing_period)) / (1 + stream.swing)
    if stream.shape == "ramped":
        shares *= offsets / span[1]
    elif stream.shape == "pulsed":
        shares *= offsets % stream.pulse < stream.pulse * stream.duty
    if load is not STEADY:
        shares *= load.at(span[0] + offsets) / (load.factors.max() or 1)
    return shares


def pick_clients(clients: Sequence[int], targets: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One for each target, and never the target itself."""
    senders, picks = np.array(clients), rng.integers(len(clients), size=len(targets))
    return senders[(picks + (senders[picks] == targets)) % len(clients)]


def packets_per_flow(name: str, kind: Kind) -> float:
    """About how many, for estimates."""
    if name in built_in().packets and kind == built_in().kinds[name]:
        return built_in().packets[name]
    flows = np.zeros(_SAMPLE, FLOW)
    _fill(flows, kind, 0, np.random.default_rng(0))
    return float(flows["packets_out"].mean() + flows["packets_back"].mean())


def _fill(flows: np.ndarray, kind: Kind, abandon: float, rng: np.random.Generator) -> None:
    count, segment = len(flows), kind.segment
    seconds, request, response = (draw(amount, rng, count) for amount in (kind.lasts, kind.request, kind.response))
    request, response = np.floor(request), np.floor(response)
    echoed = kind.proto == "icmp" and kind.response is None
    response = request if echoed else response
    if kind.takes_turns:
        turns = [kind.turns[0], kind.turns[1] + 1] if isinstance(kind.turns, list) else kind.turns  # then rounded down
        out = np.floor(np.maximum(draw(turns, rng, count), 1) + (kind.turn_rate or 0) * seconds)
        always_answered = echoed or kind.proto == "tcp"  # TCP acknowledges even when it has nothing to say
        back = out * np.maximum(np.ceil(response / segment), always_answered)
        request, response = request * out, response * out
        flows["state"][(out > 1) & (back > 0)] = IN_TURNS
    else:
        sent, answered = np.ceil(request / segment), np.ceil(response / segment)
        out, back = sent + answered // 2, answered + sent // 2  # one acknowledgement for every two segments
        flows["segment"] = segment
    if kind.ends:
        state = rng.choice([_STATES[name] for name in kind.ends], count, p=list(kind.ends.values()))
        silent = rng.random(count) < abandon
        state[silent] = OPEN
        talks = ~silent & (state != HALF_OPEN) & (state != REFUSED)
        seconds, request, response = seconds * talks, request * talks, response * talks
        established = (state != HALF_OPEN) & (state != REFUSED)
        out = out * talks + 1 + established + 2 * (state == CLOSED) + (state == RESET)
        back = back * talks + 1 + (state == CLOSED)
        flows["state"] = state
    flows["duration"], flows["packets_out"], flows["packets_back"] = seconds, out, back
    flows["bytes_out"], flows["bytes_back"] = request + out * kind.headers, response + back * kind.headers
