"""How settings are written: quantities with units, names, and the error that points at a bad one.

Every package declares its part of a scenario with these types, so they live below all of them.
"""

import difflib
import math
import re
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    StringConstraints,
    WithJsonSchema,
)

ETHERNET = 14  # bytes before the IP header: sizes leave them out, and a link's rate counts them


class InputError(Exception):
    """Bad input. The message says where, what and how to fix it; the command line exits with 2."""


class SettingError(InputError):
    """A bad value at a dotted key of the scenario, whose loader adds the file and line."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key, self.problem = key, problem

    def __str__(self) -> str:
        return f"{self.key}: {self.problem}"


class RunError(Exception):
    """Good input that could not be carried out; the command line exits with 1."""


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        defer_build=True,
    )


def suggest(word: str, choices: Iterable[str]) -> str:
    known = sorted(choices)
    if close := difflib.get_close_matches(word.lower(), known, n=1):
        return f'did you mean "{close[0]}"?'
    return "choose from " + ", ".join(known[:16]) + (", ..." if len(known) > 16 else "")


def printable(text: str) -> str:
    """With a space for each character that a terminal would obey, line breaks included."""
    return "".join(c if c.isprintable() else " " for c in text)


def rounded(value: float) -> str:
    """An amount for a sentence."""
    if 0 < value < 0.01:
        return "under 0.01"
    return f"{value:.2g}" if value < 10 else f"{value:,.0f}"


def spoken(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 60:.0f} min" if seconds >= 600 else f"{seconds:.3g} s"


_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_QUANTITY = rf"\s*({_NUMBER})\s*(\S.*?)\s*"


def _quantity(what: str, units: dict[str, float], example: str) -> list[Any]:
    """Annotations that read text such as `example` into the unit worth 1, and write it back exactly."""

    sizes = {unit.lower(): size for unit, size in units.items()}

    def read(value: object) -> float:
        match = re.fullmatch(_QUANTITY, str(value))
        unit = match[2].replace(" ", "").lower() if match else ""
        if not match or unit not in sizes or match[2].endswith("Bps"):  # which would be bytes
            raise ValueError(f'"{value}" is not {what}; write a number and a unit, as in {example}')
        return float(match[1]) * sizes[unit]

    def write(value: float) -> str:
        exact = [f"{value / size:g}{unit}" for unit, size in units.items()]
        exact = [text for text in exact if read(text) == value]
        base = min(units, key=lambda unit: abs(math.log(units[unit])))
        return min(exact, key=len, default=f"{value / units[base]!r}{base}")

    # JSON Schema's patterns have no flag for letter case.
    spelt = "|".join(" *".join(f"[{c}{c.upper()}]" if c.isalpha() else c for c in unit) for unit in sizes)
    schema = {"type": "string", "pattern": rf"^\s*{_NUMBER}\s*({spelt})\s*$", "examples": [example]}
    return [BeforeValidator(read), PlainSerializer(write, when_used="json"), WithJsonSchema(schema)]


_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "m": 60.0, "h": 3600.0, "d": 86400.0}
_SECONDS |= {"sec": 1.0, "min": 60.0, "hour": 3600.0, "day": 86400.0}
_BITS = {
    prefix + spelling: size
    for spelling in ("bit", "bit/s", "bps")
    for prefix, size in (("", 1.0), ("k", 1e3), ("m", 1e6), ("g", 1e9))
}
_time = _quantity("a length of time", _SECONDS, "3s")
_rate = _quantity("a rate", {f"/{unit}": 1 / size for unit, size in _SECONDS.items()}, "30/s")
_bits = _quantity("a bit rate", _BITS, "100Mbit")
_bytes = _quantity("a size", {"B": 1.0, "kB": 1e3, "MB": 1e6, "GB": 1e9, "KiB": 2.0**10, "MiB": 2.0**20}, "1400B")
_share = _quantity("a share", {"%": 0.01}, "10%")

Seconds = Annotated[float, _time[0], _time[1], _time[2]]
PerSecond = Annotated[float, _rate[0], _rate[1], _rate[2]]
BitsPerSecond = Annotated[float, Field(ge=1e3), _bits[0], _bits[1], _bits[2]]
Bytes = Annotated[float, _bytes[0], _bytes[1], _bytes[2]]
Share = Annotated[float, Field(le=1), _share[0], _share[1], _share[2]]
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,39}$")]
Names = Annotated[
    list[str],
    Field(min_length=1),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value, json_schema_input_type=str | list[str]),
]
