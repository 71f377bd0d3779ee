"""How much an emulated run can take: packets a second, agents, and time."""

from pathlib import Path

import numpy as np
import psutil

from benchmarks.figures import costs, failed, rates
from benchmarks.memory import mebibytes
from testbed.config.scenario import open_scenario
from testbed.engine.emulate.emulation import emulate
from testbed.plan.site import open_site
from testbed.plan.truth import find_truth
from testbed.plan.workload import plan_run
from testbed.system.progress import View
from testbed.training.prepare import prepare


def unshaped():
    return _carry(50_000, "with no link delay", "topology.links=null")


def shaped():
    return _carry(10_000, "on its own links")


def _carry(aim, how, *changes):
    site, outcome = _emulate("dos", [], View(), [f"traffic.browsing.rate={aim / 19:.0f}/s", *changes])
    packets, health = outcome.packets, outcome.health
    what = (
        f"dos.yaml {how} (shaping: {health['shaping']}); {packets['capture_drops']} packets lost, "
        f"the latest sent {health['latest_packet_ms']:.0f} ms late"
    )
    return _judged(rates(packets["sent_on_time"] / site.duration, aim, "packets/s", what), outcome)


def agents():
    watch = _Watch(10, "Pss")
    _, outcome = _emulate("scale", ["sweep=null", "topology.subnets.site.copies=10"], watch)
    most = {role: max(sample[role] for sample in watch.samples) for role in watch.samples[0]}
    what = "for each of 250 agents; in all: " + ", ".join(f"{role} {mib:,.0f} MiB" for role, mib in most.items())
    return _judged(costs(most["agents"] / 250, 16, "MiB", what), outcome)


def soak(minutes=30):
    watch = _Watch(minutes, "Pss_Anon")
    _, outcome = _emulate("dos", [f"duration={minutes}m"], watch)
    # The first tenth holds the attack and each process's first touch of its pages.
    tenths = np.array_split(np.array(watch.samples), 10)
    early, late = ({role: max(sample[role] for sample in tenths[n]) for role in watch.samples[0]} for n in (1, -1))
    steps = ", ".join(f"{role} {early[role]:.1f} to {late[role]:.1f}" for role in early)
    what = f"at the end of {minutes} minutes of dos.yaml, against its second tenth: {steps}"
    return _judged(costs(sum(late.values()), sum(early.values()), "MiB", what), outcome)


def _emulate(name, changes, view, load=()):
    """The detectors are trained without the changes in `load`, since what they learn does not alter their cost."""
    light, site = (open_site(open_scenario(Path(name), some)) for some in (changes, [*changes, *load]))
    models, workload = prepare(light, View().progress)[0], plan_run(site)
    return site, emulate(site, workload, models, find_truth(site, workload), None, view)


def _judged(result, outcome):
    return failed(result, "; ".join(outcome.invalid_reasons)) if outcome.invalid_reasons else result


class _Watch(View):
    """Every so many seconds of a run, the MiB of each kind of process."""

    def __init__(self, every, field):
        super().__init__()
        self.samples, self._every, self._field = [], every, field

    def update(self, now, packets, decisions):
        if not self._every * (len(self.samples) + 1) <= now < self._run.duration - self._every / 2:
            return
        parent = psutil.Process()
        (supervisor,) = (child for starter in parent.children() for child in starter.children())
        children = sorted(supervisor.children(), key=lambda child: (child.create_time(), child.pid))
        forks = [child for child in children if child.name() == supervisor.name()]
        *relay, sender = forks[: -len(self._run.hosts)]
        roles = {"parent": [parent], "supervisor": [supervisor], "relay": relay, "sender": [sender]}
        roles |= {"agents": forks[len(relay) + 1 :], "shells": [child for child in children if child not in forks]}
        self.samples.append({role: mebibytes(roles[role], self._field) for role in roles})
