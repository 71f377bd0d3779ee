"""Following a sealed child that writes `Logs`, until it ends or reports an error."""

import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from notation import RunError
from testbed.system.subprocesses import sealed


def follow(
    module: str,
    job: Any,
    descriptors: Sequence[int],
    look: Callable[[], None],
    interrupt: Callable[[subprocess.Popen], None] | None = None,
) -> tuple[int, str]:
    """Returns its exit status and the last that it printed; an error in `job.logs` is raised.

    `look` is called four times a second. Ctrl-C is raised too, unless `interrupt` is there to take it.
    """
    with tempfile.TemporaryFile() as output:
        pipes = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output, "start_new_session": True}
        with sealed(module, job, [*job.logs.descriptors, *descriptors], **pipes) as child:
            try:
                while child.poll() is None and not job.logs.notes("error"):
                    with suppress(subprocess.TimeoutExpired):
                        child.wait(0.25)
                    look()
            except KeyboardInterrupt:
                if not interrupt:
                    raise
                interrupt(child)
        if errors := job.logs.notes("error"):
            raise RunError(errors[0])
        output.seek(0)
        return child.returncode, output.read()[-2000:].decode(errors="replace").strip()
