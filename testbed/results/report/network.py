"""The topology as a drawing: a box for each subnet, on a line from the router, with who did and suffered what."""

import math
import textwrap

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyBboxPatch

from testbed.results.report.page import BLUE, GREY, INK, ORANGE, PURPLE, RED, WIDTH
from testbed.results.report.record import Record, name_hosts
from testbed.results.terminal import count

_MOST_BOXES, _MOST_BANDS, _MOST_DOTS = 5, 3, 1000  # bands and dots are of one box
# In inches, with y downwards.
_SPINE, _DEVICE, _LEFT, _RIGHT, _PAD, _LINE = 0.28, 0.85, 1.45, WIDTH - 0.03, 0.09, 0.16
_CHARACTERS = 42  # across a box
_MARKS = {  # by column, in the order of drawing: the legend's words, the size and the look
    "target": ("target", 1.25, {"marker": "o", "mfc": "none", "mec": ORANGE}),
    "other": ("host", 0.85, {"marker": "o", "color": GREY}),
    "monitored": ("detector", 0.85, {"marker": "o", "color": BLUE}),
    "attacker": ("attacker", 0.9, {"marker": "^", "color": RED}),
    "faulty": ("fault", 1.5, {"marker": "s", "mfc": "none", "mec": PURPLE}),
}
_NAMED = {"attacker": ("attackers", RED), "target": ("targets", ORANGE), "faulty": ("faults", PURPLE)}


def draw_network(record: Record) -> Figure:
    hostile = record.flows.drop_nulls("attack")
    nodes = record.nodes.with_columns(
        attacker=pl.col("node").is_in(hostile["client"].implode()),
        target=pl.col("node").is_in(pl.concat([hostile["target"], hostile["server"]]).implode()),
        monitored=pl.col("agent") >= 0,
    ).with_columns(other=~pl.col("monitored") & ~pl.col("attacker"))
    hosts = nodes.filter(pl.col("role").is_in(["host", "remote"]))
    figure = Figure()
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_axis_off()
    several = record.scenario.topology.wan or record.scenario.topology.backbone
    _draw_device(axes, _SPINE, 0.15, "WAN" if several else "router", nodes.filter(role="router"))
    y = middle = 0.33
    for label, members in _boxes(hosts):
        top, y = y, _draw_box(axes, y, label, members)
        middle = (top + y) / 2
        axes.plot([_SPINE, _LEFT], [middle, middle], color=GREY, zorder=0)
        _draw_devices(axes, middle, members, nodes)
        y += 0.12
    axes.plot([_SPINE, _SPINE], [0.15, middle], color=GREY, zorder=0)
    keys = [
        Line2D([], [], linestyle="", label=label, **look)  # type: ignore[arg-type]
        for column, (label, _, look) in _MARKS.items()
        if nodes[column].any()
    ]
    axes.legend(handles=keys, loc="lower right", ncols=len(keys), borderaxespad=0, handletextpad=0, columnspacing=1)
    figure.set_size_inches(WIDTH, y + 0.2)
    axes.set(xlim=(0, WIDTH), ylim=(y + 0.2, 0))
    return figure


def _boxes(hosts: pl.DataFrame) -> list[tuple[str, pl.DataFrame]]:
    """Each subnet or, past the first few, one for the rest. Those with attackers, faults and targets come first."""
    ranked = hosts.group_by("subnet", maintain_order=True).agg(pl.any("attacker", "faulty", "target"))
    subnets = ranked.sort("attacker", "faulty", "target", descending=True, maintain_order=True)["subnet"]
    apart = subnets if len(subnets) <= _MOST_BOXES else subnets[: _MOST_BOXES - 1]
    boxes = [(subnet, hosts.filter(subnet=subnet)) for subnet in apart]
    if len(rest := hosts.filter(~pl.col("subnet").is_in(apart.implode()))):
        boxes.append((f"{len(subnets) - len(apart):,} more subnets", rest))
    return boxes


