"""The first process in a federation's seal. It builds the network, and starts the aggregator and the clients.

The links are as the topology has them and carry nothing else; the run's faults and slowdown do not apply.
"""

import asyncio
import gc
import os
import pickle
import socket
import time
from functools import partial
from pathlib import Path

import numpy as np

from detector.federated.aggregator import Aggregator
from detector.federated.client import Client
from detector.federated.model import initial_weights
from detector.federated.transport import Server, take_part
from testbed.engine.emulate.live.processes import Processes, Task, main
from testbed.training.federation.engines import Job, describe
from topology.network import Network
from topology.plan import LIVE_PORT, dotted


def supervise(job: Job) -> None:
    parties, options, logs = job.parties, job.parties.options, job.logs
    network = Network(parties.plan, seed=parties.seed % 2**32)
    processes = Processes(network, logs)
    address = dotted(parties.plan.address[parties.server]), LIVE_PORT
    with network.inside(network.name(parties.server)):
        listener = socket.create_server(address, backlog=socket.SOMAXCONN)

    start = initial_weights(options, job.inputs, parties.seed)
    # A throw-away update loads all code once, so that the first round does not time imports.
    Client(options, np.zeros((2, job.inputs)), np.arange(2), seed=0, index=0).update(0, start)
    gc.freeze()
    ready_in, ready_out = os.pipe()

    def client(index: int) -> None:
        key, *shard = pickle.loads(job.bundles[index].read().data)
        own = Client(options, *shard, seed=parties.seed, index=index, faults=parties.faults[index])
        os.close(ready_out)
        take_part(address, key, own, len(start), options.deadline, lambda *done: logs.note("trained", [index, *done]))

    def aggregator() -> None:
        os.read(ready_in, 1)  # returns when every client has loaded its records, or died
        asyncio.run(_aggregate(job, Aggregator(options, start, job.records), listener))

    for index, node in enumerate(parties.clients):
        keeps = [ready_out, job.bundles[index].descriptor]
        processes.start(Task(f"the client on {parties.plan.names[node]}", partial(client, index), node, keeps))
    os.close(ready_out)
    keeps = [ready_in, listener.fileno(), job.keys.descriptor, job.weights.descriptor]
    pid = processes.start(Task("the aggregator", aggregator, parties.server, keeps))
    while pid in processes.running:  # it ends within a deadline for each round, and one for joining
        time.sleep(0.05)
        processes.reap()
    if network.relay and (counters := network.relay.counters[0])["late"] > 0.01 * counters["frames"]:
        behind = f"the link relay fell behind on {counters['late'] / counters['frames']:.1%} of its frames"
        logs.note("lost", f"{behind}; stop other work on this machine")


async def _aggregate(job: Job, aggregator: Aggregator, listener: socket.socket) -> None:
    server = Server(aggregator, job.keys.read().tolist(), job.parties.options.deadline)
    await server.admit(listener)
    counted = _link_bytes()
    for number in range(aggregator.settings.rounds):
        outcome, exchange = await server.round(number)
        seconds, before, counted = time.monotonic() - exchange.began, counted, _link_bytes()
        entry = {"seconds": seconds, "message_bytes": exchange.message_bytes, "link_bytes": counted - before}
        job.logs.note("round", entry | describe(outcome) | {"waits": [*exchange.waits.items()]})
    job.logs.note("refused", {"refused_messages": server.refused})
    job.weights.append(aggregator.weights)


def _link_bytes() -> int:
    """In and out of this host, by the kernel's count: with headers, acknowledgements and retransmissions."""
    counters = Path("/proc/self/net/dev").read_text().partition("eth0:")[2].split()
    return int(counters[0]) + int(counters[8])


if __name__ == "__main__":
    main(supervise)
