"""Before traffic starts: is every node reachable, and is each link as slow as the scenario says?"""

import selectors
import socket
import struct
import time
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from notation import RunError
from topology.network import Network
from topology.paths import SKIPPED
from topology.plan import LIVE_PORT, dotted

_SO_TIMESTAMPNS = 35
_PROBE = struct.Struct("!i?qq")  # its number, whether it is an answer, nanoseconds on the wire so far, when sent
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


@dataclass(frozen=True)
class _Echo:
    """A round trip from a host to its router, or from one router to another."""

    sender: str
    origin: str  # the sender, as the scenario names it
    router: int
    directions: list[int]  # of links, there and back


def _echoes(network: Network) -> list[_Echo]:
    """From every host, and then from each router that has a subnet to the next such router."""
    plan, backbone, echoes = network.plan, network.plan.backbone, []
    for host, (_, own, uplink) in enumerate(plan.paths[: plan.hosts].tolist()):
        directions = [own, uplink, uplink + 1, own + 1]
        echoes.append(_Echo(network.name(host), plan.names[host], int(plan.router[host]), directions))
    used = sorted({subnet.router for subnet in plan.subnets})
    for start, end in zip(used, used[1:] + used[:1], strict=True):
        if plan.routes[start, end] != SKIPPED:
            hops = [*backbone.hops(plan.routes, start, end), *backbone.hops(plan.routes, end, start)]
            echoes.append(_Echo(backbone.routers[start], backbone.routers[start], end, [*map(int, hops)]))
    return echoes


def probe(network: Network) -> dict[str, float]:
    """Time every echo and reach a backend through each balancer, or raise RunError."""
    plan, echoes, links = network.plan, _echoes(network), network.plan.links.ravel()

    def total(values: np.ndarray) -> np.ndarray:
        return np.array([values[echo.directions].sum() for echo in echoes])

    expected = total(links["delay"] + _PROBE_BITS / links["rate"]) * network.slowdown
    tolerance = (total(links["jitter"]) + 0.001) * network.slowdown + 0.02 * expected
    # On a link that loses most of its packets, silence proves nothing.
    testable = np.array([(1 - links["loss"][echo.directions]).prod() > 0.5 for echo in echoes])
    error = np.where(testable, np.inf, 0)
    # Probes are numbered: the echoes, and then one from its gateway to each balancer.
    ends = [(echo.sender, plan.backbone.addresses[echo.router]) for echo in echoes]
    ends += [(plan.gateway_of(b.node), plan.address[b.node]) for b in plan.balancers.values()]
    names = [echo.origin for echo in echoes] + list(plan.balancers)
    unreached = {n for n, b in enumerate(plan.balancers.values(), len(echoes)) if testable[b.backends].all()}

    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        sockets = {}
        for name in {*(sender for sender, _ in ends), *plan.backbone.routers}:
            with network.inside(name):
                sockets[name] = stack.enter_context(stamped_socket(LIVE_PORT))
            selector.register(sockets[name], selectors.EVENT_READ, name)
        for attempt in range(_TRIES):
            unsure = testable if attempt < 3 else abs(error) > tolerance  # first packets can be slow
            waiting = {*np.flatnonzero(unsure).tolist(), *unreached}
            for number in waiting:
                sender, to = ends[number]
                sockets[sender].sendto(_PROBE.pack(number, False, 0, time.time_ns()), (dotted(to), LIVE_PORT))
            give_up = time.monotonic() + (expected + tolerance).max() + 0.1
            while waiting and (left := give_up - time.monotonic()) > 0:
                for key, _ in selector.select(left):
                    data, source, arrived = receive_stamped(sockets[key.data])
                    number, is_answer, so_far, sent = _PROBE.unpack(data)
                    so_far += arrived - sent
                    if number < len(echoes) and not is_answer:
                        sockets[key.data].sendto(_PROBE.pack(number, True, so_far, time.time_ns()), source)
                        continue
                    waiting.discard(number)
                    unreached.discard(number)
                    if is_answer:
                        error[number] = min(error[number], so_far / 1e9 - expected[number], key=abs)

    if silent := [names[number] for number in (*np.flatnonzero(np.isinf(error)), *unreached)]:
        raise RunError(f"{len(silent)} nodes cannot be reached, first {silent[0]}; try `testbed doctor`")
    if (excess := abs(error) - tolerance).max() > 0:
        worst = int(excess.argmax())
        router = plan.backbone.routers[echoes[worst].router] if plan.backbone.wan else "the router"
        raise RunError(
            f"the round trip from {names[worst]} to {router} takes {(expected + error)[worst] * 1e3:.1f} ms, "
            f"not {expected[worst] * 1e3:.1f} ms; stop other work on this machine, or set `slowdown`"
        )
    worst_ms = float(abs(error).max() * 1e3 / network.slowdown)
    return {"hosts": int(testable[: plan.hosts].sum()), "worst_round_trip_error_ms": worst_ms}
