"""The process that starts a run's servers and programs, and watches over them."""

import os
import signal
import socket
import subprocess
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from notation import RunError
from testbed.engine.emulate.live.job import Clock, Job
from testbed.engine.emulate.live.unprivileged import Launcher
from testbed.plan.programs import Launch
from testbed.plan.servers import Listener
from topology import seal
from topology.plan import dotted
from traffic.servers import nginx

STARVED_SHARE = 0.5  # of a second, which one of its threads spent waiting for a processor
_START_S = 60  # for a server to listen
_TICK_S = 0.02
_NGINX_PRIORITY = 9  # above the agents, as if each host had a processor of its own


@dataclass(frozen=True)
class _Running:
    key: str
    host: int
    process: subprocess.Popen


class Programs:
    """`namespaces` are the hosts' descriptors."""

    def __init__(self, job: Job, namespaces: Sequence[int]) -> None:
        self._job, self._plan, self._namespaces, self._launcher = job, job.site.plan, namespaces, Launcher()
        self._servers: list[_Running] = []
        self._programs: list[tuple[_Running, Launch]] = []
        self._waits: dict[Path, int] = {}  # by thread: nanoseconds so far
        self._starved: set[str] = set()

    def run(self, wait_for_start: Callable[[], Clock]) -> None:
        site = self._job.site
        self._servers = [self._serve(listener) for listener in site.listeners]
        for server, listener in zip(self._servers, site.listeners, strict=True):
            self._await(server, listener.settings.port)
        clock, coming, looked = wait_for_start(), deque(site.launches), 0.0
        self._note_starved(None)
        while (now := clock.now()) < site.duration:
            while coming and coming[0].start <= now:
                launch = coming.popleft()
                self._programs.append((self._start(launch.key, launch.host, launch.words, launch.folder), launch))
            self._end_programs(now)
            if now >= looked + 1:
                self._require_servers()
                self._note_starved(now - looked)
                looked = now
            time.sleep(min(_TICK_S if self._programs else 0.2, clock.seconds_until(coming[0].start) if coming else 1))
        self._require_servers()
        self._end_programs(now)

    def _start(self, key: str, host: int, words: list[str], folder: Path) -> _Running:
        seal.join(self._namespaces[host])
        try:
            process = self._launcher.start(words, folder, self._job.logs.outputs[key, host].descriptor)
        except OSError as error:
            raise RunError(f"{key} cannot start on {self._plan.names[host]}: {error}") from None
        return _Running(key, host, process)

    def _serve(self, listener: Listener) -> _Running:
        settings = listener.settings
        if settings.run:
            return self._start(listener.key, listener.host, listener.words(self._plan), settings.folder)
        folder = self._launcher.scratch()
        nginx.prepare(folder, settings.port, settings.connections)
        words = [self._launcher.installed("nginx"), *nginx.arguments(folder)]
        server = self._start(listener.key, listener.host, words, folder)
        with suppress(PermissionError):
            os.sched_setscheduler(server.process.pid, os.SCHED_FIFO, os.sched_param(_NGINX_PRIORITY))
        return server

    def _await(self, server: _Running, port: int) -> None:
        """Until it takes a connection from its own host, which no capture sees."""
        seal.join(self._namespaces[server.host])
        address, give_up = (dotted(self._plan.address[server.host]), port), time.monotonic() + _START_S
        while time.monotonic() < give_up:
            self._require_servers()
            with suppress(ConnectionRefusedError, TimeoutError), socket.create_connection(address, 1):
                return
            time.sleep(_TICK_S)
        problem = f"did not listen at {address[0]}:{port} within {_START_S} s; bind it to 0.0.0.0 and that `port`"
        raise self._failure(server, problem)

    def _require_servers(self) -> None:
        for server in self._servers:
            if (status := server.process.poll()) is not None:
                raise self._failure(server, f"ended with {'signal' if status < 0 else 'status'} {abs(status)}")

    def _failure(self, running: _Running, problem: str) -> RunError:
        printed = self._job.logs.outputs[running.key, running.host].last_lines()
        lines = f"Its last lines:\n{printed}" if printed else "It printed nothing."
        return RunError(f"{running.key} on {self._plan.names[running.host]} {problem}. {lines}")

    def _end_programs(self, now: float) -> None:
        """Note those that have ended, and stop those whose time is up. Their children go with them."""
        for running, launch in list(self._programs):
            if (status := running.process.poll()) is None and now < launch.end:
                continue
            with suppress(ProcessLookupError):
                os.killpg(running.process.pid, signal.SIGKILL)
            running.process.wait()
            self._programs.remove((running, launch))
            times = {"start_s": launch.start, "end_s": now, "status": status}
            self._job.logs.note("program", {"name": launch.key, "host": self._plan.names[launch.host]} | times)

    def _note_starved(self, seconds: float | None) -> None:
        """Those that waited too long for a processor since the last look, which was so many seconds ago."""
        running = [*self._servers, *(own for own, _ in self._programs)]
        sessions, waits = {own.process.pid: own for own in running}, {}
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError):  # it has just ended
                if own := sessions.get(os.getsid(int(pid))):
                    for thread in Path("/proc", pid, "task").iterdir():
                        waits[thread] = int((thread / "schedstat").read_text().split()[1])
                        share = (waits[thread] - self._waits.get(thread, 0)) / 1e9 / seconds if seconds else 0
                        if share > STARVED_SHARE and own.key not in self._starved:
                            self._starved.add(own.key)
                            where = f"{own.key} on {self._plan.names[own.host]}"
                            self._job.logs.note("starved", f"{where} waited for a processor {share:.0%} of a second")
        self._waits = waits
