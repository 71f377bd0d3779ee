"""The `faults` section of a scenario, and the timeline of plain data that both engines follow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from notation import Names, Seconds, SettingError
from topology.plan import Conditions, Plan, shape
from topology.settings import Link

_KINDS = ("stop_detector", "stop_host", "partition", "link")


class Fault(Link):
    at: Seconds
    """When it begins."""
    length: Seconds | None = Field(None, alias="for", gt=0)
    """How long it lasts. To the end by default."""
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

    @model_validator(mode="after")
    def _is_one_fault(self) -> Self:
        if sum(getattr(self, kind) is not None for kind in _KINDS) != 1:
            raise ValueError(f"give exactly one of {', '.join(_KINDS)}")
        if (self.down or any(getattr(self, name) is not None for name in Link.model_fields)) != bool(self.link):
            raise ValueError("`link` goes together with `down: true` or a new delay, jitter, loss or rate")
        return self

    @property
    def kind(self) -> str:
        return next(kind for kind in _KINDS if getattr(self, kind) is not None)

    @property
    def end(self) -> float:
        return self.at + (self.length or math.inf)


@dataclass(frozen=True)
class Phase(Conditions):
    stopped: np.ndarray  # by node: its detector is not running


def timeline(faults: Sequence[Fault], plan: Plan) -> list[Phase]:
    """The state of things from each change on. Where faults overlap on a link, the one listed later wins."""
    phases = []
    for start in sorted({0.0, *(f.at for f in faults), *(f.end for f in faults)} - {math.inf}):
        sound = plan.conditions()
        phase = Phase(start, sound.links, sound.sides, np.zeros(len(plan.names), bool))
        for number, fault in enumerate(faults):
            if fault.at <= start < fault.end:
                _inflict(phase, fault, number, plan)
        phases.append(phase)
    return phases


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
    else:
        hosts = plan.resolve(fault.stop_host or fault.stop_detector or [], key, balancers=not fault.stop_host)
        phase.stopped[hosts] = True
        if fault.stop_host:
            phase.links["loss"][hosts] = 1
