import shutil
import subprocess

import pytest

from notation import InputError
from traffic.readers import read
from traffic.readers.columns import ColumnMap
from traffic.readers.logs.unsw import raw_columns

# Flows, skipped rows, attack flows.
LOGS = {
    "unsw-nb15/UNSW-NB15_1.first20000.csv": (19_882, {"not IP": 118}, 1_572),
    "unsw-nb15/UNSW-NB15_1.first3000.bom.csv": (2_984, {"not IP": 16}, 98),
    "unsw-nb15/UNSW-NB15_1.first10000attacks.csv": (10_000, {}, 10_000),
    "flows/iot23-34-1.conn.log.labeled": (23_145, {}, 21_222),
    "flows/iot23-20-1.csv": (3_209, {}, 16),
    "flows/zeek-conn.json.log": (576, {}, 0),
    "flows/ctu13-5.excerpt.binetflow": (530, {"not IP": 1}, 0),
    "flows/argus-1970-clock.binetflow": (4_982, {"not IP": 17}, 0),
    "flows/nfdump.csv": (4_593, {"trailer": 3}, 0),
    "web/nasa-1995-08-01.log.gz": (30_969, {}, 0),
    "flows/suricata-eve.json": (3_512, {"not a flow event": 1_488}, 0),
    "flows/cicddos2019-ntp.head.csv": (367, {"cut last line": 1}, 72),
    "flows/cicddos2019-syn.head.csv": (443, {"cut last line": 1}, 441),
}
REFUSED = {
    "damaged/unsw-floats-ruined-by-spreadsheet.csv": "a spreadsheet took its decimal point",
    "damaged/unsw-raw-rows-under-partition-header.csv": "the rows do not match the header",
    "unsw-nb15-partition/UNSW_NB15_testing-set.csv": "no addresses or times",
    "unsw-nb15/NUSW-NB15_features.csv": "no header of a known flow log",
    "captures/802.1ad_QinQ.pcap": "not IP: 2",
}


@pytest.mark.parametrize("name", LOGS)
def test_every_row_is_a_flow_or_is_counted(shared_data, name):
    recording = read([shared_data / name])
    assert (len(recording.flows), recording.skipped, (recording.flows["attack"] > 0).sum()) == LOGS[name]


@pytest.mark.parametrize("name", REFUSED)
def test_unusable_files_are_refused_with_their_cause(shared_data, name):
    with pytest.raises(InputError, match=REFUSED[name]):
        read([shared_data / name])


def test_nfdump_totals_match_its_own_summary(shared_data):
    path = shared_data / "flows/nfdump.csv"
    flows = read([path]).flows
    summary = [int(cell) for cell in path.read_text().split()[-1].split(",")[:3]]
    assert [len(flows), flows["bytes_out"].sum(), flows["packets_out"].sum()] == summary


def test_raw_columns_keep_every_row(shared_data):
    table = raw_columns([shared_data / "unsw-nb15/UNSW-NB15_1.first20000.csv"])
    assert table.shape == (20_000, 49)
    assert (table["spkts"] + table["dpkts"]).sum() == 1_540_204
    assert len({*table["srcip"], *table["dstip"]}) == 42


def test_ugr16_loads_through_a_column_map(shared_data):
    ends = {"src": "srcip", "dst": "dstip", "sport": "srcport", "dport": "dstport", "proto": "proto"}
    amounts = {"start": "ts", "time_unit": "us", "duration": "td", "packets_out": "pkt", "bytes_out": "byt"}
    recording = read([shared_data / "flows/ugr16.csv"], ColumnMap(**ends, **amounts, label="type"))
    assert (len(recording.flows), recording.categories) == (1_000, ["blacklist"])


@pytest.mark.skipif(not shutil.which("tshark"), reason="tshark is not installed")
def test_captures_agree_with_tshark(shared_data):
    paths = [path for path in (shared_data / "captures").iterdir() if f"captures/{path.name}" not in REFUSED]
    assert paths
    for path in paths:
        command = ["tshark", "-n", "-r", path, "-Tfields", "-Eoccurrence=f"]
        command += ["-eip.len", "-eipv6.plen", "-etcp.stream"]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        frames = [line.split("\t") for line in output.splitlines()]
        sizes = [int(four) if four else int(six) + 40 for four, six, _ in frames if four or six]
        recording = read([path], packets=True)
        assert sorted(recording.packets["size"]) == sorted(sizes), path.name
        assert sum(recording.skipped.values()) == len(frames) - len(sizes), path.name
        assert (recording.flows["proto"] == 6).sum() == len({stream for *_, stream in frames} - {""}), path.name
