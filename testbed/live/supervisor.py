"""The first process in the seal. It builds the network, starts the others, and inflicts the faults.

It ends when the run does or when its standard input closes, and the kernel then removes everything.
"""

import contextlib
import gc
import math
import mmap
import os
import random
import secrets
import select
import signal
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from detector.guard import CrashNote
from notation import InputError, RunError
from testbed.live.agent import Agent, rehearse
from testbed.live.analyst import run_analyst
from testbed.live.job import Clock, ClockWatch, Job
from testbed.live.logs import Logs
from testbed.live.sender import run_sender
from testbed.processes import take_payload
from topology import seal
from topology.network import Network
from topology.probe import probe
from traffic.capture import Capture

_START_DELAY_S = 0.1
_PATIENCE_S = 900  # for the next process to be ready; a software-emulated processor takes minutes
_NICE = -15


class _Stopped(BaseException):
    """Raised by SIGTERM, so that a process writes out what it has."""


@dataclass
class Processes:
    logs: Logs
    names: dict[int, str] = field(default_factory=dict)  # of those that should be running, by pid
    notes: dict[int, CrashNote] = field(default_factory=dict)  # by pid

    def start(self, name: str, keep: list[int], work: Callable[[], None]) -> int:
        """Fork. The child keeps only the logs and those descriptors."""
        note = CrashNote()
        if pid := os.fork():
            self.names[pid], self.notes[pid] = name, note
            return pid
        status = 1
        try:
            signal.signal(signal.SIGTERM, _stop)
            kept = sorted({0, 1, 2, *keep, *self.logs.descriptors})
            # Some Pythons, such as conda's, close a range one number at a time: stop at the table's end.
            end = int(Path("/proc/self/status").read_text().split("FDSize:")[1].split()[0])
            for low, high in zip(kept, [*kept[1:], end], strict=True):
                os.closerange(low + 1, high)
            _reseed()
            note.adopt()
            work()
            status = 0
        except _Stopped:
            status = 2
        except (RunError, InputError, OSError) as error:
            self.logs.note("error", f"{error} (in {name})")
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            os._exit(status)

    def stop(self, pids: list[int]) -> None:
        for pid in pids:
            if self.names.pop(pid, None):
                os.kill(pid, signal.SIGTERM)

    def reap(self) -> None:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            name, code = self.names.pop(ended[0], None), os.waitstatus_to_exitcode(ended[1])
            note = self.notes.pop(ended[0], None)
            if name and note and (culprit := note.explain(code)):
                self.logs.note("error", f"{culprit} (in {name})")
            elif name and code:
                self.logs.note("lost", f"{name} ended with {'signal' if code < 0 else 'status'} {abs(code)}")


