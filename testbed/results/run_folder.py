"""The files of a run's folder: writing them, and reading them back. docs/results.md describes each."""

import json
import platform
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import yaml

from detector.classed_table import COLUMNS
from detector.window import FEATURES
from notation import InputError
from testbed.config.document import Document, Place
from testbed.config.scenario import Scenario, open_scenario
from testbed.engine.models import Model
from testbed.engine.outcome import MASK_BYTES, Outcome
from testbed.plan.site import Site
from testbed.plan.truth import Span, Truth
from testbed.plan.workload import Workload
from testbed.results.alerts import alert_table
from testbed.results.network_tables import node_table, wan_table
from testbed.system.output_folder import sha256, write_json
from testbed.system.version import __version__

FORMAT = 4
_LIBRARIES = ("numpy", "numba", "torch", "torch-geometric", "tianshou", "mininet", "scapy")
_PACKETS_PER_FILE = 2_000_000


def save(folder: Path, site: Site, workload: Workload, models: Sequence[Model], outcome: Outcome, truth: Truth) -> None:
    scenario = site.scenario
    manifest = {
        "format": FORMAT,
        "engine": outcome.engine,
        "command": sys.argv[1:],
        "versions": {"python": platform.python_version(), "testbed": __version__}
        | {name: version(name) for name in _LIBRARIES},
        "kernel": platform.platform(),
        "seeds": {"run": scenario.seed, "training": scenario.detectors.training.seed},
        "models": {model.name: model.hash for model in models},
        "data": data_files(site),
        "duration_s": site.duration,
        "window_s": site.window,
        "cut_time": [*truth.cut_time.items()],
        "attack_numbers": [attack.name for attack in workload.attacks],
        "attacks": [
            {"name": a.name, "start_s": float(a.start), "end_s": float(a.end), "agents": a.agents}
            for a in truth.attacks
        ],
    }
    write_json(folder / "manifest.json", manifest)
    for number, model in enumerate(models):
        own = folder / "models" / model.name
        if own.exists():  # `Cusum` beside `cusum`, on a disk that ignores case
            own = own.with_name(f"{model.name}.{number}")
        own.mkdir(parents=True)
        for name, content in model.files.items():
            (own / name).write_bytes(content)
    node_table(site).write_parquet(folder / "nodes.parquet")
    if site.plan.backbone.wan:
        wan_table(site.plan).write_parquet(folder / "wan.parquet")

    pl.DataFrame(
        {
            **_host_windows(site, outcome.decided.shape[1]),
            "label": np.sign(truth.label).ravel(),
            "decided_s": outcome.decided.ravel(),
            "alone_s": outcome.alone.ravel(),
            "heard": _octets(outcome.heard.ravel()),
            **dict(zip(FEATURES, outcome.windows.reshape(-1, len(FEATURES)).T, strict=True)),
        },
        nan_to_null=True,
    ).write_parquet(folder / "windows.parquet")
    score_table(site, models, outcome.scores).write_parquet(folder / "scores.parquet")
    addresses = {"public": workload.public, "forged": workload.forged, "dialled": workload.dialled}
    _table(workload.flows).with_columns(**addresses).write_parquet(folder / "flows.parquet")
    _table(outcome.datagrams).write_parquet(folder / "gossip.parquet")
    alerts = alert_table(site, models, outcome.explanations, outcome.decided, outcome.alone, outcome.transfers)
    alerts.write_parquet(folder / "alerts.parquet")
    pl.DataFrame(outcome.classed, COLUMNS, orient="row").write_parquet(folder / "classed.parquet")
    if workload.script is not None:
        _table(workload.script).write_parquet(folder / "script.parquet")
    if len(workload.outages.rows):
        _table(workload.outages.rows).write_parquet(folder / "outages.parquet")
    if outcome.captured is not None:
        (folder / "packets").mkdir()
        for number, first in enumerate(range(0, max(len(outcome.captured), 1), _PACKETS_PER_FILE)):
            _table(outcome.captured[first : first + _PACKETS_PER_FILE]).write_parquet(
                folder / "packets" / f"{number:04}.parquet"
            )


def data_files(site: Site) -> list[dict[str, Any]]:
    """The recordings, each as it is stored."""
    replays, layout = site.scenario.replays.values(), site.source.format
    files = [(path, layout) for entry in replays for path in entry.file]
    files += [(entry.labels, "labels") for entry in replays if isinstance(entry.labels, Path)]
    streams = [stream.settings for stream in site.benign + site.attacks]
    files += [(path, "resampled") for settings in streams for path in settings.file]
    files += [(s.profile.file, "profile") for s in streams if s.profile and s.profile.file]
    return [{"name": p.name, "format": kind, "bytes": p.stat().st_size, "sha256": sha256(p)} for p, kind in files]


