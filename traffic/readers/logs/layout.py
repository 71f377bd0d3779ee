"""Recognising a flow log by its first lines: its format, its separator, and which column is which."""

import csv
import functools
import itertools
import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from notation import InputError, suggest
from traffic.readers.logs import access
from traffic.readers.logs.formats import ACCESS_LOG, FORMATS, PROFILE, SCHEDULE, UNSW, Format
from traffic.readers.logs.hosts import host

JSON, REQUESTS = "json", "requests"  # in a separator's place
ADDRESS = re.compile(rb"\b\d{1,3}(\.\d{1,3}){3}\b|::|(\b[0-9a-fA-F]{1,4}:){7}")
Rows = list[tuple[str, list[str]]]  # each line's separator and cells
_LONGEST = 20_000  # bytes of a line that are looked at: more than any header, and what the csv module takes
_TITLE_LINES = 40  # how far down the header may be
# What replay cannot do without.
_PLACING = {"start": "times", "src": "addresses", "dst": "addresses", "proto": "protocols"}
# Fields that can be worked out from others.
_SUBSTITUTES = {"start": {"end", "duration"}, "duration": {"start", "end"}, "bytes_back": {"bytes_total"}}
_SUBSTITUTES |= {"packets_out": {"packets_total"}, "packets_back": {"packets_total"}}
_LIKE_A_LABEL = re.compile(r"label|class$|attack|malicious|anomal|category$|tactic|^(target|type|tag|y|column\d+)$")
_SURE = 8  # columns of a format that a file must have, to be refused under that format's name
_NOT_FLOWS = {  # by the plain names in a header
    r"\bframe(time|len|number)|\bipsrc\b|\btime source destination protocol length\b": "packets",
    r"\btotsum\b.*\btotsize\b": "averages over several packets, as in CICIoT2023",
}


@dataclass(frozen=True)
class Layout:
    format: Format
    names: list[str]  # of the file's columns; of nested JSON keys, with dots
    fields: dict[str, str]  # field: column
    separator: str = ","  # or JSON, or REQUESTS
    skip: int = 0  # lines above the first row
    unread: Sequence[str] = ()  # columns that are no field

    @property
    def lacks(self) -> str:
        """What keeps these flows from being replayed, if anything does."""
        return " or ".join(sorted({what for field, what in _PLACING.items() if not _has(self.fields, field)}))

    def time_fix(self, key: str) -> str:
        """What to do about times that cannot be read; `key` is the column map's for them."""
        if self.format.advice:
            return self.format.advice
        mappable = self.separator not in (JSON, REQUESTS) and self.format not in (SCHEDULE, PROFILE)
        return "write times as 2018-12-01 09:17:11" + (f", or give a column map with {key}" if mappable else "")

    @property
    def label_note(self) -> str | None:
        """On columns that may hold labels, in a file that is read as having none."""
        likely = [name for name in self.unread if _LIKE_A_LABEL.search(plain(name))]
        if not likely or "label" in self.fields or "category" in self.fields:
            return None
        names = " or ".join(f'"{name[:40]}"' for name in likely[:5])
        fix = 'name it "label" in a header' if self.format in FORMATS else "name it as `label` in the column map"
        return f"No labels were read. If {names} holds them, {fix}."


