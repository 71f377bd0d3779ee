"""A user's description of a CSV file in no known layout."""

from typing import Literal

from pydantic import Field, model_validator

from notation import Names, Settings

BENIGN_LABELS = ("benign", "normal", "0", "false")
UNLABELLED_LABELS = ("unlabelled", "unlabeled", "unknown", "background")


class ColumnMap(Settings):
    """Which column holds what. Names match whatever their letter case and padding."""

    start: str
    """Dates or Unix times."""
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
    """Used where there is no `duration`; written like `start`."""
    sport: str | None = None
    """The port of `src`, in decimal or with `0x`."""
    dport: str | None = None
    """The port of `dst`."""
    proto: str
    """IP protocol names or numbers."""
    flags: str | None = None
    """TCP flags, as letters (`.AP.SF`) or a number."""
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
    def _both_or_neither(self) -> "ColumnMap":
        if (self.packets_back is None) != (self.bytes_back is None):
            raise ValueError("give both packets_back and bytes_back, or neither")
        return self
