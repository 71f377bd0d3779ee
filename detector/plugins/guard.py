"""Calls into a user's code: a time limit, a working folder of its own, and errors that name the file and line."""

import mmap
import os
import signal
import struct
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from notation import RunError

NOTE_BYTES = 4096
_TICKS = 10  # looks at a call within its limit
_PULSE = struct.Struct("dd")  # when Python last ran in the call, and the call's limit


class CrashNote:
    """Shared memory that names the user's code while it runs, for the parent to read if the process ends there."""

    def __init__(self, descriptor: int = -1) -> None:
        self._memory = mmap.mmap(descriptor, NOTE_BYTES)

    def adopt(self) -> None:
        """In the child: from now on, guards write here."""
        global _note
        _note = self

    def write(self, text: bytes, limit: float = 0.0) -> None:
        note = (_PULSE.pack(time.monotonic(), limit) + text)[: NOTE_BYTES - 1] + b"\0"
        self._memory[: len(note)] = note

    def pulse(self) -> tuple[float, float]:
        """A value that changes for as long as a call can be interrupted, and its limit, which is 0 between calls."""
        return _PULSE.unpack_from(self._memory)

    @property
    def culprit(self) -> str:
        return os.fsdecode(self._memory[_PULSE.size :].partition(b"\0")[0])

    def explain(self, status: int) -> str | None:
        """Why the child ended, if that was in a user's code. A negative status is a signal."""
        if self.culprit:
            return f"{self.culprit} ended its process with {'signal' if status < 0 else 'status'} {abs(status)}"
        return None


class _Hung(BaseException):
    """Not an Exception, so that the user's own handlers do not swallow it."""


class _Timer:
    """Counts the time for which a call computes or sleeps, and not that for which it waits for a processor."""

    def __init__(self) -> None:
        self.limit, self.culprit = 0.0, b""
        self._began = self._spent = self._overdue = 0.0  # of the call that is under way
        self._ticked = self._cpu = self._queued = 0.0  # the clocks at the last tick

    def restart(self) -> None:
        self._began = time.monotonic()

    def tick(self, *_: object) -> None:
        _note.write(self.culprit, self.limit)
        now, cpu, queued = time.monotonic(), time.process_time(), _queued_s()
        worked, waited = cpu - self._cpu, max(queued - self._queued, 0)
        if self._ticked < self._began:  # the call's first tick
            self._spent, self._overdue = min(worked, max(now - self._began - waited, 0)), 0
        else:  # ticks merge while a process is suspended, so that costs one tick however long it lasts
            elapsed = now - self._ticked
            self._spent += max(min(worked, elapsed), min(elapsed, self.limit / _TICKS) - waited)
        self._ticked, self._cpu, self._queued = now, cpu, queued
        if self._spent < self.limit:
            return
        self._overdue += 1
        if self._overdue > _TICKS:  # a bare `except:` swallows even _Hung
            _note.write(self.culprit + f" hung for {self.limit:g} s and would not stop, which".encode())
            os._exit(1)
        raise _Hung


def _queued_s() -> float:
    """How long this process's threads have waited for a processor. Only Linux tells."""
    nanoseconds = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # the thread has just ended
            nanoseconds += int(path.read_bytes().split()[1])
    return nanoseconds / 1e9


_note, _timer = CrashNote(), _Timer()
_tick = _timer.tick
next_call = _timer.restart  # within one guard, gives the next call the whole limit


@dataclass
class Guard:
    file: str
    name: str  # of the class
    folder: str | None = None  # its working folder, if it has changed that

    @contextmanager
    def __call__(self, limit: float) -> Iterator[None]:
        if signal.getsignal(signal.SIGALRM) is not _tick:
            signal.signal(signal.SIGALRM, _tick)
        ours = os.getcwd()
        _timer.limit, _timer.culprit = limit, os.fsencode(f"{self.file}: {self.name}")
        _timer.restart()
        _note.write(_timer.culprit, limit)
        signal.setitimer(signal.ITIMER_REAL, limit / _TICKS, limit / _TICKS)
        try:
            if self.folder:
                os.chdir(self.folder)
            yield
        except (Exception, SystemExit, _Hung) as error:
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == self.file]
            line = lines[-1] if lines else getattr(error, "lineno", 1)
            problem = f"hung for {limit:g} s" if isinstance(error, _Hung) else f"raised {type(error).__name__}: {error}"
            raise RunError(f"{self.file}:{line}: {self.name} {problem}") from None
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            _note.write(b"")
            self._return_to(ours)

    def _return_to(self, ours: str) -> None:
        try:
            theirs = os.getcwd()
        except FileNotFoundError:  # it worked in a temporary folder, which is gone
            theirs = None
        self.folder = None if theirs == ours else theirs
        if theirs != ours:
            os.chdir(ours)
