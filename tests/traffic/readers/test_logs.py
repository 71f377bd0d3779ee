import gzip
import io
import json
import re
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scapy.layers.inet import IP, TCP
from scapy.layers.l2 import Ether
from scapy.utils import wrpcap

from notation import InputError
from traffic import flows as f
from traffic.readers import read, source
from traffic.readers.columns import ColumnMap
from traffic.readers.logs import rows
from traffic.readers.logs.cells import flag_bits
from traffic.readers.logs.formats import FORMATS, UNSW_NAMES
from traffic.readers.logs.unsw import raw_columns
from traffic.schedule import Schedule

EPOCH = 1_700_000_000  # 2023-11-14 22:13:20 UTC
A, B = "192.0.2.1", "198.51.100.2"


def unsw_row(**cells):
    usual = {"srcip": A, "sport": 4000, "dstip": B, "dsport": 80, "proto": "tcp", "state": "FIN", "dur": 1.5}
    usual |= {"sbytes": 600, "dbytes": 4000, "spkts": 5, "dpkts": 5, "stime": EPOCH, "attack_cat": ""}
    return ",".join(str((usual | cells).get(name, 0)) for name in UNSW_NAMES) + "\n"


def eve(start, end):
    counts = {"pkts_toserver": 5, "pkts_toclient": 5, "bytes_toserver": 670, "bytes_toclient": 4070}
    ends = {"src_ip": A, "src_port": 4000, "dest_ip": B, "dest_port": 80, "proto": "TCP"}
    tcp = {"tcp_flags_ts": "1b", "tcp_flags_tc": "1b"}
    return {"event_type": "flow", **ends, "flow": counts | {"start": start, "end": end}, "tcp": tcp}


ZEEK = {"ts": EPOCH, "id.orig_h": A, "id.orig_p": 4000, "id.resp_h": B, "id.resp_p": 80, "proto": "tcp"}
ZEEK |= {"duration": 1.5, "conn_state": "SF", "orig_pkts": 5, "orig_ip_bytes": 600, "resp_pkts": 5}
ZEEK |= {"resp_ip_bytes": 4000}
BOT_IOT = dict.fromkeys(next(entry.names for entry in FORMATS if entry.name == "bot-iot"), 0)
BOT_IOT |= {"stime": EPOCH, "proto": "tcp", "saddr": A, "sport": 4000, "daddr": B, "dport": 80, "state": "FIN"}
BOT_IOT |= {"dur": 1.5, "spkts": 5, "dpkts": 5, "sbytes": 670, "dbytes": 4070, "category": "Normal"}
OWN = "start,duration,src,dst,sport,dport,proto,state,packets_out,packets_back,bytes_out,bytes_back,label\n"

