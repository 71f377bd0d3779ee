"""Users' flow logs and captures, read into the one flow table."""

from collections.abc import Sequence
from pathlib import Path

from traffic.flows import Recording
from traffic.readers.columns import ColumnMap


def read(paths: Sequence[Path], columns: ColumnMap | None = None) -> Recording:
    from traffic.readers.unsw import read_unsw

    return read_unsw(paths)
