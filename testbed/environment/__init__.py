"""A scenario as a PettingZoo environment, on either engine. An agent is a monitored host, and a step is a window."""

import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

from detector.response.observations import LAST_ACTION, OBSERVED, note_actions, observation
from detector.response.settings import ACTIONS, CALLER, Means, Policy
from notation import InputError, suggest
from testbed.config.document import Document
from testbed.config.scenario import Engine, validate
from testbed.environment.episode import Episode, Window
from testbed.environment.simulated import SimulatedEpisode
from testbed.plan.programs import refuse_programs
from testbed.plan.site import make_site
from testbed.system.progress import View
from testbed.training.prepare import prepare

_BOUND = 100.0  # above asinh of any float32
_ByAgent = dict[str, Any]


class Environment(ParallelEnv):
    """Its caller takes the place of the scenario's `response`. See docs/response.md."""

    metadata = {"name": "testbed_v0", "render_modes": []}
    render_mode = None
    action_names = ACTIONS

    def __init__(self, written: Document, engine: Engine) -> None:
        with written.locating():
            scenario = validate(written)
            given = scenario.policy or next(iter(scenario.rules), Means())
            response = Policy(policy=CALLER, **given.model_dump(mode="json", include={*Means.model_fields}))
            self._site = site = make_site(scenario.model_copy(update={"response": response}))
            if site.windows < 2:
                raise written.error(("duration",), "an episode needs two windows, one on each side of a step")
            self._open: type[Episode] = SimulatedEpisode
            if engine == "emulate":
                from testbed.engine.emulate.doctor import require_emulation
                from testbed.environment.emulated import EmulatedEpisode

                require_emulation(site)
                self._open = EmulatedEpisode
            else:
                refuse_programs(scenario)
            if outside := [choice.label for choice in scenario.detectors.run if choice.outside]:
                problem = f"the alerts of {outside[0]} are read only after a run, so an agent cannot observe them"
                raise written.error(("detectors", "run"), f"{problem}; remove it")
            self._models, _ = prepare(site, View().progress)
        self.possible_agents, self.agents = [site.names[agent] for agent in site.acting], list[str]()
        self.observation_names = [*OBSERVED, *(f"score_{model.name}" for model in self._models)]
        shape = (len(self.observation_names),)
        self.observation_spaces = {name: Box(-_BOUND, _BOUND, shape) for name in self.possible_agents}
        self.action_spaces = {name: Discrete(len(ACTIONS)) for name in self.possible_agents}
        self._seed = scenario.seed  # of the next episode
        self._end: Any = lambda: None

    def observation_space(self, agent: str) -> Box:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> Discrete:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[_ByAgent, _ByAgent]:
        """Begin the run that has that `seed`, or else the next one, and observe its first window."""
        if seed is not None and (not isinstance(seed, int | np.integer) or seed < 0):
            raise InputError(f"reset: {seed!r} is no seed; give a whole number from 0 up")
        self.close()
        seed = self._seed if seed is None else int(seed)
        site = replace(self._site, scenario=self._site.scenario.model_copy(update={"seed": seed}))
        self._episode, self._seed = self._open(site, self._models), seed + 1
        self._end = weakref.finalize(self, self._episode.close)
        self._last, self._steps = np.zeros(len(site.acting), LAST_ACTION), 0
        observed = self._observe(self._episode.watch())
        self.agents = [*self.possible_agents]
        return observed, {name: {} for name in self.agents}

    def step(self, actions: Mapping[str, Any]) -> tuple[_ByAgent, _ByAgent, _ByAgent, _ByAgent, _ByAgent]:
        """Each action is a number or a name. A wrong one leaves the episode as it was."""
        if not self.agents:
            raise InputError("step: no episode is under way, as it has ended or has not begun; call reset()")
        numbers, names = self._numbers(actions), self.agents
        try:
            self._episode.respond([ACTIONS[number] for number in numbers])
            window, self._steps = self._episode.watch(), self._steps + 1
            over = self._steps == self._site.windows - 1
            info = self._episode.finish() if over else {}
        except BaseException:
            self.close()
            raise
        if over:
            self.close()
        note_actions(self._last, np.array(numbers))
        rewards, infos = dict(zip(names, window.served.tolist(), strict=True)), {name: {**info} for name in names}
        return self._observe(window), rewards, dict.fromkeys(names, False), dict.fromkeys(names, over), infos

    def close(self) -> None:
        self.agents = []
        self._end()

    def _numbers(self, actions: Mapping[str, Any]) -> list[int]:
        if not isinstance(actions, Mapping):
            raise InputError(f"step: give a dict with an action for each of {', '.join(self.agents)}")
        if unknown := [name for name in actions if name not in self.action_spaces]:
            raise InputError(f'step: no agent "{unknown[0]}"; {suggest(str(unknown[0]), self.agents)}')
        numbers = []
        for name in self.agents:
            if name not in actions:
                raise InputError(f'step: {name} has no action; give it 0 or "allow" to do nothing')
            action = np.asarray(actions[name]).tolist()  # a plain number, from NumPy's or torch's
            if isinstance(action, str) and action in ACTIONS:
                action = ACTIONS.index(action)
            if type(action) is not int or not 0 <= action < len(ACTIONS):
                known = ", ".join(f'{number} or "{own}"' for number, own in enumerate(ACTIONS))
                raise InputError(f"step: {name} cannot take the action {action!r:.60}; give {known}")
            numbers.append(action)
        return numbers

    def _observe(self, window: Window) -> _ByAgent:
        above = window.scores - np.array([model.threshold for model in self._models], np.float32)
        observed = observation(window.features, window.suspects, self._last)
        rows = np.column_stack([observed, np.arcsinh(np.nan_to_num(above))])
        return dict(zip(self.possible_agents, rows, strict=True))
