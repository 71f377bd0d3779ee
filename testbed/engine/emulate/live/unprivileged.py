"""Starting other programs inside the seal, without root."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from testbed.system.installed import find_program
from topology import seal

_NOBODY = 65534
_SCRATCH = Path("/run")
_NO_RIGHTS = ["setpriv", "--no-new-privs", "--bounding-set=-all", "--inh-caps=-all"]


def mount_scratch() -> None:
    """Files here end with the seal. They also hide the sockets of the machine's services, which have a network."""
    seal.require()
    seal.call(["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", str(_SCRATCH)])


def program_ids() -> tuple[int, int]:
    """The user and group of programs: those who gave the command, also under sudo, or `nobody` if that is root."""
    if Path("/proc/self/uid_map").read_text().split()[2] == "1":  # this root is only another name for that user
        return 0, 0
    return int(os.environ.get("SUDO_UID", 0)) or _NOBODY, int(os.environ.get("SUDO_GID", 0)) or _NOBODY


class Launcher:
    def __init__(self) -> None:
        seal.require()
        self._user, self._group = program_ids()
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

    def start(self, words: list[str], folder: Path, output: int) -> subprocess.Popen:
        """In this thread's network namespace, and in a session of its own."""
        if not shutil.which(folder / words[0] if "/" in words[0] else words[0]):
            raise OSError(f'there is no program "{words[0]}"; install it, or give its path')
        # Proxies lie outside the seal, and the path of this Python's modules is not the program's.
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.lower().endswith("_proxy") and name != "PYTHONPATH"
        }
        environment |= {"HOME": str(self._home), "TMPDIR": str(self._home), "PYTHONUNBUFFERED": "1"}
        identity = [f"--reuid={self._user}", f"--regid={self._group}", "--clear-groups"] if self._user else []
        # `env` looks the program up after the rights have gone, so it passes over those that the user cannot run.
        command = [*_NO_RIGHTS, *identity, "--", "env", "--", *words]
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        return subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True, **streams)
