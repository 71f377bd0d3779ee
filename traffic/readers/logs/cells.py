"""The values in text cells. What cannot be read, or could be read two ways, is refused with its line."""

import re
import socket
import unicodedata
from collections import Counter
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import polars as pl

from notation import InputError
from traffic.flows import ICMP, OTHER, TCP, UDP
from traffic.readers.logs.formats import PER_SECOND, keyword
from traffic.readers.logs.rows import Block
from traffic.readers.source import LAST_TIME
from traffic.readers.states import letter_flags

UNREADABLE, NOT_IP, UNSET = -1, -2, -3
_UNSET = ["", "-", "(empty)", "nan", "na", "n/a", "#n/a", "null", "none"]
_PROTOCOLS = {"tcp": TCP, "6": TCP, "udp": UDP, "17": UDP, "": UNSET}
_PROTOCOLS |= dict.fromkeys(["rtp", "rtcp", "udt"], UDP)  # Argus names these by what they carry
_PROTOCOLS |= dict.fromkeys(["icmp", "1", "ipv6-icmp", "icmp6", "icmpv6", "58"], ICMP)
_PROTOCOLS |= dict.fromkeys(["arp", "rarp", "llc", "lldp", "ipx/spx", "man"], NOT_IP)
_SCALED = r"^\d{1,3}[.,]\d [MGT]$"  # as nfdump prints large counts
_DAYS = ["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d.%m.%Y", "%d.%m.%y"]
_DAYS += ["%d-%m-%Y", "%m-%d-%Y", "%d %B %Y", "%d-%B-%Y", "%d-%B-%y", "%B %d, %Y"]
_CLOCKS = ["T%H:%M:%S%.f", " %H:%M:%S%.f", " %H:%M", "T%H:%M", " %I:%M:%S%.f %p", " %I:%M %p"]
_CLOCKS += ["T%H:%M:%S%.f%#z", " %H:%M:%S%.f%#z", " %H:%M:%S%.f UTC"]


def trim(text: str | None) -> str:
    return unicodedata.normalize("NFKC", text or "").strip(' \t\r\0"')


def tidy(text: str | None) -> str:
    """A cell as it was meant, and empty if it stands for no value."""
    text = trim(text)
    return "" if text.lower() in _UNSET else text


def protocol(text: str) -> int:
    word = keyword(text)
    return _PROTOCOLS.get(word, OTHER if re.fullmatch(r"[a-z0-9+./_-]+( [a-z][a-z0-9-]*)*", word) else UNREADABLE)


def flag_bits(text: str, base: int = 10) -> int:
    """TCP flags from a number, or from letters as in `...AP.SF` or `FS PA`."""
    text = keyword(text)
    try:
        return int(text, 16 if text.startswith("0x") else base) & 0xFF
    except ValueError:
        letters = re.fullmatch(r"[. cenuaprsf0-9]*", text)
        return letter_flags(text) if letters else UNREADABLE


def _port(text: str) -> int:
    try:
        if text.lower().startswith("0x"):
            return int(text, 16) if int(text, 16) < 1 << 16 else 0  # UNSW-NB15 has one of 32 bits
        number = socket.getservbyname(text) if text[:1].isalpha() else float(text or 0)
        return int(number) if 0 <= number < 1 << 16 and number % 1 == 0 else UNREADABLE
    except (OSError, ValueError):
        return UNREADABLE