# The same connection as each tool writes it: (header, row).
LOGS = {
    "unsw-nb15": ("", unsw_row()),
    "unsw-nb15 with a header": (",".join(UNSW_NAMES) + "\n", unsw_row()),
    "zeek": (
        "#separator \\x09\n#fields\t" + "\t".join(ZEEK) + "\n#types\ttime\n",
        "\t".join(map(str, ZEEK.values())) + "\n",
    ),
    "zeek as JSON": ("", json.dumps(ZEEK) + "\n"),
    "argus": (
        "StartTime,Dur,Proto,SrcAddr,Sport,Dir,DstAddr,Dport,State,TotPkts,TotBytes,SrcBytes,Label\n",
        f"2023/11/14 22:13:20.000,1.5,tcp,{A},4000,  ->,{B},0x0050,FSPA_FSPA,10,4740,670,flow=Background\n",
    ),
    "cicflowmeter": (
        "Src IP,Src Port,Dst IP,Dst Port,Protocol,Timestamp,Flow Duration,Tot Fwd Pkts,Tot Bwd Pkts,"
        "TotLen Fwd Pkts,TotLen Bwd Pkts,FIN Flag Cnt,SYN Flag Cnt,RST Flag Cnt,ACK Flag Cnt,Label\n",
        f"{A},4000,{B},80,6,14/11/2023 10:13:20 PM,1500000,5,5,400.0,3800.0,2,2,0,9,BENIGN\n",
    ),
    "nfdump": (
        "ts,te,td,sa,da,sp,dp,pr,flg,ipkt,ibyt,opkt,obyt\n",
        f"2023-11-14 22:13:20,2023-11-14 22:13:21,1.50,{A},{B},4000,80,TCP,...AP.SF,5,600,5,4000\n",
    ),
    "nfdump 1.7.5": (
        "firstSeen,duration,proto,srcAddr,srcPort,dstAddr,dstPort,flags,inPackets,inBytes,outPackets,outBytes\n",
        f"2023-11-14 22:13:20.000,1.5,6,{A},4000,{B},80,...AP.SF,5,600,5,4000\n",
    ),
    **{
        f"cicflowmeter-python in {unit}": (
            "src_ip,dst_ip,src_port,dst_port,protocol,timestamp,flow_duration,flow_pkts_s,tot_fwd_pkts,tot_bwd_pkts,"
            "totlen_fwd_pkts,totlen_bwd_pkts,fin_flag_cnt,syn_flag_cnt,rst_flag_cnt,ack_flag_cnt\n",
            f"{A},{B},4000,80,6,2023-11-14 22:13:20,{duration},6.666666666666667,5,5,670,4070,2,2,0,9\n",
        )
        for unit, duration in (("seconds", 1.5), ("microseconds", 1_500_000))
    },
    "nfdump as csv-fast": (
        "cnt,af,firstSeen,lastSeen,proto,srcAddr,srcPort,dstAddr,dstPort,flags,packets,bytes,outPackets,outBytes\n",
        f"1,2,{EPOCH}000,{EPOCH + 1}500,6,{A},4000,{B},80,...AP.SF,5,600,5,4000\n",
    ),
    "zeek in milliseconds": ("", json.dumps(ZEEK | {"ts": EPOCH * 1000}) + "\n"),
    "argus by direction": (
        "StartTime,LastTime,Proto,SrcAddr,Sport,DstAddr,Dport,SrcPkts,DstPkts,SrcBytes,DstBytes,State\n",
        f"{EPOCH}.000000,{EPOCH + 1}.500000,tcp,{A},4000,{B},80,5,5,670,4070,FIN\n",
    ),
    "bot-iot": (",".join(BOT_IOT) + "\n", ",".join(map(str, BOT_IOT.values())) + "\n"),
    "bot-iot with no header": ("", ",".join(map(str, BOT_IOT.values())) + "\n"),
    "ton-iot": (
        "ts,src_ip,src_port,dst_ip,dst_port,proto,duration,src_bytes,dst_bytes,conn_state,src_pkts,src_ip_bytes,"
        "dst_pkts,dst_ip_bytes,label,type\n",
        f"{EPOCH},{A},4000,{B},80,tcp,1.5,400,3800,SF,5,600,5,4000,0,normal\n",
    ),
    "uwf-zeekdata": (
        "resp_pkts,orig_ip_bytes,proto,duration,conn_state,dest_ip_zeek,orig_pkts,resp_ip_bytes,dest_port_zeek,"
        "src_port_zeek,ts,src_ip_zeek,label_tactic\n",
        f"5,600,tcp,1.5,SF,{B},5,4000,80,4000,{EPOCH}.0,{A},none\n",
    ),
    "nfstream": (
        "id,src_ip,src_port,dst_ip,dst_port,protocol,bidirectional_first_seen_ms,bidirectional_duration_ms,"
        "src2dst_packets,src2dst_bytes,dst2src_packets,dst2src_bytes,bidirectional_syn_packets,"
        "bidirectional_ack_packets,bidirectional_rst_packets,bidirectional_fin_packets\n",
        f"0,{A},4000,{B},80,6,{EPOCH}000,1500,5,670,5,4070,2,9,0,2\n",
    ),
    "suricata": ("", json.dumps(eve("2023-11-15T00:13:20.000000+0200", "2023-11-15T00:13:21.5+0200")) + "\n"),
    "nf-netflow": (
        "FLOW_START_MILLISECONDS,IPV4_SRC_ADDR,L4_SRC_PORT,IPV4_DST_ADDR,L4_DST_PORT,PROTOCOL,IN_BYTES,IN_PKTS,"
        "OUT_BYTES,OUT_PKTS,CLIENT_TCP_FLAGS,SERVER_TCP_FLAGS,FLOW_DURATION_MILLISECONDS,Label,Attack\n",
        f"{EPOCH}000,{A},4000,{B},80,6,600,5,4000,5,27,27,1500,0,Benign\n",
    ),
    "testbed": (OWN, f"{EPOCH}.0,1.5,{A},{B},4000,80,6,closed,5,5,600,4000,benign\n"),
}
TABLES = [name for name, (_, row) in LOGS.items() if "," in row and "{" not in row]


