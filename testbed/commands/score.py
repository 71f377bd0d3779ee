"""`score`: other detectors on a finished run's windows, with the gossip deliveries that it recorded."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from detector.classed_table import NO_FLOWS
from detector.outside.alerts import Alert
from detector.plugins.adapter import Plugin
from detector.response.orders import ORDER
from detector.settings import CATALOGUE
from notation import InputError
from testbed.config.document import Document, Place
from testbed.engine.gossip_setup import head_start
from testbed.engine.models import needs_of
from testbed.engine.observation import observe, restarts
from testbed.engine.outside import alerts_from_file, score_alerts, stand_in
from testbed.engine.simulate.decisions import Decisions, explanations_of
from testbed.engine.simulate.transfers import Surroundings
from testbed.engine.window_meter import Reading, WindowMeter
from testbed.metrics.detector_entry import measure_all
from testbed.metrics.gossip import measure_cost
from testbed.plan.seeds import Purpose, RandomStreams
from testbed.plan.site import Site, open_site
from testbed.plan.workload import plan_run
from testbed.results.alerts import alert_table
from testbed.results.run_folder import RunFolder, data_files, score_table
from testbed.system.output_folder import claim, publishing, write_json
from testbed.system.progress import View
from testbed.training.prepare import prepare, prepare_poisoning
from traffic.flows import PACKET

_GIVEN = Place("--detector", Path())
_BLOCK_S = 30  # of captured packets that are read at once


def rescore(
    run: Path, detectors: Sequence[str], out: Path | None, view: View, alerts: Sequence[Path] = ()
) -> tuple[Path, dict[str, Any]]:
    """`alerts` are the files of outside detectors."""
    if not detectors and not alerts:
        raise InputError("there is nothing to score; give --detector NAME or --alerts FILE")
    if "suricata" in detectors:
        raise InputError("--detector suricata: it reads whole packets; list it in `detectors.run`, and run again")
    stored = RunFolder(run)
    written = stored.scenario()
    for key in ("baseline", "load", "thresholds"):  # they name the run's own detectors
        written = written.changed(f"detectors.{key}", None, _GIVEN)
    written = written.changed("response", None, _GIVEN)  # what it did is in the run's traffic
    recorded = open_site(_placements_only(written))
    for now, then in zip(data_files(recorded), stored.manifest.get("data", []), strict=False):
        if now["sha256"] != then["sha256"]:
            raise InputError(f"{run}: {now['name']} has changed since this run; restore it, or repeat the run")
    site = recorded
    if detectors:
        written = written.changed("detectors.run", list(detectors), _GIVEN)
        site = open_site(written)
        _refuse_acting(site)
    outside = _read_alerts(recorded, alerts, [*site.placement, *stored.metrics["detectors"]])
    if unseen := [name for name in site.names if name not in recorded.names]:
        raise InputError(
            f"{run}: nothing was recorded at {unseen[0]}; run the scenario again with this detector listed"
        )
    with claim(out, f"{site.scenario.name}-rescored") as folder, written.locating():
        models, notes = prepare(site, view.progress) if detectors else ([], [])
        rows = {name: recorded.agent_of[site.agents[placed]] for name, placed in site.placement.items()}
        site = replace(
            recorded, placement={name: np.isin(np.arange(len(recorded.agents)), r) for name, r in rows.items()}
        )
        features, heard, decided, alone, truth = stored.grids(site.window)
        poisoning = prepare_poisoning(site, truth, view.progress)
        decisions = {model.name: Decisions(site, model, features, heard, truth, poisoning) for model in models}
        following = [own for own in decisions.values() if own.follows]
        classed = stored.classed() if any(own.reads_classes for own in decisions.values()) else NO_FLOWS
        if following or classed is None:  # before format 4, runs kept no classed flows
            tables, needs = [], needs_of(models)
            for window, (reading, congestion) in enumerate(_replay(stored, site, needs, classed is None, features)):
                surroundings = Surroundings(congestion, decided[:, window], head_start(site, models))
                tables.append(reading.classed)
                for own in following:
                    own.follow(window, reading.classed, reading.traffic, surroundings)
                view.progress("Scoring the run's traffic", (window + 1) / heard.shape[1])
            classed = np.concatenate(tables) if classed is None else classed
        for own in decisions.values():
            if not own.follows:
                own.advance(0, heard.shape[1], classed, view.progress)
        scores = {name: own.scores for name, own in decisions.items()}
        opinions = {name: own.opinions() for name, own in decisions.items()}
        transfers = {name: own.transfers.cost for name, own in decisions.items() if own.transfers}
        costs = {name: measure_cost(site, cost) for name, cost in transfers.items()}
        notes += [f"The bytes of {name} crossed simulated links." for name in transfers]
        notes.append(
            f"New detectors were scored offline, on the windows and gossip of the {stored.metrics['engine']}d run."
        )
        reasons = explanations_of(decisions.values())
        for name, raised in outside.items():
            site.placement[name] = np.ones(len(site.agents), bool)
            scored = score_alerts(site, truth, raised, site.counted[:, : heard.shape[1]], len(models))
            models.append(stand_in(name))
            scores[name], transfers[name] = scored.scores, scored.timing
            reasons = np.concatenate([reasons, scored.explanations])
            notes.append(f"The alerts of {name} came from a file, and were not calibrated to the budget.")
        metrics = {key: stored.metrics[key] for key in ("scenario", "engine", "valid", "invalid_reasons")} | {
            "run": str(run),
            "notes": notes + [f"That run is invalid: {reason}" for reason in stored.metrics["invalid_reasons"]],
            "detectors": measure_all(site, models, scores, opinions, decided, alone, truth, transfers, costs),
            "recorded": stored.metrics["detectors"],
        }
        with publishing(folder) as partial:
            score_table(site, models, scores).write_parquet(partial / "scores.parquet")
            alert_table(site, models, reasons, decided, alone, transfers).write_parquet(partial / "alerts.parquet")
            write_json(partial / "metrics.json", metrics)
    return folder, metrics


def _refuse_acting(site: Site) -> None:
    """Without servers nothing can act, and a method called `act` is the class's own affair."""
    for choice in site.scenario.detectors.run:
        if site.listeners and not choice.entry and Plugin(choice.use, choice.options()).acts:
            problem = f"{choice.label} acts, and a finished run's traffic cannot answer to that"
            raise InputError(f"--detector: {problem}; run the scenario with `response: {{policy: {choice.label}}}`")


