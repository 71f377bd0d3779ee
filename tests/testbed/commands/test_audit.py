"""Each control passes on a sound set-up, and fails when its defect is planted."""

from dataclasses import replace

import cloudpickle
import numpy as np
import pytest

from detector.interface import Detector
from detector.window import FEATURES
from testbed.commands.audit import CHECKS, inversion
from testbed.commands.audit.subject import Audit
from testbed.engine.models import Calibration, Model
from testbed.plan import workload
from testbed.plan.seeds import Purpose
from testbed.training import episodes
from testbed.training.data_set import DataSet
from testbed.training.prepare import prepare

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


def giveaways(subject):
    return [text.split(":")[0] for passed, text in CHECKS["giveaways"](subject) if not passed]


def with_detector(sound, detector, threshold=0.0):
    return Audit(
        sound.site,
        [Model("cusum", cloudpickle.dumps(detector), "", detector.width, Calibration(threshold, "budget", 3600))],
    )


@pytest.mark.parametrize("name", CHECKS)
def test_a_sound_set_up_passes(sound, name):
    assert passes(name, sound)


def test_a_threshold_that_is_too_low_fails(sound):
    lowered = [replace(m, calibration=replace(m.calibration, threshold=m.threshold / 2)) for m in sound.models]
    assert not passes("no attack", Audit(sound.site, lowered))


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
    assert giveaways(Audit(site, [])) == ["source address", "source address in training"]


def test_variations_that_move_an_attack_to_another_port_fail(sound, monkeypatch):
    at_rate = episodes.at_rate
    monkeypatch.setattr(episodes, "at_rate", lambda route, rate, **_: at_rate(route, rate, port=81))
    monkeypatch.setattr(DataSet, "truths", [])
    assert giveaways(sound) == ["ports that attacks use only in training"]


def test_training_attacks_that_always_come_at_one_time_fail(sound, monkeypatch):
    truths = DataSet(sound.site, Purpose.TRAIN, lambda *_: None).truths
    monkeypatch.setattr(DataSet, "truths", truths[:1] * len(truths))
    assert giveaways(sound) == ["the clock in training"]


def test_a_detector_that_reads_the_future_fails(sound):
    class Centred(Detector):
        def score(self, windows, peers, state):
            return windows[..., HALF_OPEN] - windows[..., HALF_OPEN].mean()

    assert not passes("truncation", with_detector(sound, Centred(None)))


def test_training_on_the_runs_own_stream_fails(sound, monkeypatch):
    monkeypatch.setattr(episodes, "RandomStreams", lambda purpose, *rest: workload.RandomStreams(0, *rest))
    assert not passes("seeds", sound)


def test_a_peer_recovers_what_a_message_holds_and_nothing_else():
    windows = np.random.default_rng(0).poisson(20, (3, 600, len(FEATURES))).astype(float)
    windows[..., 3], windows[..., 4] = windows[0, :, 3], 0  # the same at every host; constant
    messages = np.stack([windows[..., 0].cumsum(axis=1), np.exp(windows[..., 1] / 2)], axis=2)
    revealed = inversion.invert(windows, messages)
    recovered = {
        source: [FEATURES.index(name) for name, r2 in revealed.items() if r2[source] > 0.5]
        for source in ("message", "own")
    }
    assert recovered == {"message": [0, 1], "own": [3]}
    assert FEATURES[4] not in revealed and min(r2["full_width"] for r2 in revealed.values()) > 0.999


class Teller(Detector):
    width = 1

    def share(self, windows, state):
        return windows[..., [FEATURES.index("size_std")]].astype(np.float32)

    def score(self, windows, peers, state):
        return peers.total()[..., 0]


def test_the_audit_names_the_feature_that_a_detector_gossips(sound):
    [(passed, text)] = inversion.findings(inversion.measure(with_detector(sound, Teller(None))))
    assert passed and "the highest is size_std (1.00)" in text
    assert not inversion.findings({"blind": {"tcp": {"message": 0, "own": 0, "full_width": 0.5}}})[0][0]


def test_another_organisation_recovers_only_what_a_mean_holds(make_site):
    site = make_site(*SETTINGS, "organisations={one: [web1, web2, web3], two: [web4, web5, web6]}")
    reveals = inversion.measure(with_detector(Audit(site, []), Teller(None)))
    assert reveals["cusum"]["size_std"]["message"] > 0.99
    assert 0.2 < reveals["cusum, to another organisation"]["size_std"]["message"] < 0.5  # a third, of three hosts
