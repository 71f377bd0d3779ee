"""The service that a run's servers gave, as tables and in words."""

from pathlib import Path
from typing import Any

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


def service_lines(metrics: dict[str, Any]) -> list[str]:
    lines = []
    if (service := metrics.get("service")) and service["requests"]:
        shares = [f"{service['served']:.1%} of {service['requests']:,} honest requests were served"]
        for key, when in (("served_under_attack", "under attack"), ("served_without_attack", "without")):
            if service["per_attack"] and service[key] is not None:
                shares.append(f"{service[key]:.1%} {when}")
        latency = "; median latency {p50:,.1f} ms".format(**service["latency_ms"]) if service["served"] else ""
        lines.append(f"Service: {', '.join(shares)}{latency}.")
        lines += _harm_lines(service["per_attack"])
    failed = {own["name"]: own["status"] for own in metrics.get("programs", ()) if own["status"]}
    return lines + [
        f"{name} ended with status {status}; its output is in programs/." for name, status in failed.items()
    ]


def _harm_lines(attacks: list[dict[str, Any]]) -> list[str]:
    if not (lost := sum(attack["lost"] for attack in attacks)):
        return []
    before = {
        name: [attack["lost_before_alert"][name] for attack in attacks] for name in attacks[0]["lost_before_alert"]
    }
    counts = [f"{name} {sum(own):,}" for name, own in before.items() if None not in own]
    return [f"Attacks cost {lost:,} requests" + (f"; before the first alert: {', '.join(counts)}." if counts else ".")]