@functools.lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """A column's name without what people vary: case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


def recognise(path: Path, head: bytes, given: Format | None) -> Layout:
    lines = _first_lines(path, head)
    for number, line in enumerate(lines):
        if re.match(r'\s*\{\s*"', line):
            return _json_layout(path, head.decode("utf-8-sig", "replace").splitlines(), number, given)
        if re.match(r"\s*\[\s*(\{|$)", line):
            raise InputError(f"{path}: this is a JSON array; write one object a line, as `jq -c '.[]'` does")
        if not given and re.match(access.LINE, line):
            return Layout(ACCESS_LOG, list(ACCESS_LOG.columns), dict(ACCESS_LOG.columns), REQUESTS, number)
    rows = [_split(line) for line in lines]
    if given and given.numbered:
        return _numbered(path, rows, given)
    formats = [given] if given else FORMATS
    # Of two lines with as many names, one that only spaces divide is the title.
    header = max(range(len(rows)), key=lambda number: (_best(rows[number][1], formats)[0], rows[number][0] != " "))
    if not given and not _fits(rows[header][1]):
        return _without_header(path, rows)
    separator, names = rows[header]
    layout = _match(path, names, given or _best(names, formats)[1], bool(given))
    below = [cells for _, cells in rows[header + 1 :]]
    if layout.format is not SCHEDULE and "src" not in layout.fields and any(map(_has_addresses, below)):
        raw = next((number for number, (_, cells) in enumerate(rows) if _is_row_of(UNSW, cells)), None)
        if raw is None:
            _refuse_unknown(path, rows)  # it shares some names with a format, but not those of its addresses
        raise InputError(
            f"{path}:{raw + 1}: the rows do not match the header: they are raw UNSW-NB15 rows, with "
            f'addresses and ports, under the column names of the partition ("{rows[raw][1][0]}" is under '
            f'"{names[0][:40]}"); download the file as its authors published it'
        )
    return replace(layout, separator=separator, skip=header + 1)


def columns_found(path: Path, head: bytes, entry: Format) -> int:
    """The most of a format's columns that one of the first lines names."""
    return max(len(_fields(_split(line)[1], entry)) for line in _first_lines(path, head))


def _first_lines(path: Path, head: bytes) -> list[str]:
    if not head.strip():
        raise InputError(f"{path}: the file is empty; export or copy it again")
    if b"\0" in head[:64]:
        raise InputError(
            f"{path}: this is not UTF-8 text, pcap, pcapng, Parquet or gzip; unpack an archive, save a "
            "spreadsheet or UTF-16 text as CSV UTF-8, or print binary flows with `nfdump -o csv` or `ra -c ,`"
        )
    return [line[:_LONGEST].decode("utf-8-sig", "replace") for line in head.splitlines()[: _TITLE_LINES + 1]]


def _without_header(path: Path, rows: Rows) -> Layout:
    for (separator, cells), entry in itertools.product(rows, FORMATS):
        if _is_row_of(entry, cells) and len(cells) >= len(entry.names):
            names = [*entry.names, *(cells[at] and f"column {at + 1}" for at in range(len(entry.names), len(cells)))]
            first = next(at for at, (_, row) in enumerate(rows) if _has_addresses(row) or _is_row_of(entry, row))
            return replace(_match(path, names, entry, False), separator=separator, skip=first)
    _refuse_unknown(path, rows)


def _numbered(path: Path, rows: Rows, given: Format) -> Layout:
    """The table starts at the first line that is as wide as most are."""
    ((separator, width), _), *_ = Counter(
        (separator, len(cells)) for separator, cells in rows if any(cells)
    ).most_common()
    first = next(number for number, (_, cells) in enumerate(rows) if len(cells) == width and any(cells))
    if wrong := [name for name in given.columns.values() if not (name.isdecimal() and 1 <= int(name) <= width)]:
        raise InputError(f'{path}: the column map names "{wrong[0]}"; with no header, give numbers from 1 to {width}')
    layout = _match(path, [str(number) for number in range(1, width + 1)], given, True)
    return replace(layout, separator=separator, skip=first)


def _refuse_unknown(path: Path, rows: Rows) -> NoReturn:
    """A column map is advised only for a table that could hold flows."""
    headers = "\n".join(" ".join(map(plain, cells)) for _, cells in rows)
    if what := next((what for mark, what in _NOT_FLOWS.items() if re.search(mark, headers)), None):
        raise InputError(f"{path}: the rows are not flows but {what}; give the capture that they were made from")
    wide = [cells for _, cells in rows if len(cells) >= 6]  # a time, two addresses, a protocol and two counts
    if any(map(_has_addresses, wide)) or (wide and len(re.findall(r"(ip|addr|address|src|dst)\b", headers)) > 1):
        advice = "give a column map" + (" with `header: false`" if _has_addresses(wide[0]) else "")
    else:
        advice = "flows need times, two addresses, a protocol and counts, which it lacks; give raw flows or a capture"
    raise InputError(f"{path}: not a capture, and no header of a known flow log; {advice} (see docs/data.md)")


