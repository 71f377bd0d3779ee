"""The page of one run."""

import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from notation import spoken
from testbed.metrics import detection
from testbed.results import terminal
from testbed.results.csv_and_latex import Row, flatten
from testbed.results.report import charts
from testbed.results.report.attacks import describe_attacks, name_parties
from testbed.results.report.headline import attack_lines, run_verdict
from testbed.results.report.network import draw_network
from testbed.results.report.page import Page, facts, text
from testbed.results.report.record import Record, read_record
from testbed.results.report.timeline import add_timeline
from testbed.results.run_folder import RunFolder
from testbed.results.terminal import count, number

_THRESHOLDS = 24  # tried for each detector


def run_page(stored: RunFolder, out: Path, cell: str = "") -> Page:
    """`cell` says which cell of a sweep the run is."""
    record = read_record(stored)
    metrics, manifest, described = record.metrics, record.manifest, describe_attacks(record)
    badges = [f"{metrics['engine']}d", "valid" if metrics["valid"] else "invalid", spoken(record.duration)]
    badges += [count(len(record.hosts), "monitored host"), f"seed {manifest['seeds']['run']}"]
    if metrics["faults"]:
        badges.append(count(len(metrics["faults"]), "fault"))
    attacks = attack_lines(described, name_parties(record, record.flows.drop_nulls("attack")))
    verdict = run_verdict(metrics, record.scenario.detectors, attacks)
    page = Page(out, metrics["scenario"], badges, verdict, metrics["valid"], subtitle=cell)
    _add_results(page, metrics["detectors"], described)
    add_timeline(page, record, described)
    page.section("Network")
    if (stored.folder / "wan.parquet").exists():
        from testbed.results.report.backbone import draw_backbone  # only here, as NetworkX is slow to import

        caption = "The routers, and where detectors and attackers are attached. Quicker links are drawn shorter."
        page.figure("backbone", caption, draw_backbone(record, stored.table("wan")))
    caption = "A box is a subnet. Attackers opened flows that are labelled as an attack, and targets got them."
    page.figure("network", caption, draw_network(record))
    _add_shares(page, record)
    _add_trade_off(page, record)
    _add_gossip(page, metrics)
    _add_organisations(page, metrics)
    page.section("Run health", *terminal.health_lines(metrics))
    page.table("health", "All figures of health", facts({k: metrics[k] for k in ("packets", "gossip", "health")}))
    add_repeat(page, stored.folder, metrics["engine"])
    if manifest["command"][:1] == ["run"]:  # else a sweep's worker or a notebook began it
        page.command("It was started with:", shlex.join(["testbed", *manifest["command"]]))
    page.table("manifest", "Versions, seeds and model hashes", facts(manifest))
    return page


def add_repeat(page: Page, folder: Path, engine: str) -> None:
    page.section("Repeat it")
    program = 'sudo "$(which testbed)"' if engine == "emulate" else "testbed"  # sudo resets PATH
    lead = "In the folder of the results, with testbed's environment active. The scenario has its defaults filled in:"
    page.command(lead, f"{program} run scenario.yaml --engine {engine}")
    page.listing(folder / "scenario.yaml")


def by_attack(results: Row) -> dict[str, Row]:
    """Each detector's totals, by the attack's name."""
    totals: dict[str, Row] = {}
    for name, result in results.items():
        if "per_name" in result:
            per_name = result["per_name"]
        elif "per_attack" in result:  # a run before format 4
            per_name = detection.attack_figures(result["per_attack"])["per_name"]
        else:  # a sweep of such runs
            per_name = {attack: {"time_to_detect_s": time} for attack, time in result["by_attack"].items()}
        for attack, figures in per_name.items():
            totals.setdefault(attack, {})[name] = figures
    return totals


def caught_in(figures: Row | None) -> str:
    """A cell of a table by attack."""
    if not figures:
        return "-"
    time = number(figures["time_to_detect_s"], ".1f", " s")
    return f"{figures['caught']} of {figures['attacks']}, {time}" if "caught" in figures else time


def _add_results(page: Page, results: Row, described: dict[str, Row]) -> None:
    page.section("Detection")
    rows = [{"detector": name} | flatten(result | {"per_host": {}, "per_name": {}}) for name, result in results.items()]
    caption = "Precision, recall, F1 and ROC-AUC are pooled over host-windows."
    page.table("detectors", caption, rows, terminal.detector_table(results), folded=False)
    page.say(*terminal.detector_lines(results))
    totals = by_attack(results)
    rows = [
        {"attack": attack, "detector": name} | figures | described[attack]
        for attack, detectors in totals.items()
        for name, figures in detectors.items()
    ]
    cells = [["attack", *results, "what it was", "attackers", "targets"]]
    cells += [[attack, *map(caught_in, own.values()), *described[attack].values()] for attack, own in totals.items()]
    caption = "Totals by attack: those caught, and the mean time to detect."
    page.table("attack_names", caption, rows, cells, folded=len(totals) < 2)
    by_host = [
        {"detector": name, "host": host} | figures
        for name, result in results.items()
        for host, figures in result["per_host"].items()
    ]
    page.table("hosts", "Each host", by_host)


