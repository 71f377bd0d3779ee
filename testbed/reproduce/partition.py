"""The official UNSW-NB15 training and test partitions: checked, identified and encoded."""

import csv
import hashlib
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from detector.federated.preprocessing import Floats, categories, magnitudes
from notation import InputError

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
_FIX = "give UNSW_NB15_training-set.csv and UNSW_NB15_testing-set.csv as published"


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
        raise InputError(f"{second.path}: {shared:,} of these test rows are also in {first.path}; {_FIX}")
    if first.origin != second.origin and (first.origin == "test" or second.origin == "training"):
        return second, first, True
    return first, second, False


def read(path: Path) -> Partition:
    try:
        content = path.read_bytes()
        reader = csv.reader(io.StringIO(content.decode("utf-8-sig"), newline=""))
        rows = {line: row for line, row in enumerate(reader, 1) if "".join(row).strip()}
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; {_FIX}") from None
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path}: not CSV text in UTF-8 ({error}); {_FIX}") from None
    if len(rows) < 2:
        raise InputError(f"{path}: there are no records; {_FIX}")
    header = _header(path, rows)
    lines = list(rows)[1:]
    if line := next((line for line in lines if len(rows[line]) != len(header)), None):
        raise InputError(f"{path}:{line}: {len(rows[line])} cells under {len(header)} column names; {_FIX}")
    columns = []
    for name in ["id", *INPUTS, "label"]:
        place = header.index(name)
        cells = pl.Series(name, [rows[line][place] for line in lines]).str.strip_chars()
        columns.append(cells.str.to_lowercase() if name in CATEGORIES else _numbers(path, lines, cells))
    table = pl.DataFrame(columns)
    if table["label"].n_unique() < 2:
        raise InputError(f"{path}: every record has the same label; the study needs benign and attack rows")
    return Partition(path, hashlib.sha256(content).hexdigest(), table)


def _header(path: Path, rows: dict[int, list[str]]) -> list[str]:
    (line, names), (next_line, record), *_ = rows.items()
    header = [name.strip().lower() for name in names]
    missing = [name for name in ["id", *INPUTS, "label"] if header.count(name) != 1]
    if missing and (ruined := re.search(r"(?<![\d.])\d{1,3}(\.\d{3}){2}(?![\d.])", ",".join(names))):
        raise InputError(
            f'{path}:{line}: "{ruined[0]}" is not a number: a spreadsheet took decimal points for thousands '
            f"separators, and the values are lost; {_FIX}"
        )
    if re.fullmatch(r"\d+(\.\d+){3}", record[0]):
        where = "" if missing else " under the partition's header"
        raise InputError(
            f"{path}:{next_line}: rows of the raw data set{where} (this one starts with the address "
            f"{record[0]}), whose columns differ; {_FIX}"
        )
    if missing:
        raise InputError(
            f'{path}:{line}: the comma-separated header must name "{missing[0]}" exactly once, but the file '
            f"starts with {','.join(names)[:30]!r}; {_FIX}"
        )
    return header


def _numbers(path: Path, lines: list[int], cells: pl.Series) -> pl.Series:
    """Blank inputs stay null, to be imputed; anything else that is no amount is refused."""
    numbers = cells.cast(pl.Float64, strict=False)
    if cells.name == "label":
        good, wanted = numbers.is_in([0.0, 1.0]), "0 or 1"
    else:
        good, wanted = (numbers.is_finite() & (numbers >= 0)) | (cells == ""), "a number of 0 or more"
    if len(bad := (~good.fill_null(False)).arg_true()):
        raise InputError(f'{path}:{lines[bad[0]]}: {cells.name} is "{cells[bad[0]]}", not {wanted}; {_FIX}')
    return numbers
