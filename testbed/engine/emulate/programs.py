"""What an emulated run's servers, programs and outside detectors did, from the logs that left the seal."""

from collections.abc import Sequence

import numpy as np

from detector.outside import suricata
from detector.outside.alerts import Alert
from testbed.engine.emulate.live.job import Clock
from testbed.engine.emulate.live.logs import Logs
from testbed.engine.models import Model
from testbed.engine.outcome import Outcome
from testbed.engine.outside import suricata_sensors
from testbed.plan.site import Site
from testbed.plan.workload import Workload
from traffic.servers.requests import no_results


def collect_programs(site: Site, workload: Workload, models: Sequence[Model], logs: Logs, outcome: Outcome) -> None:
    """What a client or server suffers for lack of CPU is the machine's doing, so then no harm is reported."""
    names = [name.replace(":", "_") for name in site.plan.names]  # a recording's hosts are named by their addresses
    outcome.outputs |= {f"programs/{key}.{names[node]}.log": log.read() for (key, node), log in logs.outputs.items()}
    outcome.outputs |= {f"pcaps/{names[node]}.pcap": log.read() for node, log in logs.pcaps.items()}
    outcome.programs, starved = logs.notes("program"), logs.notes("starved")
    for model in (model for model in models if model.rules):
        starved += _collect_suricata(site, model, logs, outcome)
    if site.listeners:
        starved += _check_clients(site, workload, logs, outcome)
        if not starved and not logs.notes("lost"):
            results, outcome.results = logs.results.read(), no_results(len(workload.requests))
            outcome.results[results["request"]] = results
    outcome.invalid_reasons += [f"{reason}; stop other work on this machine, or lower the rates" for reason in starved]


def _check_clients(site: Site, workload: Workload, logs: Logs, outcome: Outcome) -> list[str]:
    connections, requests, end = logs.connections.read(), workload.requests, outcome.decided.shape[1] * site.window
    begun, on_time = int(connections["sent"].sum()), int(connections["on_time"].sum())
    outcome.health |= {"connections": begun, "latest_connection_ms": float(connections["latest"].max(initial=0) * 1e3)}
    due = max(begun, int((~requests["half_open"] & (requests["start"] < end - 1)).sum()))
    if on_time < 0.99 * due:
        return [f"only {on_time / due:.1%} of the connections began within 100 ms of schedule"]
    return []


def _collect_suricata(site: Site, model: Model, logs: Logs, outcome: Outcome) -> list[str]:
    """Returns where it did not keep up."""
    clock, behind = Clock(logs.notes("origin")[0], 1.0), []
    alerts = outcome.outside[model.name] = []
    sensors = suricata_sensors(site, [model])
    for key, node, _ in sensors:
        output, agent = logs.outputs[key, node].read().tobytes(), int(site.agent_of[node])
        for logged in suricata.read_log(output.splitlines()):
            alerts.append(Alert(clock.at(round(logged.time * 1e9)), agent, logged.message.decode(errors="replace")))
        packets, drops = suricata.dropped(output)
        if drops > 0.001 * packets:
            behind.append(f"{model.name} lost {drops:,} of {packets:,} packets on {site.plan.names[node]}")
    if costs := [note for note in logs.notes("sensor") if note["key"] == sensors[0][0]]:
        cpu, memory = (float(np.mean([cost[name] for cost in costs])) for name in ("cpu_s", "memory_mib"))
        outcome.costs[model.name] = {"cpu_share": cpu / site.duration, "memory_mib": memory}
    return behind
