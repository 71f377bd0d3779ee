"""Small files in the layouts of other people's tools, with their right values. They lie beside the public data."""

import numpy as np
import pytest
import yaml

from notation import InputError
from testbed.commands.inspect import inspect_files
from traffic import flows as f
from traffic.readers import read
from traffic.readers.columns import ColumnMap
from traffic.schedule import Schedule

TWO_WAY = {"flows": 12, "packets": 177, "bytes": 77_055}
ONE_WAY = {"flows": 12, "packets": 96, "bytes": 16_555}
SUMMARIES = {
    "nfdump175-csv-fast.csv": {"flows": 1, "start": 1_700_000_000, "end": 1_700_000_000.5},
    "argus-per-direction.csv": TWO_WAY,
    "zeek-millis.json": {"start": 1_700_000_000.5},
    "toniot.csv": TWO_WAY | {"attack_flows": 4},
    "botiot.csv": TWO_WAY | {"attack_flows": 4},
    "uwf-empty-duration.csv": TWO_WAY | {"attack_flows": 4},
    "nfstream.csv": TWO_WAY | {"attack_flows": None},
    "cidds-megabytes.csv": {"flows": 12, "attack_flows": 4, "bytes": 1_315_583},
    "cidds-named-hosts.csv": ONE_WAY | {"attack_flows": 4},
    "ugr16-no-header.csv": ONE_WAY | {"attack_flows": 4},
    "aws-vpc.log": ONE_WAY,
    "uwf-label-none.csv": {"attack_flows": 4, "unlabelled_flows": 0},
    "time-format-fraction.csv": {"start": 1_678_788_000.5},
    "nfdump175-out-counters.csv": {"packets": 100, "bytes": 100_000},
    "cic2017-afternoon.csv": {"start": 1_499_440_200},
    "cic2017-mlcve.csv": {"protocols": {"unknown": 12}, "bytes": None},
    "cic2017-corrected.csv": {"attack_flows": 3},
    "pycicflowmeter.csv": TWO_WAY,
    "argus-target-label.csv": {"attack_flows": 4},
    "zeek-mixed-streams.json": {"flows": 1},
    "bigtcp.pcap": {"bytes": 185_000},
    "fragments-reversed.pcap": {"flows": 1},
    "mpls-pw-no-control-word.pcap": {"bytes": 120, "hosts": 2},
}
REFUSALS = {
    "argus-default.csv": "print it with `ra -r FILE",
    "tshark-fields.tsv": "not flows but packets; give the capture",
    "ciciot2023.csv": "not flows but .* give the capture",
}
FLOWS = {
    "nfdump175-csv-fast.csv": {"state": [f.HALF_OPEN]},
    "toniot.csv": {"state": [f.CLOSED] * 8 + [f.REFUSED] * 4},
    "botiot.csv": {"state": [f.OPEN, 0, f.OPEN, f.OPEN, f.OPEN, 0, f.OPEN, f.OPEN] + [f.RESET] * 4},
    "uwf-empty-duration.csv": {"state": [f.CLOSED] * 8 + [f.HALF_OPEN] * 4},
    "cic-synflood.csv": {"state": [f.HALF_OPEN, f.REFUSED]},
    "argus-refused.csv": {"state": [f.REFUSED, f.HALF_OPEN]},
    "argus-z.csv": {"state": [f.REFUSED, f.HALF_OPEN]},
    "server-speaks-first.pcap": {"dport": [443]},
}
FLAGS = {"nfdump-synack-reply.csv": [f.SYN, f.SYN | f.ACK], "nfdump-refusal-reply.csv": [f.SYN, f.RST | f.ACK]}


@pytest.fixture(scope="module")
def cases(pytestconfig):
    folder = pytestconfig.rootpath.parent / "shared" / "cases" / "files"
    if not folder.is_dir():
        pytest.skip("the sample files are not in ../shared/cases/files")
    return folder


def sent_flags(path):
    return Schedule(read([path], packets=True).flows).until(np.inf)["flags"]


@pytest.mark.parametrize("name", SUMMARIES)
def test_summaries(cases, name):
    beside = (cases / name).with_suffix(".map.yaml")
    summary = inspect_files(
        [cases / name], ColumnMap(**yaml.safe_load(beside.read_text())) if beside.exists() else None
    )
    assert {key: summary[key] for key in SUMMARIES[name]} == SUMMARIES[name]


@pytest.mark.parametrize("name", FLOWS)
def test_flows(cases, name):
    flows = read([cases / name]).flows
    assert {key: flows[key].tolist() for key in FLOWS[name]} == FLOWS[name]


@pytest.mark.parametrize("name", FLAGS)
def test_replies_are_sent_as_replies(cases, name):
    assert sent_flags(cases / name).tolist() == FLAGS[name]


@pytest.mark.parametrize("name", REFUSALS)
def test_refusals(cases, name):
    with pytest.raises(InputError, match=REFUSALS[name]):
        inspect_files([cases / name])


@pytest.mark.parametrize("labels", ["labels-beside.schedule.csv", "labels-beside.per-packet.csv"])
def test_labels_beside_a_capture(cases, labels):
    summary = inspect_files([cases / "labels-beside.pcap"], labels=cases / labels)
    assert (summary["flows"], summary["attack_flows"], summary["unlabelled_flows"]) == (3, 1, 0)


def test_a_real_scan_keeps_its_resets(shared_data):
    assert np.count_nonzero(sent_flags(shared_data / "flows/nfdump.csv") & f.RST) == 2264
