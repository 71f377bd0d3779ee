"""Parquet to CSV, in a process of its own: on damaged Parquet, Polars may abort rather than raise."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from notation import InputError
from traffic.readers import source as limits
from traffic.readers.source import Source, check_limit

MAGIC = b"PAR1"
_TIMEOUT_S = 300
_SIFTED = 10  # times the limit on rows that are unpacked, where only a time range is kept
_CONVERT = r"""
import sys
import polars as pl
import polars.selectors as cs

table = pl.scan_parquet(sys.stdin.buffer.read()).select(~cs.nested() - cs.binary() - cs.duration())
count = table.select(pl.len()).collect().item()
print(count, flush=True)
if count <= int(sys.argv[2]):
    table.with_columns(cs.string().str.replace_all(r"[\r\n]", " ")).sink_csv(sys.argv[1])
"""


@contextmanager
def as_csv(source: Source, sifting: bool) -> Iterator[Source]:
    check_limit(source.path, "bytes of Parquet", limits.MAX_PARQUET, source.size, fix="split it, or save it as CSV")
    most = limits.MAX_FLOWS * (_SIFTED if sifting else 1)
    data = source.stream.read(limits.MAX_PARQUET)
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "flows.csv")
        command = [sys.executable, "-P", "-c", _CONVERT, str(table), str(most)]
        try:
            count = subprocess.run(command, input=data, capture_output=True, timeout=_TIMEOUT_S, check=True).stdout
        except subprocess.SubprocessError:
            raise InputError(
                f"{source.path}: the Parquet data is damaged or cut, or there is no room to unpack it in "
                f"{tempfile.gettempdir()}; copy the file again, or make room"
            ) from None
        check_limit(source.path, "rows", limits.MAX_FLOWS * _SIFTED, int(count), fix="split it, or save it as CSV")
        check_limit(source.path, "rows", most, int(count))
        with table.open("rb") as text:
            yield Source(source.path, text, text, table.stat().st_size)
