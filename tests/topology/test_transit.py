import heapq

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from notation import ETHERNET
from topology.links import JOURNEY, cross
from topology.paths import SKIPPED
from topology.plan import make_plan
from topology.settings import Topology
from topology.transit import Transit


def arrivals(links, times, cuts=(), senders=0, size=986):
    """When packets from the first subnet reach the host in the second."""
    plan = make_plan(Topology(subnets={"a": {"hosts": {"x": 2}}, "b": {"hosts": {"y": 1}}}, links=links))
    journeys = np.zeros(len(times), JOURNEY)
    journeys["time"], journeys["size"] = times, size
    journeys["sender"], journeys["receiver"], journeys["balancer"] = senders, 2, -1
    transit, seen, start = Transit(plan, [plan.conditions()], [2], np.random.default_rng(0)), [], 0
    for end in [*sorted(cuts), np.inf]:
        seen += transit.advance(journeys[(times >= start) & (times < end)], end)[0]["time"].tolist()
        start = end
    return np.array(seen)


def test_delay_adds_up_over_four_links():
    links = {"default": {"delay": "1ms"}, "a": {"delay": "15ms"}}
    assert arrivals(links, np.array([1.0])) == pytest.approx([1.018], abs=1e-6)


def test_loss_takes_its_share_on_each_link():
    assert len(arrivals({"default": {"loss": "10%"}}, np.arange(20_000.0))) == pytest.approx(20_000 * 0.9**4, rel=0.02)


def test_a_full_link_carries_its_rate_behind_its_queue():
    seen = arrivals({"b": {"rate": "1Mbit"}}, np.arange(0, 10, 0.002))  # four times too much
    assert len(seen) == pytest.approx(10.1 * 125, abs=2)
    assert seen[-1] == pytest.approx(10.1, abs=0.01)


@given(st.lists(st.floats(0, 1), max_size=6), st.integers(0, 99))
def test_where_time_is_cut_makes_no_difference(cuts, seed):
    rng, links = np.random.default_rng(seed), {"x1": {"delay": "300ms"}, "a": {"rate": "2Mbit", "delay": "5ms"}}
    times, senders = np.sort(rng.random(300)), rng.integers(2, size=300)
    seen = arrivals(links, times, cuts, senders)
    assert seen.tolist() == arrivals(links, times, (), senders).tolist() == sorted(seen)


def test_jitter_is_drawn_afresh_for_each_packet_and_stretch():
    times = np.arange(4000.0)
    trips = arrivals({"a": {"delay": "20ms", "jitter": "10ms"}}, times, range(100, 4000, 100)) - times
    assert len(np.unique(trips)) == len(times)
    assert np.quantile(trips, [0, 0.25, 0.5, 1]) == pytest.approx([0.01, 0.015, 0.02, 0.03], abs=5e-4)


@pytest.mark.parametrize("crowding", [1, 8])
def test_packets_fare_as_if_moved_one_event_at_a_time(crowding):
    subnets = {name: {"hosts": {name + "host": 3}} for name in "abc"}
    links = {"default": {"delay": "1ms", "rate": "2Mbit"}, "a": {"delay": "40ms"}, "bhost2": {"delay": "400ms"}}
    plan, rng = make_plan(Topology(subnets=subnets, links=links)), np.random.default_rng(0)
    journeys = np.zeros(4000, JOURNEY)
    journeys["time"] = np.sort(2 * rng.random(4000) ** crowding + rng.uniform(0, 1e-3, 4000))
    journeys["size"] = rng.integers(40, 1500, 4000)
    journeys["sender"], journeys["balancer"] = rng.integers(9, size=4000), -1
    journeys["receiver"] = (journeys["sender"] + rng.integers(1, 9, 4000)) % 9

    paths = [[d for d in path if d != SKIPPED] for path in plan.path(journeys["sender"], journeys["receiver"]).T]
    events = [(j["time"], row, j["sender"], paths[row]) for row, j in enumerate(journeys)]
    expected, busy = [event[:3] for event in events], np.zeros(2 * len(plan.links))
    while events:
        now, row, _, path = heapq.heappop(events)
        if not path:
            expected.append((now, row, journeys[row]["receiver"]))
        elif (due := cross(plan.links.take(path[0]), busy[path[0]], now, journeys[row]["size"] + ETHERNET, 1, 0)) >= 0:
            busy[path[0]] = due
            heapq.heappush(events, (due, row, -1, path[1:]))

    transit = Transit(plan, [plan.conditions()], range(9), rng)
    assert transit.advance(journeys, np.inf)[0].tolist() == sorted(expected)
    assert transit.dropped == 2 * len(journeys) - len(expected) > 0
