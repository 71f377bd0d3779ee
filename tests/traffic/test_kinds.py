"""Kinds that a scenario defines: their flows, their errors, and the pairing of answers with requests."""

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from notation import InputError
from testbed.config.scenario import Scenario
from testbed.plan.seeds import Purpose
from testbed.plan.workload import plan_run
from testbed.training.data_set import DataSet
from testbed.training.episodes import make_episode
from traffic.answers import Answers
from traffic.flows import ICMP, PACKET, TCP, UDP
from traffic.kinds import built_in
from traffic.schedule import Schedule


@pytest.fixture
def site_with(make_site, small, tmp_path):
    def make(kind, stream="", *settings):
        lines = [f"extends: {small}", "kinds:", "  other: {like: mine}", f"  mine: {kind}", "attacks:"]
        (tmp_path / "own.yaml").write_text("\n".join([*lines, f"  flood: {{kind: mine, {stream}}}"]))
        return make_site(*settings, scenario=tmp_path / "own.yaml")

    return make


def attack(site):
    flows = plan_run(site).flows
    return flows[flows["attack"] > 0]


def sizes(flows):
    """Of the first flow's packets; negative for those that come back."""
    planned = Schedule(flows[:1]).until(np.inf)
    return np.where(planned["back"], -1, 1) * planned["size"]


@pytest.mark.parametrize(
    ("kind", "proto", "expected"),
    [
        ("{proto: icmp, turns: 3, request: 1000B, response: 1000B, lasts: 1s}", ICMP, [1028, -1028] * 3),
        ("{proto: icmp}", ICMP, [28, -28]),
        ("{proto: icmp, turns: 2, request: 1 KiB, response: 0B}", ICMP, [1052] * 2),
        ("{like: dns, proto: icmp, request: 8B, response: 2B}", ICMP, [36, -30]),
        ("{proto: udp, request: 60B, response: 3kB}", UDP, [88, -1028, -1028, -1028]),
        ("{proto: udp, request: 60B, response: 2kB, turns: 2, lasts: 1s}", UDP, [88, -1028, -1028] * 2),
        ("{proto: udp, request: 2B, response: 4B, turns: 2}", UDP, [30, 30, -32, -32]),
        ("{proto: tcp, ends: refused}", TCP, [40, -40]),
        ("{proto: tcp, ends: open, request: 4kB, response: 9B}", TCP, [40, -40, 40, 1500, -40, 1500, -49, 1120]),
    ],
)
def test_a_kind_gives_the_packets_that_it_describes(site_with, kind, proto, expected):
    site = site_with(kind)
    flows = attack(site)
    assert set(flows["proto"]) == {proto} and set(flows["dport"]) == {0 if proto == ICMP else 80}
    assert sizes(flows).tolist() == expected
    assert site.attacks[0].packets_per_s == pytest.approx(60 * len(expected))
    assert Scenario.model_validate(yaml.safe_load(yaml.safe_dump(site.scenario.plain()))) == site.scenario


def test_ranges_and_log_normals(site_with):
    kind = "{proto: udp, turns: [1, 3], lasts: [1s, 4s], request: {median: 100B, sigma: 0.5, most: 200B}}"
    flows = attack(site_with(kind, "rate: 2000/s"))
    payload = flows["bytes_out"] // flows["packets_out"] - 28
    assert set(flows["packets_out"]) == {1, 2, 3} and payload.max() == 200
    assert np.percentile(payload, [15.87, 50]) == pytest.approx([100 / np.exp(0.5), 100], rel=0.04)
    assert np.percentile(flows["duration"], [0, 50, 100]) == pytest.approx([1, 2.5, 4], rel=0.04)


@pytest.mark.parametrize("name", built_in().kinds)
def test_a_kind_like_a_built_in_one_draws_its_flows(site_with, name):
    copy, original = (site_with(f"{{like: {name}}}", "", f"attacks.flood.kind={kind}") for kind in ("other", name))
    assert attack(copy).tolist() == attack(original).tolist()
    assert copy.attacks[0].packets_per_s == pytest.approx(original.attacks[0].packets_per_s, rel=0.25)


def test_a_kind_can_take_the_place_of_a_built_in_one(make_site):
    flows = plan_run(make_site("kinds.dns={like: dns, response: 0B}")).flows
    assert set(flows["packets_back"][flows["proto"] == UDP]) == {0}


def test_duty_is_the_share_of_each_pulse_that_is_on(site_with):
    starts = attack(site_with("{like: ping}", "rate: 2000/s, at: null, shape: pulsed, pulse: 2s, duty: 10%"))["start"]
    assert 0.19 < (starts % 2).max() < 0.2 and len(starts) == pytest.approx(800, rel=0.1)


