"""What the checks of an audit work on: simulated stretches of a site, and its models' scores and messages."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from detector.interface import Detector, Episode, Peers, Traffic, score_episode
from testbed.engine.models import Model, needs_of
from testbed.engine.observation import gather, observe
from testbed.engine.window_meter import WindowMeter
from testbed.plan.seeds import Purpose, RandomStreams
from testbed.plan.site import ResolvedStream, Site
from testbed.plan.truth import Truth, find_truth
from testbed.plan.workload import Burst, Workload, build, plan_run
from testbed.training.sizing import packets_per_window

PACKETS = 25e6  # the most that one control may take
REPEATS = 30  # of attacks, twins and crowds
Finding = tuple[bool, str]  # whether it passed, and what was seen


@dataclass
class Observed:
    workload: Workload
    windows: np.ndarray
    classed: np.ndarray
    truth: Truth


@dataclass
class Audit:
    site: Site
    models: Sequence[Model]

    @cached_property
    def steady(self) -> list[ResolvedStream]:
        return [r for r in self.site.benign if r.settings.at is None and r.settings.length is None]

    @cached_property
    def attacked(self) -> Observed:
        """The scenario's attacks, over and over, on its steady traffic; or just those of its recording."""
        if not self.site.attacks:
            return self.observe(plan_run(self.site))
        return self.observe(self.repeated([(stream, True) for stream in self.site.attacks], "attacks"))

    def affordable(self, seconds: float) -> float:
        recorded = self.site.source.seconds(Purpose.RUN)
        return min(seconds, recorded, PACKETS / packets_per_window(self.site) * self.site.window)

    def repeated(self, events: list[tuple[ResolvedStream, bool]], name: str) -> Workload:
        """The events in turn, with rests between them that are at least as long as they are."""
        randomness, recorded = (
            RandomStreams(Purpose.RUN, self.site.scenario.seed),
            self.site.source.seconds(Purpose.RUN),
        )
        longest = min(max(stream.settings.length or 60 for stream, _ in events), 300, recorded / 16)
        period = min(2 * longest + 40 * self.site.window, recorded / 4)
        count = max(int(self.affordable(REPEATS * period) / period), 4)
        starts = (np.arange(count) + randomness(name).uniform(0.3, 0.5, count)) * period
        bursts = [Burst(stream, (0.0, count * period), False) for stream in self.steady]
        for number, start in enumerate(starts.tolist()):
            stream, attack = events[number % len(events)]
            bursts.append(Burst(stream, (start, min(stream.settings.length or 60, longest)), attack))
        return build(self.site, bursts, count * period, randomness)

    def observe(self, workload: Workload) -> Observed:
        seen = observe(self.site, workload, RandomStreams(Purpose.RUN, self.site.scenario.seed))
        return Observed(workload, *gather(seen), find_truth(self.site, workload))

    def score(self, model: Model, observed: Observed) -> np.ndarray:
        placed, scores = self.site.placed(model.name), np.full(observed.windows.shape[:2], np.nan, np.float32)
        scores[placed] = score_episode(model.load(), self.episode(observed, placed))
        return scores

    def episode(self, observed: Observed, agents: np.ndarray) -> Episode:
        names = np.array(self.site.names)[agents].tolist()
        windows, label = observed.windows[agents], observed.truth.label[agents]
        rows = np.arange(len(self.site.agents))[agents]

        def traffic() -> Iterator[list[Traffic]]:
            site = self.site
            meter = WindowMeter(site.agent_of, needs_of(self.models))
            for seen in observe(site, observed.workload, RandomStreams(Purpose.RUN, site.scenario.seed), meter=meter):
                yield [seen.traffic[row] for row in rows.tolist()]

        return Episode(names, self.site.peer_group[agents], windows, label, traffic, observed.classed, rows)

    def calibrated(self) -> list[Model]:
        return [model for model in self.models if model.calibration.method != "fixed"]


class MessageLog(Detector):
    """A detector whose messages are recorded as it scores one peer group."""

    def __init__(self, detector: Detector) -> None:
        self.detector, self.stepwise, self.needs = detector, detector.stepwise, detector.needs
        self.classes = detector.classes
        self._blocks: list[np.ndarray] = []

    def messages(self) -> np.ndarray:
        """(hosts, windows, floats)"""
        return np.concatenate(self._blocks, axis=1)

    def start(self, names: Sequence[str]) -> np.ndarray:
        return self.detector.start(names)

    def see(self, window: int, traffic: Sequence[Traffic], state: np.ndarray) -> None:
        self.detector.see(window, traffic, state)

    def share(self, windows: np.ndarray, state: np.ndarray) -> np.ndarray:
        self._blocks.append(self.detector.share(windows, state))
        return self._blocks[-1]

    def score(self, windows: np.ndarray, peers: Peers, state: np.ndarray) -> np.ndarray:
        return self.detector.score(windows, peers, state)
