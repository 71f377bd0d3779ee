import socket
from collections import Counter

import numpy as np
import pytest

from notation import RunError
from topology import seal
from topology.network import Network
from topology.plan import dotted, mac, make_plan
from topology.port_maps import MAPPED_PORT
from topology.probe import probe
from topology.settings import Topology


def shop(policy="random", **links):
    subnets = {"out": {"hosts": {"client": 3}}, "shop": {"hosts": {"web": 3}}}
    balancers = {"store": {"backends": "web", "policy": policy}}
    return make_plan(Topology(subnets=subnets, nat={"gate": {"hides": "out"}}, balancers=balancers, links=links))


def test_nothing_is_built_outside_the_seal():
    with pytest.raises(RunError, match="outside the seal"):
        Network(shop())
    with pytest.raises(RunError, match="refusing to start"):
        seal.enter()


@pytest.mark.parametrize(("policy", "shares"), [("round_robin", [20, 20, 20]), ("source_hash", [60]), ("random", None)])
def test_ordinary_tcp_crosses_nat_and_balancer(in_seal, policy, shares):
    plan = shop(policy, default={"delay": "0.2ms"})

    def connect():
        import select

        network, listeners, seen = Network(plan), [], []
        for name in ("web1", "web2", "web3"):
            with network.inside(name):
                listeners.append(socket.create_server(("", 80)))
        for number in range(60):
            with network.inside(f"client{number % 3 + 1}"):
                client = socket.create_connection((dotted(plan.address[plan.balancers["store"].node]), 80), timeout=5)
            [listener] = select.select(listeners, [], [], 5)[0]
            server, (source, _) = listener.accept()
            server.sendall(b"x" * 5000)
            server.close()
            seen.append((listeners.index(listener), source, len(client.makefile("rb").read())))
        return seen

    backends, sources, sizes = zip(*in_seal(connect), strict=True)
    assert set(sources) == {dotted(plan.nats["gate"])}
    assert set(sizes) == {5000}
    assert list(Counter(backends).values()) == shares if shares else len(set(backends)) == 3


def test_the_probe_notices_a_host_that_is_cut_off_and_a_wrong_delay(in_seal):
    plan = shop(default={"delay": "2ms"})

    def damage():
        network, errors = Network(plan), []
        sound, faster = probe(network), plan.conditions()
        faster.links["delay"][0] = 0
        for harm in (lambda: network.apply(faster), lambda: seal.call(["ip", "link", "set", "port1", "nomaster"])):
            harm()
            try:
                probe(network)
            except RunError as error:
                errors.append(str(error))
        return sound, errors

    sound, errors = in_seal(damage)
    assert sound["hosts"] == 6
    assert "round trip from client1" in errors[0]
    assert "cannot be reached, first client2" in errors[1]


def test_every_host_of_a_large_network_is_reachable(in_seal):
    plan = make_plan(Topology(subnets={"site": {"hosts": {"web": 125}, "copies": 2}}))
    assert in_seal(lambda: probe(Network(plan)))["hosts"] == 250


def test_the_prompt_works(testbed, small):
    said = testbed("shell", small, text="client1 ping -c 1 web1\nweb1 ping -c 1 -W 0.3 client1\npingpair\nexit\n")
    assert said.count("1 packets transmitted, 1 received") == 1  # the NAT hides client1
    assert "0% dropped" in said


def test_jitter_that_netem_would_cut_goes_through_the_relay(in_seal):
    plan = shop(web1={"delay": "1s", "jitter": "1s"})

    def build():
        import topology.network

        topology.network.has_netem = lambda: True
        network = Network(plan, slowdown=3)
        return network.shaping, network.relay.links["jitter"].tolist()

    assert in_seal(build) == ("relay", [[3.0, 3.0]])


def test_planned_pings_cross_nat_and_balancer_by_their_id(in_seal):
    plan = shop()
    store = plan.balancers["store"].node
    port_maps = [(0, store, 4, 1025), (1, store, 5, 40000), (2, 3, 3, 260)]
    address, public = [dotted(each) for each in plan.address], dotted(plan.nats["gate"])

    def ping():
        from scapy.layers.inet import ICMP, IP, Ether

        network, seen = Network(plan), []
        network.arm(np.array([(*row, False) for row in port_maps], MAPPED_PORT))

        def cross(sender, receiver, to, kind, number):
            with network.inside(network.name(receiver)):
                tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(0x0800))
            tap.settimeout(5)
            frame = Ether(src=mac(plan.address[sender]), dst=mac(plan.subnets[plan.subnet[sender]].gateway))
            frame /= IP(src=address[sender], dst=to) / ICMP(type=kind, id=number)
            network.wire_socket(sender).send(bytes(frame))
            packet = Ether(tap.recv(1514))
            return packet[IP].src, packet[IP].dst, packet[ICMP].id

        for client, target, server, number in port_maps:
            seen.append(cross(client, server, address[target], "echo-request", number))
            seen.append(cross(server, client, public, "echo-reply", number))
        return seen

    expected = []
    for client, target, server, number in port_maps:
        expected += [(public, address[server], number), (address[target], address[client], number)]
    assert in_seal(ping) == expected
