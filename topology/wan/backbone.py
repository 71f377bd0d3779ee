"""The routers and the links between them, as plain data, and the routes over those links.

A table of *routes* is (routers, routers): the link direction by which the first sends towards the second. It is
SKIPPED if they are the same router, or if no way is left between them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from notation import SettingError, suggest
from topology.paths import SKIPPED
from topology.settings import Topology, WanLink

ROUTER = "router"  # the name of the only one, where a scenario names none
_HOP_S = 1e-9  # added to each link's delay, so that of equally quick routes the one with fewest links wins


@dataclass
class Backbone:
    routers: list[str]
    wan: dict[str, WanLink]
    notes: list[str]
    first_link: int = 0  # the plan's number for the first of `wan`
    addresses: list[int] = field(default_factory=list)  # by router

    def __post_init__(self) -> None:
        self.number = {name: number for number, name in enumerate(self.routers)}
        ends = [[self.number[end] for end in link.between] for link in self.wan.values()]
        self.ends = np.array(ends, np.int32).reshape(-1, 2)  # by link: its upstream direction's start and end

    def router_named(self, name: str | None, key: str) -> int:
        if name is not None and name not in self.number:
            raise SettingError(key, f'no router "{name}"; {suggest(name, self.routers)}')
        return 0 if name is None else self.number[name]

    def link_names(self) -> dict[str, list[int]]:
        """A link's own name, and a router's for all its links."""
        named: dict[str, list[int]] = {}
        for link, (name, settings) in enumerate(self.wan.items(), self.first_link):
            for word in (name, *settings.between):
                named.setdefault(word, []).append(link)
        return named

    def leads_to(self, directions: Any) -> Any:
        """The router at the far end of those link directions; SKIPPED for those that are."""
        return np.where(
            directions == SKIPPED, SKIPPED, self.ends.take((directions - 2 * self.first_link) ^ 1, mode="clip")
        )

    def find_routes(self, delay: np.ndarray, down: np.ndarray) -> np.ndarray:
        """`delay` is by link and direction, and `down` by link, both for all the plan's links."""
        count = len(self.routers)
        routes = np.full((count, count), SKIPPED, np.int32)
        if not self.wan:
            return routes
        from scipy.sparse.csgraph import csgraph_from_masked, dijkstra  # only here, as they are slow to import

        cost, quickest = np.full((count, count), np.inf), routes.copy()  # between neighbours
        for link, ends in enumerate(self.ends.tolist(), self.first_link):
            for way, (start, end) in enumerate((ends, ends[::-1])):
                if not down[link] and delay[link, way] + _HOP_S < cost[start, end]:
                    cost[start, end], quickest[start, end] = delay[link, way] + _HOP_S, 2 * link + way
        # Searching backwards from each destination gives every router's next hop towards it.
        next_hop = dijkstra(csgraph_from_masked(np.ma.masked_invalid(cost.T)), return_predecessors=True)[1].T
        return np.where(next_hop >= 0, np.take_along_axis(quickest, np.maximum(next_hop, 0), axis=1), routes)

    def hops(self, routes: np.ndarray, start: Any, end: Any) -> Iterator[np.ndarray]:
        """The link directions between routers, or between arrays of them, one step after another."""
        while (moving := (direction := routes[start, end]) != SKIPPED).any():
            yield direction
            start = np.where(moving, self.leads_to(direction), start)

    def check_joined(self, routes: np.ndarray, key: str) -> None:
        if apart := [name for name, way in zip(self.routers[1:], routes[0, 1:], strict=True) if way == SKIPPED]:
            first, listed = self.routers[0], ", ".join(apart[:5]) + (", ..." if len(apart) > 5 else "")
            fix = f"join them under `topology.wan`, as in `bridge: {{between: [{first}, {apart[0]}], delay: 5ms}}`"
            raise SettingError(key, f"the graph is split, with no way from {first} to {listed}; {fix}")


def make_backbone(settings: Topology) -> Backbone:
    routers: list[str] = []
    wan: dict[str, WanLink] = {}
    notes: list[str] = []
    if settings.backbone:
        from topology.wan.files import read_backbone  # only here, as NetworkX is slow to import

        routers, wan, notes = read_backbone(settings.backbone)
    for name in settings.routers:
        if name in routers:
            raise SettingError("topology.routers", f'there is a router "{name}" already; list each once')
        routers.append(name)
    routers = routers or [ROUTER]
    for name, link in settings.wan.items():
        key = f"topology.wan.{name}"
        if name in wan:
            raise SettingError(key, "the backbone has a link of that name; change it under `topology.links`")
        for end in link.between:
            if end not in routers:
                advice = f"add it to `topology.routers`, or {suggest(end, routers)}"
                raise SettingError(f"{key}.between", f'no router "{end}"; {advice}')
        if link.between[0] == link.between[1]:
            raise SettingError(f"{key}.between", f"this is a loop from {link.between[0]} to itself; name two routers")
        wan[name] = link
    return Backbone(routers, wan, notes)
