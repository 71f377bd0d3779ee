"""`score`: other detectors on a finished run's windows, with the gossip deliveries that it recorded."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from detector.settings import CATALOGUE
from notation import InputError
from testbed.config.document import Document, Place
from testbed.engine.simulate.decisions import Decisions
from testbed.metrics.detector_entry import measure_all
from testbed.plan.site import open_site
from testbed.results.run_folder import RunFolder, data_files, score_table
from testbed.system.output_folder import claim, publishing, write_json
from testbed.system.progress import View
from testbed.training.prepare import prepare, prepare_poisoning

_GIVEN = Place("--detector", Path())


def rescore(run: Path, detectors: Sequence[str], out: Path | None, view: View) -> tuple[Path, dict[str, Any]]:
    stored = RunFolder(run)
    written = stored.scenario()
    for key in ("baseline", "load", "thresholds"):  # they name the run's own detectors
        written = written.changed(f"detectors.{key}", None, _GIVEN)
    recorded = open_site(_placements_only(written))
    for now, then in zip(data_files(recorded), stored.manifest.get("data", []), strict=False):
        if now["sha256"] != then["sha256"]:
            raise InputError(f"{run}: {now['name']} has changed since this run; restore it, or repeat the run")
    written = written.changed("detectors.run", list(detectors), _GIVEN)
    site = open_site(written)
    if unseen := [name for name in site.names if name not in recorded.names]:
        raise InputError(
            f"{run}: nothing was recorded at {unseen[0]}; run the scenario again with this detector listed"
        )
    with claim(out, f"{site.scenario.name}-rescored") as folder, written.locating():
        models, notes = prepare(site, view.progress)
        rows = {name: recorded.agent_of[site.agents[placed]] for name, placed in site.placement.items()}
        site = replace(
            recorded, placement={name: np.isin(np.arange(len(recorded.agents)), r) for name, r in rows.items()}
        )
        features, heard, decided, alone, truth = stored.grids(site.window)
        poisoning = prepare_poisoning(site, truth, view.progress)
        scores, opinions = {}, {}
        for model in models:
            decisions = Decisions(site, model, features, heard, truth, poisoning)
            decisions.advance(0, heard.shape[1], view.progress)
            scores[model.name], opinions[model.name] = decisions.scores, decisions.opinions()
        notes.append(
            f"New detectors were scored offline, on the windows and gossip of the {stored.metrics['engine']}d run."
        )
        metrics = {key: stored.metrics[key] for key in ("scenario", "engine", "valid", "invalid_reasons")} | {
            "run": str(run),
            "notes": notes + [f"That run is invalid: {reason}" for reason in stored.metrics["invalid_reasons"]],
            "detectors": measure_all(site, models, scores, opinions, decided, alone, truth),
            "recorded": stored.metrics["detectors"],
        }
        with publishing(folder) as partial:
            score_table(site, models, scores).write_parquet(partial / "scores.parquet")
            write_json(partial / "metrics.json", metrics)
    return folder, metrics


def _placements_only(written: Document) -> Document:
    """Only where the run's detectors ran still matters, and the files that they named may have moved since."""
    run = [
        {"use": own["use"] if own["use"] in CATALOGUE else "always", "name": f"recorded{n}", "hosts": own.get("hosts")}
        for n, own in enumerate(written.data["detectors"]["run"])
    ]
    return written.changed("detectors.run", run, _GIVEN)