def _read_alerts(site: Site, files: Sequence[Path], taken: list[str]) -> dict[str, Sequence[Alert]]:
    """By the name of each file."""
    alerts: dict[str, Sequence[Alert]] = {}
    for path in files:
        if (name := path.name.partition(".")[0] or path.name) in (*taken, *alerts):
            raise InputError(f'{path}: another detector is called "{name}"; rename the file')
        alerts[name] = alerts_from_file(site, path)
    return alerts


def _replay(
    stored: RunFolder, site: Site, needs: set[str], classes: bool, features: np.ndarray
) -> Iterator[tuple[Reading, np.ndarray]]:
    """Each window's traffic, and the links' congestion in simulation. An emulated run has kept its packets, and a
    simulated one is simulated again."""
    emulated = stored.metrics["engine"] == "emulate"
    meter, randomness = (
        WindowMeter(site.agent_of, () if emulated else needs),
        RandomStreams(Purpose.RUN, site.scenario.seed),
    )
    captured, workload = _captured(stored, site, needs), plan_run(site)
    other_packets = InputError(
        f"{stored.folder}: this release simulates other packets than that run had; repeat the run"
    )
    if classes and not emulated and not np.array_equal(stored.table("flows")["start"], workload.flows["start"]):
        raise other_packets
    orders = stored.rows("orders", ORDER) if "response" in stored.metrics else None
    observed = observe(site, workload, randomness, meter=meter, orders=orders)
    for window, seen in zip(range(features.shape[1]), observed, strict=False):
        running = ~np.isnan(features[:, window, 0])
        if needs and not emulated and not np.allclose(seen.windows[running], features[running, window], atol=1e-3):
            raise other_packets
        reading = (
            next(captured) if emulated and (needs or classes) else Reading(seen.windows, seen.classed, seen.traffic)
        )
        yield reading, seen.congestion().astype(np.float32)


def _captured(stored: RunFolder, site: Site, needs: set[str]) -> Iterator[Reading]:
    meter, restarted, block = WindowMeter(site.agent_of, needs), restarts(site), math.ceil(_BLOCK_S / site.window)
    for first in range(0, site.windows, block):
        edges = np.arange(first, first + block + 1) * site.window
        packets = stored.rows("packets", PACKET, pl.col("time").is_between(edges[0], edges[-1], closed="left"))
        packets = packets.take(packets["time"].argsort(kind="stable"))
        for window, part in enumerate(np.split(packets, packets["time"].searchsorted(edges[1:-1])), first):
            if window in restarted:
                meter.forget(restarted[window])
            meter.feed(part)
            yield meter.read(window, window * site.window, (window + 1) * site.window)


def _placements_only(written: Document) -> Document:
    """Only where the run's detectors ran still matters, and the files that they named may have moved since."""
    run = [
        {"use": own["use"] if own["use"] in CATALOGUE else "always", "name": f"recorded{n}", "hosts": own.get("hosts")}
        for n, own in enumerate(written.data["detectors"]["run"])
    ]
    return written.changed("detectors.run", run, _GIVEN)
