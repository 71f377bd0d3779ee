"""Damaged and mistaken logs: what is left out, and what is refused."""

import gzip
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from notation import InputError
from tests.traffic.readers.logs.samples import (
    EPOCH,
    LOGS,
    OWN,
    ZEEK,
    A,
    B,
    log,
    parquet,
    unsw_row,
)
from traffic.readers import read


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
