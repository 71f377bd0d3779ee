"""Each format's flows, times, hosts and labels."""

import gzip
import json

import numpy as np
import pytest

from notation import InputError
from tests.traffic.readers.logs.samples import (
    EPOCH,
    LOGS,
    SAVINGS,
    ZEEK,
    A,
    B,
    assert_is_the_connection,
    log,
    parquet,
    unsw_row,
)
from traffic import flows as f
from traffic.readers.logs.formats import UNSW_NAMES
from traffic.readers.logs.unsw import raw_columns

TABLES = [name for name, (_, row) in LOGS.items() if "," in row and "{" not in row]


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


@pytest.mark.parametrize("saving", SAVINGS)
def test_the_way_a_table_was_saved_changes_nothing(load, saving):
    for name in TABLES:
        recording = load(SAVINGS[saving](log(name)))
        assert_is_the_connection(recording)
        assert recording.skipped == {}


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
