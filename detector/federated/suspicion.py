"""Which clients work against the rest, judged from their weights alone.

Distance says little: an honest client with more records, or another mix of labels, is as far from the others as
one that flips its labels. But honest clients all strengthen the same response to the inputs, whatever their mix,
and a flipper weakens it.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from detector.federated.model import response
from detector.federated.preprocessing import Floats
from detector.federated.settings import ROBUST, Federation

WEAKENING = 0.1  # of the median model's response, as a mean over rounds
OUTSIZE, OUTSIZE_ROUNDS = 4.0, 0.75  # times the typical distance from the median update; in this share of rounds
FEWEST_CLIENTS = FEWEST_ROUNDS = 3  # of two clients that differ, either may be the honest one


class Suspicion:
    def __init__(self, settings: Federation, clients: int) -> None:
        self._settings = settings
        self._rounds, self._gained, self._outsize = np.zeros((3, clients))

    def evaluate(self, before: Floats, clients: Sequence[int], updates: NDArray) -> list[int]:
        """The suspects so far, after one more round of those clients' (clients, weights) updates."""
        if len(clients) >= FEWEST_CLIENTS:
            self._rounds[clients] += 1
            self._gained[clients] += self._gains(before, updates)
            self._outsize[clients] += _is_outsize(updates)
        judged = self._rounds >= FEWEST_ROUNDS
        named = judged & (self._outsize >= OUTSIZE_ROUNDS * self._rounds)
        if self._settings.aggregator in ROBUST or not named.any():  # else the model is wrecked, and gains mean nothing
            named |= judged & (self._gained < -WEAKENING * self._rounds)
        return np.flatnonzero(named).tolist()

    def _gains(self, before: Floats, updates: NDArray) -> NDArray:
        """By what share each update strengthens the median response. Bounded, so that no one round decides."""
        responses = np.array([response(self._settings, update) for update in updates])
        agreed = np.median(responses, axis=0)
        gains = (responses - response(self._settings, before)) @ agreed
        gains -= min(np.median(gains), 0)  # all may be undoing an overshoot
        whole = agreed @ agreed or 1
        return gains.clip(-whole, whole) / whole


def _is_outsize(updates: NDArray) -> NDArray:
    distances = np.linalg.norm(updates - np.median(updates, axis=0), axis=1)
    return distances > OUTSIZE * np.median(distances)
