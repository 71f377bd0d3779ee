"""A run's folder, read into the arrays and names that the parts of its report share."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import polars as pl
import yaml
from pydantic import ValidationError

from notation import InputError
from testbed.config.scenario import Scenario
from testbed.metrics.detection import Scored, Scorer
from testbed.metrics.faults import fault_names, fault_spans, with_effects
from testbed.plan.organisations import add_organisations
from testbed.plan.peer_groups import make_peer_groups
from testbed.plan.truth import Truth
from testbed.results.csv_and_latex import Row
from testbed.results.run_folder import RunFolder, read_settings
from topology.plan import Plan, make_plan
from topology.settings import Topology
from traffic.servers.settings import Program

_MOST_RANGES = 4  # of hosts, that are named in one phrase


@dataclass(frozen=True)
class Record:
    metrics: Row
    manifest: Row
    scenario: Scenario
    nodes: pl.DataFrame  # also with `node`, the balancer that it `serves`, and whether it is `faulty`
    hosts: list[str]  # by agent
    flows: pl.DataFrame  # the number of `flows` by client, target, server and `attack`, which is a name or null
    truth: Truth  # with the warm-up
    scorer: Scorer
    detectors: list[Scored]
    fault_agents: list[list[int]]  # for each entry of the metrics' `faults`
    reasons: dict[tuple[str, int, int], str]  # of alerts, by detector, agent and window
    service: pl.DataFrame | None  # by window
    actions: pl.DataFrame | None  # of the response

    @property
    def duration(self) -> float:
        return self.truth.label.shape[1] * self.truth.window

    def name_agents(self, agents: Iterable[int]) -> str:
        return name_hosts([self.hosts[agent] for agent in agents])

    def name_nodes(self, nodes: pl.Series) -> str:
        return name_hosts(self.nodes["name"].gather(nodes.drop_nulls().unique().sort()).to_list()) or "no named host"


def read_record(stored: RunFolder) -> Record:
    metrics, duration, scenario = stored.metrics, stored.manifest["duration_s"], _read_scenario(stored)
    nodes = stored.table("nodes").with_row_index("node").cast({"node": pl.Int32})
    plan = _plan_again(scenario, nodes)
    hosts = nodes.filter(pl.col("agent") >= 0).sort("agent")["name"].to_list()
    _, _, decided, alone, truth = stored.grids(scenario.detectors.window)
    alerts = _read_alerts(stored, hosts)
    scorer, detectors = Scorer.of(scenario, truth), _read_scores(stored, hosts, decided, alone, alerts)

    faulty = [_resolve([*chain(*fault_names(fault))], plan, nodes) for fault, _, _ in fault_spans(scenario, duration)]
    agrees = [
        truth.window == stored.manifest["window_s"],
        plan.names == nodes["name"][: len(plan.names)].to_list(),
        len(faulty) == len(metrics["faults"]),
        len(scorer.truth.attacks) == len(metrics["detectors"][detectors[0].name]["per_attack"]),
    ]
    if not all(agrees):
        raise _edited(stored)
    scores = {detector.name: detector.scores for detector in detectors}
    # Before format 4, the metrics said neither where a fault was nor what it did to detection.
    faults = with_effects(metrics["faults"], scenario, duration, truth, scores, metrics["detectors"])
    agent_of = nodes["agent"].to_numpy()
    return Record(
        metrics | {"faults": faults},
        stored.manifest,
        scenario,
        _with_roles(nodes, scenario, plan, faulty),
        hosts,
        pl.concat([_count_flows(stored), _hostile_programs(scenario, plan, nodes)], how="vertical_relaxed"),
        truth,
        scorer,
        detectors,
        [[agent for agent in agent_of[own].tolist() if agent >= 0] for own in faulty],
        {(name, agent, window): reason for name, agent, window, _, reason in alerts.rows()},
        stored.table("service") if metrics.get("service") else None,
        stored.table("actions") if metrics.get("response") else None,
    )


def name_hosts(names: Sequence[str]) -> str:
    """With hosts whose numbers follow each other as a range. Past a few ranges, it counts the rest."""
    ranges: list[list[str]] = []
    for place, name in enumerate(names):
        if ranges and name == re.sub(r"\d+$", lambda number: str(int(number[0]) + 1), ranges[-1][-1]):
            ranges[-1].append(name)
        elif len(ranges) == _MOST_RANGES:
            return f"{name_hosts(names[:place])} and {len(names) - place:,} more"
        else:
            ranges.append([name])
    return ", ".join(f"{own[0]}\N{EN DASH}{own[-1]}" if len(own) > 2 else ", ".join(own) for own in ranges)


def _read_scenario(stored: RunFolder) -> Scenario:
    try:
        if stored.manifest["format"] == 1:  # it needs keys added
            return Scenario.model_validate(stored.scenario().data)
        return read_settings(stored.folder)
    except (ValidationError, yaml.YAMLError):
        raise _edited(stored) from None


def _edited(stored: RunFolder) -> InputError:
    return InputError(f"{stored.folder / 'scenario.yaml'}: it was changed after the run; undo that, and edit a copy")


def _plan_again(scenario: Scenario, nodes: pl.DataFrame) -> Plan:
    """The hosts' names and groups, with no need of a recording or of a backbone's file."""
    topology = scenario.topology
    hosts = nodes.filter(role="host").group_by("subnet", maintain_order=True).agg("name")["name"].to_list()
    recorded = hosts[sum(subnet.copies for subnet in topology.subnets.values()) :]
    subnets = {name: subnet.model_copy(update={"router": None}) for name, subnet in topology.subnets.items()}
    plan = make_plan(
        Topology.model_construct(subnets=subnets, nat=topology.nat, balancers=topology.balancers), recorded
    )
    add_organisations(plan, scenario.organisations)
    return plan


def _resolve(names: list[str], plan: Plan, nodes: pl.DataFrame) -> list[int]:
    """The name of a link that belongs to no host or subnet stands for no node."""
    single = nodes.filter(pl.col("name").is_in(names))["node"]  # balancers and sensors too
    return sorted({*single, *(node for name in names for node in plan.groups.get(name, []))})


def _with_roles(nodes: pl.DataFrame, scenario: Scenario, plan: Plan, faulty: list[list[int]]) -> pl.DataFrame:
    serves = {node: name for name, balancer in plan.balancers.items() for node in balancer.backends}
    if "peer_group" not in nodes.columns:  # before format 4
        groups = make_peer_groups(plan, nodes.filter(pl.col("agent") >= 0)["node"].to_list(), scenario.gossip)
        numbers = {node: number for number, group in enumerate(groups) for node in group}
        nodes = nodes.with_columns(peer_group=pl.Series([numbers.get(node, -1) for node in range(len(nodes))]))
    return nodes.with_columns(
        serves=pl.Series(map(serves.get, range(len(nodes))), dtype=pl.String),
        faulty=pl.col("node").is_in([*set().union(*faulty)]),
    )


def _count_flows(stored: RunFolder) -> pl.DataFrame:
    names = dict(enumerate(stored.manifest["attack_numbers"], 1))
    with stored.scanning("flows") as flows:  # too large to load whole
        counts = flows.group_by("client", "target", "server", "attack").agg(flows=pl.len()).collect()
    return counts.with_columns(attack=pl.Series(map(names.get, counts["attack"]), dtype=pl.String))


def _hostile_programs(scenario: Scenario, plan: Plan, nodes: pl.DataFrame) -> pl.DataFrame:
    """Rows like those of `_count_flows`, with no flows, since a program's are not planned."""
    rows = [
        (client, target, server, name, 0)
        for name, entry in scenario.attacks.items()
        if isinstance(entry, Program)
        for client in _resolve(entry.source, plan, nodes)
        for target, server in _served_by(_resolve(entry.to or [], plan, nodes), plan) or [(None, None)]
    ]
    return pl.DataFrame(rows, ["client", "target", "server", "attack", "flows"], orient="row")


