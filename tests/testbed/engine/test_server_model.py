"""The model of TCP and nginx, and the figures of service."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from testbed.engine.observation import observe
from testbed.metrics.service import Service, measure_service
from testbed.plan.seeds import Purpose, RandomStreams
from testbed.plan.workload import plan_run
from traffic.flows import SYN
from traffic.servers.requests import IDLE_S

JUNK = "kinds.junk={proto: udp, turns: 10, lasts: 0.5s, request: 1400B}"


@pytest.fixture
def model(make_site):
    def run(*changes, detectors=None):
        site = make_site("detectors.run=[always]", *changes, scenario="outage")
        workload = plan_run(site)
        windows = list(observe(site, workload, RandomStreams(Purpose.RUN, 1), tail=True))
        service = Service.of(workload, windows[-1].servers.state.results, site.duration)
        return measure_service(site, workload, service, detectors or {}), service, windows

    return run


def test_held_connections_deny_service_until_they_stop(model):
    figures, *_ = model()
    [attack] = figures["per_attack"]
    assert attack["before"]["served"] == figures["served_without_attack"] == 1
    assert attack["during"]["served"] == figures["served_under_attack"] < 0.3
    assert attack["after"]["served"] > 0.95
    assert attack["lost"] == figures["failed"]["refused"] == round(figures["requests"] * (1 - figures["served"]))
    assert 72 < figures["latency_ms"]["p50"] < 80  # two round trips of 36 ms


@pytest.mark.parametrize("attack", ["{kind: abandoned_connections}", "{kind: syn_flood, rate: 600/s}"])
def test_nginx_withstands_silent_connections_and_syns(model, attack):
    assert model(f"attacks.hold={attack}")[0]["served"] == 1


def test_a_flood_that_fills_a_link_makes_requests_time_out(model):
    figures, _, windows = model(JUNK, "attacks.hold={kind: junk, rate: 350/s}", "topology.links.shop={rate: 10Mbit}")
    assert figures["served_under_attack"] < 0.5 and figures["served_without_attack"] == 1
    assert figures["failed"]["timed_out"] > 0 == figures["failed"]["refused"]
    assert windows[-1].counts.losses()["lost"]["benign"]["full_queue"] > 1000


def test_a_syn_is_sent_again_after_one_second_and_after_three(model):
    _, service, _ = model("attacks.hold=null", "faults=[{at: 10s, for: 10s, link: shop, down: true}]")
    for (first, last), wait in {(19.05, 19.9): 1, (17.05, 18.9): 3}.items():
        assert np.median(service.latency[service.between(first, last)]) == pytest.approx(wait + 0.1, abs=0.025)
    assert service.lost(10, 16.9) == len(service.between(10, 16.9))


def test_a_slow_customer_is_timed_from_its_last_piece(model):
    kind = "kinds.slow={like: http, turns: 4, request: 100B, response: 1kB, lasts: 8s}"
    figures, *_ = model(kind, "attacks.hold=null", "traffic.browsing={kind: slow, rate: 5/s}")
    assert figures["served"] == 1
    assert 34 < figures["latency_ms"]["p50"] < 40


def test_harm_is_counted_up_to_each_first_alert(model):
    figures, service, _ = model()
    start = figures["per_attack"][0]["start_s"]
    results = {"quick": (True, 1), "slow": (True, 20), "blind": (False, 45), "ringing": (None, None)}
    detectors = {
        name: {"per_attack": [{"name": "hold", "start_s": start, "caught": caught, "time_to_detect_s": seconds}]}
        for name, (caught, seconds) in results.items()
    }
    [attack] = model(detectors=detectors)[0]["per_attack"]
    slow = int((service.counted & np.isnan(service.latency) & (service.start < start + 20)).sum())
    assert attack["lost_before_alert"] == {"quick": 0, "slow": slow, "blind": attack["lost"], "ringing": None}
    assert 0 < slow < attack["lost"]


def test_the_length_of_a_step_changes_nothing(model):
    lossy = "topology.links.outside.loss=5%"
    (_, coarse, windows), (_, fine, steps) = model(lossy), model(lossy, "detectors.window=0.5s")
    assert np.array_equal(coarse.latency, fine.latency, equal_nan=True)
    assert np.array_equal(*(np.concatenate([seen.packets for seen in own]) for own in (windows, steps)))


def test_a_balancer_sees_every_connection_of_its_backends(model):
    *_, windows = model("detectors.hosts=[web, store]", "duration=15s")
    packets = np.concatenate([seen.packets for seen in windows])
    syns = np.bincount(packets["node"][packets["flags"] == SYN])
    assert syns[-1] == pytest.approx(syns[:-1].sum(), abs=2) and syns[-1] > 300


@settings(max_examples=15)
@given(
    st.sampled_from(["slow_connections", "abandoned_connections", "http_flood", "syn_flood", "bulk"]),
    st.sampled_from([0, 3, 30]),
    st.sampled_from([1, 5, 64]),
)
def test_every_slot_is_free_again_in_the_end(make_site, kind, loss, slots):
    site = make_site(
        "detectors={run: [always], window: 30s}",
        f"duration={6 * IDLE_S}s",
        "traffic.browsing.for=5s",
        f"attacks.hold={{kind: {kind}, port: 80, rate: 30/s, at: 0s, for: 4s}}",
        f"topology.links.outside.loss={loss}%",
        f"servers.site.connections={slots}",
        scenario="outage",
    )
    for seen in observe(site, plan_run(site), RandomStreams(Purpose.RUN, 1)):
        listeners = seen.servers.state.listeners
        assert (
            (listeners["idle"] >= 0) & (listeners["idle"] <= listeners["held"]) & (listeners["held"] <= slots)
        ).all()
        assert (np.diff(seen.packets["time"]) >= 0).all()
    assert not listeners["held"].any() and not listeners["handshakes"].any()
