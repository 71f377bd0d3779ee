"""A sweep's cells brought together: intervals over runs, and a verdict against the baseline."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from testbed.config.scenario import Scenario
from testbed.metrics.sweep_verdict import compare
from testbed.results.csv_and_latex import Row, flatten, write_table
from testbed.results.run_folder import read_settings
from testbed.system.output_folder import write_json
from testbed.training.federation.notes import caveats

SEEDS = ("seed", "detectors.training.seed")  # cells that differ only in these are repeats of one experiment
# Constantinescu (2025), by agents: gossip time from its formula, and measured DGI time per step.
PUBLISHED_MS = {25: (2, 185), 50: (3, 233), 125: (6, 308)}
_MOST_NOTES = 40


def summarise(scenario: Scenario, engine: str, runs: Sequence[tuple[Row, Path, str | None]]) -> Row:
    """`runs` has each cell's swept values, its folder, and why it failed if it did."""
    cells, scalability = [], []
    groups: dict[str, list[Row]] = defaultdict(list)
    for values, folder, failure in runs:
        cell = {"folder": f"cells/{folder.name}", "values": values, "status": "failed", "reasons": [failure]}
        repeats = groups[_setting(values)]
        if not failure:
            metrics = json.loads((folder / "metrics.json").read_bytes())
            cell |= {"status": "valid" if metrics["valid"] else "invalid", "reasons": metrics["invalid_reasons"]}
            if metrics["valid"]:
                settings = read_settings(folder)
                if not repeats:
                    scalability.append(_scalability(metrics, settings.slowdown))
                repeats.append(metrics | {"settings": settings})
        cells.append(cell)
    notes = dict.fromkeys(note for repeats in groups.values() for run in repeats for note in _notes(run))
    return {
        "scenario": scenario.name,
        "engine": engine,
        "valid": all(cell["status"] == "valid" for cell in cells),
        "groups": [
            {"values": json.loads(key), "runs": len(repeats), **compare(repeats)} for key, repeats in groups.items()
        ],
        "scalability": scalability,
        "cells": cells,
        "notes": [*notes][:_MOST_NOTES],
    }


def _notes(run: Row) -> list[str]:
    """What qualifies the run's figures. Its federations' times and counts stay in its own report."""
    federations = run["federation"]
    unassured = [result for result in run["detectors"].values() if result["calibrated_by"] not in ("budget", "fixed")]
    notes = [f"Thresholds come from {result['calibration']}." for result in unassured]
    if run["settings"].replays:
        notes.append("Every seed replays the same recording, so no interval says how another one would turn out.")
    notes += [line for name, report in federations.items() for line in caveats(name, report)]
    return notes + [note for note in run["notes"] if note.partition(": ")[0] not in federations]


def _scalability(metrics: Row, slowdown: float) -> Row:
    gossip, health = metrics["gossip"], metrics["health"]
    published = PUBLISHED_MS.get(gossip["agents"], (None, None))
    return {
        **{key: gossip[key] for key in ("agents", "coverage", "cpu_share", "bytes_per_agent_s")},
        "slowdown": slowdown,
        "hop_ms": gossip["hop_ms"]["p50"],
        "complete_ms": gossip["complete_ms"]["p50"],
        "complete_p99_ms": gossip["complete_ms"]["p99"],
        "graph_ms": health.get("cpu_ms_per_window", {}).get("graph"),
        "memory_mib_per_agent": health.get("memory_mib_per_agent"),
        "published_gossip_ms": published[0],
        "published_dgi_ms": published[1],
    }


def scalability_settings(metrics: Row) -> list[Row]:
    """The swept values of each row of `scalability`. Those rows come in the order of the valid cells."""
    valid = [_setting(cell["values"]) for cell in metrics["cells"] if cell["status"] == "valid"]
    return [json.loads(setting) for setting in dict.fromkeys(valid)]


def _setting(values: Row) -> str:
    return json.dumps({key: value for key, value in values.items() if key not in SEEDS})


def as_columns(values: Row) -> Row:
    return {key: str(value) for key, value in values.items()}


def save_summary(folder: Path, metrics: Row) -> None:
    save_tables(folder, metrics)
    write_json(folder / "metrics.json", metrics)


def save_tables(folder: Path, metrics: Row) -> None:
    rows = [
        as_columns(group["values"]) | {"detector": name, "runs": group["runs"]} | flatten(entry)
        for group in metrics["groups"]
        for name, entry in group["detectors"].items()
    ]
    if rows:
        where = f"in {metrics['scenario']} ({metrics['engine']}d)"
        write_table(folder, "summary", f"Detection {where}", rows)
        scale = zip(scalability_settings(metrics), metrics["scalability"], strict=True)
        write_table(folder, "scalability", f"Gossip {where}", [as_columns(values) | row for values, row in scale])
