"""Packets that do not arrive: nothing answers them, and the results count them."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from testbed.plan.workload import plan_run
from traffic.outages import OUTAGE, Outages

ONLY_THE_FLOOD = {"traffic": "null", "attacks__flood": "{at: 0s, for: 2s, rate: 100/s}"}
ENGINES = "simulate", "emulate"


def totals(run, hosts, *features):
    return run.table("windows").filter(pl.col("host").str.starts_with(hosts)).select(*features).sum().row(0)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_flood_whose_senders_are_cut_off_is_no_attack(testbed, engine):
    run = testbed.run(engine=engine, duration="3s", **ONLY_THE_FLOOD, faults="[{at: 0s, link: bot, down: true}]")
    assert totals(run, "web", "packets_in", "packets_out") == (0, 0)
    assert run.metrics["detectors"]["always"]["attacks"] == 0
    packets, flows = run.metrics["packets"], len(run.table("flows"))
    assert packets["lost"]["attack"]["link_down"] == packets["sent"] == packets["withheld"] == flows > 100

    testbed("export", run.folder, "--out", run.folder / "set", "--pcap", "none")
    assert pl.read_csv(run.folder / "set/flows.csv")["packets_back"].sum() == 0


@pytest.mark.parametrize("engine", ENGINES)
def test_a_server_counts_no_answer_to_an_opening_packet_that_was_lost(testbed, engine):
    lookups = "{lookups: {rate: 200/s, for: 2s}, browsing: null}"
    settings = ONLY_THE_FLOOD | {"traffic": lookups, "topology__links__outside__loss": "30%"}
    run = testbed.run(engine=engine, duration="3s", **settings)
    flows = run.table("flows")
    for hosts, sent in (("web", (flows["attack"] > 0).sum()), ("dns", (flows["attack"] == 0).sum())):
        arrived, answers, opened_here = totals(run, hosts, "packets_in", "packets_out", "flows_out")
        assert (answers, opened_here) == (arrived, 0)
        assert arrived == pytest.approx(0.7 * sent, rel=0.2)


def test_a_simulated_client_gets_no_answer_to_an_opening_packet_that_was_lost(testbed):
    run = testbed.run(**ONLY_THE_FLOOD, topology__links__outside__loss="50%", detectors__hosts="[web, bot]")
    sent, answered = totals(run, "bot", "packets_out", "packets_in")
    assert answered == pytest.approx(sent / 4, rel=0.3)


def test_a_late_opening_packet_gets_its_answer_and_a_full_queue_is_counted(testbed):
    flood = "{at: 0s, for: 2s, rate: 1000/s}"
    run = testbed.run(traffic="null", attacks__flood=flood, topology__links__shop__rate="200kbit")
    arrived, answers = totals(run, "web", "packets_in", "packets_out")
    lost = run.metrics["packets"]["lost"]
    assert arrived == answers < 0.7 * len(run.table("flows"))
    assert lost["attack"]["full_queue"] >= len(run.table("flows")) - arrived
    assert sum(lost["attack"].values()) == lost["attack"]["full_queue"] and not any(lost["benign"].values())


def test_a_partition_silences_open_connections_while_it_lasts(testbed):
    logins = "{browsing: null, lookups: null, logins: {kind: ssh, from: client, to: dns, rate: 50/s, for: 1s}}"
    fault = "[{at: 2s, for: 2s, partition: [client, dns]}]"
    run = testbed.run(traffic=logins, attacks="null", faults=fault, detectors__hosts="dns")
    sent = run.table("windows").group_by("window").agg(pl.sum("packets_out")).sort("window")["packets_out"]
    assert (sent > 0).to_list() == [True, True, False, False, True, True]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9)), unique=True))
def test_a_flow_is_cut_off_in_exactly_its_outages(seconds):
    outages = Outages(np.array([(flow, start, start + 1) for flow, start in seconds], OUTAGE))
    flows, times = (grid.ravel() for grid in np.meshgrid(np.arange(5), np.arange(0, 11, 0.5)))
    expected = [(flow, int(time)) in seconds for flow, time in zip(flows, times, strict=True)]
    assert outages.cut_off(flows, times).tolist() == expected


PINGS = {
    "kinds": "{pings: {proto: icmp, turns: 20, lasts: 1s}, talk: {like: pings, proto: udp, response: 2kB}}",
    "traffic": "{browsing: null, lookups: {kind: talk, from: client, rate: 20/s, for: 2s}}",
    "attacks__flood": "{kind: pings, at: null, for: 2s, rate: 20/s}",
    "detectors__hosts": "[web, dns, bot]",
}


@pytest.mark.parametrize("engine", ENGINES)
def test_each_turn_is_answered_if_its_own_request_arrived(testbed, engine):
    run = testbed.run("tests/small.yaml", engine, **PINGS, topology__links__outside__loss="30%")
    flows = run.table("flows")
    for hosts, each, sent in (("web", 1, (flows["attack"] > 0).sum()), ("dns", 2, (flows["attack"] == 0).sum())):
        arrived, answers, opened_here = totals(run, hosts, "packets_in", "packets_out", "flows_out")
        assert (answers, opened_here) == (each * arrived, 0)
        assert arrived == pytest.approx(0.7 * 20 * sent, rel=0.1)
    if engine == "simulate":
        sent, answered = totals(run, "bot", "packets_out", "packets_in")
        assert answered == pytest.approx(0.49 * sent, rel=0.1)


def test_pings_that_begin_in_an_outage_are_answered_once_it_ends(make_site):
    settings = [f"{key.replace('__', '.')}={value}" for key, value in PINGS.items()]
    site = make_site(
        *settings, "traffic=null", "attacks.flood.for=0.5s", "faults=[{at: 0s, for: 0.7s, link: bot, down: true}]"
    )
    planned = plan_run(site).schedule().until(np.inf)
    through, answers = planned[~planned["back"] & (planned["time"] >= 0.7)], planned[planned["back"]]
    assert sorted(answers[["flow", "ack"]].tolist()) == sorted(through[["flow", "ack"]].tolist())
    assert 0 < len(answers) < len(planned) / 2
