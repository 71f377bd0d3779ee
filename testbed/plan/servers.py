"""Where a scenario's servers listen, and which flows go to them."""

from dataclasses import dataclass

import numpy as np

from notation import SettingError
from testbed.config.scenario import Scenario
from topology.plan import Plan, dotted
from traffic.flows import TCP
from traffic.servers.requests import make_requests
from traffic.servers.settings import Server, fill


@dataclass(frozen=True)
class Listener:
    """One entry of `servers`, on one of its hosts."""

    key: str  # such as `servers.site`
    settings: Server
    host: int

    def words(self, plan: Plan) -> list[str]:
        """Of the user's own command."""
        own = {"host": plan.names[self.host], "address": dotted(plan.address[self.host]), "port": self.settings.port}
        return fill(self.settings.run or "", **own)


def place_servers(scenario: Scenario, plan: Plan) -> list[Listener]:
    listeners: dict[tuple[int, int], Listener] = {}
    for name, settings in scenario.servers.items():
        for host in plan.resolve(settings.hosts, f"servers.{name}.hosts"):
            if other := listeners.get((host, settings.port)):
                problem = f"{other.key} already has port {settings.port} on {plan.names[host]}"
                raise SettingError(f"servers.{name}", f"{problem}; give one of them another `port` or other `hosts`")
            listeners[host, settings.port] = Listener(f"servers.{name}", settings, host)
    return list(listeners.values())


def plan_requests(
    listeners: list[Listener], flows: np.ndarray, generated: np.ndarray, in_turns: np.ndarray
) -> np.ndarray:
    """The REQUESTs of the generated TCP flows that go to a server's port. The last two arguments mark flows."""
    ports = np.array([listener.host << 16 | listener.settings.port for listener in listeners])
    aims = flows["server"].astype(np.int64) << 16 | flows["dport"]
    rows = np.flatnonzero(generated & (flows["proto"] == TCP) & np.isin(aims, ports))
    order = ports.argsort()
    chosen = order[ports[order].searchsorted(aims[rows])]
    patience = np.array([listener.settings.patience for listener in listeners])
    requests = make_requests(flows[rows], in_turns[rows], patience[chosen])
    requests["flow"], requests["listener"] = rows, chosen
    return requests


def holding_ports(flows: np.ndarray, requests: np.ndarray) -> np.ndarray:
    """The flows, each lasting as long as its socket may keep its port."""
    if not len(requests):
        return flows
    flows, connections = flows.copy(), requests[~requests["half_open"]]
    ends = np.maximum(connections["gives_up"], connections["closes"])
    flows["duration"][connections["flow"]] = ends - connections["start"]
    return flows
