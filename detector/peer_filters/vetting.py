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
from detector.peer_filters.base import PeerFilter
from detector.views import once_for_each_view

_RATES = np.array([1, 0.15, 0.02, 0.003])  # of the moving averages, for each window
_LIMITS = np.array([6.0, 4.5, 4.5, 4.5])  # in standard deviations of an honest peer's distance from the median
_STRAY_SMOOTHING, _OFTEN = 0.003, 0.02  # a moving average of how often a peer strays, and its limit
_LEAST_COUNT = 0.16  # a count varies at least as a Poisson one of this mean, so that one flow of a rare class is no lie
MOST_WINDOWS = 12_000  # to learn from
_FEWEST = 3  # hosts, for a median that one of them cannot move at will


@dataclass(frozen=True)
class _Memory:
    names: Sequence[str]
    levels: np.ndarray  # (S, N, D)
    stray_rates: np.ndarray  # (N,)
    heard: np.ndarray  # (N,) windows so far
    strayed: np.ndarray  # (N,)


class Vetting(PeerFilter):
    def __init__(self, inner: Detector, episode: Episode) -> None:
        """Learns from the end of that episode how honest hosts differ."""
        super().__init__(inner)
        names, hosts, first = episode.names, len(episode.names), max(episode.label.shape[1] - MOST_WINDOWS, 0)
        self._row = {name: row for row, name in enumerate(names)}
        self._usual = np.zeros((hosts, inner.width), np.float32)
        self._spread = np.full((len(_RATES), hosts, inner.width), np.inf)
        for rows in episode.peer_groups():
            label = episode.label[rows, first:] > 0
            alike, benign = label.all(axis=0) | ~label.any(axis=0), ~label.any(axis=0)
            speeds = np.count_nonzero(_RATES * benign.sum() >= 10)  # slower ones could not be estimated
            if len(rows) < _FEWEST or not speeds:
                continue
            windows = episode.with_counts(inner.classes, rows, first)
            messages = inner.share(windows, inner.start([names[row] for row in rows]))
            self._usual[rows] = messages[:, benign].mean(axis=1)
            least = np.sqrt(np.abs(self._usual[rows]) + _LEAST_COUNT) * (np.arange(inner.width) < inner.counts)
            messages = messages - self._usual[rows, None]
            self._spread[:speeds, rows] = _honest_spread(messages[:, benign], messages[:, alike], least)[:speeds]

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
        values = np.subtract(peers.values[..., : self._usual.shape[1]].swapaxes(0, 1), self._usual[rows], order="C")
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


def _honest_spread(benign: np.ndarray, alike: np.ndarray, least: np.ndarray) -> np.ndarray:
    """(S, N, D), from the messages of benign windows, and of those in which none or all were under attack.
    `least` is the least (N, D) spread in a single window."""

    def distances(messages: np.ndarray) -> np.ndarray:
        levels, heard = np.zeros((len(_RATES), *messages.shape[::2])), np.ones(messages.shape[1::-1], bool)
        return _follow(messages.swapaxes(0, 1).copy(), heard, levels, np.zeros(len(messages)), levels + np.inf)[2]

    smoothing = np.sqrt(_RATES / (2 - _RATES))[:, None, None]
    floor = smoothing * (0.2 * benign.std(axis=(0, 1)) + 1e-3)
    usual = np.maximum(np.hypot(np.sqrt(distances(benign)[0] / benign.shape[1]), floor), smoothing * least)
    # A sparse attack reaches only a few of its hosts in any one window, and those then stand out in all honesty.
    return np.maximum(usual, distances(alike)[1] / _LIMITS[:, None, None])


