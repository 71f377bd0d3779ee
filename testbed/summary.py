"""A sweep's cells brought together: intervals over runs, and a verdict against the baseline."""

import json
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from scipy.special import stdtrit

from testbed.document import dump
from testbed.federation.notes import caveats
from testbed.folder import write_json
from testbed.models import FIXED_RULE
from testbed.scenario import Scenario
from testbed.scoring import BY_BUDGET, rate_interval
from testbed.tables import flatten, write_table

SEEDS = ("seed", "detectors.training.seed")  # cells that differ only in these are repeats of one experiment
# Constantinescu (2025), by agents: gossip time from its formula, and measured DGI time per step.
PUBLISHED_MS = {25: (2, 185), 50: (3, 233), 125: (6, 308)}
_MOST_NOTES = 40
_LEAST_GAIN = 0.02  # or the milliseconds of gossip would part two detectors that alert in the same window


def summarise(
    scenario: Scenario, engine: str, runs: Sequence[tuple[dict[str, Any], Path, str | None]]
) -> dict[str, Any]:
    """`runs` has each cell's swept values, its folder, and why it failed if it did."""
    cells, scalability = [], []
    groups: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for values, folder, failure in runs:
        cell = {"folder": f"cells/{folder.name}", "values": values, "status": "failed", "reasons": [failure]}
        repeats = groups[json.dumps({key: value for key, value in values.items() if key not in SEEDS})]
        if not failure:
            metrics, own = (
                json.loads((folder / "metrics.json").read_bytes()),
                yaml.safe_load((folder / "scenario.yaml").read_bytes()),
            )
            cell |= {"status": "valid" if metrics["valid"] else "invalid", "reasons": metrics["invalid_reasons"]}
            if metrics["valid"]:
                repeats.append(metrics | {"settings": Scenario.model_validate(own)})
                scalability += [_scalability(metrics, own["slowdown"])] * (len(repeats) == 1)
        cells.append(cell)
    notes = dict.fromkeys(note for repeats in groups.values() for run in repeats for note in _notes(run))
    return {
        "scenario": scenario.name,
        "engine": engine,
        "valid": all(cell["status"] == "valid" for cell in cells),
        "groups": [
            {"values": json.loads(key), "runs": len(repeats), **_compare(repeats)} for key, repeats in groups.items()
        ],
        "scalability": scalability,
        "cells": cells,
        "notes": [*notes][:_MOST_NOTES],
    }


def _notes(run: dict[str, Any]) -> list[str]:
    """What qualifies the run's figures. Its federations' times and counts stay in its own report."""
    federations, hows = run["federation"], [result["calibration"] for result in run["detectors"].values()]
    notes = [f"Thresholds come from {how}." for how in hows if not how.startswith((BY_BUDGET, FIXED_RULE))]
    if run["settings"].replays:
        notes.append("Every seed replays the same recording, so no interval says how another one would turn out.")
    notes += [line for name, report in federations.items() for line in caveats(name, report)]
    return notes + [note for note in run["notes"] if note.partition(": ")[0] not in federations]


def interval(values: np.ndarray, seeds: np.ndarray) -> list[float] | None:
    """95% for the mean of runs whose (runs, factors) seeds may be crossed.

    Runs that share a traffic seed or a model are not independent, so each factor adds the variance of its
    own means, with Welch's degrees of freedom. That counts their interaction twice, which errs on the wide side.
    """
    terms = []
    for factor in seeds.T:
        if len(means := [values[factor == level].mean() for level in np.unique(factor)]) > 1:
            terms.append((np.var(means, ddof=1) / len(means), len(means) - 1))
    if not terms:
        return None
    variance = sum(term for term, _ in terms)
    freedom = variance**2 / sum(term**2 / degrees for term, degrees in terms) if variance else 1
    half = stdtrit(freedom, 0.975) * math.sqrt(variance)
    return [float(values.mean() - half), float(values.mean() + half)]


