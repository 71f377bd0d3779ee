"""The learning detector as the catalogue names it: the network for the attacks that it was taught, `novelty` for all
others, and what a run may add to them on the hosts. Its score is the higher of the two.

Its message is the counts of the classes of flows, and then the network's floats.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from detector.classes.classes import Classes
from detector.classes.inputs import Inputs
from detector.classes.novelty import OWN, POOLED, Novelty
from detector.interface import Arrays, Deployment, Detector, Episode, Peers, Recent, TrainingData, prefixed, under
from detector.learning.feedback import Adapting
from detector.learning.learner import Learner
from detector.learning.online import Online
from detector.settings import LearnerOptions, NoveltyOptions

_NOVELTY_SHARE = 0.25  # of the false-alert budget


class DeployableLearner(Detector):
    options: LearnerOptions
    classes: Classes

    def __init__(self, options: LearnerOptions) -> None:
        super().__init__(options)
        self._trained = Learner(options)
        self.learner: Detector = self._trained
        self._novelty = Novelty(NoveltyOptions(pooled=options.graph != "none"))
        self._offsets = [0.0, 0.0 if options.novelty else -np.inf]  # added to the network's score, and to novelty's

    def fit(self, training: TrainingData) -> None:
        self._inputs = Inputs.fitted(Classes.learnt(training.train(), training.window), training.train())
        self._novelty.fit_to(self._inputs.classes, training)
        train = self._as_inputs(training.train())
        validation = lambda: self._as_inputs(training.validation())  # noqa: E731
        self._trained.fit(replace(training, train=lambda: train, validation=validation))
        self._join()

    def _as_inputs(self, episodes: Sequence[Episode]) -> list[Episode]:
        return [replace(e, windows=self._inputs.steadied(e.with_counts(self._inputs.classes))) for e in episodes]

    def _join(self) -> None:
        self.classes, self.counts = self._inputs.classes, self._novelty.width
        self.width = self.counts + self.learner.width
        self.stepwise, self.teachable = self.learner.stepwise, self.learner.teachable

    def save(self) -> Arrays:
        own = {"part_offsets": np.array(self._offsets)} | self._inputs.save() | self._novelty.save()
        return self._trained.save() | prefixed("classes", own)

    def restore(self, saved: Arrays) -> None:
        own = under("classes", saved)
        self._inputs, self._offsets = Inputs.restored(own), own["part_offsets"].reshape(2).tolist()
        self._novelty.restore(own)
        self._trained.restore(saved)
        self._join()

    def parts(self) -> list[tuple[Detector, float]]:
        if not self.options.novelty:
            return []
        network, novelty = copy.copy(self), copy.copy(self)
        network._offsets, novelty._offsets = [0.0, -np.inf], [-np.inf, 0.0]
        return [(network, 1 - _NOVELTY_SHARE), (novelty, _NOVELTY_SHARE)]

    def align(self, offsets: Sequence[float]) -> None:
        self._offsets = [*offsets]

    def deployed(self, deployment: Deployment) -> Detector:
        running, learner = copy.copy(self), copy.copy(self._trained)
        learner.policy_of = {name: n for name, n in learner.policy_of.items() if name not in deployment.newcomers}
        learner = Adapting(learner, deployment) if deployment.lag else learner
        running.learner = Online(learner) if self.options.online else learner
        running._novelty = self._novelty.deployed(
            replace(deployment, threshold=deployment.threshold - self._offsets[1])
        )
        running._join()
        return running

    def start(self, names: Sequence[str]) -> np.ndarray:
        learner, novelty = self.learner.start(names), self._novelty.start(names)
        state = np.empty(len(names), [("learner", learner.dtype, learner.shape[1:]), ("novelty", novelty.dtype)])
        state["learner"], state["novelty"] = learner, novelty
        return state

    def share(self, windows: np.ndarray, state: np.ndarray) -> np.ndarray:
        floats = self.learner.share(self._inputs.steadied(windows), state["learner"])
        return np.concatenate([self._novelty.share(windows, state["novelty"]), floats], axis=2)

    def score(self, windows: np.ndarray, peers: Peers, state: np.ndarray) -> np.ndarray:
        scores = np.full(windows.shape[:2], -np.inf, np.float32)
        if np.isfinite(self._offsets[0]):
            floats = replace(peers, values=peers.values[..., self.counts :])
            scores = self.learner.score(self._inputs.steadied(windows), floats, state["learner"])
            self.graph_s = self.learner.graph_s
        if np.isfinite(self._offsets[1]):
            scores = np.maximum(scores, self._novelty.score(windows, peers, state["novelty"]) + self._offsets[1])
        return scores

    def explain(self, recent: Recent, state: np.ndarray) -> str:
        """Novelty's class if the score is its own, and otherwise the known kind whose class stands out most."""
        novelty, own = self._novelty, state["novelty"]
        if self.options.novelty and novelty.top(recent, own)[1]["score"] + self._offsets[1] >= recent.score - 1e-3:
            return novelty.explain(recent, own)
        if not self._inputs.telling:
            return super().explain(recent, state)
        watched = (OWN, POOLED) if self.counts else (OWN,)
        return max(novelty.candidates(recent, self._inputs.telling, one).reason(recent.seconds) for one in watched)[1]

    def advise(self, verdicts: np.ndarray, state: np.ndarray) -> None:
        self.learner.advise(verdicts, state["learner"])
        self._novelty.advise(verdicts, state["novelty"])