class Cells:
    """The rows of a block that are still in play, read one field at a time."""

    def __init__(self, block: Block, skipped: Counter[str]) -> None:
        self.path, self.format, self.fields = block.path, block.layout.format, block.layout.fields
        self.table, self.lines, self._skipped = block.cells, block.lines, skipped
        self._time_fix, self._separator = block.layout.time_fix, block.layout.separator
        self.values: dict[str, np.ndarray] = {}  # by field, kept in step with the rows

    def __len__(self) -> int:
        return len(self.lines)

    def text(self, field: str) -> pl.Series:
        if field not in self.fields:
            return pl.repeat("", len(self), eager=True)
        return self.table.get_column(self.fields[field])

    def skip(self, causes: dict[str, np.ndarray]) -> None:
        """Drop rows, each counted under its first cause. The cause "" is for lines that hold nothing."""
        keep = np.ones(len(self), bool)
        for cause, rows in causes.items():
            if cause:
                self._skipped[cause] += int(np.count_nonzero(rows & keep))
            keep &= ~rows
        if not keep.all():
            self.table, self.lines = self.table.filter(pl.Series(keep)), self.lines[keep]
            self.values = {field: values[keep] for field, values in self.values.items()}

    def check(self, field: str, wrong: np.ndarray, problem: str) -> None:
        if wrong.any():
            self._refuse(field, int(wrong.argmax()), problem)

    def _refuse(self, field: str, row: int, problem: str) -> NoReturn:
        value = repr((self.text(field)[row] or "")[:60])[1:-1]  # shows what would not print
        name = self.fields[field].partition("\0")[0]
        raise InputError(f'{self.path}:{self.lines[row]}: {name} is "{value}", {problem}')

    def each(self, read: Callable[..., Any], *fields: str, clean: Callable[[str], str] = tidy) -> np.ndarray:
        """`read` of every row's cells, called once for each distinct set of them."""
        distinct, codes = zip(*(distinct_cells(self.text(field), clean) for field in fields), strict=True)
        if len(fields) == 1:
            return np.array([read(text) for text in distinct[0]], np.int64)[codes[0]]
        shape = [max(len(texts), 1) for texts in distinct]
        sets, rows = np.unique(np.ravel_multi_index(codes, shape), return_inverse=True)
        columns = [
            [texts[at] for at in ats] for texts, ats in zip(distinct, np.unravel_index(sets, shape), strict=True)
        ]
        return np.array(list(map(read, *columns)), np.int64)[rows]

    def blank(self) -> np.ndarray:
        empty = pl.all_horizontal(pl.all().fill_null("").str.strip_chars() == "")
        return self.table.select(empty).to_series().to_numpy()

    def ports(self, field: str, matter: np.ndarray) -> np.ndarray:
        """Where ports do not `matter`, tools put other things in their place, such as ICMP's type.code."""
        text = self.text(field)
        ports = text.cast(pl.Int32, strict=False).fill_null(UNREADABLE).to_numpy(writable=True)
        if len(odd := np.flatnonzero((ports < 0) | (ports >= 1 << 16))):
            distinct, codes = distinct_cells(text.gather(odd))
            ports[odd] = np.array([_port(port) for port in distinct])[codes]
        self.check(field, (ports < 0) & matter, "not a port; write a number from 0 to 65535")
        return ports.clip(0)

    def numbers(self, field: str) -> np.ndarray:
        """NaN where a cell is unset."""
        text = self.text(field)
        values = text.cast(pl.Float64, strict=False)
        if values.null_count() > text.null_count():
            text = text.str.strip_chars()
            text = text.set(text.str.to_lowercase().is_in(_UNSET).fill_null(False), None)
            if (scaled := text.str.contains(_SCALED)).any():
                text = text.scatter(scaled.arg_true(), [_unscaled(cell) for cell in text.filter(scaled)])
            # 1,234 may be a thousand; 0,234 or 1,23 shows that the column's commas are decimal.
            if text.str.contains(r"^(0,\d+|\d{4,},\d+|\d+,(\d{1,2}|\d{4,}))([eE]\S+)?$").any():
                self.check(field, _holds(text, r"\."), f"though other cells have a decimal comma; {_PLAIN}")
                text = text.str.replace(",", ".", literal=True)
            values = text.cast(pl.Float64, strict=False)
            if len(wrong := (values.is_null() & text.is_not_null()).arg_true()):
                self._refuse(field, wrong[0], _why_no_number(text[wrong[0]]))
        numbers = values.to_numpy()
        self.check(field, np.isinf(numbers), "not a finite number; mend or remove the line")
        return numbers

    def check_thousands(self, field: str) -> None:
        """For whole numbers. Spreadsheets that write semicolons may also write a thousand as 1.000."""
        if self._separator == ";":
            self.check(field, _holds(self.text(field), r"^\s*[1-9]\d{0,2}\.000\s*$"), f"which is ambiguous; {_PLAIN}")

    def counts(self, field: str, most: int) -> np.ndarray:
        self.check_thousands(field)
        values = self.numbers(field)
        wrong = (values < 0) | (values > most) | (np.floor(values) < values)
        self.check(field, wrong, f"not a whole number from 0 to {most:,}; {_PLAIN}")
        return values

    def times(self, field: str, spelling: str | None) -> np.ndarray:
        """Unix seconds, from dates in this spelling or else from numbers; NaN where a cell is unset."""
        text = self.text(field)
        if spelling:
            seconds = _dates(text, spelling)
            if np.isnan(seconds).any():
                wrong = np.isnan(seconds) & (self.each(len, field) > 0)
                self.check(field, wrong, f"not a date written as {spelling}; write all dates in one way")
            return seconds
        if len(text) > 1 and _holds(text.head(100), r"^\d[.,]\d{1,5}[eE]\+?(09|9|1\d)$").all():
            self._refuse(field, 0, "a time that a spreadsheet has rounded; use the file as it was first written")
        seconds = self.numbers(field) / PER_SECOND[self.format.time_unit or "s"]
        for finer in (1e3, 1e6, 1e9):  # tools can be set to count in finer units, which the size gives away
            seconds = np.where((seconds >= 1e9 * finer) & (seconds <= LAST_TIME * finer), seconds / finer, seconds)
        # Where dates are usual, a small number is a spreadsheet's count of days.
        wrong = (seconds < (0 if self.format.time_unit else 1e8)) | (seconds > LAST_TIME)
        self.check(
            field, wrong, f"not a date or a Unix time in {self.format.time_unit or 's'}; {self._time_fix('time_unit')}"
        )
        return seconds

    def date_spelling(self, field: str) -> str | None:
        """How this field's dates are written; None if they are numbers."""
        text = self.text(field)
        row = next((row for row, cell in enumerate(text) if tidy(cell)), None)
        if self.format.time_format or row is None or re.fullmatch(r"[-+]?[\d.,\s]+([eE][-+]?\d+)?", tidy(text[row])):
            return self.format.time_format
        spellings = [day + clock for day in _DAYS for clock in _CLOCKS] + ["%d/%b/%Y:%H:%M:%S %z"]
        fitting = (spelling for spelling in spellings if not np.isnan(_dates(text[row : row + 1], spelling)[0]))
        readings = {spelling: _dates(text, spelling) for spelling in fitting}
        if not readings:
            self._refuse(field, row, f"not a date with a time of day; {self._time_fix('time_format')}")
        gaps = {spelling: np.isnan(seconds).sum() for spelling, seconds in readings.items()}
        best, *rivals = (spelling for spelling in gaps if gaps[spelling] == min(gaps.values()))
        # A tool that puts the day first writes whole seconds; a fraction shows that another rewrote them.
        native = self.format.day_first and not re.search(r":\d\d\.\d", text[row])
        for rival in [] if native else rivals:
            differ = np.abs(readings[rival] - readings[best]) > 0
            self.check(
                field, differ, f"an ambiguous date: the day or the month may be first; {self._time_fix('time_format')}"
            )
        return best


