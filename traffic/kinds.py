"""The kinds of generated flow: a scenario's `kinds`, and the built-in ones of kinds.yaml.

A kind is a shape only: flags, sizes and timing around a payload of zeros.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import yaml
from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag

from notation import Bytes, Name, PerSecond, Seconds, SettingError, Settings, Share, suggest
from traffic.flows import ICMP, MTU, OTHER_HEADERS, TCP, TCP_HEADERS, UDP

BUILT_IN_FILE = Path(__file__).with_suffix(".yaml")
WEB_PORT = 80
PROTOCOLS = {"tcp": TCP, "udp": UDP, "icmp": ICMP}
_USUAL_PORTS = {"tcp": WEB_PORT, "udp": 53}
_MOST_PACKETS = 1e9  # of one flow
_SIGMAS = 5  # above the median, where a log-normal without `most` is cut off

Ending = Literal["closed", "open", "reset", "half_open", "refused"]
_Count = Annotated[int, Field(ge=1, le=10**9, strict=True)]


class _LogNormal(Settings):
    median: float
    sigma: float = Field(ge=0, le=5)
    """The standard deviation of the natural logarithm."""
    most: float | None = None


class LogNormalTime(_LogNormal):
    median: Seconds = Field(gt=0)
    """Half of the flows last longer."""
    most: Seconds | None = None
    """Longer times are cut to this. By default five sigmas above the median."""


class LogNormalSize(_LogNormal):
    median: Bytes = Field(gt=0)
    """Half of the flows have more."""
    most: Bytes | None = None
    """Larger sizes are cut to this. By default five sigmas above the median."""


class LogNormalCount(_LogNormal):
    median: _Count
    """Half of the flows have more."""
    most: _Count | None = None
    """Larger counts are cut to this. By default five sigmas above the median."""


Amount = float | list[float] | list[int] | _LogNormal  # a value, a range or a log-normal, drawn once for each flow


def _form(value: object) -> str:
    """A tag in brackets is left out of an error's key."""
    if isinstance(value, list):
        return "[range]"
    return "[log-normal]" if isinstance(value, dict | _LogNormal) else "[value]"


def _in_order(amount: Amount) -> Amount:
    if isinstance(amount, list) and (len(amount) != 2 or amount[0] > amount[1]):
        raise ValueError("a range has two values, the lower first; write [LOW, HIGH]")
    if isinstance(amount, _LogNormal) and highest(amount) < amount.median:
        raise ValueError("`most` is below the median; raise it, or leave it out")
    return amount


_FORMS = Discriminator(_form)
_VALUE, _RANGE, _SPREAD = Tag("[value]"), Tag("[range]"), Tag("[log-normal]")
_Times = Annotated[Seconds, _VALUE] | Annotated[list[Seconds], _RANGE] | Annotated[LogNormalTime, _SPREAD]
_Sizes = Annotated[Bytes, _VALUE] | Annotated[list[Bytes], _RANGE] | Annotated[LogNormalSize, _SPREAD]
_Counts = Annotated[_Count, _VALUE] | Annotated[list[_Count], _RANGE] | Annotated[LogNormalCount, _SPREAD]


def _port(value: object) -> object:
    if value != "random" and not (type(value) is int and 1 <= value <= 60999):
        raise ValueError(f'"{value}" is no port; write a number from 1 to 60999, or `random`')
    return value


def _whole(shares: dict[Ending, float]) -> dict[Ending, float]:
    if not math.isclose(total := sum(shares.values()), 1):
        raise ValueError(f"the shares add up to {total * 100:.10g}%; make them 100%")
    return shares


_Endings = Annotated[
    dict[Ending, Share],
    BeforeValidator(
        lambda value: {value: "100%"} if isinstance(value, str) else value,
        json_schema_input_type=Ending | dict[Ending, Share],
    ),
    AfterValidator(_whole),
]


class Kind(Settings):
    """The shape of a flow. A time, size or count is a value, a range `[LOW, HIGH]` or a log-normal."""

    like: Name | None = None
    """Another kind, which gives the keys that are left out."""
    proto: Literal["tcp", "udp", "icmp"] | None = None
    """Give this or `like`."""
    port: Annotated[int | Literal["random"], BeforeValidator(_port)] | None = None
    """The destination port: by default 80 for TCP and 53 for UDP. `random` draws one below 1024 for each flow."""
    lasts: Annotated[_Times, _FORMS, AfterValidator(_in_order)] | None = None
    """From the first packet to the last. By default only as long as the links take."""
    request: Annotated[_Sizes, _FORMS, AfterValidator(_in_order)] | None = None
    """The payload that the client sends; in each turn, if there are turns. By default none."""
    response: Annotated[_Sizes, _FORMS, AfterValidator(_in_order)] | None = None
    """The payload that the server sends back. By default none, except that a ping is echoed."""
    turns: Annotated[_Counts, _FORMS, AfterValidator(_in_order)] | None = None
    """How many requests there are, each of one packet and with its own response."""
    turn_rate: PerSecond | None = None
    """Further turns, for the time that the flow lasts."""
    ends: _Endings | None = None
    """For TCP: `closed` (the default), `reset`, `open`, `half_open` or `refused`; or a map of these to shares."""
    in_order: bool | None = None
    """Visit the targets one after another, and not at random."""

    @property
    def protocol(self) -> int:
        return PROTOCOLS[self.proto or "tcp"]

    @property
    def fixed_port(self) -> int:
        """0 if it has none."""
        return self.port if isinstance(self.port, int) else 0

    @property
    def headers(self) -> int:
        return TCP_HEADERS if self.proto == "tcp" else OTHER_HEADERS

    @property
    def segment(self) -> int:
        """The most payload in one packet."""
        return MTU - self.headers

    @property
    def takes_turns(self) -> bool:
        """If not, it is a TCP transfer: one request and one response, in full segments."""
        return self.proto != "tcp" or self.turns is not None or bool(self.turn_rate)


