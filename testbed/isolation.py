"""Work that runs a user's detector gets a process of its own.

Whatever that code does to its process, the caller's goes on: it shows the progress, and says who ended the other.
"""

import io
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from detector.guard import NOTE_BYTES, CrashNote
from detector.settings import CATALOGUE
from notation import InputError, RunError
from testbed.processes import collect_seldom, python_environment
from testbed.view import View

_T = TypeVar("_T")
_EXIT_S = 2  # for exit handlers; a thread that the user's code left running is not waited for
_POLL_S = 0.25
_STUCK_LIMITS = 6  # compiled code cannot be interrupted, so a call that stays there for this many limits is killed
_INTERRUPT = signal.SIGUSR1  # stands for Ctrl-C, which a terminal would otherwise deliver a second time


def isolated(detectors: Iterable[str], work: Callable[[View], _T], view: View) -> _T:
    """Returns `work(view)` or raises its error. With built-in detectors only, it stays in this process."""
    if all(use in CATALOGUE for use in detectors):
        return work(view)
    ours, theirs = Pipe()
    # The order of a set of strings must repeat too. Thread pools stay as the caller has them.
    environment = {"PYTHONHASHSEED": "0", **os.environ, "PYTHONPATH": python_environment()["PYTHONPATH"]}
    with ours, theirs, tempfile.TemporaryFile() as file:
        file.truncate(NOTE_BYTES)
        note, descriptors = CrashNote(file.fileno()), (theirs.fileno(), file.fileno())
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve{descriptors}"]
        with subprocess.Popen(command, pass_fds=descriptors, env=environment) as child:
            try:
                theirs.close()
                ours.send((sys.argv, sys.path, pickle.dumps(work)))
                ending = _follow(child, ours, note, view)
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_EXIT_S)
            finally:
                child.kill()
        if not ending:
            culprit = note.explain(child.returncode)
            raise RunError(culprit or f"the process that ran your detector ended with status {child.returncode}")
    result, error, view.interrupted = ending
    if error:
        raise error
    return result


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
        for name in ("progress", "begin", "update", "say"):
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
    """The child's side."""
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(_INTERRUPT, signal.default_int_handler)
    collect_seldom()
    CrashNote(note).adopt()
    connection = Connection(descriptor)
    view, result, error = _Remote(connection), None, None
    try:
        sys.argv[:], sys.path[:], work = connection.recv()
        threading.Thread(target=_end_with_parent, args=[connection], daemon=True).start()
        sys.stdout = io.TextIOWrapper(_Printed(view), "utf-8", "backslashreplace", line_buffering=True)
        result = pickle.loads(work)(view)
    except BaseException as raised:
        error = raised
        if not isinstance(error, InputError | RunError):
            error.add_note(traceback.format_exc())
    signal.signal(_INTERRUPT, signal.SIG_IGN)
    sys.stdout.flush()
    sys.stdout = sys.__stdout__
    view.send("end", result, error, view.interrupted)


def _end_with_parent(connection: Connection) -> None:
    connection.poll(None)  # the parent sends nothing more, so this returns when its end closes
    os._exit(1)
