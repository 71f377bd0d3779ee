"""Making reports again from finished runs and sweeps, and putting several side by side."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from notation import InputError
from testbed.commands.sweep import name_cell, read_sweep
from testbed.results.csv_and_latex import Row
from testbed.results.report import add_report, add_side_by_side
from testbed.results.run_folder import RunFolder
from testbed.results.sweep_summary import save_tables
from testbed.system.output_folder import claim, publishing
from testbed.system.progress import View


def make_reports(folders: Sequence[Path], out: Path | None, view: View) -> Path:
    """Returns the page to open. With `out`, nothing is written into the folders."""
    found = {folder.resolve(): (folder, read_sweep(folder) or RunFolder(folder).metrics) for folder in folders}
    if len(found) == 1:
        [(folder, metrics)] = found.values()
        return _make_again(folder, metrics, out, view)
    with claim(out, "side-by-side") as together:
        results = [
            (folder, metrics, _make_again(folder, metrics, together / str(number) if out else None, view))
            for number, (folder, metrics) in enumerate(found.values(), 1)
        ]
        add_side_by_side(results, together)
    return together / "report.html"


def _make_again(folder: Path, metrics: Row, out: Path | None, view: View, cell: str = "") -> Path:
    with claim(out, "") if out else claim(folder, "", resumes="metrics.json") as target:
        cells = {Path("cells", Path(own["folder"]).name): own for own in metrics.get("cells", [])}
        for number, (place, own) in enumerate(cells.items()):
            view.progress(f"Reporting on the cells of {folder.name}", number / len(cells))
            if (folder / place / "metrics.json").exists():  # unless it failed, or was deleted to make room
                _make_again(folder / place, {}, out and out / place, View(), _named(own))
        view.progress(f"Reporting on {folder.name}", 0)
        if "cells" in metrics:
            with publishing(target) as partial:
                save_tables(partial, metrics)
        add_report(folder, target, cell or _which_cell(folder))
    return target / "report.html"


def _which_cell(folder: Path) -> str:
    """Nothing, unless the folder lies in a finished sweep."""
    folder = folder.resolve()
    with suppress(InputError):
        for cell in read_sweep(folder.parent.parent).get("cells", []):
            if cell["folder"] == f"{folder.parent.name}/{folder.name}":
                return _named(cell)
    return ""


def _named(cell: Row) -> str:
    return name_cell(Path(cell["folder"]), cell["values"])