def log(name, count=3):
    header, row = LOGS[name]
    return header + row * count


def parquet(text):
    data = io.BytesIO()
    pl.read_csv(text.encode()).with_columns(extra=[1, 2]).write_parquet(data)
    return data.getvalue()


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")

    def load(*contents, reader=read, **options):
        paths = [folder / f"log{number}" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return reader(paths, **options)

    return load


def assert_is_the_connection(recording, count=3):
    names = ["start", "duration", "sport", "dport", "proto", "state", "packets_out", "packets_back"]
    names += ["bytes_out", "bytes_back", "client", "target", "server"]
    assert recording.flows[names].tolist() == [(0, 1.5, 4000, 80, 6, f.CLOSED, 5, 5, 600, 4000, 0, 1, 1)] * count
    assert (recording.epoch, recording.addresses) == (EPOCH, [A, B])


@pytest.mark.parametrize("name", LOGS)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_every_format_gives_the_same_flow(load, name, pack):
    recording = load(pack(log(name).encode()))
    assert recording.format == name.split()[0]
    assert_is_the_connection(recording)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (["9:00", "12:00", "1:00", "5:00"], [9, 12, 13, 17]),
        (["6:00", "7:00", "8:00"], [6, 7, 8]),
        (["1:00", "9:00", "13:00"], [1, 9, 13]),
        (["3:00", "4:00"], [3, 4]),
        (["1:00 AM", "9:00 AM"], [1, 9]),
    ],
)
def test_afternoons_on_an_unmarked_twelve_hour_clock_follow_their_mornings(load, written, meant):
    recording = load(*(log("cicflowmeter", 1).replace("10:13:20 PM", time) for time in written))
    assert ((recording.epoch + recording.flows["start"]) % 86400 / 3600).tolist() == meant


def test_an_afternoon_of_cic_ids2017_needs_no_morning(load):
    recording = load(log("cicflowmeter", 1).replace("14/11/2023 10:13:20 PM", "7/7/2017 3:10"))
    assert recording.epoch % 86400 == 15 * 3600 + 600
    assert "no AM or PM" in load(log("cicflowmeter", 1).replace("10:13:20 PM", "3:10")).notes[-1]


def test_an_unmarked_clock_that_goes_right_round_is_refused(load):
    with pytest.raises(InputError, match="ambiguous: the hours run from 1 to 12"):
        load(*(log("cicflowmeter", 1).replace("10:13:20 PM", f"{hour}:13:20") for hour in range(1, 13)))


SAVINGS = {
    "byte-order mark and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "no last line end": str.rstrip,
    "decimal commas": lambda text: re.sub(r";(\d+)\.(\d+);", r";\1,\2;", text.replace(",", ";")),
    "capitals": str.upper,
    "exponents": lambda text: text.replace(",6,", ",6.000000e+00,"),
    "quotes": lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text),
    "padding": lambda text: text.replace(",", " , "),
    "title and empty rows": lambda text: "Flows, March\n\n" + text.replace("\n", "\n\n") + ",,,\n",
    "quoted separator": lambda text: text.replace("\n", ',"a, b"\n'),
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_the_way_a_table_was_saved_changes_nothing(load, saving):
    for name in TABLES:
        recording = load(SAVINGS[saving](log(name)))
        assert_is_the_connection(recording)
        assert recording.skipped == {}


@pytest.mark.parametrize("name", ["argus", "zeek as JSON"])
def test_blocks_lose_no_row_and_keep_line_numbers(load, monkeypatch, name):
    monkeypatch.setattr(rows, "BLOCK", 777)
    monkeypatch.setattr(source, "MAX_RECORD", 500)
    assert_is_the_connection(load(log(name, 40)), 40)
    with pytest.raises(InputError, match=f'log0:{log(name, 41).count(chr(10))}: .* is "x"'):
        load(log(name, 40) + LOGS[name][1].replace("1.5", '"x"'))