_PLAIN = "write plain numbers, with a decimal point and no thousands separators"


def _unscaled(text: str) -> str:
    return str(round(float(text[:-2].replace(",", ".")) * {"M": 1e6, "G": 1e9, "T": 1e12}[text[-1]]))


def _why_no_number(text: str) -> str:
    if re.fullmatch(r"\d{1,3}(\.\d{3}){2,}", text):
        return (
            "not a number: a spreadsheet took its decimal point for a thousands separator, and the value is "
            "lost; use the file as it was first written"
        )
    return f"not a number, or an ambiguous one; {_PLAIN}"


def _holds(text: pl.Series, pattern: str) -> np.ndarray:
    return text.str.contains(pattern).fill_null(False).to_numpy()


def distinct_cells(text: pl.Series, clean: Callable[[str], str] = tidy) -> tuple[list[str], np.ndarray]:
    """The distinct cells, cleaned, and each row's place among them."""
    text = text.fill_null("")
    distinct = text.unique(maintain_order=True)
    return [clean(cell) for cell in distinct.to_list()], text.cast(pl.Enum(distinct)).to_physical().to_numpy()


def _dates(text: pl.Series, spelling: str) -> np.ndarray:
    """A date without a zone is taken as UTC."""
    # Users write Python's directives. To Polars %f counts nanoseconds, and %Z skips the zone's name unread.
    if mark := re.search("[,:](?=%f)", spelling):
        text = text.str.replace(rf"^(.*){mark[0]}(\d)", "${1}.${2}")
    directives = re.sub("[.,:]%f", "%.f", spelling).replace("%f", "%6f").replace("%Z", "UTC")
    try:
        dates = text.str.strip_chars().str.replace("GMT$", "UTC") if "%Z" in spelling else text.str.strip_chars()
        dates = dates.str.to_datetime(directives, time_unit="us", strict=False)
    except pl.exceptions.PolarsError as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f'time_format "{spelling}": {cause}; write it as in %d/%m/%Y %H:%M:%S') from None
    seconds = dates.dt.epoch("us").to_numpy() / 1e6
    return np.where((seconds > -86400) & (seconds < LAST_TIME), seconds, np.nan)
