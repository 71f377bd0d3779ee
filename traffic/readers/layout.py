"""Recognising a flow log by its first lines: its format, its separator, and which column is which."""

import csv
import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from notation import InputError, suggest
from traffic.readers.formats import FORMATS, UNSW, UNSW_NAMES, Format

JSON = "json"
ADDRESS = re.compile(rb"\b\d{1,3}(\.\d{1,3}){3}\b|::|(\b[0-9a-fA-F]{1,4}:){7}")
_TITLE_LINES = 40  # how far down the header may be
# What replay cannot do without.
_PLACING = {
    "start": "times",
    "src": "addresses",
    "dst": "addresses",
    "proto": "protocols",
}
_LIKE_A_LABEL = re.compile(r"label|class$|attack|malicious|anomal|categor|tactic|^(target|type|tag|y)$")
_MAP_ADVICE = "for another CSV layout, give a column map (see docs/data.md)"


@dataclass(frozen=True)
class Layout:
    format: Format
    names: list[str]  # of the file's columns; of nested JSON keys, with dots
    fields: dict[str, str]  # field: column
    separator: str = ","  # or JSON
    skip: int = 0  # lines above the first row

    @property
    def lacks(self) -> str:
        """What keeps these flows from being replayed, if anything does."""
        return " or ".join(sorted({what for field, what in _PLACING.items() if field not in self.fields}))

    @property
    def unread_labels(self) -> list[str]:
        """Columns that may hold labels, in a file that is read as having none."""
        if "label" in self.fields or "category" in self.fields:
            return []
        unread = (name.partition("\0")[0] for name in self.names if "\0" in name)
        return [name for name in unread if _LIKE_A_LABEL.search(plain(name))]


