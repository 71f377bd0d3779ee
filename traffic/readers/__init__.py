"""Users' flow logs and captures, read into the one flow table.

A file's content decides how it is read. A log goes through `layout` (which of the `formats` is it?), `rows`
(blocks of text cells), `cells` (their values) and `reader` (flows). A capture goes through `frames` (packets)
and `reader` (flows). Polars and numba are imported only once a file needs them.
"""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from notation import InputError
from traffic.flows import Recording
from traffic.readers.columns import ColumnMap, LabelRule
from traffic.readers.recording import WHOLE, Span, require_flows
from traffic.readers.source import TooLarge, are_captures

if TYPE_CHECKING:
    from traffic.readers.logs.reader import Watcher

Labels = Path | str | Sequence[LabelRule | dict[str, Any]]


def read(
    paths: Sequence[Path],
    columns: ColumnMap | None = None,
    *,
    packets: bool = False,
    labels: Labels | None = None,
    begin: float = 0.0,
    end: float | None = None,
) -> Recording:
    """The flows of files in one format.

    With `packets` they are fit to be sent: a capture keeps its packets, and one-way records join their replies.
    `labels` is a schedule, or a file with one or with a label for each packet. `begin` and `end` are seconds from
    the files' first flow, which stays at time 0; a capture that keeps its packets may hold more than that range.
    """
    recording = scan(paths, columns, packets, labels, Span(begin, math.inf if end is None else end))
    require_flows(paths, recording)
    return recording


def scan(
    paths: Sequence[Path],
    columns: ColumnMap | None,
    packets: bool,
    labels: Labels | None,
    span: Span,
    watch: "Watcher | None" = None,
) -> Recording:
    """As `read`, but the recording may be empty and, with `watch`, may lack what a replay needs."""
    rules, packet_labels = _sort_labels(labels)
    if are_captures(paths):
        from traffic.readers.captures.reader import read_captures

        read_files = partial(read_captures, paths, packets, packet_labels)
    elif packet_labels:
        raise InputError(
            f"{packet_labels}: this is no schedule, and one label for each packet fits only a capture; for a flow "
            "log, write a schedule with the columns name, src, dst, start and end"
        )
    else:
        from traffic.readers.logs.reader import read_logs

        read_files = partial(read_logs, paths, packets, columns, watch)
    recording = None
    try:
        recording = read_files(span)
    except TooLarge:
        if span == WHOLE:
            raise
    if recording is None:  # this way is slower, but holds nothing from outside the range
        recording = read_files(span, sifting=True)
    if rules is None or not len(recording.flows):
        return recording
    if "times" in recording.lacks or "addresses" in recording.lacks:
        raise InputError(f"{paths[0]}: the file has no {recording.lacks}, so a schedule cannot label it")
    from traffic.readers.labels import apply_schedule

    return apply_schedule(recording, rules)


def _sort_labels(labels: Labels | None) -> tuple[list[LabelRule] | None, Path | None]:
    """A schedule, or else a file with one label for each packet."""
    if labels is None:
        return None, None
    if not isinstance(labels, Path | str):
        return [LabelRule.model_validate(rule) for rule in labels], None
    from traffic.readers.labels import is_schedule, read_schedule

    return (read_schedule(Path(labels)), None) if is_schedule(Path(labels)) else (None, Path(labels))
