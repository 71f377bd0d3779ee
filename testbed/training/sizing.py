"""What detectors learn from, and how much of it: decided before any traffic is made."""

import math
from dataclasses import replace

import numpy as np

from notation import SettingError
from testbed.config.scenario import Scenario, open_scenario, validate
from testbed.plan.seeds import Purpose
from testbed.plan.site import ResolvedStream, Site, make_site
from traffic.kinds import built_in

EPISODE_WINDOWS = 400
TRAIN_WINDOWS, TRAIN_HOST_WINDOWS = 32_000, 400_000
CALIBRATION_ALERTS = 26, 4  # budgeted alerts' worth of attack-free time: wanted, and the least on a large site
PACKETS = 100e6  # for each purpose, as far as the figures above allow
MOST_PACKETS, MOST_HOST_WINDOWS = 2e9, 10e6
ATTACKED_SHARE = 0.25  # of the validation data, at its end; all before it is free of attacks
_QUIET_SHARE = 0.85  # of the validation data, with the time between those attacks
_MOST_FLOWS = 500_000  # in a validation episode, to bound the memory


def episode_shape(site: Site, purpose: Purpose) -> tuple[int, int]:
    """How many episodes, and how many windows in each."""
    if site.source.finite:
        length = round(site.source.seconds(purpose) / site.window)
        # Under generated attacks the same background can be learnt from more than once.
        repeats = min(16, math.ceil(TRAIN_WINDOWS / length)) if site.attacks and purpose == Purpose.TRAIN else 1
        return repeats, length
    affordable = min(PACKETS / packets_per_window(site), 4 * TRAIN_HOST_WINDOWS / len(site.agents))
    if purpose == Purpose.TRAIN:
        windows = min(TRAIN_WINDOWS, TRAIN_HOST_WINDOWS / len(site.agents), affordable)
    else:
        wanted, least = (_windows_worth(site, alerts) for alerts in CALIBRATION_ALERTS)
        windows = max(min(wanted, affordable), least if can_calibrate(site) else 0)
    length = EPISODE_WINDOWS if _within_limits(site, 4 * EPISODE_WINDOWS) else EPISODE_WINDOWS // 4
    if not _within_limits(site, length):
        problem = f"learning from even {length} windows of this site is over the limit of {MOST_PACKETS:,.0f} packets"
        raise SettingError("traffic", f"{problem}; lower the rates, or shorten `detectors.window`")
    count = math.ceil(windows / length)
    if purpose == Purpose.TRAIN or count == 1:
        return count, length
    # Validation episodes are long, so that long flows and slow swings are as in a run. Two keep two cores busy.
    flows = windows * site.window * sum(stream.flows_per_s * stream.duty(86400) for stream in site.benign)
    longer = min(2 * math.ceil(flows / _MOST_FLOWS / 2) or 2, count)
    return longer, math.ceil(count / longer) * length


def can_be_busier(site: Site, copies: float) -> bool:
    """Whether it replays a log, of which so many more copies can be afforded. A capture is sent only as recorded."""
    if not site.source.finite or len(site.source.arrays()) > 1:
        return False
    return (1 + copies) * site.source.count(Purpose.CALIBRATE, site.source.seconds(Purpose.CALIBRATE))[1] <= PACKETS


def can_calibrate(site: Site) -> bool:
    """False if the budget allows so few alerts that simulating some of them would take too long."""
    return site.source.finite or _within_limits(site, _windows_worth(site, CALIBRATION_ALERTS[1]))


def _windows_worth(site: Site, alerts: int) -> float:
    return alerts / site.scenario.detectors.false_alerts / site.window / _QUIET_SHARE


def _within_limits(site: Site, windows: float) -> bool:
    return windows * packets_per_window(site) <= MOST_PACKETS and windows * len(site.agents) <= MOST_HOST_WINDOWS


def packets_per_window(site: Site) -> float:
    benign = sum(stream.packets_per_s * stream.duty(86400) for stream in site.benign)
    recorded = site.recorded()[1] / site.duration
    return site.window * (
        1.2 * benign + recorded + 0.3 * max((r.packets_per_s for r in training_attacks(site)), default=0)
    )


def training_attacks(site: Site) -> list[ResolvedStream]:
    """The attacks to learn from. A scenario that has none is taught every built-in one, along its first stream."""
    if site.attacks or site.source.finite:
        return site.attacks
    stream = site.benign[0]
    plain = {
        "rate": stream.flows_per_s / 4,
        "rate_per_target": None,
        "length": None,
        "swing": 0,
        "abandon": 0,
        "port": None,
        "spoof": False,
        "profile": None,
    }
    return [
        replace(
            stream,
            name=f"attacks.{name}",
            settings=stream.settings.model_copy(update=plain | {"kind": name}),
            kind=built_in().kinds[name],
            sessions=None,
            profile=None,
        )
        for name in built_in().attacks
    ]


def _traffic(scenario: Scenario) -> tuple:
    streams = scenario.kinds, scenario.traffic, scenario.attacks
    return scenario.topology, scenario.servers, streams, scenario.detectors.hosts


def _one_copy(site: Site) -> Site:
    """Copies of a subnet that all get the same traffic teach no more than one does, at many times the cost."""
    scenario, subnets = site.scenario, site.scenario.topology.subnets
    alike = not site.source.finite and all(stream.settings.rate_per_target for stream in site.benign + site.attacks)
    by_name = any(
        not c.entry or c.entry.knows_hosts or getattr(c.options(), "policy", "shared") != "shared"
        for c in scenario.detectors.run
    )
    alike &= all(np.ptp(site.plan.subnet[site.agents[members]]) == 0 for members in site.peer_groups)
    if by_name or not alike or all(subnet.copies == 1 for subnet in subnets.values()):
        return site
    single = {name: subnet.model_copy(update={"copies": 1}) for name, subnet in subnets.items()}
    topology = scenario.topology.model_copy(update={"subnets": single})
    try:
        return make_site(scenario.model_copy(update={"topology": topology, "faults": []}))
    except SettingError:  # the scenario names a host of a later copy, so they do differ
        return site


def training_site(site: Site) -> Site:
    detectors = site.scenario.detectors
    if not detectors.training.scenario:
        return _one_copy(site)
    written = open_scenario(detectors.training.scenario)
    other = validate(written)
    if _traffic(other) == _traffic(site.scenario):
        return site
    training = detectors.training.model_copy(update={"attacks": other.detectors.training.attacks})
    same = detectors.model_copy(update={"hosts": other.detectors.hosts, "training": training})
    with written.locating():
        return make_site(other.model_copy(update={"detectors": same, "gossip": site.scenario.gossip})).foreseen
