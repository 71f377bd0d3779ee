"""The service that a run's servers gave, as tables and in words."""

from pathlib import Path

import numpy as np
import polars as pl

from testbed.metrics.service import Service
from traffic.servers.requests import OUTCOMES


def save_service(folder: Path, service: Service, window: float, windows: int) -> None:
    requests = pl.DataFrame(
        {
            "flow": np.ascontiguousarray(service.flow),
            "start_s": service.start,
            "counted": service.counted,
            "outcome": pl.Series(OUTCOMES).gather(service.outcome),
            "latency_s": service.latency,
        },
        nan_to_null=True,
    )
    requests.write_parquet(folder / "requests.parquet")
    latency = pl.col("latency_s") * 1e3
    by_window = (
        requests.filter("counted")
        .group_by(window=(pl.col("start_s") // window).cast(pl.Int64))
        .agg(
            requests=pl.len(),
            served=latency.count(),
            latency_p50_ms=latency.median(),
            latency_p95_ms=latency.quantile(0.95, "linear"),
        )
    )
    every = pl.DataFrame({"window": np.arange(windows), "start_s": np.arange(windows) * window})
    table = every.join(by_window, "window", "left", maintain_order="left")
    table.with_columns(pl.col("requests", "served").fill_null(0)).write_parquet(folder / "service.parquet")


def save_outputs(folder: Path, outputs: dict[str, np.ndarray]) -> None:
    for name, content in outputs.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content.data)
