"""`score`: other detectors on a finished run's windows, with the gossip deliveries that it recorded."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from notation import InputError
from testbed import scoring
from testbed.decisions import score_recording
from testbed.document import Place
from testbed.folder import claim, publishing, write_json
from testbed.recording import StoredRun, data_files, score_table
from testbed.site import open_site
from testbed.training import prepare, prepare_lies
from testbed.view import View


def rescore(run: Path, detectors: Sequence[str], out: Path | None, view: View) -> tuple[Path, dict[str, Any]]:
    stored = StoredRun(run)
    written = stored.scenario()
    recorded = open_site(written)
    for now, then in zip(data_files(recorded), stored.manifest.get("data", []), strict=False):
        if now["sha256"] != then["sha256"]:
            raise InputError(f"{run}: {now['name']} has changed since this run; restore it, or repeat the run")
    written = written.changed("detectors.run", list(detectors), Place("--detector", Path()))
    site = open_site(written.changed("detectors.baseline", None, Place("--detector", Path())))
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
        features, heard, decided, truth = stored.grids(site.window)
        lies, scores, opinions = prepare_lies(site, truth, view.progress), {}, {}
        for m in models:
            scores[m.name], opinions[m.name] = score_recording(site, m, features, heard, truth, lies, view.progress)
        notes.append(
            f"New detectors were scored offline, on the windows and gossip of the {stored.metrics['engine']}d run."
        )
        metrics = {key: stored.metrics[key] for key in ("scenario", "engine", "valid", "invalid_reasons")} | {
            "run": str(run),
            "notes": notes + [f"That run is invalid: {reason}" for reason in stored.metrics["invalid_reasons"]],
            "detectors": scoring.measure_all(site, models, scores, opinions, decided, truth),
            "recorded": stored.metrics["detectors"],
        }
        with publishing(folder) as partial:
            score_table(site, models, scores).write_parquet(partial / "scores.parquet")
            write_json(partial / "metrics.json", metrics)
    return folder, metrics
