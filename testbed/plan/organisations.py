"""Which hosts belong to which organisation."""

from collections.abc import Mapping, Sequence

from notation import SettingError
from topology.plan import Plan


def add_organisations(plan: Plan, organisations: Mapping[str, Sequence[str]]) -> None:
    """From now on, an organisation's name stands for its hosts."""
    taken = {"default", *plan.nats, *plan.balancers, *plan.backbone.routers, *plan.backbone.wan}
    owners: dict[int, str] = {}
    for name, members in organisations.items():
        key = f"organisations.{name}"
        if looped := [member for member in members if member in organisations and member not in plan.groups]:
            problem = f'"{looped[0]}" is an organisation, which could make a loop'
            raise SettingError(key, f"{problem}; name subnets, groups or hosts")
        hosts = plan.organisations[name] = plan.resolve(members, key)
        if name in taken or set(plan.groups.get(name, hosts)) != set(hosts):
            raise SettingError(key, f'"{name}" already names something else in the topology; rename one')
        for host in hosts:
            if owners.setdefault(host, name) != name:
                raise SettingError(key, f"{plan.names[host]} already belongs to {owners[host]}; keep it in one")
    plan.groups |= plan.organisations


def organisation_numbers(plan: Plan, nodes: Sequence[int]) -> dict[int, int]:
    """By monitored node. A site that names no organisations is one, and a node that is no host counts to the first."""
    numbers = {host: number for number, hosts in enumerate(plan.organisations.values()) for host in hosts}
    if numbers and (strays := [node for node in nodes if node < plan.hosts and node not in numbers]):
        problem = f"{plan.names[strays[0]]} runs a detector and belongs to none of them"
        raise SettingError("organisations", f"{problem}; add it to one, or leave it out of `detectors.hosts`")
    return {node: numbers.get(node, 0) for node in nodes}
