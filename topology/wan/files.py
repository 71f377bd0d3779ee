"""Reading routers and links from a file of a published topology, such as those of the Topology Zoo or SNDlib."""

import io
import json
import math
import re
import statistics
import unicodedata
from collections.abc import Collection
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import networkx as nx

from notation import SettingError
from topology.settings import MAX_ROUTERS, WanLink

_KEY = "topology.backbone"
_MOST_BYTES = 32 << 20
_KM_PER_S = 200_000  # light in fibre
_EARTH_RADIUS_KM = 6371


def read_backbone(path: Path) -> tuple[list[str], dict[str, WanLink], list[str]]:
    """The routers, the links by name, and notes on what had to be guessed."""
    graph = _parse(path)
    if not 0 < len(graph) <= MAX_ROUTERS:
        raise SettingError(_KEY, f"{path.name} has {len(graph):,} nodes; give a graph of 1 to {MAX_ROUTERS:,}")
    names: dict[Any, str] = {}
    for node, attributes in graph.nodes(data=True):
        label = attributes.get("label") or attributes.get("name") or ""
        names[node] = _unused(_as_name(str(label)) or _as_name(str(node)) or "r", names.values())

    edges = [(one, other, attributes) for one, other, attributes in graph.edges(data=True) if one != other]
    lengths = [_length_km(path, graph.nodes[one], graph.nodes[other], attributes) for one, other, attributes in edges]
    known = [length for length in lengths if length is not None]
    usual = statistics.median(known) if known else None
    links: dict[str, WanLink] = {}
    for (one, other, _), length in zip(edges, lengths, strict=True):
        km = usual if length is None else length
        delay = None if km is None else f"{km / _KM_PER_S * 1e3:.3f}ms"
        name = _unused(f"{names[one]}-{names[other]}", links)
        links[name] = WanLink(between=(names[one], names[other]), delay=delay)

    notes = []
    if unknown := len(edges) - len(known):
        guess = "the delay of `links.default`" if usual is None else f"the median length of the rest, {usual:,.0f} km"
        notes.append(f"{path.name} gives no length for {unknown} of its {len(edges)} links, so they have {guess}.")
    return list(names.values()), links, notes


def _parse(path: Path) -> nx.Graph:
    """The format is told by the contents."""
    if path.stat().st_size > _MOST_BYTES:
        raise SettingError(_KEY, f"{path.name} is over the limit of {_MOST_BYTES >> 20} MiB; is it the right file?")
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        text = data.decode("latin-1")  # as GML prescribes
    text = text.strip()
    try:
        if text.startswith("<"):
            graph = nx.read_graphml(io.StringIO(text))
        elif text.startswith("{"):
            content = json.loads(text)
            graph = nx.node_link_graph(content, edges="links" if "links" in content else "edges")
        else:  # the Topology Zoo's GML has parallel links and does not say so
            text = re.sub(r"^\s*multigraph\s+\d", "", text, flags=re.MULTILINE)
            graph = nx.parse_gml(re.sub(r"\bgraph\s*\[", "graph [ multigraph 1 ", text, count=1), label="id")
    except (nx.NetworkXError, ParseError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        problem = f"{path.name} cannot be read ({type(error).__name__}: {error!s:.100})"
        raise SettingError(_KEY, f"{problem}; give a whole file of GraphML, GML or node-link JSON") from None
    return graph.to_undirected()


def _as_name(label: str) -> str:
    """`São Paulo` becomes `Sao_Paulo`, and `7` becomes `r7`. Empty if it has no Latin letter or digit."""
    plain = unicodedata.normalize("NFKD", label).encode("ascii", "ignore").decode()
    name = re.sub(r"[^A-Za-z0-9]+", "_", plain).strip("_")[:32]
    return f"r{name}" if name[:1].isdigit() else name


def _unused(name: str, taken: Collection[str]) -> str:
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate


def _length_km(path: Path, one: dict[str, Any], other: dict[str, Any], edge: dict[str, Any]) -> float | None:
    """The edge's own, or else that of the great circle between its ends."""
    if (length := _number(path, edge, ("dist", "distance"), 0, 10 * _KM_PER_S)) is not None:
        return length
    angles = []
    for node in (one, other):
        latitude = _number(path, node, ("latitude", "lat"), -90, 90)
        longitude = _number(path, node, ("longitude", "lon"), -360, 360)
        if latitude is None or longitude is None:
            return None
        angles += [math.radians(latitude), math.radians(longitude)]
    north, east, other_north, other_east = angles
    across = math.cos(north) * math.cos(other_north) * math.sin((east - other_east) / 2) ** 2
    haversine = math.sin((north - other_north) / 2) ** 2 + across
    return 2 * _EARTH_RADIUS_KM * math.asin(math.sqrt(min(haversine, 1)))


def _number(path: Path, attributes: dict[str, Any], names: tuple[str, ...], least: float, most: float) -> float | None:
    for name, value in attributes.items():
        if name.lower() in names and value is not None:
            try:
                number = float(value)
            except (TypeError, ValueError):
                number = math.nan
            if not least <= number <= most:
                problem = f'{path.name} has a {name} of "{value!s:.30}"'
                raise SettingError(_KEY, f"{problem}; write a plain number from {least:,} to {most:,}, or remove it")
            return number
    return None
