"""The detector that needs no attack labels: it alerts when a class of flows is far above its usual share.

Shapes: H hosts at hand, N hosts in their peer group, W windows, K cells, C classes.
"""

import copy
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from detector.classes.classes import Classes, benign
from detector.classes.excess import TOP, Rule, Watch
from detector.classes.reasons import Candidates
from detector.interface import ROUND, Arrays, Deployment, Detector, Episode, Peers, Recent, TrainingData
from detector.settings import NoveltyOptions
from detector.views import once_for_each_view

_USUAL_SHARE, _USUAL_SCORE = 0.998, 6.0  # of benign windows, and the score that a class stays under in them by chance
_MOST_WINDOWS = 40_000  # of one sort of series, to measure that on
_OWN_HANDICAP = 1.0  # on a host's own score where it also has its peers'
OWN, POOLED = range(2)  # the series that a host watches
_STATE = np.dtype([("watches", object, (2,)), ("tops", object), ("awaiting", object), ("settling", bool)])


class Novelty(Detector):
    options: NoveltyOptions
    classes: Classes
    _deployment = Deployment()

    def fit(self, training: TrainingData) -> None:
        self.fit_to(Classes.learnt(training.train(), training.window), training)

    def fit_to(self, classes: Classes, training: TrainingData) -> None:
        self._adopt(classes, training.window, np.ones((2, len(classes.layout.names))))
        spreads = [self._spread(training.train(), series) for series in (OWN, POOLED)[: 1 + self.options.pooled]]
        self._adopt(classes, training.window, np.array([spreads[0], spreads[-1]]))

    def save(self) -> Arrays:
        spreads = np.array([rule.spread for rule in self._rules])
        return self.classes.save() | {"spreads": spreads, "window": np.array(self._rules[0].window)}

    def restore(self, saved: Arrays) -> None:
        classes = Classes.restored(saved)
        self._adopt(classes, float(saved["window"]), saved["spreads"].astype(float).reshape(2, classes.rates.shape[1]))

    def _adopt(self, classes: Classes, window: float, spreads: np.ndarray) -> None:
        self.classes, layout = classes, classes.layout
        self.width = self.counts = classes.cells if self.options.pooled else 0
        cells, members = np.nonzero(layout.members)
        starts = cells.searchsorted(np.arange(classes.cells + 1))
        self._rules = [Rule(starts, members.copy(), layout.parent, own, layout.handicap, window) for own in spreads]

    def _spread(self, episodes: Sequence[Episode], series: int) -> np.ndarray:
        """(C,): real flows come in bursts, so some classes score higher in benign traffic than chance would."""
        numbers, scores, windows = [np.zeros(0, int)], list[np.ndarray]([np.zeros(0)]), 0
        for cells, usual in self._benign_series(episodes, series):
            every = np.zeros((len(cells), usual.shape[1]), np.float32)
            Watch.begun(usual.mean(axis=0)).advance(self._rules[series], cells, usual, every)
            high = np.nonzero(every > _USUAL_SCORE)
            numbers.append(high[1])
            scores.append(every[high])
            if (windows := windows + len(cells)) >= _MOST_WINDOWS:
                break
        number, score = np.concatenate(numbers), np.concatenate(scores)
        spread, allowed = np.ones(len(self.classes.layout.names)), int((1 - _USUAL_SHARE) * windows)
        for one in np.flatnonzero(np.bincount(number) > allowed):
            spread[one] = np.sort(score[number == one])[-allowed - 1] / _USUAL_SCORE
        return spread

    def _benign_series(self, episodes: Sequence[Episode], series: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """(W, K) counts and (W, C) usual rates of a host or a peer group, with the attacked hosts left out."""
        for episode in episodes:
            cells, usual = self.classes.of(episode), self.classes.usual(episode.names)
            kept = benign(episode, self._rules[0].window)
            for rows in episode.peer_groups() if series == POOLED else np.arange(len(cells))[:, None]:
                if (windows := kept[rows].any(axis=0)).any():
                    heard = kept[rows][:, windows]
                    yield np.einsum("nw,nwk->wk", heard, cells[rows][:, windows]), heard.T @ usual[rows]

    def deployed(self, deployment: Deployment) -> "Novelty":
        running = copy.copy(self)
        running._deployment, running.teachable = deployment, bool(deployment.lag)
        return running

    def start(self, names: Sequence[str]) -> np.ndarray:
        state = np.empty(len(names), _STATE)
        for row, rates in enumerate(self.classes.usual(names)):
            state["watches"][row, OWN] = Watch.begun(rates)
            state["awaiting"][row] = deque(maxlen=self._deployment.lag + ROUND)
        state["settling"] = [self.teachable and name in self._deployment.newcomers for name in names]
        return state

    def share(self, windows: np.ndarray, state: np.ndarray) -> np.ndarray:
        return windows[..., windows.shape[2] - self.width :]

    def score(self, windows: np.ndarray, peers: Peers, state: np.ndarray) -> np.ndarray:
        own, tops = windows[..., -self.classes.cells :], np.zeros((len(state), 2, windows.shape[1]), TOP)
        for row, watch in enumerate(state["watches"][:, OWN]):
            tops[row, OWN] = watch.advance(self._rules[OWN], own[row], watch.trained[None])
        totals: Sequence[np.ndarray] = [*own]
        if self.options.pooled and len(peers.names) > 1:
            pooled, totals = zip(*self._pool(peers, state["watches"][:, POOLED]), strict=True)
            tops[:, POOLED] = np.stack(pooled)
            tops["score"][:, OWN] -= math.log(len(peers.names)) + _OWN_HANDICAP
            # Hosts that hear different peers each have their own chance of a false alert.
            expected = len(peers.names) if peers.expected is None else peers.expected[:, None]
            tops["score"][:, POOLED] -= np.log(np.maximum(expected / peers.heard.sum(axis=2), 1))
        for row, host in enumerate(state):
            host["tops"] = tops[row]
            if self.teachable:
                host["awaiting"].extend(zip(tops[row].T, np.stack([own[row], totals[row]], axis=1), strict=True))
        return np.where(state["settling"][:, None], 0, tops["score"].max(axis=1))

    def _pool(self, peers: Peers, watches: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each host's (W,) TOP, and the (W, K) sum of the counts that it heard."""
        counts, usual = np.maximum(peers.values[..., : self.width], 0), self.classes.usual(peers.names)

        def advance(watch: Watch | None, heard: np.ndarray) -> tuple[Watch, tuple[np.ndarray, np.ndarray]]:
            watch = watch.copy() if watch else Watch.begun(usual.sum(axis=0))
            if heard.all():
                total, rates = counts.sum(axis=0), watch.trained[None]
            else:
                total, rates = (heard[:, None].astype(np.float32) @ counts.swapaxes(0, 1))[:, 0], heard @ usual
            return watch, (watch.advance(self._rules[POOLED], total, rates), total)

        return once_for_each_view(advance, watches, peers.heard)

    def top(self, recent: Recent, state: np.ndarray) -> tuple[int, np.void]:
        """The series and the TOP behind one host's score."""
        tops = state["tops"][0][:, recent.window]
        series = int(tops["score"].argmax())
        return series, tops[series]

    def explain(self, recent: Recent, state: np.ndarray) -> str:
        series, top = self.top(recent, state)
        held_to = {"share": top["share"][None], "parent_rate": top["parent_rate"][None]}
        return replace(self.candidates(recent, [top["number"]], series), **held_to).reason(recent.seconds)[1]

    def candidates(self, recent: Recent, numbers: list[int], series: int) -> Candidates:
        if series == OWN:
            return self.classes.candidates(numbers, [recent.host], recent.windows[None, :, -self.classes.cells :])
        return self.classes.candidates(numbers, *recent.messages(slice(self.width)))

    def advise(self, verdicts: np.ndarray, state: np.ndarray) -> None:
        """The class behind an alert that was judged false is accepted as it was then.

        A newcomer has missed its peers' verdicts. So it stays silent at first, and accepts what it then sees.
        """
        for host, own in zip(state, verdicts, strict=True):
            if len(host["awaiting"]) < host["awaiting"].maxlen:
                continue
            tops, cells = (np.array(part) for part in zip(*host["awaiting"], strict=True))
            alerts = tops["score"].max(axis=1) > self._deployment.threshold
            numbers = np.take_along_axis(tops["number"], tops["score"].argmax(axis=1)[:, None], axis=1)[:, 0]
            if host["settling"]:
                host["settling"] = False
                for number in np.unique(numbers[alerts]).tolist():
                    self._accept(host["watches"], number, cells)
            elif not (own > 0).any() and len(false := np.flatnonzero((own == 0) & alerts[:ROUND])):
                number = numbers[false[tops["score"][false].max(axis=1).argmax()]]
                self._accept(host["watches"], int(number), cells[false[0] : false[-1] + 1])

    def _accept(self, watches: np.ndarray, number: int, cells: np.ndarray) -> None:
        """`cells` are (W, 2, K), for each of a host's two series."""
        layout = self.classes.layout
        alike = np.flatnonzero(layout.outcome == layout.outcome[number])
        for series, watch in enumerate(watches):
            if watch:
                watches[series] = watch = watch.copy()  # its peers may have had another verdict
                counts = cells[:, series].sum(axis=0) @ layout.members
                watch.accept(self._rules[series], counts, len(cells), alike, number)
