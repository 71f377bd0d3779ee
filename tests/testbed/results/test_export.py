import csv
import hashlib
import shutil
import subprocess

import numpy as np
import polars as pl
import pytest

from notation import InputError
from testbed.commands.sweep import run_document
from testbed.config.scenario import open_scenario
from testbed.results import export
from testbed.results.run_folder import RunFolder
from testbed.system.progress import View
from topology.plan import dotted
from traffic.flows import ICMP, IN_TURNS, OTHER, TCP, UDP
from traffic.kinds import built_in
from traffic.readers import read

HOSTILE = ["=HYPERLINK(1)", "@sum", "'=quoted", "a|b`c", "Zoë, B"]
needs_tshark = pytest.mark.skipif(not shutil.which("tshark"), reason="tshark is not installed")


def simulated(folder, scenario, *settings, data=()):
    return run_document(open_scenario(scenario, settings, data), "simulate", folder, View())[0]


def exported(run, folder, layout="csv", pcap="headers"):
    return export.export_run(run, folder / "set", layout, pcap, View().progress)


@pytest.fixture(scope="module")
def generated(tmp_path_factory, small):
    """Every kind of traffic, through a NAT and a balancer."""
    benign = [kind for kind in built_in().kinds if kind not in built_in().attacks]
    streams = [
        f"{section}.{kind}={{kind: {kind}, from: bot, to: store, rate: 3/s}}"
        for section, kinds in (("traffic", benign), ("attacks", built_in().attacks))
        for kind in kinds
    ]
    return simulated(tmp_path_factory.mktemp("generated"), small, *streams, "detectors.false_alerts=120/h")


@pytest.fixture(scope="module")
def replayed(tmp_path_factory, small):
    """Ports whose protocols zeros would break, protocols without ports, and labels that look like formulas."""
    folder, labels = tmp_path_factory.mktemp("replayed"), ["benign", "unlabelled", *HOSTILE]
    services = [("tcp", 53), ("udp", 123), ("tcp", 445), ("udp", 53), ("icmp", 0), ("gre", 0)]
    with (folder / "log.csv").open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file)
        table.writerow(["start", "duration", "src", "dst", "sport", "proto", "dport", "state", "label"]
                       + [f"{amount}_{way}" for amount in ("packets", "bytes") for way in ("out", "back")])  # fmt: skip
        for n in range(600):
            ends = "2001:db8::1", f"192.0.2.{1 + n % 3}", 2000 + n
            table.writerow([n / 4, 2, *ends, *services[n % 6], "closed", labels[n % 7], 6, 5, 190 + n, 900])
    scenario = small.parents[1] / "scenarios" / "replay.yaml"
    return simulated(folder / "run", scenario, "detectors.run=[always]", data=[folder / "log.csv"])