def test_unsw_loads_as_published(load):
    first = unsw_row(stime=EPOCH + 9, sport="0x000b", dsport="-", attack_cat=" Backdoors ", label=1)
    first += unsw_row(proto="arp")
    second = unsw_row(proto="ospf", dstip="224.0.0.5", dsport="0x20205321", ct_ftp_cmd=" ", is_ftp_login="")
    second += unsw_row(stime=EPOCH + 4, state="RST", attack_cat="Backdoor", label=1)
    recording = load(first, second)
    assert recording.flows[["start", "sport", "dport", "proto", "state", "attack"]].tolist() == [
        (0, 4000, 0, f.OTHER, 0, f.BENIGN),
        (4, 4000, 80, f.TCP, f.RESET, 1),
        (9, 11, 0, f.TCP, f.CLOSED, 1),
    ]
    assert (recording.categories, recording.skipped) == (["Backdoor"], {"not IP": 1})
    table = load(first, second, reader=raw_columns)
    assert table.columns == UNSW_NAMES
    assert table["attack_cat"].to_list() == ["Backdoor", "Normal", "Normal", "Backdoor"]
    assert table.select("sport", "dsport", "ct_ftp_cmd", "dur").row(2) == (4000, 0, 0, 1.5)


def test_background_and_unknown_labels_are_not_benign(load):
    header, row = LOGS["argus"]
    labels = ["flow=From-Normal-V1", "flow=From-Botnet-V1-DNS", "flow=To-Normal-V1", "flow=Background", ""]
    recording = load(header + "".join(row.replace("flow=Background", label) for label in labels))
    assert recording.flows["attack"].tolist() == [f.BENIGN, 1, f.UNLABELLED, f.UNLABELLED, f.UNLABELLED]
    assert recording.categories == ["Botnet"]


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


def test_attempted_attacks_are_benign(load):
    header, row = LOGS["cicflowmeter"]
    recording = load(header + row.replace("BENIGN", "DoS Hulk - Attempted") + row.replace("BENIGN", "DoS Hulk"))
    assert (recording.flows["attack"].tolist(), recording.categories) == ([f.BENIGN, 1], ["DoS Hulk"])


def test_other_zeek_logs_among_the_lines_are_skipped(load):
    dns = {key: value for key, value in ZEEK.items() if key.startswith(("ts", "id", "proto"))}
    others = [dns, dns | {"_path": "dns"}, ZEEK | {"_path": "conn_long"}] * 20
    recording = load("".join(json.dumps(record) + "\n" for record in others) + log("zeek as JSON"))
    assert_is_the_connection(recording)
    assert recording.skipped == {"not a flow event": 60}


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


ACCESS = f"""{A} - - [14/Nov/2023:17:13:20 -0500] "GET / HTTP/1.0" 200 2670
shop.example:443 2001:db8::1 - Jo Doe [14/Nov/2023:22:13:21 +0000] "GET /\\" x" 304 - "-" "agent, 1" 0.004

proxy.example - - [14/Nov/2023:22:13:22 +0000] "-" 400 0 "-" "-"
"""


def test_each_request_of_an_access_log_is_a_connection(load):
    recording = load(ACCESS + ACCESS[:30])
    assert (recording.format, recording.epoch, recording.skipped) == ("access-log", EPOCH, {"cut last line": 1})
    assert [recording.addresses[host] for host in recording.flows["client"]] == [A, "2001:db8::1", "240.0.0.1"]
    names = ["start", "dport", "state", "packets_out", "packets_back", "bytes_out", "bytes_back"]
    assert recording.flows[names].tolist()[:2] == [
        (0, 80, f.CLOSED, 6, 4, 504, 3080),
        (1, 80, f.CLOSED, 5, 3, 473, 370),
    ]
    with pytest.raises(InputError, match="log0:5: the line is not a request"):
        load(ACCESS + "oops\n")


