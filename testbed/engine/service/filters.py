"""A response's actions in the model. They do what the rules of emulate/live/firewall/ do in the kernel."""

import numpy as np
from numba.extending import register_jitable

from detector.response import orders
from detector.response.orders import BALANCER, HOST, ROUTER
from testbed.engine.service.state import NONE, State, compiled
from testbed.plan.workload import Workload
from topology.plan import Plan

# How a flow's packets in one direction look to their receiver's filter.
INBOUND = np.dtype(
    [
        ("host", "i4"),
        ("uplink", "i4"),  # the link direction before which a filter at the balancer or router drops them
        ("bucket", "i4"),  # one for each host and source
        ("source", "u4"),
        ("port", "u2"),
        ("proto", "u1"),
        ("passes", "u1"),  # the places, as bits
    ],
    align=True,
)
_burst = register_jitable(_nrt=False)(orders.burst)


def inbound_table(plan: Plan, workload: Workload) -> np.ndarray:
    """(flows, 2) of INBOUND: out, then back."""
    flows, table = workload.flows, np.zeros((len(workload.flows), 2), INBOUND)
    table["host"] = np.column_stack([flows["server"], flows["client"]])
    table["source"] = np.column_stack([workload.public, workload.dialled])
    table["port"], table["proto"] = np.column_stack([flows["dport"], flows["sport"]]), flows["proto"][:, None]
    table["uplink"] = plan.paths["uplink"][table["host"]] + 1
    table["passes"] = np.where(plan.subnet[flows["client"]] != plan.subnet[flows["server"]], HOST | ROUTER, HOST)[
        :, None
    ]
    table["passes"][flows["target"] != flows["server"], 0] |= BALANCER
    table["passes"][workload.forged > 0, 1] = 0
    table["bucket"][:, 0] = np.unique(flows["server"].astype(np.int64) << 32 | workload.public, return_inverse=True)[1]
    return table


@compiled
def drops(s: State, flow: int, back: int, places: int, now: float, size: int, opens: bool) -> bool:
    """Whether the receiver's filter drops a packet at one of those places. `opens` marks a SYN to a server."""
    if not len(s.filters):
        return False
    packet = s.inbound[flow, back]
    order, here = s.filters[packet.host], packet.passes & places
    if order.block_source & here and packet.source == order.source:
        return True
    same_service = packet.proto == order.proto and (not order.port or packet.port == order.port)
    if order.block_class & here and same_service and order.least <= size <= order.most:
        return True
    if order.limit_new & here and opens:
        full_at = max(s.buckets[packet.bucket], now) + 1 / order.limit
        if full_at > now + _burst(order.limit) / order.limit + 1e-9:
            return True
        s.buckets[packet.bucket] = full_at
    return False


@compiled
def stop_upstream(s: State, flow: int, back: int, now: float, size: int, opens: bool) -> int:
    """The link direction before which a balancer or router drops a packet that is sent now, or NONE."""
    return s.inbound[flow, back].uplink if drops(s, flow, back, BALANCER | ROUTER, now, size, opens) else NONE


@compiled
def is_idle(s: State, connection: int, now: float) -> bool:
    """Whether an order that takes effect now closes it."""
    c = s.connections[connection]
    if not c.held:
        return False
    order = s.filters[s.inbound[s.requests[c.request].flow, 0].host]
    return order.close_idle > 0 and order.time == now and now - c.active >= order.idle
