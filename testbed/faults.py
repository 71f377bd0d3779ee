"""The `faults` section of a scenario, and the timeline of plain data that both engines follow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from notation import Names, Seconds, SettingError
from topology.plan import Conditions, Plan, shape
from topology.settings import Link

_KINDS = ("stop_detector", "stop_host", "partition", "link", "poison", "join")
MOST_CHANGES = 2_000_000  # of the network, times its hosts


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
    mode: Literal["quiet", "loud", "drift"] | None = None
    """Liars hide the attacks that reach them, invent one, or invent one that grows from nothing."""
    strength: float | None = Field(None, gt=0, le=1000)
    """Of the lie, as a multiple of what the commonest attack does to a host. By default 1."""
    join: Names | None = None
    """These hosts and their detectors are absent at all other times, and balancers pass them over."""

    @model_validator(mode="after")
    def _is_one_fault(self) -> Self:
        if sum(getattr(self, kind) is not None for kind in _KINDS) != 1:
            raise ValueError(f"give exactly one of {', '.join(_KINDS)}")
        if (self.down or any(getattr(self, name) is not None for name in Link.model_fields)) != bool(self.link):
            raise ValueError("`link` goes together with `down: true` or a new delay, jitter, loss or rate")
        if bool(self.poison) != bool(self.mode) or (self.strength and not self.poison):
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


@dataclass(frozen=True)
class Phase(Conditions):
    stopped: np.ndarray  # by node: its detector is not running
    ignored: np.ndarray  # by node: its decisions do not count, since it lies or is absent
    absent: np.ndarray  # by node


def timeline(faults: Sequence[Fault], plan: Plan, duration: float) -> list[Phase]:
    """The state of things from each change on. Where faults overlap on a link, the one listed later wins."""
    changes = sum(2 * duration / fault.every for fault in faults if fault.every)
    if changes > (most := MOST_CHANGES // max(plan.hosts, 1000)):
        raise SettingError("faults", f"{changes:,.0f} changes is over this site's limit of {most:,}; raise `every`")
    phases, spans = [], [np.array(fault.spans(duration)) for fault in faults]
    joining = newcomers(faults, plan)
    for start in sorted({0.0}.union(*(times.ravel().tolist() for times in spans)) - {math.inf}):
        sound = plan.conditions()
        phase = Phase(start, sound.links, sound.sides, *np.zeros((3, len(plan.names)), bool))
        phase.absent[joining] = True
        for number, (fault, times) in enumerate(zip(faults, spans, strict=True)):
            if ((times[:, 0] <= start) & (start < times[:, 1])).any():
                _inflict(phase, fault, number, plan)
        phase.stopped[phase.absent] = phase.ignored[phase.absent] = True
        phase.links["loss"][np.flatnonzero(phase.absent)] = 1
        phases.append(phase)
    return phases


def newcomers(faults: Sequence[Fault], plan: Plan) -> list[int]:
    return [host for number, f in enumerate(faults) for host in plan.resolve(f.join or [], f"faults.{number}.join")]


def _inflict(phase: Phase, fault: Fault, number: int, plan: Plan) -> None:
    key = f"faults.{number}.{fault.kind}"
    if fault.link:
        links = plan.links_named(fault.link, key)
        shape(phase.links, links, Link(loss="100%") if fault.down else fault, key)
    elif fault.partition:
        one, other = (plan.resolve(side, key) for side in fault.partition)
        if both := set(one) & set(other):
            raise SettingError(key, f"{plan.names[min(both)]} is on both sides; keep it on one")
        phase.sides[0, one] |= 1 << number
        phase.sides[1, other] |= 1 << number
    elif fault.poison:
        phase.ignored[plan.resolve(fault.poison, key)] = True
    elif fault.join:
        phase.absent[plan.resolve(fault.join, key)] = False
    else:
        hosts = plan.resolve(fault.stop_host or fault.stop_detector or [], key, balancers=not fault.stop_host)
        phase.stopped[hosts] = True
        if fault.stop_host:
            phase.links["loss"][hosts] = 1
