"""What users say of their files: the columns of a table in no known layout, and when the attacks ran."""

import ipaddress
from datetime import UTC, datetime
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from notation import Names, Settings

BENIGN_LABELS = ("benign", "normal", "0", "false")
UNLABELLED_LABELS = ("unlabelled", "unlabeled", "unknown", "background")


class ColumnMap(Settings):
    """Which column holds what. Names match whatever their letter case and padding."""

    header: bool = True
    """With `false`, the file has no header and columns are named by number, from 1."""
    start: str | None = None
    """Dates or Unix times. Give this, or else both `end` and `duration`."""
    src: str
    """The address that opened the flow: IPv4, which may be an integer, or IPv6."""
    dst: str
    """The other address."""
    packets_out: str
    """From `src` to `dst`."""
    bytes_out: str
    """From `src` to `dst`."""
    packets_back: str | None = None
    """The other way. Give this and `bytes_back`, or neither."""
    bytes_back: str | None = None
    """The other way."""
    duration: str | None = None
    """Without this or `end`, flows last no time."""
    end: str | None = None
    """Used where there is no `duration`, or no `start`; written like `start`."""
    sport: str | None = None
    """The port of `src`, in decimal or with `0x`."""
    dport: str | None = None
    """The port of `dst`."""
    proto: str
    """IP protocol names or numbers."""
    flags: str | None = None
    """TCP flags, as letters (`.AP.SF`) or a number."""
    state: str | None = None
    """The TCP state, used before `flags`: as Zeek or Argus writes it, or `closed`, `open`, `reset`, `half_open`,
    `refused` or `midstream`."""
    label: str | None = None
    """Without it, every flow is unlabelled."""
    benign: Names = Field(list(BENIGN_LABELS))
    """Labels of benign flows."""
    unlabelled: Names = Field(list(UNLABELLED_LABELS))
    """Labels that say nothing, as an empty cell does. Any other label names an attack."""
    time_unit: Literal["s", "ms", "us", "ns"] = "s"
    """Of `start` and `end`, where they are Unix times."""
    time_format: str | None = None
    """Of `start` and `end`, where they are dates that could be read two ways: `%d/%m/%Y %H:%M:%S`."""
    duration_unit: Literal["s", "ms", "us", "ns"] = "s"
    """Of `duration`."""
    sizes: Literal["ip", "payload", "frame"] = "ip"
    """What the byte counts cover: IP packets, their payloads, or Ethernet frames."""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if (self.packets_back is None) != (self.bytes_back is None):
            raise ValueError("give both packets_back and bytes_back, or neither")
        if not self.start and not (self.end and self.duration):
            raise ValueError("`start` is missing; add it, or both `end` and `duration`")
        return self


class LabelRule(Settings):
    """Labels the flows that start in a stretch of time, between some addresses. A key left out matches any flow."""

    name: str = Field("attack", min_length=1)
    """The attack's name, or `benign` or `unlabelled`."""
    src: Names | None = None
    """Addresses or networks that open the flows. With `dst`, flows the other way between them match too."""
    dst: Names | None = None
    """Addresses or networks that they are aimed at."""
    start: datetime | None = None
    """A date and time, in UTC unless it has an offset, or a Unix time."""
    end: datetime | None = None
    """The last moment at which a flow may start."""
    sport: int | None = Field(None, ge=0, le=65535)
    """The port of `src`."""
    dport: int | None = Field(None, ge=0, le=65535)
    """The port of `dst`."""
    proto: str | None = None
    """An IP protocol's name or number. All but TCP, UDP and ICMP count as one."""

    @field_validator("src", "dst")
    @classmethod
    def _are_networks(cls, names: list[str] | None) -> list[str] | None:
        for name in names or ():
            try:
                ipaddress.ip_network(name)
            except ValueError:
                raise ValueError(f'"{name[:60]}" is not an address; write 192.0.2.1 or 192.0.2.0/24') from None
        return names

    @field_validator("start", "end")
    @classmethod
    def _has_a_zone(cls, time: datetime | None) -> datetime | None:
        return time.replace(tzinfo=UTC) if time and not time.tzinfo else time

    @model_validator(mode="after")
    def _runs_forwards(self) -> Self:
        if self.start and self.end and self.end < self.start:
            raise ValueError("`end` is before `start`; swap or mend them")
        return self