def highest(amount: Amount | None) -> float:
    if isinstance(amount, _LogNormal):
        return amount.median * math.exp(_SIGMAS * amount.sigma) if amount.most is None else amount.most
    return amount[1] if isinstance(amount, list) else amount or 0


def draw(amount: Amount | None, rng: np.random.Generator, count: int) -> np.ndarray:
    if isinstance(amount, _LogNormal):
        return np.minimum(rng.lognormal(np.log(amount.median), amount.sigma, count), highest(amount))
    if isinstance(amount, list):
        return rng.uniform(amount[0], amount[1], count)
    return np.full(count, amount or 0.0)


@dataclass(frozen=True)
class BuiltIn:
    kinds: dict[str, Kind]
    attacks: list[str]
    packets: dict[str, int]


@cache
def built_in() -> BuiltIn:
    written = yaml.safe_load(BUILT_IN_FILE.read_bytes())
    kinds = {name: Kind.model_validate(entry) for name, entry in (written["benign"] | written["attacks"]).items()}
    return BuiltIn(_resolve(kinds, {}), [*written["attacks"]], written["packets"])


def all_kinds(own: Mapping[str, Kind]) -> dict[str, Kind]:
    """The built-in kinds and a scenario's own, which take their place if they have the same name."""
    return built_in().kinds | _resolve(own, built_in().kinds)


def _resolve(written: Mapping[str, Kind], known: Mapping[str, Kind]) -> dict[str, Kind]:
    """With `like` followed and the defaults filled in."""

    def resolved(name: str, followed: tuple[str, ...]) -> Kind:
        like, inherited = written[name].like or "", {}
        if like in known and (like == name or like not in written):
            inherited = dict(known[like])
        elif like in (*followed, name):
            raise SettingError(f"kinds.{name}.like", f'"{like}" leads back to "{name}"; give one of them a `proto`')
        elif like in written:
            inherited = dict(resolved(like, (*followed, name)))
        elif like:
            raise SettingError(f"kinds.{name}.like", f'no kind "{like}"; {suggest(like, {*known, *written} - {name})}')
        own = {key: value for key, value in written[name] if value is not None and key != "like"}
        return _completed(f"kinds.{name}", written[name], inherited | own)

    return {name: resolved(name, ()) for name in written}


def _completed(key: str, own: Kind, keys: dict[str, Any]) -> Kind:
    if not (proto := keys.get("proto")):
        raise SettingError(key, "`proto` is missing; add tcp, udp or icmp, or start from another kind with `like`")
    if own.ends and proto != "tcp":
        raise SettingError(f"{key}.ends", f"only TCP has connections, and this is {proto}; remove it")
    if own.port and proto == "icmp":
        raise SettingError(f"{key}.port", "ICMP has no ports; remove it")
    port = None if proto == "icmp" else keys.get("port") or _USUAL_PORTS[proto]
    ends = (keys.get("ends") or {"closed": 1.0}) if proto == "tcp" else None
    kind = Kind().model_copy(update=keys | {"port": port, "ends": ends})
    for name in ("request", "response"):
        in_one_packet = kind.takes_turns if name == "request" else proto == "icmp"
        if in_one_packet and (size := highest(getattr(kind, name))) >= kind.segment + 1:
            problem = f"it can reach {size:,.0f}B, and must fit in one packet of {kind.segment}B"
            raise SettingError(f"{key}.{name}", f"{problem}; lower it or its `most`, and take more `turns` for more")
    turns = max(highest(kind.turns), 1) + (kind.turn_rate or 0) * highest(kind.lasts)
    if turns * (1 + (highest(kind.request) + highest(kind.response)) / kind.segment) > _MOST_PACKETS:
        problem = f"one flow could have over {_MOST_PACKETS:,.0f} packets"
        raise SettingError(key, f"{problem}; lower the sizes or turns, or give a log-normal a `most`")
    return kind
