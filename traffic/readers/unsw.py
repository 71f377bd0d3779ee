"""All 49 columns of raw UNSW-NB15, for studies that learn from the published features."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from notation import InputError
from traffic.readers.cells import Cells, tidy
from traffic.readers.formats import UNSW, UNSW_NAMES
from traffic.readers.layout import plain
from traffic.readers.rows import Block, blocks

_TEXT = {"srcip", "dstip", "proto", "state", "service", "attack_cat"}
_FRACTIONS = {"dur", "sload", "dload", "sjit", "djit", "sintpkt", "dintpkt", "tcprtt", "synack", "ackdat"}
_BLANK_IS_ZERO = {"ct_flw_http_mthd", "is_ftp_login", "ct_ftp_cmd"}


def read_columns(paths: Sequence[Path]) -> pl.DataFrame:
    parts = [_clean(block) for path in paths for block in blocks(path, None, every_column=True)]
    if not sum(map(len, parts)):
        raise InputError(f"{', '.join(map(str, paths))}: no rows; give the raw files UNSW-NB15_1.csv to _4.csv")
    return pl.concat(parts)


def _clean(block: Block) -> pl.DataFrame:
    found = {plain(name.partition("\0")[0]): name for name in block.layout.names}
    if block.layout.format is not UNSW or any(plain(name) not in found for name in UNSW_NAMES):
        raise InputError(f"{block.path}: not the 49 columns of raw UNSW-NB15; give UNSW-NB15_1.csv to _4.csv")
    layout = replace(block.layout, fields={name: found[plain(name)] for name in UNSW_NAMES})
    cells = Cells(replace(block, layout=layout), Counter())
    cells.skip({"": cells.blank() | (cells.each(lambda text: plain(text) == "srcip", "srcip") == 1)})
    return pl.DataFrame([_column(cells, name).alias(name) for name in UNSW_NAMES])


def _column(cells: Cells, name: str) -> pl.Series:
    if name == "attack_cat":
        text = cells.text(name).fill_null("")
        names = {cell: UNSW.relabel("", tidy(cell))[1] or "Normal" for cell in text.unique()}
        return text.replace(names)
    if name in _TEXT:
        return cells.text(name).fill_null("").str.strip_chars()
    if name in ("sport", "dsport"):
        return pl.Series(cells.ports(name, np.zeros(len(cells), bool)), dtype=pl.Int64)
    values = cells.numbers(name) if name in _FRACTIONS else cells.counts(name, 2**53)
    if name not in _BLANK_IS_ZERO:
        cells.check(name, np.isnan(values), "empty; mend or remove the line")
    return pl.Series(np.nan_to_num(values)).cast(pl.Float64 if name in _FRACTIONS else pl.Int64)
