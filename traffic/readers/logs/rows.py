"""A flow log as blocks of text cells, so that memory does not grow with what the file has besides flows."""

import csv
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from notation import InputError
from traffic.ahead import ahead
from traffic.readers import source as limits
from traffic.readers.logs import access, parquet
from traffic.readers.logs.formats import Format
from traffic.readers.logs.layout import ADDRESS, JSON, REQUESTS, Layout, recognise
from traffic.readers.source import Source, check_limit, opened

BLOCK = 1 << 23  # bytes
_COMMENT = re.compile(rb"#(?!N/A|[A-Z/0]+[!?])")  # and not a spreadsheet's error, such as #VALUE!
_TRAILER_CELLS = 6  # as in the summary of nfdump
_MAX_TRAILERS = 10_000  # lines in a block; with more, the file is not a table


@dataclass(frozen=True)
class Block:
    path: Path
    layout: Layout
    cells: pl.DataFrame  # text, under the layout's names
    lines: np.ndarray  # of each row, from 1
    skipped: Counter[str]  # lines that are not rows
    unended: bool = False  # this is a last line with no line feed, so its last cell may be cut


def blocks(path: Path, given: Format | None, every_column: bool, sifting: bool = False) -> Iterator[Block]:
    """A second thread cuts the next block into cells while the caller reads this one.

    A caller that is `sifting` keeps only some rows, so the file may have more than the limit.
    """
    with closing(_blocks(path, given, every_column, sifting)) as pending:
        yield from ahead(pending)


def _blocks(path: Path, given: Format | None, every_column: bool, sifting: bool) -> Generator[Block, None, None]:
    with ExitStack() as stack:
        source = stack.enter_context(opened(path))
        if counted := source.stream.peek(4).startswith(parquet.MAGIC):
            source = stack.enter_context(parquet.as_csv(source, sifting))
        head = source.stream.read(limits.MAX_RECORD)
        layout = recognise(path, head, given)
        names = [name for name in layout.names if every_column or name in layout.fields.values()]
        head = head.removeprefix("\ufeff".encode())
        line = layout.skip + 1
        body = b"".join(head.splitlines(keepends=True)[layout.skip :])
        for text in whole_lines(source, body or b"\n"):  # a header alone still yields its layout
            if line == layout.skip + 1 and not counted and not sifting:
                _check_rows(source, layout, text)
            if layout.separator == JSON:
                block, count = _json(path, layout, text, line)
            elif layout.separator == REQUESTS:
                block, count = _requests(path, layout, text, line)
            else:
                block, count = _table(path, layout, text, line, names)
            line += count
            yield block


def _check_rows(source: Source, layout: Layout, first: bytes) -> None:
    """Guess from the first block; if that is near the limit, count, which takes little time and no memory."""
    expected = source.scale(_count_rows(layout, first))
    check_limit(source.path, "rows", limits.MAX_FLOWS, 0, expected)
    if expected > limits.NEAR * limits.MAX_FLOWS:
        with opened(source.path) as again:
            counts = (_count_rows(layout, text) for text in whole_lines(again, b""))
            for count in itertools.accumulate(counts):
                check_limit(source.path, "rows", limits.MAX_FLOWS, count - layout.skip)


def _count_rows(layout: Layout, text: bytes) -> int:
    if layout.separator == JSON:  # most lines may be something else
        return len(re.findall(rb'"conn_state"|"event_type"\s*:\s*"flow"', text))
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))


def whole_lines(source: Source, rest: bytes) -> Iterator[bytes]:
    """Pieces that end with a line feed; then what follows the last one, if anything does."""
    while True:
        data = source.stream.read(BLOCK)
        if source.stream.tell() > limits.MAX_EXPANSION * source.stored.tell():
            raise InputError(
                f"{source.path}: the gzip data expands more than {limits.MAX_EXPANSION} times, which no flow "
                "log does; if it is one, unpack it first"
            )
        finished = not data
        if b"\n" not in data:
            data, rest = rest + data, b""
            if b"\n" not in data:  # carriage returns alone may end the lines
                data = data.replace(b"\r", b"\n")
        if end := data.rfind(b"\n") + 1:
            yield b"".join((rest, memoryview(data)[:end]))
        rest = data[end:]
        _check_length(source.path, len(rest))
        if finished:
            yield from [rest] if rest else []
            return


def _check_length(path: Path, longest: int) -> None:
    if longest > limits.MAX_RECORD:
        raise InputError(f"{path}: a line is over {limits.MAX_RECORD:,} bytes long; write one flow a line")


