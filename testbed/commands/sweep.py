"""Running a scenario, or each cell of its sweep: in parallel when simulated, and resumable after a kill."""

import json
import os
import shlex
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from notation import InputError, RunError
from testbed.commands.bundle import survey
from testbed.commands.workers import Cell, Ending, run_here, run_together
from testbed.config.document import Document
from testbed.config.scenario import Engine, cells, validate
from testbed.plan.site import open_site
from testbed.results.copies import Copies
from testbed.results.terminal import describe
from testbed.system import cache
from testbed.system.output_folder import claim, hand_over, publishing, remove_if_empty, write_json
from testbed.system.progress import View

_IDENTITY = "study.json"
_NOT_LEARNT = {"name", "seed", "duration", "warm_up", "slowdown", "gossip", "faults"}  # they leave models as they are


def run_document(
    written: Document,
    engine: Engine,
    out: Path | None,
    view: View,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> tuple[Path, dict[str, Any]]:
    """The folder of the results, and what its metrics.json holds."""
    if validate(written).sweep:
        return _run_sweep(written, engine, out, view, jobs, scheduler)
    site = open_site(written)
    with claim(out, site.scenario.name) as folder, written.locating():
        if scheduler:
            [(_, failure)] = _run_cells([Cell(written, engine, folder)], view, jobs, scheduler)
            if failure:
                raise RunError(failure)
            return folder, json.loads((folder / "metrics.json").read_bytes())
        return folder, run_here(site, engine, folder, view)


def read_sweep(folder: Path) -> dict[str, Any]:
    """What its metrics.json holds; nothing if the folder is not a sweep's."""
    if not (folder / _IDENTITY).exists():
        return {}
    try:
        return json.loads((folder / "metrics.json").read_bytes())
    except (OSError, ValueError):
        raise InputError(
            f"{folder}: this sweep is not finished; repeat its command with this folder as --out"
        ) from None


def _run_sweep(
    written: Document, engine: Engine, out: Path | None, view: View, jobs: int | None, scheduler: str | None
) -> tuple[Path, dict[str, Any]]:
    scenario, swept = validate(written), cells(written)
    identities = []
    for number, (_, cell) in enumerate(swept):
        view.progress("Checking the cells", number / len(swept))
        site = open_site(cell)
        identities.append(cache.digest(site.scenario.plain()))
        if engine == "emulate" and number == 0 and not scheduler:
            from testbed.engine.emulate.doctor import require_emulation

            require_emulation(site)
    files, _ = survey(cell for _, cell in swept)
    identity = {"engine": engine, "cells": cache.digest(identities, files.hashes, files.scenarios, files.words)}
    copies = Copies(scenario)
    copies.add_sweep(written, swept)

    with claim(out, scenario.name, resumes=_IDENTITY) as folder:
        if not (folder / _IDENTITY).exists():
            with publishing(folder) as partial:
                write_json(partial / _IDENTITY, identity)
        elif json.loads((folder / _IDENTITY).read_bytes()) != identity:
            raise InputError(f"{folder}: holds another sweep, or this one before a change; choose another --out")
        folders = [folder / "cells" / f"{number + 1:04}" for number in range(len(swept))]
        every = [Cell(c, engine, at, name_cell(at, values)) for (values, c), at in zip(swept, folders, strict=True)]
        left = [cell for cell in every if not _is_done(cell.folder)]
        resume = shlex.join(["--out", str(folder)])
        view.say(f"{len(left)} of {len(swept)} cells to run. If stopped, repeat the command with {resume}")
        for todo in left:
            shutil.rmtree(todo.folder, ignore_errors=True)  # what a kill left
            todo.folder.mkdir(parents=True)
            hand_over(todo.folder.parent, todo.folder)
        failures = {}
        view.progress("Running the cells", 0)
        for ended, failure in _run_cells(left, view, jobs, scheduler) if left else ():
            failures[ended.folder] = failure
            remove_if_empty(ended.folder)
            view.progress("Running the cells", len(failures) / len(left))

        view.progress("Summarising", 0)
        from testbed.results.report import add_report
        from testbed.results.sweep_summary import save_summary, summarise

        runs = [(values, at, failures.get(at)) for (values, _), at in zip(swept, folders, strict=True)]
        metrics = summarise(scenario, engine, runs)
        with publishing(folder) as partial:
            save_summary(partial, metrics)
            copies.save(partial)
        add_report(folder)
        for done in (cell for cell in every if _is_done(cell.folder) and not failures.get(cell.folder)):
            if not (done.folder / "report.html").exists():  # it was killed between the two
                add_report(done.folder, cell=done.title)
        return folder, metrics


def name_cell(folder: Path, values: dict[str, Any]) -> str:
    return f"Cell {folder.name} of a sweep: {describe(values)}"


def _is_done(folder: Path) -> bool:
    return (folder / "metrics.json").exists()


def _run_cells(left: Sequence[Cell], view: View, jobs: int | None, scheduler: str | None) -> Iterator[Ending]:
    if scheduler:
        from testbed.commands.cluster import run_on_cluster

        return run_on_cluster(_ordered(left), scheduler, view)
    return _run_in_turn(left, view) if left[0].engine == "emulate" else run_together(_ordered(left), jobs)


def _ordered(left: Sequence[Cell]) -> list[Cell]:
    """One cell of each training first, so that these go on side by side and the rest find their models cached."""
    alike = defaultdict(list)
    for cell in left:
        alike[repr({key: value for key, value in cell.written.data.items() if key not in _NOT_LEARNT})].append(cell)
    return [group[0] for group in alike.values()] + [cell for group in alike.values() for cell in group[1:]]


def _run_in_turn(left: Sequence[Cell], view: View) -> Iterator[Ending]:
    for cell in left:
        view.say(f"Cell {cell.folder.name}")
        failure = cell.run(view)
        if view.interrupted:  # kept, and to be run again
            cell.folder.rename(cell.folder.with_name(f"{cell.folder.name}-interrupted-{os.getpid()}"))
            raise KeyboardInterrupt
        yield cell, failure
