"""Processes that run cells one after another, and so pay for their imports once.

A crash fails only the cell that it befalls. A process ends when its input closes, and so with its parent.
"""

import os
import pickle
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any

from notation import InputError, RunError
from testbed.document import Document
from testbed.folder import saving
from testbed.isolation import isolated
from testbed.processes import collect_seldom, python_environment
from testbed.scenario import Engine
from testbed.site import Site, open_site
from testbed.view import View


@dataclass(frozen=True)
class Cell:
    """One run to make, in a folder that is the caller's to lock."""

    written: Document
    engine: Engine
    folder: Path
    command: list[str] = field(default_factory=lambda: sys.argv[1:])  # for the manifest

    def run(self, view: View) -> str | None:
        """Returns why it failed, if it did."""
        try:
            with self.written.locating():
                run_here(open_site(self.written), self.engine, self.folder, view)
        except (InputError, RunError, OSError) as error:
            return str(error)
        return None


def run_here(site: Site, engine: Engine, folder: Path, view: View) -> dict[str, Any]:
    detectors = [choice.use for choice in site.scenario.detectors.run]
    try:
        with saving(folder):
            return isolated(detectors, partial(_run_site, site, engine, folder), view)
    except BaseException:  # the report comes last, and is written in place
        (folder / ".report.html").unlink(missing_ok=True)
        for part in ("figures", "tables"):
            shutil.rmtree(folder / part, ignore_errors=True)
        raise


def _run_site(site: Site, engine: Engine, folder: Path, view: View) -> dict[str, Any]:
    from testbed.run import run_site  # slow to import, so only once the input is known to be good

    return run_site(site, engine, folder, view)


Ending = tuple[Cell, str | None]  # and why it failed, if it did


class Pool:
    """Has a process for each thread that is in `run`."""

    def __init__(self) -> None:
        self._idle: list[_Process] = []
        self._busy: set[_Process] = set()
        self._lock, self._closed = threading.Lock(), False

    def run(self, cell: Cell) -> str | None:
        """As `Cell.run`."""
        with self._lock:
            if self._closed:
                return "the sweep was stopped"
            self._idle = [process for process in self._idle if process.child.poll() is None]
            process = self._idle.pop() if self._idle else _Process()
            self._busy.add(process)
        failure = process.run(cell)
        with self._lock:
            self._busy.remove(process)
            if not failure and not self._closed:
                self._idle.append(process)
            else:
                process.close()
        return failure

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for process in self._busy:
                process.child.kill()
            while self._idle:
                self._idle.pop().close()


def run_together(cells: Sequence[Cell], jobs: int | None) -> Iterator[Ending]:
    """`jobs` at a time, or one for each core."""
    with ThreadPoolExecutor(jobs or os.cpu_count()) as threads, closing(Pool()) as pool:
        running = {threads.submit(pool.run, cell): cell for cell in cells}
        try:
            for future in as_completed(running):
                yield running[future], future.result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)


@contextmanager
def beside(task: Any) -> Iterator[None]:
    """Meanwhile another process runs the task, which has a Cell's `command` and `run`. Its answer is not read."""
    with closing(_Process()) as process:
        assert process.child.stdin
        _send(task, process.child.stdin)
        yield


class _Process:
    def __init__(self) -> None:
        self._printed = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self.child = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as pool; pool.serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._printed,
            env=python_environment(),
        )

    def run(self, cell: Cell) -> str | None:
        assert self.child.stdin and self.child.stdout
        self._printed.truncate(0)
        try:
            _send(cell, self.child.stdin)
            return pickle.load(self.child.stdout)
        except (EOFError, OSError):
            status = self.child.wait()
        self._printed.seek(0)
        last_words = self._printed.read().decode(errors="replace").strip().splitlines()[-1:]
        return ": ".join([f"its process ended with status {status}", *last_words])

    def close(self) -> None:
        with suppress(OSError), self._printed, self.child:
            self.child.kill()


def serve() -> None:
    """The process's side."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    collect_seldom()
    with open(os.dup(1), "wb") as answers:
        cells: queue.SimpleQueue[Cell] = queue.SimpleQueue()
        threading.Thread(target=_listen, args=[os.dup(0), cells], daemon=True).start()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a user's class may read and print
        os.dup2(2, 1)
        while True:
            cell = cells.get()
            sys.argv[1:] = cell.command
            _send(cell.run(View()), answers)


def _listen(descriptor: int, cells: queue.SimpleQueue[Cell]) -> None:
    try:
        with open(descriptor, "rb") as orders:
            while True:
                cells.put(pickle.load(orders))
    finally:
        os._exit(1)


def _send(value: object, pipe: IO[bytes]) -> None:
    pickle.dump(value, pipe)
    pipe.flush()
