"""Raw UNSW-NB15."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl

from notation import InputError
from traffic import flows as f

_AT = {"src": 0, "sport": 1, "dst": 2, "dport": 3, "proto": 4, "state": 5, "duration": 6, "bytes_out": 7}
_AT |= {"bytes_back": 8, "packets_out": 16, "packets_back": 17, "start": 28, "category": 47, "label": 48}


def read_unsw(paths: Sequence[Path]) -> f.Recording:
    try:
        rows = pl.concat(
            pl.read_csv(path, has_header=False, infer_schema=False).select(
                pl.nth(at).str.strip_chars().alias(name) for name, at in _AT.items()
            )
            for path in paths
        ).filter(pl.col("src").str.to_lowercase() != "srcip")
        skipped = {"not IP": int((rows["proto"] == "arp").sum())}
        rows = rows.filter(pl.col("proto") != "arp").sort(pl.col("start").cast(float), maintain_order=True)
        flows = np.zeros(len(rows), f.FLOW)
        for name in ("start", "duration", "bytes_out", "bytes_back", "packets_out", "packets_back"):
            flows[name] = rows[name].cast(float)
    except (OSError, pl.exceptions.PolarsError) as error:
        raise InputError(f"{paths[0]}: not a raw UNSW-NB15 file: {error}") from None
    epoch = float(flows["start"][0])
    flows["start"] -= epoch
    addresses = pl.concat([rows["src"], rows["dst"]]).unique().sort().to_list()
    flows["client"] = rows["src"].cast(pl.Enum(addresses)).to_physical()
    flows["target"] = flows["server"] = rows["dst"].cast(pl.Enum(addresses)).to_physical()
    for name in ("sport", "dport"):
        flows[name] = rows[name].cast(pl.UInt16, strict=False).fill_null(0)
    flows["proto"] = rows["proto"].replace_strict(
        {"tcp": f.TCP, "udp": f.UDP, "icmp": f.ICMP}, default=f.OTHER
    )
    states = {"CON": f.OPEN, "RST": f.RESET, "REQ": f.HALF_OPEN, "ACC": f.HALF_OPEN}
    flows["state"] = rows["state"].replace_strict(states, default=f.CLOSED) * (flows["proto"] == f.TCP)
    categories = rows["category"].drop_nulls().unique().sort().to_list()
    flows["attack"] = (rows["category"].cast(pl.Enum(categories)).to_physical() + 1).fill_null(0)
    return f.Recording("unsw-nb15", flows, addresses, epoch, categories, skipped)
