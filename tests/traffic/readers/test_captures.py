import gzip
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scapy.layers.inet import ICMP, IP, TCP, UDP, fragment
from scapy.layers.inet6 import IPv6, IPv6ExtHdrFragment, IPv6ExtHdrHopByHop, fragment6

from notation import InputError
from testbed.plan.replay.cut import Cut
from traffic import flows as f
from traffic.readers import read, source
from traffic.readers.captures import reader

EPOCH = 1_700_000_000
A, B = "192.0.2.1", "198.51.100.2"
OUT, BACK = IP(src=A, dst=B), IP(src=B, dst=A)
MACS = bytes(12)
LINKS = {
    "Ethernet": (1, MACS + b"\x08\x00"),
    "QinQ": (1, MACS + bytes.fromhex("88a8 0001 8100 0002 0800")),
    "MPLS": (1, MACS + bytes.fromhex("8847 00001040 00002140")),
    "pseudowire": (1, MACS + bytes.fromhex("8847 00002140 00000000") + MACS + b"\x08\x00"),
    "pseudowire with no control word": (1, MACS + bytes.fromhex("8847 00002140") + MACS + b"\x08\x00"),
    "pseudowire to a MAC like IPv4": (1, MACS + bytes.fromhex("8847 00002140 482ae3") + MACS[3:] + b"\x08\x00"),
    "pseudowire to a MAC like IPv6": (1, MACS + bytes.fromhex("8847 00002140 6c2ae3") + MACS[3:] + b"\x08\x00"),
    "PPPoE": (1, MACS + bytes.fromhex("8864 1100 0001 0000 0021")),
    "loopback": (0, b"\x02\0\0\0"),
    "raw": (101, b""),
    "cooked": (113, bytes(14) + b"\x08\x00"),
    "cooked 2": (276, b"\x08\x00" + bytes(18)),
}


def talk(sport=4000):
    steps = [(0, "S", 0), (1, "SA", 0), (0, "PA", 100), (1, "FA", 900), (0, "FA", 0)]
    ways = [(OUT, {"sport": sport, "dport": 80}), (BACK, {"sport": 80, "dport": sport})]
    return [
        bytes(ways[back][0] / TCP(**ways[back][1], flags=flags, seq=at, ack=1) / bytes(size))
        for at, (back, flags, size) in enumerate(steps)
    ]


def pcap(frames, link=101, order="<", nano=False, times=None, snap=None):
    data = struct.pack(order + "IHHIIII", 0xA1B23C4D if nano else 0xA1B2C3D4, 2, 4, 0, 0, 65535, link)
    for time, frame in zip(times or np.arange(len(frames)) / 4, frames, strict=True):
        stamp = EPOCH + int(time), round(time % 1 * (1e9 if nano else 1e6))
        data += struct.pack(order + "IIII", *stamp, len(frame[:snap]), len(frame)) + frame[:snap]
    return data


def pcapng(frames, link=101, order="<"):
    def block(kind, layout, *values, tail=b""):
        body = struct.pack(order + layout, *values) + tail + bytes(-len(tail) % 4)
        return struct.pack(order + "II", kind, len(body) + 12) + body + struct.pack(order + "I", len(body) + 12)

    data = block(0x0A0D0D0A, "IHHq", 0x1A2B3C4D, 1, 0, -1) + block(1, "HHI", 147, 0, 0)
    data += block(1, "HHI HHB3x HHq", link, 0, 0, 9, 1, 0x82, 14, 8, EPOCH)  # quarter seconds after EPOCH
    for tick, frame in enumerate(frames):
        data += block(6, "5I", 1, 0, tick, len(frame), len(frame), tail=frame)
    return data


CONTAINERS = {
    "pcap": pcap,
    "big-endian nanoseconds": lambda frames, link: pcap(frames, link, ">", nano=True),
    "headers only": lambda frames, link: pcap(frames, link, snap=78),
    "pcapng": pcapng,
    "big-endian pcapng, gzipped": lambda frames, link: gzip.compress(pcapng(frames, link, ">"), mtime=0),
}
TALK = talk()


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("captures")

    def load(*contents, packets=True, **options):
        paths = [folder / f"capture{number}" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content)
        return read(paths, packets=packets, **options)

    return load


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("link", LINKS)
def test_a_connection_is_one_flow_and_keeps_its_packets(load, container, link):
    number, header = LINKS[link]
    recording = load(CONTAINERS[container]([header + packet for packet in TALK], number))
    names = ["start", "duration", "dport", "packets_out", "packets_back", "bytes_out", "bytes_back", "state"]
    assert recording.flows[[*names, "attack"]].tolist() == [(0, 1, 80, 3, 2, 220, 980, f.CLOSED, f.UNLABELLED)]
    assert (recording.epoch, recording.addresses, recording.skipped) == (EPOCH, [A, B], {})
    assert recording.packets[["time", "back", "size", "flags", "seq"]].tolist() == [
        (0.0, False, 40, f.SYN, 0),
        (0.25, True, 40, f.SYN | f.ACK, 1),
        (0.5, False, 140, f.PSH | f.ACK, 2),
        (0.75, True, 940, f.FIN | f.ACK, 3),
        (1.0, False, 40, f.FIN | f.ACK, 4),
    ]