@pytest.mark.parametrize("pack", [str.encode, lambda text: gzip.compress(text.encode())])
def test_part_of_a_log_past_the_limits_can_be_read(load, monkeypatch, pack):
    starts = np.random.default_rng(0).permutation(200)
    text = pack(
        OWN + "".join(LOGS["testbed"][1].replace(str(EPOCH), str(EPOCH + n)).replace(A, f"10.0.0.{n}") for n in starts)
    )
    whole = load(text, begin=50, end=60)
    monkeypatch.setattr(rows, "BLOCK", 777)
    for limit, most in (("MAX_RECORD", 500), ("MAX_FLOWS", 20), ("MAX_ADDRESSES", 20)):
        monkeypatch.setattr(source, limit, most)
    with pytest.raises(InputError, match="`begin` and `end`"):
        load(text)
    part = load(text, begin=50, end=60)
    assert (part.epoch, part.flows["start"].tolist()) == (EPOCH, list(range(50, 60)))
    assert np.array_equal(part.flows, whole.flows) and part.addresses == whole.addresses
    assert part.skipped == whole.skipped == {"outside the time range": 190}
    with pytest.raises(InputError, match="no flow starts between"):
        load(text, begin=500)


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


def test_what_is_left_out_is_counted_by_cause(load):
    header, row = LOGS["nfdump"]
    odd = [row.replace(A, "host"), row.replace("1.50", "-1"), row.replace(",600,", ",,"), header]
    recording = load(header + row + "".join(odd) + "Summary\nflows,bytes\n1,2\n" + row[:60])
    causes = ["no IP address", "negative duration", "missing value", "repeated header", "cut last line"]
    assert recording.skipped == dict.fromkeys(causes, 1) | {"trailer": 3}
    assert load('{"event_type":"dns"}\n' + log("suricata")[:-9]).skipped == {
        "not a flow event": 1,
        "cut last line": 1,
    }


def test_a_cut_label_is_not_an_attack(load):
    recording = load(log("cicflowmeter")[:-3])
    assert (recording.categories, recording.skipped) == ([], {"cut last line": 1})


def test_ipv6_spellings_name_one_host(load):
    header, row = LOGS["testbed"]
    recording = load(header + row.replace(A, "2001:DB8:0::1") + row.replace(B, "2001:db8::1"))
    assert recording.addresses == [A, B, "2001:db8::1"]
    assert recording.flows[["client", "target"]].tolist() == [(2, 1), (0, 2)]


def test_exported_parquet_reads_like_its_csv(load):
    text = log("testbed") + f"{EPOCH}.123456,0.25,{B},{A},1,2,6,half_open,1,0,60,0,background\n"
    ours, theirs = load(text), load(parquet(text))
    assert np.array_equal(ours.flows, theirs.flows)
    assert ours.categories == theirs.categories == ["background"]


MAP = {"start": "When", "src": "a", "dst": "b", "proto": "p", "packets_out": "n", "bytes_out": "size"}


def test_a_column_map_gives_names_and_units(load):
    columns = ColumnMap(**MAP, end="until", time_unit="ms", sizes="payload", label="kind", benign="OK")
    text = f"when;until;a;b;p;n;size;kind\n{EPOCH}000;{EPOCH}250;3221225985;{B};UDP;2;100;ok\n"
    recording = load(text, columns=columns)
    assert recording.flows[["duration", "bytes_out", "attack"]].tolist() == [(0.25, 156, f.BENIGN)]
    assert (recording.epoch, recording.addresses) == (EPOCH, [A, B])
    with pytest.raises(InputError, match=r'"sizes".*did you mean "size"'):
        load(text, columns=ColumnMap(**MAP | {"bytes_out": "sizes"}))


@pytest.mark.parametrize("word", ["none", "-", "N/A", ""])
def test_a_column_map_can_call_any_label_benign(load, word):
    text = "when,a,b,p,n,size,kind\n" + "".join(f"{EPOCH},{A},{B},udp,1,50,{kind}\n" for kind in (word, "null", "scan"))
    recording = load(text, columns=ColumnMap(**MAP, label="kind", benign=word))
    assert recording.flows["attack"].tolist() == [f.BENIGN, f.UNLABELLED if word else f.BENIGN, 1]


def test_a_likely_label_column_is_read_or_named(load):
    assert load(log("argus").replace("Label", "Target").replace("flow=Background", "1")).categories == ["attack"]
    assert 'If "Is attack" holds them' in load(log("argus").replace("Label", "Is attack")).notes[0]
    assert 'If "verdict_class" holds them' in load(json.dumps(ZEEK | {"verdict_class": 1}) + "\n").notes[0]


