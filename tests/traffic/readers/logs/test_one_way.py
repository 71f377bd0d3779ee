"""Logs that have a record for each direction."""

import numpy as np
import pytest

from tests.traffic.readers.logs.samples import EPOCH, LOGS, SAVINGS, A, B, assert_is_the_connection
from traffic import flows as f
from traffic.schedule import Schedule


def one_way(second, back, flags, packets=1, port=4000):
    ends = f"{B},{A},80,{port}" if back else f"{A},{B},{port},80"
    return f"2023-11-14 22:13:{second},,0,{ends},TCP,{flags},{packets},{40 * packets},0,0\n"


# The two directions of the same connection.
ONE_WAY = {
    "cidds": "Date first seen,Duration,Proto,Src IP Addr,Src Pt,Dst IP Addr,Dst Pt,Packets,Bytes,Flags,class,"
    f"attackType\n2023-11-14 22:13:20.000, 1.5,TCP  ,{A}, 4000,{B},   80,  5,  600,.AP.SF,attacker,dos\n"
    f"2023-11-14 22:13:20.250, 1.0,TCP  ,{B},   80,{A}, 4000,  5, 4000,.AP.SF,victim,dos\n",
    "ugr16": f"2023-11-14 22:13:21.5,1.5,{A},{B},4000,80,TCP,.AP.SF,0,0,5,600,dos\n"
    f"2023-11-14 22:13:21.0,0.5,{B},{A},80,4000,TCP,.AP.SF,0,0,5,4000,background\n",
    "aws-vpc": "srcaddr dstaddr srcport dstport protocol packets bytes start end tcp-flags\n"
    f"{B} {A} 80 4000 6 5 4000 {EPOCH} {EPOCH + 1} 19\n{A} {B} 4000 80 6 5 600 {EPOCH} {EPOCH + 1}.5 3\n",
}


@pytest.mark.parametrize("name", ONE_WAY)
@pytest.mark.parametrize("saving", ["capitals", "padding", "byte-order mark and CRLF", "decimal commas"])
def test_one_way_formats_give_the_same_connection(load, name, saving):
    recording = load(SAVINGS[saving](ONE_WAY[name]), packets=True)
    assert_is_the_connection(recording, 1)
    assert (recording.format, [attack.lower() for attack in recording.categories]) == (
        name,
        ["dos"] * (name != "aws-vpc"),
    )


def test_aws_default_records_need_no_header(load):
    idle = f"2 0 eni-1 - - - - - - - {EPOCH} {EPOCH} - NODATA\n"
    recording = load(f"{idle}2 0 eni-1  {A} {B} 4000 53 17 2 99 {EPOCH} {EPOCH + 9} ACCEPT OK \n")
    assert recording.flows[["duration", "dport", "bytes_out"]].tolist() == [(9, 53, 99)]
    assert recording.skipped == {"no IP address": 1}
    labelled = load(f"2 0 eni-1 {A} {B} 4000 53 17 2 99 {EPOCH} {EPOCH} ACCEPT OK flood\n")
    assert 'If "column 15" holds them' in labelled.notes[0]


def test_cidds_names_hosts_and_abbreviates_counts(load):
    text = ONE_WAY["cidds"].replace(B, "EXT_SERVER").replace(" 4000,.AP.SF,victim,dos", "1.3 M,.AP.SF,suspicious,---")
    recording = load(text + text)
    assert recording.flows[["client", "bytes_out", "attack"]].tolist()[1:3] == [(0, 600, 1), (1, 1_300_000, -1)]
    assert (recording.addresses, recording.skipped) == ([A, "240.0.0.1"], {"repeated header": 1})
    assert "ext_server is 240.0.0.1" in recording.notes[-1]


SYN_ACK, RST_ACK = f.SYN | f.ACK, f.RST | f.ACK


@pytest.mark.parametrize(
    ("records", "flows", "sent"),
    [
        ([(20, 0, "S"), (20, 1, "AS")], 1, [(0, f.SYN), (1, SYN_ACK)]),
        ([(20, 1, "AR"), (20, 0, "S")], 1, [(0, f.SYN), (1, RST_ACK)]),
        ([(20, 0, "S"), (20, 1, "AR"), (21, 0, "S"), (21, 1, "AR")], 2, [(0, f.SYN), (1, RST_ACK)] * 2),
        ([(20, 1, "AS"), (20, 0, "AS", 2)], 1, [(0, f.SYN), (1, SYN_ACK), (0, f.ACK)]),
        ([(20, 0, "S"), (40, 1, "AS")], 2, [(0, f.SYN), (1, SYN_ACK)]),
        ([(20, 0, "S"), (21, 1, "AR", 1, 4001)], 2, [(0, f.SYN), (1, RST_ACK)]),
    ],
)
def test_one_way_records_are_sent_as_their_connections(load, records, flows, sent):
    text = LOGS["nfdump"][0] + "".join(one_way(*record) for record in records)
    assert len(load(text).flows) == len(records)
    recording = load(text, packets=True)
    assert recording.flows[["client", "dport"]].tolist() == [(0, 80)] * flows
    assert Schedule(recording.flows).until(np.inf)[["back", "flags"]].tolist() == sent
