"""The first process in the seal. It builds the network, starts the others, and inflicts the faults.

It ends when the run does or when its standard input closes, and the kernel then removes everything.
"""

import gc
import math
import mmap
import os
import select
import sys
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from detector.gossip.keys import make_keyrings
from notation import RunError
from testbed.engine.emulate.live.agent import Agent, rehearse
from testbed.engine.emulate.live.analyst import run_analyst
from testbed.engine.emulate.live.clients import run_clients
from testbed.engine.emulate.live.firewall import Firewall
from testbed.engine.emulate.live.hosts import open_hosts
from testbed.engine.emulate.live.job import Clock, ClockWatch, Job
from testbed.engine.emulate.live.pcaps import run_pcaps
from testbed.engine.emulate.live.processes import Processes, Stopped, Task, main
from testbed.engine.emulate.live.programs import Programs
from testbed.engine.emulate.live.prompt import prompt_task
from testbed.engine.emulate.live.sender import run_sender
from testbed.engine.emulate.live.unprivileged import mount_scratch
from testbed.plan.timeline import Phase
from topology.network import Network
from traffic.capture import Capture

_START_DELAY_S = 0.1
_PATIENCE_S = 900  # for the next process to be ready; a software-emulated processor takes minutes
_WRITE_OUT_S = 2  # for a process that is stopped at the end


class _Barrier:
    """Holds processes back until all are ready, and then gives them one clock."""

    def __init__(self, slowdown: float) -> None:
        (self._ready_in, self._ready_out), (self._go_in, self._go_out) = os.pipe(), os.pipe()
        self._origin, self._slowdown = np.frombuffer(mmap.mmap(-1, 8), np.int64), slowdown
        self.descriptors = [self._ready_out, self._go_in]  # that a process needs

    def wait(self) -> Clock:
        """In a process that is ready. One that is started during the run does not wait."""
        if not self._origin[0]:
            os.write(self._ready_out, b".")
            os.close(self._ready_out)
            os.read(self._go_in, 1)  # returns in every process at once, when the other end closes
        if not self._origin[0]:  # the supervisor has died
            raise Stopped
        return Clock(int(self._origin[0]), self._slowdown)

    def await_all(self, count: int) -> None:
        os.close(self._ready_out)
        waiting = select.poll()  # on a large network, the pipe's number is past what select can take
        waiting.register(self._ready_in)
        while count:
            if not waiting.poll(1000 * _PATIENCE_S):
                raise RunError(f"{count} processes were not ready after {_PATIENCE_S} s; is the machine overloaded?")
            if not (ready := os.read(self._ready_in, count)):
                raise RunError("a process died while starting; is the machine out of memory?")
            count -= len(ready)

    def go(self, delay: float) -> Clock:
        self._origin[0] = time.time_ns() + int(delay * 1e9)
        os.close(self._go_out)
        return self.wait()