def test_a_column_map_reads_states_and_files_with_no_header(load):
    text = "Flows\n" + "".join(f"{EPOCH + 2};2;{A};{B};tcp;3;180;{state}\n" for state in ("REJ", "FIN", "half_open"))
    numbers = {"end": 1, "duration": 2, "src": 3, "dst": 4, "proto": 5, "packets_out": 6, "bytes_out": 7, "state": 8}
    recording = load(text, columns=ColumnMap(header=False, **numbers))
    assert (recording.epoch, recording.flows["state"].tolist()) == (EPOCH, [f.REFUSED, f.CLOSED, f.HALF_OPEN])
    with pytest.raises(InputError, match="give numbers from 1 to 8"):
        load(text, columns=ColumnMap(header=False, **numbers | {"state": 9}))
    with pytest.raises(InputError, match="add `header: false`"):
        load(text, columns=ColumnMap(**numbers))


@pytest.mark.parametrize(
    ("clock", "spelling"),
    [("00.500000", ".%f"), ("00.5", ".%f"), ("00,50", ",%f"), ("00:500", ":%f"), ("00500000", "%f"), ("00.5", "%.f")],
)
def test_a_time_format_reads_fractions_as_python_does(load, clock, spelling):
    text = f"when;a;b;p;n;size\n01/02/1970 00:00:{clock};{A};{B};udp;1;50\n"
    assert load(text, columns=ColumnMap(**MAP, time_format=f"%m/%d/%Y %H:%M:%S{spelling}")).epoch == 86400.5


def test_an_ambiguous_date_needs_its_format(load):
    text = f"when,a,b,p,n,size\n01/02/1970 00:00:00,{A},{B},udp,1,50\n"
    with pytest.raises(InputError, match=r"log0:2: .*ambiguous date.*time_format"):
        load(text, columns=ColumnMap(**MAP))
    assert load(text, columns=ColumnMap(**MAP, time_format="%m/%d/%Y %H:%M:%S")).epoch == 86400
    with pytest.raises(InputError, match="%Q"):
        load(text, columns=ColumnMap(**MAP, time_format="%Q"))