@pytest.mark.parametrize(
    ("kind", "stream", "message"),
    [
        ("{proto: sctp}", "", "4: kinds.mine.proto: \"sctp\" will not do: it should be 'tcp', 'udp' or 'icmp'"),
        ("{port: 53}", "", "4: kinds.mine: `proto` is missing; add tcp, udp or icmp"),
        ("{like: shh}", "", '4: kinds.mine.like: no kind "shh"; did you mean "ssh"?'),
        ("{like: other}", "", '4: kinds.mine.like: "other" leads back to "mine"'),
        ("{like: dns, payload: abc}", "", "4: kinds.mine.payload: unknown key; choose from ends, in_order"),
        ("{like: dns, request: 60}", "", '4: kinds.mine.request: "60" is not a size; write a number and a unit'),
        ("{like: dns, request: 2kB}", "", "4: kinds.mine.request: it can reach 2,000B, and must fit in one packet"),
        ("{like: ping, response: 2kB}", "", "4: kinds.mine.response: it can reach 2,000B"),
        ("{like: dns, response: {median: 3kB, sigam: 1}}", "", 'response.sigam: unknown key; did you mean "sigma"?'),
        ("{like: dns, response: {median: 3kB}}", "", "4: kinds.mine.response: `sigma` is missing"),
        ("{like: dns, response: {median: 0B, sigma: 1}}", "", "4: kinds.mine.response.median: "),
        ("{like: dns, response: {median: 3kB, sigma: 1, most: 1kB}}", "", "`most` is below the median"),
        ("{like: dns, lasts: [4s, 1s]}", "", "4: kinds.mine.lasts: a range has two values, the lower first"),
        ("{like: dns, lasts: [1, 4s]}", "", '4: kinds.mine.lasts.0: "1" is not a length of time'),
        ("{like: dns, turns: 0}", "", '4: kinds.mine.turns: "0" will not do'),
        ("{like: dns, ends: open}", "", "4: kinds.mine.ends: only TCP has connections"),
        ("{like: ssh, ends: {open: 50%}}", "", "4: kinds.mine.ends: the shares add up to 50%"),
        ("{like: ssh, ends: opne}", "", "4: kinds.mine.ends.opne: \"opne\" will not do: it should be 'closed', 'open'"),
        ("{like: ssh, port: 70000}", "", '4: kinds.mine.port: "70000" is no port'),
        ("{like: bulk, response: 9000GB}", "", "one flow could have over 1,000,000,000 packets"),
        ("{like: ping, port: 7}", "", "4: kinds.mine.port: ICMP has no ports"),
        ("{like: ping}", "port: 7", "6: attacks.flood.port: mine is ICMP"),
        ("{like: http}", "spoof: true", "6: attacks.flood.spoof: a forged sender never gets the SYN-ACK"),
        ("{like: ping}", "duty: 10%", "6: attacks.flood: `duty` is the share of a pulse; add `shape: pulsed`"),
    ],
)
def test_a_wrong_kind_is_refused_with_its_line_and_fix(site_with, kind, stream, message):
    with pytest.raises(InputError, match=r"own\.yaml:[46]: ") as refused:
        site_with(kind, stream)
    assert message in str(refused.value)


def test_detectors_learn_from_a_kind_and_are_trained_anew_when_it_changes(site_with):
    one, again, other = (site_with(f"{{like: ping, turns: {turns}}}").foreseen for turns in (7, 7, 8))
    keys = [DataSet(site, Purpose.TRAIN, print).key for site in (one, again, other)]
    assert keys[0] == keys[1] != keys[2]
    flows = make_episode(one, Purpose.TRAIN, 0).flows
    assert set(flows[flows["attack"] > 0][["proto", "packets_out"]].tolist()) == {(ICMP, 7)}


@given(
    st.lists(st.tuples(st.integers(1, 2), st.none() | st.floats(0, 3)), min_size=1, max_size=30),
    st.lists(st.integers(0, 60), max_size=4),
)
def test_an_answer_counts_from_when_its_request_arrives_and_never_if_it_does_not(turns, cuts):
    """Each turn has a port and its request's delay, if that arrives. Its answer leaves after one second."""
    rows, expected = [], []
    for number, (port, delay) in enumerate(turns):
        asked, turn = number / 4, sum(other == port for other, _ in turns[: number + 1])
        rows.append((asked + 1, 0, 2, 1, 0, turn, 53, port, 100 + number, UDP, 0, True, True))
        if delay is not None:
            rows.insert(0, (asked + delay, 0, 1, 2, 0, turn, port, 53, number, UDP, 0, False, False))
            expected += [(asked + delay, number), (max(asked + delay, asked + 1), 100 + number)]
    packets, answers, counted = np.array(rows, PACKET), Answers(), []
    for part in np.split(packets[packets["time"].argsort(kind="stable")], sorted(cuts)):
        admitted, labels = answers.admit(part, part["size"] % 2)
        assert (labels == admitted["size"] % 2).all()
        counted += admitted[["time", "size"]].tolist()
    assert sorted(counted) == sorted(expected)
    assert [time for time, _ in counted] == sorted(time for time, _ in expected)
    order = [size for _, size in counted]
    assert all(order.index(size) < order.index(100 + size) for size in order if size < 100)