def score_table(site: Site, models: Sequence[Model], scores: dict[str, np.ndarray]) -> pl.DataFrame:
    tables = []
    for model in models:
        windows, score = scores[model.name].shape[1], scores[model.name].ravel()
        table = pl.DataFrame(
            {**_host_windows(site, windows), "score": score, "alert": score > model.threshold}, nan_to_null=True
        )
        tables.append(
            table.select(pl.lit(model.name).alias("detector"), pl.all()).filter(site.placed(model.name).repeat(windows))
        )
    return pl.concat(tables)


def _host_windows(site: Site, windows: int) -> dict[str, Any]:
    agent, window = np.divmod(np.arange(len(site.agents) * windows), windows)
    return {"host": pl.Series(site.names).gather(agent), "window": window}


def _table(rows: np.ndarray) -> pl.DataFrame:
    columns = {name: np.ascontiguousarray(rows[name]) for name in rows.dtype.names or ()}
    return pl.DataFrame(
        {name: _octets(c) if c.dtype.kind == "V" else c for name, c in columns.items()}, nan_to_null=True
    )


def _octets(masks: np.ndarray) -> np.ndarray:
    """Four 64-bit words for each mask."""
    return masks.view("<u8").reshape(len(masks), MASK_BYTES // 8)


def read_settings(folder: Path) -> Scenario:
    """A run's scenario, with no need of the files that it names."""
    return Scenario.model_validate(yaml.safe_load((folder / "scenario.yaml").read_bytes()))


class RunFolder:
    """A finished run's folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.manifest, self.metrics = (
                json.loads((folder / f"{n}.json").read_bytes()) for n in ("manifest", "metrics")
            )
        except (OSError, ValueError):
            problem = "not a finished run (no readable manifest.json and metrics.json)"
            raise InputError(f"{folder}: {problem}; give a run's folder, or one cell of a sweep") from None
        if self.manifest["format"] > FORMAT:
            raise InputError(
                f"{folder}: written in format {self.manifest['format']} by a later release; upgrade testbed"
            )

    def scenario(self) -> Document:
        written = open_scenario(self.folder / "scenario.yaml")
        if self.manifest["format"] == 1:  # when every peer group was a whole subnet
            for key, value in (("gossip.graph", "subnet"), ("gossip.neighbours", 256)):
                written = written.changed(key, value, Place("format 1", self.folder))
        return written

    def table(self, name: str, *conditions: pl.Expr) -> pl.DataFrame:
        """nodes, windows, scores, flows, alerts, classed, gossip or, after an emulated run, packets."""
        with self.scanning(name) as scan:
            return scan.filter(True, *conditions).collect()

    @contextmanager
    def scanning(self, name: str) -> Iterator[pl.LazyFrame]:
        """A table for a query that need not load it whole."""
        path = self.folder / name if name == "packets" else self.folder / f"{name}.parquet"
        try:
            files = sorted(path.iterdir()) if path.is_dir() else path
            yield pl.scan_parquet(files, glob=False)
        except (OSError, pl.exceptions.PolarsError) as error:
            raise InputError(f"{path}: missing or damaged ({error}); restore it, or repeat the run") from None

    def classed(self) -> np.ndarray | None:
        """The table of classed flows, which runs have kept since format 4."""
        return self.table("classed").to_numpy(order="c") if self.manifest["format"] > 3 else None

    def rows(self, name: str, dtype: np.dtype, *conditions: pl.Expr) -> np.ndarray:
        table = self.table(name, *conditions)
        rows = np.zeros(len(table), dtype)
        for column in dtype.names or ():
            rows[column] = table[column].to_numpy()
        return rows

    def grids(self, window: float) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, Truth]:
        """By agent and window: features, who was heard, decision times with gossip and without, and the truth."""
        table = self.table("windows")
        shape: Any = (table["host"].n_unique(), -1)
        heard = np.ascontiguousarray(table["heard"].to_numpy()).view(f"V{MASK_BYTES}").reshape(shape)
        features = table.select(FEATURES).to_numpy(order="c").reshape(*heard.shape, len(FEATURES))
        attacks = [Span(a["name"], a["start_s"], a["end_s"], a["agents"]) for a in self.manifest["attacks"]]
        cut_time = dict(self.manifest.get("cut_time", ()))  # before format 4, it did not count
        alone = "alone_s" if self.manifest["format"] > 2 else "decided_s"  # when every detector waited for gossip
        label, decided_s, alone_s = (table[name].to_numpy().reshape(shape) for name in ("label", "decided_s", alone))
        return features, heard, decided_s, alone_s, Truth(window, label, attacks, cut_time=cut_time)
