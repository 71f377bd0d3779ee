"""What an emulated run's servers and programs did, from the logs that left the seal."""

from testbed.engine.emulate.live.logs import Logs
from testbed.engine.outcome import Outcome
from testbed.plan.site import Site
from testbed.plan.workload import Workload
from traffic.servers.requests import no_results


def collect_programs(site: Site, workload: Workload, logs: Logs, outcome: Outcome) -> None:
    """What a client or server suffers for lack of CPU is the machine's doing, so then no harm is reported."""
    outcome.programs = logs.notes("program")
    for (key, host), log in logs.outputs.items():
        name = site.plan.names[host].replace(":", "_")  # a recording's hosts are named by their addresses
        outcome.outputs[f"programs/{key}.{name}.log"] = log.read()
    connections, starved = logs.connections.read(), logs.notes("starved")
    begun, on_time = int(connections["sent"].sum()), int(connections["on_time"].sum())
    due = int((~workload.requests["half_open"] & (workload.requests["start"] < _ended(site, outcome) - 1)).sum())
    if on_time < 0.99 * max(begun, due):
        starved.append(f"only {on_time / max(begun, due):.1%} of the connections began within 100 ms of schedule")
    outcome.invalid_reasons += [f"{reason}; stop other work on this machine, or lower the rates" for reason in starved]
    if not site.listeners:
        return
    outcome.health |= {"connections": begun, "latest_connection_ms": float(connections["latest"].max(initial=0) * 1e3)}
    if not starved and not logs.notes("lost"):
        results, outcome.results = logs.results.read(), no_results(len(workload.requests))
        outcome.results[results["request"]] = results


def _ended(site: Site, outcome: Outcome) -> float:
    return outcome.decided.shape[1] * site.window
