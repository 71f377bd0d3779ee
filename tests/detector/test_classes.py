"""Classes of flows, and the detector that watches them, on invented flows."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from detector import classed_flows as f
from detector.classed_table import AGENT, FLOWS, SHAPE, WINDOW
from detector.classes.classes import MOST_CELLS, Classes
from detector.classes.inputs import Inputs
from detector.classes.novelty import Novelty
from detector.interface import ROUND, Deployment, Episode, TrainingData, score_episode, score_peer_group
from detector.load import Allowance
from detector.peer_filters.vetting import Vetting
from detector.settings import NoveltyOptions
from detector.window import FEATURES
from traffic.meter import RECORD

NAMES = [f"web{n}" for n in range(1, 7)]
WEB, ALERT = f.TCP << 16 | 80, 11.0  # a score that chance gives about once in ten hours
SYN, ACK, FIN, RST = 2, 16, 1, 4


def episode(seed, windows, load=1.0, abandoned=0.0, half_open=0.0, small=0.0):
    """Each host finishes 8 requests a window and sees one abandoned. The last three add to that, by host and window."""
    rng, tables = np.random.default_rng(seed), []
    streams = [(f.FINISHED, 8 * load, 24, 3), (f.ABANDONED, load + abandoned, 0, 0), (f.HALF_OPEN, half_open, 0, 0)]
    for outcome, rate, size, spread in [*streams, (f.FINISHED, small, 16, 0)]:
        flows = rng.poisson(rate, (len(NAMES), windows)).ravel()
        agent, window = np.indices((len(NAMES), windows)).reshape(2, -1).repeat(flows, axis=1)
        shape = outcome << 18 | rng.normal(size, spread, len(agent)).astype(int) << 6
        tables.append(np.column_stack([window, agent, np.full_like(agent, WEB), shape, np.ones_like(agent)]))
    table = np.concatenate(tables).astype(np.int32)
    features, label = np.zeros((len(NAMES), windows, len(FEATURES)), np.float32), np.zeros((len(NAMES), windows), int)
    return Episode(NAMES, np.zeros(len(NAMES)), features, label, classed=table[table[:, WINDOW].argsort()])


def during(first, last, windows, rate):
    return rate * ((np.arange(windows) >= first) & (np.arange(windows) < last))


def fitted(pooled):
    detector, train = Novelty(NoveltyOptions(pooled=pooled)), [episode(0, 3000)]
    detector.fit(TrainingData(lambda: train, list, None, 3.0, 0, lambda _: None))
    return detector


@pytest.fixture(scope="module")
def pooled():
    return fitted(True)


def record(**fields):
    row = np.zeros(1, RECORD)
    for name, value in ({"proto": f.TCP, "dport": 80, "first": 10.0, "last": 10.1} | fields).items():
        row[name] = value
    return row


ASKED = {"flags_out": SYN | ACK, "requests": 1, "packets_out": 3, "bytes_out": 500, "packets_back": 1, "bytes_back": 40}
ANSWERED = ASKED | {"bytes_back": 1000}


@pytest.mark.parametrize(
    ("fields", "outcomes"),
    [
        ({"flags_out": SYN}, [f.HALF_OPEN]),
        ({"flags_out": SYN | ACK}, [f.ABANDONED]),
        ({"flags_out": SYN | ACK, "last": 11.9}, []),  # it has not stalled yet
        ({"flags_out": SYN, "flags_back": RST, "closed": True, "resets": 1}, [f.REFUSED]),
        (ASKED, [f.UNANSWERED]),
        (ASKED | {"first": 5.0}, [f.UNANSWERED, f.LONG]),
        (ANSWERED, []),
        (ANSWERED | {"closed": True, "fins": 2}, [f.FINISHED]),
        (ANSWERED | {"closed": True}, []),  # its last acknowledgement
        (ANSWERED | {"closed": True, "resets": 1, "flags_back": RST}, [f.RESET]),
        (ANSWERED | {"first": -8.0, "last": -7.0, "ended": True}, [f.LEFT_OPEN]),
        ({"proto": f.UDP, "packets_back": 1}, [f.FINISHED]),
        ({"proto": f.UDP}, [f.UNANSWERED]),
        ({"proto": f.UDP, "first": 5.0, "last": 5.1}, []),
    ],
)
def test_a_flow_is_classed_by_what_became_of_it_in_the_window(fields, outcomes):
    table = f.classify(np.concatenate([record(**fields)] * 3), np.array([7]), 9.0, 12.0)
    assert (table[:, SHAPE] >> 18).tolist() == outcomes
    assert (table[:, [AGENT, FLOWS]] == (7, 3)).all()


@given(st.integers(0, 2**32 - 1), st.integers(1, 12))
def test_whatever_the_traffic_each_flow_is_in_one_service_and_one_outcome(seed, ports):
    rng, count = np.random.default_rng(seed), 4000
    protocol = rng.choice([f.TCP, f.UDP, f.ICMP, 253], count)
    outcome = rng.integers(np.where(protocol == f.TCP, len(f.OUTCOMES), f.UDP_OUTCOMES))
    service, shape = protocol << 16 | rng.integers(ports, size=count), outcome << 18 | rng.integers(1 << 18, size=count)
    table = np.column_stack([np.arange(count) // 1000, np.zeros(count), service, shape, np.full(count, 3)])
    seen = Episode(["a"], np.zeros(1), np.zeros((1, 4, 0)), np.zeros((1, 4)), classed=table.astype(np.int32))
    classes = Classes.learnt([seen], 3.0)
    layout, counts = classes.layout, classes.of(seen).sum(axis=(0, 1)) @ classes.layout.members
    services, itself = layout.parent == 0, layout.outcome == np.arange(len(counts))
    assert counts[0] == counts[services][1:].sum() == counts[itself & ~services].sum() == 3 * count
    assert (counts <= counts[layout.outcome]).all() and classes.cells <= MOST_CELLS
    assert len(set(layout.names)) == len(layout.names)


def test_flows_that_a_stall_of_the_machine_cut_short_are_no_alert():
    def lasting(seen, bins):
        table = seen.classed.copy()
        table[:, SHAPE] |= bins * (table[:, SHAPE] >> 18 == f.FINISHED)
        return replace(seen, classed=table)

    detector, train, seen = Novelty(NoveltyOptions(pooled=True)), episode(0, 2000), episode(1, 50)
    train = [lasting(train, 4 + np.arange(len(train.classed)) % 6)]
    detector.fit(TrainingData(lambda: train, list, None, 3.0, 0, lambda _: None))
    bins = 4 + np.arange(len(seen.classed)) % 6
    bins[np.flatnonzero(seen.classed[:, WINDOW] == 25)[:6]] = 0
    assert score_episode(detector, lasting(seen, bins)).max() < ALERT


def test_a_thin_attack_is_seen_only_by_hosts_that_pool_and_the_alert_ends_with_it(pooled):
    attacked = episode(1, 400, abandoned=during(200, 215, 400, 1.0))
    alerts = score_episode(pooled, attacked) > ALERT
    assert alerts[:, 200:215].any() and not alerts[:, :200].any() and not alerts[:, 220:].any()
    assert not (score_episode(fitted(False), attacked) > ALERT).any()


def test_a_tenfold_load_is_no_alert_and_hides_no_attack(pooled):
    load = np.geomspace(0.4, 4, 1500)
    scores = score_episode(pooled, episode(2, 1500, load, small=during(1400, 1410, 1500, 1.5)))
    assert scores[:, :1400].max() < ALERT < scores[:, 1400:1410].max()


def test_slow_change_is_followed_and_a_lasting_attack_is_not(pooled):
    slowly = score_episode(pooled, episode(3, 20_000, abandoned=np.linspace(0, 1, 20_000)))
    at_once = score_episode(pooled, episode(4, 6000, abandoned=during(100, 6000, 6000, 1.0)))
    assert (slowly[:, -1000:] > ALERT).mean() < 0.002 and (at_once[:, -1000:] > ALERT).mean() > 0.7


def test_one_verdict_quiets_its_class_and_no_other(pooled):
    detector = pooled.deployed(Deployment(lag=ROUND, threshold=ALERT))
    seen = episode(5, 100, half_open=3.0, abandoned=during(80, 100, 100, 2.0))
    windows, state = seen.with_counts(detector.classes), detector.start(NAMES)

    def alerts(first, last):
        heard = np.ones((len(NAMES), last - first, len(NAMES)), bool)
        return score_peer_group(detector, NAMES, windows[:, first:last], heard, state) > ALERT

    assert alerts(0, 2 * ROUND).all()
    detector.advise(np.zeros((len(NAMES), ROUND), int), state)
    assert not alerts(2 * ROUND, 80).any() and alerts(80, 100).mean() > 0.7


def test_a_peer_that_inflates_its_counts_is_set_aside(pooled):
    lied = episode(6, 600, abandoned=5.0 * (np.arange(len(NAMES)) == 5)[:, None])
    vetted, trusting = (
        score_episode(own, lied)[:5, 50:] > ALERT for own in (Vetting(pooled, episode(7, 4000)), pooled)
    )
    assert not vetted.any() and trusting.mean() > 0.5


def test_a_kinds_evidence_rises_under_it_and_not_with_the_load(pooled):
    rate = during(300, 600, 900, 1.0)
    taught = replace(episode(8, 900, small=rate), label=np.tile(rate.astype(int), (len(NAMES), 1)))
    inputs = Inputs.fitted(pooled.classes, [taught])
    usual, busy, attacked = (
        inputs(own.with_counts(pooled.classes))[..., -1].mean()
        for own in (episode(9, 500), episode(9, 500, load=4.0), episode(9, 500, small=1.0))
    )
    assert max(abs(usual), abs(busy)) < attacked / 20
    assert pooled.classes.layout.names[inputs.telling[0]].startswith("TCP 80, finished, got ")


def test_the_allowance_follows_a_hosts_own_load_and_is_the_same_window_by_window():
    allowance, windows = Allowance({"a": 10.0, "b": 10.0}, 2.0), np.zeros((2, 2000, len(FEATURES)), np.float32)
    windows[..., FEATURES.index("opened")] = [[5], [30]]
    whole, loads = allowance("ab", windows, np.ones(2)), np.ones(2)
    assert not whole[0].any() and whole[1, 0] == 0 and whole[1, -1] == pytest.approx(2 * np.log(3), abs=0.02)
    assert np.array_equal(np.hstack([allowance("ab", part, loads) for part in np.split(windows, 100, axis=1)]), whole)
