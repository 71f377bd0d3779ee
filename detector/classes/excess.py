"""How far each class of flows is above its usual share, over the last few windows.

For each class and span the measure is the log-likelihood ratio of "more than expected". What is expected follows from
the other flows of the class's parent, so a change of load alone is no evidence. Where the parent is quiet, its usual
rate stands in for them.

Shapes: W windows, K cells, C classes.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numba import njit

SPANS = np.array([1, 2, 3, 5, 8, 12, 16, 24])  # windows
_RING = int(SPANS[-1]) + 1
_PRIOR_FLOWS = 8.0  # the parent's usual rate is worth as much as so many of its flows
_MOST_SHARE = 0.9999
MEMORY = 1200.0  # windows over which honest change is followed
_LOAD_MEMORY = 40  # the same for the load
_DOUBT = 2.0  # standard deviations by which a followed share must differ from the trained one to replace it
_SURE = 12.0  # a score from which nothing is followed, and which long spans do not reach back to
_ENDS_WITHIN_S = 24.0  # so that an alert ends about this long after its attack at the latest
_OVER = 4.0  # log-likelihood ratio for "back to normal", from which an excess no longer counts
_WARM = 6.0  # a class with a score this high is looked at even in a window in which it has no flow

# The class with the highest score in a window, and the share of its parent and the parent's rate that it was held to.
TOP = np.dtype([("score", "f4"), ("number", "i4"), ("share", "f4"), ("parent_rate", "f4")])


@njit(cache=True, inline="always")
def expected(others: float, share: float, parent_flows: float) -> float:
    """Flows of a class, given the others of its parent, and how many the parent usually has in that span."""
    return share * (others + _PRIOR_FLOWS) * parent_flows / ((1 - share) * parent_flows + _PRIOR_FLOWS)


@njit(cache=True, inline="always")
def excess(flows: float, others: float, mean: float) -> float:
    """Binomial, of the class's flows among those and the others."""
    if flows <= mean:
        return 0.0
    rest = others + _PRIOR_FLOWS
    return flows * np.log(flows / mean) - (flows + rest) * np.log((flows + rest) / (mean + rest))


class Rule(NamedTuple):
    """What stays the same for the hosts whose counts are added up."""

    starts: np.ndarray  # (K + 1,) into `classes`: the classes of each cell
    classes: np.ndarray
    parent: np.ndarray  # (C,)
    spread: np.ndarray  # (C,) at least 1: how much more a class varies than chance would have it
    handicap: np.ndarray  # (C,)
    window: float


@dataclass
class Watch:
    """One series of counts, as far as it has come."""

    trained: np.ndarray  # (C,) rates, with every host heard
    followed: np.ndarray  # (C,) flows of the last MEMORY windows or so
    totals: np.ndarray  # (_RING, 2, C) running totals: of the flows, and of the trained rates of the hosts heard
    last: np.ndarray  # (C,) scores
    clock: np.ndarray = field(default_factory=lambda: np.array([0, -_RING]))  # windows so far; the last that was sure
    load: np.ndarray = field(default_factory=lambda: np.ones(1))  # recent flows, over those in training

    @staticmethod
    def begun(trained: np.ndarray) -> "Watch":
        return Watch(trained, MEMORY * trained, np.zeros((_RING, 2, len(trained))), np.zeros(len(trained), np.float32))

    def copy(self) -> "Watch":
        return Watch(self.trained, *(array.copy() for array in [*vars(self).values()][1:]))

    def advance(self, rule: Rule, cells: np.ndarray, usual: np.ndarray, scores: np.ndarray | None = None) -> np.ndarray:
        """(W,) TOP, from (W, K) counts and the trained rates of the hosts heard: (W, C), or (1, C) for every window.

        If (W, C) `scores` are given, they get those of every class that is above _WARM.
        """
        top, every = np.zeros(len(cells), TOP), np.zeros((0, 0), np.float32) if scores is None else scores
        cells = np.ascontiguousarray(cells, np.float32)
        _advance(cells, usual, *rule, *vars(self).values(), top, every)
        return top

    def accept(self, rule: Rule, counts: np.ndarray, windows: int, alike: np.ndarray, number: int) -> None:
        """Take for honest what class `number` had in so many windows, whose (C,) counts are given. The classes `alike`
        hold some of the same flows, and go with it as far as those flows made them stand out."""
        accepted = [
            one
            for one in {number, *alike.tolist()}
            if one == number or self._excess(rule, one, counts, windows) > _WARM
        ]
        service = rule.parent[number] or number
        for wider, within in ((0, slice(None)), (service, np.r_[service, np.flatnonzero(rule.parent == service)])):
            self.followed[within] *= max(1.0, MEMORY * counts[wider] / windows / self.followed[wider])  # shares stay
        parents = rule.parent[accepted]
        shares = counts[accepted] / np.maximum(counts[parents], 1)
        self.followed[accepted] = np.maximum(self.followed[accepted], shares * self.followed[parents])

    def _excess(self, rule: Rule, one: int, counts: np.ndarray, windows: int) -> float:
        pair = [one, rule.parent[one]]
        change, busier = _followed(*self.trained[pair], *self.followed[pair])
        share, others = min(change * np.divide(*self.trained[pair]), _MOST_SHARE), counts[pair[1]] - counts[one]
        return excess(counts[one], others, expected(others, share, busier * self.trained[pair[1]] * windows))


