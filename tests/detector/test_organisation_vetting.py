import numpy as np
import pytest

from detector.interface import Detector, Episode, Peers
from detector.peer_filters.organisations import Organisations

SIZES = {"a": 2, "b": 2, "c": 2, "d": 2, "large": 12}
ORGANISATION = {f"{name}{number}": name for name, size in SIZES.items() for number in range(size)}
NAMES = [*ORGANISATION]


class Largest(Detector):
    """Its score is the largest number that it heard."""

    width = 1

    def share(self, windows, state):
        return windows

    def score(self, windows, peers, state):
        return np.where(peers.heard, peers.values[..., 0].T, -np.inf).max(axis=2)


def noise(windows, seed):
    return np.random.default_rng(seed).normal(size=(len(NAMES), windows, 1)).astype(np.float32)


def scores(detector, windows, heard=None, hosts=slice(None)):
    heard = np.ones((len(NAMES), windows.shape[1], len(NAMES)), bool) if heard is None else heard
    own = np.arange(len(NAMES))[hosts]
    state = detector.start([NAMES[place] for place in own])
    result = detector.score(windows[own], Peers(NAMES, own, windows, heard[own]), state)
    return result, detector.opinions([NAMES[place] for place in own], state)


@pytest.fixture(scope="module")
def vetting():
    detector = Organisations(Largest(None), ORGANISATION)
    detector.learn_to_vet(Episode(NAMES, np.zeros(len(NAMES), int), noise(4000, 0), np.zeros((len(NAMES), 4000))), True)
    return detector


def test_a_host_hears_its_colleagues_one_by_one_and_others_as_the_mean_of_those_reported():
    windows, heard = np.zeros((len(NAMES), 2, 1), np.float32), np.ones((len(NAMES), 2, len(NAMES)), bool)
    windows[0], heard[2, 1, 1] = 8, False
    assert scores(Organisations(Largest(None), ORGANISATION), windows, heard)[0][1:4].tolist() == [
        [8, 8],
        [4, 8],
        [4, 4],
    ]


def test_an_organisation_with_most_of_the_hosts_has_one_vote_and_is_named(vetting):
    windows = noise(200, 1)
    windows[8:] += 30
    result, opinions = scores(vetting, windows)
    assert result[:8].max() < 5
    assert {name for name, (strayed, heard) in opinions[0]["strayed"].items() if strayed > heard / 4} == {"large"}


def test_a_live_host_decides_as_it_does_among_its_whole_peer_group(vetting):
    windows, heard = noise(100, 2), np.random.default_rng(3).random((len(NAMES), 100, len(NAMES))) > 0.1
    windows[4:6, 50:] += 9
    heard[np.arange(len(NAMES)), :, np.arange(len(NAMES))] = True
    together = scores(vetting, windows, heard)[0]
    for host in (0, 5, 19):
        assert scores(vetting, windows, heard, [host])[0][0].tolist() == together[host].tolist()
