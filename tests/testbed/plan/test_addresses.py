"""Which addresses and ports a flow has at each end, as planned for both engines."""

import numpy as np
import pytest

from testbed.plan.workload import plan_run
from topology import port_maps
from topology.links import SIGHTING
from topology.plan import make_plan
from topology.settings import Topology


@pytest.fixture(scope="module")
def plan():
    subnets = {name: {"hosts": {f"{name}_host": 4}} for name in ("home", "cafe", "shop", "street")}
    nats = {"one": {"hides": "home"}, "other": {"hides": "cafe"}}
    return make_plan(
        Topology(subnets=subnets, nat=nats, balancers={"store": {"backends": "shop", "policy": "source_hash"}})
    )


def first(plan, *subnets):
    return np.array([plan.groups[f"{subnet}_host"][0] for subnet in subnets])


def test_each_nat_hides_its_own_hosts_and_only_from_outsiders(plan):
    clients, servers = first(plan, "home", "cafe", "street", "home"), first(plan, "shop", "shop", "shop", "home") + 1
    assert plan.public(clients, servers).tolist() == [plan.nats["one"], plan.nats["other"], *plan.address[clients[2:]]]


def test_a_flow_needs_a_lane_if_it_passes_a_nat_or_reaches_a_backend(plan):
    clients, servers = first(plan, "home", "street", "shop"), first(plan, "street", "shop", "street")
    assert port_maps.rewritten(plan, clients, servers).tolist() == [True, True, False]


def test_a_balancer_that_hashes_sources_cannot_tell_a_nats_hosts_apart(plan):
    store = np.full(4, plan.balancers["store"].node)
    hidden, seen = (
        port_maps.balance(plan, np.array(plan.groups[g]), store, None) for g in ("home_host", "street_host")
    )
    assert len(set(hidden)) == 1 < len(set(seen))


def test_a_backend_sees_the_nat_and_a_client_the_balancer(make_site):
    site = make_site("traffic.lookups=null")
    plan, workload = site.plan, plan_run(site)
    planned = next(workload.packets(2))
    flows, sightings = workload.flows[planned["flow"]], np.zeros(len(planned), SIGHTING)
    sightings["row"] = np.arange(len(planned))
    views = {
        "server": (plan.nats["gateway"], plan.address[flows["server"]]),
        "client": (plan.address[flows["client"]], plan.address[plan.balancers["store"].node]),
    }
    for end, (client, server) in views.items():
        sightings["node"] = flows[end]
        seen = workload.seen(planned, sightings, plan)
        assert np.array_equal(seen["src"], np.where(planned["back"], server, client))
        assert np.array_equal(seen["dst"], np.where(planned["back"], client, server))
