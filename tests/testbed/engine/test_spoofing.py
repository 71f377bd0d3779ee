"""Spoofed flows and pings across a NAT and a balancer, on both engines."""

import socket
import time
from ipaddress import IPv4Address
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from testbed.engine.emulate.live.job import Clock
from testbed.engine.emulate.live.sender import Sender
from testbed.engine.observation import observe
from testbed.plan.seeds import Purpose, RandomStreams
from testbed.plan.workload import plan_run
from topology.network import Network
from topology.plan import FORGED
from topology.port_maps import source_hash
from traffic.capture import Capture
from traffic.flows import ICMP

SCENARIO = """
duration: 2s
topology:
  subnets:
    home: {hosts: {hidden: 2}}
    street: {hosts: {open: 2}}
    shop: {hosts: {web: 3, neighbour: 1}}
  nat: {gate: {hides: home}}
  balancers: {store: {backends: web, policy: source_hash}}
kinds:
  pings: {proto: icmp, turns: 3, request: 1000B, lasts: 0.1s}
traffic:
  honest: {kind: pings, from: [hidden, open], to: [store, web1], rate: 100/s, for: 0.3s}
attacks:
  syns: &spoofed {kind: syn_flood, from: [hidden, open], to: [store, web1], rate: 100/s, for: 0.3s, spoof: true}
  pings: {<<: *spoofed, kind: pings}
  queries: {<<: *spoofed, kind: amplification}
  nearby: {<<: *spoofed, kind: pings, from: neighbour, to: web}
  at_home: {<<: *spoofed, from: hidden1, to: hidden2}
detectors: {run: [always], window: 1s, hosts: [hidden, open, web, neighbour, store]}
"""
FIELDS = ["node", "outgoing", "src", "dst", "sport", "dport", "proto", "size", "flags", "ack", "reply"]


@pytest.fixture
def scenario(tmp_path):
    (tmp_path / "spoofing.yaml").write_text(SCENARIO)
    return tmp_path / "spoofing.yaml"


def simulated(site):
    workload = plan_run(site)
    seen = observe(site, workload, RandomStreams(Purpose.RUN, 1), tail=True)
    return workload, np.concatenate([window.packets for window in seen])


def is_forged(addresses):
    return np.array([IPv4Address(int(address)) in FORGED for address in addresses])


def test_targets_see_forged_addresses_or_the_nats_and_no_answer_comes_back(make_site, scenario):
    site = make_site("traffic=null", "attacks.at_home=null", scenario=scenario)
    (workload, packets), plan = simulated(site), site.plan
    flows, hidden = workload.flows, np.isin(workload.flows["client"], plan.groups["hidden"])
    assert is_forged(workload.forged).all() and len(set(workload.forged)) == len(flows) > 80
    assert (workload.public == np.where(hidden, plan.nats["gate"], workload.forged)).all()
    balanced = flows["target"] != flows["server"]
    assert flows["server"][balanced].tolist() == [
        plan.groups["web"][source_hash(a) % 3] for a in workload.public[balanced]
    ]

    at_web = packets[np.isin(packets["node"], plan.groups["web"])]
    assert set(at_web["src"][~at_web["outgoing"]]) == set(at_web["dst"][at_web["outgoing"]]) == set(workload.public)
    at_senders = packets[np.isin(packets["node"], flows["client"])]
    assert at_senders["outgoing"].all() and is_forged(at_senders["src"]).all()
    assert len(at_senders) == flows["packets_out"].sum()


@pytest.mark.parametrize("settings", [(), ("traffic=null", "faults=[{at: 0s, partition: [[open, neighbour], web]}]")])
def test_real_namespaces_see_the_same_packets_and_the_router_ends_the_answers(make_site, scenario, in_seal, settings):
    site = make_site(*settings, scenario=scenario)
    (workload, expected), plan = simulated(site), site.plan
    answers = workload.flows["packets_back"][workload.forged > 0].sum()

    def router_counters(network):
        with network.inside("router"):
            lines = [line.split() for line in Path("/proc/thread-self/net/snmp").read_text().splitlines()]
        return {
            name: int(n)
            for names, row in zip(lines[:4:2], lines[1:4:2], strict=True)
            for name, n in zip(names[1:], row[1:], strict=True)
        }

    def run():

        network, captures = Network(plan, site.timeline), []
        network.arm(workload.port_maps)
        network.apply(site.timeline[-1])
        for node in site.agents.tolist():
            with network.inside(network.name(node)):
                captures.append(Capture("eth0", int(plan.address[node]), node, 4096, node >= plan.hosts))
        wires = {host: network.wire_socket(host) for host in range(plan.hosts)}
        list(Sender(plan, workload, wires).send(workload.packets(2), Clock(time.time_ns(), 1)))
        seen = []
        for _ in range(400):  # until all have arrived
            seen += [capture.read(0) for capture in captures]
            router = router_counters(network)
            if sum(map(len, seen)) >= len(expected) and router["InReceives"] - router["ForwDatagrams"] >= answers:
                break
            time.sleep(0.05)
        time.sleep(0.2)  # for any that should not arrive
        seen, router = np.concatenate(seen + [capture.read(0) for capture in captures]), router_counters(network)
        return seen, router, {name for _, name in socket.if_nameindex()}, Path("/proc/net/route").read_text()

    seen, router, devices, routes = in_seal(run)
    assert sorted(seen[FIELDS].tolist()) == sorted(expected[FIELDS].tolist())
    assert is_forged(seen["dst"]).sum() > 100 and (seen["proto"] == ICMP).sum() > 500
    # Every answer to a spoofed flow went into the router and not out again, and drew no error.
    assert (router["InReceives"] - router["ForwDatagrams"], router["OutMsgs"]) == (answers, 0)
    assert len(routes.splitlines()) <= 1 and not any(name.startswith(("eth", "en")) for name in devices)  # no way out


def test_a_spoofed_run_exports_its_forged_addresses(testbed, scenario):
    run = testbed.run(scenario)
    assert any("A NAT replaced the forged address" in note for note in run.metrics["notes"])
    testbed("export", run.folder, "--out", run.folder / "set")
    flows = pl.read_csv(run.folder / "set/flows.csv")
    assert (flows["src"].str.starts_with("240.") == (flows["label"] != "benign")).all()
    behind_nat = flows.filter(pl.col("client").str.starts_with("hidden") & (pl.col("label") != "at_home"))
    assert behind_nat["src_after_nat"].n_unique() == 1