def _draw_devices(axes: Axes, y: float, members: pl.DataFrame, nodes: pl.DataFrame) -> None:
    """The NATs that hide those hosts, and the balancers that they serve."""
    lines = []
    for kind, column in (("NAT", "nat"), ("balancer", "serves")):
        names = members[column].drop_nulls().unique().to_list()
        if len(names) == 1:
            lines += [kind, *textwrap.wrap(names[0], 11)]
        elif names:
            lines.append(count(len(names), kind))
    if lines:
        devices = pl.concat([members["nat"], members["serves"]]).drop_nulls().implode()
        _draw_device(axes, _DEVICE, y, "\n".join(lines), nodes.filter(pl.col("name").is_in(devices)))


def _draw_device(axes: Axes, x: float, y: float, label: str, nodes: pl.DataFrame) -> None:
    """It takes its colours from the nodes that it stands for."""
    colour = BLUE if nodes["monitored"].any() else INK
    rim = PURPLE if nodes["faulty"].any() else ORANGE if nodes["target"].any() else colour
    box = {"boxstyle": "round,pad=0.35", "facecolor": colour, "edgecolor": rim, "linewidth": 2}
    axes.text(x, y, label, ha="center", va="center", color="white", bbox=box)


def _draw_box(axes: Axes, top: float, label: str, hosts: pl.DataFrame) -> float:
    """Returns where it ends, as do the functions below."""
    y = _write(axes, top + _PAD / 2, f"{label}: {count(len(hosts), 'host')}", INK, 10)
    bands = hosts.sort("peer_group", "node").partition_by("peer_group")
    if len(bands) > _MOST_BANDS:
        bands = hosts.sort("monitored", "node").partition_by("monitored")
    for band in bands:
        y = _draw_band(axes, y + 0.03, band)
    for column, (words, colour) in _NAMED.items():
        if names := hosts.filter(column)["name"].to_list():
            y = _write(axes, y + 0.02, f"{words}: {name_hosts(names)}", colour)
    _draw_rounded(axes, _LEFT, _RIGHT, top, y + _PAD, facecolor="#f6f8fa", edgecolor=GREY, zorder=0.5)
    return y + _PAD


def _draw_band(axes: Axes, top: float, hosts: pl.DataFrame) -> float:
    """The hosts of a box that are in one peer group, in several, or in none."""
    groups, label = hosts.filter("monitored")["peer_group"].unique(), name_hosts(hosts["name"].to_list())
    if len(groups):
        label = f"peer group {groups[0] + 1}: {label}" if len(groups) == 1 else f"{len(groups):,} peer groups: {label}"
    y, width = _write(axes, top, label, INK), _RIGHT - _LEFT - 2 * _PAD
    if len(hosts) > _MOST_DOTS:  # in proportion, but never without a host that stands out
        kind = pl.struct(*_MARKS)
        hosts = hosts.filter(pl.int_range(pl.len()).over(kind) % math.ceil(len(hosts) / _MOST_DOTS) == 0)
    step = min(0.2, math.sqrt(0.35 * width / len(hosts)))
    down, across = np.divmod(np.arange(len(hosts)), int(width / step))
    for column, (_, size, look) in _MARKS.items():
        if (these := hosts[column].to_numpy()).any():
            at = _LEFT + _PAD + (across[these] + 0.5) * step, y + (down[these] + 0.5) * step
            axes.plot(*at, linestyle="", markersize=37 * size * step, mew=6 * step, **look)  # type: ignore[arg-type]
    y += (down[-1] + 1) * step + 0.03
    if len(groups):
        _draw_rounded(axes, _LEFT + _PAD / 2, _RIGHT - _PAD / 2, top, y, facecolor="#e1edf9", linewidth=0, zorder=0.6)
    return y


def _write(axes: Axes, y: float, words: str, colour: str, size: int = 9) -> float:
    for line in textwrap.wrap(words, _CHARACTERS * 9 // size):
        y += _LINE
        axes.text(_LEFT + _PAD, y - 0.03, line, color=colour, size=size)
    return y


def _draw_rounded(axes: Axes, left: float, right: float, top: float, bottom: float, **look: float | str) -> None:
    style = "round,pad=0,rounding_size=0.06"
    axes.add_artist(FancyBboxPatch((left, top), right - left, bottom - top, style, **look))  # type: ignore[arg-type]
