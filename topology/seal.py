"""The seal: fresh network, mount and PID namespaces with no uplink.

No packet can leave them, and when their first process ends the kernel removes everything inside.
"""

import ctypes
import os
import resource
import socket
import subprocess
from collections.abc import Sequence

from notation import RunError

# Kernels with tunnel modules loaded put these idle devices into every new namespace.
_PLACEHOLDERS = {"tunl0", "gre0", "gretap0", "erspan0", "sit0", "ip6tnl0", "ip6gre0", "ip_vti0", "ip6_vti0"}
_CLONE_NEWNET = 0x40000000
_inside = False


def command(program: Sequence[str]) -> list[str]:
    """`program`, sealed. It dies with the *thread* that starts it."""
    as_root = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
    unshare = ["unshare", *as_root, "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    return ["setpriv", "--pdeathsig", "KILL", *unshare, "--", *program]


def enter() -> None:
    """The sealed program's first step: make sure of the seal, and let `require` pass from now on."""
    global _inside
    if os.getpid() != 1 or {name for _, name in socket.if_nameindex()} - _PLACEHOLDERS != {"lo"}:
        raise RunError("refusing to start: this process is not alone in a network namespace with no uplink")
    _inside = True
    os.environ["PATH"] = search_path()
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    call(["mount", "-t", "sysfs", "sysfs", "/sys"])


def require() -> None:
    if not _inside:
        raise RunError("refusing to build a network or send packets outside the seal")


def search_path() -> str:
    """Debian leaves the network tools off an ordinary user's PATH."""
    return os.environ.get("PATH", os.defpath) + ":/usr/sbin:/sbin"


def join(namespace: int) -> None:
    """Move this thread into the network namespace open at that descriptor."""
    if ctypes.CDLL(None, use_errno=True).setns(namespace, _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")


def call(arguments: Sequence[str], script: str = "") -> str:
    done = subprocess.run(arguments, input=script, capture_output=True, text=True)
    if done.returncode:
        raise RunError(f"`{' '.join(arguments)}` failed: {done.stderr.strip()[:600]}")
    return done.stdout
