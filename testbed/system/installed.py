"""The outside programs that `scripts/setup` installs beside this Python."""

import os
import shutil
import sysconfig

from notation import RunError


def find_program(name: str) -> str:
    """One of the machine's own will do as well."""
    folders = [sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath), "/usr/sbin"]
    if not (path := shutil.which(name, path=os.pathsep.join(folders))):
        command = "scripts/setup" if name == "nginx" else f"scripts/setup {name}"
        raise RunError(f"{name} is not installed; run `{command}`, which leaves its system service off")
    return path
