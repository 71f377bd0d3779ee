"""What detectors learn from, and how much of it: decided before any traffic is made."""

import math
from dataclasses import replace

from notation import SettingError
from testbed.scenario import Scenario, open_scenario, validate
from testbed.site import Route, Site, make_site
from traffic.kinds import ATTACKS

RUN, TRAIN, VALIDATE = range(3)  # purposes, which never share a random stream
EPISODE_WINDOWS = 400
TRAIN_WINDOWS, TRAIN_HOST_WINDOWS = 32_000, 400_000
CALIBRATION_ALERTS = 20, 4  # budgeted alerts' worth of attack-free time: wanted, and the least on a large site
PACKETS = 100e6  # for each purpose, as far as the figures above allow
MOST_PACKETS, MOST_HOST_WINDOWS = 3e9, 30e6
_QUIET_SHARE = 0.75  # of a validation episode


def episode_shape(site: Site, purpose: int) -> tuple[int, int]:
    """How many episodes, and how many windows in each."""
    if playlist := site.playlist:
        length = round((playlist.validation if purpose == TRAIN else playlist.test - playlist.validation) / site.window)
        # Under generated attacks the same background can be learnt from more than once.
        repeats = min(16, math.ceil(TRAIN_WINDOWS / length)) if site.attacks and purpose == TRAIN else 1
        return repeats, length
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
    benign = sum(route.packets_per_s * route.duty(86400) for route in site.benign)
    recorded = site.recorded()[1] / site.duration
    return site.window * (1.2 * benign + recorded + 0.3 * max((r.packets_per_s for r in repertoire(site)), default=0))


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


def _traffic(scenario: Scenario) -> tuple:
    return scenario.topology, scenario.traffic, scenario.attacks, scenario.detectors.hosts


def training_site(site: Site) -> Site:
    detectors = site.scenario.detectors
    if not detectors.training.scenario:
        return site
    written = open_scenario(detectors.training.scenario)
    other = validate(written)
    if _traffic(other) == _traffic(site.scenario):
        return site
    same = detectors.model_copy(update={"hosts": other.detectors.hosts})
    with written.locating():
        return make_site(other.model_copy(update={"detectors": same, "gossip": site.scenario.gossip}))
