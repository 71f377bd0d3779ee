"""Files of an outside detector's alerts: a table, or lines of JSON such as Suricata's EVE or Zeek's notices."""

import json
import math
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from notation import InputError
from traffic.readers.logs.cells import Cells, tidy
from traffic.readers.logs.formats import Format
from traffic.readers.logs.rows import blocks, whole_lines
from traffic.readers.source import opened

_NAMES = {
    "start": "time_s|time|ts|timestamp|seconds",
    "host?": "host|sensor",
    "dst?": "dest_ip|dst|dst_ip|dst_addr|id.resp_h|destination",
    "src?": "src_ip|src|src_addr|id.orig_h|source",
    "reason?": "reason|signature|msg|message|note",
}
_TABLE = Format("list of alerts", _NAMES, time_unit="s")
_PLACES = ("host", "dst", "src")


class Reported(NamedTuple):
    line: int
    time: float  # Unix
    places: list[str]  # the names and addresses that it gives: of its host, its destination and its source
    reason: str


def read_alerts(path: Path) -> list[Reported]:
    """An empty file is that of a detector which never alerted."""
    with opened(path) as source:
        head = source.stream.read(4096).decode("utf-8-sig", "replace").strip()
    if not head:
        return []
    return list(_from_json(path) if re.search(r"^\s*\{", head, re.MULTILINE) else _from_table(path))


def _from_table(path: Path) -> Iterator[Reported]:
    for block in blocks(path, _TABLE, every_column=False):
        if lost := +block.skipped:
            raise InputError(f"{path}: a line has too few cells ({next(iter(lost))}); give it all, even if empty")
        cells = Cells(block, block.skipped)
        cells.skip({"": cells.blank()})
        times = cells.times("start", cells.date_spelling("start"))
        cells.check("start", np.isnan(times), "not a time; fill it in, or remove the line")
        texts = [map(tidy, cells.text(field)) for field in (*_PLACES, "reason")]
        for line, time, *places, reason in zip(cells.lines.tolist(), times.tolist(), *texts, strict=True):
            yield Reported(line, time, [place for place in places if place], reason)


def _from_json(path: Path) -> Iterator[Reported]:
    with opened(path) as source:
        lines = (line for text in whole_lines(source, b"") for line in text.splitlines())
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                record = dict(json.loads(line.decode("utf-8-sig", "replace")))
            except (ValueError, TypeError, RecursionError):
                raise InputError(f"{path}:{number}: the line is not a JSON object; mend or remove it") from None
            if isinstance(record.get("alert"), dict):
                record |= record["alert"]
            elif tidy(str(record.get("event_type", "alert"))).lower() != "alert":  # EVE logs flows and more too
                continue
            places = [str(place) for field in _PLACES if (place := _field(record, f"{field}?"))]
            time = _seconds(_field(record, "start"), f"{path}:{number}")
            yield Reported(number, time, places, str(_field(record, "reason?") or ""))


def _field(record: dict[str, Any], field: str) -> Any:
    return next((record[name] for name in _NAMES[field].split("|") if name in record), None)


def _seconds(value: Any, where: str) -> float:
    try:
        if math.isfinite(seconds := float(value)):
            return seconds
    except (TypeError, ValueError):
        pass
    try:
        moment = datetime.fromisoformat(value)
    except (TypeError, ValueError):
        raise InputError(f"{where}: there is no readable time; give `time` in seconds, or an ISO date") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
