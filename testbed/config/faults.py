"""The `faults` section of a scenario."""

import math
from typing import Literal, Self

from pydantic import Field, model_validator

from notation import Names, Seconds
from topology.settings import Link

_KINDS = ("stop_detector", "stop_host", "partition", "link", "poison", "tamper", "join")
_TAMPERING = ("alter", "impersonate")


class Fault(Link):
    """With `link`, the settings that are left out keep their values. Of two faults on a link, the later listed wins."""

    at: Seconds
    """When it begins."""
    length: Seconds | None = Field(None, alias="for", gt=0)
    """How long it lasts. To the end by default."""
    every: Seconds | None = Field(None, ge=1)
    """From one beginning to the next. It needs `for`."""
    stop_detector: Names | None = None
    """End these hosts' detector processes. They come back with no memory."""
    stop_host: Names | None = None
    """Also cut their links. A balancer goes on sending to them."""
    partition: tuple[Names, Names] | None = None
    """Drop all packets between these two sets of hosts."""
    link: str | None = None
    """A name as under `topology.links`, to which the link settings of this fault apply."""
    down: bool = False
    """The link carries nothing."""
    poison: Names | None = None
    """These hosts lie to their peers. Their own decisions do not count meanwhile."""
    tamper: Names | None = None
    """These hosts send false reports in other organisations' names. Their own messages stay true."""
    mode: Literal["quiet", "loud", "drift", "alter", "impersonate"] | None = None
    """With `poison`, liars hide the attacks that reach them, invent one, or invent one that grows from nothing.
    With `tamper`, hosts `alter` the reports that they pass on, or `impersonate` another organisation."""
    strength: float | None = Field(None, gt=0, le=1000)
    """Of the false change, as a multiple of what the commonest attack does to a host. By default 1."""
    join: Names | None = None
    """These hosts and their detectors are absent at all other times, and balancers pass them over."""

    @model_validator(mode="after")
    def _is_one_fault(self) -> Self:
        if sum(getattr(self, kind) is not None for kind in _KINDS) != 1:
            raise ValueError(f"give exactly one of {', '.join(_KINDS)}")
        if (self.down or any(getattr(self, name) is not None for name in Link.model_fields)) != bool(self.link):
            raise ValueError("`link` goes together with `down: true` or a new delay, jitter, loss, rate or queue")
        if bool(self.tamper) != (self.mode in _TAMPERING):
            raise ValueError("`tamper` goes together with `mode`: alter or impersonate")
        if bool(self.poison or self.tamper) != bool(self.mode) or (self.strength and not self.poison):
            raise ValueError("`poison` goes together with `mode`: quiet, loud or drift; and so does `strength`")
        if self.every and not (self.length and self.length < self.every):
            raise ValueError("`every` runs from one beginning to the next, so it needs a `for` that is shorter")
        return self

    @property
    def kind(self) -> str:
        return next(kind for kind in _KINDS if getattr(self, kind) is not None)

    def spans(self, duration: float) -> list[tuple[float, float]]:
        repeats = max(math.ceil((duration - self.at) / self.every), 1) if self.every else 1
        starts = [self.at + number * (self.every or 0) for number in range(repeats)]
        return [(start, start + (self.length or math.inf)) for start in starts]
