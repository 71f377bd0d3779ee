"""The tables of a run's folder that describe its network."""

import numpy as np
import polars as pl

from testbed.plan.site import Site
from topology.plan import Plan


def node_table(site: Site) -> pl.DataFrame:
    plan = site.plan
    roles = ["host"] * plan.hosts + ["balancer"] * len(plan.balancers)
    roles += ["remote"] * (len(plan.names) - len(roles) - len(plan.sensors))
    subnets = [plan.subnets[subnet].name for subnet in plan.subnet[: len(roles)]]
    organisation_of = {host: name for name, hosts in plan.organisations.items() for host in hosts}
    return pl.DataFrame(
        {
            "name": plan.names,
            "role": roles + ["nat" if name in plan.nats else "router" for name in plan.sensors],
            "address": plan.address,
            "subnet": subnets + [None] * len(plan.sensors),
            "nat": [[*plan.nats, None][nat] for nat in plan.nat],
            "router": [plan.backbone.routers[router] for router in plan.router],
            "organisation": [organisation_of.get(node) for node in range(len(plan.names))],
            "agent": site.agent_of,
            "peer_group": np.append(site.peer_group, -1)[site.agent_of],
        },
        schema_overrides={"nat": pl.String, "organisation": pl.String},
    )


def wan_table(plan: Plan) -> pl.DataFrame:
    delays = plan.links["delay"][plan.backbone.first_link :].tolist()
    rows = [
        (name, *link.between, *delay) for (name, link), delay in zip(plan.backbone.wan.items(), delays, strict=True)
    ]
    return pl.DataFrame(rows, ["name", "from", "to", "upstream_delay_s", "downstream_delay_s"], orient="row")
