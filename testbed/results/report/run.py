"""The page of one run."""

import shlex
from dataclasses import replace

import numpy as np
import polars as pl

from notation import spoken
from testbed.metrics import detection
from testbed.metrics.detection import Scored, Scorer
from testbed.plan.truth import Truth
from testbed.results import terminal
from testbed.results.csv_and_latex import Row, flatten
from testbed.results.report import charts, timelines
from testbed.results.report.headline import run_verdict
from testbed.results.report.network import draw_network
from testbed.results.report.page import Page, facts, text
from testbed.results.run_folder import RunFolder, read_settings
from testbed.results.terminal import count
from topology.plan import make_plan
from topology.settings import Topology

_THRESHOLDS = 24  # tried for each detector


def run_page(stored: RunFolder) -> Page:
    metrics, manifest = stored.metrics, stored.manifest
    scenario = read_settings(stored.folder)
    settings, nodes = scenario.detectors, _read_nodes(stored, scenario.topology)
    hosts = nodes.filter(pl.col("agent") >= 0).sort("agent")["name"].to_list()
    flows = (
        pl.scan_parquet(stored.folder / "flows.parquet", glob=False)  # too large to load whole
        .group_by("client", "target", "server")
        .agg(flows=pl.len(), attack=(pl.col("attack") > 0).sum())
        .collect()
    )
    _, _, decided, alone, truth = stored.grids(settings.window)
    detectors = _read_scores(stored, hosts, truth, decided, alone)

    badges = [
        f"{metrics['engine']}d",
        "valid" if metrics["valid"] else "invalid",
        spoken(decided.shape[1] * truth.window),
    ]
    badges += [count(len(hosts), "monitored host"), f"seed {manifest['seeds']['run']}"]
    if metrics["faults"]:
        badges.append(count(len(metrics["faults"]), "fault"))
    page = Page(stored.folder, metrics["scenario"], badges, run_verdict(metrics, settings), metrics["valid"])
    page.section("Network")
    caption = "A box is a subnet. Attackers are the hosts that opened a flow labelled as an attack."
    page.figure("network", caption, draw_network(nodes, flows))
    _add_results(page, metrics["detectors"])
    _add_timelines(page, truth, detectors, hosts)
    _add_shares(page, nodes, flows)
    _add_trade_off(page, Scorer.of(scenario, truth), detectors)
    _add_gossip(page, metrics)
    page.section("Run health", *terminal.health_lines(metrics))
    page.table("faults", "Faults, and what was recorded during each", metrics["faults"], folded=False)
    page.table("health", "All figures of health", facts({k: metrics[k] for k in ("packets", "gossip", "health")}))
    add_repeat(page, metrics["engine"])
    if manifest["command"][:1] == ["run"]:  # else a sweep's worker or a notebook began it
        page.command("It was started with:", shlex.join(["testbed", *manifest["command"]]))
    page.table("manifest", "Versions, seeds and model hashes", facts(manifest))
    return page


def add_repeat(page: Page, engine: str) -> None:
    page.section("Repeat it")
    program = 'sudo "$(which testbed)"' if engine == "emulate" else "testbed"  # sudo resets PATH
    lead = "In this report's folder, with testbed's environment active. The scenario has its defaults filled in:"
    page.command(lead, f"{program} run scenario.yaml --engine {engine}")
    page.listing("scenario.yaml")


def _read_nodes(stored: RunFolder, topology: Topology) -> pl.DataFrame:
    """With each one's `node` number, and the balancer that it `serves`, which the flows show only if it got any."""
    nodes = stored.table("nodes").with_row_index("node").cast({"node": pl.Int32})
    subnets = nodes.filter(role="host").group_by("subnet", maintain_order=True).agg("name")["name"].to_list()
    recorded = subnets[sum(subnet.copies for subnet in topology.subnets.values()) :]
    balancers = make_plan(topology.model_copy(update={"links": {}}), recorded).balancers
    serves = {node: name for name, balancer in balancers.items() for node in balancer.backends}
    return nodes.with_columns(serves=pl.Series(map(serves.get, range(len(nodes))), dtype=pl.String))


