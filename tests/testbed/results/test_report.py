import base64
import csv
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from testbed.commands.sweep import run_document
from testbed.config.detectors import Detectors
from testbed.config.scenario import open_scenario, validate
from testbed.results.copies import Copies
from testbed.results.report import add_report
from testbed.results.report.charts import Panel
from testbed.results.report.headline import run_verdict
from testbed.results.report.reproduction import save_reproduction
from testbed.results.run_folder import RunFolder
from testbed.results.sweep_summary import save_summary, summarise
from testbed.system.progress import View
from traffic.readers.logs.formats import UNSW_NAMES

HOSTILE = "=1+1 <script>document.title='ran'</script> $\\frac$ $(id) `id`;"
SCENARIO = """
extends: dos.yaml
duration: 2m
topology: {subnets: {shop: {hosts: {web: 2}, cidr: null, copies: 7}}}
traffic: {browsing: {rate: 3/s}, lookups: {rate: 1/s}}
attacks: {flood: {at: 50s, for: 15s, rate: 60/s}}
detectors: {run: [busy.py:_Busy, {use: always, hosts: dns}, any_flow], false_alerts: 60/h}
faults: [{at: 9s, for: 9s, stop_detector: web2}]
"""
BUSY = "class _Busy:\n    def score(self, window, peers):\n        return window['syns']\n"


def simulate(scenario, out, *settings, data=()):
    return run_document(open_scenario(scenario, settings, data), "simulate", out, View())


