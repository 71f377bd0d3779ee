"""What the seal is given, and the clock that everything in it shares."""

import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from testbed.engine.emulate.live.logs import Log, Logs
from testbed.engine.models import Model
from testbed.plan.site import Site

_SMALLEST_STEP_NS = 1_000_000  # gossip latency is reported in milliseconds


class Terminal(NamedTuple):
    """The descriptors for a prompt."""

    input: int
    output: int
    interrupts: int  # a byte comes for each Ctrl-C


@dataclass(frozen=True)
class Job:
    site: Site  # without its recording
    models: list[Model]
    port_maps: np.ndarray
    ring_frames: int
    logs: Logs
    workload: Log  # pickled; only the sender loads it, so the labels are never in an agent's memory
    truth: Log  # pickled, for the analyst alone
    poisoning: Log  # pickled, for liars alone
    terminal: Terminal | None = None

    @property
    def open_hosts(self) -> bool:
        """The hosts' kernels take part in the traffic."""
        return self.site.runs_programs or bool(self.terminal)

    @property
    def end(self) -> float:
        """When the last decision has been made, its alerts have spread, and the last packet has landed."""
        site, slowest = self.site, max((p.links["delay"] + p.links["jitter"]).max() for p in self.site.timeline)
        wan = max(p.links["delay"][site.plan.backbone.first_link :].max(axis=1).sum() for p in site.timeline)
        landed = site.duration + 4 * slowest + wan + 0.2
        return max(site.windows * site.window + site.scenario.gossip.deadline + 0.3, landed)


@dataclass(frozen=True)
class Clock:
    origin_ns: int  # Unix time, like the kernel's packet timestamps, of scenario time 0
    slowdown: float

    def at(self, unix_ns: int) -> float:
        return (unix_ns - self.origin_ns) / 1e9 / self.slowdown

    def now(self) -> float:
        return self.at(time.time_ns())

    def seconds_until(self, when: float) -> float:
        return max(when - self.now(), 0) * self.slowdown


class ClockWatch:
    """Notices a step of the wall clock, against the monotonic one. NTP's gradual corrections move both alike."""

    def __init__(self) -> None:
        self._least, self._most = self._offset()
        self._step = 0.0

    def step(self) -> float:
        """The first step since the watch began, in seconds and negative if backwards; 0 if there has been none."""
        if not self._step:
            least, most = self._offset()
            if least - self._most > _SMALLEST_STEP_NS or self._least - most > _SMALLEST_STEP_NS:
                self._step = (least - self._least) / 1e9
            # A reading that was held up gives wide bounds, which later ones narrow.
            if most - least < (self._most - self._least) / 2:
                self._least, self._most = least, most
        return self._step

    @staticmethod
    def _offset() -> tuple[int, int]:
        """Bounds on wall time less monotonic time: the process may be held up between the readings."""
        before, wall, after = time.monotonic_ns(), time.time_ns(), time.monotonic_ns()
        return wall - after, wall - before
