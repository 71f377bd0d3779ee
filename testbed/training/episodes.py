"""Training and validation episodes: variations of a scenario, or the leading parts of its recording.

The run's own seed, duration, faults and slowdown play no part here.
"""

import math
from dataclasses import replace

import numpy as np

from notation import SettingError
from testbed.plan.seeds import Purpose, RandomStreams
from testbed.plan.site import ResolvedStream, Site
from testbed.plan.source import Source
from testbed.plan.workload import Burst, Workload, build
from testbed.training.sizing import (
    ATTACKED_SHARE,
    EPISODE_WINDOWS,
    can_be_busier,
    can_calibrate,
    episode_shape,
    training_attacks,
)
from traffic.flows import BENIGN, FLOW

# Lengths are in windows. Attacks and the rests between them have a least length plus an exponential one, so that
# how long either has lasted says nothing of when it will end.
_LEAST_ATTACK, _MEAN_EXTRA_ATTACK = 5, (5, 25)  # the latter follows the scenario's `for`, within these bounds
_TRAINING_REST, _VALIDATION_REST = (12, 28), (20, 40)  # the least, and the mean of the remainder
_SURGES, _SURGE_LENGTH, _SURGE_RATE = 1.5, (4, 40), (0.3, 4)  # in each training episode; rates multiply the stream's
_USUAL_RATE, _HIGH_RATE, _HIGH_RATE_SHARE = (0.5, 2.5), (2.5, 12), 0.08  # these multiply the attack's
_COPIES = 0, 1, 3  # in turn, of a log's benign flows on top of it, to teach that busy is not attacked
_ONE_TARGET_SHARE, _SOME_TARGETS_SHARE, _OTHER_SHAPE_SHARE = 0.33, 0.08, 0.15


def make_episode(site: Site, purpose: Purpose, number: int, other_attackers: bool = False) -> Workload:
    """`other_attackers` is for detectors that see addresses."""
    randomness = RandomStreams(purpose, site.scenario.detectors.training.seed, number)
    rng, (count, windows) = randomness("variation"), episode_shape(site, purpose)
    duration = windows * site.window
    stretch = duration if site.source.finite else min(EPISODE_WINDOWS * site.window, duration)
    bursts = [
        Burst(stream, span, False) for stream in site.benign for span in own_rhythm(stream, duration, stretch, rng)
    ]
    if purpose == Purpose.TRAIN:
        bursts += _surges(site, duration, rng) + _attacks(site, 0, duration, _TRAINING_REST, rng)
    elif purpose == Purpose.VALIDATE and can_calibrate(site):  # otherwise every window is needed for the threshold
        first_attacked = count * windows - max(ATTACKED_SHARE * count * windows, EPISODE_WINDOWS)
        bursts += _attacks(
            site, max(first_attacked - number * windows, 0) * site.window, duration, _VALIDATION_REST, rng
        )
    if other_attackers:
        rng = randomness("attackers")
        bursts = [replace(b, stream=_from_others(site, b.stream, rng)) if b.attack else b for b in bursts]
    copies = _COPIES[number % len(_COPIES)] if purpose == Purpose.TRAIN else 0
    if copies and can_be_busier(site, count * (1 + np.mean(_COPIES)) - 1):
        site = busier(site, purpose, copies, rng)
    return build(site, bursts, duration, randomness)


def busier(site: Site, purpose: Purpose, copies: int, rng: np.random.Generator) -> Site:
    return replace(site, source=_Busier(site.source, rng.uniform(0, site.source.seconds(purpose), copies)))


class _Busier(Source):
    """A log with copies of its benign flows on top, moved round in time."""

    finite = True

    def __init__(self, log: Source, shifts: np.ndarray) -> None:
        self._log, self._shifts, self.categories, self.format = log, shifts, log.categories, log.format
        self.labelled = log.labelled

    def seconds(self, purpose: Purpose) -> float:
        return self._log.seconds(purpose)

    def arrays(self) -> list[np.ndarray]:
        return self._log.arrays()

    def part(self, purpose: Purpose, length: float) -> tuple[np.ndarray, np.ndarray | None]:
        flows = self._log.part(purpose, length)[0]
        copies = [flows[flows["attack"] <= BENIGN] for _ in self._shifts]
        for copy, shift in zip(copies, self._shifts, strict=True):
            copy["start"] = (copy["start"] + shift) % length
        return np.concatenate([part.view(np.uint8) for part in (flows, *copies)]).view(FLOW), None

    def cut_time(self, purpose: Purpose, length: float, window: float) -> dict[int, float]:
        return self._log.cut_time(purpose, length, window)


