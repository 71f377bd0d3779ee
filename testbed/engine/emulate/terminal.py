"""Lending this process's terminal to a prompt inside the seal."""

import os
import signal
import termios
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from testbed.engine.emulate.live.job import Terminal
from testbed.engine.emulate.live.logs import Logs


@contextmanager
def lent_terminal(logs: Logs) -> Iterator[Terminal]:
    """While the prompt is open, Ctrl-C is for the command that runs at it."""

    def interrupt(*_: object) -> None:
        if logs.notes("prompt_closed") or not logs.notes("origin"):
            raise KeyboardInterrupt
        os.write(writing, b".")

    with ExitStack() as stack:
        reading, writing = os.pipe()
        terminal = Terminal(os.dup(0), os.dup(1), reading)
        for descriptor in (*terminal, writing):
            stack.callback(os.close, descriptor)
        if os.isatty(0):
            stack.callback(termios.tcsetattr, 0, termios.TCSADRAIN, termios.tcgetattr(0))
        stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, interrupt))
        yield terminal
