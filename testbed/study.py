"""Running a scenario, or each cell of its sweep: in parallel when simulated, and resumable after a kill."""

import json
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from notation import InputError, RunError
from testbed import cache
from testbed.document import Document
from testbed.federation import sweep_notes
from testbed.folder import claim, hand_over, publishing, write_json
from testbed.processes import python_environment
from testbed.scenario import Engine, cells, validate
from testbed.site import open_site
from testbed.view import View

_IDENTITY = "study.json"


def run_document(written: Document, engine: Engine, out: Path | None, view: View) -> tuple[Path, dict[str, Any]]:
    """The folder of the results, and what its metrics.json holds."""
    if validate(written).sweep:
        return _run_sweep(written, engine, out, view)
    site = open_site(written)
    with claim(out, site.scenario.name) as folder, written.locating():
        from testbed.run import run_site  # slow to import, so only once the input is known to be good

        return folder, run_site(site, engine, folder, view)


def run_cell(cell: Document, engine: Engine, folder: Path, view: View) -> str | None:
    """Returns why it failed, if it did."""
    try:
        run_document(cell, engine, folder, view)
    except (InputError, RunError, OSError) as error:
        return str(error)
    return None


def _run_sweep(written: Document, engine: Engine, out: Path | None, view: View) -> tuple[Path, dict[str, Any]]:
    scenario, swept = validate(written), cells(written)
    identities = []
    for number, (_, cell) in enumerate(swept):
        view.progress("Checking the cells", number / len(swept))
        site = open_site(cell)
        plugins = [
            Path(c.use.rpartition(":")[0]).read_bytes().hex() for c in site.scenario.detectors.run if not c.entry
        ]
        identities.append(cache.digest(site.scenario.plain(), plugins))
        if engine == "emulate" and number == 0:
            from testbed.doctor import require_emulation

            require_emulation(site)
    identity = {"engine": engine, "cells": cache.digest(identities)}

    with claim(out, scenario.name, resumes=_IDENTITY) as folder:
        if not (folder / _IDENTITY).exists():
            with publishing(folder) as partial:
                write_json(partial / _IDENTITY, identity)
        elif json.loads((folder / _IDENTITY).read_bytes()) != identity:
            raise InputError(f"{folder}: holds another sweep, or this one before a change; choose another --out")
        (folder / "cells").mkdir(exist_ok=True)
        hand_over(folder / "cells")
        folders = [folder / "cells" / f"{number + 1:04}" for number in range(len(swept))]
        left = [(cell, at) for (_, cell), at in zip(swept, folders, strict=True) if not _is_done(at)]
        view.say(f"{len(left)} of {len(swept)} cells to run. If stopped, repeat the command with --out {folder}")
        failures = _run_in_turn(left, engine, view) if engine == "emulate" else _run_together(left, engine, view)

        from testbed.report import add_report
        from testbed.summary import save_summary, summarise

        runs = [(values, at, failures.get(at)) for (values, _), at in zip(swept, folders, strict=True)]
        metrics = summarise(scenario, engine, runs) | {"notes": sweep_notes(folders)}
        with publishing(folder) as partial:
            save_summary(partial, scenario, metrics)
        add_report(folder)
        return folder, metrics


def _is_done(folder: Path) -> bool:
    return (folder / "metrics.json").exists()


def _run_in_turn(left: Sequence[tuple[Document, Path]], engine: Engine, view: View) -> dict[Path, str | None]:
    failures = {}
    for cell, folder in left:
        view.say(f"Cell {folder.name}")
        failures[folder] = run_cell(cell, engine, folder, view)
        if view.interrupted:
            folder.rename(folder.with_name(f"{folder.name}-interrupted-{os.getpid()}"))  # kept, and to be run again
            raise KeyboardInterrupt
    return failures


def _run_together(left: Sequence[tuple[Document, Path]], engine: Engine, view: View) -> dict[Path, str | None]:
    failures: dict[Path, str | None] = {}
    workers = ThreadPoolExecutor(os.cpu_count())
    lifeline, held = os.pipe()
    try:
        running = {workers.submit(run_apart, cell, engine, folder, lifeline): folder for cell, folder in left}
        view.progress("Running the cells", 0)
        for future in as_completed(running):
            failures[running[future]] = future.result()
            view.progress("Running the cells", len(failures) / len(left))
    finally:
        workers.shutdown(wait=False, cancel_futures=True)
        os.close(held)
        workers.shutdown()
        os.close(lifeline)
    return failures


def run_apart(cell: Document, engine: Engine, folder: Path, lifeline: int) -> str | None:
    """`run_cell` in a process of its own, whose crash fails only this cell. It ends when `lifeline` closes."""
    child = subprocess.run(
        [sys.executable, "-P", "-m", "testbed.study", str(lifeline)],
        input=pickle.dumps((cell, engine, folder)),
        capture_output=True,
        pass_fds=[lifeline],
        env=python_environment(),
    )
    last_words = child.stderr.decode(errors="replace").strip().splitlines()[-1:]
    return None if _is_done(folder) else next(iter(last_words), f"its process ended with status {child.returncode}")


def _end_with(lifeline: int) -> None:
    os.read(lifeline, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with, args=[int(sys.argv[1])], daemon=True).start()
    cell, engine, folder = pickle.load(sys.stdin.buffer)
    sys.exit(run_cell(cell, engine, folder, View()))
