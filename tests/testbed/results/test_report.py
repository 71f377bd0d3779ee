import base64
import csv
import json
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.text import Text

from notation import InputError
from testbed.commands.report import make_reports
from testbed.commands.sweep import run_document
from testbed.config.detectors import Detectors
from testbed.config.scenario import open_scenario, validate
from testbed.metrics.detection import Scored
from testbed.results.copies import Copies
from testbed.results.report import add_report, timeline
from testbed.results.report.charts import Panel
from testbed.results.report.headline import run_verdict
from testbed.results.report.network import draw_network
from testbed.results.report.page import Page
from testbed.results.report.record import name_hosts, read_record
from testbed.results.report.reproduction import save_reproduction
from testbed.results.report.settings import add_figures, as_number
from testbed.results.report.timeline import alerts
from testbed.results.report.timeline.figure import close_up, draw_timeline
from testbed.results.report.timeline.scores import ALERTING, pool, scale_scores
from testbed.results.run_folder import RunFolder
from testbed.results.sweep_summary import save_summary, summarise
from testbed.system.progress import View
from traffic.readers.logs.formats import UNSW_NAMES

STORED = Path(__file__).parents[2] / "stored"
HOSTILE = "=1+1 </script><img src=x onerror=document.title='ran'><!-- $$\\frac$$ @x $(id) `id`;"
SCENARIO = """
extends: dos.yaml
duration: 5m
topology: {subnets: {shop: {hosts: {web: 2}, cidr: null, copies: 7}}}
traffic: {browsing: {rate: 3/s}, lookups: {rate: 1/s}}
attacks:
  flood: {at: 50s, for: 15s, rate: 60/s}
  faint: {kind: syn_flood, from: bot1, to: web9, at: 130s, for: 9s, rate: 1/s}
  unseen: {kind: syn_flood, from: bot2, to: web2, at: 210s, for: 9s, rate: 30/s}
detectors:
  run: [busy.py:_Busy, {use: always, hosts: dns}, any_flow]
  false_alerts: 60/h
  thresholds: {_Busy: 10.5}
faults: [{at: 200s, for: 30s, stop_detector: web2}]
"""
BUSY = f"""class _Busy:
    def score(self, window, peers):
        return window['syns']

    def explain(self):
        return {HOSTILE!r}
"""


def simulate(scenario, out, *settings, data=()):
    return run_document(open_scenario(scenario, settings, data), "simulate", out, View())


