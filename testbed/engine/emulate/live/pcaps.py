"""The process that saves the real packets of some hosts and balancers, payloads included."""

import select
import socket
import struct
from collections.abc import Callable, Sequence
from time import sleep

from testbed.engine.emulate.live.job import Clock, Job
from topology import seal
from topology.plan import LIVE_PORT
from traffic.flows import UDP
from traffic.servers import pcap

# From linux/if_packet.h, linux/if_ether.h and asm/socket.h.
_SOL_PACKET, _STATISTICS, _EVERY_PROTOCOL, _SO_TIMESTAMPNS, _SO_RCVBUFFORCE = 263, 6, 3, 35, 33
_BUFFER_BYTES = 32 << 20
_GOSSIP = LIVE_PORT.to_bytes(2)


def run_pcaps(job: Job, namespaces: Sequence[int], wait_for_start: Callable[[], Clock]) -> None:
    """`namespaces` are the descriptors of the hosts and balancers."""
    poll, taps = select.epoll(), {}
    for node, log in job.logs.pcaps.items():
        seal.join(namespaces[node])
        tap = _open_tap()
        poll.register(tap, select.EPOLLIN)
        taps[tap.fileno()] = tap, node, log
        log.append(bytearray(pcap.FILE_HEADER))
    clock, plan = wait_for_start(), job.site.plan
    while clock.now() < job.end:
        for descriptor, _ in poll.poll(0.1):
            tap, node, log = taps[descriptor]
            address = None if node < plan.hosts else int(plan.address[node]).to_bytes(4)
            log.append(_read(tap, clock, address))
        sleep(0.02)  # so that packets are read in batches
    for tap, node, _ in taps.values():
        if drops := struct.unpack("2I", tap.getsockopt(_SOL_PACKET, _STATISTICS, 8))[1]:
            job.logs.note("lost", f"the pcap of {plan.names[node]} lacks {drops:,} packets; lower the rates")


def _open_tap() -> socket.socket:
    tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK, 0)
    tap.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
    try:
        tap.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER_BYTES)
    except PermissionError:  # without sudo, the machine's limit holds
        tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
    tap.bind(("eth0", _EVERY_PROTOCOL))
    return tap


def _read(tap: socket.socket, clock: Clock, address: bytes | None) -> bytearray:
    """The records of the frames that are waiting. A balancer sees each packet twice, and keeps the one that has its
    `address`."""
    records = bytearray()
    for _ in range(20_000):
        try:
            frame, [(_, _, stamp)], _, (_, _, direction, *_) = tap.recvmsg(65535, 64)
        except BlockingIOError:
            break
        seconds, nanoseconds = struct.unpack("ll", stamp)
        time = round(clock.at(seconds * 10**9 + nanoseconds) * 1e9)
        own = direction != socket.PACKET_OTHERHOST and (not address or address in (frame[26:30], frame[30:34]))
        gossip = frame[23] == UDP and _GOSSIP in (frame[34:36], frame[36:38])
        if own and not gossip and time >= 0:
            records += pcap.RECORD_HEADER.pack(*divmod(time, 10**9), len(frame), len(frame)) + frame
    return records
