"""Training and validation episodes: variations of a scenario, or the leading parts of its recording.

The run's own seed, duration, faults and slowdown play no part here.
"""

import math
from dataclasses import replace

import numpy as np

from testbed.seeds import Dice, Purpose
from testbed.site import Route, Site
from testbed.syllabus import ATTACKED_SHARE, EPISODE_WINDOWS, can_calibrate, episode_shape, repertoire
from testbed.workload import Burst, Workload, build

# Lengths are in windows. Attacks and the rests between them have a least length plus an exponential one, so that
# how long either has lasted says nothing of when it will end.
_LEAST_ATTACK, _MEAN_EXTRA_ATTACK = 5, (5, 25)  # the latter follows the scenario's `for`, within these bounds
_TRAINING_REST, _VALIDATION_REST = (12, 28), (20, 40)  # the least, and the mean of the remainder
_SURGES, _SURGE_LENGTH, _SURGE_RATE = 1.5, (4, 40), (0.3, 4)  # in each training episode; rates multiply the stream's
_USUAL_RATE, _HIGH_RATE, _HIGH_RATE_SHARE = (0.5, 2.5), (2.5, 12), 0.08  # these multiply the attack's
_ONE_TARGET_SHARE, _SOME_TARGETS_SHARE, _OTHER_SHAPE_SHARE = 0.33, 0.08, 0.15


def make_episode(site: Site, purpose: Purpose, number: int) -> Workload:
    dice = Dice(purpose, site.scenario.detectors.training.seed, number)
    rng, (count, windows) = dice("variation"), episode_shape(site, purpose)
    duration = windows * site.window
    stretch = duration if site.source.finite else min(EPISODE_WINDOWS * site.window, duration)
    bursts = [Burst(route, span, False) for route in site.benign for span in _spans(route, duration, stretch, rng)]
    if purpose == Purpose.TRAIN:
        bursts += _surges(site, duration, rng) + _attacks(site, 0, duration, _TRAINING_REST, rng)
    elif can_calibrate(site):  # otherwise every window is needed for the threshold
        first_attacked = count * windows - max(ATTACKED_SHARE * count * windows, EPISODE_WINDOWS)
        bursts += _attacks(
            site, max(first_attacked - number * windows, 0) * site.window, duration, _VALIDATION_REST, rng
        )
    return build(site, bursts, duration, dice)


def _spans(route: Route, duration: float, stretch: float, rng: np.random.Generator) -> list[tuple[float, float]]:
    """The stream's own rhythm from a random moment. What happens once in the scenario happens once in each stretch."""
    stream = route.stream
    if stream.every:
        starts = np.arange(-rng.uniform(0, stream.every), duration, stream.every).tolist()
        return [(max(s, 0), length) for s in starts if (length := (stream.length or 0) + min(s, 0)) > 0]
    if not stream.at and not stream.length:
        return [(0.0, duration)]
    spans = []
    for first in (np.arange(round(duration / stretch)) * stretch).tolist():
        offset = rng.uniform(0, stretch) if stream.at else 0.0
        spans.append((first + offset, min(stream.length or stretch, stretch - offset)))
    return spans


def _surges(site: Site, duration: float, rng: np.random.Generator) -> list[Burst]:
    """More of a steady benign stream for a while, to teach that busy is not attacked."""
    steady, bursts = [route for route in site.benign if route.stream.at is None and route.stream.length is None], []
    for _ in range(rng.poisson(_SURGES) if steady else 0):
        route = steady[rng.integers(len(steady))]
        span = rng.uniform(0, duration), rng.uniform(*_SURGE_LENGTH) * site.window
        bursts.append(Burst(_at_rate(route, route.flows_per_s * _between(rng, *_SURGE_RATE)), span, False))
    return bursts


def _attacks(site: Site, start: float, end: float, rest: tuple[int, int], rng: np.random.Generator) -> list[Burst]:
    attacks, bursts = repertoire(site), []
    start += rng.uniform(0, sum(rest)) * site.window
    while attacks and start < end:
        route = attacks[rng.integers(len(attacks))]
        extra = np.clip((route.stream.length or np.inf) / site.window - _LEAST_ATTACK, *_MEAN_EXTRA_ATTACK)
        length = (_LEAST_ATTACK + rng.exponential(extra)) * site.window
        bursts.append(Burst(_vary(site, route, rng), (start, length), True))
        start += length + (rest[0] + rng.exponential(rest[1])) * site.window
    return bursts


def _vary(site: Site, route: Route, rng: np.random.Generator) -> Route:
    """Another rate, and sometimes another shape, or fewer targets."""
    rate = route.flows_per_s * _between(rng, *(_HIGH_RATE if rng.random() < _HIGH_RATE_SHARE else _USUAL_RATE))
    hosts = [host for host in site.plan.servers(route.targets) if [host] != route.clients]
    changes: dict[str, object] = {}
    if len(hosts) > 1 and (draw := rng.random()) < _ONE_TARGET_SHARE + _SOME_TARGETS_SHARE:
        count = 1 if draw < _ONE_TARGET_SHARE else int(rng.integers(1, len(hosts)))
        chosen = rng.choice(hosts, count, replace=False).tolist()
        # Aimed straight at a backend, the attack keeps the port that it had through the balancer.
        target = next(target for target in route.targets if chosen[0] in site.plan.servers([target]))
        changes["port"] = int(site.ports(route, attack=True)[target]) or None
        route, share = replace(route, targets=chosen), count / len(hosts)
        rate *= share if route.stream.rate_per_target else _between(rng, share**0.5, 1)
    if rng.random() < _OTHER_SHAPE_SHARE:
        changes["shape"] = str(rng.choice(["steady", "ramped", "pulsed"]))
    return _at_rate(route, rate, **changes)


def _at_rate(route: Route, rate: float, **changes: object) -> Route:
    return replace(route, stream=route.stream.model_copy(update={"rate": rate, "rate_per_target": None, **changes}))


def _between(rng: np.random.Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))