@njit(cache=True, nogil=True)
def _follow(
    values: np.ndarray, heard: np.ndarray, levels: np.ndarray, stray_rates: np.ndarray, spread: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Moves levels and stray rates on by (W, N, D) values. Returns who is past a limit and who is most of the way
    there, as (W, N) masks with a bit for each number and direction. Where `spread` is infinite it also measures the
    (S, N, D) distances from the median: the sum of squares, and the largest that the others' scatter did not excuse."""
    windows, hosts, width = values.shape
    strays, leans = np.zeros((windows, hosts), np.int64), np.zeros((windows, hosts), np.int64)
    distances, ranked = np.zeros((2, *levels.shape)), np.empty((hosts + 2, width))
    bits, median, scatter = 1 << np.arange(width) % 31 * 2, ranked[-2], ranked[-1]
    for window in range(windows):
        present = np.flatnonzero(heard[window])
        for speed in range(len(_RATES) if len(present) >= _FEWEST else 0):
            _move(levels[speed], values[window], heard[window] & (strays[window] == 0), _RATES[speed], median)
            _middle(levels[speed], present, ranked, median, scatter)
            for host in present:
                own, limit = levels[speed, host], _LIMITS[speed]
                if spread[speed, host, 0] == np.inf:
                    _measure(own, median, scatter, limit, distances[0, speed, host], distances[1, speed, host])
                else:
                    stray, lean = _compare(own, median, scatter, limit, spread[speed, host], bits)
                    strays[window, host] |= stray
                    leans[window, host] |= lean
        _mark_frequent_strays(stray_rates, present, strays[window], leans[window])
    return strays, leans, distances


# The innermost loops run over the numbers of a message, and have no branches, so that they compile to vector code.


@njit(cache=True, fastmath=True)
def _move(levels: np.ndarray, values: np.ndarray, trusted: np.ndarray, rate: float, stand_in: np.ndarray) -> None:
    """One step of each host's moving averages. The mean of the trusted stands in for the others."""
    stand_in[:], share = 0.0, 1 / max(trusted.sum(), 1)
    for host in range(len(levels)):
        if trusted[host]:
            for number in range(len(stand_in)):
                levels[host, number] += rate * (values[host, number] - levels[host, number])
                stand_in[number] += share * values[host, number]
    for host in range(len(levels)):
        if not trusted[host]:
            for number in range(len(stand_in)):
                levels[host, number] += rate * (stand_in[number] - levels[host, number])


@njit(cache=True, fastmath=True)
def _middle(
    levels: np.ndarray, present: np.ndarray, ranked: np.ndarray, median: np.ndarray, scatter: np.ndarray
) -> None:
    """Medians, and a deviation from the shortest span that holds a majority: under attack honest hosts differ more."""
    count, width = len(present), len(median)
    for last in range(count):  # sorting by insertion
        new, level = ranked[last], levels[present[last]]
        for number in range(width):
            new[number] = level[number]
        for place in range(last):
            old = ranked[place]
            for number in range(width):
                old[number], new[number] = min(old[number], new[number]), max(old[number], new[number])
    for number in range(width):
        median[number] = (ranked[count // 2, number] + ranked[(count - 1) // 2, number]) / 2
        scatter[number] = (ranked[count // 2, number] - ranked[0, number]) / 1.35
    for low in range(1, count - count // 2):
        for number in range(width):
            scatter[number] = min(scatter[number], (ranked[low + count // 2, number] - ranked[low, number]) / 1.35)


@njit(cache=True, fastmath=True)
def _measure(
    level: np.ndarray, median: np.ndarray, scatter: np.ndarray, limit: float, squares: np.ndarray, largest: np.ndarray
) -> None:
    for number in range(len(level)):
        distance = abs(level[number] - median[number])
        squares[number] += distance**2
        largest[number] = max(largest[number], distance if distance > limit * scatter[number] else 0.0)


@njit(cache=True, fastmath=True)
def _compare(
    level: np.ndarray, median: np.ndarray, scatter: np.ndarray, limit: float, spread: np.ndarray, bits: np.ndarray
) -> tuple[int, int]:
    strays = leans = 0
    for number in range(len(level)):
        distance, most = level[number] - median[number], limit * max(spread[number], scatter[number])
        bit = 2 * bits[number] if distance > 0 else bits[number]
        strays |= bit if abs(distance) > most else 0
        leans |= bit if abs(distance) > 0.75 * most else 0
    return strays, leans


@njit(cache=True)
def _mark_frequent_strays(stray_rates: np.ndarray, present: np.ndarray, strays: np.ndarray, leans: np.ndarray) -> None:
    """Liars are few, so what most peers do is honest."""
    stray_rates += _STRAY_SMOOTHING * ((strays != 0) - stray_rates)
    for host in present:
        excess = stray_rates[host] - _OFTEN
        if excess > 0 and 2 * (stray_rates[present] < excess / 3).sum() > len(present):
            strays[host] |= 1 << 62
            leans[host] |= 1 << 62
