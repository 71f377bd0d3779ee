"""What a run's response did, as tables and in words."""

from pathlib import Path
from typing import Any, get_type_hints

import numpy as np
import polars as pl

from testbed.metrics.response import Taken


def save_response(folder: Path, taken: list[Taken], orders: np.ndarray) -> None:
    pl.DataFrame(taken, get_type_hints(Taken), orient="row").write_parquet(folder / "actions.parquet")
    pl.DataFrame(orders).write_parquet(folder / "orders.parquet")


def response_lines(metrics: dict[str, Any]) -> list[str]:
    if not (response := metrics.get("response")):
        return []
    shares = [f"{action} {own['share']:.1%}" for action, own in response["actions"].items() if own["times"]]
    if not shares:
        return [f"The response ({response['by']}) took no action."]
    return [f"The response ({response['by']}) was on for this share of the hosts' time: {', '.join(shares)}."]
