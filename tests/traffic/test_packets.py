import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scapy.layers import inet
from scapy.layers.l2 import Ether

from traffic import frames
from traffic.flows import ACK, FLOW, ICMP, OTHER, PACKET, SYN, TCP, UDP
from traffic.generate import generate, spans
from traffic.kinds import built_in
from traffic.meter import Meter
from traffic.schedule import Schedule
from traffic.settings import Stream

KINDS = built_in().kinds


def make_flows(kind, seconds=10, seed=0, rate="5/s", **settings):
    stream = Stream.model_validate({"kind": kind, "from": "a", "to": "b", "rate": rate} | settings)
    flows = generate(stream, KINDS[kind], [0, 1], [2, 3], (0, seconds), seconds, np.random.default_rng(seed))
    flows["sport"], flows["seed"], flows["lag"] = 1024 + np.arange(len(flows)) % 60000, np.arange(len(flows)), 0.01
    return flows


def at_server(planned, flows):
    packets, flow, back = np.zeros(len(planned), PACKET), flows[planned["flow"]], planned["back"]
    for name in ("time", "seq", "ack", "size", "flags"):
        packets[name] = planned[name]
    packets["proto"], packets["outgoing"] = flow["proto"], back
    for one, other, near, far in (("src", "dst", "client", "target"), ("sport", "dport", "sport", "dport")):
        packets[one], packets[other] = np.where(back, flow[far], flow[near]), np.where(back, flow[near], flow[far])
    return packets


@given(st.sampled_from(list(KINDS)), st.integers(0, 999))
def test_the_meter_gives_back_the_flows_that_were_planned(kind, seed):
    flows = make_flows(kind, seed=seed)
    meter = Meter(idle=1e9)
    meter.feed(at_server(Schedule(flows).until(np.inf), flows))
    records = np.sort(meter.close(np.inf), order="sport")
    for name in ("client", "sport", "dport", "packets_out", "packets_back", "bytes_out", "bytes_back"):
        assert records[name].tolist() == flows[name].tolist()
    assert records["first"] == pytest.approx(flows["start"])


@given(st.sampled_from(list(KINDS)), st.lists(st.floats(0, 20), max_size=8))
def test_how_time_is_sliced_does_not_change_the_packets(kind, cuts):
    flows = make_flows(kind)
    schedule = Schedule(flows)
    pieces = [row for end in [*sorted(cuts), np.inf] for row in schedule.until(end).tolist()]
    assert pieces == Schedule(flows).until(np.inf).tolist()


@given(st.integers(0, 40), st.integers(0, 40), st.integers(0, 5), st.sampled_from([TCP, UDP]), st.integers(40, 1500))
def test_any_recorded_flow_keeps_its_packets_and_bytes(out, back, state, proto, size):
    flows = np.zeros(1, FLOW)
    flows[["packets_out", "packets_back", "bytes_out", "bytes_back"]] = out, back, out * size, back * size
    flows[["state", "proto", "duration"]] = state, proto, 1.0
    planned = Schedule(flows).until(np.inf)
    assert [(~planned["back"]).sum(), planned["back"].sum()] == [out, back]
    assert planned["size"].sum() == (out + back) * size


def test_a_connection_shakes_hands_and_acknowledges_what_was_sent():
    flows = make_flows("http")[:1]
    planned = Schedule(flows).until(np.inf)
    assert planned["flags"][:3].tolist() == [SYN, SYN | ACK, ACK]
    assert planned["time"][1] - planned["time"][0] == pytest.approx(0.01)
    assert (int(planned["ack"][-1]) - int(planned["seq"][1])) % 2**32 == (
        planned["size"][planned["back"]] - 40
    ).sum() + 2


def test_a_lone_syn_is_a_flow_and_its_retry_is_not_another():
    packets, meter = np.zeros(3, PACKET), Meter()
    packets["proto"], packets["flags"], packets["dst"], packets["seq"] = TCP, SYN, 1, [7, 7, 8]
    assert meter.feed(packets).tolist() == [0, 0, 1]


def test_http_averages_twenty_packets_with_a_heavy_tail():
    flows = make_flows("http", rate="3000/s")
    packets = flows["packets_out"] + flows["packets_back"]
    assert packets.mean() == pytest.approx(20, abs=2)
    assert packets.max() > 20 * np.median(packets)


@pytest.mark.parametrize(
    ("settings", "halves"), [({}, (6000, 6000)), ({"shape": "ramped"}, (1500, 4500)), ({"shape": "pulsed"}, (6000, 0))]
)
def test_shapes(settings, halves):
    starts = make_flows("dns", 12, rate="1000/s", **settings)["start"]
    assert ((starts < 6).sum(), (starts >= 6).sum()) == pytest.approx(halves, rel=0.08)


def test_swing_and_abandon():
    flows = make_flows("http", 600, rate="300/s", swing="25%", abandon="10%")
    per_second = np.bincount((flows["start"] // 30).astype(int)) / 30
    assert (per_second.min(), per_second.max()) == pytest.approx((225, 375), rel=0.04)
    assert (flows["packets_out"] + flows["packets_back"] == 3).mean() == pytest.approx(0.1, abs=0.005)


def test_repeats_start_up_to_three_seconds_late():
    stream = Stream.model_validate(
        {"kind": "dns", "from": "a", "to": "b", "rate": "1/s", "at": "5s", "for": "9s", "every": "1m"}
    )
    late = np.array(spans(stream, 6000, np.random.default_rng(0)))[:, 0] - np.arange(5, 6000, 60)
    assert 0 <= late.min() < 0.3 < 2.7 < late.max() < 3


_WORD, _LONG = st.integers(1, 2**16 - 1), st.integers(0, 2**32 - 1)


@given(
    st.sampled_from([TCP, UDP, ICMP, OTHER]),
    _LONG,
    _LONG,
    _WORD,
    _WORD,
    _LONG,
    st.integers(0, 63),
    st.integers(40, 1500),
)
def test_patched_frames_are_the_ones_scapy_builds(proto, src, dst, sport, dport, seq, flags, size):
    dport = 0 if proto == ICMP else dport
    packets = np.array([(0, 0, src, dst, seq, seq // 3, sport, dport, size, proto, flags, True, seq % 2)], PACKET)
    [header] = frames.headers(packets, np.array([0x020000000001]), np.array([0x0200FFFFFF02]))
    layer = {
        TCP: inet.TCP(sport=sport, dport=dport, seq=seq, ack=seq // 3, flags=flags, window=64240),
        UDP: inet.UDP(sport=sport, dport=dport),
        ICMP: inet.ICMP(id=sport, seq=seq // 3 % 2**16),
        OTHER: sport.to_bytes(2) + dport.to_bytes(2),
    }[proto]
    addresses = {name: ".".join(map(str, value.to_bytes(4))) for name, value in (("src", src), ("dst", dst))}
    built = (
        Ether(src="02:00:00:00:00:01", dst="02:00:ff:ff:ff:02")
        / inet.IP(**addresses, tos=seq % 2 * 0x0C, id=0 if proto == TCP else seq // 3 % 2**16, flags="DF", proto=proto)
        / layer
    )
    built /= bytes(size + 14 - len(built))
    assert header.tobytes().ljust(size + 14, b"\0") == bytes(built)
