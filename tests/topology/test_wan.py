import heapq
import itertools
import json
import socket
import time

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from notation import ETHERNET, SettingError
from testbed.config.faults import Fault
from testbed.plan.timeline import make_timeline
from topology.links import JOURNEY, cross
from topology.network import Network
from topology.paths import SKIPPED
from topology.plan import dotted, make_plan
from topology.probe import probe, receive_stamped, stamped_socket
from topology.settings import Topology
from topology.transit import Transit

RING = {"ab": ("a", "b", 2), "bc": ("b", "c", 3), "cd": ("c", "d", 4), "da": ("d", "a", 12)}


def network_of(wan=RING, **more):
    """A host at each router."""
    routers = sorted({end for link in wan.values() for end in link[:2]})
    settings = {
        "routers": routers,
        "wan": {name: {"between": (one, other), "delay": f"{ms}ms"} for name, (one, other, ms) in wan.items()},
        "subnets": {f"{name}_lan": {"router": name, "hosts": {f"{name}_web": 1}} for name in routers},
    }
    return make_plan(Topology(**settings | more))


def from_file(tmp_path, content, **more):
    (path := tmp_path / "backbone").write_bytes(content if isinstance(content, bytes) else content.encode())
    return make_plan(Topology(backbone=path, subnets={"lan": {"hosts": {"web": 1}}}, **more))


@given(st.integers(2, 9), st.integers(0, 999))
def test_routes_are_the_shortest_over_the_links_that_are_up(count, seed):
    rng = np.random.default_rng(seed)
    pairs = [(n, rng.integers(n)) for n in range(1, count)] + [rng.choice(count, 2, replace=False) for _ in range(4)]
    wan = {f"w{n}": (f"r{one}", f"r{other}", int(rng.integers(5))) for n, (one, other) in enumerate(pairs)}
    plan, cut = network_of(wan), rng.choice([*wan], 2).tolist()
    [phase] = make_timeline([Fault(at="0s", link=name, down=True) for name in cut], plan, 1)
    graph = nx.MultiGraph()
    graph.add_nodes_from(plan.backbone.routers)
    graph.add_weighted_edges_from(link for name, link in wan.items() if name not in cut)
    shortest = dict(nx.all_pairs_dijkstra_path_length(graph))
    for one, other in itertools.permutations(range(count), 2):
        ms = None if plan.unrouted(one, other, phase.routes) else round(1e3 * plan.trip(one, other, phase.routes))
        assert ms == shortest[f"r{one}"].get(f"r{other}")


def test_each_direction_has_its_own_settings_and_route():
    plan = network_of(links={"ab": {"upstream": {"delay": "50ms"}}, "a_lan": {"downstream": {"delay": "1ms"}}})
    assert plan.along(plan.links["delay"], [0, 1], [1, 0]) == pytest.approx([0.012 + 0.004 + 0.003, 0.002 + 0.001])


def test_a_full_link_holds_its_queue():
    plan = network_of(links={"ab": {"rate": "1Mbit", "queue": "400ms"}})
    journeys = np.zeros(200, JOURNEY)
    journeys["size"], journeys["receiver"], journeys["balancer"] = 986, 1, -1
    seen = Transit(plan, [plan.conditions()], [1], np.random.default_rng(0)).advance(journeys, np.inf)[0]
    assert len(seen) == pytest.approx(0.4 * 125, abs=1)


@pytest.mark.parametrize("cuts", [(), (0.01, 0.2, 0.21, 0.7)])
def test_packets_cross_the_wan_as_if_moved_one_event_at_a_time(cuts):
    plan, rng = network_of(links={"default": {"rate": "2Mbit"}, "bc": {"rate": "1Mbit"}}), np.random.default_rng(0)
    journeys = np.zeros(1500, JOURNEY)
    journeys["time"], journeys["size"] = np.sort(rng.random(1500)), rng.integers(40, 1500, 1500)
    journeys["sender"], journeys["balancer"] = rng.integers(4, size=1500), -1
    journeys["receiver"] = (journeys["sender"] + rng.integers(1, 4, 1500)) % 4

    paths = [[d for d in path if d != SKIPPED] for path in plan.path(journeys["sender"], journeys["receiver"]).T]
    events = [(j["time"], row, paths[row]) for row, j in enumerate(journeys)]
    expected, busy = [(j["time"], j["sender"]) for j in journeys], np.zeros(plan.links.size)
    while events:
        now, row, path = heapq.heappop(events)
        if not path:
            expected.append((now, journeys[row]["receiver"]))
        elif (due := cross(plan.links.take(path[0]), busy[path[0]], now, journeys[row]["size"] + ETHERNET, 1, 0)) >= 0:
            busy[path[0]] = due
            heapq.heappush(events, (due, row, path[1:]))

    transit, seen = Transit(plan, [plan.conditions()], range(4), rng), []
    for start, end in itertools.pairwise([0, *cuts, np.inf]):
        sent = journeys[(journeys["time"] >= start) & (journeys["time"] < end)]
        seen += transit.advance(sent, end)[0][["time", "node"]].tolist()
    assert seen == sorted(expected)
    assert transit.dropped == 2 * len(journeys) - len(expected) > 0


