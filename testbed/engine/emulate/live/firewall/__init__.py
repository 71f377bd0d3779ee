"""The process that carries out the hosts' orders in the kernel: with nftables, and by closing sockets with `ss`."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np

from detector.response.orders import BALANCER, HOST, ROUTER
from testbed.engine.emulate.live.firewall.filters import filter_rules, replace_table
from testbed.engine.emulate.live.firewall.sockets import close_idle, require_closing
from testbed.engine.emulate.live.job import Clock, Job
from topology import seal
from topology.relay import request_real_time

_PRIORITY = 4  # below gossip
_POLL_S = 0.005


class Firewall:
    """`namespaces` are descriptors, by the names of the plan's hosts, balancers, NATs and routers."""

    def __init__(self, job: Job, namespaces: Mapping[str, int]) -> None:
        self._job, self._plan, self._namespaces = job, job.site.plan, namespaces
        self._rules: dict[tuple[int, str], str] = defaultdict(str)  # in force, by host and namespace
        self._ports: dict[int, list[int]] = defaultdict(list)
        for listener in job.site.listeners:
            self._ports[listener.host].append(listener.settings.port)

    def run(self, wait_for_start: Callable[[], Clock]) -> None:
        job, scenario, done = self._job, self._job.site.scenario, 0
        if scenario.policy or any(rule.action == "close_idle" for rule in scenario.rules):
            seal.join(self._namespaces[self._plan.names[0]])
            require_closing()
        clock, late = wait_for_start(), False
        request_real_time(_PRIORITY)
        while clock.now() < job.site.duration:
            time.sleep(_POLL_S)
            if not len(orders := job.logs.orders.read(done).copy()):
                continue
            done, given = done + len(orders), orders["time"].min()
            self._carry_out(orders, clock)
            job.logs.obeyed.append(orders)
            if not late and clock.now() - given > job.site.window:
                late = True
                job.logs.note("starved", f"an action took {clock.now() - given:.1f} s to take effect")

    def _carry_out(self, orders: np.ndarray, clock: Clock) -> None:
        """Each order's `time` becomes that at which it took effect."""
        scripts: dict[str, str] = defaultdict(str)
        for order in orders:
            host = int(order["host"])
            for name, place in self._places(host).items():
                rules = filter_rules(order, place, self._ports[host])
                if rules != self._rules[host, name]:
                    self._rules[host, name] = rules
                    scripts[name] += replace_table(int(self._plan.address[host]), place, rules)
        for name, script in scripts.items():
            seal.join(self._namespaces[name])
            seal.call(["nft", "-f", "-"], script)
        orders["time"] = clock.now()
        for order in orders[orders["close_idle"] > 0]:
            if ports := self._ports[int(order["host"])]:
                seal.join(self._namespaces[self._plan.names[order["host"]]])
                close_idle(ports, float(order["idle"]))

    def _places(self, host: int) -> dict[str, int]:
        """By namespace."""
        balancers = {name: BALANCER for name, balancer in self._plan.balancers.items() if host in balancer.backends}
        return {self._plan.names[host]: HOST, self._plan.gateway_of(host): ROUTER} | balancers
