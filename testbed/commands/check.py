"""`check`: the checks of a run without the run, and what it would take.

The costs below were measured on the machine of docs/findings/benchmarks.md; other machines differ.
"""

import math
import os
import shlex
from collections import defaultdict

import numpy as np

from detector.outside.suricata import Rules
from detector.plugins.check import check_plugin
from detector.response.settings import LEARNED
from notation import spoken
from testbed.commands.memory import peak_mib
from testbed.config.document import Document
from testbed.config.scenario import cells, validate
from testbed.plan.programs import require_folders
from testbed.plan.seeds import Purpose
from testbed.plan.site import Site, open_site
from testbed.training.federation import Federations
from testbed.training.saved_models import open_models
from testbed.training.sizing import episode_shape, packets_per_window, training_site
from traffic.flows import BENIGN

_SIMULATED_PACKETS_PER_S, _SIMULATED_HOST_WINDOWS_PER_S = 7e6, 12_000
_TRAINING_S = 8  # for each learning detector
_POLICY_STEP_S = 3e-3
_EMULATED_PACKET_S, _DECISION_S, _GOSSIP_S = 25e-6, 3e-3, 0.55e-3  # CPU time; the last two for each agent


def estimate(site: Site) -> dict[str, float]:
    flows, packets = site.estimate()
    trained_on, agents, cores = training_site(site.foreseen), len(site.agents), os.cpu_count() or 1
    training_packets = sum(
        math.prod(episode_shape(s, p)) * packets_per_window(s)
        for s, p in ((trained_on, Purpose.TRAIN), (site.foreseen, Purpose.VALIDATE))
    )
    Federations.check(trained_on)
    require_folders(site.scenario)
    loaded, learners = open_models(site.foreseen), 0
    for choice in site.scenario.detectors.run:
        if not choice.entry:
            check_plugin(choice.use, choice.options())
        if choice.outside:
            Rules(choice.options().rules)
        learners += bool(choice.entry and choice.entry.needs_labels)
    settings = site.scenario.detectors
    trained = [choice for choice in settings.run if choice.label not in loaded]
    if not trained and "calibrate" not in settings.thresholds.values():
        training_packets = 0
    policy = site.scenario.policy
    policy_s = policy.steps * _POLICY_STEP_S if policy and policy.policy in LEARNED else 0
    to_train = sum(bool(choice.entry and choice.entry.needs_labels) for choice in trained)

    peak = sum(stream.packets_per_s for stream in site.benign + site.attacks) + site.recorded()[1] / site.duration
    widest = max(map(len, site.peer_groups))
    deciding = agents * _DECISION_S * (1 + widest / 200) * max(learners, 0.3) / cores / site.scenario.gossip.deadline
    load = 2 * peak * _EMULATED_PACKET_S / min(cores, 2) + deciding  # twice, for bursts
    nodes = site.agents[site.agents < site.plan.hosts]
    rounds = math.ceil(math.log(widest, site.scenario.gossip.fanout + 1))
    on_links = rounds * 2 * float(np.mean(site.plan.links["delay"][nodes])) if len(nodes) else 0
    on_links += site.peering.longest_trip
    # Peer groups take turns, so a round waits mostly for its own hosts.
    waiting = widest * (1 + agents / 500) * _GOSSIP_S * rounds / 3 / cores
    return {
        "hosts": site.plan.hosts,
        "agents": agents,
        "flows": flows,
        "packets": packets,
        "training_s": training_packets / _SIMULATED_PACKETS_PER_S / min(cores, 2) + to_train * _TRAINING_S + policy_s,
        "simulate_s": 5 + packets / _SIMULATED_PACKETS_PER_S + agents * site.windows / _SIMULATED_HOST_WINDOWS_PER_S,
        "emulate_s": 10 + site.plan.hosts / 25 + site.duration * site.scenario.slowdown,
        **{f"{engine}_mib": mib for engine, mib in peak_mib(site, trained_on).items()},
        "slowdown_to_be_valid": math.ceil(load),
        # CPU wait may be a quarter of the link delay, for a share of 0.2.
        "slowdown_for_latency": math.ceil(4 * waiting / on_links) if on_links else 1,
    }


def show_estimates(written: Document) -> None:
    swept, shown = cells(written), set()
    for values, cell in swept:
        site = _open(cell)
        if (key := str({name: v for name, v in values.items() if not name.endswith("seed")})) in shown:
            continue
        shown.add(key)
        with cell.locating():
            e = estimate(site)
        print(", ".join([site.scenario.name, *(f"{name}={value}" for name, value in values.items())]))
        print(f"  {e['hosts']:,} hosts in {len(site.plan.subnets)} subnets, {e['agents']:,} monitored")
        print(f"  about {e['flows']:,.0f} flows and {e['packets']:,.0f} packets in {spoken(site.duration)}")
        for engine in ("emulate", "simulate"):
            print(f"  {engine}: about {spoken(round(e[f'{engine}_s']))} and {e[f'{engine}_mib'] / 1024:.1f} GiB")
        print(f"  training, the first time: about {spoken(round(e['training_s']))}")
        for line in _commands(site):
            print(f"  {line}")
        if site.source.finite and not _has_an_attack(site):
            print("  no labelled attack falls in the scored part; change `train`, `begin` or `end`, or add `attacks`")
        for name, aim in (
            ("to_be_valid", "to be valid"),
            ("for_latency", "for gossip latency that CPU wait does not inflate"),
        ):
            if e[f"slowdown_{name}"] > site.scenario.slowdown and not site.runs_programs:
                print(f"  emulation here likely needs slowdown={e[f'slowdown_{name}']} {aim}")
    print("The scenario is valid." + (f" Its sweep has {len(swept):,} cells." if len(swept) > 1 else ""))


def _commands(site: Site) -> list[str]:
    """Each entry's command as its first host would run it, with nothing in it that a terminal would obey."""
    starts: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for listener in site.listeners:
        command = f"`{shlex.join(listener.words(site.plan))}` in {listener.settings.folder}"
        starts[listener.key].append((listener.host, command if listener.settings.run else "nginx"))
    for launch in site.launches:
        starts[launch.key].append((launch.host, f"`{shlex.join(launch.words)}` in {launch.folder}"))
    for choice in (choice for choice in site.scenario.detectors.run if choice.outside):
        command = f"Suricata with the rules of {choice.options().rules or 'the testbed'}"
        starts[f"detectors.{choice.label}"] = [(node, command) for node in site.agents[site.placed(choice.label)]]
    lines = []
    for key, own in starts.items():
        (host, command), others = own[0], len({host for host, _ in own}) - 1
        lines.append(f"{key} runs {command} on {site.plan.names[host]}" + (f" and {others} more" if others else ""))
    return ["".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in lines]


def _has_an_attack(site: Site) -> bool:
    """After the warm-up, and before the end."""
    flows, begin = site.source.part(Purpose.RUN, site.duration)[0], site.scenario.warm_up
    generated = [stream.settings for stream in site.attacks if (stream.settings.at or 0) < site.duration]
    recorded = (flows["attack"] > BENIGN) & (flows["start"] >= begin)
    return any(settings.every or (settings.at or 0) >= begin for settings in generated) or bool(recorded.any())


def _open(cell: Document) -> Site:
    if not validate(cell).replays:
        return open_site(cell)
    from testbed.system.progress import busy  # only here, as it would show in the time of a plain check

    with busy("Reading the recording"):
        return open_site(cell)
