"""Training and validation episodes: variations of a scenario, or the leading parts of its recording.

The run's own seed, duration, faults and slowdown play no part here.
"""

import math
from dataclasses import replace

import numpy as np

from testbed.site import Route, Site
from testbed.syllabus import TRAIN, can_calibrate, episode_shape, repertoire
from testbed.workload import Burst, Dice, Workload, build


def make_episode(site: Site, purpose: int, number: int) -> Workload:
    dice = Dice(purpose, site.scenario.detectors.training.seed, number)
    rng, window = dice("variation"), site.window
    duration = episode_shape(site, purpose)[1] * window
    bursts = [Burst(route, span, False) for route in site.benign for span in _benign_spans(route, duration, rng)]
    steady = [route for route in site.benign if route.stream.at is None and route.stream.length is None]
    for _ in range(rng.poisson(1.5) if steady and purpose == TRAIN else 0):  # surges: busy is not attacked
        route = steady[rng.integers(len(steady))]
        span = rng.uniform(0, duration), rng.uniform(4, 40) * window
        bursts.append(Burst(_at_rate(route, route.flows_per_s * _between(rng, 0.3, 4)), span, False))

    attacks = repertoire(site) if purpose == TRAIN or can_calibrate(site) else []  # then every window counts
    rest = (15, 65) if purpose == TRAIN else (100, 300)  # windows between attacks
    start = rng.uniform(0, sum(rest) / 2) * window
    while attacks and start < duration:
        route = attacks[rng.integers(len(attacks))]
        # Exponential, so that how long an attack has lasted says nothing of when it will end.
        length = (5 + rng.exponential(np.clip((route.stream.length or np.inf) / window - 5, 5, 25))) * window
        bursts.append(Burst(_vary(site, route, rng), (start, length), True))
        start += length + rng.uniform(*rest) * window
    recorded_from = site.playlist.validation if site.playlist and purpose != TRAIN else 0.0
    return build(site, bursts, recorded_from, duration, dice)


def _benign_spans(route: Route, duration: float, rng: np.random.Generator) -> list[tuple[float, float]]:
    """The stream's own rhythm from a random moment; what happens once, happens once in each episode."""
    stream = route.stream
    if stream.every:
        starts = np.arange(-rng.uniform(0, stream.every), duration, stream.every).tolist()
        return [(max(s, 0), length) for s in starts if (length := (stream.length or 0) + min(s, 0)) > 0]
    start = rng.uniform(0, duration) if stream.at else 0.0
    return [(start, stream.length or duration - start)]


def _vary(site: Site, route: Route, rng: np.random.Generator) -> Route:
    """Another rate, and sometimes another shape, or fewer targets."""
    rate = route.flows_per_s * (_between(rng, 0.5, 2.5) if rng.random() < 0.92 else _between(rng, 2.5, 12))
    hosts = [host for host in site.plan.servers(route.targets) if [host] != route.clients]
    if len(hosts) > 1 and (draw := rng.random()) < 0.41:
        count = 1 if draw < 0.33 else int(rng.integers(1, len(hosts)))
        route = replace(route, targets=rng.choice(hosts, count, replace=False).tolist())
        share = count / len(hosts)
        rate *= share if route.stream.rate_per_target else _between(rng, share**0.5, 1)
    shape = route.stream.shape if rng.random() < 0.85 else str(rng.choice(["steady", "ramped", "pulsed"]))
    return _at_rate(route, rate, shape=shape)


def _at_rate(route: Route, rate: float, **changes: str) -> Route:
    return replace(route, stream=route.stream.model_copy(update={"rate": rate, "rate_per_target": None, **changes}))


def _between(rng: np.random.Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))