class Supervisor:
    def __init__(self, job: Job) -> None:
        self._job, self._site, slowdown = job, job.site, job.site.scenario.slowdown
        self._network = Network(job.site.plan, job.site.timeline, slowdown, job.site.scenario.seed % 2**32)
        self._processes, self._start = Processes(self._network, job.logs), _Barrier(slowdown)
        self._network.arm(job.port_maps, job.site.peering.beyond_nats)
        if job.open_hosts:
            open_hosts(self._network, job.site)
        if job.logs.outputs:
            mount_scratch()
        self._agents: dict[int, int] = {}  # their pids
        self._keyrings = make_keyrings(job.site.peering.organisation)
        shape = len(job.models), len(job.site.agents), job.site.windows if job.site.deployment.lag else 0
        self._verdicts = np.ndarray(shape, np.int8, mmap.mmap(-1, math.prod(shape) + 1))
        self._verdicts[:] = -1

    def run(self) -> None:
        job, relay = self._job, self._network.relay
        for task in self._services():
            self._processes.start(task)
        self._load_detectors()
        self._match_agents(self._site.timeline[0])
        self._start.await_all(len(self._processes.running))
        self._network.apply(self._site.timeline[0])
        if relay:
            relay.counters[:] = 0
        self._watch, self._clock = ClockWatch(), self._start.go(_START_DELAY_S + len(self._agents) / 2000)
        job.logs.note("origin", self._clock.origin_ns)
        for phase in self._site.timeline[1:]:
            if phase.start >= job.end or not self._wait(phase.start):
                break
            self._network.apply(phase)
            self._match_agents(phase)
            times = {"planned_s": phase.start, "applied_s": self._clock.now()}
            job.logs.note("phase", times | {"detectors_running": len(self._agents)})
        self._finish()
        if relay:
            job.logs.note("relay", dict(zip(relay.counters.dtype.names or (), relay.counters[0].tolist(), strict=True)))

    def _services(self) -> list[Task]:
        """The processes that last as long as the run."""
        job, start = self._job, self._start
        wires = {host: self._network.wire_socket(host) for host in range(job.site.plan.hosts)}
        keeps = [*start.descriptors, job.workload.descriptor, *(wire.fileno() for wire in wires.values())]
        tasks = [Task("the sender", lambda: run_sender(job, wires, start.wait), keeps=keeps)]
        nodes = range(job.site.plan.hosts + len(job.site.plan.balancers))
        spaces = [self._network.namespace(self._network.name(node)) for node in nodes]
        keeps = [*start.descriptors, *spaces]
        if job.logs.outputs:
            tasks.append(Task("the programs", lambda: Programs(job, spaces).run(start.wait), keeps=keeps))
        if job.logs.pcaps:
            tasks.append(Task("the pcap writer", lambda: run_pcaps(job, spaces, start.wait), keeps=keeps))
        if job.site.listeners:
            keeps = [*keeps, job.workload.descriptor]
            tasks.append(Task("the clients", lambda: run_clients(job, spaces, start.wait), keeps=keeps))
        if job.site.scenario.response:
            by_name = dict(zip(job.site.plan.names, spaces, strict=False))
            by_name |= {name: self._network.namespace(name) for name in map(job.site.plan.gateway_of, nodes)}
            keeps = [*start.descriptors, *by_name.values()]
            tasks.append(Task("the firewall", lambda: Firewall(job, by_name).run(start.wait), keeps=keeps))
        if job.terminal:
            prompt = prompt_task(job, self._network, job.terminal, start.wait)
            tasks.append(replace(prompt, keeps=[*prompt.keeps, *start.descriptors]))
        if job.site.deployment.lag:
            keeps = [*start.descriptors, job.truth.descriptor]
            tasks.append(Task("the analyst", lambda: run_analyst(job, self._verdicts, start.wait), keeps=keeps))
        return tasks

    def _agent(self, agent: int, first_window: int) -> Task:
        def work() -> None:
            Agent(self._job, self._detectors, agent, self._keyrings[agent], self._verdicts).run(
                self._start.wait(), first_window
            )

        keeps = self._start.descriptors + ([self._job.poisoning.descriptor] if self._site.liars[agent] else [])
        return Task(f"the detector on {self._site.names[agent]}", work, int(self._site.agents[agent]), keeps)

    def _load_detectors(self) -> None:
        """Once, with their compiled code, so that all agents share the memory."""
        self._detectors = [model.deploy(self._site.deployment) for model in self._job.models]
        if torch := sys.modules.get("torch"):
            torch.backends.mkldnn.enabled = False  # setting up its LSTM costs more than one host's one window does
        rehearse(self._job, self._detectors, 0)
        Capture("lo", 0, 0, 1).read(0, self._site.scenario.slowdown)
        gc.freeze()

    def _match_agents(self, phase: Phase) -> None:
        """Stop and start agents, so that those run which should in this phase."""
        stopped, first_window = phase.stopped[self._site.agents], math.ceil(phase.start / self._site.window - 1e-9)
        for agent in np.flatnonzero(stopped).tolist():
            if agent in self._agents:
                self._processes.stop(self._agents.pop(agent))
        for agent in np.flatnonzero(~stopped).tolist():
            if agent not in self._agents:
                self._agents[agent] = self._processes.start(self._agent(agent, first_window))

    def _wait(self, until: float, done: Callable[[], bool] = lambda: False) -> bool:
        """False if the run is to end early."""
        while not self._watch.step() and self._clock.now() < until and not done():
            if select.select([sys.stdin], [], [], min(self._clock.seconds_until(until), 0.1))[0]:
                return False
            self._processes.reap()
        return not self._watch.step()

    def _finish(self) -> None:
        job, running = self._job, self._processes.running
        patience = (10 + len(self._agents) / 10) / self._clock.slowdown
        if self._wait(job.end) and self._wait(job.end + patience, lambda: not running) and running:
            job.logs.note("lost", f"{next(reversed(running.values()))[0]} did not finish")
        if step := self._watch.step():
            job.logs.note("clock_step", {"seconds": step, "noticed_s": self._clock.now() - step / self._clock.slowdown})
        left, give_up = [*running], time.monotonic() + _WRITE_OUT_S
        for pid in left:
            self._processes.stop(pid)
        while (left := [pid for pid in left if not os.waitpid(pid, os.WNOHANG)[0]]) and time.monotonic() < give_up:
            time.sleep(0.01)


if __name__ == "__main__":
    main(lambda job: Supervisor(job).run())
