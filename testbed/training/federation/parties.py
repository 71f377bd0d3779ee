"""Who takes part in a federation, and what each has in hand."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from detector.federated.settings import FederatedOptions, Mode
from detector.settings import Choice
from notation import SettingError
from testbed.plan.site import Site
from topology.plan import Plan

Shard = tuple[np.ndarray, np.ndarray]  # one client's (records, inputs) features and (records,) labels
Report = dict[str, Any]
Trained = tuple[np.ndarray, Report]  # the final weights, and how they came about
Shards = Callable[[int], Shard]  # by client, made when asked for


@dataclass(frozen=True)
class Parties:
    options: FederatedOptions
    plan: Plan
    seed: int
    server: int  # a node
    clients: list[int]  # nodes
    faults: dict[int, dict[int, Mode]]  # by client, then by round from 0


def find_parties(site: Site, choice: Choice) -> Parties:
    plan, options, settings = site.plan, choice.options(), site.scenario.detectors
    key, clients = f"detectors.run.{settings.run.index(choice)}", site.agents[site.placed(choice.label)].tolist()
    sides = set(plan.nat[clients].tolist())
    reachable = [host for host in range(plan.hosts) if plan.nat[host] < 0 or sides == {plan.nat[host]}]
    named = plan.resolve([options.server], f"{key}.server") if options.server else reachable
    if options.server and len(named) > 1:
        raise SettingError(f"{key}.server", f"that is {len(named)} hosts; name one, such as {plan.names[named[0]]}")
    if not set(named) & set(reachable):
        raise SettingError(f"{key}.server", "a NAT hides it from a client; put the aggregator outside every NAT")
    faults: dict[int, dict[int, Mode]] = {client: {} for client in range(len(clients))}
    for number, fault in enumerate(options.faults):
        rounds = fault.rounds or range(1, options.rounds + 1)
        if fault.mode == "dead":
            rounds = range(min(rounds), options.rounds + 1)
        for node in plan.resolve(fault.hosts, at := f"{key}.faults.{number}.hosts", balancers=True):
            if node not in clients:
                raise SettingError(at, f"{plan.names[node]} is no client; name a host that runs {choice.label}")
            own = faults[clients.index(node)]
            own |= {n - 1: fault.mode for n in rounds if own.get(n - 1) != "dead"}
    return Parties(options, plan, settings.training.seed, min(named, key=clients.__contains__), clients, faults)