def plain(name: str) -> str:
    """A column's name without what people vary: case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


def recognise(path: Path, head: bytes, given: Format | None) -> Layout:
    lines = [line.decode("utf-8-sig", "replace") for line in head.splitlines()[: _TITLE_LINES + 1]]
    if not head.strip():
        raise InputError(f"{path}: the file is empty; export or copy it again")
    if b"\0" in head[:64]:
        raise InputError(
            f"{path}: this is not UTF-8 text, pcap, pcapng, Parquet or gzip; unpack an archive, save a "
            "spreadsheet or UTF-16 text as CSV UTF-8, or print binary flows with `nfdump -o csv` or `ra -c ,`"
        )
    for number, line in enumerate(lines):
        if re.match(r'\s*\{\s*"', line):
            return _json_layout(path, head.decode("utf-8-sig", "replace").splitlines(), number, given)
        if re.match(r"\s*\[\s*(\{|$)", line):
            raise InputError(f"{path}: this is a JSON array; write one object a line, as `jq -c '.[]'` does")
    rows = [_split(line) for line in lines]
    formats = [given] if given else FORMATS
    header = max(range(len(rows)), key=lambda number: _best(rows[number][1], formats)[0])
    separator, names = rows[header]
    score = _best(names, formats)[0]
    raw = next((number for number, (_, cells) in enumerate(rows) if _is_raw_unsw(cells)), None)
    if score < 5 and raw is not None and len(rows[raw][1]) >= len(UNSW_NAMES) and not given:
        separator, cells = rows[raw]
        first = next(number for number, line in enumerate(lines) if ADDRESS.search(line.encode()))
        names = UNSW_NAMES + [""] * (len(cells) - len(UNSW_NAMES))
        return replace(_match(path, names, UNSW), separator=separator, skip=first)
    layout = _match(path, names, given)
    if raw is not None and layout.format.name == "unsw-nb15-partition":
        raise InputError(
            f"{path}:{raw + 1}: the rows do not match the header: they are raw UNSW-NB15 rows, with "
            f'addresses and ports, under the column names of the partition ("{rows[raw][1][0]}" is under '
            f'"{names[0][:40]}"); download the file as its authors published it'
        )
    return replace(layout, separator=separator, skip=header + 1)


def _match(path: Path, header: Sequence[str], given: Format | None) -> Layout:
    """The layout of a table with these column names."""
    score, found = _best(header, [given] if given else FORMATS)
    if score < 5 and not given:
        known = ", ".join(entry.name for entry in FORMATS)
        raise InputError(f"{path}: not a capture, and no header of a known flow log ({known}); {_MAP_ADVICE}")
    names = [name.strip() for name in header]
    keys = [plain(name) for name in names]
    fields = {}
    for entry, spellings in found.columns.items():
        field = entry.rstrip("?")
        key = next((key for key in map(plain, spellings.split("|")) if key in keys), None)
        if key is not None and keys.count(key) > 1:
            raise InputError(f'{path}: two columns are named "{names[keys.index(key)]}"; remove or rename one')
        if key is not None:
            fields[field] = names[keys.index(key)]
        elif given:
            advice = suggest(spellings, [name[:40] for name in names])
            raise InputError(f'{path}: the column map names "{spellings}", which is not in the header; {advice}')
        elif entry == field and field not in _PLACING:
            raise InputError(
                f'{path}: this looks like {found.name}, but has no column "{spellings.split("|")[0]}"; '
                f"export it with that column or, {_MAP_ADVICE}"
            )
    unique = [name if name in fields.values() else f"{name}\0{at}" for at, name in enumerate(names)]
    return Layout(found, unique, fields)


def _best(header: Sequence[str], formats: Sequence[Format]) -> tuple[int, Format]:
    """The format with most of its columns in the header, and how many those are."""
    keys = set(map(plain, header))
    scores = [
        sum(not keys.isdisjoint(map(plain, spellings.split("|"))) for spellings in entry.columns.values())
        if re.search(entry.header_mark, ",".join(header), re.IGNORECASE)
        else 0
        for entry in formats
    ]
    return max(scores), formats[scores.index(max(scores))]


def _split(line: str) -> tuple[str, list[str]]:
    line = line[:20_000]  # longer than any header, and within what the csv module takes
    separator = max("\t;|,", key=line.count)
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return separator, cells[1:] if cells[:1] == ["#fields"] else cells


def _is_raw_unsw(cells: list[str]) -> bool:
    """Address, port, address, port, protocol, state, and then some forty more."""
    return (
        len(cells) > 40
        and all(ADDRESS.fullmatch(cells[at].strip().encode()) for at in (0, 2))
        and cells[5].strip().isalpha()
    )


def _json_layout(path: Path, lines: list[str], first: int, given: Format | None) -> Layout:
    keys: dict[str, str] = {}
    marks = "|".join(entry.json_mark for entry in FORMATS if entry.json_mark)
    telling = (line for line in lines[first:] if re.search(marks, line, re.IGNORECASE))  # among other logs' lines
    for line in itertools.islice(telling, _TITLE_LINES):
        try:
            keys |= {plain(key): key for key in _keys(json.loads(line)) if re.fullmatch(r"[\w.]+", key)}
        except (ValueError, RecursionError):
            continue  # named with its line when the rows are read
    found = next((entry for entry in FORMATS if entry.json_mark and plain(entry.json_mark) in keys), None)
    if given or not found:
        problem = "a column map describes CSV, and this is JSON" if given else "unknown or broken JSON"
        raise InputError(f"{path}:{first + 1}: {problem}; Zeek's conn log and Suricata's eve log are read as is")
    # Records leave out what is unset, so a key may be absent from the first lines.
    usual = {entry.rstrip("?"): spellings.split("|")[0] for entry, spellings in found.columns.items()}
    fields = {field: keys.get(plain(name), name) for field, name in usual.items()}
    return Layout(found, list(fields.values()), fields, JSON, first)


def _keys(record: Any) -> list[str]:
    if not isinstance(record, dict):
        return []
    return [*record, *(f"{key}.{inner}" for key, value in record.items() for inner in _keys(value))]
