"""The topology as a drawing: senders' subnets on the left, monitored ones on the right, the router between."""

import math

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyBboxPatch

from testbed.results.report.page import BLUE, GREY, INK, RED, WIDTH
from testbed.results.terminal import count

Point = tuple[float, float]  # inches

_MOST, _MOST_DOTS = 5, 1000  # boxes in a column, and hosts drawn in a box
_BOX_WIDTH, _PITCH = 3.0, 1.05
_KINDS = {  # by (attacks, monitored)
    (True, False): ("attacker", "^", RED, RED),
    (True, True): ("monitored attacker", "^", RED, BLUE),
    (False, True): ("runs a detector", "o", BLUE, BLUE),
    (False, False): ("other host", "o", GREY, GREY),
}


def draw_network(nodes: pl.DataFrame, flows: pl.DataFrame) -> Figure:
    """`nodes` has each one's `node` number and whom it `serves`; `flows` counts each client's `attack` flows."""
    attackers = flows.filter(pl.col("attack") > 0)["client"].implode()
    nodes = nodes.with_columns(attacks=pl.col("node").is_in(attackers), monitored=pl.col("agent") >= 0)
    hosts = nodes.filter(pl.col("role") != "balancer").with_columns(
        right=pl.col("nat").is_null() & (pl.col("monitored") | pl.col("serves").is_not_null()).any().over("subnet")
    )
    sides = [_merge_boxes(hosts.filter(right=right)) for right in (False, True)]
    height = _PITCH * max(side["box"].n_unique() for side in sides)
    figure = Figure(figsize=(WIDTH, height + 0.3))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, WIDTH), ylim=(-0.3, height))
    axes.set_axis_off()
    _draw_device(axes, (WIDTH / 2, height / 2), "router", INK)
    watched = set(nodes.filter("monitored", role="balancer")["name"])
    for side, sign in zip(sides, (-1, 1), strict=True):
        fork, between, edge = (WIDTH / 2 + sign * reach for reach in (0.55, 1.25, WIDTH / 2 - _BOX_WIDTH - 0.05))
        boxes = side.partition_by("box")
        rows: dict[str, float] = {}
        for place, members in enumerate(boxes):
            y = height * (1 - (place + 0.5) / len(boxes))
            _draw_subnet(axes, (min(edge, edge + sign * _BOX_WIDTH), y), members)
            kind, names = ("balancer", members["serves"]) if sign > 0 else ("NAT", members["nat"])
            devices = names.drop_nulls().unique(maintain_order=True).to_list()
            new = [name for name in devices if name not in rows]  # each is drawn beside the first box that it serves
            for row in sorted({rows[name] for name in devices if name in rows}):
                axes.plot([between, edge], [row, y], color=GREY, zorder=0)
            if new or not devices:
                axes.plot([WIDTH / 2, fork, edge], [height / 2, y, y], color=GREY, zorder=0)
            if new:
                rows |= dict.fromkeys(new, y)
                label = f"{kind}\n{new[0][:14]}" if len(new) == 1 else count(len(new), kind)
                if kind == "NAT" and names.has_nulls():
                    label += "\n(for some)"
                _draw_device(axes, (between, y), label, BLUE if watched & set(new) else INK)
    present = set(hosts.select("attacks", "monitored").unique().rows())
    keys = [
        Line2D([], [], linestyle="", label=label, marker=marker, mfc=face, mec=rim)
        for kind, (label, marker, face, rim) in _KINDS.items()
        if kind in present
    ]
    axes.legend(handles=keys, loc="lower center", ncols=len(keys), borderaxespad=0)
    return figure


def _merge_boxes(hosts: pl.DataFrame) -> pl.DataFrame:
    """Adds each host's `box`: its subnet or, past the first few, one for the rest. Attackers' subnets come first."""
    subnets = hosts.sort("attacks", descending=True, maintain_order=True)["subnet"].unique(maintain_order=True)
    rest = subnets[_MOST - 1 :] if len(subnets) > _MOST else subnets.clear()
    merged = pl.col("subnet").is_in(rest.implode())
    box = pl.when(merged).then(pl.lit(f"{len(rest):,} more subnets")).otherwise("subnet")
    return hosts.with_columns(box=box).sort(merged, maintain_order=True)


def _draw_device(axes: Axes, at: Point, label: str, colour: str) -> None:
    box = {"boxstyle": "round,pad=0.45", "facecolor": colour, "edgecolor": "none"}
    axes.text(*at, label, ha="center", va="center", color="white", bbox=box)


def _draw_subnet(axes: Axes, left: Point, hosts: pl.DataFrame) -> None:
    (x, y), width, height = left, _BOX_WIDTH - 0.3, 0.42  # of the area for the hosts
    style = {"facecolor": "#f6f8fa", "edgecolor": GREY, "boxstyle": "round,pad=0,rounding_size=0.08"}
    axes.add_patch(FancyBboxPatch((x, y - 0.47), _BOX_WIDTH, 0.94, **style))  # type: ignore[arg-type]
    roles = {"attacking": hosts["attacks"].sum(), "monitored": hosts["monitored"].sum()}
    counts = [count(len(hosts), "host"), *(f"{number:,} {role}" for role, number in roles.items() if number)]
    label, ends = hosts["box"][0][:32], " … ".join(dict.fromkeys(hosts["name"].gather([0, -1])))
    axes.text(x + 0.15, y + 0.28, label, weight="bold", color=INK)
    if 1.4 * len(label) + len(ends) < 43:  # characters that fit beside each other
        axes.text(x + _BOX_WIDTH - 0.15, y + 0.28, ends, size=7, ha="right", color=INK)
    axes.text(x + 0.15, y + 0.12, ", ".join(counts), size=8, color=INK)
    hosts = hosts.gather_every(math.ceil(len(hosts) / _MOST_DOTS))
    rows = next(n for n in range(1, _MOST_DOTS) if n * int(width / min(height / n, 0.2)) >= len(hosts))
    step = min(height / rows, 0.2)
    down, across = np.divmod(np.arange(len(hosts)), int(width / step))
    for (attacks, watched), (_, marker, face, rim) in _KINDS.items():
        these = ((hosts["attacks"] == attacks) & (hosts["monitored"] == watched)).to_numpy()
        at = x + 0.15 + (across[these] + 0.5) * step, y - 0.18 + ((rows - 1) / 2 - down[these]) * step
        axes.plot(*at, linestyle="", marker=marker, markersize=44 * step, mfc=face, mec=rim, mew=7 * step)
