"""What a scenario's faults do to the network and its hosts, as plain data that both engines follow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from notation import SettingError
from testbed.config.faults import Fault
from topology.plan import Conditions, Plan, shape
from topology.settings import Link

MOST_CHANGES = 2_000_000  # of the network, times its hosts


@dataclass(frozen=True)
class Phase(Conditions):
    stopped: np.ndarray  # by node: its detector is not running
    ignored: np.ndarray  # by node: its decisions do not count, since it lies or is absent
    absent: np.ndarray  # by node


def make_timeline(faults: Sequence[Fault], plan: Plan, duration: float) -> list[Phase]:
    """The state of things from each change on. Where faults overlap on a link, the one listed later wins."""
    changes = sum(2 * duration / fault.every for fault in faults if fault.every)
    if changes > (most := MOST_CHANGES // max(plan.hosts, 1000)):
        raise SettingError("faults", f"{changes:,.0f} changes is over this site's limit of {most:,}; raise `every`")
    phases, spans = [], [np.array(fault.spans(duration)) for fault in faults]
    joining = newcomers(faults, plan)
    routes: dict[tuple, np.ndarray] = {(): plan.routes}  # by the links between routers that are down
    for start in sorted({0.0}.union(*(times.ravel().tolist() for times in spans)) - {math.inf}):
        sound = plan.conditions()
        phase = Phase(start, sound.links, sound.sides, sound.routes, *np.zeros((3, len(plan.names)), bool))
        phase.absent[joining] = True
        for number, (fault, times) in enumerate(zip(faults, spans, strict=True)):
            if ((times[:, 0] <= start) & (start < times[:, 1])).any():
                _inflict(phase, fault, number, plan)
        phase.stopped[phase.absent] = phase.ignored[phase.absent] = True
        phase.links["loss"][np.flatnonzero(phase.absent)] = 1
        down = phase.links["loss"].max(axis=1) >= 1
        if (key := tuple(np.flatnonzero(down[plan.backbone.first_link :]))) not in routes:
            routes[key] = plan.backbone.find_routes(plan.links["delay"], down)
        phases.append(replace(phase, routes=routes[key]))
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
    elif fault.tamper:
        plan.resolve(fault.tamper, key)  # the network is as it was, and only the names need checking
    elif fault.join:
        phase.absent[plan.resolve(fault.join, key)] = False
    else:
        hosts = plan.resolve(fault.stop_host or fault.stop_detector or [], key, balancers=not fault.stop_host)
        phase.stopped[hosts] = True
        if fault.stop_host:
            phase.links["loss"][hosts] = 1