def _from_others(site: Site, stream: ResolvedStream, rng: np.random.Generator) -> ResolvedStream:
    """The attack from as many hosts, drawn from those that send benign traffic, so that no address marks an attacker.
    The scenario's own attackers make up the number if those are too few."""
    senders = {host for other in site.benign for host in other.clients} - {*site.plan.servers(stream.targets)}
    able = [host for host in sorted(senders) if _reaches(site, host, stream.targets)]
    drawn = [*rng.permutation(able).tolist(), *rng.permutation([c for c in stream.clients if c not in able]).tolist()]
    return replace(stream, clients=drawn[: len(stream.clients)])


def _reaches(site: Site, host: int, targets: list[int]) -> bool:
    try:
        site.plan.check_reach([host], targets, "")
    except SettingError:
        return False
    return True


def own_rhythm(
    stream: ResolvedStream, duration: float, stretch: float, rng: np.random.Generator
) -> list[tuple[float, float]]:
    """The stream's own rhythm from a random moment. What happens once in the scenario happens once in each stretch."""
    settings = stream.settings
    if settings.every:
        starts = np.arange(-rng.uniform(0, settings.every), duration, settings.every).tolist()
        return [(max(s, 0), length) for s in starts if (length := (settings.length or 0) + min(s, 0)) > 0]
    if not settings.at and not settings.length:
        return [(0.0, duration)]
    spans = []
    for first in (np.arange(round(duration / stretch)) * stretch).tolist():
        offset = rng.uniform(0, stretch) if settings.at else 0.0
        spans.append((first + offset, min(settings.length or stretch, stretch - offset)))
    return spans


def _surges(site: Site, duration: float, rng: np.random.Generator) -> list[Burst]:
    """More of a steady benign stream for a while, to teach that busy is not attacked."""
    steady, bursts = (
        [stream for stream in site.benign if stream.settings.at is None and stream.settings.length is None],
        [],
    )
    for _ in range(rng.poisson(_SURGES) if steady else 0):
        stream = steady[rng.integers(len(steady))]
        span = rng.uniform(0, duration), rng.uniform(*_SURGE_LENGTH) * site.window
        bursts.append(Burst(at_rate(stream, stream.flows_per_s * between(rng, *_SURGE_RATE)), span, False))
    return bursts


def _attacks(site: Site, start: float, end: float, rest: tuple[int, int], rng: np.random.Generator) -> list[Burst]:
    attacks, bursts = training_attacks(site), []
    start += rng.uniform(0, sum(rest)) * site.window
    while attacks and start < end:
        stream = attacks[rng.integers(len(attacks))]
        extra = np.clip((stream.settings.length or np.inf) / site.window - _LEAST_ATTACK, *_MEAN_EXTRA_ATTACK)
        length = (_LEAST_ATTACK + rng.exponential(extra)) * site.window
        bursts.append(Burst(_vary(site, stream, rng), (start, length), True))
        start += length + (rest[0] + rng.exponential(rest[1])) * site.window
    return bursts


def _vary(site: Site, stream: ResolvedStream, rng: np.random.Generator) -> ResolvedStream:
    """Another rate, and sometimes another shape, or fewer targets."""
    rate = stream.flows_per_s * between(rng, *(_HIGH_RATE if rng.random() < _HIGH_RATE_SHARE else _USUAL_RATE))
    hosts = [host for host in site.plan.servers(stream.targets) if [host] != stream.clients]
    changes: dict[str, object] = {}
    if len(hosts) > 1 and (draw := rng.random()) < _ONE_TARGET_SHARE + _SOME_TARGETS_SHARE:
        count = 1 if draw < _ONE_TARGET_SHARE else int(rng.integers(1, len(hosts)))
        chosen = rng.choice(hosts, count, replace=False).tolist()
        # Aimed straight at a backend, the attack keeps the port that it had through the balancer.
        target = next(target for target in stream.targets if chosen[0] in site.plan.servers([target]))
        changes["port"] = int(site.ports(stream, attack=True)[target]) or None
        stream, share = replace(stream, targets=chosen), count / len(hosts)
        rate *= share if stream.settings.rate_per_target else between(rng, share**0.5, 1)
    if rng.random() < _OTHER_SHAPE_SHARE:
        changes["shape"] = str(rng.choice(["steady", "ramped", "pulsed"]))
    return at_rate(stream, rate, **changes)


def at_rate(stream: ResolvedStream, rate: float, **changes: object) -> ResolvedStream:
    return replace(
        stream, settings=stream.settings.model_copy(update={"rate": rate, "rate_per_target": None, **changes})
    )


def between(rng: np.random.Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))
