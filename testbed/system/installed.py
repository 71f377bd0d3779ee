"""Other programs: where `scripts/setup` installs them, as whom they run, and what they last printed."""

import os
import shutil
import sysconfig
from pathlib import Path

from notation import RunError, printable

_NOBODY = 65534


def find_program(name: str) -> str:
    """One of the machine's own will do as well."""
    folders = [sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath), "/usr/sbin"]
    if not (path := shutil.which(name, path=os.pathsep.join(folders))):
        command = "scripts/setup" if name == "nginx" else f"scripts/setup {name}"
        raise RunError(f"{name} is not installed; run `{command}`, which leaves its system service off")
    return path


def unprivileged_ids() -> tuple[int, int]:
    """The user and group as whom root runs programs: those who called sudo, or else `nobody`."""
    if Path("/proc/self/uid_map").read_text().split()[2] == "1":  # this root is only another name for that user
        return 0, 0
    return int(os.environ.get("SUDO_UID", 0)) or _NOBODY, int(os.environ.get("SUDO_GID", 0)) or _NOBODY


def last_lines(output: bytes) -> str:
    """With nothing in them that a terminal would obey."""
    lines = output[-2000:].decode(errors="replace").strip().splitlines()[-10:]
    return "\n".join(map(printable, lines))


def memory_mib(pid: int) -> float:
    """Proportional set size: pages that are shared with other processes are split between them."""
    rollup = Path(f"/proc/{pid}/smaps_rollup").read_text().split()
    return int(rollup[rollup.index("Pss:") + 1]) / 1024
