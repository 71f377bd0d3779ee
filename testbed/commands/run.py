"""One run, from a checked scenario to a folder of results."""

from pathlib import Path
from typing import Any

from testbed.config.scenario import Engine
from testbed.engine.outcome import Outcome
from testbed.engine.outside import take_alerts
from testbed.engine.simulate.responding import RespondingSimulation
from testbed.engine.simulate.simulation import Simulation
from testbed.engine.simulate.suricata import simulated_alerts
from testbed.metrics.detector_entry import measure_all
from testbed.metrics.faults import measure_faults, with_effects
from testbed.metrics.gossip import deliveries, gossip_by_detector, measure_gossip
from testbed.metrics.response import actions_taken, measure_response
from testbed.metrics.service import Service, measure_service
from testbed.plan.programs import program_notes, refuse_programs
from testbed.plan.site import Site
from testbed.plan.truth import Truth, find_truth
from testbed.plan.workload import Workload, plan_run
from testbed.results import run_folder
from testbed.results.copies import Copies
from testbed.results.response import save_response
from testbed.results.service import save_outputs, save_service
from testbed.system.output_folder import publishing, write_json
from testbed.system.progress import View
from testbed.training.federation import Federations
from testbed.training.policy import prepare_policy
from testbed.training.prepare import prepare, prepare_poisoning


def run_site(site: Site, engine: Engine, folder: Path, view: View, prompt: bool = False) -> dict[str, Any]:
    """Returns what it wrote to metrics.json. `prompt` opens the Mininet prompt beside an emulation."""
    if engine == "emulate":
        from testbed.engine.emulate.doctor import require_emulation

        require_emulation(site)
    else:
        refuse_programs(site.scenario)
    copies = Copies(site.scenario)
    workload = plan_run(site)
    federations = Federations(engine)
    models, notes = prepare(site, view.progress, federations)
    truth = find_truth(site, workload)
    poisoning = prepare_poisoning(site, truth, view.progress)
    running = [*models, *prepare_policy(site, models, view.progress)]
    if engine == "emulate":
        from testbed.engine.emulate.emulation import emulate

        outcome = emulate(site, workload, running, truth, poisoning, view, prompt)
    else:
        simulation = RespondingSimulation if site.scenario.response else Simulation
        outcome = simulation(site, workload, running, truth, poisoning).finish(view.progress)
        outcome.outside = {
            m.name: simulated_alerts(site, workload, m, outcome.orders, view.progress) for m in models if m.rules
        }
    if prompt:
        notes.append("The prompt was open, and what was sent from it has no label.")

    view.progress("Scoring and saving", 0)
    outcome.invalid_reasons += federations.invalid_reasons
    truth = truth.until(outcome.decided.shape[1])
    delivered, costs = deliveries(site, outcome), gossip_by_detector(site, running, outcome)
    take_alerts(site, truth, models, outcome)
    times = outcome.decided, outcome.alone
    detectors = measure_all(site, models, outcome.scores, outcome.opinions, *times, truth, outcome.transfers, costs)
    for name, cost in outcome.costs.items():
        detectors[name]["cost"] = cost
    faults = measure_faults(site, outcome, delivered)
    metrics: dict[str, Any] = {
        "scenario": site.scenario.name,
        "engine": engine,
        "valid": not outcome.invalid_reasons,
        "invalid_reasons": outcome.invalid_reasons,
        "notes": notes + _notes(site, workload, outcome, truth),
        "packets": outcome.packets,
        "detectors": detectors,
        "gossip": measure_gossip(site, outcome, delivered),
        "faults": with_effects(faults, site.scenario, site.duration, truth, outcome.scores, detectors),
        "federation": federations.reports,
        "health": outcome.health,
        "skipped": site.source.skipped,
    }
    service, end = None, outcome.decided.shape[1] * site.window
    if outcome.results is not None:
        service = Service.of(workload, outcome.results, end)
    if site.listeners:
        metrics["service"] = service and measure_service(site, workload, service, metrics["detectors"])
    if site.launches:
        metrics["programs"] = outcome.programs
    with publishing(folder) as partial:
        if site.scenario.response:
            taken = actions_taken(site, outcome.orders, end)
            metrics["response"] = measure_response(site, taken, end)
            save_response(partial, taken, outcome.orders)
        save_outputs(partial, outcome.outputs)
        if service:
            save_service(partial, service, site.window, outcome.decided.shape[1])
        copies.save(partial)
        run_folder.save(partial, site, workload, models, outcome, truth)
        write_json(partial / "metrics.json", metrics)
    view.progress("Scoring and saving", 1)
    return metrics


def _notes(site: Site, workload: Workload, outcome: Outcome, truth: Truth) -> list[str]:
    notes, recorded = [*site.plan.backbone.notes, *site.source.notes, *program_notes(site.scenario)], site.source.finite
    due = int(workload.flows["packets_out"].sum() + workload.flows["packets_back"].sum())
    unsent = due - outcome.packets["planned"] - outcome.packets.get("withheld", 0)
    if recorded and unsent and not site.listeners:
        notes.append(f"{unsent:,} packets are not sent, as their flows outlast the run.")
    if not site.foreseen.attacks and not recorded and not site.scenario.detectors.training.scenario:
        notes.append("The scenario has no attack to learn from, so the detectors learnt from every built-in kind.")
    if hidden := int(((workload.forged > 0) & (workload.forged != workload.public)).sum()):
        notes.append(f"A NAT replaced the forged address of {hidden:,} spoofed flows, so their targets saw the NAT's.")
    if site.scenario.response:
        notes.append("The response changed what the detectors saw. An attack that it hid from them is still labelled.")
    if warm_up := site.scenario.warm_up:
        notes.append(f"The detectors' figures leave out the first {warm_up:,g} s.")
    if site.attacks and not truth.attacks:
        notes.append("No attack reached a monitored host within the duration.")
    return notes