def table(folder, name):
    with (folder / "tables" / f"{name}.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def figure_texts(page):
    images = (base64.b64decode(image.get_attribute("src").partition(",")[2]) for image in page.locator("img").all())
    return [text.text for svg in images for text in ElementTree.fromstring(svg).iterfind(".//{*}text")]


def texts_of(figure):
    return [text.get_text() for text in figure.findobj(Text)]


def shown(page, name):
    return page.locator(f"details:has(> summary > a[href$='{name}.csv'])")


def column(table, number):
    return table.locator(f"td:nth-child({number})").all_inner_texts()


def drawn(page, glyph, *names):
    """Those columns of what the chart draws with that glyph, by row."""
    rows = """([glyph, names]) => {
      const { data } = Bokeh.documents[0].roots()[0].renderers.find((each) => each.glyph.type === glyph).data_source;
      return data[names[0]].map((_, row) => names.map((name) => data[name][row]));
    }"""
    return page.evaluate(rows, [glyph, names])


def times_over_threshold(page):
    """On the first detector's line for the chosen hosts. The chart's y runs downwards."""
    (times, heights), [threshold] = drawn(page, "MultiLine", "xs", "ys")[1], drawn(page, "HSpan", "y")[0]
    return {time for time, y in zip(times, heights, strict=True) if y < threshold}


def visible(page):
    return page.evaluate("(({ start, end }) => [start, end])(Bokeh.documents[0].roots()[0].x_range)")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    (folder / "busy.py").write_text(BUSY)
    (folder / "own.yaml").write_text(f"name: {json.dumps(HOSTILE)}{SCENARIO}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["testbed", "run", "own.yaml", "--set", f"name={HOSTILE}"])
        return RunFolder(simulate(folder / "own.yaml", folder / "out")[0])


@pytest.fixture(scope="module")
def page(run, view):
    return view(run.folder)


def test_the_verdict_comes_first_with_the_attacks_the_baseline_and_the_evidence(run, page):
    busy = run.metrics["detectors"]["_Busy"]
    headline, flood, faint, _, baseline, evidence, fault, engine = page.locator("header + #verdict p").all_inner_texts()
    assert headline.startswith(
        f"_Busy caught 1 of 3 attacks, with a mean time to detect of {busy['time_to_detect_s']:.1f} s"
    )
    assert flood == "The attack flood was 60 flows a second of syn flood for 15 s, from bot1\u2013bot4 against store."
    assert faint.endswith("from bot1 against web9.")
    assert baseline.startswith("The quickest simple baseline, any_flow,")
    assert f"3 attacks and {busy['attack_free_hours'] * 3600:.0f} s free" in evidence and "too few attacks" in evidence
    assert fault.startswith("During the fault stop_detector on web2 from 200 s, _Busy caught 0 of 1 and raised 0 false")
    assert engine.startswith("Simulated") and engine.endswith("valid.")


def test_misses_come_first_and_one_click_shows_an_attacks_scores_and_reasons(run, page):
    attacks, entries = shown(page, "attacks"), run.metrics["detectors"]["_Busy"]["per_attack"]
    outcomes = dict(zip(column(attacks, 1), column(attacks, 3), strict=True))
    assert outcomes.popitem() == ("flood", f"{entries[0]['time_to_detect_s']:.1f} s")
    assert outcomes == {"faint": "missed: score too low", "unseen": "missed: no decision"}
    said = {}
    for entry in reversed(entries):
        attacks.get_by_role("button", name=entry["name"]).click()
        start, end = visible(page)
        assert start < entry["start_s"] < entry["end_s"] < end < start + 90
        assert page.evaluate("document.getElementById('timeline').getBoundingClientRect().top") == pytest.approx(
            0, abs=1
        )
        said[entry["name"]] = page.inner_text("#moment")
    assert "_Busy missed it: No decision counted at web2" in said["unseen"]
    assert "Faults meanwhile: stop_detector on web2" in said["unseen"] and "Faults" not in said["faint"]
    assert "on web9 at 0:02:" in said["faint"] and "did not pass the threshold of 10.5." in said["faint"]
    assert "always missed it: It runs on none of the attack's hosts." in said["faint"]
    assert f"over the threshold of 10.5. Its reason: {HOSTILE}" in said["flood"]

    alerting = run.table("scores").filter(detector="_Busy", alert=True)["window"]
    assert times_over_threshold(page) == {3 * (window + 1) for window in alerting}
    first_dot = min(x for x, y in drawn(page, "Scatter", "x", "y") if y < drawn(page, "HSpan", "y")[0][0])
    assert first_dot == pytest.approx(entries[0]["start_s"] + entries[0]["time_to_detect_s"], abs=0.1)


def test_the_timeline_zooms_and_pans_and_a_tap_chooses_a_mark(page):
    page.click("#whole")
    assert visible(page) == [0, pytest.approx(300, abs=3)]
    lane = page.get_by_text("fault: stop_detector on web2").bounding_box()
    page.mouse.click(24 + 352 * 215 / 301, lane["y"] + 17)
    page.locator("#moment", has_text="Fault at 0:03:20.0:").wait_for()
    start, end = visible(page)
    assert start < 200 < 230 < end < start + 100
    page.click("#closer")
    start, end = visible(page)
    assert end - start == pytest.approx(30)
    y = page.locator("#chart").bounding_box()["y"] + 150
    page.mouse.move(100, y)
    page.locator("#readout", has_text="_Busy: no decision").wait_for()
    page.mouse.down()
    page.mouse.move(300, y, steps=4)
    page.mouse.up()
    assert visible(page)[0] < start - 10 and np.diff(visible(page)) == pytest.approx(30)
    page.keyboard.down("Control")
    page.mouse.wheel(0, 200)
    page.keyboard.up("Control")
    page.wait_for_function("() => Bokeh.documents[0].roots()[0].x_range.span > 31")
    page.click("#next")
    assert page.inner_text("#moment").startswith("unseen at 0:03:3")


def test_tables_sort_by_value_and_filter_and_an_alerts_row_leads_to_it(run, page):
    rows = shown(page, "alerts")
    rows.locator("summary").click(position={"x": 5, "y": 5})
    rows.locator("input").fill("_busy WEB1")
    scores = run.table("scores").filter(pl.col("host").str.starts_with("web1"), detector="_Busy")
    began = scores.filter(pl.col("alert") & ~pl.col("alert").shift(1, fill_value=False))
    assert sorted(column(rows, 3)) == sorted(began["host"]) and len(began) > 3
    for descending in (False, True):
        rows.get_by_role("button", name="score").click()
        assert [*map(float, column(rows, 7))] == began["score"].sort(descending=descending).to_list()
    host = column(rows, 3)[0]
    rows.locator("tbody tr").first.click()
    assert page.inner_text("#moment").startswith(f"Alert of _Busy on {host} at 0:0") and visible(page)[0] > 10
    assert f"Its reason: {HOSTILE}" in page.inner_text("#moment") and page.title().startswith(HOSTILE)


def test_alerts_are_false_just_where_the_metrics_count_them(run, monkeypatch):
    record = read_record(run)
    listed, total = alerts.list_alerts(record)
    assert total == len(listed) and set(listed.filter(detector="_Busy")["attack"]) == {"flood"}
    for name, result in run.metrics["detectors"].items():
        verdicts = listed.filter(detector=name)["verdict"]
        assert verdicts.str.ends_with("false").any() == (result["false_alerts"] > 0)
    monkeypatch.setattr(alerts, "_MOST_ALERTS", 30)
    kept, still = alerts.list_alerts(record)
    assert len(kept) == 30 < still == total
    assert kept.filter(detector="_Busy")["time_s"][0] == listed.filter(detector="_Busy")["time_s"][0]


@given(st.lists(st.floats(width=32), min_size=1, max_size=30), st.floats(-1e6, 1e6, width=32), st.integers(1, 9))
def test_scores_keep_their_order_and_their_side_of_the_threshold_when_packed(values, threshold, most):
    scores = np.array([values], np.float32)
    levels = scale_scores(Scored("any", threshold, scores, scores, np.ones(1, bool))).levels
    assert ((levels >= ALERTING) == (scores > threshold)).all() and ((levels == 0) == np.isnan(scores)).all()
    known = ~np.isnan(scores)
    assert levels[known][scores[known].argsort()].tolist() == sorted(levels[known])
    pooled, step = pool(levels, most)
    assert pooled.shape[1] <= most and (pooled.repeat(step, axis=1)[:, : len(values)] >= levels).all()


def test_a_run_too_large_for_the_page_keeps_its_alerts(run, view, tmp_path, monkeypatch):
    monkeypatch.setattr(timeline, "_HOST_SCORES", 700)
    add_report(run.folder, tmp_path)
    page = view(tmp_path)
    assert "a single host's score is its highest in 5 windows" in page.inner_text("#timeline")
    page.select_option("#host", label="web3")
    alerting = run.table("scores").filter(detector="_Busy", host="web3", alert=True)["window"]
    assert times_over_threshold(page) == {15 * (w // 5 + 1) for w in alerting}


def test_the_network_names_attackers_targets_peer_groups_and_faulty_hosts(run):
    record = read_record(run)
    texts = texts_of(draw_network(record))
    assert {"attackers: bot1\u2013bot4", "faults: web2", "NAT\ngateway", "balancer\nstore"} <= set(texts)
    assert "peer group 1: web1, web2" in texts
    for name, attacker, target in (("faint", "bot1", "web9"), ("unseen", "bot2", "web2")):
        texts = texts_of(draw_network(replace(record, flows=record.flows.filter(attack=name))))
        named = [text for text in texts if text.startswith(("attackers:", "targets:"))]
        assert named == [f"attackers: {attacker}", f"targets: {target}"]


def test_hosts_are_named_in_ranges():
    assert name_hosts(["web9", "web10", "web11", "web13", "dns1", "dns2"]) == "web9\u2013web11, web13, dns1, dns2"
    assert name_hosts([f"10.0.0.{n}" for n in range(1, 20, 2)]) == "10.0.0.1, 10.0.0.3, 10.0.0.5, 10.0.0.7 and 6 more"


def test_the_papers_close_up_has_the_first_alert_on_an_attack_when_it_was_decided(run):
    record = read_record(run)
    late = alerts.list_alerts(record)[0].filter(pl.col("time_s") > 280).with_columns(verdict=pl.lit("true"))
    start, end = close_up(record, late)
    assert 65 < start < late["time_s"][0] < end
    listed, flood = alerts.list_alerts(record)[0], run.metrics["detectors"]["_Busy"]["per_attack"][0]
    figure = draw_timeline(record, [*map(scale_scores, record.detectors)], [], listed, (0, 300))
    dots = next(line for line in figure.axes[0].lines if line.get_label() == "alert")
    assert min(dots.get_xdata()) == pytest.approx(flood["start_s"] + flood["time_to_detect_s"])
    assert {"attack", "fault"} <= set(texts_of(figure))


def test_an_invalid_run_or_one_without_a_baseline_says_so(run):
    metrics = run.metrics | {"valid": False, "invalid_reasons": ["the sender lagged"]}
    verdict = run_verdict(metrics, Detectors(run=["busy.py:_Busy"]))
    assert verdict[:2] == ["This run is invalid. Do not cite its numbers.", "Why: the sender lagged."]
    assert any(line.startswith("No simple baseline") for line in verdict)


def test_every_figure_is_drawn_and_saved_for_papers(run, page):
    pdfs = {path.stem: path.read_bytes() for path in (run.folder / "figures").iterdir()}
    assert set(pdfs) == {"network", "timeline", "shares", "trade_off", "gossip"}
    assert all(pdf.startswith(b"%PDF") and b"/Type3" not in pdf for pdf in pdfs.values())
    assert {"gateway", "store", "_Busy", "even share", "link delay"} <= set(figure_texts(page))
    assert "Fault stop_detector on web2 at 200 s" in page.inner_text("body")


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


def test_a_hostile_name_stays_text_and_the_command_repeats_the_run(run, page):
    assert page.inner_text("h1") == HOSTILE and page.title().startswith(HOSTILE)
    repeat, started = map(shlex.split, page.locator("pre.command").all_inner_texts())
    assert started == ["testbed", "run", "own.yaml", "--set", f"name={HOSTILE}"]
    assert repeat == ["testbed", "run", "scenario.yaml", "--engine", "simulate"]
    copied = f"detectors.run.0={run.folder}/detectors/_Busy.py:_Busy"
    original = open_scenario(run.folder.parent / "own.yaml", [copied])
    assert validate(open_scenario(run.folder / repeat[2])) == validate(original)
    assert (run.folder / "detectors/_Busy.py").read_text() == BUSY


def test_a_lost_report_is_made_again_the_same_without_torch_and_other_files_stay(run, tmp_path):
    copy = shutil.copytree(run.folder, tmp_path / "[copy]*", ignore=shutil.ignore_patterns("report.html", "tables"))
    (copy / "figures/mine.pdf").write_text("my own")
    program = "import atexit, sys, testbed.cli; atexit.register(lambda: print('torch' in sys.modules))"
    command = [sys.executable, "-W", "error", "-c", f"{program}; testbed.cli.main()", "report", copy]
    assert subprocess.check_output(command, text=True).endswith(f"Report: {copy}/report.html\nFalse\n")
    assert (copy / "report.html").read_text() == (run.folder / "report.html").read_text()
    assert (copy / "figures/mine.pdf").read_text() == "my own" and table(copy, "attacks") == table(
        run.folder, "attacks"
    )


def test_a_run_whose_report_is_interrupted_says_how_to_get_it(small, tmp_path, monkeypatch):
    def interrupt(page):
        raise KeyboardInterrupt

    said = []
    monkeypatch.setattr(Page, "write", interrupt)
    monkeypatch.setattr(View, "say", lambda _, line: said.append(line))
    with pytest.raises(KeyboardInterrupt):
        simulate(small, tmp_path / "my run")
    assert said[-1] == f"The results are saved. For their report: testbed report '{tmp_path}/my run'"
    assert not {"figures", "tables", "report.html", ".partial"} & {path.name for path in tmp_path.glob("*/*")}


def test_stored_runs_get_reports_side_by_side_and_stay_as_they_are(view, tmp_path):
    folders = [shutil.copytree(STORED / f"format-{number}", tmp_path / f"#{number} <b>") for number in (1, 2, 3)]
    before = sorted(path for folder in folders for path in folder.rglob("*"))
    page = view(make_reports(folders, tmp_path / "out", View()).parent)
    assert sorted(path for folder in folders for path in folder.rglob("*")) == before
    results = [(f.name, *result) for f in folders for result in RunFolder(f).metrics["detectors"].items()]
    columns = [column(shown(page, "detectors"), number) for number in (1, 2, 4)]
    assert [*zip(*columns, strict=True)] == [(run, name, f"{r['time_to_detect_s']:.1f} s") for run, name, r in results]
    assert shown(page, "settings").locator("tr", has_text="duration").inner_text().split() == [
        "duration",
        "5s",
        "90s",
        "90s",
    ]
    oldest = view(tmp_path / "out/1")
    oldest.click("#next")
    assert "cusum_pooled caught it: web1 alerted after 1.0 s" in oldest.inner_text("#moment")


@pytest.mark.parametrize("file", ["metrics.json", "scenario.yaml", "flows.parquet", "scores.parquet"])
def test_a_damaged_run_is_named_and_keeps_its_earlier_report(run, tmp_path, file):
    copy = shutil.copytree(run.folder, tmp_path / "copy")
    (copy / file).write_text("{cut")
    with pytest.raises(InputError, match=file):
        make_reports([copy], None, View())
    assert sorted(path.name for path in copy.iterdir()) == sorted(path.name for path in run.folder.iterdir())


@pytest.mark.parametrize(
    "edit",
    [("warm_up: 0s", "warm_up: 1m"), ("copies: 7", "copies: 6"), ("window: 3s", "window: 2s"), ("seed:", "sed:")],
)
def test_a_scenario_that_was_edited_after_the_run_is_refused(run, tmp_path, edit):
    copy = shutil.copytree(run.folder, tmp_path / "copy")
    (copy / "scenario.yaml").write_text((copy / "scenario.yaml").read_text().replace(*edit))
    with pytest.raises(InputError, match=r"scenario\.yaml: it was changed after the run"):
        make_reports([copy], None, View())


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
    page = view(folder)
    shown(page, "attacks").locator("td").first.click()
    assert column(shown(page, "attacks"), 1)[0] == HOSTILE and page.inner_text("#moment").startswith(f"{HOSTILE} at")
    assert page.locator(".label").first.text_content() == f"attack: {HOSTILE}"
    assert f"The attack {HOSTILE} was 9 recorded flows, from 192.0.2.1 against" in page.inner_text("#verdict")
    assert {row["name"] for row in table(folder, "attacks")} == {f"'{HOSTILE}"}


def test_an_unlabelled_recording_claims_no_accuracy(view, tmp_path):
    flow = {"uid": "C", "id.orig_h": "192.0.2.1", "id.orig_p": 4000, "id.resp_h": "198.51.100.1", "id.resp_p": 53}
    flow |= {"proto": "udp", "duration": 0.1, "conn_state": "SF", "orig_pkts": 1, "resp_pkts": 1}
    flow |= {"orig_ip_bytes": 80, "resp_ip_bytes": 80}
    page = view(replay(tmp_path, [json.dumps({"ts": 1e9 + ts} | flow) for ts in np.arange(0, 400, 4.0)]))
    assert "has no labels" in page.inner_text("#verdict") and "caught" not in page.inner_text("#verdict")
    assert "Not drawn: this run has no labelled attack." in page.inner_text("body")
    assert drawn(page, "Scatter", "x") and not {"attacker", "target"} & set(figure_texts(page))
    assert {row["verdict"] for row in table(tmp_path / "out", "alerts")} == {"not scored"}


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
    assert shown(page, "scalability").locator("tr", has_text="name=large").locator("td").nth(1).inner_text() == "99"
    assert table(tmp_path, "cells")[0]["reasons"] == f"'{HOSTILE}"
    scale = pl.read_csv(tmp_path / "scalability.csv")
    assert scale.select("name", "agents").rows() == [("large", 99), ("$\\frac$ <b>", 16)]
    assert {"flood", "faint", "unseen", "caught (%)"} <= set(figure_texts(page))
    assert [row["caught"] for row in table(tmp_path, "by_attack") if row["detector"] == "_Busy"] == [*"100100"]


@pytest.mark.parametrize(
    ("value", "number"),
    [(5, 5), ("90/h", 0.025), ("2ms", 0.002), ("10%", 0.1), ("1Mbit", 1e6), ("tree", None), (True, None), ([1], None)],
)
def test_swept_values_are_read_with_their_units(value, number):
    assert as_number(value) == pytest.approx(number)


def test_curves_run_in_the_order_of_the_values_with_their_intervals(tmp_path, monkeypatch):
    figures, groups = {}, []
    monkeypatch.setattr(Page, "figure", lambda _, name, caption, figure: figures.update({name: (caption, figure)}))
    for protocol in ("tree", "a" * 70):
        for rate, time in (("2/s", 5.0), ("30/min", 20.0), ("8/s", 2.0)):
            result = {"time_to_detect_s": time, "time_to_detect_interval": [time - 1, time + 2], "attacks": 4}
            result |= {"caught": 3, "gossip": {"bytes_per_agent_s": 100 / time}}
            values = {"attacks.flood.rate": rate, "gossip.protocol": protocol}
            groups.append({"label": f"{protocol} {rate}", "values": values, "detectors": {"mine": result}})
    add_figures(Page(tmp_path, "", [], []), groups, "Means.")
    assert [*figures] == ["curve_attacks.flood.rate_1", "curve_attacks.flood.rate_2", "comparison", "gossip_cost"]
    caption, figure = figures["curve_attacks.flood.rate_1"]
    assert caption == "Against attacks.flood.rate, with gossip.protocol=tree. Means."
    times, caught, last = figure.axes
    assert times.lines[0].get_xydata().tolist() == [[0.5, 20], [2, 5], [8, 2]] and set(caught.lines[0].get_ydata()) == {
        75
    }
    assert [ends[:, 1].tolist() for ends in times.collections[0].get_segments()] == [[19, 22], [4, 7], [1, 4]]
    assert [label.get_text() for label in last.get_xticklabels()] == ["30/min", "2/s", "8/s"]
    written = ["".join(text.get_text().split()) for text in figures["comparison"][1].texts]
    assert written == ["".join(group["label"].split()) for group in groups]
    assert figures["gossip_cost"][1].axes[0].lines[0].get_xydata().tolist()[:2] == [[20, 5], [5, 20]]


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