def _match(path: Path, header: Sequence[str], found: Format, given: bool) -> Layout:
    """The layout of a table with these column names."""
    names, fields = [name.strip() for name in header], _fields(header, found)
    keys = [plain(name) for name in names]
    if twice := [name for name in fields.values() if keys.count(plain(name)) > 1]:
        raise InputError(f'{path}: two columns are named "{twice[0]}"; remove or rename one')
    if given and (
        absent := [name for field, name in found.columns.items() if field not in fields and "?" not in field]
    ):
        if found is PROFILE:
            raise InputError(f'{path}: a profile needs a header with columns such as "time" and "count"; add one')
        numbers = "for a file with none, add `header: false`"
        advice = numbers if absent[0].isdecimal() else suggest(absent[0], [name[:40] for name in names])
        raise InputError(f'{path}: the column map names "{absent[0]}", which is not in the header; {advice}')
    if missing := _missing(fields, found):
        usual = _usual_names(found)
        absent = [f'"{usual[field]}"' for field in missing]
        advice = found.advice or "write the file again with all its columns, or give a column map (see docs/data.md)"
        raise InputError(f"{path}: this {found.name} file has no column {' or '.join(absent)}; {advice}")
    unique = [name if name in fields.values() else f"{name}\0{at}" for at, name in enumerate(names)]
    return Layout(found, unique, fields, unread=[name for name in names if name not in fields.values()])


def _fields(header: Sequence[str], entry: Format) -> dict[str, str]:
    """The format's fields that the header has, and their columns."""
    names, fields = {plain(name): name.strip() for name in reversed(header)}, {}
    for field, spellings in entry.columns.items():
        if found := [names[key] for key in map(plain, spellings.split("|")) if key in names]:
            fields[field.rstrip("?")] = found[0]
    return fields


def _usual_names(entry: Format) -> dict[str, str]:
    return {field.rstrip("?"): spellings.split("|")[0] for field, spellings in entry.columns.items()}


def _has(fields: dict[str, str], field: str) -> bool:
    return field in fields or _SUBSTITUTES.get(field, {field}) <= fields.keys()


def _missing(fields: dict[str, str], entry: Format) -> list[str]:
    """Fields without which a file cannot even be counted."""
    needed = [field for field in entry.columns if "?" not in field and field not in _PLACING]
    if fields.keys() & {"packets_back", "bytes_back"}:
        needed += [field for field in ("packets_back", "bytes_back") if f"{field}?" in entry.columns]
    return [field for field in needed if not _has(fields, field)]


def _best(header: Sequence[str], formats: Sequence[Format]) -> tuple[int, Format]:
    """The format with most of its columns in the header, and how many those are. Of equals, the most complete."""

    def rank(entry: Format) -> tuple[int, int]:
        fields = _fields(header, entry)
        marked = len(fields) > 1 and re.search(entry.header_mark, ",".join(header), re.IGNORECASE)
        return len(fields) if marked else 0, -len(_missing(fields, entry))

    best = max(formats, key=rank)
    return rank(best)[0], best


def _fits(header: Sequence[str]) -> bool:
    """Whether a known format can read a table with this header, or surely wrote it."""
    score, entry = _best(header, FORMATS)
    missing = _missing(_fields(header, entry), entry)
    return score > 0 and (not missing or (score >= _SURE and len(missing) <= score // 3))


def _split(line: str) -> tuple[str, list[str]]:
    separator = max("\t;|,", key=line.count)
    if separator not in line:
        return " ", line.split()
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return separator, cells[1:] if cells[:1] == ["#fields"] else cells


def _is_row_of(entry: Format, cells: list[str]) -> bool:
    row = ",".join(cell.strip().replace(",", ".") for cell in cells)  # a comma in a cell is a decimal one
    return bool(entry.row_mark and re.match(entry.row_mark, row, re.IGNORECASE))


def _has_addresses(cells: list[str]) -> bool:
    return sum(host(cell.strip()) is not None for cell in cells) > 1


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
    fields = _usual_names(found) | _fields(list(keys.values()), found)
    unread = [key for key in keys.values() if key not in fields.values() and "." not in key]
    if any(_LIKE_A_LABEL.search(plain(key)) for key in unread) and "label" not in keys:
        fields = {field: key for field, key in fields.items() if field not in ("label", "category")}
    return Layout(found, list(fields.values()), fields, JSON, first, unread)


def _keys(record: Any) -> list[str]:
    if not isinstance(record, dict):
        return []
    return [*record, *(f"{key}.{inner}" for key, value in record.items() for inner in _keys(value))]