def table(folder, name):
    with (folder / "tables" / f"{name}.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def figure_texts(page):
    images = (base64.b64decode(image.get_attribute("src").partition(",")[2]) for image in page.locator("img").all())
    return [text.text for svg in images for text in ElementTree.fromstring(svg).iterfind(".//{*}text")]


@pytest.fixture(scope="module")
def view():
    """Opens a folder's report, and checks what must hold for every page."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=quiet)

        def open_report(folder):
            page, events, address = browser.new_page(offline=True), [], (folder / "report.html").as_uri()
            for event in ("console", "pageerror"):
                page.on(event, lambda problem: events.append(str(problem)))
            page.on("request", lambda request: events.append(request.url))
            page.goto(address)
            assert [event for event in events if not event.startswith("data:")] == [address]
            assert page.locator("script").count() == 0
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
            links = {link.get_attribute("href") for link in page.locator("a:not(nav a)").all()}
            assert links and all((folder / link).is_file() for link in links)
            return page

        yield open_report


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    (folder / "busy.py").write_text(BUSY)
    (folder / "own.yaml").write_text(f"name: {json.dumps(HOSTILE)}{SCENARIO}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["testbed", "run", "own.yaml", "--set", f"name={HOSTILE}"])
        return RunFolder(simulate(folder / "own.yaml", folder / "out")[0])


def test_the_verdict_comes_first_with_its_baseline_and_evidence(run, view):
    page, busy = view(run.folder), run.metrics["detectors"]["_Busy"]
    headline, baseline, evidence, engine = page.locator("header + #verdict p").all_inner_texts()
    assert headline.startswith(
        f"_Busy caught 1 of 1 attack, with a mean time to detect of {busy['time_to_detect_s']:.1f} s"
    )
    assert baseline.startswith("The quickest simple baseline, any_flow,")
    assert f"1 attack and {busy['attack_free_hours'] * 3600:.0f} s free" in evidence and "too few attacks" in evidence
    assert engine.startswith("Simulated") and engine.endswith("valid.")


def test_an_invalid_run_or_one_without_a_baseline_says_so(run):
    metrics = run.metrics | {"valid": False, "invalid_reasons": ["the sender lagged"]}
    verdict = run_verdict(metrics, Detectors(run=["busy.py:_Busy"]))
    assert verdict[:2] == ["This run is invalid. Do not cite its numbers.", "Why: the sender lagged."]
    assert any(line.startswith("No simple baseline") for line in verdict)


def test_every_figure_is_drawn_and_saved_for_papers(run, view):
    page = view(run.folder)
    pdfs = {path.stem: path.read_bytes() for path in (run.folder / "figures").iterdir()}
    assert set(pdfs) == {"network", "scores", "alerts", "shares", "trade_off", "gossip"}
    assert all(pdf.startswith(b"%PDF") and b"/Type3" not in pdf for pdf in pdfs.values())
    assert page.locator("img").count() == len(pdfs)
    drawn = {"gateway", "store", "10 hosts, 4 attacking", "4 more subnets", "_Busy", "under attack", "no decision"}
    assert drawn <= set(figure_texts(page))
    assert "Fault stop_detector at 9 s" in page.inner_text("body")


def test_the_swept_threshold_agrees_with_the_metrics_where_it_was_used(run):
    rows = table(run.folder, "trade_off")
    used = {row["detector"]: row for row in rows if row["used"] == "True"}
    for name, result in run.metrics["detectors"].items():
        for key in ("time_to_detect_s", "false_alerts_per_hour", "caught"):
            assert float(used[name][key]) == result[key]
    rates = [float(row["false_alerts_per_hour"]) for row in rows if row["detector"] == "_Busy"]
    assert rates == sorted(rates) and rates[0] == 0 < rates[-1]


def test_backends_shares_count_the_flows_through_the_balancer(run):
    flows, names = run.table("flows"), run.table("nodes")["name"].to_list()
    balanced = flows.filter(target=names.index("store"))
    rows = table(run.folder, "shares")
    assert [row["host"] for row in rows] == [f"web{n}" for n in range(1, 15)]
    for row in rows:
        own = balanced.filter(server=names.index(row["host"]))
        assert float(row["share"]) == pytest.approx(len(own) / len(balanced))
        assert int(row["attack_flows"]) == (own["attack"] > 0).sum()


def test_backends_that_a_source_hash_starves_behind_the_nat_are_shown(tmp_path):
    settings = "topology.balancers.store.policy=source_hash", "duration=3s", "attacks.flood=null"
    folder, _ = simulate(
        Path("dos"), tmp_path / "out", *settings, "detectors.run=always", "detectors.false_alerts=60/h"
    )
    assert sorted(float(row["share"]) for row in table(folder, "shares")) == [0, 0, 0, 0, 0, 1]


def test_a_hostile_name_stays_text_and_the_command_repeats_the_run(run, view):
    page = view(run.folder)
    assert page.inner_text("h1") == HOSTILE and page.title().startswith(HOSTILE)
    repeat, started = map(shlex.split, page.locator("pre.command").all_inner_texts())
    assert started == ["testbed", "run", "own.yaml", "--set", f"name={HOSTILE}"]
    assert repeat == ["testbed", "run", "scenario.yaml", "--engine", "simulate"]
    copied = f"detectors.run.0={run.folder}/detectors/_Busy.py:_Busy"
    original = open_scenario(run.folder.parent / "own.yaml", [copied])
    assert validate(open_scenario(run.folder / repeat[2])) == validate(original)
    assert (run.folder / "detectors/_Busy.py").read_text() == BUSY


def test_a_copied_folder_gives_the_same_page_without_torch(run, tmp_path):
    copy = shutil.copytree(run.folder, tmp_path / "[copy]*", ignore=shutil.ignore_patterns("report.html", "figures"))
    program = "import pathlib, sys, testbed.results.report as r; r.add_report(pathlib.Path(sys.argv[1]))"
    program += "; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-W", "error", "-c", program, copy], check=True)
    assert (copy / "report.html").read_text() == (run.folder / "report.html").read_text()


def replay(folder, lines):
    (folder / "flows.log").write_text("\n".join(lines) + "\n")
    return simulate(Path("replay"), folder / "out", "detectors.run=any_flow", data=[folder / "flows.log"])[0]


def test_a_hostile_label_stays_text_in_the_page_and_its_csv(view, tmp_path):
    flow = dict.fromkeys(UNSW_NAMES, 1) | {"srcip": "192.0.2.1", "proto": "udp", "state": "CON", "dur": 0.1}
    flow |= {"sport": 4000, "dsport": 53, "sbytes": 80, "dbytes": 80}
    lines = []
    for second in range(400):
        label = {"attack_cat": HOSTILE, "label": 1} if second % 90 < 9 else {"attack_cat": "", "label": 0}
        own = flow | label | dict.fromkeys(("stime", "ltime"), 1_421_927_414 + second)
        lines.append(",".join(map(str, (own | {"dstip": f"198.51.100.{1 + second % 2}"}).values())))
    folder = replay(tmp_path, lines)
    assert HOSTILE in view(folder).locator("td").all_text_contents()
    assert {row["name"] for row in table(folder, "attacks")} == {f"'{HOSTILE}"}


def test_an_unlabelled_recording_claims_no_accuracy(view, tmp_path):
    flow = {"uid": "C", "id.orig_h": "192.0.2.1", "id.orig_p": 4000, "id.resp_h": "198.51.100.1", "id.resp_p": 53}
    flow |= {"proto": "udp", "duration": 0.1, "conn_state": "SF", "orig_pkts": 1, "resp_pkts": 1}
    flow |= {"orig_ip_bytes": 80, "resp_ip_bytes": 80}
    page = view(replay(tmp_path, [json.dumps({"ts": 1e9 + ts} | flow) for ts in np.arange(0, 400, 4.0)]))
    assert "has no labels" in page.inner_text("#verdict") and "caught" not in page.inner_text("#verdict")
    assert "Not drawn: this run has no labelled attack." in page.inner_text("body")
    assert {"alert", "score"} <= (texts := set(figure_texts(page))) and not {"attacker", "under attack"} & texts


def test_a_sweep_shows_its_settings_and_what_was_left_out(run, view, tmp_path):
    cells = [shutil.copytree(run.folder, tmp_path / "cells" / name) for name in ("0002", "0003")]
    larger = run.metrics | {"gossip": run.metrics["gossip"] | {"agents": 99}}
    (cells[0] / "metrics.json").write_text(json.dumps(larger))
    runs = [
        ({"seed": 1, "name": "$\\frac$ <b>"}, tmp_path / "cells" / "0001", HOSTILE),
        ({"seed": 1, "name": "large"}, cells[0], None),
        ({"seed": 2, "name": "$\\frac$ <b>"}, cells[1], None),
    ]
    scenario = validate(open_scenario(run.folder / "scenario.yaml"))
    Copies(scenario).save(tmp_path)
    save_summary(tmp_path, summarise(scenario, "simulate", runs))
    add_report(tmp_path)
    page = view(tmp_path)
    verdict = page.locator("#verdict.invalid p").all_inner_texts()
    assert verdict[0] == "This sweep is incomplete: of 3 cells, it leaves out 1 failed."
    assert verdict[1] == "_Busy cannot be told apart from any_flow in 2 of 2 settings."
    assert {"name=$\\frac$ <b>", "agents"} <= set(figure_texts(page))
    assert page.locator("tr", has_text="name=large").locator("td").nth(1).inner_text() == "99"
    assert table(tmp_path, "cells")[0]["reasons"] == f"'{HOSTILE}"


def test_a_reproduction_shows_what_the_study_wrote(view, tmp_path):
    rows = [{"arm": "<b>FedAvg", "tpr": 0.912345, "fpr": 0.25, "published_tpr": 0.98}]
    metrics = {"study": "federated", "data": "sample", "data_note": "A sample.", "files": [{"file": HOSTILE}]}
    figures = {"curves": ("Curves", [Panel("round", "TPR", {"FedAvg": [(1, 0.5), (1000, 0.9)]}, log_x=True)])}
    save_reproduction(tmp_path, metrics, {"main": ("100% of no_ttl", rows)}, figures)
    page = view(tmp_path)
    verdict = page.locator("#verdict p").all_inner_texts()
    assert verdict == ["A sample.", "<b>FedAvg: TPR 0.9123 here, at an FPR of 0.25; published, 0.98."]
    assert page.inner_text("summary") == "100% of no_ttl. A sample. CSV"
    assert page.locator("td").all_inner_texts() == ["<b>FedAvg", "0.9123", "0.25", "0.98", "sample"]
    assert page.locator("figure a").get_attribute("href") == "curves.pdf"
    assert {"10", "1,000"} <= set(figure_texts(page))
    assert shlex.split(page.inner_text("pre")) == ["testbed", "reproduce", "federated", "--data", HOSTILE]