def _add_shares(page: Page, record: Record) -> None:
    nodes, flows = record.nodes, record.flows
    if nodes["serves"].count():
        caption = "The flows sent to a balancer, by the backend that it chose."
        nodes, flows = nodes.drop_nulls("serves"), flows.filter(pl.col("target") != pl.col("server"))
    else:
        caption = "There is no balancer. These are the flows sent to monitored hosts."
        nodes = nodes.filter(pl.col("agent") >= 0)
    hostile = pl.col("flows").filter(pl.col("attack").is_not_null()).sum()
    served = flows.group_by(node="server").agg(pl.sum("flows"), attack_flows=hostile)
    shares = (
        nodes.join(served, "node", "left")
        .sort("serves", "node")
        .select(pl.col("name").alias("host"), pl.col("serves").alias("balancer"), "flows", "attack_flows")
        .fill_null(0)
        .with_columns(total=pl.sum("flows").over("balancer"), even_share=1 / pl.len().over("balancer"))
        .filter(pl.col("total") > 0)
        .with_columns(share=pl.col("flows") / pl.col("total"))
    )
    if rows := shares.to_dicts():
        page.figure("shares", caption, charts.draw_shares(rows))
        page.table("shares", "Flows by host", rows)


def _add_trade_off(page: Page, record: Record) -> None:
    page.section("Time to detect against false alerts")
    scorer, detectors, truth = record.scorer, record.detectors, record.scorer.truth
    watched, rows = [detection.watched(detector.scores, truth) for detector in detectors], []
    if not truth.attacks or not all(map(np.any, watched)):
        page.say(f"Not drawn: this run has no {'time free of attacks' if truth.attacks else 'labelled attack'}.")
        return
    for detector, quiet in zip(detectors, watched, strict=True):
        peaks, hours = np.fmax.reduce(detector.scores), truth.seconds(quiet) / 3600
        # False alerts change only where the threshold passes an attack-free window's highest score.
        levels = np.unique(peaks[quiet])[::-1]
        ranks = np.geomspace(1, len(levels), _THRESHOLDS).round().astype(int) - 1 if len(levels) else []
        for threshold in sorted({*levels[ranks].tolist(), detector.threshold}, reverse=True):
            result = scorer.detection(replace(detector, threshold=threshold))
            if result["attacks"]:
                rows.append(
                    {"detector": detector.name, "threshold": threshold, "used": threshold == detector.threshold}
                    | {key: result[key] for key in ("false_alerts_per_hour", "attacks", "caught", "time_to_detect_s")}
                )
    caption = (
        f"Lower left is better. A marker is the threshold that was set beforehand; its line tries others in hindsight, "
        f"on {count(len(truth.attacks), 'attack')} and {spoken(hours * 3600)} free of attacks, where one false alert "
        f"is {text(1 / hours)} an hour. A line can rise again, since an alert that never stops catches nothing."
    )
    if record.manifest["format"] < 4:
        caption += " It follows this release's rules for counting, and the figures above follow an earlier one's."
    page.figure("trade_off", caption, charts.draw_trade_off(rows, scorer.budget * 3600))
    page.table("trade_off", "Each threshold tried", rows)


def _add_organisations(page: Page, metrics: Row) -> None:
    if not (gossip := metrics["gossip"].get("organisations")):
        return
    page.section("Organisations")
    rows = [
        {"organisation": organisation, "detector": name} | figures
        for name, result in metrics["detectors"].items()
        for organisation, figures in result.get("per_organisation", {}).items()
    ]
    page.table("organisations", "What each organisation's own hosts detected", rows)
    rows = [
        {"gossip": scope} | flatten(gossip[scope]) | {"alert_ms": gossip["alert_ms"][scope]}
        for scope in ("within", "between")
    ]
    page.table("gossip-organisations", "Gossip within organisations and between them", rows)


def _add_gossip(page: Page, metrics: Row) -> None:
    page.section("Gossip latency")
    rows = [
        {"what": what} | {f"{part}_ms": value for part, value in metrics["gossip"][key].items()}
        for key, what in {"hop_ms": "one hop", "complete_ms": "until the last peer has it"}.items()
        if metrics["gossip"][key]["p50"] is not None
    ]
    if not rows:
        page.say("Not drawn: no message passed between subnet peers.")
        return
    caption = "Bars are means, split by where the time went."
    if metrics["engine"] == "simulate":
        caption += " Simulation models no CPU time."
    page.figure("gossip", caption, charts.draw_latency(rows))
    page.table("gossip", "Gossip latency", rows)
