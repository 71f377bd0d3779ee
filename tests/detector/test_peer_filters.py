import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from detector.interface import Detector, Episode, Peers, score_peer_group
from detector.peer_filters.learned_graph import LearnedGraph
from detector.peer_filters.vetting import Vetting

NAMES = list("abcdefgh")


class Mean(Detector):
    width = 2

    def share(self, windows, state):
        return windows.astype(np.float32)

    def score(self, windows, peers, state):
        return peers.total()[..., 0] / peers.heard.sum(axis=2)


def honest(windows, seed):
    """Hosts that differ from each other, under a load that moves them all."""
    rng = np.random.default_rng(seed)
    return rng.normal(size=(8, windows, 2)) + np.arange(8)[:, None, None] + np.sin(np.arange(windows) / 30)[:, None]


@pytest.fixture(scope="module")
def trust():
    return Vetting(Mean(None), Episode(NAMES, np.zeros(8), honest(8000, 0), np.zeros((8, 8000))))


def scored(detector, windows, heard=None):
    state = detector.start(NAMES)
    heard = np.ones((8, windows.shape[1], 8), bool) if heard is None else heard
    return score_peer_group(detector, NAMES, windows, heard, state), detector.opinions(NAMES, state)


def shares(opinions):
    return {peer: strayed / heard for peer, (strayed, heard) in opinions[0]["strayed"].items()}


def test_honest_peers_are_left_alone(trust):
    windows = honest(3000, 1)
    scores, opinions = scored(trust, windows)
    assert (scores == scored(Mean(None), windows)[0]).mean() > 0.99
    assert max(shares(opinions).values()) < 0.01


@given(st.floats(-3, 4), st.sampled_from([-1, 1]))
def test_no_steady_lie_of_two_in_eight_moves_the_others_far(trust, power, sign):
    windows = honest(3000, 2)
    lying = windows.copy()
    lying[6:] += sign * 10**power
    scores, opinions = scored(trust, lying)
    strayed = shares(opinions)
    if strayed["g"] + strayed["h"] == 0:
        assert 10**power < 0.3
    assert max(strayed[name] for name in "bcdef") < 0.05
    if power > 0:
        assert min(strayed["g"], strayed["h"]) > 0.95
        assert np.allclose(scores[0, 200:], windows[:6, 200:, 0].mean(axis=0), atol=0.5)


def test_hosts_under_one_attack_still_hear_each_other_and_are_forgiven(trust):
    windows = honest(1500, 3)
    windows[:2, 100:130] += 20
    scores, plain = scored(trust, windows)[0], scored(Mean(None), windows)[0]
    assert np.array_equal(scores[0, 100:130], plain[0, 100:130])
    assert (scores[5, 100:130] < plain[5, 100:130] - 3).all()
    assert np.array_equal(scores[:, -100:], plain[:, -100:])


def test_an_attack_that_reaches_a_few_hosts_at_a_time_makes_no_suspects():
    def sparse(seed):
        windows, label = honest(4000, seed), np.tile(np.arange(4000) % 100 < 30, (8, 1))
        windows[..., 0] += 30 * label * (np.random.default_rng(seed).random(label.shape) < 0.2)
        return Episode(NAMES, np.zeros(8), windows, label)

    opinions = scored(Vetting(Mean(None), sparse(5)), sparse(6).windows)[1]
    assert max(shares(opinions).values()) < 0.05


def two_services(windows):
    """Every other host serves the same load."""
    rng = np.random.default_rng(4)
    load = rng.normal(size=(2, windows // 10)).repeat(10, axis=1)
    return rng.normal(size=(8, windows, 2)) + load[np.arange(8) % 2, :, None]


def kinship(inner):
    return LearnedGraph(inner, NAMES, np.arange(8) // 2, np.arange(8) % 2)


def test_hosts_begin_with_their_subnet_and_find_those_that_move_with_them():
    assert scored(kinship(Mean(None)), two_services(10))[1][0] == {"neighbours": ["b"]}
    windows = two_services(300)
    scores, opinions = scored(kinship(Mean(None)), windows)
    assert [opinion["neighbours"] for opinion in opinions[:2]] == [["c", "e", "g"], ["d", "f", "h"]]
    assert np.allclose(scores[0, -20:], windows[::2, -20:, 0].mean(axis=0), atol=1e-5)


def test_the_graph_follows_a_host_to_another_service():
    windows = two_services(2400)
    windows[[0, 1], 600:] = windows[[1, 0], 600:]
    assert scored(kinship(Mean(None)), windows)[1][0]["neighbours"] == ["d", "f", "h"]


@given(st.floats(0.3, 1), st.integers(0, 7))
def test_a_live_host_decides_as_it_does_among_its_whole_peer_group(trust, coverage, host):
    detector, windows = kinship(trust), two_services(70) + np.arange(8)[:, None, None]
    windows[7] += 9
    heard = (np.random.default_rng(host).random((8, 70, 8)) < coverage) | np.eye(8, dtype=bool)[:, None]
    state, values, live = detector.start(NAMES[host]), windows.astype(np.float32), []
    for window in range(70):
        cell = np.s_[host : host + 1, window : window + 1]
        live.append(
            detector.score(windows[cell], Peers(NAMES, np.array([host]), values[:, cell[1]], heard[cell]), state)
        )
    assert np.allclose(np.ravel(live), scored(detector, windows, heard)[0][host], atol=1e-5)
