"""Invented flow logs, and the ways in which people save them."""

import io
import json
import re

import polars as pl

from traffic import flows as f
from traffic.readers.logs.formats import FORMATS, UNSW_NAMES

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


def log(name, count=3):
    header, row = LOGS[name]
    return header + row * count


def parquet(text):
    data = io.BytesIO()
    pl.read_csv(text.encode()).with_columns(extra=[1, 2]).write_parquet(data)
    return data.getvalue()


def assert_is_the_connection(recording, count=3):
    names = ["start", "duration", "sport", "dport", "proto", "state", "packets_out", "packets_back"]
    names += ["bytes_out", "bytes_back", "client", "target", "server"]
    assert recording.flows[names].tolist() == [(0, 1.5, 4000, 80, 6, f.CLOSED, 5, 5, 600, 4000, 0, 1, 1)] * count
    assert (recording.epoch, recording.addresses) == (EPOCH, [A, B])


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
