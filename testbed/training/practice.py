"""The simulated episodes on which a policy learns to respond."""

from collections.abc import Iterator

import numpy as np

from detector.response.observations import LAST_ACTION, note_actions, observation
from detector.response.settings import ACTIONS, POLICY
from testbed.engine.observation import Seen, observe
from testbed.engine.simulate.responding import ACTING_S
from testbed.engine.step import make_responder
from testbed.engine.window_meter import WindowMeter
from testbed.metrics.service import honest_requests
from testbed.plan.seeds import Purpose, RandomStreams
from testbed.plan.site import Site
from testbed.plan.workload import Burst, Workload, build
from testbed.training.episodes import at_rate, between, own_rhythm
from testbed.training.sizing import training_attacks
from traffic.servers.requests import SERVED

_EPISODE_WINDOWS = 192  # a whole number of rollouts
_REST, _LONGEST = (3, 20), 20  # windows between two attacks, and of an attack before it is varied
_VARIATION = 0.6, 1.6  # multiplies an attack's rate, and its length
_TEAM_SHARE = 0.75  # of a host's reward that is the mean over all hosts, since they share links


def _episode(site: Site, randomness: RandomStreams) -> Workload:
    """The attacks come in random order and at random times, so that the policy cannot learn the scenario's schedule."""
    rng = randomness("practice")
    duration = min((_EPISODE_WINDOWS + 1) * site.window, site.source.seconds(Purpose.TRAIN))
    bursts = [Burst(stream, s, False) for stream in site.benign for s in own_rhythm(stream, duration, duration, rng)]
    attacks, start = training_attacks(site), 0.0
    while (start := start + rng.uniform(*_REST) * site.window) < duration and attacks:
        stream = attacks[rng.integers(len(attacks))]
        length = min(stream.settings.length or np.inf, _LONGEST * site.window) * between(rng, *_VARIATION)
        bursts.append(Burst(at_rate(stream, stream.flows_per_s * between(rng, *_VARIATION)), (start, length), True))
        start += length
    return build(site, bursts, duration, randomness)


class Practice:
    """The site's traffic with no detector or gossip protocol beside it, which is several times quicker.

    Each honest request that fails is a negative reward. That differs from counting those that are served only by the
    number that arrive, which no action changes and which would add noise.
    """

    def __init__(self, site: Site, episodes: Iterator[int]) -> None:
        self._site, self._episodes = site, episodes
        self._begin()

    def _begin(self) -> None:
        site = self._site
        randomness = RandomStreams(Purpose.TRAIN, site.scenario.detectors.training.seed, next(self._episodes))
        workload = _episode(site, randomness)
        self._windows = observe(site, workload, randomness, meter=WindowMeter(site.agent_of, ["suspects"]))
        self._length = site.windows_in(workload.duration)
        self._responders = [make_responder(site, agent) for agent in site.acting]
        self._last, self._window, self.fresh = np.zeros(len(site.acting), LAST_ACTION), -1, True
        self._waiting = np.flatnonzero(honest_requests(workload))
        self._server = workload.flows["server"][workload.requests["flow"]]
        self._usual = max(len(self._waiting) / self._length / len(site.acting), 1)  # requests in a host's window
        self._look(next(self._windows))

    def _look(self, seen: Seen) -> None:
        assert seen.servers
        self._servers, self._window = seen.servers, self._window + 1
        self._suspects = np.concatenate([seen.traffic[agent]["suspects"] for agent in self._site.acting])
        self.observed = observation(seen.windows[self._site.acting], self._suspects, self._last)

    def step(self, actions: np.ndarray) -> np.ndarray:
        site, now = self._site, (self._window + 1) * self._site.window + ACTING_S
        for responder, action, suspects in zip(self._responders, actions.tolist(), self._suspects, strict=True):
            self._servers.obey(responder.order(self._window, now, {POLICY: ACTIONS[action]}, suspects))
        note_actions(self._last, actions)
        self._look(next(self._windows))
        outcomes = self._servers.state.results["outcome"][self._waiting]
        lost = np.bincount(self._server[self._waiting[outcomes > SERVED]], minlength=len(site.plan.names))
        self._waiting, self.fresh = self._waiting[outcomes < SERVED], False
        reward = -(_TEAM_SHARE * lost.sum() / len(actions) + (1 - _TEAM_SHARE) * lost[site.agents[site.acting]])
        reward /= self._usual
        if self._window == self._length - 1:
            self._begin()
        return reward
