"""The official UNSW-NB15 training and test partitions: checked, identified and encoded."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from detector.federated.preprocessing import Floats, categories, magnitudes
from notation import InputError
from testbed.system.output_folder import sha256
from traffic.readers.logs.unsw import PARTITION_FIX, partition_columns

SHA256 = {
    "training": "bec7dd5ec88dc2a0ccc7a07879d338395ed7421750f675fd0339e07dfe0648fa",
    "test": "734fe6642edf758f7c94d7d9149426b49d202fe8e7bf0bef47392489c3c0a559",
}
ROWS = {"training": 175_341, "test": 82_332}

# Round figures for the smallest and largest amount that matters; never computed from the given files.
_RANGES = {
    "dur": (1e-6, 100),  # s
    "tcprtt synack ackdat": (1e-3, 1),  # s
    "sinpkt dinpkt sjit djit": (1e-3, 1e5),  # ms
    "spkts dpkts sloss dloss": (1, 1e3),  # packets
    "sbytes dbytes response_body_len": (40, 1e6),  # bytes
    "smean dmean": (40, 1500),  # bytes
    "rate": (1, 1e6),  # packets/s
    "sload dload": (1e3, 1e9),  # bits/s
    "sttl dttl": (255, 255),
    "ct_state_ttl": (6, 6),
    "ct_srv_src ct_srv_dst ct_dst_ltm ct_src_ltm": (1, 100),  # of the last 100 flows
    "ct_src_dport_ltm ct_dst_sport_ltm ct_dst_src_ltm": (1, 100),
}
AMOUNTS = {column: bounds for columns, bounds in _RANGES.items() for column in columns.split()}
FLAGS = ["swin", "dwin", "trans_depth", "ct_flw_http_mthd", "ct_ftp_cmd", "is_ftp_login", "is_sm_ips_ports"]
CATEGORIES = {
    "proto": ["tcp", "udp", "arp", "ospf"],
    "service": ["-", "dns", "http", "smtp", "ftp", "ftp-data", "ssh", "pop3"],
    "state": ["int", "fin", "con", "req"],
}
TTL = ["sttl", "dttl", "ct_state_ttl"]
INPUTS = [*AMOUNTS, *FLAGS, *CATEGORIES]  # all but id, the labels and the random TCP sequence numbers


@dataclass(frozen=True)
class Partition:
    path: Path
    sha256: str
    table: pl.DataFrame

    @property
    def labels(self) -> NDArray[np.bool_]:
        return self.table["label"].to_numpy() == 1

    @property
    def origin(self) -> str | None:
        """The partition that these rows come from, where that shows even after saving or sampling."""
        if (self.table["id"] > ROWS["test"]).any():
            return "training"
        return "test" if len(self.table) == ROWS["test"] else None

    @property
    def ttl(self) -> NDArray:
        """The source's, which alone tells most attacks of this data set."""
        return self.table["sttl"].fill_null(0).to_numpy()

    def is_published(self, role: str) -> bool:
        return self.sha256 == SHA256[role]

    def features(self, *, ttl: bool = True) -> Floats:
        amounts = [column for column in AMOUNTS if ttl or column not in TTL]
        unit, top = np.array([AMOUNTS[column] for column in amounts]).T
        parts = [magnitudes(self.table[amounts].to_numpy(), unit, top), self.table[FLAGS].to_numpy() > 0]
        parts += [categories(self.table[column].to_numpy(), known) for column, known in CATEGORIES.items()]
        return np.ascontiguousarray(np.hstack(parts), np.float32)


def read_pair(files: Sequence[Path]) -> tuple[Partition, Partition, bool]:
    """The training and the test partition, and whether they were given the other way round."""
    if len(files) != 2:
        raise InputError(f"this study takes two files, not {len(files)}; write --data TRAIN --data TEST")
    first, second = map(read, files)
    # Flows repeat in the published files, but not under the same id.
    shared = len(second.table.join(first.table, on=first.table.columns, how="semi", nulls_equal=True))
    if shared > 0.01 * min(len(first.table), len(second.table)):
        raise InputError(f"{second.path}: {shared:,} of these test rows are also in {first.path}; {PARTITION_FIX}")
    if first.origin != second.origin and (first.origin == "test" or second.origin == "training"):
        return second, first, True
    return first, second, False


def read(path: Path) -> Partition:
    table = partition_columns(path, ["id", *AMOUNTS, *FLAGS], list(CATEGORIES))
    if table["label"].n_unique() < 2:
        raise InputError(f"{path}: every record has the same label; the study needs benign and attack rows")
    return Partition(path, sha256(path), table)
