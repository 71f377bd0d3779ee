"""Calibrating Suricata's rate rules to the false-alert budget, on pcaps of simulated traffic.

Suricata logs every packet that a rule would count. The counts of all thresholds follow from that one pass.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numba import njit

from detector.outside.alerts import THRESHOLD
from detector.outside.suricata import RULES_FILE, Rules
from detector.settings import Choice
from testbed.engine.models import Calibration, Model
from testbed.engine.observation import observe
from testbed.engine.outside import stand_in
from testbed.engine.simulate.suricata import batches, inspect
from testbed.plan.seeds import RandomStreams
from testbed.plan.truth import Truth
from testbed.system import cache
from testbed.system.installed import find_program
from testbed.training.calibration import calibrate
from testbed.training.data_set import DataSet
from testbed.training.episodes import make_episode
from testbed.training.sizing import episode_shape
from traffic.flows import ACK, FIN, TCP


def suricata_model(choice: Choice, data_set: DataSet) -> Model:
    find_program("suricata")
    site, rules = data_set.site, Rules(choice.options().rules)
    agents, budget = np.flatnonzero(site.placed(choice.label)).tolist(), site.scenario.detectors.false_alerts
    text, calibration = rules.text, Calibration(THRESHOLD, "fixed")
    if rules.rates:
        key = cache.digest(data_set.key, rules.text, agents, budget)
        text, calibration = cache.remember(key, lambda: _calibrate(rules, agents, data_set, choice.label))
    files = {RULES_FILE: text.encode()}
    return replace(stand_in(choice.label), hash=cache.digest(text), calibration=calibration, files=files, rules=text)


def _calibrate(rules: Rules, agents: list[int], data_set: DataSet, name: str) -> tuple[str, Calibration]:
    site, [truth] = data_set.site, data_set.truths
    matching, sids = rules.matching()
    peaks = np.zeros((len(rules.rates), truth.label.shape[1]), np.int64)  # the highest count on any host, by window
    for batch in batches(agents):
        for _, logged in inspect(site, batch, matching, _packets(data_set, truth, rules.shipped, name)):
            matches = np.fromiter(
                ((own.time, own.sid, hash(own.source), hash(own.destination)) for own in logged), "f8, i4, i8, i8"
            )
            for rule, sid, peak in zip(rules.rates, sids, peaks, strict=True):
                own = matches[matches["f1"] == sid]
                tracked = own["f2" if rule.by_source else "f3"]
                order = tracked.argsort(kind="stable")
                times = own["f0"][order]
                windows = np.minimum(times // site.window, len(peak) - 1).astype(int)
                np.maximum.at(peak, windows, running_counts(times, tracked[order], rule.seconds))
    counts, calibration = choose_counts(peaks, truth, site.scenario.detectors.false_alerts)
    return rules.filled(counts), replace(calibration, threshold=THRESHOLD)


def choose_counts(peaks: np.ndarray, truth: Truth, budget: float) -> tuple[list[int], Calibration]:
    """A count for each rule, such that all are equally rare without attacks. `peaks` is (rules, windows)."""
    usual = np.sort(peaks[:, truth.clear()] if truth.clear().any() else peaks)

    def rarity(rule: int, counts: np.ndarray) -> np.ndarray:
        """Less the number of attack-free windows that reach each count."""
        return usual[rule].searchsorted(counts) - usual.shape[1]

    scores = np.max([rarity(rule, own) for rule, own in enumerate(peaks)], axis=0).astype(float)
    calibration = calibrate([np.broadcast_to(scores, truth.label.shape)], [truth], budget)
    counts = []
    for rule, own in enumerate(usual):
        candidates = np.arange(1, own[-1] + 2)
        rare = rarity(rule, candidates) > calibration.threshold
        counts.append(int(candidates[rare][0] if rare.any() else candidates[-1]))
    return counts, calibration


def _packets(data_set: DataSet, truth: Truth, shipped: bool, name: str) -> Iterator[np.ndarray]:
    """Of the attack-free windows. To save time, the `shipped` rules get none that they cannot match."""
    site, purpose, clear = data_set.site, data_set.purpose, truth.clear()
    count, windows = episode_shape(site, purpose)
    for number in range(count):
        randomness = RandomStreams(purpose, site.scenario.detectors.training.seed, number)
        for window, seen in enumerate(observe(site, make_episode(site, purpose, number), randomness), number * windows):
            packets = seen.packets
            if shipped:
                plain = (packets["proto"] == TCP) & ((packets["flags"] == ACK) | (packets["flags"] & FIN > 0))
                packets = packets[~plain & (packets["dst"] == site.plan.address[packets["node"]])]
            if clear[window] or not clear.any():
                packets["time"] += number * windows * site.window
                yield packets
            data_set.progress(f"Calibrating {name}", window / len(clear))


@njit(cache=True)
def running_counts(times: np.ndarray, tracked: np.ndarray, seconds: int) -> np.ndarray:
    """What a threshold has counted at each match. Its period begins at the first match after the last one's end.

    Matches are in order of the address that is `tracked`, and then of time.
    """
    counts, began = np.ones(len(times), np.int64), 0.0
    for row in range(len(times)):
        if row and tracked[row] == tracked[row - 1] and times[row] <= began + seconds:
            counts[row] = counts[row - 1] + 1
        else:
            began = times[row]
    return counts