def supervise(job: Job) -> None:
    site, logs, processes = job.site, job.logs, Processes(job.logs)
    slowdown = site.scenario.slowdown
    _take_precedence()
    network = Network(site.plan, site.timeline, slowdown, site.scenario.seed % 2**32)
    if network.relay:
        processes.names[network.relay.pid] = "the link relay"
    logs.note("links", {"shaping": network.shaping, "probe": probe(network)})
    network.arm(job.lanes)

    (ready_in, ready_out), (go_in, go_out) = os.pipe(), os.pipe()
    origin = np.frombuffer(mmap.mmap(-1, 8), np.int64)

    def wait_for_start() -> Clock:
        if not origin[0]:
            os.write(ready_out, b".")
            os.close(ready_out)
            os.read(go_in, 1)  # returns in every process at once, when the other end closes
        if not origin[0]:  # the supervisor has died
            raise _Stopped
        return Clock(int(origin[0]), slowdown)

    wires = {host: network.wire_socket(host) for host in range(site.plan.hosts)}
    keep = [ready_out, go_in, job.workload.descriptor, *(wire.fileno() for wire in wires.values())]
    processes.start("the sender", keep, lambda: run_sender(job, wires, wait_for_start))

    shape = len(job.models), len(site.agents), site.windows * bool(site.deployment.lag)
    verdicts = np.ndarray(shape, np.int8, mmap.mmap(-1, math.prod(shape) + 1))
    if site.deployment.lag:
        verdicts[:] = -1
        keep = [ready_out, go_in, job.truth.descriptor]
        processes.start("the analyst", keep, lambda: run_analyst(job, verdicts, wait_for_start))

    detectors, key = [model.deploy(site.deployment) for model in job.models], secrets.token_bytes(32)
    if torch := sys.modules.get("torch"):
        torch.backends.mkldnn.enabled = False  # setting up its LSTM costs more than one host's one window does
    rehearse(job, detectors, 0)
    Capture("lo", 0, 0, 1).read(0, slowdown)  # loads its compiled code once, for all agents to share
    gc.freeze()

    def start_agent(agent: int, first_window: int) -> int:
        namespace = network.namespace(network.name(site.agents[agent]))

        def work() -> None:
            seal.join(namespace)
            Agent(job, detectors, agent, key, verdicts).run(wait_for_start(), first_window)

        keep = [namespace, ready_out, go_in, *[job.lies.descriptor] * bool(site.liars[agent])]
        return processes.start(f"the detector on {site.names[agent]}", keep, work)

    pids = {agent: start_agent(agent, 0) for agent in np.flatnonzero(~site.timeline[0].stopped[site.agents]).tolist()}
    os.close(ready_out)
    _await_ready(ready_in, len(processes.names) - bool(network.relay))
    network.apply(site.timeline[0])
    watch = ClockWatch()
    origin[0] = time.time_ns() + int((_START_DELAY_S + len(pids) / 2000) * 1e9)
    clock = Clock(int(origin[0]), slowdown)
    if network.relay:
        network.relay.tally[:] = 0
    logs.note("origin", clock.origin_ns)
    os.close(go_out)

    def wait(until: float, done: Callable[[], bool] = lambda: False) -> bool:
        """False if the run is to end early."""
        while not watch.step() and clock.now() < until and not done():
            if select.select([sys.stdin], [], [], min(clock.seconds_until(until), 0.1))[0]:
                return False
            processes.reap()
        return not watch.step()

    def finished() -> bool:
        return set(processes.names) <= {network.relay and network.relay.pid}

    for phase in [phase for phase in site.timeline[1:] if phase.start < job.end]:
        if not wait(phase.start):
            break
        network.apply(phase)
        stopped = phase.stopped[site.agents]
        processes.stop([pids.pop(agent) for agent in [*pids] if stopped[agent]])
        first_window = math.ceil(phase.start / site.window - 1e-9)
        pids |= {a: start_agent(a, first_window) for a in np.flatnonzero(~stopped).tolist() if a not in pids}
        logs.note("phase", {"planned_s": phase.start, "applied_s": clock.now(), "detectors_running": len(pids)})
    if wait(job.end) and wait(job.end + (10 + len(pids) / 10) / slowdown, finished) and not finished():
        logs.note("lost", f"{next(reversed(processes.names.values()))} did not finish")
    if step := watch.step():
        logs.note("clock_step", {"seconds": step, "noticed_s": clock.now() - step / slowdown})
    for pid in set(processes.names) - {network.relay and network.relay.pid}:
        os.kill(pid, signal.SIGTERM)
    for _ in range(200):
        if finished():
            break
        time.sleep(0.01)
        for pid in [pid for pid in processes.names if os.waitpid(pid, os.WNOHANG)[0]]:
            del processes.names[pid]
    if network.relay:
        tally = network.relay.tally
        logs.note("relay", dict(zip(tally.dtype.names or (), tally[0].tolist(), strict=True)))


def _await_ready(pipe: int, count: int) -> None:
    """Each process writes one byte, and closes its end."""
    waiting = select.poll()  # on a large network, the pipe's number is past what select can take
    waiting.register(pipe)
    while count:
        if not waiting.poll(1000 * _PATIENCE_S):
            raise RunError(f"{count} processes were not ready after {_PATIENCE_S} s; is the machine overloaded?")
        if not (ready := os.read(pipe, count)):
            raise RunError("a process died while starting; is the machine out of memory?")
        count -= len(ready)


def _take_precedence() -> None:
    """Put the run before the machine's other work, where we are allowed to."""
    with contextlib.suppress(OSError):
        os.nice(_NICE - os.nice(0))
        Path("/proc/self/autogroup").write_text(str(_NICE))  # the share of this session, which is the seal's own


def _stop(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise _Stopped


def _reseed() -> None:
    """Forked children would otherwise all draw the same numbers."""
    random.seed()
    np.random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def main(work: Callable[[Any], None]) -> None:
    """Do that with the seal's payload, whose `logs` take any error."""
    job = take_payload()
    try:
        seal.enter()
        work(job)
    except (RunError, InputError, OSError) as error:
        job.logs.note("error", str(error))
        os._exit(1)
    os._exit(0)  # no need to unwind: the kernel is quicker at it


if __name__ == "__main__":
    main(supervise)