def _read_scores(
    stored: RunFolder, hosts: list[str], truth: Truth, decided: np.ndarray, alone: np.ndarray
) -> list[Scored]:
    table, detectors = stored.table("scores"), []
    for name, result in stored.metrics["detectors"].items():
        own, placed = table.filter(detector=name)["score"].to_numpy(), np.isin(hosts, list(result["per_host"]))
        scores = np.full(truth.label.shape, np.nan, own.dtype)
        scores[placed] = own.reshape(placed.sum(), -1)
        times = alone if result.get("floats_shared") == 0 else decided  # formats 1 and 2 do not say
        detectors.append(Scored(name, result["threshold"], scores, times, placed))
    return detectors


def _add_results(page: Page, results: Row) -> None:
    page.section("Detection")
    rows = [{"detector": name} | flatten(result | {"per_host": {}, "per_name": {}}) for name, result in results.items()]
    caption = "Precision, recall, F1 and ROC-AUC are pooled over host-windows."
    page.table("detectors", caption, rows, terminal.detector_table(results), folded=False)
    page.say(*terminal.detector_lines(results))
    by_name = [
        {"attack": attack, "detector": name} | figures
        for name, result in results.items()
        for attack, figures in result.get("per_name", {}).items()
    ]
    page.table("attack_names", "Totals for each attack's name", by_name, folded=len(by_name) <= len(results))
    attacks = [{"detector": name} | attack for name, result in results.items() for attack in result["per_attack"]]
    page.table("attacks", "Each attack", sorted(attacks, key=lambda attack: attack["start_s"]))
    by_host = [
        {"detector": name, "host": host} | figures
        for name, result in results.items()
        for host, figures in result["per_host"].items()
    ]
    page.table("hosts", "Each host", by_host)


def _add_timelines(page: Page, truth: Truth, detectors: list[Scored], hosts: list[str]) -> None:
    page.section("Scores by host")
    shown, during = timelines.close_up(truth, detectors)
    some_hosts = any(len(agents) < d.placed.sum() for agents, d in zip(shown, detectors, strict=True))
    some_time = during.stop - during.start < truth.label.shape[1]
    caption = (
        "A detector's hosts share one scale, compressed far from the threshold. A gap is a window with no decision."
    )
    if some_hosts:
        which = "attacked longest, then those with most alerts" if truth.attacks else "with most alerts"
        caption += f" Of {len(hosts):,} hosts, it shows {max(map(len, shown))}: those {which}."
    if some_time:
        caption += " This is the time around the first attack." if truth.attacks else " This is the run's start."
    page.figure("scores", caption, timelines.draw_scores(truth, detectors, hosts))
    if some_hosts or some_time:
        caption = "All hosts and the whole run. Where a pixel covers several hosts or windows, one alert colours it."
        page.figure("alerts", caption, timelines.draw_alerts(truth, detectors, hosts))


def _add_shares(page: Page, nodes: pl.DataFrame, flows: pl.DataFrame) -> None:
    if nodes["serves"].count():
        title, caption = "Each backend's share", "The flows sent to a balancer, by the backend that it chose."
        nodes, flows = nodes.drop_nulls("serves"), flows.filter(pl.col("target") != pl.col("server"))
    else:
        title, caption = "Each host's share", "There is no balancer. These are the flows sent to monitored hosts."
        nodes = nodes.filter(pl.col("agent") >= 0)
    served = flows.group_by(node="server").agg(pl.sum("flows"), attack_flows=pl.sum("attack"))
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
        page.section(title)
        page.figure("shares", caption, charts.draw_shares(rows))
        page.table("shares", "Flows by host", rows)


def _add_trade_off(page: Page, scorer: Scorer, detectors: list[Scored]) -> None:
    page.section("Time to detect against false alerts")
    truth = scorer.truth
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
    page.figure("trade_off", caption, charts.draw_trade_off(rows, scorer.budget * 3600))
    page.table("trade_off", "Each threshold tried", rows)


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