def test_packets_are_kept_only_on_request(load):
    assert load(pcap(TALK), packets=False).packets is None


def test_fragments_and_echoes_join_their_flows(load):
    six, datagram = IPv6(src="2001:db8::1", dst="2001:db8::2"), UDP(sport=5, dport=6) / bytes(2000)
    frames = [*fragment(OUT / datagram, 1000), *fragment6(six / IPv6ExtHdrFragment(id=1) / datagram, 1280)]
    frames += [six / IPv6ExtHdrHopByHop() / UDP(sport=5, dport=6)]
    frames += [OUT / ICMP(type=8, id=7), BACK / ICMP(type=0, id=7), IP(src=A, dst="224.0.0.5", proto=89)]
    recording = load(pcap([bytes(frame) for frame in frames]))
    assert recording.addresses == [A, B, "224.0.0.5", "2001:db8::1", "2001:db8::2"]
    assert recording.flows[["client", "proto", "sport", "packets_out", "packets_back"]].tolist() == [
        (0, f.UDP, 5, 3, 0),
        (3, f.UDP, 5, 3, 0),
        (0, f.ICMP, 7, 1, 1),
        (0, f.OTHER, 0, 1, 0),
    ]


@given(order=st.permutations(range(6)))
def test_fragments_join_their_flow_in_any_order(load, order):
    datagrams = [IP(src=A, dst=B, id=port) / UDP(sport=port, dport=53) / bytes(2500) for port in (7000, 7001)]
    frames = [bytes(piece) for datagram in datagrams for piece in fragment(datagram, 1000)]
    flows = load(pcap([frames[at] for at in order])).flows
    assert sorted(flows[["sport", "dport", "packets_out"]].tolist()) == [(7000, 53, 3), (7001, 53, 3)]


def test_a_packet_over_65535_bytes_keeps_its_size(load):
    big = bytes(IP(src=A, dst=B, len=0) / TCP(sport=4000, dport=80, flags="A")) + bytes(184_960)
    recording = load(pcap([*TALK[:2], big]))
    assert recording.flows["bytes_out"].tolist() == [185_040]
    cut = Cut(recording)
    cut.fit_sizes("recorded")
    assert (cut.script.dtype, cut.script["size"].max(), (cut.script["size"] - 40).sum()) == (f.PLANNED, 1500, 184_960)


@pytest.mark.parametrize(
    ("first", "answer", "server"),
    [
        (TCP(sport=443, dport=50000, flags="PA"), TCP(sport=50000, dport=443, flags="A"), A),
        (TCP(sport=8080, dport=50000, flags="PA"), None, A),
        (TCP(sport=20, dport=50000, flags="S"), TCP(sport=50000, dport=20, flags="SA"), B),
        (TCP(sport=800, dport=2049, flags="PA"), None, B),
        (UDP(sport=443, dport=50000), UDP(sport=50000, dport=443), A),
        (UDP(sport=123, dport=50000), None, B),
    ],
)
def test_without_a_handshake_the_ports_tell_the_server(load, first, answer, server):
    recording = load(pcap([bytes(OUT / first), *([bytes(BACK / answer)] if answer else [])]))
    assert [recording.addresses[host] for host in recording.flows["target"]] == [server]
    assert recording.packets["back"][0] == (server == A)


def test_frames_left_out_are_counted_by_cause(load):
    ethernet = LINKS["Ethernet"][1]
    frames = [ethernet + TALK[0], MACS + b"\x08\x06" + bytes(28), ethernet + TALK[1][:25], ethernet + TALK[2]]
    skipped = load(pcap(frames, 1)[:-1]).skipped
    assert skipped == {"not IP": 1, "headers cut or malformed": 1, "cut last packet": 1}


def test_rotated_files_join_in_time_order(load):
    recording = load(pcap(TALK[3:], times=[3, 4]), pcap(TALK[:3], times=[0, 2, 1]))
    assert recording.flows[["duration", "packets_out", "packets_back"]].tolist() == [(4, 3, 2)]
    assert recording.packets["seq"].tolist() == [0, 2, 1, 3, 4]


