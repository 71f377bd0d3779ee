"""Keeping the false-alert budget on a host that has become busier than it was in calibration.

Real visitors come in bursts, and each burst is a chance of a false alert, however well a detector judges the mix.
So a host's scores are lowered by an amount that follows its load over the last minutes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numba import njit

from detector.interface import Arrays, Detector, Episode, Peers
from detector.window import FEATURES
from detector.wrapper import Wrapper

_OPENED = FEATURES.index("opened")
_MEMORY = 200  # windows
_FEW, _MOST_LOAD = 0.1, 10.0  # flows in a window that are no load to speak of; and times the usual load


@dataclass(frozen=True)
class Allowance:
    usual: dict[str, float]  # flows in a window, by host
    slope: float  # of the threshold, against the logarithm of the load

    @staticmethod
    def measured(episode: Episode, slope: float) -> "Allowance":
        benign = episode.label <= 0
        usual = (episode.windows[..., _OPENED] * benign).sum(axis=1) / np.maximum(benign.sum(axis=1), 1)
        return Allowance(dict(zip(episode.names, usual.tolist(), strict=True)), slope)

    def save(self) -> Arrays:
        arrays = [*self.usual], [*self.usual.values()], self.slope
        return dict(zip(("hosts", "usual", "slope"), map(np.array, arrays), strict=True))

    @staticmethod
    def restored(saved: Arrays) -> "Allowance":
        return Allowance(
            dict(zip(saved["hosts"].tolist(), saved["usual"].tolist(), strict=True)), float(saved["slope"])
        )

    def __call__(self, names: Sequence[str], windows: np.ndarray, loads: np.ndarray) -> np.ndarray:
        """(H, W) to take off the scores. Moves the hosts' `loads` on, which begin at 1."""
        usual = np.array([self.usual[name] for name in names])[:, None]
        return self.slope * _log_loads((windows[..., _OPENED] + _FEW) / (usual + _FEW), loads)


class AllowingForLoad(Wrapper):
    def __init__(self, inner: Detector, allowance: Allowance) -> None:
        super().__init__(inner)
        self._allowance = allowance

    def score(self, windows: np.ndarray, peers: Peers, state: np.ndarray) -> np.ndarray:
        loads = np.array([load or 1.0 for load in state["memory"]])
        allowance = self._allowance([peers.names[place] for place in peers.own], windows, loads)
        state["memory"] = loads
        return super().score(windows, peers, state) - allowance


@njit(cache=True)
def _log_loads(ratios: np.ndarray, loads: np.ndarray) -> np.ndarray:
    """Each from the windows before it. A flood counts only up to a bound, so that it is soon forgotten."""
    logs = np.empty(ratios.shape, np.float32)
    for host, window in np.ndindex(ratios.shape):
        logs[host, window] = np.log(min(max(loads[host], 1.0), _MOST_LOAD))
        loads[host] += (min(ratios[host, window], 3 * _MOST_LOAD) - loads[host]) / _MEMORY
    return logs
