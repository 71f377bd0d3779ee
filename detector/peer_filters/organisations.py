"""What a built-in detector hears in a peer group of several organisations, and which of them it believes.

A host hears its colleagues one by one. Of another organisation it has only a report, so each of the hosts that the
report covers stands for their mean. Organisations are vetted as hosts are, by their means and with one vote each.

Shapes: H hosts at hand, N hosts in their peer group, O organisations in it, W windows, D floats.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from detector.interface import Detector, Episode, Peers, Recent
from detector.peer_filters.base import PeerFilter
from detector.peer_filters.vetting import MOST_WINDOWS, Vetting


class Organisations(PeerFilter):
    """`organisation` is by host's name. Until `learn_to_vet` is called, it believes everyone."""

    def __init__(self, inner: Detector, organisation: Mapping[str, str]) -> None:
        super().__init__(inner)
        self._organisation = organisation
        self._between: Vetting | None = None
        self._within: Vetting | None = None

    def learn_to_vet(self, episode: Episode, colleagues: bool) -> None:
        """How honest organisations differ in that episode and, if they are to be vetted too, honest colleagues."""
        delegations: dict[tuple[int, str], list[int]] = defaultdict(list)
        for row, name in enumerate(episode.names):
            delegations[episode.peer_group[row], self._of(name)].append(row)
        first, means, labels = max(episode.label.shape[1] - MOST_WINDOWS, 0), [], []
        delegation_of = np.zeros_like(episode.peer_group)
        for number, rows in enumerate(delegations.values()):
            windows = episode.with_counts(self.inner.classes, np.array(rows), first)
            means.append(self.inner.share(windows, self.inner.start([episode.names[row] for row in rows])).mean(axis=0))
            labels.append(episode.label[rows, first:].max(axis=0))
            delegation_of[rows] = number
        peer_group, names = zip(*delegations, strict=True)
        reports = Episode(names, np.array(peer_group), np.array(means), np.array(labels))
        self._between = Vetting(_Given(self.inner), reports)
        if colleagues:
            self._within = Vetting(self.inner, replace(episode, peer_group=delegation_of))

    def score(self, windows: np.ndarray, peers: Peers, state: np.ndarray) -> np.ndarray:
        """Colleagues that heard the same peers are scored together."""
        members, views = self._members(peers.names), defaultdict(list)
        for row, place in enumerate(peers.own):
            views[self._of(peers.names[place]), peers.heard[row].tobytes()].append(row)
        scores, admitted = np.empty(windows.shape[:2], np.float32), np.empty(peers.heard.shape, bool)
        for (own, _), rows in views.items():
            values, states = _as_reported(peers.values, peers.heard[rows[0]], members, own), state[rows]
            scores[rows] = super().score(
                windows[rows], Peers(peers.names, peers.own[rows], values, peers.heard[rows]), states
            )
            state[rows], admitted[rows] = states, self.admitted
        self.admitted = admitted
        return scores

    def admit(self, peers: Peers, memory: np.ndarray) -> Peers:
        """For colleagues that heard the same. Each one's memory holds one for each of the two vettings."""
        members, own = self._members(peers.names), self._of(peers.names[peers.own[0]])
        admitted, colleagues = peers.heard.copy(), members[own]
        between, within = np.array([known or (None, None) for known in memory], object).T
        if self._between:
            means = [_mean(peers.values[rows], peers.heard[0][:, rows]) for rows in members.values()]
            heard = np.stack([peers.heard[..., rows].any(axis=2) for rows in members.values()], axis=2)
            reports = Peers([*members], np.full(len(memory), [*members].index(own)), np.array(means), heard)
            believed = self._between.admit(reports, between).heard
            for number, (name, rows) in enumerate(members.items()):
                if name != own:
                    admitted[..., rows] &= believed[..., number, None]
        if self._within:
            names, places = [peers.names[row] for row in colleagues], np.searchsorted(colleagues, peers.own)
            alone = Peers(names, places, peers.values[colleagues], peers.heard[..., colleagues])
            admitted[..., colleagues] = self._within.admit(alone, within).heard
        for row, known in enumerate(zip(between, within, strict=True)):
            memory[row] = known
        return replace(peers, heard=admitted)

    def explain(self, recent: Recent, state: np.ndarray) -> str:
        values = _as_reported(recent.values, recent.heard, self._members(recent.names), self._of(recent.host))
        return super().explain(replace(recent, values=values), state)

    def opinion(self, name: str, memory: tuple[Any, Any]) -> dict[str, Any]:
        strayed: dict[str, Any] = {}
        for vetting, own, known in zip((self._between, self._within), (self._of(name), name), memory, strict=True):
            if vetting:
                strayed |= vetting.opinion(own, known)["strayed"]
        return {"strayed": strayed}

    def _of(self, host: str) -> str:
        return self._organisation.get(host, host)  # a balancer, router or NAT is on its own

    def _members(self, names: Sequence[str]) -> dict[str, list[int]]:
        members = defaultdict(list)
        for place, name in enumerate(names):
            members[self._of(name)].append(place)
        return members


class _Given(Detector):
    """Its windows are another detector's messages, which it shares as they are."""

    def __init__(self, other: Detector) -> None:
        self.width, self.counts = other.width, other.counts

    def share(self, windows: np.ndarray, state: np.ndarray) -> np.ndarray:
        return windows


def _as_reported(values: np.ndarray, heard: np.ndarray, members: Mapping[str, list[int]], own: str) -> np.ndarray:
    """(N, W, D) messages as organisation `own` has them, given (W, N) whom it heard. A live host's are so already."""
    values = values.copy()
    for name, rows in members.items():
        if name != own:
            values[rows] = _mean(values[rows], heard[:, rows])
    return values


def _mean(values: np.ndarray, heard: np.ndarray) -> np.ndarray:
    """(W, D) over the hosts that were heard; zeros where none was."""
    total = np.where(heard.T[..., None], values, 0).sum(axis=0, dtype=np.float64)
    return (total / np.maximum(heard.sum(axis=1), 1)[:, None]).astype(np.float32)
