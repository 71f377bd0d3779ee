import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from topology.plan import make_plan
from topology.settings import Topology
from topology.transit import JOURNEY, Transit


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