def tshark(path, condition):
    checks = [part for layer in ("ip", "tcp", "udp") for part in ("-o", f"{layer}.check_checksum:TRUE")]
    command = ["tshark", "-n", "-r", path, *checks, "-Y", condition, "-T", "fields", "-e", "frame.protocols"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


@needs_tshark
@pytest.mark.parametrize(("run", "pcap"), [("generated", "headers"), ("generated", "full"), ("replayed", "headers")])
def test_tshark_finds_nothing_malformed_and_no_bad_checksum(request, tmp_path, run, pcap):
    run = request.getfixturevalue(run)
    status = "== 1" if pcap == "full" else "!= 0"  # 0 bad, 1 good, 2 not verified
    sums = " || ".join(f"{layer}.checksum.status {status}" for layer in ("tcp", "udp", "icmp"))
    sound = f"!_ws.malformed && ip.checksum.status == 1 && ({sums} || ip.proto == {OTHER})"
    for capture in exported(run, tmp_path, pcap=pcap).glob("*.pcap"):
        assert len(tshark(capture, sound)) == RunFolder(run).metrics["packets"]["sent"]


@pytest.mark.parametrize("layout", ["csv", "parquet"])
@pytest.mark.parametrize("run", ["generated", "replayed"])
def test_reading_an_export_back_gives_the_same_flows_and_labels(request, tmp_path, run, layout):
    stored = RunFolder(request.getfixturevalue(run))
    back = read([exported(stored.folder, tmp_path, layout, "none") / f"flows.{layout}"])
    flows, address = stored.table("flows"), stored.table("nodes")["address"].to_numpy()
    assert (back.format, back.skipped, len(back.flows)) == ("testbed", {}, len(flows))
    names = np.array(["unlabelled", "benign", *stored.manifest["attack_numbers"]])[flows["attack"] + 1].tolist()
    assert np.array(["unlabelled", "benign", *back.categories])[back.flows["attack"] + 1].tolist() == names
    for end in ("client", "target"):
        assert [back.addresses[row] for row in back.flows[end]] == [*map(dotted, address[flows[end]])]
    flows = flows.with_columns(pl.col("state").replace(IN_TURNS, 0))  # a flow log has states for TCP only
    for column in ("sport", "dport", "proto", "state"):
        assert back.flows[column].tolist() == flows[column].to_list()
    assert back.flows["start"] + back.epoch == pytest.approx(flows["start"].to_numpy(), abs=1e-6)
    whole = (flows["start"] + flows["duration"] + 1 < stored.manifest["duration_s"]).to_numpy()
    for column in ("packets_out", "packets_back", "bytes_out", "bytes_back"):
        assert whole.any() and back.flows[column][whole].tolist() == flows[column].filter(whole).to_list()
    assert back.flows["packets_out"].sum() + back.flows["packets_back"].sum() == stored.metrics["packets"]["sent"]


@pytest.mark.parametrize("run", ["generated", "replayed"])
def test_each_pcap_holds_the_flows_of_the_table_as_its_side_sees_them(request, tmp_path, run):
    folder = exported(request.getfixturevalue(run), tmp_path)
    table = pl.read_csv(folder / "flows.csv", schema_overrides={"proto": pl.String})
    table = table.filter(pl.col("proto").is_in(["tcp", "udp"]))
    amounts = ["sport", "dport", "packets_out", "packets_back", "bytes_out", "bytes_back"]
    for name, ends in (("before-nat", ["src", "dst"]), ("after-nat", ["src_after_nat", "dst_after_balancer"])):
        capture = read([folder / f"{name}.pcap"])
        flows = capture.flows[np.isin(capture.flows["proto"], [TCP, UDP])]
        found = [(capture.addresses[f["client"]], capture.addresses[f["target"]], *f[amounts].item()) for f in flows]
        assert sorted(found) == sorted(table.select(*ends, *amounts).rows())
    if run == "generated":
        assert set(table["src_after_nat"]) == {"203.0.113.1"} and table["src"].n_unique() == 10
    else:
        assert set(capture.flows["proto"].tolist()) == {TCP, UDP, ICMP, OTHER}


def test_windows_and_labels_agree_with_what_was_scored(generated, tmp_path):
    folder, stored = exported(generated, tmp_path, "parquet", "none"), RunFolder(generated)
    windows, labels = (pl.read_parquet(folder / f"{name}.parquet") for name in ("windows", "labels"))
    assert windows["packets_in"].equals(stored.table("windows")["packets_in"])
    assert labels["attack"].n_unique() == stored.metrics["detectors"]["always"]["attacks"]
    during = windows.join(labels, on="host", suffix="_of").filter(
        (pl.col("start") + 1 > pl.col("start_of")) & (pl.col("start") <= pl.col("end"))
    )
    assert set(during["host", "window"].rows()) == set(windows.filter(label="attack")["host", "window"].rows()) != set()


def test_labels_stay_text_in_a_spreadsheet(replayed, tmp_path):
    folder = exported(replayed, tmp_path, pcap="none")
    for name in ("flows", "labels"):
        cells = {cell for row in csv.reader((folder / f"{name}.csv").read_text("utf-8").splitlines()) for cell in row}
        assert not [cell for cell in cells if cell.startswith(("=", "@", "+", "-"))]
    assert "'=HYPERLINK(1)" in (folder / "flows.csv").read_text("utf-8")


def test_data_sheet_has_the_hash_of_every_file_and_of_the_source(replayed, tmp_path):
    folder = exported(replayed, tmp_path)
    sheet, files = (folder / "README.md").read_text("utf-8"), sorted(set(folder.iterdir()) - {folder / "README.md"})
    assert len(files) == 5 and "rebuilt from the run's schedule" in sheet
    for path in (*files, replayed.parent / "log.csv"):
        assert hashlib.sha256(path.read_bytes()).hexdigest() in sheet


@pytest.mark.parametrize("pcap", ["headers", "full"])
def test_pcap_one_byte_over_the_limit_is_refused_before_writing(replayed, tmp_path, monkeypatch, pcap):
    size = (exported(replayed, tmp_path / "fits", pcap=pcap) / "after-nat.pcap").stat().st_size
    monkeypatch.setattr(export, "MAX_PCAP_BYTES", size - 1)
    with pytest.raises(InputError, match="add --pcap"):
        exported(replayed, tmp_path, pcap=pcap)
    assert not (tmp_path / "set").exists()


def test_command_exports_a_run_and_refuses_other_folders(testbed, generated, tmp_path):
    testbed("export", generated, "--out", tmp_path / "set", "--format", "parquet", "--pcap", "none")
    assert {path.stem for path in (tmp_path / "set").iterdir()} == {"flows", "windows", "labels", "README"}
    with pytest.raises(InputError, match="not a finished run"):
        exported(tmp_path / "set", tmp_path / "again")
