"""The routers and the links between them as a drawing."""

import networkx as nx
import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from testbed.results.report.page import BLUE, GREY, INK, PURPLE, RED, WIDTH
from testbed.results.report.record import Record, name_hosts

_MOST_FULLY_LABELLED, _MOST_NAMED, _MOST_REFINED = 12, 60, 200  # routers


def draw_backbone(record: Record, wan: pl.DataFrame) -> Figure:
    """Routers that are close by delay are drawn close together."""
    graph = nx.Graph()
    delays = wan.select(pl.mean_horizontal("upstream_delay_s", "downstream_delay_s")).to_series().to_numpy()
    lengths = 1 + np.sqrt(
        delays / (delays.mean() or 1)
    )  # so that neither very short nor very long links crowd the rest
    graph.add_weighted_edges_from(zip(wan["from"], wan["to"], lengths, strict=True))
    places = nx.kamada_kawai_layout(graph) if len(graph) <= _MOST_REFINED else nx.spectral_layout(graph, weight=None)
    figure = Figure(figsize=(WIDTH, WIDTH * (0.75 if len(graph) <= _MOST_FULLY_LABELLED else 1.1)))
    axes = figure.add_axes((0, 0.07, 1, 0.93))
    axes.set_axis_off()
    axes.margins(0.14)

    faulty, keys = {fault.link for fault in record.scenario.faults}, {}
    for (name, one, other), delay in zip(wan.select("name", "from", "to").rows(), delays, strict=True):
        ends, broken = np.array([places[one], places[other]]), bool({name, one, other} & faulty)
        [line] = axes.plot(*ends.T, color=PURPLE if broken else GREY, linestyle="--" if broken else "-", zorder=1)
        if broken:
            keys["fault"] = line
        if len(graph) <= _MOST_FULLY_LABELLED:
            _write(axes, ends.mean(axis=0), f"{name}\n{delay * 1e3:.3g} ms", 8, 0)
    keys |= _draw_routers(axes, record, places)
    figure.legend(keys.values(), keys, loc="lower right", ncols=len(keys), columnspacing=1)
    return figure


def _draw_routers(axes: Axes, record: Record, places: dict[str, np.ndarray]) -> dict[str, Line2D]:
    """Returns the marks for the legend."""
    nodes, keys, few = record.nodes, {}, len(places) <= _MOST_FULLY_LABELLED
    attackers = nodes.filter(pl.col("node").is_in(record.flows.drop_nulls("attack")["client"].implode()))
    for label, routers, marker, colour, size in (
        ("router", places, "o", INK, 5),
        ("detectors", set(nodes.filter(pl.col("agent") >= 0)["router"]), "o", BLUE, 12),
        ("attackers", set(attackers["router"]), "^", RED, 8),
    ):
        if routers:
            at = np.array([places[router] for router in sorted(routers)]).T
            [keys[label]] = axes.plot(*at, marker, color=colour, markersize=size if few else 0.6 * size, zorder=3)
    for router, place in places.items() if len(places) <= _MOST_NAMED else ():
        organisations = nodes.filter(router=router)["organisation"].drop_nulls().unique(maintain_order=True).to_list()
        words = f"{router}: {name_hosts(organisations)}" if organisations and few else router
        _write(axes, place, words, 9 if few else 7, 14 if few else 8)
    return keys


def _write(axes: Axes, place: np.ndarray, words: str, size: int, above: int) -> None:
    """`above` is in points."""
    box = {"facecolor": "white", "edgecolor": "none", "pad": 0.5, "alpha": 0.8}
    at = {"xytext": (0, above), "textcoords": "offset points", "ha": "center", "va": "center"}
    axes.annotate(words, tuple(place), size=size, color=INK, bbox=box, zorder=2, **at)  # type: ignore[arg-type]
