"""The processes in a seal: its first, and those that the first forks onto hosts."""

import contextlib
import os
import random
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from detector.plugins.guard import CrashNote
from notation import InputError, RunError
from testbed.engine.emulate.live.logs import Logs
from testbed.system.subprocesses import take_payload
from topology import seal
from topology.network import Network
from topology.probe import probe

_NICE = -15


class Stopped(BaseException):
    """Raised by SIGTERM, so that a process writes out what it has."""


@dataclass(frozen=True)
class Task:
    """A process to start."""

    name: str
    work: Callable[[], None]
    node: int | None = None  # in whose namespace it runs; by default in that of no host
    keeps: Sequence[int] = ()  # the only descriptors that it keeps, besides the logs


class Processes:
    """Starts tasks on a network, which it probes first."""

    def __init__(self, network: Network, logs: Logs) -> None:
        self._network, self._logs = network, logs
        self.running: dict[int, tuple[str, CrashNote]] = {}  # by pid: those that have neither ended nor been stopped
        logs.note("links", {"shaping": network.shaping, "probe": probe(network)})

    def start(self, task: Task) -> int:
        note = CrashNote()
        namespaces = [] if task.node is None else [self._network.namespace(self._network.name(task.node))]
        if pid := os.fork():
            self.running[pid] = task.name, note
            return pid
        status = 1
        try:
            signal.signal(signal.SIGTERM, _stop)
            _close_all_but([0, 1, 2, *task.keeps, *namespaces, *self._logs.descriptors])
            _reseed()
            note.adopt()
            for namespace in namespaces:
                seal.join(namespace)
            task.work()
            status = 0
        except Stopped:
            status = 2
        except (RunError, InputError, OSError) as error:
            self._logs.note("error", f"{error} (in {task.name})")
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            os._exit(status)

    def stop(self, pid: int) -> None:
        if self.running.pop(pid, None):
            os.kill(pid, signal.SIGTERM)

    def reap(self) -> None:
        """Take note of those that have ended, and log the ones that should not have."""
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            pid, code = ended[0], os.waitstatus_to_exitcode(ended[1])
            name, note = self.running.pop(pid, (None, None))
            if self._network.relay and pid == self._network.relay.pid:
                name = "the link relay"
            if note and (culprit := note.explain(code)):
                self._logs.note("error", f"{culprit} (in {name})")
            elif name and code:
                self._logs.note("lost", f"{name} ended with {'signal' if code < 0 else 'status'} {abs(code)}")


def _close_all_but(descriptors: list[int]) -> None:
    # Some Pythons, such as conda's, close a range one number at a time: stop at the table's end.
    end, kept = int(Path("/proc/self/status").read_text().split("FDSize:")[1].split()[0]), sorted({*descriptors})
    for low, high in zip(kept, [*kept[1:], end], strict=True):
        os.closerange(low + 1, high)


def _stop(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise Stopped


def _reseed() -> None:
    """Forked children would otherwise all draw the same numbers."""
    random.seed()
    np.random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _take_precedence() -> None:
    """Put the run before the machine's other work, where we are allowed to."""
    with contextlib.suppress(OSError):
        os.nice(_NICE - os.nice(0))
        Path("/proc/self/autogroup").write_text(str(_NICE))  # the share of this session, which is the seal's own


def main(work: Callable[[Any], None]) -> None:
    """Do that with the seal's payload, whose `logs` take any error."""
    job = take_payload()
    try:
        seal.enter()
        _take_precedence()
        work(job)
    except (RunError, InputError, OSError) as error:
        job.logs.note("error", str(error))
        os._exit(1)
    os._exit(0)  # no need to unwind: the kernel is quicker at it