def test_the_real_network_takes_the_planned_routes_and_forwards_a_port(in_seal):
    hidden = {
        "nat": {"gate": {"hides": "c_lan", "forward": {"80": "portal"}}, "home": {"hides": "a_lan"}},
        "balancers": {"portal": {"backends": "c_web"}},
    }
    plan = network_of(links={"ab": {"upstream": {"delay": "6ms"}}}, **hidden)
    timeline = make_timeline([Fault(at="1s", link="bc", down=True)], plan, 2)

    def measure():
        network, trips = Network(plan, timeline), []
        probe(network)
        with network.inside("c_web1"):
            listener, receiver = socket.create_server(("", 80)), stamped_socket(80)
        receiver.settimeout(5)
        with network.inside("a_web1"):
            sender = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
            socket.create_connection((dotted(plan.nats["gate"]), 80), timeout=5)
        for phase in timeline:
            network.apply(phase)
            trips.append(np.inf)
            for _ in range(10):
                sent = time.time_ns()
                sender.sendto(b"", (dotted(plan.nats["gate"]), 80))
                trips[-1] = min(trips[-1], (receive_stamped(receiver)[2] - sent) / 1e6)
        return listener.accept()[1][0], trips

    source, trips = in_seal(measure)
    assert source == dotted(plan.nats["home"])
    assert trips == pytest.approx([6 + 3, 12 + 4], abs=2)


GML = """graph [
  node [ id 0 label "São Paulo" Latitude 0 Longitude 0 ]
  node [ id 1 label "None" Latitude 0 Longitude 9 ]
  node [ id 2 label "None" ]
  edge [ source 0 target 1 ]
  edge [ source 0 target 1 ]
  edge [ source 1 target 2 ]
  edge [ source 2 target 2 ]
]"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_gml_with_parallel_links_and_missing_places(tmp_path, encoding):
    plan = from_file(tmp_path, GML.replace("\n", "\r\n").encode(encoding))
    assert plan.backbone.routers == ["Sao_Paulo", "None", "None_2"]
    assert [*plan.backbone.wan] == ["Sao_Paulo-None", "Sao_Paulo-None_2", "None-None_2"]
    assert plan.links["delay"][2:].ravel() == pytest.approx([0.005] * 6, abs=1e-5)  # 9 degrees are 1,000 km
    assert "no length for 1 of its 3 links" in plan.backbone.notes[0]


def test_a_label_with_no_latin_letter_gives_way_to_the_id(tmp_path):
    assert from_file(tmp_path, GML.replace("São Paulo", "東京")).backbone.routers[0] == "r0"


def test_graphml_and_json_give_the_same_backbone(tmp_path):
    graph = nx.Graph([("oslo", "bern", {"dist": 1400.0}), ("bern", "7", {"dist": 200.0})])
    texts = ["\n".join(nx.generate_graphml(graph))]
    texts += [json.dumps(nx.node_link_data(graph, edges=key)) for key in ("links", "edges")]
    for text in texts:
        plan = from_file(tmp_path, text, links={"default": {"delay": "9ms"}, "bern-r7": {"delay": "3ms"}})
        assert plan.backbone.routers == ["oslo", "bern", "r7"]
        assert plan.links["delay"][:, 0] == pytest.approx([0.009, 0.009, 0.007, 0.003])


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "cannot be read"),
        (GML[:-30], "cannot be read"),
        ("<html></html>", "cannot be read"),
        ('{"nodes": 3}', "cannot be read"),
        ("graph [ ]", "has 0 nodes"),
        (GML.replace("Longitude 9", 'Longitude "9,5"'), 'Longitude of "9,5"'),
        (GML.replace("source 1 target 2", "source 1 target 0"), "split, with no way from Sao_Paulo to None_2; join"),
    ],
)
def test_a_bad_backbone_file_is_refused(tmp_path, content, complaint):
    with pytest.raises(SettingError, match=complaint):
        from_file(tmp_path, content)