@njit(cache=True, inline="always")
def _followed(trained: float, parent_trained: float, followed: float, parent_followed: float) -> tuple[float, float]:
    """Factors on a class's share of its parent, and on the parent's rate: 1 unless recent traffic clearly differed."""
    would_be, doubt = parent_followed * trained / parent_trained, _DOUBT * np.sqrt(followed + 1)
    change = min(max(would_be, followed - doubt), followed + doubt) / would_be
    busier = max(1.0, (parent_followed - _DOUBT * np.sqrt(parent_followed)) / (MEMORY * parent_trained))
    return change, busier


@njit(cache=True, error_model="numpy")
def _is_over(flows_in: np.ndarray, number: int, mean: float) -> bool:
    """Whether a shorter span shows that the excess of that span has ended."""
    flows = flows_in[number]
    for shorter in range(number):
        if (flows - mean) * SPANS[shorter] / SPANS[number] - flows_in[shorter] * np.log(flows / mean) > _OVER:
            return True
    return False


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def _advance(
    cells: np.ndarray,
    usual: np.ndarray,
    starts: np.ndarray,
    classes: np.ndarray,
    parents: np.ndarray,
    spread: np.ndarray,
    handicap: np.ndarray,
    window_s: float,
    trained: np.ndarray,
    followed: np.ndarray,
    totals: np.ndarray,
    last: np.ndarray,
    clock: np.ndarray,
    load: np.ndarray,
    top: np.ndarray,
    every: np.ndarray,
) -> None:
    then = np.empty(len(SPANS), np.int64)  # by span: the row of `totals` before it
    flows_in = np.empty(len(SPANS))  # by span: those of one class
    for window in range(len(cells)):
        clock[0] += 1
        now, best, rates = clock[0], top[window], usual[window % len(usual)]
        total, before, oldest = totals[now % _RING, 0], totals[(now - 1) % _RING, 0], totals[(now + 1) % _RING, 0]
        due, due_before = totals[now % _RING, 1], totals[(now - 1) % _RING, 1]
        if now - clock[1] > _RING and now >= _RING:  # the window that no span reaches any more
            for one in range(len(total)):
                followed[one] += oldest[one] - total[one] + (1e-6 * MEMORY * trained[one] - followed[one]) / MEMORY
        for one in range(len(total)):
            total[one], due[one] = before[one], due_before[one] + rates[one]
        for cell in range(cells.shape[1]):
            if cells[window, cell] > 0:
                for place in range(starts[cell], starts[cell + 1]):
                    total[classes[place]] += cells[window, cell]
        longest = min(now, max(now - clock[1], int(_ENDS_WITHIN_S / window_s), 1))
        spans = np.searchsorted(SPANS, longest, side="right")
        for number in range(spans):
            then[number] = (now - SPANS[number]) % _RING
        for one in range(1, len(total)):
            if total[one] == before[one] and last[one] < _WARM:
                continue
            parent, score, held_to = parents[one], 0.0, (0.0, 0.0)
            change, busier = _followed(trained[one], trained[parent], followed[one], followed[parent])
            busier = max(busier, load[0])
            floor = spread[one] * (_WARM if len(every) else min(best.score + handicap[one], _WARM))
            for number in range(spans):
                row = then[number]
                flows, parent_due = total[one] - totals[row, 0, one], due[parent] - totals[row, 1, parent]
                flows_in[number] = flows
                others = max(total[parent] - totals[row, 0, parent] - flows, 0.0)
                share = min(change * (due[one] - totals[row, 1, one]) / parent_due, _MOST_SHARE)
                mean = expected(others, share, busier * parent_due)
                if flows > mean and (flows - mean) ** 2 > 2 * mean * floor:  # which bounds the ratio from above
                    ratio = excess(flows, others, mean) / spread[one]
                    if ratio > score and not _is_over(flows_in, number, mean):
                        score, held_to = ratio, (share, busier * parent_due / SPANS[number])
            last[one] = score
            if len(every):
                every[window, one] = score
            if score - handicap[one] > best.score:
                best.score, best.number = score - handicap[one], one
                best.share, best.parent_rate = held_to
        if best.score > _SURE and not len(every):
            clock[1] = now
        else:
            load[0] += ((total[0] - before[0]) / rates[0] - load[0]) / min(now + 1, _LOAD_MEMORY)
