"""What a response did."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from detector.classed_flows import ICMP, service_name
from detector.response.orders import PLACES, TARGETS
from testbed.plan.site import Site
from topology.plan import dotted


class Taken(NamedTuple):
    """One time that an action was on at a host, with one target."""

    host: str
    action: str
    where: str
    start_s: float
    end_s: float
    target: str


def actions_taken(site: Site, orders: np.ndarray, end: float) -> list[Taken]:
    """From ORDERs in order of time."""
    orders, taken, names = orders[orders["time"] < end], [], {place: name for name, place in PLACES.items()}
    for host, (action, fields) in itertools.product(np.unique(orders["host"]).tolist(), TARGETS.items()):
        own = orders[orders["host"] == host]
        states = own[[action, *fields]]
        changes = own[np.r_[True, states[1:] != states[:-1]]]
        for order, until in zip(changes, [*changes["time"][1:].tolist(), end], strict=True):
            if order[action]:
                span = float(order["time"]), until
                taken.append(Taken(site.plan.names[host], action, names[order[action]], *span, _target(action, order)))
    return sorted(taken, key=lambda one: one.start_s)


def _target(action: str, order: np.void) -> str:
    if action == "close_idle":
        return f"idle for {order['idle']:g} s"
    if action == "limit_new":
        return f"over {order['limit']:g}/s from a source"
    if action == "block_source":
        return dotted(order["source"]) if order["source"] else "nothing"
    if not order["proto"]:
        return "nothing"
    service = "ICMP" if order["proto"] == ICMP else f"protocol {order['proto']}"
    if order["port"]:
        service = service_name(int(order["proto"]) << 16 | int(order["port"]))
    return f"{service} with {order['least']:,} to {order['most']:,} B"


def measure_response(site: Site, taken: list[Taken], end: float) -> dict[str, Any]:
    policy, rules, actions = site.scenario.policy, len(site.scenario.rules), {}
    for action in TARGETS:
        lengths = [one.end_s - one.start_s for one in taken if one.action == action]
        actions[action] = {"times": len(lengths), "share": sum(lengths) / end / len(site.acting)}
    return {"by": policy.policy if policy else f"{rules} rule{'' if rules == 1 else 's'}", "actions": actions}
