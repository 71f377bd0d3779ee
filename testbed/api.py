"""What notebooks and the command line call: load a scenario, change it, run it, and read the results."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from notation import InputError, RunError, suggest
from testbed.config.document import Document, Place, dump
from testbed.config.scenario import Engine, open_scenario, validate

if TYPE_CHECKING:
    import polars as pl

    from testbed.environment import Environment

__all__ = ["Experiment", "InputError", "Results", "RunError", "load"]

PathLike = str | os.PathLike[str]


def load(scenario: PathLike, *settings: str, data: PathLike | Iterable[PathLike] = ()) -> Experiment:
    """A YAML file or a shipped name. `settings` are as for `--set`, and `data` as for `--data`."""
    files = [data] if isinstance(data, str | os.PathLike) else data
    return Experiment(open_scenario(Path(scenario), settings, [*map(Path, files)]))


class Experiment:
    """A scenario, with its sweep if it has one. It never changes."""

    def __init__(self, written: Document) -> None:
        self.written = written
        self._scenario = validate(written)

    def __repr__(self) -> str:
        return dump(self.settings)

    @property
    def settings(self) -> dict[str, Any]:
        """With every default filled in."""
        return self._scenario.plain()

    def change(self, values: Mapping[str, Any]) -> Experiment:
        """A copy with those dotted keys set. Maps merge, lists replace, and None removes a key."""
        written = self.written
        for key, value in values.items():
            written = written.changed(key, _plain(value), Place("change()", Path()))
        return Experiment(written)

    def check(self) -> None:
        """Make the checks of a run, and print what it would take."""
        from testbed.commands.check import show_estimates

        show_estimates(self.written)

    def run(
        self,
        engine: Engine = "emulate",
        out: PathLike | None = None,
        *,
        jobs: int | None = None,
        scheduler: str | None = None,
        quiet: bool = False,
    ) -> Results:
        """As `testbed run`. An invalid run raises nothing: see `Results.valid`."""
        from testbed.system.progress import View, watching

        _check_engine(engine)
        if jobs is not None and (jobs < 1 or scheduler):
            raise InputError("--jobs is 1 or more, and not for a cluster, where workers' threads set the number")
        with nullcontext(View()) if quiet else watching() as view:
            from testbed.commands.sweep import run_document

            folder, _ = run_document(self.written, engine, Path(out) if out else None, view, jobs, scheduler)
        return Results(folder)

    def env(self, engine: Engine = "simulate") -> Environment:
        """A PettingZoo `ParallelEnv`, whose agents respond to attacks on the scenario's servers."""
        from testbed.environment import Environment

        _check_engine(engine)
        return Environment(self.written, engine)


def _check_engine(engine: str) -> None:
    if engine not in get_args(Engine):
        raise InputError(f'no engine "{engine}"; {suggest(str(engine), get_args(Engine))}')


class Results:
    """The folder of a finished run or sweep."""

    def __init__(self, folder: PathLike) -> None:
        from testbed.commands.sweep import read_sweep
        from testbed.results.run_folder import RunFolder

        self.folder = Path(folder)
        sweep = read_sweep(self.folder)
        self._run = None if sweep else RunFolder(self.folder)
        self.metrics: dict[str, Any] = self._run.metrics if self._run else sweep

    def __repr__(self) -> str:
        return f"Results({str(self.folder)!r})"

    @property
    def valid(self) -> bool:
        return self.metrics["valid"]

    @cached_property
    def cells(self) -> list[tuple[dict[str, Any], Results]]:
        """The swept values and results of a sweep's valid cells."""
        valid = [cell for cell in self.metrics.get("cells", []) if cell["status"] == "valid"]
        return [(cell["values"], Results(self.folder / cell["folder"])) for cell in valid]

    @property
    def tables(self) -> list[str]:
        """The names that `table` takes."""
        return sorted({*self._files(), *(name for _, cell in self.cells[:1] for name in cell.tables)})

    def table(self, name: str) -> pl.DataFrame:
        """A sweep also has its cells' tables: those of all valid cells in one, after the swept values."""
        import polars as pl

        if name not in self.tables:
            raise InputError(f'{self.folder}: no table "{name}"; {suggest(name, self.tables)}')
        if not (path := self._files().get(name)):
            labelled = [_labelled(cell.table(name), values) for values, cell in self.cells]
            return pl.concat(labelled, how="diagonal_relaxed")
        if self._run and path.suffix != ".csv":
            return self._run.table(name)
        guard = r"^'(\s*[-=+@])"  # against spreadsheets' formulas
        table = pl.read_csv(path.read_bytes(), infer_schema_length=None)
        return table.with_columns(pl.col(pl.String).str.replace(guard, "$1"))

    def show(self) -> None:
        """Print what `testbed run` ends with."""
        from testbed.results.terminal import show_run, show_sweep
        from testbed.system.progress import console

        (show_run if self._run else show_sweep)(self.metrics)
        console.print(f"Results: {self.folder}", soft_wrap=True)

    def _files(self) -> dict[str, Path]:
        """The run's own tables come last, and so win a name that the report uses too."""
        patterns = "tables/*.csv", "*.csv", "*.parquet", "packets"
        return {path.stem: path for pattern in patterns for path in self.folder.glob(pattern)}


def _labelled(table: pl.DataFrame, values: Mapping[str, Any]) -> pl.DataFrame:
    import polars as pl

    labels = {
        f"sweep.{key}" if key in table.columns else key: pl.lit(str(value) if isinstance(value, list | dict) else value)
        for key, value in values.items()
    }
    return table.with_columns(**labels).select(*labels, *table.columns)


def _plain(value: Any) -> Any:
    """As YAML would give it, from NumPy's numbers, ranges, tuples and paths too."""

    def convert(other: Any) -> Any:
        return other.tolist() if hasattr(other, "tolist") else [*other] if isinstance(other, Iterable) else str(other)

    return json.loads(json.dumps(value, default=convert))
