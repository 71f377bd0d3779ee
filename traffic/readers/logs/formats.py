"""The known flow logs. A new format is one more entry in FORMATS.

`columns` maps a field to the column that holds it, with `|` between other spellings and `?` after a field
that may be absent. A file without times, `src`, `dst` or `proto` can be counted, but not replayed.

    two of start, duration and end    src, dst, sport, dport, proto
    packets_out, packets_back, bytes_out, bytes_back; or packets_total, bytes_total beside the `_out` ones
    state (see `states`); or flags_out, flags_back; or the counts syns, acks, fins, resets
    label, category (the attack's name, where the label only says that it is one)
    rate (packets a second, for a tool whose unit of duration depends on its version)
    event (rows with a value outside `events` are skipped)
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from traffic import requests
from traffic.readers.columns import BENIGN_LABELS, UNLABELLED_LABELS, ColumnMap
from traffic.readers.states import ARGUS_STATES, STATES, ZEEK_STATES

PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
FORMULA = r"'*[-=+@\t\r]"  # how a cell starts that a spreadsheet would run; an export puts an apostrophe before it


@dataclass(frozen=True)
class Format:
    name: str
    columns: Mapping[str, str]
    sizes: str = "ip"  # or "payload", or "frame"
    time_unit: str | None = None  # None where the tool writes dates
    time_format: str | None = None
    day_first: bool = False  # how the tool writes 01/02/2018
    twelve_hours: bool = False  # with the day first, it has written a 12-hour clock and no AM or PM
    duration_unit: str = "s"
    whole_durations: bool = False  # a fraction shows that another tool wrote the file, in another unit
    flags_base: int = 10  # of TCP flags written as a number
    states: Mapping[str, int] = field(default_factory=dict)
    omits_acks: bool = False  # its flags show ACK only beside a SYN
    unset_is_zero: bool = False
    integer_addresses: bool = False
    host_names: bool = False  # a name may stand in an address's place
    benign: tuple[str, ...] = BENIGN_LABELS
    unlabelled: tuple[str, ...] = UNLABELLED_LABELS
    relabel: Callable[[str, str], tuple[str, str]] = lambda label, category: (label, category)
    events: tuple[str, ...] = ()
    one_way: bool = False  # each direction of a connection has a record of its own
    header_mark: str = ""  # a pattern that the header must hold, where another format has the same columns
    names: Sequence[str] = ()  # of all its columns, where files may have no header
    numbered: bool = False  # files have no header, and `columns` holds numbers from 1
    row_mark: str = ""  # a pattern for the start of such a file's rows, with commas between the cells
    json_mark: str | None = None  # the key that tells this format's JSON lines from others
    advice: str = ""  # how to make the tool write a file that can be read
    credit: str = ""  # for exports, where the layout is that of a data set and not just of a tool


def keyword(text: str) -> str:
    """In lower case, and with a whole number as it was before a table of floats made it 6.0 or 6e+00."""
    if re.fullmatch(r"\d(\.\d*)?[eE]\+0+[0-9]", text):
        text = f"{float(text):f}"
    return re.sub(r"\.0*$", "", text.lower())


def _columns(table: str) -> dict[str, str]:
    return dict(entry.split("=") for entry in table.split())


def _unsw_label(label: str, category: str) -> tuple[str, str]:
    return label, "Backdoor" if category.lower() == "backdoors" else category


def _zeek_label(label: str, category: str) -> tuple[str, str]:
    """IoT-23 has tunnel_parents, label and detailed-label in one column, with spaces between them."""
    parts = re.split(r" {2,}", label)
    return (parts[1], parts[2]) if len(parts) == 3 else (label, category)


def _ctu_label(label: str, category: str) -> tuple[str, str]:
    """CTU-13 vouches for flows from its bots and its normal hosts, not for those that others send to them."""
    match = re.match(r"(?:flow=)?(to-|from-)?(background|normal|botnet)", label, re.IGNORECASE)
    if not match:
        return label.removeprefix("flow="), category
    return "" if (match[1] or "").lower() == "to-" else match[2], category


def _cic_label(label: str, category: str) -> tuple[str, str]:
    """The corrected data sets mark flows that carried no attack "- Attempted"; their authors count those benign."""
    return "benign" if re.search(r"-\s*attempted", label, re.IGNORECASE) else label, category


def _cidds_label(label: str, category: str) -> tuple[str, str]:
    return label, category.strip("-")


def _own_label(label: str, category: str) -> tuple[str, str]:
    return re.sub(f"^'(?={FORMULA})", "", label), category


UNSW_NAMES = """srcip sport dstip dsport proto state dur sbytes dbytes sttl dttl sloss dloss service sload
    dload spkts dpkts swin dwin stcpb dtcpb smeansz dmeansz trans_depth res_bdy_len sjit djit stime ltime
    sintpkt dintpkt tcprtt synack ackdat is_sm_ips_ports ct_state_ttl ct_flw_http_mthd is_ftp_login ct_ftp_cmd
    ct_srv_src ct_srv_dst ct_dst_ltm ct_src_ltm ct_src_dport_ltm ct_dst_sport_ltm ct_dst_src_ltm attack_cat
    label""".split()  # noqa: SIM905
_UNSW = """duration=dur proto=proto state=state packets_out=spkts packets_back=dpkts bytes_out=sbytes
    bytes_back=dbytes label?=label category?=attack_cat"""
_CIC = """start=Timestamp duration=Flow_Duration proto=Protocol label?=Label
    src=Source_IP|Src_IP sport?=Source_Port|Src_Port dst=Destination_IP|Dst_IP dport?=Destination_Port|Dst_Port
    packets_out=Total_Fwd_Packets|Total_Fwd_Packet|Tot_Fwd_Pkts
    packets_back=Total_Backward_Packets|Total_Bwd_Packets|Tot_Bwd_Pkts
    bytes_out=Total_Length_of_Fwd_Packets|Total_Length_of_Fwd_Packet|TotLen_Fwd_Pkts|Fwd_Packets_Length_Total
    bytes_back=Total_Length_of_Bwd_Packets|Total_Length_of_Bwd_Packet|TotLen_Bwd_Pkts|Bwd_Packets_Length_Total
    syns?=SYN_Flag_Count|SYN_Flag_Cnt acks?=ACK_Flag_Count|ACK_Flag_Cnt
    fins?=FIN_Flag_Count|FIN_Flag_Cnt resets?=RST_Flag_Count|RST_Flag_Cnt"""
_ZEEK = """start=ts duration=duration proto=proto|protocol state=conn_state packets_out=orig_pkts|src_pkts
    packets_back=resp_pkts|dst_pkts bytes_out=orig_ip_bytes|src_ip_bytes bytes_back=resp_ip_bytes|dst_ip_bytes"""
_OWN = """start=start duration=duration src=src dst=dst sport=sport dport=dport proto=proto state=state
    packets_out=packets_out packets_back=packets_back bytes_out=bytes_out bytes_back=bytes_back"""
_IP = r"(\d+\.\d+\.\d+\.\d+|[\da-f]*:[\da-f:.]+)"

UNSW = Format(
    "unsw-nb15",
    _columns(f"start=stime src=srcip sport=sport dst=dstip dport=dsport {_UNSW}"),
    time_unit="s",
    states=ARGUS_STATES,
    relabel=_unsw_label,
    names=UNSW_NAMES,
    row_mark=rf"{_IP},[^,]*,{_IP},[^,]*,[^,]*,[a-z]+(,[^,]*){{35}}",
    credit="The layout is that of UNSW-NB15, by Moustafa and Slay, UNSW Canberra, which is free for academic "
    "research: https://research.unsw.edu.au/projects/unsw-nb15-dataset.",
)
ACCESS_LOG = Format(requests.ACCESS_LOG, _columns(_OWN), states=STATES, host_names=True)  # `access` makes these columns
SCHEDULE = Format(
    "label schedule",
    _columns("""name?=name|attack|attack_name|label|attack_category|category
        src?=src|attacker|source|src_ip|source_ip|attacker_ip
        dst?=dst|victim|target|destination|dst_ip|destination_ip|victim_ip
        start?=start|start_time|begin end?=end|end_time|last_time|stop
        sport?=sport|src_port|source_port dport?=dport|port|dst_port|destination_port proto?=proto|protocol"""),
)
PROFILE = Format(
    "rate profile",
    _columns("""start=time|period|timestamp|date|datetime|start|minute|hour
        count=count|counts|requests|flows|rate|hits|value"""),
)
FORMATS = [
    Format("unsw-nb15-partition", _columns(_UNSW), states=ARGUS_STATES, relabel=_unsw_label),
    UNSW,
    Format(
        "bot-iot",
        _columns("""start=stime duration=dur src=saddr sport=sport dst=daddr dport=dport proto=proto state=state
            packets_out=spkts packets_back=dpkts bytes_out=sbytes bytes_back=dbytes label?=attack|label
            category?=category"""),
        sizes="frame",
        time_unit="s",
        states=ARGUS_STATES,
        names="""pkSeqID stime flgs proto saddr sport daddr dport pkts bytes state ltime seq dur mean stddev smac
            dmac sum min max soui doui sco dco spkts dpkts sbytes dbytes rate srate drate attack category
            subcategory""".split(),  # noqa: SIM905
        row_mark=rf"\d+,\d{{10}}[.\d]*,[^,]*,[\w-]+,{_IP},[^,]*,{_IP},",
        credit="The layout is that of Bot-IoT, by Koroniotis, Moustafa, Sitnikova and Turnbull, UNSW Canberra.",
    ),
    Format(
        "zeek",
        _columns(f"""{_ZEEK} src=id.orig_h|orig_h sport=id.orig_p|orig_p dst=id.resp_h|resp_h dport=id.resp_p|resp_p
            event?=_path category?=detailed-label|det_label
            label?=label|tunnel_parents_label_detailed-label|tunnel_parents_label_det_label"""),
        time_unit="s",
        states=ZEEK_STATES,
        unset_is_zero=True,
        relabel=_zeek_label,
        events=("", "conn", "conn_red"),
        json_mark="conn_state",
    ),
    Format(
        "ton-iot",
        _columns(f"{_ZEEK} src=src_ip sport=src_port dst=dst_ip dport=dst_port label?=label category?=type"),
        time_unit="s",
        states=ZEEK_STATES,
        unset_is_zero=True,
        credit="The layout is that of ToN_IoT, by Moustafa, UNSW Canberra.",
    ),
    Format(
        "uwf-zeekdata",
        _columns(f"""{_ZEEK} src=src_ip_zeek|src_ip sport=src_port_zeek|src_port dst=dest_ip_zeek|dest_ip
            dport=dest_port_zeek|dest_port label?=label_tactic|mitre_attack_tactics|label"""),
        time_unit="s",
        states=ZEEK_STATES,
        unset_is_zero=True,
        benign=(*BENIGN_LABELS, "none"),
        credit="The layout is that of the University of West Florida's UWF-ZeekData sets.",
    ),
    Format(
        "argus",
        _columns("""start=StartTime duration=Dur end?=LastTime src=SrcAddr sport=Sport dst=DstAddr dport=Dport
            proto=Proto state?=State packets_total?=TotPkts packets_out=SrcPkts packets_back=DstPkts
            bytes_total?=TotBytes bytes_out=SrcBytes bytes_back=DstBytes label?=Label|Target category?=Traffic"""),
        sizes="frame",
        states=ARGUS_STATES,
        relabel=_ctu_label,
        advice="print it with `ra -r FILE -c , -n -u -Z b -s stime dur proto saddr sport daddr dport spkts dpkts "
        "sbytes dbytes state`",
    ),
    Format(
        "cicflowmeter-python",
        _columns(f"{_CIC} rate?=flow_pkts_s"),
        sizes="frame",
        duration_unit="us",
        # The Java tool has the same names, but with spaces, a flow ID, and the rates after the totals.
        header_mark=r"^(?!.*flow.?id)(?=.*src.?ip)(.*totlen_fwd_pkts|.*flow.?byts.?s.*tot.?fwd.?pkts.*tot.?bwd)",
    ),
    Format(
        "cicflowmeter",
        _columns(_CIC),
        sizes="payload",
        day_first=True,
        twelve_hours=True,
        duration_unit="us",
        whole_durations=True,
        relabel=_cic_label,
        unlabelled=(*UNLABELLED_LABELS, "no label", "needmanuallabel"),
    ),
    Format(
        "nfdump",
        _columns("""start=ts|firstSeen duration=td|duration end?=te|lastSeen src=sa|srcAddr sport=sp|srcPort
            dst=da|dstAddr dport=dp|dstPort proto=pr|proto flags_out?=flg|flags packets_out=ipkt|packets|inPackets
            bytes_out=ibyt|bytes|inBytes packets_back?=opkt|outPackets bytes_back?=obyt|outBytes label?=label"""),
        one_way=True,
        advice="print it with `nfdump -r FILE -o csv`",
    ),
    Format(
        "cidds",
        _columns("""start=Date_first_seen duration=Duration src=Src_IP_Addr sport=Src_Pt dst=Dst_IP_Addr dport=Dst_Pt
            proto=Proto flags_out?=Flags packets_out=Packets bytes_out=Bytes label?=class|label
            category?=attackType"""),
        host_names=True,
        unlabelled=(*UNLABELLED_LABELS, "suspicious"),
        relabel=_cidds_label,
        one_way=True,
        credit="The layout is that of CIDDS, by Ring, Wunderlich, Grüdl, Landes and Hotho, Coburg University.",
    ),
    Format(
        "ugr16",
        _columns("""end=te duration=td src=sa sport=sp dst=da dport=dp proto=pr flags_out=flg packets_out=pkt
            bytes_out=byt label?=label|type"""),
        one_way=True,
        names=("te", "td", "sa", "da", "sp", "dp", "pr", "flg", "fwd", "stos", "pkt", "byt", "label"),
        row_mark=rf"[^,]+,[^,]*,{_IP},{_IP},[^,]*,[^,]*,[^,]*,[.uaprsf]{{6}},",
        credit="The layout is that of UGR'16, by Maciá-Fernández and others, University of Granada.",
    ),
    Format(
        "aws-vpc",
        _columns("""start=start end=end src=srcaddr sport=srcport dst=dstaddr dport=dstport proto=protocol
            flags_out?=tcp-flags packets_out=packets bytes_out=bytes label?=label"""),
        time_unit="s",
        omits_acks=True,
        one_way=True,
        names="""version account-id interface-id srcaddr dstaddr srcport dstport protocol packets bytes start end
            action log-status""".split(),  # noqa: SIM905
        row_mark=r"2,\w+,eni-\w+,",
    ),
    Format(
        "nfstream",
        _columns("""start=bidirectional_first_seen_ms duration=bidirectional_duration_ms src=src_ip sport=src_port
            dst=dst_ip dport=dst_port proto=protocol packets_out=src2dst_packets packets_back=dst2src_packets
            bytes_out=src2dst_bytes bytes_back=dst2src_bytes syns?=bidirectional_syn_packets
            acks?=bidirectional_ack_packets fins?=bidirectional_fin_packets resets?=bidirectional_rst_packets
            label?=label"""),
        sizes="frame",
        time_unit="ms",
        duration_unit="ms",
    ),
    Format(
        "suricata",
        _columns("""event=event_type start=flow.start end=flow.end src=src_ip sport=src_port dst=dest_ip
            dport=dest_port proto=proto flags_out?=tcp.tcp_flags_ts flags_back?=tcp.tcp_flags_tc
            packets_out=flow.pkts_toserver packets_back=flow.pkts_toclient bytes_out=flow.bytes_toserver
            bytes_back=flow.bytes_toclient label?=label"""),
        sizes="frame",
        flags_base=16,
        events=("flow",),
        json_mark="event_type",
    ),
    Format(
        "nf-netflow",  # has times from version 3 on
        _columns("""start=FLOW_START_MILLISECONDS duration=FLOW_DURATION_MILLISECONDS src=IPV4_SRC_ADDR
            sport=L4_SRC_PORT dst=IPV4_DST_ADDR dport=L4_DST_PORT proto=PROTOCOL packets_out=IN_PKTS
            packets_back=OUT_PKTS bytes_out=IN_BYTES bytes_back=OUT_BYTES flags_out?=CLIENT_TCP_FLAGS|TCP_FLAGS
            flags_back?=SERVER_TCP_FLAGS label?=Label category?=Attack"""),
        time_unit="ms",
        duration_unit="ms",
        credit="The layout is that of the University of Queensland's NF- data sets.",
    ),
    Format(
        "testbed",
        _columns(f"{_OWN} label?=label"),
        time_unit="s",
        states=STATES,
        benign=("benign",),
        unlabelled=("unlabelled",),
        relabel=_own_label,
    ),
]


def from_map(columns: ColumnMap) -> Format:
    settings = columns.model_dump(exclude_none=True, exclude={"header"})
    options = {key: settings.pop(key, None) for key in ("sizes", "time_unit", "time_format", "duration_unit")}
    options |= {key: tuple(keyword(word.strip()) for word in settings.pop(key)) for key in ("benign", "unlabelled")}
    fields = {"flags_out" if key == "flags" else key: name.replace("|", "") for key, name in settings.items()}
    options |= {"states": STATES | ZEEK_STATES | ARGUS_STATES, "one_way": not columns.packets_back}
    return Format("column map", fields, integer_addresses=True, numbered=not columns.header, **options)