def _table(path: Path, layout: Layout, text: bytes, first: int, names: list[str]) -> tuple[Block, int]:
    """Polars pads short rows and crops long ones in silence, so every line's width is checked first."""
    last = not text.endswith(b"\n")
    if last:
        text += b"\n"
    separator, width = layout.separator, len(layout.names)
    if separator == " " and any(padding in b"\n" + text for padding in (b"  ", b"\n ", b" \n", b" \r", b"\t")):
        text = b"\n".join(b" ".join(line.split()) for line in text.split(b"\n"))
    quoted = b'"' in text and (text.startswith(b'"') or b'\n"' in text or f'{separator}"'.encode() in text)
    starts, ends, widths = _measure(text, separator)
    _check_length(path, int((ends - starts).max()))
    keep = (widths == width) & (np.frombuffer(text, np.uint8)[starts] != ord("#"))
    keep[-1] &= not (last and quoted)  # the cut may be inside its last quotes
    keep_sizes = ends + 1 - starts
    skipped: Counter[str] = Counter()
    doubtful = np.flatnonzero(~keep & (keep_sizes > 2))
    for at, start, end in zip(doubtful.tolist(), starts[doubtful].tolist(), ends[doubtful].tolist(), strict=True):
        line = text[start:end].strip(b"\r")
        if _COMMENT.match(line) or not line.strip(b' \t",;|\x1a'):
            continue
        count = _quoted_width(line, separator) if quoted else widths[at]
        if count == width:
            keep[at] = True
        elif last and count < width:
            skipped["cut last line"] += 1
        elif count <= _TRAILER_CELLS and not ADDRESS.search(line) and skipped["trailer"] < _MAX_TRAILERS:
            skipped["trailer"] += 1
        else:
            found = f"{count} cells where {width} are expected" if count else "a quote that is not closed"
            raise InputError(f"{path}:{first + at}: the line has {found}; mend or remove it")
    if not keep.all():
        text = np.frombuffer(text, np.uint8)[np.repeat(keep, keep_sizes)].tobytes()
    try:
        cells = pl.scan_csv(
            text,
            has_header=False,
            separator=separator,
            quote_char='"' if quoted else None,
            schema=dict.fromkeys(layout.names, pl.String),
            encoding="utf8" if text.isascii() else "utf8-lossy",  # the same result, a third faster
        )
        table = cells.select(pl.selectors.by_name(names)).collect()
    except pl.exceptions.PolarsError:
        table = None
    if table is None or len(table) != keep.sum():
        odd = (at for at, line in enumerate(text.split(b"\n")[:-1]) if _quoted_width(line, separator) != width)
        at = np.flatnonzero(keep)[next(odd, 0)] if keep.any() else 0
        raise InputError(f"{path}:{first + at}: from this line on, quotes do not pair up; mend or remove it")
    return Block(path, layout, table, first + np.flatnonzero(keep), skipped, last), len(ends)


def _measure(text: bytes, separator: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each line's first byte, its line feed, and its number of cells if none is quoted."""
    data = np.frombuffer(text, np.uint8)
    ends = np.flatnonzero(data == ord("\n"))
    # Separators are counted 64 bytes at a time, as the bits of a word.
    bits = np.packbits(data == ord(separator), bitorder="little")
    words = np.pad(bits, (0, -len(bits) % 8)).view("<u8")
    after = np.bitwise_count(words[ends >> 6] >> (ends & 63).astype(np.uint64))
    before = np.bitwise_count(words).cumsum(dtype=np.int32)[ends >> 6] - after
    return np.append(0, ends[:-1] + 1), ends, np.diff(before, prepend=0) + 1


def _quoted_width(line: bytes, separator: str) -> int:
    try:
        return len(next(csv.reader([line.decode(errors="replace")], delimiter=separator, strict=True)))
    except csv.Error:
        return 0


def _requests(path: Path, layout: Layout, text: bytes, first: int) -> tuple[Block, int]:
    lines = pl.Series("line", [text.removesuffix(b"\n").decode(errors="replace")]).str.split("\n").explode()
    _check_length(path, lines.str.len_bytes().to_numpy().max())
    written = lines.to_frame().with_row_index("number", first).filter(pl.col("line").str.contains(r"^\s*[^#\s\x1a]"))
    table, numbers = access.connections(written), written["number"].to_numpy()
    skipped: Counter[str] = Counter()
    if (wrong := table["src"].is_null().to_numpy()).any():
        if text.endswith(b"\n"):
            problem = "the line is not a request in Common or Combined Log Format; mend or remove it"
            raise InputError(f"{path}:{numbers[wrong.argmax()]}: {problem}")
        skipped["cut last line"], table, numbers = 1, table.clear(), numbers[:0]
    return Block(path, layout, table, numbers, skipped), len(lines)


def _json(path: Path, layout: Layout, text: bytes, first: int) -> tuple[Block, int]:
    lines = text.removesuffix(b"\n").split(b"\n")
    _check_length(path, max(map(len, lines)))
    numbers = [at for at, line in enumerate(lines) if line.strip()]
    skipped: Counter[str] = Counter()
    if numbers and not text.endswith(b"\n") and not _is_record(text):
        skipped["cut last line"], numbers = 1, []
    # A dotted name is either a key of its own, as in Zeek, or a key inside another.
    nested = [name.split(".", 1) for name in layout.names if "." in name]
    schema: dict[str, Any] = dict.fromkeys(layout.names, pl.String)
    for outer, group in itertools.groupby(sorted(nested), key=lambda pair: pair[0]):
        schema[outer] = pl.Struct({inner: pl.String for _, inner in group})
    try:
        table = pl.read_ndjson(io.BytesIO(text), schema=schema) if numbers else pl.DataFrame(schema=schema)
    except pl.exceptions.PolarsError:
        table = None
    if table is None or len(table) != len(numbers):
        at = next((at for at in numbers if not _is_record(lines[at])), None)
        where = f"{first}: from this line on, a record" if at is None else f"{first + at}: the line"
        raise InputError(f"{path}:{where} is not a JSON object as {layout.format.name} writes it; remove it")
    table = table.with_columns(
        pl.coalesce(f"{outer}.{inner}", pl.col(outer).struct.field(inner)) for outer, inner in nested
    ).select(layout.names)
    return Block(path, layout, table, first + np.array(numbers, int), skipped), len(lines)


def _is_record(line: bytes) -> bool:
    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        return isinstance(json.loads(line, parse_constant=refuse), dict)
    except (ValueError, RecursionError):
        return False
