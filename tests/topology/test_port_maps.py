import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from topology.plan import LIVE_PORT, make_plan
from topology.port_maps import assign_ports, balance
from topology.settings import Topology
from traffic.flows import FLOW


def routed(count, seconds, seed, clients=10):
    subnets = {"out": {"hosts": {"client": clients}}, "shop": {"hosts": {"web": 4}}}
    topology = Topology(subnets=subnets, nat={"gate": {"hides": "out"}}, balancers={"store": {"backends": "web"}})
    plan, rng, flows = make_plan(topology), np.random.default_rng(seed), np.zeros(count, FLOW)
    flows["start"], flows["duration"] = np.sort(rng.uniform(0, seconds, count)), rng.exponential(1, count)
    flows["client"] = rng.choice(plan.groups["client"], count)
    flows["target"] = rng.choice([plan.balancers["store"].node, plan.groups["web1"][0]], count)
    flows["server"] = balance(plan, flows["client"], flows["target"], rng)
    flows["sport"], port_maps = assign_ports(plan, flows, rng)
    return flows, port_maps


@given(st.integers(0, 3000), st.floats(1, 5000), st.integers(0, 99), st.integers(1, 250))
def test_a_port_stands_for_one_client_and_backend(count, seconds, seed, clients):
    flows, port_maps = routed(count, seconds, seed, clients)
    by_port = {port: (client, target, server) for client, target, server, port, _ in port_maps.tolist()}
    assert len(by_port) == len(port_maps)
    assert all(by_port[port] == tuple(ends) for port, *ends in flows[["sport", "client", "target", "server"]].tolist())
    assert all(1024 <= port < LIVE_PORT for port in by_port)


def test_far_more_flows_than_ports_never_share_one_at_once():
    flows, _ = routed(400_000, 4000, 1)
    flows = flows[np.lexsort([flows["start"], flows["sport"]])]
    reused = np.diff(flows["sport"].astype(int)) == 0
    assert reused.sum() > 300_000
    assert (flows["start"][1:] - (flows["start"] + flows["duration"])[:-1])[reused].min() > 15


def test_a_port_range_does_not_give_its_client_away():
    flows, _ = routed(20_000, 200, 2)
    assert abs(np.corrcoef(flows["sport"], flows["client"])[0, 1]) < 0.05
