"""Bounding what a lying peer can do: each host sets aside the peers that stray from the median of them all.

A host follows every number of every peer's messages at several speeds. The quickest catches a big deviation at once,
and the slowest a small one that lasts. A speed sees only the messages that the quicker ones let through, so
an outburst leaves the slow ones as they were. A peer that has strayed often of late stays aside in between.

Shapes: S speeds, N hosts, W windows, D floats.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numba import njit

from detector.interface import Arrays, Detector, Episode, Peers
from detector.peer_filters.base import PeerFilter, once_for_each_view

_RATES = np.array([1, 0.15, 0.02, 0.003])  # of the moving averages, for each window
_LIMITS = np.array([6.0, 4.5, 4.5, 4.5])  # in standard deviations of an honest peer's distance from the median
_STRAY_SMOOTHING, _OFTEN = 0.003, 0.02  # a moving average of how often a peer strays, and its limit
_FEWEST = 3  # hosts, for a median that one of them cannot move at will


@dataclass(frozen=True)
class _Memory:
    names: Sequence[str]
    levels: np.ndarray  # (S, N, D)
    stray_rates: np.ndarray  # (N,)
    heard: np.ndarray  # (N,) windows so far
    strayed: np.ndarray  # (N,)


class Vetting(PeerFilter):
    def __init__(self, inner: Detector, episodes: Sequence[Episode]) -> None:
        """Learns from those episodes how honest hosts differ."""
        super().__init__(inner)
        names, hosts = episodes[0].names, len(episodes[0].names)
        self._row = {name: row for row, name in enumerate(names)}
        self._usual = np.zeros((hosts, inner.width), np.float32)
        self._spread = np.full((len(_RATES), hosts, inner.width), np.inf)
        for rows in episodes[0].peer_groups():
            label = np.concatenate([episode.label[rows] > 0 for episode in episodes], axis=1)
            alike, benign = label.all(axis=0) | ~label.any(axis=0), ~label.any(axis=0)
            speeds = np.count_nonzero(_RATES * benign.sum() >= 10)  # slower ones could not be estimated
            if len(rows) < _FEWEST or not speeds:
                continue
            windows = np.concatenate([episode.windows[rows] for episode in episodes], axis=1)
            messages = inner.share(windows, inner.start([names[row] for row in rows]))
            self._usual[rows] = messages[:, benign].mean(axis=1)
            messages -= self._usual[rows, None]
            self._spread[:speeds, rows] = _honest_spread(messages[:, benign], messages[:, alike])[:speeds]

    def save(self) -> Arrays:
        """Without the inner detector."""
        return {"hosts": np.array([*self._row], str), "usual": self._usual, "spread": self._spread}

    @staticmethod
    def restored(inner: Detector, saved: Arrays) -> "Vetting":
        vetting, names = object.__new__(Vetting), saved["hosts"].tolist()
        PeerFilter.__init__(vetting, inner)
        vetting._row = {name: row for row, name in enumerate(names)}
        # Compiled code reads these without checking their bounds.
        vetting._usual = saved["usual"].astype(np.float32).reshape(len(names), inner.width)
        vetting._spread = saved["spread"].astype(np.float64).reshape(len(_RATES), len(names), inner.width)
        return vetting

    def admit(self, peers: Peers, memory: np.ndarray) -> Peers:
        rows = [self._row[name] for name in peers.names]
        values = peers.values[..., : self._usual.shape[1]] - self._usual[rows, None]
        spread, admitted = self._spread.take(rows, axis=1), peers.heard.copy()

        def follow(known: _Memory | None, heard: np.ndarray) -> tuple[_Memory, tuple[np.ndarray, np.ndarray]]:
            known = known or _Memory(peers.names, np.zeros(spread.shape), *np.zeros((3, len(rows))))
            levels, stray_rates = known.levels.copy(), known.stray_rates.copy()
            strays, leans, _ = _follow(values, heard, levels, stray_rates, spread)
            counts = known.heard + heard.sum(axis=0), known.strayed + np.count_nonzero(strays, axis=0)
            return _Memory(peers.names, levels, stray_rates, *counts), (strays, leans)

        for host, (strays, leans) in enumerate(once_for_each_view(follow, memory, peers.heard)):
            # A peer that strays as this host does is under the same attack.
            admitted[host] &= strays & ~leans[:, peers.own[host], None] == 0
        return replace(peers, heard=admitted)

    def opinion(self, name: str, memory: _Memory) -> dict[str, Any]:
        """By peer: in how many windows it strayed, of how many in which it was heard."""
        counts = zip(memory.names, memory.strayed.tolist(), memory.heard.tolist(), strict=True)
        return {"strayed": {peer: (strayed, heard) for peer, strayed, heard in counts if heard and peer != name}}


def _honest_spread(benign: np.ndarray, alike: np.ndarray) -> np.ndarray:
    """(S, N, D), from the messages of benign windows, and of those in which none or all were under attack."""

    def distances(messages: np.ndarray) -> np.ndarray:
        levels, heard = np.zeros((len(_RATES), *messages.shape[::2])), np.ones(messages.shape[1::-1], bool)
        return _follow(np.ascontiguousarray(messages), heard, levels, np.zeros(len(messages)), levels + np.inf)[2]

    floor = np.sqrt(_RATES / (2 - _RATES))[:, None, None] * (0.2 * benign.std(axis=(0, 1)) + 1e-3)
    usual = np.hypot(np.sqrt(distances(benign)[0] / benign.shape[1]), floor)
    # A sparse attack reaches only a few of its hosts in any one window, and those then stand out in all honesty.
    return np.maximum(usual, distances(alike)[1] / _LIMITS[:, None, None])


@njit(cache=True, nogil=True)
def _follow(
    values: np.ndarray, heard: np.ndarray, levels: np.ndarray, stray_rates: np.ndarray, spread: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Moves levels and stray rates on. Returns who is past a limit and who is most of the way there, as (W, N)
    masks with a bit for each number and direction; and of the (S, N, D) distances from the median, the sum of
    squares and the largest that the others' scatter did not excuse."""
    hosts, windows, width = values.shape
    strays, leans = np.zeros((windows, hosts), np.int64), np.zeros((windows, hosts), np.int64)
    distances, ranked = np.zeros((2, *levels.shape)), np.empty(hosts)
    for window in range(windows):
        present = np.flatnonzero(heard[window])
        for speed in range(len(_RATES) if len(present) >= _FEWEST else 0):
            trusted = heard[window] & (strays[window] == 0)
            for number in range(width):
                _move(levels[speed, :, number], values[:, window, number], trusted, _RATES[speed])
            _compare(speed, levels, spread, present, ranked, distances, strays[window], leans[window])
        _mark_frequent_strays(stray_rates, present, strays[window], leans[window])
    return strays, leans, distances


