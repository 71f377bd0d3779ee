"""Each control passes on a sound set-up, and fails when its defect is planted."""

from dataclasses import replace

import cloudpickle
import numpy as np
import pytest

from detector.interface import Detector
from detector.window import FEATURES
from testbed import audit, variation, workload
from testbed.audit import CHECKS, Audit
from testbed.models import Model
from testbed.training import prepare

SETTINGS = (
    "detectors.run=[cusum, cusum_pooled]",
    "attacks.flood={rate: 1/s, for: 20s}",
    "detectors={hosts: web, window: 3s, false_alerts: 2/h}",
)
HALF_OPEN = FEATURES.index("half_open")


@pytest.fixture(scope="module")
def sound(make_site):
    site = make_site(*SETTINGS)
    return Audit(site, prepare(site, lambda *_: None)[0])


def passes(name, subject):
    return all(passed for passed, _ in CHECKS[name](subject))


def with_detector(sound, detector, threshold=0.0):
    return Audit(sound.site, [Model("cusum", cloudpickle.dumps(detector), "", detector.width, threshold, "", 1.0)])


@pytest.mark.parametrize("name", CHECKS)
def test_a_sound_set_up_passes(sound, name):
    assert passes(name, sound)


def test_a_threshold_that_is_too_low_fails(sound):
    assert not passes("no attack", Audit(sound.site, [replace(m, threshold=m.threshold / 2) for m in sound.models]))


def test_a_detector_of_mere_volume_fails_the_flash_crowd(sound):
    class Volume(Detector):
        def score(self, windows, peers, state):
            return windows[..., FEATURES.index("opened")]

    assert not passes("flash crowd", with_detector(sound, Volume(None), threshold=9))


def test_a_mark_on_attack_packets_fails_the_twin(sound, monkeypatch):
    honest = workload.Workload.seen

    def marked(self, planned, sightings, plan):
        packets = honest(self, planned, sightings, plan)
        packets["flags"] |= np.uint8(4) * (self.flows["attack"][planned["flow"][sightings["row"]]] > 0)
        return packets

    class Resets(Detector):
        def score(self, windows, peers, state):
            return windows[..., FEATURES.index("resets")]

    monkeypatch.setattr(workload.Workload, "seen", marked)
    assert [passed for passed, _ in CHECKS["twin"](with_detector(sound, Resets(None)))] == [False, False]


def test_a_gain_that_does_not_come_through_gossip_fails(sound):
    class Peeker(Detector):
        width = 1

        def share(self, windows, state):
            self.everyone = windows[..., HALF_OPEN].sum(axis=0)  # which no live host could know
            return np.zeros((*windows.shape[:2], 1), np.float32)

        def score(self, windows, peers, state):
            return np.tile(self.everyone, (len(windows), 1))

    assert not passes("shuffled peers", with_detector(sound, Peeker(None)))


def test_bots_with_addresses_of_their_own_fail(make_site):
    site = make_site(*SETTINGS, "topology.nat=null", "traffic.browsing.from=client", "traffic.browsing.rate=2/s")
    assert [text.split(":")[0] for passed, text in Audit(site, []).giveaways() if not passed] == ["source address"]


def test_training_attacks_that_always_come_at_one_time_fail(sound, monkeypatch):
    truths = audit.Lessons(sound.site, audit.TRAIN, lambda *_: None).truths
    monkeypatch.setattr(audit.Lessons, "truths", truths[:1] * len(truths))
    assert [text.split(":")[0] for passed, text in sound.giveaways() if not passed] == ["the clock in training"]


def test_a_detector_that_reads_the_future_fails(sound):
    class Centred(Detector):
        def score(self, windows, peers, state):
            return windows[..., HALF_OPEN] - windows[..., HALF_OPEN].mean()

    assert not passes("truncation", with_detector(sound, Centred(None)))


def test_training_on_the_runs_own_stream_fails(sound, monkeypatch):
    monkeypatch.setattr(variation, "Dice", lambda purpose, *rest: workload.Dice(0, *rest))
    assert not passes("seeds", sound)
