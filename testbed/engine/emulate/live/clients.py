"""The process that makes every client's connections to the servers."""

import gc
import pickle
import socket
from collections.abc import Callable, Sequence

import numpy as np

from testbed.engine.emulate.live.job import Clock, Job
from testbed.engine.emulate.live.sender import ON_TIME_S
from testbed.plan.workload import Workload
from topology import seal
from topology.plan import dotted
from topology.relay import request_real_time
from traffic.servers.client import Client

_PRIORITY = 8  # above the agents, and below the sender


def run_clients(job: Job, namespaces: Sequence[int], wait_for_start: Callable[[], Clock]) -> None:
    """`namespaces` are the hosts' descriptors."""
    seal.require()
    workload: Workload = pickle.loads(job.workload.read().data)
    plan, flows = job.site.plan, workload.flows[workload.requests["flow"]]
    hosts, addresses = plan.owner[flows["client"]], plan.dialled(flows["client"], flows["target"])
    ends = np.column_stack([hosts, flows["sport"], addresses, flows["dport"]])
    spelled = {address: dotted(address) for address in np.unique(addresses).tolist()}

    def dial(number: int) -> socket.socket:
        host, sport, address, dport = ends[number].tolist()
        seal.join(namespaces[host])
        tcp = socket.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        tcp.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        tcp.bind(("", sport))  # by this port the NAT and the balancer know the flow
        try:
            tcp.connect((spelled[address], dport))
        except BlockingIOError:
            pass
        except OSError as error:
            raise OSError(f"{plan.names[host]} cannot connect from port {sport} ({error}); lower the rates") from None
        return tcp

    gc.freeze()
    clock = wait_for_start()
    request_real_time(_PRIORITY)
    for results, late in Client(workload.requests, dial, clock.now).run(job.site.duration):
        if results:
            job.logs.results.append(results)
        if late:
            on_time = sum(seconds <= ON_TIME_S for seconds in late)
            job.logs.connections.append([(clock.now(), len(late), len(late), on_time, max(late))])
