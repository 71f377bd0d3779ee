"""The columns of UNSW-NB15, raw or in its partitions, for studies that learn from the published features."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from notation import InputError
from traffic.readers.logs.cells import Cells, tidy
from traffic.readers.logs.formats import UNSW, UNSW_NAMES
from traffic.readers.logs.layout import plain
from traffic.readers.logs.rows import Block, blocks

PARTITION_FIX = "give UNSW_NB15_training-set.csv and UNSW_NB15_testing-set.csv as published"
_RAW_FIX = "give the 49 columns of raw UNSW-NB15, as in UNSW-NB15_1.csv to _4.csv"
_TEXT = {"srcip", "dstip", "proto", "state", "service", "attack_cat"}
_FRACTIONS = {"dur", "sload", "dload", "sjit", "djit", "sintpkt", "dintpkt", "tcprtt", "synack", "ackdat"}
_BLANK_IS_ZERO = {"ct_flw_http_mthd", "is_ftp_login", "ct_ftp_cmd"}


def raw_columns(paths: Sequence[Path]) -> pl.DataFrame:
    """Every row, in file order, under the 49 published names in lower case."""
    parts = [_clean(block) for path in paths for block in blocks(path, None, every_column=True)]
    if not sum(map(len, parts)):
        raise InputError(f"{', '.join(map(str, paths))}: no rows; {_RAW_FIX}")
    return pl.concat(parts)


def partition_columns(path: Path, amounts: Sequence[str], words: Sequence[str]) -> pl.DataFrame:
    """Those columns and `label`. A blank amount is null, and words are in lower case."""
    parts = []
    for block in blocks(path, None, every_column=True):
        if block.skipped["cut last line"]:
            raise InputError(f"{path}: the file is cut inside its last line; {PARTITION_FIX}")
        if block.layout.format is UNSW:
            _clean(block)  # damage is the more urgent news
            raise InputError(f"{path}: these are rows of the raw data set, whose columns differ; {PARTITION_FIX}")
        cells = _cells(block, [*amounts, *words, "label"], PARTITION_FIX)
        numbers = {name: cells.numbers(name) for name in (*amounts, "label")}
        cells.check("label", ~np.isin(numbers["label"], (0, 1)), f"not 0 or 1; {PARTITION_FIX}")
        for name in amounts:
            cells.check(name, numbers[name] < 0, f"not a number of 0 or more; {PARTITION_FIX}")
        text = pl.DataFrame({name: cells.text(name) for name in words}).fill_null("")
        text = text.select(pl.all().str.normalize("NFKC").str.strip_chars().str.to_lowercase())
        parts.append(pl.DataFrame(numbers, nan_to_null=True).hstack(text))
    if not sum(map(len, parts)):
        raise InputError(f"{path}: there are no records; {PARTITION_FIX}")
    return pl.concat(parts)


def _cells(block: Block, names: Sequence[str], fix: str) -> Cells:
    """With those columns as its fields, and without empty rows and repeated headers."""
    header, fields = [plain(name.partition("\0")[0]) for name in block.layout.names], {}
    for name in names:
        if header.count(plain(name)) != 1:
            found = f"this {block.layout.format.name} file has {header.count(plain(name)) or 'none'}"
            raise InputError(f'{block.path}: the study needs one column "{name}", and {found}; {fix}')
        fields[name] = block.layout.names[header.index(plain(name))]
    cells = Cells(replace(block, layout=replace(block.layout, fields=fields)), Counter())
    cells.skip({"": cells.blank() | (cells.each(lambda text: plain(text) == names[0], names[0]) == 1)})
    return cells


def _clean(block: Block) -> pl.DataFrame:
    cells = _cells(block, UNSW_NAMES, _RAW_FIX)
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
