"""A site's classes of flows, and how common each is, learnt from its benign traffic.

Classes nest: all flows, a service, one of its outcomes, and a range of one attribute within that outcome. Hosts count
and gossip only the narrowest classes, the *cells*. Every other class is a sum of cells.

Shapes: H hosts, W windows, K cells, C classes.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numba import njit

from detector import classed_flows as f
from detector.classed_table import AGENT, FLOWS, SERVICE, SHAPE, WINDOW
from detector.classes.reasons import Candidates
from detector.interface import Arrays, Episode
from detector.settings import MOST_CELLS

_CELLS_PER_SERVICE = 30  # for its attributes
_MOST_SERVICES, _FEWEST_FLOWS, _RAREST_S = 6, 20, 600.0  # a port with fewer flows, or further apart, is "other"
_OTHERS = ("other TCP", "other UDP or IP", "ICMP")  # the first services
# Where to cut an attribute, as shares of benign flows, each with its worth. Tails are where an attack stands out most.
_CUTS = {0.05: 1.0, 0.95: 0.7, 0.002: 0.6, 0.998: 0.5, 0.25: 0.5, 0.5: 0.35, 0.75: 0.3, 0.12: 0.45}
_DOUBLING = 0.2  # the worth of a cut at each doubling, between the 5% that are lowest and the 5% that are highest
_FEWEST_TO_CUT = 100  # flows of one outcome
# A short stall of a machine shortens or lengthens a few flows, which must not land in a rare class. So durations are
# not cut under about 0.1 s, nor where few benign flows are shorter.
_SHORTEST_CUT, _LEAST_SHORTER = 3, 0.02
_WIDEST = 3  # neighbouring cells that make one class
_AFTERMATH_S = 16.0  # an attack's flows are classed for this long after its last packet
_OWN_FLOWS = 5  # a host's own share of a class counts once it has had about so many flows of it


@dataclass(frozen=True)
class Layout:
    cell_of: np.ndarray  # (services, outcomes, attributes, bins): a flow's cell for each attribute, or -1
    members: np.ndarray  # (K, C): 1 where a cell is part of a class
    parent: np.ndarray  # (C,): the class that a class is a share of: its service, or for a service class 0, all flows
    outcome: np.ndarray  # (C,): the class of its outcome, or itself if it is wider than that
    names: list[str]  # (C,)

    @property
    def handicap(self) -> np.ndarray:
        """(C,) to take off a class's score, since an outcome's many ranges each have a chance of a false alert."""
        ranges = self.outcome != np.arange(len(self.outcome))
        return 0.6 * np.log(np.bincount(self.outcome)[self.outcome]) * ranges  # under 1, since they overlap


@dataclass
class Classes:
    services: np.ndarray  # those with a name of their own
    cuts: np.ndarray  # rows of service, outcome, attribute and the bin at which a cell begins
    hosts: list[str] = field(default_factory=list)
    rates: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))  # (hosts, C) benign flows in a window

    @staticmethod
    def learnt(episodes: Sequence[Episode], window: float) -> "Classes":
        masks = [benign(episode, window) for episode in episodes]
        table = np.concatenate([_rows_in(episode, mask) for episode, mask in zip(episodes, masks, strict=True)])
        services = _common_services(table, window * sum(mask.any(axis=0).sum() for mask in masks))
        classes = Classes(services, _cuts(table, services), [*episodes[0].names])
        cells = [(classes.of(e) * m[..., None]).sum(axis=1, dtype=float) for e, m in zip(episodes, masks, strict=True)]
        windows, layout = np.sum([mask.sum(axis=1) for mask in masks], axis=0), classes.layout
        classes.rates = _rates(np.sum(cells, axis=0) @ layout.members, windows, layout.parent)
        return classes

    def save(self) -> Arrays:
        return {"services": self.services, "cuts": self.cuts, "hosts": np.array(self.hosts, str), "rates": self.rates}

    @staticmethod
    def restored(saved: Arrays) -> "Classes":
        classes = Classes(saved["services"].astype(np.int32).ravel(), saved["cuts"], saved["hosts"].tolist())
        if len(classes.services) > _MOST_SERVICES or len(classes.cuts) > MOST_CELLS:
            raise ValueError("it has too many classes")
        classes.rates = saved["rates"].astype(float).reshape(len(classes.hosts), len(classes.layout.names))
        return classes

    @cached_property
    def layout(self) -> Layout:
        return _lay_out(self.services, self.cuts)

    @property
    def cells(self) -> int:
        return len(self.layout.members)

    @property
    def cells_per_flow(self) -> np.ndarray:
        """(K,): in how many cells the flows of each are counted."""
        cell_of, counts = self.layout.cell_of, np.zeros(self.cells + 1)
        counts[cell_of] = (cell_of >= 0).sum(axis=2, keepdims=True)
        return counts[:-1]

    @property
    def key(self) -> str:
        """Equal for classes whose counts are."""
        return hashlib.sha256(self.layout.cell_of.tobytes() + self.services.tobytes()).hexdigest()

    def usual(self, names: Sequence[str]) -> np.ndarray:
        """(H, C) rates. A host that training never met is taken to be like those named as it is, or else like all."""
        return np.array([self._by_name.get(n, self._by_name.get(_role(n), self._by_name[""])) for n in names])

    @cached_property
    def _by_name(self) -> dict[str, np.ndarray]:
        roles = np.array([*map(_role, self.hosts)])
        typical = {role: self.rates[roles == role].mean(axis=0) for role in set(roles.tolist())}
        return typical | dict(zip(self.hosts, self.rates, strict=True)) | {"": self.rates.mean(axis=0)}

    def count(self, table: np.ndarray, agents: np.ndarray, first: int, last: int) -> np.ndarray:
        """(H, W, K) from a table of classed flows, for those agents and the windows from `first` up to `last`."""
        counts = np.zeros((len(agents), last - first, self.cells), np.float32)
        _count(table, agents, first, self.services, self.layout.cell_of, counts)
        return counts

    def of(self, episode: Episode) -> np.ndarray:
        return self.count(episode.classed, episode.agents, 0, episode.label.shape[1])

    def candidates(self, numbers: list[int], hosts: list[str], cells: np.ndarray) -> Candidates:
        """Those classes, from the hosts' (H, W, K) counts."""
        members = self.layout.members
        return self.held_to(
            numbers, hosts, cells @ members[:, numbers], cells @ members[:, self.layout.parent[numbers]]
        )

    def held_to(self, numbers: list[int], hosts: list[str], flows: np.ndarray, parent_flows: np.ndarray) -> Candidates:
        """The same, from (H, W, classes) counts of those classes and of their parents."""
        rates = self.usual(hosts).sum(axis=0)
        names, parent_rate = [self.layout.names[n] for n in numbers], rates[self.layout.parent[numbers]]
        return Candidates(names, hosts, flows, parent_flows, rates[numbers] / parent_rate, parent_rate)