REFUSALS = {
    "the file is empty": "\n",
    "nothing follows the header": OWN,
    "give a column map \\(": f"when,a,b,p,n,size\n{EPOCH},{A},{B},udp,1,50\n",
    "column map with `header: false`": f"{EPOCH},{A},{B},udp,1,50\n",
    "flows need times, two addresses": "a,b\n1,2\n",
    "not flows but packets": f"No.,Time,Source,Destination,Protocol,Length,Info\n1,0.0,{A},{B},TCP,60,x\n",
    "no header of a known flow log": f"ts,td,srcip,dstip,srcport,dstport,proto,pkt,byt\n1,1,{A},{B},1,1,6,1,1\n",
    "no header of a known": f"from,to,dur,proto,state,spkts,dpkts,sbytes,dbytes\n{A},{B},1,tcp,FIN,1,1,1,1\n",
    "not a date with a time of day; print it with `ra -r": log("argus").replace("2023/11/14 ", ""),
    "not UTF-8": log("argus").encode("utf-16"),
    "JSON array": json.dumps([ZEEK]),
    'no column "SrcBytes"': log("argus").replace("SrcBytes", "Other"),
    'two columns are named "Dur"': log("argus").replace("Dir", "dur"),
    "log0:2: the line has 50 cells where 49": unsw_row() + unsw_row(service="a,b") + unsw_row()[:-3] + "\n",
    'log0:1: dur is "5.864.748".*spreadsheet': unsw_row(dur="5.864.748"),
    "spreadsheet has rounded": unsw_row(stime="1.7E+09") * 2,
    "ambiguous": unsw_row(sbytes='"1,234"'),
    "not a whole number": unsw_row(spkts=1.234),
    "not in whole us": log("cicflowmeter").replace("1500000", "1.5"),
    "not a protocol": unsw_row() + unsw_row(proto="#DIV/0!"),
    '"4.000", which is ambiguous': unsw_row(dbytes="4.000").replace(",", ";"),
    'no column "obyt"': log("nfdump").replace("obyt", "other"),
    'log0:3: start is "#VALUE!"': log("testbed", 1) + LOGS["testbed"][1].replace(f"{EPOCH}.0", "#VALUE!"),
    "not a port": unsw_row(sport=70000),
    "not an IP address": log("argus").replace(A, "alice"),
    "has no times, so its flows cannot be replayed": log("nf-netflow").replace("FLOW_START", "X"),
    "log0:2: the line is not a JSON object": log("suricata", 1) + "oops\n" + log("suricata", 1),
    "gzip data is damaged or cut": gzip.compress(log("argus").encode())[:-12],
    "Parquet data is damaged or cut": parquet(log("testbed"))[:-12],
    "a line is over": log("argus") + "x" * (2 << 20),
    "expands more than": gzip.compress(log("argus").encode() + b"\n" * (16 << 20)),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_bad_input_is_refused_with_its_cause(load, cause):
    with pytest.raises(InputError, match=cause):
        load(REFUSALS[cause])


def test_paths_must_be_distinct_files_of_one_format(load, tmp_path):
    with pytest.raises(InputError, match="one format"):
        load(log("argus"), log("zeek"))
    (tmp_path / "log").write_text(log("argus"))
    for names, cause in {("absent",): "No such file", (".",): "folder", ("log", "log"): "twice"}.items():
        with pytest.raises(InputError, match=cause):
            read([tmp_path / name for name in names])


@pytest.mark.parametrize(("limit", "most"), [("MAX_FLOWS", 3), ("MAX_ADDRESSES", 2)])
def test_limits_hold_exactly(load, monkeypatch, limit, most):
    monkeypatch.setattr(source, limit, most)
    assert len(load(log("testbed")).flows) == 3
    monkeypatch.setattr(source, limit, most - 1)
    with pytest.raises(InputError, match=f"more than {most - 1}"):
        load(log("testbed"))


def test_a_file_far_past_the_limit_is_refused_from_its_first_block(tmp_path):
    with (tmp_path / "huge").open("w") as file:
        file.write(log("testbed", 200_000))
        file.truncate(1 << 33)  # sparse; reading on would meet a line that is too long
    with pytest.raises(InputError, match=r"holds about [\d,]+ rows, and the limit is 10,000,000"):
        read([tmp_path / "huge"])


DAMAGE = st.lists(
    st.tuples(
        st.floats(0, 1),
        st.integers(0, 4),
        st.binary(max_size=3) | st.sampled_from([b'"', b",", b"\n", b"\r", b"-", b"e99", b"{", b"\t", b"#"]),
    ),
    max_size=3,
)


@pytest.mark.parametrize("name", LOGS)
@given(damage=DAMAGE, kept=st.just(1.0) | st.floats(0, 1))
def test_damaged_logs_give_sound_flows_or_a_clear_error(load, name, damage, kept):
    data = bytearray(log(name).encode())
    for place, length, filling in damage:
        at = int(place * len(data))
        data[at : at + length] = filling
    try:
        recording = load(bytes(data[: int(kept * len(data))]))
    except InputError as error:
        assert "log0" in str(error)
    else:
        flows = recording.flows
        assert flows["start"][0] == 0 and (np.diff(flows["start"]) >= 0).all()
        assert all((flows[name] >= 0).all() for name in flows.dtype.names if name != "attack")
        assert max(flows["client"].max(), flows["target"].max()) < len(recording.addresses)


@settings(max_examples=12)
@given(damage=st.lists(st.tuples(st.integers(4, 1500), st.sampled_from([0, 127, 255])), min_size=1, max_size=5))
def test_damaged_parquet_gives_flows_or_a_clear_error(load, damage):
    data = bytearray(parquet(log("testbed")))
    for at, value in damage:
        data[at] = value
    try:
        assert len(load(bytes(data)).flows) <= 3
    except InputError as error:
        assert "log0" in str(error)


def test_a_column_map_is_light_to_import():
    code = "import sys, traffic.readers.columns; sys.exit('polars' in sys.modules or 'numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_flags_may_be_padded_with_dots_or_spaces():
    assert flag_bits("FS PA") == flag_bits("...AP.SF") == flag_bits("27") == 27
