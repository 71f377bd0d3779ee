"""Closing a server's connections from outside it, in the namespace that this thread is in."""

import re
import socket

from notation import RunError
from topology import seal

_AT_ONCE = 200  # connections in one filter of `ss`, whose length the kernel bounds


def close_idle(ports: list[int], seconds: float) -> None:
    """Reset those at these ports that have carried no data for so long."""
    own = " or ".join(f"sport = :{port}" for port in ports)
    listing, idle = seal.call(["ss", "-HtniO", "state", "established", own]), []
    for line in listing.splitlines():
        ages = [*map(int, re.findall(r"\blast(?:snd|rcv):(\d+)", line))]  # milliseconds; one that is 0 is left out
        if len(ages) == 2 and min(ages) >= 1000 * seconds:
            idle.append(f"dst {line.split()[3]}")
    for first in range(0, len(idle), _AT_ONCE):
        peers = " or ".join(idle[first : first + _AT_ONCE])
        seal.call(["ss", "-HtnK", "state", "established", f"( {own} ) and ( {peers} )"])


def require_closing() -> None:
    """On a kernel that cannot close sockets, `ss` does nothing and still succeeds."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        connected = ["state", "established", f"dport = :{server.getsockname()[1]}"]
        seal.call(["ss", "-HtnK", *connected])
        if seal.call(["ss", "-Htn", *connected]):
            problem = "close_idle needs a kernel that can close sockets (CONFIG_INET_DIAG_DESTROY)"
            raise RunError(f"{problem}; use --engine simulate, or rules with other actions")
