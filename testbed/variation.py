"""Training and validation episodes: variations of a scenario, or the leading parts of its recording.

The run's own seed, duration, faults and slowdown play no part here.
"""

import math
from dataclasses import replace

import numpy as np

from notation import SettingError
from testbed.site import Route, Site
from testbed.workload import TRAIN, Burst, Dice, Workload, build
from traffic.kinds import ATTACKS, KINDS

EPISODE_WINDOWS = 400
TRAIN_WINDOWS, TRAIN_HOST_WINDOWS = 32_000, 400_000
CALIBRATION_ALERTS = 20, 4  # budgeted alerts' worth of attack-free time: wanted, and the least on a large site
PACKETS = 100e6  # for each purpose, as far as the figures above allow
MOST_PACKETS, MOST_HOST_WINDOWS = 3e9, 30e6
_QUIET_SHARE = 0.75  # of a validation episode


def episode_shape(site: Site, purpose: int) -> tuple[int, int]:
    """How many episodes, and how many windows in each."""
    if playlist := site.playlist:
        windows = round(
            (playlist.validation if purpose == TRAIN else playlist.test - playlist.validation) / site.window
        )
        # Under generated attacks the same background can be learnt from more than once.
        repeats = min(16, math.ceil(TRAIN_WINDOWS / windows)) if site.attacks and purpose == TRAIN else 1
        return repeats, windows
    affordable = PACKETS / packets_per_window(site)
    if purpose == TRAIN:
        windows = max(min(TRAIN_WINDOWS, TRAIN_HOST_WINDOWS / len(site.agents), affordable), EPISODE_WINDOWS)
    else:
        wanted, least = (
            n / site.scenario.detectors.false_alerts / site.window / _QUIET_SHARE for n in CALIBRATION_ALERTS
        )
        windows = max(min(wanted, affordable, 4 * TRAIN_HOST_WINDOWS / len(site.agents)), least, EPISODE_WINDOWS)
    if windows * packets_per_window(site) > MOST_PACKETS or windows * len(site.agents) > MOST_HOST_WINDOWS:
        hours = windows * site.window / 3600
        problem = f"calibrating to it would take {hours:,.0f} simulated hours of this traffic, which is over the limit"
        raise SettingError("detectors.false_alerts", f"{problem}; allow more false alerts, or lower the rates")
    return math.ceil(windows / EPISODE_WINDOWS), EPISODE_WINDOWS


def packets_per_window(site: Site) -> float:
    def rate(route: Route) -> float:
        return route.flows_per_s * KINDS[route.stream.kind].packets

    benign = sum(rate(route) * route.duty(86400) for route in site.benign)
    return site.window * (1.2 * benign + 0.3 * max(map(rate, repertoire(site)), default=0))


def repertoire(site: Site) -> list[Route]:
    """The attacks to learn from. A scenario that has none is taught every kind, along its first stream."""
    if site.attacks or site.playlist:
        return site.attacks
    route = site.benign[0]
    plain = {
        "rate": route.flows_per_s / 4,
        "rate_per_target": None,
        "length": None,
        "swing": 0,
        "abandon": 0,
        "port": None,
    }
    return [
        replace(route, name=f"attacks.{kind}", stream=route.stream.model_copy(update=plain | {"kind": kind}))
        for kind in ATTACKS
    ]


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

    attacks = repertoire(site)
    rest = (15, 65) if purpose == TRAIN else (100, 300)  # windows between attacks
    start = rng.uniform(0, sum(rest) / 2) * window
    while attacks and start < duration:
        route = attacks[rng.integers(len(attacks))]
        length = np.clip(route.stream.length or np.inf, 8 * window, 25 * window) * _between(rng, 0.6, 1.6)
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
    if len(hosts) > 1 and (draw := rng.random()) < 0.35:
        count = 1 if draw < 0.25 else int(rng.integers(1, len(hosts)))
        route = replace(route, targets=rng.choice(hosts, count, replace=False).tolist())
        share = count / len(hosts)
        rate *= share if route.stream.rate_per_target else _between(rng, share**0.5, 1)
    shape = route.stream.shape if rng.random() < 0.85 else str(rng.choice(["steady", "ramped", "pulsed"]))
    return _at_rate(route, rate, shape=shape)


def _at_rate(route: Route, rate: float, **changes: str) -> Route:
    return replace(route, stream=route.stream.model_copy(update={"rate": rate, "rate_per_target": None, **changes}))


def _between(rng: np.random.Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))
