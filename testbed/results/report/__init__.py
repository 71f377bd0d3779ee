"""report.html: one offline page for a run, a sweep or several of them, made from their folders' files alone."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from matplotlib import rc_context

from testbed.results.csv_and_latex import Row
from testbed.results.report.page import STYLE
from testbed.results.report.run import run_page
from testbed.results.report.side_by_side import side_by_side_page
from testbed.results.report.sweep import sweep_page
from testbed.results.run_folder import RunFolder
from testbed.system.output_folder import publishing


def add_report(folder: Path, out: Path | None = None, cell: str = "") -> None:
    """Writes it into `out`, or else beside the results, with its figures as PDF and its tables as CSV and LaTeX.

    It comes after the results are in place, so that a failure here loses none of them, nor an earlier report.
    `cell` says which cell of a sweep the run is.
    """
    metrics = json.loads((folder / "metrics.json").read_bytes())
    with _writing(out or folder) as partial:
        if "cells" in metrics:
            sweep_page(folder, metrics, partial).write()
        else:
            run_page(RunFolder(folder), partial, cell).write()


def add_side_by_side(results: Sequence[tuple[Path, Row, Path]], out: Path) -> None:
    """`results` has each one's folder, its metrics and its own report."""
    with _writing(out) as partial:
        side_by_side_page(results, partial, out).write()


@contextmanager
def _writing(folder: Path) -> Iterator[Path]:
    with publishing(folder) as partial, rc_context(STYLE):
        yield partial