def _compare(repeats: list[dict[str, Any]]) -> dict[str, Any]:
    if not repeats:
        return {"baseline": None, "detectors": {}}
    settings, names = repeats[0]["settings"].detectors, list(repeats[0]["detectors"])
    baseline = settings.baseline if settings.baseline in names else names[-1]
    timed = [run for run in repeats if run["detectors"][baseline]["time_to_detect_s"] is not None]
    seeds = np.array([(run["settings"].seed, run["settings"].detectors.training.seed) for run in timed]).reshape(-1, 2)
    times = {name: np.array([run["detectors"][name]["time_to_detect_s"] for run in timed]) for name in names}
    reused = len(repeats) / len({run["settings"].seed for run in repeats})  # times that each hour was scored
    if repeats[0]["settings"].replays:  # another seed brings no new hours, and new attacks only if they are generated
        reused, seeds[:, 0] = len(repeats), seeds[:, 0] * bool(repeats[0]["settings"].attacks)

    detectors: dict[str, dict[str, Any]] = {}
    for name in names:
        total = {
            key: sum(run["detectors"][name][key] or 0 for run in repeats)
            for key in ("attacks", "caught", "false_alerts", "attack_free_hours")
        }
        hours, gains = total["attack_free_hours"], np.log(times[baseline] / times[name])
        spread, paired = interval(times[name], seeds), interval(gains, seeds) if name != baseline else None
        by_attack = defaultdict(list)
        for attack in (attack for run in repeats for attack in run["detectors"][name]["per_attack"]):
            by_attack[attack["name"]].append(attack["time_to_detect_s"])
        means = {attack: float(np.mean(seconds)) for attack, seconds in by_attack.items()}
        joins = [run["detectors"][name].get("newcomers") for run in repeats]
        if joins := [new for new in joins if new and None not in new.values()]:
            areas = {key: statistics.fmean(new[key] for new in joins) for key in ("roc_auc", "peers_roc_auc")}
            total["newcomers"] = {"joins": sum(new["joins"] for new in joins), **areas}
        if suspects := Counter(host for run in repeats for host in run["detectors"][name].get("suspects", ())):
            total["suspected_in_runs"] = dict(suspects.most_common())
        detectors[name] = total | {
            "by_attack": means,
            "geometric_mean_s": statistics.geometric_mean(means.values()) if means else None,
            "time_to_detect_s": float(times[name].mean()) if timed else None,
            "time_to_detect_interval": spread and [max(spread[0], 0), spread[1]],
            "false_alerts_per_hour": total["false_alerts"] / hours if hours else None,
            "false_alerts_interval": rate_interval(total["false_alerts"] / reused, hours / reused),
            "sooner": math.exp(gains.mean()) if timed and name != baseline else None,
            "sooner_interval": paired and [math.exp(end) for end in paired],
        }

    def over_budget(name: str) -> bool:
        return (detectors[name]["false_alerts_interval"] or [0])[0] > settings.false_alerts * 3600

    for name, entry in detectors.items():
        # Speed that was bought with false alerts beyond the budget proves nothing.
        low, high = entry["sooner_interval"] or (0, math.inf)
        clear = abs(math.log(entry["sooner"] or 1)) > _LEAST_GAIN
        better, worse = clear and low > 1 and not over_budget(name), clear and high < 1 and not over_budget(baseline)
        entry["verdict"] = (
            "baseline" if name == baseline else "better" if better else "worse" if worse else "inconclusive"
        )
    return {"baseline": baseline, "detectors": detectors}


def _scalability(metrics: dict[str, Any], slowdown: float) -> dict[str, Any]:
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


def save_summary(folder: Path, scenario: Scenario, metrics: dict[str, Any]) -> None:
    (folder / "scenario.yaml").write_text(dump(scenario.plain()), "utf-8")
    rows = [
        {key: str(value) for key, value in group["values"].items()}
        | {"detector": name, "runs": group["runs"]}
        | flatten(entry)
        for group in metrics["groups"]
        for name, entry in group["detectors"].items()
    ]
    if rows:
        write_table(folder, "summary", f"Detection in {scenario.name} ({metrics['engine']}d)", rows)
        write_table(folder, "scalability", f"Gossip in {scenario.name} ({metrics['engine']}d)", metrics["scalability"])
    write_json(folder / "metrics.json", metrics)
