"""A recorded rise and fall of a rate, and the stretch of it that a run or a training episode follows."""

from dataclasses import dataclass

import numpy as np

DAY_S = 86400.0


@dataclass(frozen=True)
class Load:
    """By how much a stream's rate is multiplied, from each of some times on."""

    times: np.ndarray
    factors: np.ndarray

    def at(self, times: np.ndarray) -> np.ndarray:
        return self.factors[self.times.searchsorted(times, "right") - 1]


STEADY = Load(np.array([-np.inf]), np.ones(1))


class RateProfile:
    """`times` are seconds from the run's start, and each count holds until the next. The table then repeats."""

    def __init__(self, times: np.ndarray, counts: np.ndarray) -> None:
        self.counts, self.times = counts, np.append(times, times[-1] + np.median(np.diff(times)))

    def of_run(self, duration: float) -> Load:
        return self._stretch(0.0, duration, duration)

    def elsewhere(self, duration: float, rng: np.random.Generator) -> Load:
        """For training: from a random moment, away from the run's first day if the table is long enough.

        It is scaled over a whole day, so that short episodes have quiet and busy times between them.
        """
        starts = self.times[:-1][self.counts > 0]
        apart = starts[(starts < -max(duration, DAY_S)) | (starts > DAY_S)]
        return self._stretch(float(rng.choice(apart if len(apart) else starts)), duration, max(duration, DAY_S))

    def _stretch(self, start: float, duration: float, scaled_over: float) -> Load:
        period = self.times[-1] - self.times[0]
        laps = np.arange((start + scaled_over - self.times[0]) // period + 1)
        edges = (self.times[:-1] + period * laps[:, None]).ravel() - start
        counts = np.tile(self.counts, len(laps))
        mean = counts @ np.diff(np.append(edges, np.inf).clip(0, scaled_over)) / scaled_over
        during = slice(edges.searchsorted(0, "right") - 1, edges.searchsorted(duration))
        return Load(edges[during], counts[during] / (mean or 1))
