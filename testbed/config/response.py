"""Whether a scenario's response can be carried out on its site."""

import numpy as np

from detector.response.settings import ALWAYS, CALLER, LEARNED, Means, Rule
from notation import SettingError, suggest
from testbed.config.scenario import Scenario
from topology.plan import Plan


def check_response(scenario: Scenario, plan: Plan, agents: np.ndarray, placement: dict[str, np.ndarray]) -> None:
    """The last two are as in `Site`."""
    if not scenario.servers:
        problem = "it is judged by the requests that servers answer, and there are none"
        raise SettingError("response", f"{problem}; add some, as in `servers: {{site: {{hosts: web}}}}`")
    choices, on_host = {choice.label: choice for choice in scenario.detectors.run}, agents < plan.hosts
    entries: list[tuple[str, Means]] = [("response", scenario.policy)] if scenario.policy else []
    for number, rule in enumerate(scenario.rules):
        entries.append((f"response.{number}" if isinstance(scenario.response, list) else "response", rule))
        if rule.when == ALWAYS and rule.reason:
            raise SettingError(f"{entries[-1][0]}.reason", "`always` gives no reason; name a detector, or remove it")
        if rule.when != ALWAYS and rule.when not in choices:
            advice = suggest(rule.when, [*choices, ALWAYS])
            raise SettingError(f"{entries[-1][0]}.when", f'"{rule.when}" is not in `detectors.run`; {advice}')
        if rule.when != ALWAYS and choices[rule.when].outside:
            problem = f"the alerts of {rule.when} are read only after the run"
            raise SettingError(f"{entries[-1][0]}.when", f"{problem}; name another detector")
    own = [name for name, choice in choices.items() if not choice.entry]
    if scenario.policy and (name := scenario.policy.policy) not in (*LEARNED, *own, CALLER):
        advice = f"{suggest(name, [*LEARNED, *own])} (your own class goes in `detectors.run`, and its name here)"
        raise SettingError("response.policy", f'no policy "{name}"; {advice}')
    backends = {host for balancer in plan.balancers.values() for host in balancer.backends}
    for key, entry in entries:
        name = entry.when if isinstance(entry, Rule) else scenario.policy.detector if scenario.policy else ""
        hosts = agents[on_host & placement.get(name, True)].tolist()
        if not hosts:
            problem = "only hosts act, each on what it sees itself, and this would run on none"
            raise SettingError(key, f"{problem}; name a host under `detectors.hosts`, or take another detector")
        if entry.where == "balancer" and (bare := [host for host in hosts if host not in backends]):
            raise SettingError(f"{key}.where", f"{plan.names[bare[0]]} is behind no balancer; write `router` or `host`")
