"""Tables of no known format."""

import json
import subprocess
import sys

import pytest

from notation import InputError
from tests.traffic.readers.logs.samples import EPOCH, ZEEK, A, B, log
from traffic import flows as f
from traffic.readers.columns import ColumnMap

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


def test_a_column_map_is_light_to_import():
    code = "import sys, traffic.readers.columns; sys.exit('polars' in sys.modules or 'numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
