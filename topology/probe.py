"""Before traffic starts: is every node reachable, and is each link as slow as the scenario says?"""

import selectors
import socket
import struct
import time
from contextlib import ExitStack

import numpy as np

from notation import RunError
from topology.network import ROUTER, Network
from topology.plan import LIVE_PORT, dotted

_SO_TIMESTAMPNS = 35
_PROBE = struct.Struct("!iqq")  # node, nanoseconds on the wire so far, when this leg was sent
_PROBE_BITS = 8 * 64
_TRIES = 20


def stamped_socket(port: int) -> socket.socket:
    """A UDP socket whose datagrams come with the kernel's time of arrival."""
    udp = socket.socket(socket.AF_INET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    udp.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
    udp.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 << 20)
    udp.bind(("", port))
    return udp


def receive_stamped(udp: socket.socket) -> tuple[bytes, tuple[str, int], int]:
    """(data, source, Unix nanoseconds of arrival)"""
    data, [(_, _, stamp)], _, source = udp.recvmsg(2048, 64)
    seconds, nanoseconds = struct.unpack("ll", stamp)
    return data, source, seconds * 10**9 + nanoseconds


def probe(network: Network) -> dict[str, float]:
    """Echo every host off the router and reach a backend through each balancer, or raise RunError."""
    plan = network.plan
    paths = plan.links[np.array([plan.paths[link][: plan.hosts] // 2 for link in ("own", "uplink")])]
    expected = 2 * (paths["delay"] + _PROBE_BITS / paths["rate"]).sum(axis=0) * network.slowdown
    tolerance = (2 * paths["jitter"].sum(axis=0) + 0.001) * network.slowdown + 0.02 * expected
    # On a link that loses most of its packets, silence proves nothing.
    testable = (1 - paths["loss"]).prod(axis=0) ** 2 > 0.5
    error = np.where(testable, np.inf, 0)
    unreached = {b.node for b in plan.balancers.values() if testable[b.backends].all()}

    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        sockets = []
        for name in [*map(network.name, range(plan.hosts)), ROUTER]:
            with network.inside(name):
                sockets.append(stack.enter_context(stamped_socket(LIVE_PORT)))
            selector.register(sockets[-1], selectors.EVENT_READ)
        for attempt in range(_TRIES):
            unsure = testable if attempt < 3 else abs(error) > tolerance  # first packets can be slow
            waiting = {*np.flatnonzero(unsure).tolist(), *unreached}
            for node in waiting:
                udp, to = (sockets[node], plan.router) if node < plan.hosts else (sockets[-1], plan.address[node])
                udp.sendto(_PROBE.pack(node, 0, time.time_ns()), (dotted(to), LIVE_PORT))
            give_up = time.monotonic() + (expected + tolerance).max() + 0.1
            while waiting and (left := give_up - time.monotonic()) > 0:
                for key, _ in selector.select(left):
                    data, source, arrived = receive_stamped(key.fileobj)  # type: ignore[arg-type]
                    node, so_far, sent = _PROBE.unpack(data)
                    so_far += arrived - sent
                    if key.fileobj is sockets[-1]:
                        sockets[-1].sendto(_PROBE.pack(node, so_far, time.time_ns()), source)
                        continue
                    waiting.discard(node)
                    unreached.discard(node)
                    if node < plan.hosts:
                        error[node] = min(error[node], so_far / 1e9 - expected[node], key=abs)

    if silent := [plan.names[node] for node in (*np.flatnonzero(np.isinf(error)), *unreached)]:
        raise RunError(f"{len(silent)} nodes cannot be reached, first {silent[0]}; try `testbed doctor`")
    if (excess := abs(error) - tolerance).max() > 0:
        host = int(excess.argmax())
        raise RunError(
            f"the round trip from {plan.names[host]} to the router takes {(expected + error)[host] * 1e3:.1f} ms, "
            f"not {expected[host] * 1e3:.1f} ms; stop other work on this machine, or set `slowdown`"
        )
    worst = float(abs(error).max() * 1e3 / network.slowdown)
    return {"hosts": int(testable.sum()), "worst_round_trip_error_ms": worst}
