"""Raw UNSW-NB15 files: identified by hash, and summarised for each destination address and window."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from detector.interface import Episode
from notation import InputError
from testbed.system import output_folder
from traffic.readers.logs.unsw import raw_columns

SHA256 = {
    "7d851bbeabd27894ce39c8e78835c73341fc946652fb7743b9eff193b55eb511",
    "6130ad02873cc6069ae695cf2844f2e8c2e9a9a1b7532dd82ab8f202757cacf8",
    "ae990a96c3dfcd425ce2801aadb1727a34d5e0ae6d8215dbcdae60dedfaef640",
    "cdf563692d51d405541dd659ddcdad9fa01f001f05fe9fc4b67f00ca12fbc96a",
}
WINDOW_S = 3
FEWEST_WINDOWS, MOST_HOSTS, MOST_ROWS = 100, 250, 5_000_000  # a row is one window of one host
BUSY = {f"149.171.126.{10 + host}": f"149.171.126.{host}" for host in range(10)}  # victim: server
FIX = "give the raw files UNSW-NB15_1.csv to _4.csv, or an unbroken stretch of them"

# TTLs and round-trip times name the attackers' path, and the ct_ counters come from addresses: none is read.
_TOTALS = ["dur", "spkts", "dpkts", "sbytes", "dbytes"]
_AMOUNTS = [*_TOTALS, "smeansz", "dmeansz"]
_PROTOCOLS = ["tcp", "udp", "icmp"]
PUBLISHED = {  # the first counts flows
    "flows": pl.len().log1p(),
    **{f"{name}_sum": pl.col(name).sum().log1p() for name in _TOTALS},
    **{f"{name}_mean": pl.col(name).mean().log1p() for name in _TOTALS},
    **{name: (pl.col("proto") == name).mean() for name in _PROTOCOLS},
    "other": (~pl.col("proto").is_in(_PROTOCOLS)).mean(),
}
WIDE = PUBLISHED | {
    **{f"{name}_min": pl.col(name).log1p().min() for name in _AMOUNTS},
    **{f"{name}_max": pl.col(name).log1p().max() for name in _AMOUNTS},
    **{f"{name}_spread": pl.col(name).log1p().std(ddof=0) for name in _AMOUNTS},
    "ports": pl.col("dsport").n_unique().log1p(),
    "low_ports": (pl.col("dsport") < 1024).mean(),
    **{  # how many flows have each power of two of bytes
        f"{name}_{power}": (pl.col(name).clip(2**5, 2**18).is_between(2**power, 2 ** (power + 1) - 1)).sum().log1p()
        for name in ("sbytes", "dbytes")
        for power in range(5, 19)
    },
}


def read(paths: Sequence[Path]) -> tuple[pl.DataFrame, list[dict[str, Any]]]:
    """The flows of all the files, and a description of each file."""
    parts, files = [], list[dict[str, Any]]()
    for path in paths:  # one at a time, since all 49 columns of them all would take gigabytes
        part = raw_columns([path]).select("dstip", "dsport", "proto", "ltime", "label", *_AMOUNTS)
        sha256 = output_folder.sha256(path)
        if twin := next((file["file"] for file in files if file["sha256"] == sha256), None):
            raise InputError(f"{path}: the same bytes as {twin}; give each file once")
        if part.select(pl.any_horizontal(pl.col(_AMOUNTS) < 0).any()).item():
            raise InputError(f"{path}: a flow has a negative duration or size; {FIX}")
        parts.append(part)
        files.append({"file": path.name, "flows": len(part), "published": sha256 in SHA256, "sha256": sha256})
    return pl.concat(parts), files


def summarise(flows: pl.DataFrame, where: str) -> Episode:
    """WIDE features. A flow counts when it ends, which is when its record exists.

    Windows in which no flow ends anywhere are left out, as is the month between the two recorded days.
    """
    names = sorted(flows["dstip"].unique(), key=lambda name: [(len(part), part) for part in name.split(".")])
    number = pl.col("ltime") // WINDOW_S
    length = flows.select(number.n_unique()).item()
    if length < FEWEST_WINDOWS or len(names) > MOST_HOSTS or len(names) * length > MOST_ROWS:
        raise InputError(
            f"{where}: {len(names):,} destinations over {length:,} windows of {WINDOW_S} s, but the study takes "
            f"at least {FEWEST_WINDOWS} windows, and at most {MOST_HOSTS} hosts and {MOST_ROWS:,} host-windows; {FIX}"
        )
    host = pl.col("dstip").replace_strict(names, range(len(names)))
    rows = flows.group_by(host=host, window=number.rank("dense") - 1).agg(pl.col("label").max(), **WIDE)
    at = rows["host"].to_numpy(), rows["window"].to_numpy()
    windows, label = np.zeros((len(names), length, len(WIDE)), np.float32), np.zeros((len(names), length), np.int8)
    windows[at], label[at] = (
        rows.select(pl.col(list(WIDE)).cast(pl.Float32)).to_numpy(),
        rows["label"].to_numpy() > 0,
    )
    subnet = np.unique([name.rpartition(".")[0] for name in names], return_inverse=True)[1]
    return Episode(names, subnet, windows, label)


def busy_victims(flows: pl.DataFrame) -> pl.DataFrame:
    return flows.with_columns(pl.col("dstip").replace(BUSY))


def narrow(grid: Episode) -> Episode:
    return replace(grid, windows=grid.windows[..., : len(PUBLISHED)])


def cut(grid: Episode, start: int, end: int) -> Episode:
    return replace(grid, windows=grid.windows[:, start:end], label=grid.label[:, start:end])
