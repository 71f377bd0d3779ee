"""The process that starts a run's servers, programs and outside detectors, and watches over them."""

import os
import signal
import socket
import subprocess
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from detector.outside import suricata
from notation import RunError
from testbed.engine.emulate.live.job import Clock, Job
from testbed.engine.emulate.live.unprivileged import Launcher
from testbed.engine.outside import suricata_sensors
from testbed.plan.programs import Launch
from testbed.plan.servers import Listener
from testbed.system.installed import last_lines, memory_mib, unprivileged_ids
from topology import seal
from topology.plan import LIVE_PORT, dotted
from traffic.servers import nginx

STARVED_SHARE = 0.5  # of a second, which one of its threads spent waiting for a processor
_START_S = 60  # for a server or a detector to be ready
_TICK_S = 0.02
_NGINX_PRIORITY = 9  # above the agents, as if each host had a processor of its own


@dataclass(frozen=True)
class _Running:
    key: str
    host: int
    process: subprocess.Popen


class Programs:
    """`namespaces` are the descriptors of the hosts and balancers."""

    def __init__(self, job: Job, namespaces: Sequence[int]) -> None:
        self._job, self._plan, self._namespaces, self._launcher = job, job.site.plan, namespaces, Launcher()
        self._servers: list[_Running] = []
        self._sensors: list[_Running] = []  # outside detectors
        self._programs: list[tuple[_Running, Launch]] = []
        self._waits: dict[Path, int] = {}  # by thread: nanoseconds so far
        self._starved: set[str] = set()

    def run(self, wait_for_start: Callable[[], Clock]) -> None:
        site = self._job.site
        self._servers = [self._serve(listener) for listener in site.listeners]
        self._sensors = [self._watch(*sensor) for sensor in suricata_sensors(site, self._job.models)]
        for server, listener in zip(self._servers, site.listeners, strict=True):
            address = dotted(self._plan.address[server.host]), listener.settings.port
            advice = "bind it to 0.0.0.0 and that `port`"
            self._await(server, partial(self._listens, server, address), "listen at {}:{}".format(*address), advice)
        for sensor in self._sensors:
            self._await(sensor, partial(self._captures, sensor), "start", "monitor fewer hosts with it")
        clock, coming, looked = wait_for_start(), deque(site.launches), 0.0
        cpu_at_start = [_cpu_seconds(sensor.process.pid) for sensor in self._sensors]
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
        for sensor, before in zip(self._sensors, cpu_at_start, strict=True):
            pid = sensor.process.pid
            cost = {"cpu_s": _cpu_seconds(pid) - before, "memory_mib": memory_mib(pid)}
            self._job.logs.note("sensor", {"key": sensor.key} | cost)
            sensor.process.terminate()  # it then says how many packets it lost
        for sensor in self._sensors:
            sensor.process.wait()

    def _start(self, key: str, host: int, words: list[str], folder: Path, captures: bool = False) -> _Running:
        seal.join(self._namespaces[host])
        try:
            process = self._launcher.start(words, folder, self._job.logs.outputs[key, host].descriptor, captures)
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
        if not unprivileged_ids()[0]:  # it takes itself for root, and would hand its files to a user that is not there
            words += ["-g", "user root;"]
        server = self._start(listener.key, listener.host, words, folder)
        with suppress(PermissionError):
            os.sched_setscheduler(server.process.pid, os.SCHED_FIFO, os.sched_param(_NGINX_PRIORITY))
        return server

    def _watch(self, key: str, node: int, rules: str) -> _Running:
        folder, address = self._launcher.scratch(), dotted(self._plan.address[node])
        arguments = suricata.prepare(folder, rules, address, f"host {address} and not udp port {LIVE_PORT}")
        return self._start(key, node, [self._launcher.installed("suricata"), *arguments], folder, captures=True)

    def _await(self, running: _Running, ready: Callable[[], bool], what: str, advice: str) -> None:
        give_up = time.monotonic() + _START_S
        while not ready():
            self._require_servers()
            if time.monotonic() > give_up:
                raise self._failure(running, f"did not {what} within {_START_S} s; {advice}")
            time.sleep(_TICK_S)

    def _listens(self, server: _Running, address: tuple[str, int]) -> bool:
        """It takes a connection from its own host, which no capture sees."""
        seal.join(self._namespaces[server.host])
        with suppress(ConnectionRefusedError, TimeoutError), socket.create_connection(address, 1):
            return True
        return False

    def _captures(self, sensor: _Running) -> bool:
        return suricata.READY in self._output(sensor)

    def _output(self, running: _Running) -> bytes:
        """The end of it."""
        return self._job.logs.outputs[running.key, running.host].read()[-4000:].tobytes()

    def _require_servers(self) -> None:
        for server in (*self._servers, *self._sensors):
            if (status := server.process.poll()) is not None:
                raise self._failure(server, f"ended with {'signal' if status < 0 else 'status'} {abs(status)}")

    def _failure(self, running: _Running, problem: str) -> RunError:
        printed = last_lines(self._output(running))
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
        running = [*self._servers, *self._sensors, *(own for own, _ in self._programs)]
        groups, waits = {own.process.pid: own for own in running}, {}
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError):  # it has just ended
                if own := groups.get(os.getpgid(int(pid))):
                    for thread in Path("/proc", pid, "task").iterdir():
                        waits[thread] = int((thread / "schedstat").read_text().split()[1])
                        share = (waits[thread] - self._waits.get(thread, 0)) / 1e9 / seconds if seconds else 0
                        if share > STARVED_SHARE and own.key not in self._starved:
                            self._starved.add(own.key)
                            where = f"{own.key} on {self._plan.names[own.host]}"
                            self._job.logs.note("starved", f"{where} waited for a processor {share:.0%} of a second")
        self._waits = waits


def _cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9
