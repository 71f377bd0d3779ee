"""The entries of a scenario's `traffic` and `attacks` sections."""

from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from notation import Names, PerSecond, Seconds, SettingError, Settings, Share, suggest
from traffic.kinds import Kind
from traffic.readers.columns import ColumnMap, LabelRule

# A tag in brackets is left out of an error's key.
_Labels = Annotated[
    Annotated[Path, Tag("[file]")] | Annotated[list[LabelRule], Tag("[rules]")],
    Discriminator(lambda value: "[file]" if isinstance(value, str | Path) else "[rules]"),
]


_Files = Annotated[list[Path], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
RESAMPLE = "resample"


def require_rest(every: float | None, length: float | None) -> None:
    if every and not (length and length <= every):
        raise ValueError("`every` runs from start to start, so it needs a `for` that is no longer than it")


class Profile(Settings):
    """A table of times and counts, such as requests a minute. It is scaled to a mean of 1 over the run."""

    file: Path | None = None
    """A CSV with a column of times and one of counts. Each count holds until the next time."""
    begin: datetime | None = None
    """The time at which the run starts, in UTC unless it has an offset. By default the table's first."""


class Stream(Settings):
    """Generated flows, under `traffic` or `attacks`."""

    kind: str
    """The shape of each flow: a built-in kind, one under `kinds`, or `resample` for sessions of a recording."""
    source: Names = Field(alias="from")
    """Hosts that open the flows."""
    to: Names
    """Hosts or balancers that they are aimed at."""
    rate: PerSecond | None = Field(None, gt=0)
    """New flows over all senders. Give this or `rate_per_target`."""
    rate_per_target: PerSecond | None = Field(None, gt=0)
    """New flows for each target."""
    at: Seconds | None = None
    """When it starts. Each scheduled start comes up to 3 s late, at random."""
    length: Seconds | None = Field(None, alias="for", gt=0)
    """How long it lasts. To the end by default."""
    every: Seconds | None = Field(None, ge=1)
    """From one start to the next. It needs `for`."""
    shape: Literal["steady", "ramped", "pulsed"] = "steady"
    """`ramped` climbs from nothing to the rate; `pulsed` is on for the first part of each `pulse`."""
    pulse: Seconds = Field(12.0, gt=0)
    """The period of a pulsed stream."""
    duty: Share = Field(0.5, gt=0)
    """The share of each pulse for which it is on."""
    swing: Share = 0.0
    """A slow rise and fall of the rate, by this much either way."""
    swing_period: Seconds = Field(600.0, gt=0)
    """From one peak of the swing to the next."""
    profile: Profile | None = None
    """A recorded rise and fall of the rate."""
    abandon: Share = 0.0
    """The share of connections that open and then go silent."""
    port: int | None = Field(None, ge=1, le=60999)
    """Destination port. By default the balancer's or the kind's own; for an attack, that of the target's service."""
    spoof: bool = False
    """Each flow has a forged source address, so that its answers never come back. A NAT replaces the address."""
    unforeseen: bool = False
    """Keep it out of training and calibration."""
    file: _Files = []
    """For `resample`: a flow log or capture, or a list of them. `--data` replaces it."""
    columns: ColumnMap | None = None
    """For `resample`, from a CSV of no known format."""

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if (self.file or self.columns) and self.kind != RESAMPLE:
            raise ValueError(
                "`file` and `columns` are for `kind: resample` or `replay`; change the kind, or remove them"
            )
        if self.spoof and self.kind == RESAMPLE:
            raise ValueError("recorded sessions need their answers, so they cannot be spoofed; remove `spoof`")
        if (self.rate is None) == (self.rate_per_target is None):
            raise ValueError("give one of `rate` and `rate_per_target`, as in `rate: 30/s`; null removes the other")
        require_rest(self.every, self.length)
        if self.duty != 0.5 and self.shape != "pulsed":
            raise ValueError("`duty` is the share of a pulse; add `shape: pulsed`, or remove it")
        return self

    def check_kind(self, key: str, kinds: Mapping[str, Kind]) -> None:
        """`key` is the stream's own."""
        if self.kind == RESAMPLE:
            return
        if not (kind := kinds.get(self.kind)):
            advice = suggest(self.kind, [*kinds, "replay", RESAMPLE, "program"])
            raise SettingError(f"{key}.kind", f'no kind "{self.kind}"; {advice} (your own go under `kinds`)')
        if self.port and kind.proto == "icmp":
            raise SettingError(f"{key}.port", f"{self.kind} is ICMP, which has no ports; remove it")
        if self.spoof and kind.ends and (self.abandon or {*kind.ends} - {"half_open", "refused"}):
            problem = "a forged sender never gets the SYN-ACK, so it cannot finish a handshake"
            advice = "take a kind that `ends: half_open`, such as syn_flood, and no `abandon`"
            raise SettingError(f"{key}.spoof", f"{problem}; {advice}")

    def flows_per_s(self, targets: int) -> float:
        return self.rate or (self.rate_per_target or 0) * targets


class Replay(Settings):
    """Flows from users' files."""

    kind: Literal["replay"]
    """`replay` makes this entry a recording."""
    file: _Files = []
    """One flow file or capture, or a list of them. `--data` replaces it."""
    columns: ColumnMap | None = None
    """For a CSV of no known format."""
    labels: _Labels | None = None
    """When the attacks ran, as rules or a CSV of them; all else is benign. Or a file with a label for each packet."""
    train: Share = Field(0.8, lt=1)
    """The leading share that detectors learn from and are calibrated on. The rest is replayed."""
    attacks: Literal["keep", "drop"] = "keep"
    """`drop` leaves out the flows that are labelled as attacks, and keeps just the background."""
    speed: float = Field(1.0, gt=0, le=1e6)
    """2 replays twice as fast."""
    begin: Seconds = 0.0
    """Leave out what comes earlier than this, counted from the first flow."""
    end: Seconds | None = None
    """Leave out what comes later than this."""
    longest_gap: Seconds = Field(60.0, gt=0)
    """After `speed`, longer gaps are cut to this: between a capture's packets, or the starts of a log's flows."""
    source: Names | None = Field(None, alias="from")
    """On a topology of your own: the hosts that stand in for the recording's clients."""
    to: Names | None = None
    """On a topology of your own: the hosts or balancers that stand in for its servers."""