@njit(inline="always")
def _compare(
    speed: int,
    levels: np.ndarray,
    spread: np.ndarray,
    present: np.ndarray,
    ranked: np.ndarray,
    distances: np.ndarray,
    strays: np.ndarray,
    leans: np.ndarray,
) -> None:
    """Compares each host's levels with the median at one speed, and adds to `distances`, `strays` and `leans`."""
    for number in range(levels.shape[2]):
        median, scatter = _middle(levels[speed, :, number], present, ranked)
        for host in present:
            distance = levels[speed, host, number] - median
            distances[0, speed, host, number] += distance**2
            if abs(distance) > max(_LIMITS[speed] * scatter, distances[1, speed, host, number]):
                distances[1, speed, host, number] = abs(distance)
            far = abs(distance) / max(spread[speed, host, number], scatter) / _LIMITS[speed]
            bit = 1 << (number % 31 * 2 + (distance > 0))
            leans[host] |= bit * (far > 0.75)
            strays[host] |= bit * (far > 1)


@njit(cache=True)
def _move(level: np.ndarray, values: np.ndarray, trusted: np.ndarray, rate: float) -> None:
    """One step of each host's moving average. The mean of the trusted stands in for the others."""
    total, count = 0.0, 0
    for host in range(len(level)):
        if trusted[host]:
            total, count = total + values[host], count + 1
    stand_in = total / max(count, 1)
    for host in range(len(level)):
        level[host] += rate * ((values[host] if trusted[host] else stand_in) - level[host])


@njit(cache=True)
def _middle(level: np.ndarray, present: np.ndarray, ranked: np.ndarray) -> tuple[float, float]:
    """The median, and a deviation from the shortest span that holds a majority: under attack honest hosts differ more.

    Sorting by insertion into `ranked` is quicker than a call for so few numbers.
    """
    count, scatter = len(present), np.inf
    for place, host in enumerate(present):
        while place and ranked[place - 1] > level[host]:
            ranked[place], place = ranked[place - 1], place - 1
        ranked[place] = level[host]
    for low in range(count - count // 2):
        scatter = min(scatter, (ranked[low + count // 2] - ranked[low]) / 1.35)
    return (ranked[count // 2] + ranked[(count - 1) // 2]) / 2, scatter


@njit(cache=True)
def _mark_frequent_strays(stray_rates: np.ndarray, present: np.ndarray, strays: np.ndarray, leans: np.ndarray) -> None:
    """Liars are few, so what most peers do is honest."""
    stray_rates += _STRAY_SMOOTHING * ((strays != 0) - stray_rates)
    for host in present:
        excess = stray_rates[host] - _OFTEN
        if excess > 0 and 2 * (stray_rates[present] < excess / 3).sum() > len(present):
            strays[host] |= 1 << 62
            leans[host] |= 1 << 62
