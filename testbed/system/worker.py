"""Work in a process of its own: a cell of a sweep, training on a second core, or whatever runs a user's detector.

Whatever the work does to its process, the caller's goes on. The caller shows the progress, and says who ended the
other. A worker ends with its caller. It does not import the caller's main script, as `multiprocessing` would.
"""

import io
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from detector.plugins.guard import NOTE_BYTES, CrashNote
from detector.settings import CATALOGUE
from notation import InputError, RunError
from testbed.system.progress import View
from testbed.system.subprocesses import collect_seldom, python_environment

_T = TypeVar("_T")
_EXIT_S = 2  # for exit handlers; a thread that the user's code left running is not waited for
_POLL_S = 0.25
_STUCK_LIMITS = 6  # compiled code cannot be interrupted, so a call that stays there for this many limits is killed
_INTERRUPT = signal.SIGUSR1  # stands for Ctrl-C, which a terminal would otherwise deliver a second time


class Worker:
    """One piece of work at a time. It keeps to one thread and prints nothing, unless it is in the `foreground`."""

    def __init__(self, foreground: bool = False) -> None:
        self._stack, self._foreground, environment = ExitStack(), foreground, python_environment()
        self._connection, theirs = map(self._stack.enter_context, Pipe())
        note, self._printed = (self._stack.enter_context(tempfile.TemporaryFile("a+b")) for _ in range(2))  # noqa: SIM115
        note.truncate(NOTE_BYTES)
        self._note, descriptors = CrashNote(note.fileno()), (theirs.fileno(), note.fileno())
        pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": self._printed, "stderr": self._printed}
        if foreground:  # The order of a set of strings must repeat too. Thread pools stay as the caller has them.
            pipes, environment = {}, {"PYTHONHASHSEED": "0", **os.environ, "PYTHONPATH": environment["PYTHONPATH"]}
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve{descriptors}"]
        self.process = self._stack.enter_context(
            subprocess.Popen(command, pass_fds=descriptors, env=environment, **pipes)
        )
        theirs.close()

    def begin(self, work: Callable[[View], object]) -> None:
        """Without waiting for it. Its progress is not shown, unless the worker is in the foreground."""
        self._printed.truncate(0)
        self._connection.send((sys.argv, sys.path, self._foreground, pickle.dumps(work)))

    def call(self, work: Callable[[View], _T], view: View) -> _T:
        """Returns `work(view)`, or raises its error."""
        with suppress(OSError):  # it has died, which the lack of an ending shows
            self.begin(work)
        if not (ending := _follow(self.process, self._connection, self._note, view)):
            status = self.process.wait()
            self._printed.seek(0)
            last_words = self._printed.read().decode(errors="replace").strip().splitlines()[-1:]
            raise RunError(
                self._note.explain(status) or ": ".join([f"its process ended with status {status}", *last_words])
            )
        result, error, view.interrupted = ending
        if error:
            raise error
        return result

    def close(self) -> None:
        with self._stack:
            self.process.kill()


def isolated(detectors: Iterable[str], work: Callable[[View], _T], view: View) -> _T:
    """Returns `work(view)` or raises its error. With built-in detectors only, it stays in this process."""
    if all(use in CATALOGUE for use in detectors):
        return work(view)
    with closing(Worker(foreground=True)) as worker:
        try:
            return worker.call(work, view)
        finally:
            with suppress(subprocess.TimeoutExpired):
                worker.process.wait(_EXIT_S)


def _follow(child: subprocess.Popen, connection: Connection, note: CrashNote, view: View) -> tuple | None:
    """Pass on the child's calls until its last message, if one comes. A second Ctrl-C gives up on it."""
    interrupts: list[int] = []

    def interrupt(number: int, _: object) -> None:
        if interrupts:
            raise KeyboardInterrupt
        interrupts.append(number)
        child.send_signal(_INTERRUPT)

    # A handler, since an exception could come in the middle of a message. Only the main thread may set one.
    takes_ctrl_c = threading.current_thread() is threading.main_thread()
    takes_ctrl_c &= signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if takes_ctrl_c:
        signal.signal(signal.SIGINT, interrupt)
    pulse, silent_s = note.pulse(), 0.0
    try:
        while child.poll() is None or connection.poll():
            if not connection.poll(_POLL_S):  # a process that the child forked may hold the other end open
                before, pulse = pulse, note.pulse()
                silent_s = silent_s + _POLL_S if pulse == before else 0.0
                if (limit := pulse[1]) and silent_s > _STUCK_LIMITS * limit:
                    raise RunError(f"{note.culprit} hung for {silent_s:g} s in compiled code")
                continue
            try:
                name, arguments = connection.recv()
            except (EOFError, OSError):
                break
            if name == "end":
                return arguments
            if name == "print":
                print(*arguments, end="", flush=True)
            else:
                getattr(view, name)(*arguments)
    finally:
        if takes_ctrl_c:
            signal.signal(signal.SIGINT, signal.default_int_handler)
    if interrupts:
        raise KeyboardInterrupt
    return None


class _Remote(View):
    """The child's view, which is shown by the parent's."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._lock = connection, threading.RLock()
        for name in ("progress", "begin", "explain", "update", "say"):
            setattr(self, name, partial(self.send, name))

    def send(self, name: str, *arguments: Any) -> None:
        with self._lock:
            self._connection.send((name, arguments))


class _Printed(io.FileIO):
    """What the child prints goes through the parent, which keeps it clear of the progress bar."""

    def __init__(self, view: _Remote) -> None:
        super().__init__(1, "w", closefd=False)
        self._view, self._process = view, os.getpid()

    def write(self, data: Any) -> int:
        if os.getpid() != self._process:  # a fork must not write to the same connection
            return super().write(data)
        self._view.send("print", bytes(data).decode(errors="replace"))
        return len(data)


def serve(descriptor: int, note: int) -> None:
    """The worker's side. One in the foreground ends after its work, so that a user's exit handlers run."""
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(_INTERRUPT, signal.default_int_handler)
    collect_seldom()
    CrashNote(note).adopt()
    connection, foreground = Connection(descriptor), False
    orders: queue.SimpleQueue[tuple] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=[connection, orders], daemon=True).start()
    while not foreground:
        sys.argv[:], sys.path[:], foreground, work = orders.get()
        remote, result, error = _Remote(connection), None, None
        view = remote if foreground else View()
        try:
            if foreground:
                sys.stdout = io.TextIOWrapper(_Printed(remote), "utf-8", "backslashreplace", line_buffering=True)
            result = pickle.loads(work)(view)
        except BaseException as raised:
            error = raised
            if not isinstance(error, InputError | RunError):
                error.add_note(traceback.format_exc())
        signal.signal(_INTERRUPT, signal.SIG_IGN)
        sys.stdout.flush()
        sys.stdout = sys.__stdout__
        remote.send("end", result, error, view.interrupted)


def _listen(connection: Connection, orders: queue.SimpleQueue[tuple]) -> None:
    try:
        while True:
            orders.put(connection.recv())
    finally:  # the caller's end has closed
        os._exit(1)
