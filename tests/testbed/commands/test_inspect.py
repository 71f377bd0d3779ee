import json
import subprocess
import sys

import numpy as np
import pytest

from notation import InputError
from testbed.commands.inspect import inspect_files, show

HEADER = "start,duration,src,dst,sport,dport,proto,state,packets_out,packets_back,bytes_out,bytes_back,label,ttl"


def write_log(folder, labels, ttls=None):
    random = np.random.default_rng(0)
    lines = [
        f"{1000 + at},0.5,192.0.2.{random.integers(1, 4)},198.51.100.1,{random.integers(1 << 16)},80,6,"
        f"closed,3,2,200,900,{label},{ttl}"
        for at, (label, ttl) in enumerate(zip(labels, ttls or [64] * len(labels), strict=True))
    ]
    (folder / "flows.csv").write_text("\n".join([HEADER, *lines, ""]))
    return [folder / "flows.csv"]


def test_summary_counts_what_the_file_holds(tmp_path):
    summary = json.loads(json.dumps(inspect_files(write_log(tmp_path, ["benign", "flood"] * 50 + ["unlabelled"]))))
    expected = {"format": "testbed", "flows": 101, "packets": 505, "attack_flows": 50, "hosts": 4}
    expected |= {"start": 1000, "end": 1100.5, "skipped": {}, "attacks": {"flood": 50}, "unlabelled_flows": 1}
    assert {key: summary[key] for key in expected} == expected


def test_without_labels_the_attack_count_is_unknown(tmp_path):
    assert inspect_files(write_log(tmp_path, ["unlabelled"] * 3))["attack_flows"] is None
    assert inspect_files(write_log(tmp_path, ["benign"] * 3))["attack_flows"] == 0


def test_only_a_field_that_gives_the_labels_away_is_named(tmp_path):
    attack = np.random.default_rng(1).random(600) < 0.1
    labels = np.where(attack, "flood", "benign")
    assert inspect_files(write_log(tmp_path, labels))["warnings"] == []
    (warning,) = inspect_files(write_log(tmp_path, labels, np.where(attack, 254, 31).tolist()))["warnings"]
    assert "gives the labels away: ttl (100.0%), by" in warning


def test_the_command_takes_labels_and_a_time_range(testbed, tmp_path):
    (labels := tmp_path / "labels.csv").write_text("name,start,end\nflood,1970-01-01 00:16:43,1970-01-01 00:17:00\n")
    arguments = ["inspect", *write_log(tmp_path, ["unlabelled"] * 9), "--json", "--labels", labels]
    summary = json.loads(testbed(*arguments, "--begin", "2s", "--end", "5s"))
    assert (summary["flows"], summary["attacks"], summary["start"]) == (3, {"flood": 2}, 1002)
    assert "write a number and a unit" in testbed(*arguments, "--end", "5", status=2)


def test_a_file_without_flows_is_refused(tmp_path):
    with pytest.raises(InputError, match="no IP flows"):
        inspect_files(write_log(tmp_path, []))


def test_table_fits_80_columns_and_shows_labels_as_written(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    show(inspect_files(write_log(tmp_path, ["[/bold]x\x1b[2J", "y" * 200, "unlabelled"])))
    output = capsys.readouterr().out
    assert "1 [/bold]x[2J" in output
    assert max(map(len, output.splitlines())) <= 80


def test_unsw_ttl_gives_its_labels_away(shared_data):
    assert "sttl" in inspect_files([shared_data / "unsw-nb15/UNSW-NB15_1.first3000.bom.csv"])["warnings"][0]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("unsw-nb15-partition/UNSW_NB15_testing-set.csv", {"flows": 82_332, "hosts": None, "start": None}),
        ("captures/802.1ad_QinQ.pcap", {"flows": 0, "skipped": {"not IP": 2}, "replayable": False}),
        ("captures/dhcp_big_endian.pcapng", {"packets": 4, "replayable": True}),
    ],
)
def test_unusual_files_are_counted_and_shown(shared_data, capsys, name, expected):
    summary = inspect_files([shared_data / name])
    assert {key: summary[key] for key in expected} == expected
    show(summary)
    assert summary["format"] in capsys.readouterr().out


def test_inspection_does_not_import_torch():
    code = "import sys, testbed.commands.inspect, traffic.readers.captures.reader; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
