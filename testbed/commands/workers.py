"""Processes that run cells one after another, and so pay for their imports once.

A crash fails only the cell that it befalls.
"""

import os
import shlex
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from notation import InputError, RunError
from testbed.config.document import Document
from testbed.config.scenario import Engine
from testbed.plan.site import Site, open_site
from testbed.system.output_folder import discard_partial, saving
from testbed.system.progress import View
from testbed.system.worker import Worker, isolated


@dataclass(frozen=True)
class Cell:
    """One run to make, in a folder that is the caller's to lock."""

    written: Document
    engine: Engine
    folder: Path
    title: str = ""  # which cell of a sweep it is, for its report
    command: list[str] = field(default_factory=lambda: sys.argv[1:])  # for the manifest

    def run(self, view: View) -> str | None:
        """Returns why it failed, if it did."""
        sys.argv[1:] = self.command
        try:
            with self.written.locating():
                run_here(open_site(self.written), self.engine, self.folder, view, self.title)
        except (InputError, RunError, OSError) as error:
            return str(error)
        return None


def run_here(site: Site, engine: Engine, folder: Path, view: View, title: str = "") -> dict[str, Any]:
    detectors = [choice.use for choice in site.scenario.detectors.run]
    try:
        with saving(folder):
            return isolated(detectors, partial(_run_site, site, engine, folder, title), view)
    except BaseException:
        discard_partial(folder)  # a process that was killed could not
        if (folder / "metrics.json").exists():
            view.say(f"The results are saved. For their report: {shlex.join(['testbed', 'report', str(folder)])}")
        raise


def _run_site(site: Site, engine: Engine, folder: Path, title: str, view: View) -> dict[str, Any]:
    from testbed.commands.run import run_site  # slow to import, so only once the input is known to be good
    from testbed.results.report import add_report

    metrics = run_site(site, engine, folder, view)
    view.progress("Writing the report", 0)
    add_report(folder, cell=title)
    view.progress("Writing the report", 1)
    return metrics


Ending = tuple[Cell, str | None]  # and why it failed, if it did


class Workers:
    """Has a process for each thread that is in `run`."""

    def __init__(self) -> None:
        self._idle: list[Worker] = []
        self._busy: set[Worker] = set()
        self._lock, self._closed = threading.Lock(), False

    def run(self, cell: Cell) -> str | None:
        """As `Cell.run`."""
        with self._lock:
            if self._closed:
                return "the sweep was stopped"
            self._idle = [worker for worker in self._idle if worker.process.poll() is None]
            worker = self._idle.pop() if self._idle else Worker()
            self._busy.add(worker)
        try:
            failure = worker.call(cell.run, View())
        except RunError as error:
            failure = str(error)
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
        with self._lock:
            self._busy.remove(worker)
            if not failure and not self._closed:
                self._idle.append(worker)
            else:
                worker.close()
        return failure

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for worker in self._busy:
                worker.process.kill()
            while self._idle:
                self._idle.pop().close()


def run_together(cells: Sequence[Cell], jobs: int | None) -> Iterator[Ending]:
    """`jobs` at a time, or one for each core."""
    with ThreadPoolExecutor(jobs or os.cpu_count()) as threads, closing(Workers()) as workers:
        running = {threads.submit(workers.run, cell): cell for cell in cells}
        try:
            for future in as_completed(running):
                yield running[future], future.result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
