"""Input past a limit is refused by the real command line, within 1 GiB of addresses."""

import gzip
import json
import os
import struct
import subprocess

import pytest

from notation import InputError
from testbed.config import document
from traffic.readers import read, source
from traffic.readers.logs import rows

HEADER = "start,duration,src,sport,dst,dport,proto,state,packets_out,packets_back,bytes_out,bytes_back\n"
ROW = "1,1,192.0.2.1,4000,192.0.2.2,80,tcp,closed,5,5,500,500\n"
PCAP = struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 101)
PING = struct.pack("<IIII", 1, 0, 28, 28) + bytes.fromhex(
    "4500001c 00000000 40010000 c0000201 c0000202 0800000000010000"
)
BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)

SCENARIOS = {
    "hosts": ("topology: {subnets: {many: {copies: 2000, hosts: {node: 253}}}}", "limit of 20,000"),
    "flows": ("traffic: {browsing: {rate: 1000000/s}}", "limit of 30,000,000"),
    "packets": ("traffic: {browsing: {kind: bulk, rate: 100000/s}}", "limit of 2,000,000,000"),
    "duration": ("duration: 31d", "2592000"),
    "host-windows": ("duration: 5d\ndetectors: {window: 100ms}\ngossip: {deadline: 50ms}", "limit of 10,000,000"),
    "sweep cells": (f"sweep: {{seed: {[*range(101)]}, slowdown: {[*range(1, 101)]}}}", "limit of 10,000"),
    "YAML size": ("#" * 2**18, "limit of 256 KiB"),
    "YAML values": (f"a: [{'1,' * 130_000}]", "limit of 20,000 values"),
    "YAML depth": (f"a: {'[' * 100_000}", "20 levels"),
    "aliases": (BOMB, "aliases expanded"),
}
# How each file starts, and the size that it claims with a hole after that.
FILES = {
    "rows": (lambda: (HEADER + ROW * 200_000).encode(), 2**30, "limit is 10,000,000 rows"),
    "packets to replay": (lambda: PCAP + PING * 200_000, 2**32, "limit is 50,000,000 packets"),
    "line": (lambda: (HEADER + ROW).encode(), 2**26, "over 1,048,576 bytes"),
    "frame": (lambda: PCAP + struct.pack("<IIII", 1, 0, 2**30, 2**30), 2**31, "limit is 1,048,576"),
    "gzip": (lambda: gzip.compress(HEADER.encode() + b"\n" * 2**25), 0, "more than 300 times"),
    "Parquet": (lambda: b"PAR1", 2**30, "536,870,912 bytes"),
}


def refusal(testbed, *arguments):
    command = ["sh", "-c", 'ulimit -v 1048576 && exec "$@"', "sh", *testbed.argv(*arguments, "--engine", "simulate")]
    environment = {name: value for name, value in os.environ.items() if name != "MALLOC_ARENA_MAX"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)
    assert done.returncode == 2, done.stderr
    assert done.stderr.startswith("error: ")
    return done.stderr


@pytest.mark.parametrize("limit", SCENARIOS)
def test_scenario_past_a_limit_is_refused(testbed, tmp_path, limit):
    text, cause = SCENARIOS[limit]
    (path := tmp_path / "large.yaml").write_text(f"extends: dos\n{text}\n")
    assert cause in refusal(testbed, "run", path)


@pytest.mark.parametrize("limit", FILES)
def test_file_past_a_limit_is_refused(testbed, tmp_path, limit):
    start, size, cause = FILES[limit]
    written = (path := tmp_path / "large").write_bytes(start())
    os.truncate(path, max(size, written))
    assert cause in refusal(testbed, "run", "replay", "--data", path)


def events(count):
    """Suricata's, of which every other one is a flow."""
    flow = {"start": "2020-01-01T00:00:00.000000+0000", "end": "2020-01-01T00:00:01.000000+0000"}
    flow |= dict.fromkeys(["pkts_toserver", "pkts_toclient", "bytes_toserver", "bytes_toclient"], 1)
    event = {"src_ip": "192.0.2.1", "dest_ip": "192.0.2.2", "proto": "UDP", "flow": flow}
    return "".join(json.dumps(event | {"event_type": kind}) + "\n" for kind in ("flow", "alert")).encode() * count


NEAR = {
    "log": lambda count: (HEADER + ROW * count).encode(),
    "gzipped log": lambda count: gzip.compress((HEADER + ROW * count).encode(), 0),
    "event log": events,
}


@pytest.mark.parametrize("kind", NEAR)
def test_log_one_row_past_the_limit_is_refused_before_it_is_read(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(source, "MAX_FLOWS", 30_000)
    monkeypatch.setattr(rows, "BLOCK", 1 << 18)
    (path := tmp_path / "near").write_bytes(NEAR[kind](30_000))
    assert len(read([path]).flows) == 30_000
    path.write_bytes(NEAR[kind](30_001))
    with pytest.raises(InputError, match="more than 30,000 rows"):
        read([path])


def test_capture_one_packet_past_the_limit_is_refused_before_any_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "MAX_PACKETS", 400_000)
    monkeypatch.setattr(source, "MAX_RECORD", 1 << 16)
    monkeypatch.delattr("traffic.readers.captures.reader._planned")
    (path := tmp_path / "near").write_bytes(gzip.compress(PCAP + PING * 400_001, 0))
    with pytest.raises(InputError, match="more than 400,000 packets"):
        read([path], packets=True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("```yaml\nseed: 1\n```\n", "line 1 has a Markdown fence"),
        ("name:\xa0shop\nseed: 1\n", "line 1 has a no-break space"),
        ("gossip:\n\tfanout: 3\n", "line 2 has a tab"),
        ("", "the file is empty"),
    ],
)
def test_slip_in_a_scenario_is_named(tmp_path, text, cause):
    (path := tmp_path / "slip.yaml").write_text(text, "utf-8")
    with pytest.raises(InputError, match=cause):
        document.load(path)


def test_name_that_the_terminal_cannot_show_is_escaped(testbed, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert "Zo\\xeb" in testbed.fresh("check", "dos", name="Zoë")
