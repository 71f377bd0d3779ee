"""The learned graph: a host's neighbours are the peers whose messages rise and fall with its own.

Shapes: N hosts, W windows, B blocks of windows, D floats.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from detector.interface import Detector, Peers
from detector.peer_filters.base import PeerFilter
from detector.views import once_for_each_view

_BLOCK, _REBUILD, _HORIZON = 5, 20, 1200  # windows: averaged together, between rebuilds, and remembered
_SURE = 1.5  # over the root of the number of blocks: a likeness that chance seldom gives
_CLOSE = 0.6  # of the greatest likeness that either host has with anyone


@dataclass(frozen=True)
class _Memory:
    names: Sequence[str]
    graph: np.ndarray  # (N, N)
    blocks: np.ndarray  # (N, B, D); NaN where nothing was heard
    recent: np.ndarray  # (N, W, D) since the last rebuild


class LearnedGraph(PeerFilter):
    def __init__(self, inner: Detector, names: Sequence[str], subnet: np.ndarray, peer_group: np.ndarray) -> None:
        """Hosts begin with their `subnet` as neighbours. The inner detector learnt on `peer_group`."""
        super().__init__(inner)
        self._watched, self._subnet = inner.width, dict(zip(names, subnet.tolist(), strict=True))
        self._expected = dict(zip(names, np.bincount(peer_group)[peer_group].tolist(), strict=True))

    def admit(self, peers: Peers, memory: np.ndarray) -> Peers:
        watched = peers.values[..., self.counts : self._watched]
        if not watched.size:  # most single counts are too small to tell anything
            watched = peers.values[..., : self.counts].sum(axis=2, keepdims=True)
        subnet, nothing = np.array([self._subnet[name] for name in peers.names]), watched[:, :0]
        home, admitted = subnet[:, None] == subnet, peers.heard.copy()

        def watch(known: _Memory | None, heard: np.ndarray) -> tuple[_Memory, list[np.ndarray]]:
            known, graphs = known or _Memory(peers.names, home, nothing, nothing), []
            values = np.where(heard.T[..., None], watched, np.nan)
            while values.size:
                part, values = np.split(values, [_REBUILD - known.recent.shape[1]], axis=1)
                graphs += [known.graph] * part.shape[1]
                known = replace(known, recent=np.concatenate([known.recent, part], axis=1))
                if known.recent.shape[1] == _REBUILD:
                    known = _rebuilt(known, home)
            return known, graphs

        for host, graphs in enumerate(once_for_each_view(watch, memory, peers.heard)):
            admitted[host] &= [graph[peers.own[host]] for graph in graphs]
        return replace(peers, heard=admitted, expected=np.array([self._expected[peers.names[p]] for p in peers.own]))

    def opinion(self, name: str, memory: _Memory) -> dict[str, Any]:
        near = memory.graph[memory.names.index(name)]
        return {"neighbours": [peer for peer, alike in zip(memory.names, near, strict=True) if alike and peer != name]}


def _rebuilt(memory: _Memory, home: np.ndarray) -> _Memory:
    """Hosts that are like nobody keep to the other such hosts of their subnet."""
    hosts, _, width = memory.recent.shape
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # the mean of a silent peer is NaN
        latest = np.nanmean(memory.recent.reshape(hosts, -1, _BLOCK, width), axis=2)
        blocks = np.concatenate([memory.blocks, latest], axis=1)[:, -_HORIZON // _BLOCK :]
        # Levels alone would pair any two hosts with a daily rhythm; changes alone need a sudden event.
        likeness = (_correlation(blocks) + _correlation(np.diff(blocks, axis=1))) / 2
    np.fill_diagonal(likeness, 0)
    best = likeness.max(axis=1)
    alike = likeness >= np.maximum(_CLOSE * np.maximum.outer(best, best), _SURE / np.sqrt(blocks.shape[1]))
    lonely = ~alike.any(axis=1)
    return _Memory(memory.names, alike | home & np.outer(lonely, lonely), blocks, memory.recent[:, :0])


def _correlation(series: np.ndarray) -> np.ndarray:
    """(N, N), averaged over the floats."""
    standard = (series - np.nanmean(series, axis=1, keepdims=True)) / (np.nanstd(series, axis=1, keepdims=True) + 1e-6)
    flat = np.nan_to_num(standard).reshape(len(series), -1)
    return flat @ flat.T / flat.shape[1]