def benign(episode: Episode, window: float) -> np.ndarray:
    """(H, W): no attack is known to be on, nor to have flows that are still to be classed."""
    attacked = np.cumsum(episode.label > 0, axis=1)
    return attacked == np.pad(attacked, ((0, 0), (math.ceil(_AFTERMATH_S / window) + 1, 0)))[:, : attacked.shape[1]]


def _role(name: str) -> str:
    return name.rstrip("0123456789")


def _rows_in(episode: Episode, mask: np.ndarray) -> np.ndarray:
    table = episode.classed[np.isin(episode.classed[:, AGENT], episode.agents)]
    return table[mask[episode.agents.searchsorted(table[:, AGENT]), table[:, WINDOW]]]


def _common_services(table: np.ndarray, seconds: float) -> np.ndarray:
    services, place = np.unique(table[:, SERVICE], return_inverse=True)
    flows = np.bincount(place, table[:, FLOWS], len(services)) * np.isin(services >> 16, (f.TCP, f.UDP))
    commonest = np.argsort(-flows, kind="stable")[:_MOST_SERVICES]
    return services[commonest[flows[commonest] >= max(_FEWEST_FLOWS, seconds / _RAREST_S)]]


def _cuts(table: np.ndarray, services: np.ndarray) -> np.ndarray:
    """Each service that has traffic gets an equal number of cells, and spends them on its commonest outcomes first."""
    histograms = np.zeros((len(_OTHERS) + len(services), len(f.OUTCOMES), f.ATTRIBUTES, f.BINS))
    _tally(table, services, histograms)
    flows = histograms[:, : f.WITH_ATTRIBUTES, 0].sum(axis=2)
    busy = np.flatnonzero((flows >= _FEWEST_TO_CUT).any(axis=1)).tolist()
    spare = MOST_CELLS - len(_lay_out(services, np.zeros((0, 4), int)).members)
    cuts = []
    for service in busy:
        worth: dict[tuple[int, int, int], float] = {}
        for outcome, attribute in np.ndindex(f.WITH_ATTRIBUTES, f.ATTRIBUTES):
            if (total := flows[service, outcome]) < _FEWEST_TO_CUT or (outcome, attribute) == (f.LONG, f.DURATION):
                continue
            below = histograms[service, outcome, attribute].cumsum() / total
            # A tail's cut lies outside the bin that holds its share.
            edges = [(int(below.searchsorted(share)) + (share >= 0.5), weight) for share, weight in _CUTS.items()]
            edges += [(edge, _DOUBLING) for edge in range(2, f.BINS, 2) if 0.05 < below[edge - 1] < 0.95]
            if attribute == f.DURATION:
                edges = [pair for pair in edges if pair[0] >= _SHORTEST_CUT and below[pair[0] - 1] >= _LEAST_SHORTER]
            importance = total**0.35 / (1 + (outcome == f.LONG))  # a flow that is still open shows less
            for edge, weight in sorted(edges, key=lambda pair: pair[1]):
                if 0 < edge < f.BINS:
                    worth[outcome, attribute, edge] = weight * importance
        chosen: list[tuple[int, int, int]] = []
        for cut in sorted(worth, key=lambda cut: -worth[cut]):
            if _cells_added([*chosen, cut]) <= min(_CELLS_PER_SERVICE, spare // len(busy)):
                chosen.append(cut)
        cuts += [(service, *cut) for cut in sorted(chosen)]
    return np.array(cuts, int).reshape(-1, 4)


def _cells_added(cuts: list[tuple[int, int, int]]) -> int:
    return len(cuts) + len({cut[:2] for cut in cuts}) - len({cut[0] for cut in cuts})


def _lay_out(services: np.ndarray, cuts: np.ndarray) -> Layout:
    service_names = [*_OTHERS, *map(f.service_name, services.tolist())]
    cell_of = np.full((len(service_names), len(f.OUTCOMES), f.ATTRIBUTES, f.BINS), -1, np.int32)
    classes: list[tuple[str, int, int, list[int]]] = [("all flows", 0, 0, [])]  # name, parent, outcome and cells
    cells = 0
    for service, service_name in enumerate(service_names):
        whole = len(classes)
        classes.append((service_name, 0, whole, []))
        for outcome in range(len(f.OUTCOMES) if "TCP" in service_name else f.UDP_OUTCOMES):
            name, own = f"{service_name}, {f.OUTCOMES[outcome]}", len(classes)
            classes.append((name, whole, own, []))
            cut = cuts[(cuts[:, 0] == service) & (cuts[:, 1] == outcome)]
            for attribute in sorted(set(cut[:, 2].tolist())) or [0]:
                edges = [0, *cut[cut[:, 2] == attribute, 3].tolist(), f.BINS]
                ids = [*range(cells, cells := cells + len(edges) - 1)]
                cell_of[service, outcome, attribute] = np.repeat(ids, np.diff(edges))
                if not classes[own][3]:  # the cells of any one attribute hold each flow once
                    for wider in (own, whole, 0):
                        classes[wider][3].extend(ids)
                for low in range(len(ids)):
                    for high in range(low + 1, min(low + _WIDEST, len(ids) - (low == 0)) + 1):
                        within = f.between(attribute, edges[low], edges[high])
                        classes.append((f"{name}, {within}", whole, own, ids[low:high]))
    members = np.zeros((cells, len(classes)), np.float32)
    for number, (*_, ids) in enumerate(classes):
        members[ids, number] = 1
    names, parent, outcomes, _ = zip(*classes, strict=True)
    return Layout(cell_of, members, np.array(parent), np.array(outcomes), [*names])


def _rates(counts: np.ndarray, windows: np.ndarray, parent: np.ndarray) -> np.ndarray:
    """From (H, C) counts in (H,) windows. A class that was never seen is given half a flow."""
    total = counts.sum(axis=0)
    site_share = (total + 0.5) / (total[parent] + 1)
    share = (counts + _OWN_FLOWS) / (counts[:, parent] + _OWN_FLOWS / site_share)
    share[:, 0] = 1
    return ((counts[:, :1] + 0.5) / (windows[:, None] + 1)) * share[:, parent] * share


@njit(cache=True)
def _service_number(service: int, services: np.ndarray) -> int:
    for number in range(len(services)):
        if services[number] == service:
            return len(_OTHERS) + number
    return 0 if service >> 16 == f.TCP else 2 if service >> 16 == f.ICMP else 1


@njit(cache=True)
def _digit(shape: int, place: int) -> int:
    """Place -1 is the outcome, and the others are attributes."""
    return shape >> f.BIN_BITS * (f.ATTRIBUTES - 1 - place) & f.BINS - 1


@njit(cache=True, nogil=True)
def _tally(table: np.ndarray, services: np.ndarray, histograms: np.ndarray) -> None:
    for row in table:
        service, outcome = _service_number(row[SERVICE], services), _digit(row[SHAPE], -1)
        for attribute in range(f.ATTRIBUTES):
            histograms[service, outcome, attribute, _digit(row[SHAPE], attribute)] += row[FLOWS]


@njit(cache=True, nogil=True)
def _count(
    table: np.ndarray, agents: np.ndarray, first: int, services: np.ndarray, cell_of: np.ndarray, counts: np.ndarray
) -> None:
    place_of = np.full(agents.max() + 1, -1)
    place_of[agents] = np.arange(len(agents))
    windows = table[:, WINDOW]
    for row in table[np.searchsorted(windows, first) : np.searchsorted(windows, first + counts.shape[1])]:
        place = place_of[row[AGENT]] if row[AGENT] < len(place_of) else -1
        if place >= 0:
            cells = cell_of[_service_number(row[SERVICE], services), _digit(row[SHAPE], -1) % len(f.OUTCOMES)]
            for attribute in range(f.ATTRIBUTES):
                cell = cells[attribute, _digit(row[SHAPE], attribute)]
                if cell >= 0:
                    counts[place, row[WINDOW] - first, cell] += row[FLOWS]
