"""When and where a scenario's programs run, as plain data."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from notation import SettingError
from testbed.config.scenario import Scenario
from testbed.plan.seeds import Purpose, RandomStreams
from topology.plan import Plan, dotted
from traffic.generate import spans
from traffic.servers.settings import Program, fill

MOST_LAUNCHES = 100_000


@dataclass(frozen=True)
class Launch:
    """One time that a program runs on one host."""

    key: str  # of its entry in the scenario, such as `attacks.scan`
    host: int
    target: int | None
    words: list[str]
    folder: Path
    start: float
    end: float  # when it is stopped, if it still runs

    @property
    def attack(self) -> bool:
        return self.key.startswith("attacks.")


def plan_launches(scenario: Scenario, plan: Plan, duration: float) -> list[Launch]:
    """In order of start. A program runs once for each of its hosts and each of its targets."""
    randomness = RandomStreams(Purpose.RUN, scenario.seed)
    launches: list[Launch] = []
    for key, program in scenario.programs.items():
        hosts, targets = plan.resolve(program.source, f"{key}.from"), _targets(key, program, plan)
        plan.check_reach(hosts, [target for target in targets if target is not None], f"{key}.to")
        times = spans(program, duration, randomness(f"{key} starts"))
        if (count := len(launches) + len(hosts) * len(targets) * len(times)) > MOST_LAUNCHES:
            problem = f"{count:,} starts of a program is over the limit of {MOST_LAUNCHES:,}"
            raise SettingError(key, f"{problem}; name fewer hosts, or raise `every`")
        for host in hosts:
            for target in (target for target in targets if target != host):
                words = fill(program.run, **_values(plan, host, target))
                launches += [
                    Launch(key, host, target, words, program.folder, start, min(start + length, duration))
                    for start, length in times
                ]
    return sorted(launches, key=lambda launch: launch.start)


def _targets(key: str, program: Program, plan: Plan) -> list[int | None]:
    return [*plan.resolve(program.to, f"{key}.to", balancers=True)] if program.to else [None]


def _values(plan: Plan, host: int, target: int | None) -> dict[str, str]:
    values = {"host": plan.names[host], "address": dotted(plan.address[host])}
    if target is not None:
        values["to"] = dotted(plan.dialled(np.array([host]), np.array([target]))[0])
    return values


def _own_servers(scenario: Scenario) -> list[str]:
    return [f"servers.{name}" for name, server in scenario.servers.items() if server.run]


def refuse_programs(scenario: Scenario) -> None:
    """For a simulated run."""
    for key in scenario.programs:
        raise SettingError(key, f"simulation cannot run a program; emulate, or leave it out with --set {key}=null")
    if scenario.pcaps:
        raise SettingError("pcaps", "simulation has no real packets; emulate, or use `testbed export` afterwards")
    for key in _own_servers(scenario):
        advice = f"emulate, or take it for nginx with --set {key}.run=null"
        raise SettingError(f"{key}.run", f"simulation cannot run your own server; {advice}")


def require_folders(scenario: Scenario) -> None:
    folders = {f"servers.{name}": server.folder for name, server in scenario.servers.items() if server.run}
    for key, folder in (folders | {key: program.folder for key, program in scenario.programs.items()}).items():
        if not folder.is_dir():
            raise SettingError(f"{key}.folder", f'no folder "{folder}"; paths are relative to the file that names them')


def program_notes(scenario: Scenario) -> list[str]:
    notes = []
    if scenario.programs:
        notes.append(f"Training and calibration left out the programs: {', '.join(scenario.programs)}.")
    if servers := _own_servers(scenario):
        notes.append(f"Training and calibration took {', '.join(servers)} for nginx.")
    return notes
