"""Starting other programs inside the seal, without root."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from testbed.system.installed import find_program, unprivileged_ids
from topology import seal

_SCRATCH = Path("/run")
# A program gains no capability, by its user or by its file. `ping` would not start without net_raw in the bounding set.
_NO_RIGHTS = ["--no-new-privs", "--securebits=+noroot,+noroot_locked", "--bounding-set=-all,+net_raw"]


def mount_scratch() -> None:
    """Files here end with the seal. They also hide the sockets of the machine's services, which have a network."""
    seal.require()
    seal.call(["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", str(_SCRATCH)])


class Launcher:
    def __init__(self) -> None:
        seal.require()
        self._user, self._group = unprivileged_ids()
        self._home = self.scratch()

    def scratch(self) -> Path:
        """A new folder that programs may write to."""
        folder = Path(tempfile.mkdtemp(dir=_SCRATCH))
        os.chown(folder, self._user, self._group)
        return folder

    def installed(self, name: str) -> str:
        """A copy of that program, since the Python environment may be closed to other users."""
        if not (copy := self._home / name).exists():
            shutil.copy(find_program(name), copy)
        return str(copy)

    def start(self, words: list[str], folder: Path, output: int, captures: bool = False) -> subprocess.Popen:
        """In this thread's network namespace, and a process group of its own. One that `captures` may read packets."""
        if not shutil.which(folder / words[0] if "/" in words[0] else words[0]):
            raise OSError(f'there is no program "{words[0]}"; install it, or give its path')
        # Proxies lie outside the seal, and the path of this Python's modules is not the program's.
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.lower().endswith("_proxy") and name != "PYTHONPATH"
        }
        environment |= {"HOME": str(self._home), "TMPDIR": str(self._home), "PYTHONUNBUFFERED": "1", "TZ": "UTC"}
        identity = [f"--reuid={self._user}", f"--regid={self._group}", "--clear-groups"] if self._user else []
        kept = "-all,+net_raw" if captures else "-all"
        rights = [*_NO_RIGHTS, f"--inh-caps={kept}", f"--ambient-caps={kept}"]
        os.fchmod(output, 0o666)  # it has no name, and a program may open it anew as /dev/stdout
        # `env` looks the program up after the rights have gone, so it passes over those that the user cannot run.
        command = ["setpriv", *rights, *identity, "--", "env", "--", *words]
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        return subprocess.Popen(command, cwd=folder, env=environment, process_group=0, **streams)
