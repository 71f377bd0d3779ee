"""A flow's TCP state, from what its log says of it."""

import pytest
from scapy.layers.inet import IP, TCP
from scapy.layers.l2 import Ether
from scapy.utils import wrpcap

from tests.traffic.readers.logs.samples import EPOCH, LOGS, A, B, log, unsw_row
from traffic import flows as f
from traffic.readers import read, source
from traffic.readers.logs import rows
from traffic.readers.logs.cells import flag_bits


@pytest.mark.parametrize(
    ("flags", "state"),
    [
        ("S_", f.HALF_OPEN),
        ("SR_SA", f.HALF_OPEN),
        ("S_RA", f.REFUSED),
        ("SPA_SPA", f.OPEN),
        ("SRPA_SPA", f.RESET),
        ("PA_PA", f.MIDSTREAM),
        ("FSPA", f.CLOSED),
        ("s", f.HALF_OPEN),
        ("sS", f.HALF_OPEN),
        ("sSR", f.HALF_OPEN),
        ("sR", f.REFUSED),
        ("sSE", f.OPEN),
        ("sSER", f.RESET),
        ("sSEfF", f.CLOSED),
        ("EfF", f.MIDSTREAM),
    ],
)
def test_state_follows_the_flags(load, flags, state):
    assert load(log("argus", 1).replace("FSPA_FSPA", flags)).flows["state"].tolist() == [state]


def test_an_unknown_state_is_named(load):
    assert 'unknown TCP state in "State"' in load(log("argus").replace("FSPA_FSPA", "WAIT")).notes[-1]


@pytest.mark.parametrize(
    ("amounts", "state"),
    [((3, 3, 180, 120), f.REFUSED), ((2, 1, 100, 60), f.HALF_OPEN), ((3, 3, 164, 152), f.RESET)],
)
def test_a_reset_with_no_room_for_a_handshake_had_none(load, amounts, state):
    row = unsw_row(state="RST", **dict(zip(("spkts", "dpkts", "sbytes", "dbytes"), amounts, strict=True)))
    assert load(row).flows["state"].tolist() == [state]


def cic_row(out, back, fins, syns, resets, acks):
    return LOGS["cicflowmeter"][1].replace(
        "5,5,400.0,3800.0,2,2,0,9", f"{out},{back},0,0,{fins},{syns},{resets},{acks}"
    )


def test_flag_counts_are_trusted_or_not_for_a_whole_file(load, monkeypatch):
    monkeypatch.setattr(rows, "BLOCK", 777)
    monkeypatch.setattr(source, "MAX_RECORD", 500)
    header, flood = LOGS["cicflowmeter"][0], cic_row(1, 0, 0, 1, 0, 0) * 40
    scans = cic_row(1, 1, 0, 1, 1, 1) + cic_row(1, 1, 0, 2, 0, 1) + cic_row(2, 1, 0, 2, 1, 1)
    assert load(header + flood).flows["state"].tolist() == [f.HALF_OPEN] * 40
    assert load(header + scans).flows["state"].tolist() == [f.REFUSED, f.HALF_OPEN, f.HALF_OPEN]
    assert load(header + cic_row(3, 3, 1, 2, 1, 5)).flows["state"].tolist() == [f.RESET]
    first_packet_only = header + flood + cic_row(5, 5, 0, 0, 0, 1)
    assert load(first_packet_only, header + flood).flows["state"].tolist() == [f.MIDSTREAM] * 41 + [f.HALF_OPEN] * 40


def test_nfstreams_own_output_agrees_with_the_capture(tmp_path):
    from nfstream import NFStreamer

    frames = []
    for port, talk in enumerate(["S ra", "S", "S sa R", "S sa A FA a ra", "S sa A PA pa FA fa A", "PA a"], 40000):
        for flags in talk.split():
            ends = (B, A, 80, port) if flags.islower() else (A, B, port, 80)
            header = IP(src=ends[0], dst=ends[1]) / TCP(sport=ends[2], dport=ends[3], flags=flags.upper(), ack=1)
            frames.append(Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02") / header)
            frames[-1].time = EPOCH + len(frames) / 4
    wrpcap(str(capture := tmp_path / "talks.pcap"), frames)
    NFStreamer(str(capture), statistical_analysis=True, n_meters=1).to_csv(str(table := tmp_path / "talks.csv"))
    ours, theirs = read([capture]), read([table])
    assert (theirs.flows.tolist(), theirs.epoch, theirs.notes) == (ours.flows.tolist(), ours.epoch, [])


def test_flags_may_be_padded_with_dots_or_spaces():
    assert flag_bits("FS PA") == flag_bits("...AP.SF") == flag_bits("27") == 27
