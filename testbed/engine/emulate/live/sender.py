"""The process that puts every planned packet on its sender's link, on time."""

import pickle
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from testbed.engine.emulate.live.job import Clock, Job
from testbed.plan.workload import Workload
from topology import seal
from topology.links import SIGHTING
from topology.plan import GATEWAY, MAC_PREFIX, Plan
from topology.relay import request_real_time
from traffic import frames
from traffic.ahead import ahead
from traffic.flows import HALF_OPEN_TOS, PLANNED, SCHEDULED_TOS
from traffic.send import send

ON_TIME_S = 0.1
_SLICE_S = 0.05  # built in one go


def run_sender(job: Job, wires: Mapping[int, socket.socket], wait_for_start: Callable[[], Clock]) -> None:
    workload: Workload = pickle.loads(job.workload.read().data)
    workload = workload.as_frames(with_syns=True)
    sender = Sender(job.site.plan, workload, wires, marked=job.open_hosts)
    next(workload.packets(_SLICE_S), None)  # loads the compiled code
    list(sender.send([np.zeros(0, PLANNED)], Clock(0, 1)))
    clock = wait_for_start()
    request_real_time(10)
    for number, late in enumerate(sender.send(workload.packets(_SLICE_S), clock)):
        if len(late):
            on_time = (late >= 0) & (late <= ON_TIME_S)
            job.logs.slices.append([((number + 1) * _SLICE_S, len(late), (late >= 0).sum(), on_time.sum(), late.max())])
        if clock.now() > job.end:
            break


class Sender:
    def __init__(
        self, plan: Plan, workload: Workload, wires: Mapping[int, socket.socket], marked: bool = False
    ) -> None:
        """Frames are `marked` where the hosts' kernels must tell them from real packets."""
        seal.require()
        self._marks = np.full(len(workload.flows), SCHEDULED_TOS if marked else 0, np.uint8)  # by flow
        self._marks[workload.requests["flow"]] = HALF_OPEN_TOS
        self._plan, self._workload, self._wires = plan, workload, wires  # held, to keep them open
        self._descriptors = np.full(plan.hosts, -1)
        self._descriptors[list(wires)] = [wire.fileno() for wire in wires.values()]

    def headers(self, planned: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each packet's frame header, and the host that sends it."""
        sightings = np.empty(len(planned), SIGHTING)
        sightings["time"], sightings["row"] = planned["time"], np.arange(len(planned))
        sightings["node"] = senders = self._workload.journeys(planned, self._plan)["sender"]
        packets, own = self._workload.seen(planned, sightings, self._plan), self._plan.address[senders]
        next_hop = np.where(packets["dst"] >> 8 == own >> 8, packets["dst"], own >> 8 << 8 | GATEWAY)
        from_mac, to_mac = (address.astype(np.int64) | MAC_PREFIX for address in (own, next_hop))
        return frames.headers(packets, from_mac, to_mac, self._marks[planned["flow"]]), senders

    def send(self, slices: Iterable[np.ndarray], clock: Clock) -> Iterator[np.ndarray]:
        """For each slice, how late its packets left in scenario seconds; negative where they did not.

        A second thread builds the next slice meanwhile.
        """

        def build(planned: np.ndarray) -> tuple[np.ndarray, ...]:
            headers, senders = self.headers(planned)
            due = clock.origin_ns + (planned["time"] * clock.slowdown * 1e9).astype(np.int64)
            return headers, planned["size"], self._descriptors[senders], due

        for built in ahead(map(build, slices)):
            yield send(*built) / 1e9 / clock.slowdown
