import heapq
import itertools
import math
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from detector.gossip import wire
from detector.gossip.between import OrganisationExchange
from detector.gossip.exchange import Exchange
from detector.gossip.keys import make_keyrings
from detector.gossip.reports import Reports
from detector.gossip.routes import ASK, PASSED, REPORT, SHARE, places
from detector.gossip.tampering import Tamperer
from detector.settings import Gossip

DELEGATIONS = [range(3), range(3, 5), range(5, 6), range(6, 9)]
ORGANISATION = [number for number, hosts in enumerate(DELEGATIONS) for _ in hosts]
KEYS, SUMMED = make_keyrings(ORGANISATION), np.array([True, True, False])
TRUE = np.random.default_rng(0).normal(size=(9, 3)).astype(np.float32)


class Host:
    def __init__(self, me, mode):
        self.messages = defaultdict(lambda: np.zeros_like(TRUE))
        self.reports = Reports(DELEGATIONS, SUMMED, KEYS[me])
        self.wire = wire.Wire(KEYS[me], me, range(9), 3, self.reports)
        inner = Exchange(me, DELEGATIONS[ORGANISATION[me]], Gossip(), 10, me)
        self.exchange = OrganisationExchange(me, inner, self.reports, me, self.messages)
        self.tamperer = Tamperer(me, self.reports, [(0, math.inf, mode)])


def play(windows=1, dead=(), blocked=lambda one, other: False, modes=None):
    """With real keys and datagrams, each of which takes 10 ms."""
    hosts = {me: Host(me, (modes or {}).get(ORGANISATION[me])) for me in range(9) if me not in dead}
    flying, order = [], itertools.count()

    def send(me, sends, now):
        for receiver, kind, window, content in hosts[me].tamperer.change(sends, now):
            values = hosts[me].messages[window][[*places(content)]].tobytes() if kind == SHARE else b""
            data = hosts[me].wire.pack(receiver, kind, window, content, values)
            assert len(data) + 28 == wire.size(kind, content, 3, hosts[me].reports) <= 1500
            if receiver in hosts and not blocked(ORGANISATION[me], ORGANISATION[receiver]):
                heapq.heappush(flying, (now + 0.01, next(order), receiver, data))

    for window in range(windows):
        for me, host in hosts.items():
            host.messages[window][me] = TRUE[me]
            send(me, host.exchange.open(window, window, window + 0.9), window)
        while flying or min(host.exchange.due for host in hosts.values()) < math.inf:
            due, me = min((host.exchange.due, me) for me, host in hosts.items())
            if not flying or due < flying[0][0]:
                send(me, hosts[me].exchange.wake(due), due)
                continue
            now, _, me, data = heapq.heappop(flying)
            _, sender, kind, number, content, values = hosts[me].wire.unpack(data)
            if kind == SHARE:
                hosts[me].messages[number][[*places(content)]] = values
            send(me, hosts[me].exchange.receive(sender, kind, number, content, now)[1], now)
    return hosts


def assert_knows_colleagues_and_means(hosts, window):
    for me, host in hosts.items():
        assert [*places(host.exchange.heard)] == [*hosts]
        for other in hosts:
            expected = TRUE[other].copy()
            if ORGANISATION[other] != ORGANISATION[me]:
                expected[:2] = TRUE[[h for h in hosts if ORGANISATION[h] == ORGANISATION[other]], :2].mean(axis=0)
            assert host.messages[window][other] == pytest.approx(expected, abs=1e-6)


@given(st.sets(st.integers(0, 8), max_size=7), st.integers(1, 3))
def test_whoever_is_dead_the_others_get_every_organisations_mean(dead, windows):
    assert_knows_colleagues_and_means(play(windows, dead), windows - 1)


def test_reports_go_round_through_a_third_organisation():
    assert_knows_colleagues_and_means(play(blocked=lambda one, other: {one, other} == {0, 1}), 0)


@pytest.mark.parametrize("mode", ["alter", "impersonate"])
def test_every_false_report_is_dropped_and_counted_and_the_true_one_arrives(mode):
    hosts = play(3, blocked=lambda one, other: {one, other} == {1, 2}, modes={0: mode})
    senders = [sender for host in hosts.values() for sender in host.reports.rejected.elements()]
    assert len(senders) == sum(host.tamperer.sent for host in hosts.values()) > 0
    assert set(senders) <= set(DELEGATIONS[0])
    assert_knows_colleagues_and_means(hosts, 2)


def test_a_member_can_neither_read_nor_forge_what_two_others_exchange():
    one, other, third = (Host(me, None) for me in (0, 3, 6))
    data = one.wire.pack(3, ASK, 1, 1)
    assert KEYS[6].decrypt(0, data[:12], data[12:]) is None
    assert other.wire.unpack(wire.Wire(KEYS[6], 0, range(9), 3).pack(3, ASK, 2, 1)) is None
    assert other.wire.unpack(third.wire.pack(3, SHARE, 1, 0b1000, bytes(12))) is None  # only colleagues may
    assert other.wire.rejected == {"forged": 1, "malformed": 1}
    assert other.wire.unpack(data)


def test_a_signed_report_is_refused_in_another_window_or_with_values_that_are_no_numbers():
    sender, receiver = Host(0, None), Host(3, None)
    sound, infinite = (sender.reports.make(0, 4, 0b111, values) for values in (TRUE, TRUE + np.inf))
    assert receiver.exchange.receive(0, PASSED, 5, [sound], 0.0)[0] == 0
    assert receiver.exchange.receive(0, REPORT, 4, [infinite], 0.0)[0] == 0
    assert receiver.exchange.receive(0, REPORT, 4, [sound], 0.0)[0] == 0b111
    assert receiver.reports.rejected == {0: 2}