def _served_by(targets: list[int], plan: Plan) -> list[tuple[int | None, int | None]]:
    return [(target, server) for target in targets for server in plan.servers([target])]


def _read_scores(
    stored: RunFolder, hosts: list[str], decided: np.ndarray, alone: np.ndarray, alerts: pl.DataFrame
) -> list[Scored]:
    table, detectors = stored.table("scores"), []
    for name, result in stored.metrics["detectors"].items():
        own, placed = table.filter(detector=name)["score"].to_numpy(), np.isin(hosts, list(result["per_host"]))
        scores = np.full(decided.shape, np.nan, own.dtype)
        scores[placed] = own.reshape(placed.sum(), -1)
        times = np.array(alone if result.get("floats_shared") == 0 else decided)  # formats 1 and 2 do not say
        began = alerts.filter(detector=name)  # one that shares bytes has its own times, of which only these are kept
        times[began["agent"].to_numpy(), began["window"].to_numpy()] = began["time_s"].to_numpy()
        detectors.append(Scored(name, result["threshold"], scores, times, placed))
    return detectors


def _read_alerts(stored: RunFolder, hosts: list[str]) -> pl.DataFrame:
    """With each one's `agent`. Before format 4 there is no such table."""
    if stored.manifest["format"] < 4:
        return pl.DataFrame(schema={"detector": str, "agent": int, "window": int, "time_s": float, "reason": str})
    agents = pl.DataFrame({"host": hosts}).with_row_index("agent")
    return stored.table("alerts").join(agents, "host").select("detector", "agent", "window", "time_s", "reason")
