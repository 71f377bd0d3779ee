"""Capturing at a node that runs a detector."""

import socket

import numpy as np

from testbed.plan.sensors import leaves_home
from testbed.plan.site import Site
from topology.plan import FORGED
from topology.routing import balancer_device, lan_device
from traffic.capture import Capture


def open_capture(site: Site, node: int, frames: int) -> Capture:
    plan = site.plan
    if plan.names[node] in plan.sensors:
        return SensorCapture(site, node, frames)
    return Capture("eth0", int(plan.address[node]), node, frames, node >= plan.hosts or node in plan.carriers)


class SensorCapture(Capture):
    """On a NAT's outer device, or on all of a router's. What passes a balancer reaches its router twice, and is
    kept as it looks on the client's side."""

    def __init__(self, site: Site, node: int, frames: int) -> None:
        plan, name = site.plan, site.plan.names[node]
        self._sensor, self._home = node, site.homes[node]
        self._balancers: list[tuple[int, np.ndarray, list[int]]] = []  # device, its and its backends' addresses, theirs
        for number, balancer in enumerate(plan.balancers.values()):
            if name not in plan.nats and plan.gateway_of(balancer.node) == name:
                lans = [socket.if_nametoindex(lan_device(subnet)) for subnet in set(plan.subnet[balancer.backends])]
                addresses = plan.address[[balancer.node, *balancer.backends]]
                self._balancers.append((socket.if_nametoindex(balancer_device(number)), addresses, lans))
        super().__init__("eth0" if name in plan.nats else None, int(plan.address[node]), node, 2 * frames, True)

    def read(self, origin_ns: int, slowdown: float = 1.0) -> np.ndarray:
        packets = super().read(origin_ns, slowdown)
        kept = packets["dst"] != int(FORGED[0])  # how a NAT gets rid of the answers to spoofed flows
        for device, addresses, lans in self._balancers:
            answers = np.isin(packets["src"], addresses)
            kept &= np.where(answers, ~np.isin(packets["node"], lans), packets["node"] != device)
        packets = packets[kept]
        packets["node"], packets["outgoing"] = self._sensor, leaves_home(packets, self._home)
        return packets
