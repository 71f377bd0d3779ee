"""Which clients work against the rest, judged from their weights alone.

Distance says little: an honest client with more records, or another mix of labels, is as far from the others as
one that flips its labels. But honest clients all strengthen the same response to the inputs, whatever their mix,
and a flipper weakens it in every round.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from detector.federated.model import response
from detector.federated.preprocessing import Floats
from detector.federated.settings import ROBUST, Federation

WEAKENING = 0.15  # of the median model's response, in one round
OUTSIZE = 4.0  # times the typical distance from the median update
FEWEST_ROUNDS, SHARE_OF_ROUNDS = 3, 0.75  # in which a suspect has stood out; noise alone does so now and then


class Suspicion:
    def __init__(self, settings: Federation, clients: int) -> None:
        self._settings = settings
        self._judged, self._stood_out = np.zeros((2, clients), int)

    def judge(self, before: Floats, clients: Sequence[int], updates: NDArray) -> list[int]:
        """The suspects so far, after one more round of those clients' (clients, weights) updates."""
        if len(clients) >= 3:  # of two that differ, either may be the honest one
            self._judged[clients] += 1
            outsize = _is_outsize(updates)
            wrecked = outsize.any() and self._settings.aggregator not in ROBUST  # the others then undo the harm
            self._stood_out[clients] += outsize if wrecked else outsize | self._weakens(before, updates)
        return np.flatnonzero(self._stood_out >= np.maximum(FEWEST_ROUNDS, SHARE_OF_ROUNDS * self._judged)).tolist()

    def _weakens(self, before: Floats, updates: NDArray) -> NDArray:
        responses = np.array([response(self._settings, update) for update in updates])
        agreed = np.median(responses, axis=0)
        gains = (responses - response(self._settings, before)) @ agreed
        return gains < min(np.median(gains), 0) - WEAKENING * (agreed @ agreed)  # all may be undoing an overshoot


def _is_outsize(updates: NDArray) -> NDArray:
    distances = np.linalg.norm(updates - np.median(updates, axis=0), axis=1)
    return distances > OUTSIZE * np.median(distances)