def test_flows_do_not_depend_on_where_batches_end(load, monkeypatch):
    talks = [talk(port) for port in range(20)]
    frames = [packets[step] for step in range(5) for packets in talks] * 30  # over the size of one buffer
    data = pcap([frame + bytes(800) for frame in frames], times=[at + at // 500 * 300 for at in range(3000)])
    whole = load(data)
    monkeypatch.setattr(reader, "BATCH", 7)
    monkeypatch.setattr(reader, "_REORDER", 2)
    pieces = load(data)
    assert len(whole.flows) == 6 * 20
    assert np.array_equal(whole.flows, pieces.flows) and np.array_equal(whole.packets, pieces.packets)


def test_a_clock_that_steps_back_leaves_packets_inside_their_flows(load, monkeypatch):
    monkeypatch.setattr(reader, "BATCH", 2)
    monkeypatch.setattr(reader, "_REORDER", 1)
    recording = load(pcap(TALK, times=[50, 51, 52, 1, 2]))
    flows, times = recording.flows[recording.packets["flow"]], recording.packets["time"]
    assert times.tolist() == [0, 1, 49, 50, 51]
    assert ((flows["start"] <= times) & (times <= flows["start"] + flows["duration"])).all()
    assert "steps back" in recording.notes[0]


def test_part_of_a_capture_past_the_limits_can_be_read(load, monkeypatch):
    data = pcap([frame for port in range(30) for frame in talk(port)], times=list(range(0, 3000, 20)))

    def part():
        cut = Cut(load(data, begin=1010, end=1200))
        cut.keep_range(1010, 1200)
        return cut.flows.tolist(), cut.script.tolist(), cut.skipped

    whole = part()
    monkeypatch.setattr(reader, "BATCH", 7)
    monkeypatch.setattr(reader, "_REORDER", 2)
    monkeypatch.setattr(source, "MAX_PACKETS", 20)
    monkeypatch.setattr(source, "MAX_FLOWS", 5)
    with pytest.raises(InputError, match="`begin` and `end`"):
        load(data)
    assert part() == whole
    assert (len(whole[0]), len(whole[1]), whole[2]) == (2, 9, {"outside the time range": 28})


@pytest.mark.parametrize("layout", ["{label}", "{number},{label}", '"{number}";"{label}"\r'])
@pytest.mark.parametrize("heading", ["", "label\n", '"","x"\n'])
def test_a_flow_takes_the_labels_of_its_packets(load, tmp_path, layout, heading):
    frames = [b"not IP", *talk(1), *talk(2), *talk(3)]
    labels = ["scan", *"00000", "0", "0", "Flood", "flood", "0", *["unknown"] * 5]
    text = heading + "".join(layout.format(number=at, label=label) + "\n" for at, label in enumerate(labels))
    (path := tmp_path / "labels").write_text(text)
    recording = load(pcap(frames, times=[0, *range(20, 25), *range(10, 15), *range(30, 35)]), labels=path)
    assert recording.flows[["sport", "attack"]].tolist() == [(2, 1), (1, f.BENIGN), (3, f.UNLABELLED)]
    assert recording.categories[0] == "Flood"
    with pytest.raises(InputError, match="16 labels for 15 packets"):
        load(pcap(frames[1:]), labels=path)


REFUSALS = {
    "link type 105 is not supported": pcap(TALK, 105),
    "ends inside its header": pcap(TALK)[:20],
    "nothing follows the header": pcap([]),
    "damaged at byte 80": pcap(TALK[:1]) + b"\xff" * 40,
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_bad_capture_is_refused_with_its_cause(load, cause):
    with pytest.raises(InputError, match=cause):
        load(REFUSALS[cause])


@pytest.mark.parametrize(("limit", "most"), [("MAX_FLOWS", 1), ("MAX_ADDRESSES", 2), ("MAX_PACKETS", 5)])
def test_limits_hold_exactly(load, monkeypatch, limit, most):
    monkeypatch.setattr(source, limit, most)
    assert len(load(pcap(TALK)).packets) == 5
    monkeypatch.setattr(source, limit, most - 1)
    with pytest.raises(InputError, match=f"more than {most - 1}"):
        load(pcap(TALK))


@pytest.mark.parametrize("container", CONTAINERS)
@given(
    link=st.sampled_from(sorted(LINKS)),
    damage=st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), max_size=6),
    kept=st.none() | st.integers(0, 1500),
)
def test_damaged_captures_give_sound_flows_or_a_clear_error(load, container, link, damage, kept):
    number, header = LINKS[link]
    data = bytearray(CONTAINERS[container]([header + packet for packet in TALK], number))
    for at, value in damage:
        data[at % len(data)] = value
    try:
        recording = load(data[:kept])
    except InputError as error:
        assert "capture0" in str(error)
    else:
        flows, packets = recording.flows, recording.packets
        assert np.array_equal(np.bincount(packets["flow"]), flows["packets_out"] + flows["packets_back"])
        assert packets["time"][0] == 0 and (flows["duration"] >= 0).all()
