"""Users' flow logs and captures, read into the one flow table.

A file's content decides how it is read. A log goes through `layout` (which of the `formats` is it?), `rows`
(blocks of text cells), `cells` (their values) and `logs` (flows). A capture goes through `frames` (packets)
and `captures` (flows). Polars and numba are imported only once a file needs them.
"""

from collections.abc import Sequence
from pathlib import Path

from traffic.flows import Recording
from traffic.readers.columns import ColumnMap
from traffic.readers.recording import require_flows
from traffic.readers.source import are_captures


def read(paths: Sequence[Path], columns: ColumnMap | None = None, *, packets: bool = False) -> Recording:
    """The flows of files in one format.

    With `packets` they are fit to be sent: a capture keeps its packets, and one-way records join their replies.
    """
    if are_captures(paths):
        from traffic.readers.captures import read_captures

        recording = read_captures(paths, packets)
    else:
        from traffic.readers.logs import Log

        recording = Log(columns).read(paths, join=packets)
    require_flows(paths, recording)
    return recording
