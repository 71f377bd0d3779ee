"""What a flow log or a capture holds, as `testbed inspect` reports it."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from rich.console import Console
from rich.table import Table
from rich.text import Text

from traffic.flows import BENIGN, ICMP, OTHER, TCP, UDP, UNLABELLED, Recording
from traffic.readers.columns import ColumnMap
from traffic.readers.logs import Log
from traffic.readers.recording import require_flows
from traffic.readers.source import LAST_TIME, are_captures

GIVEAWAY = 0.95  # balanced accuracy from one field alone
_SAMPLE, _FEWEST = 10_000, 10  # flows of each class that the check uses at most, and needs at least
_RANGES = 32  # into which a numeric field is cut
_SHOWN = 12  # attacks in the table


def inspect_files(paths: Sequence[Path], columns: ColumnMap | None = None) -> dict[str, Any]:
    """`start` and `end` are Unix times. What the files do not say is None."""
    sample, lacks = _Sample(), ""
    if are_captures(paths):
        from traffic.readers.captures import read_captures  # numba, which logs do without

        recording = read_captures(paths, keep_packets=False)
    else:
        log = Log(columns, watch=sample.add)
        recording, lacks = log.read(paths), log.layout.lacks
    if set(recording.skipped) != {"not IP"}:  # a file of ARP alone is sound, and has counts to show
        require_flows(paths, recording)
    flows = recording.flows
    unlabelled = int((flows["attack"] == UNLABELLED).sum())
    attacks = np.bincount(flows["attack"].clip(0), minlength=len(recording.categories) + 1)[1:].tolist()
    protocols = {"tcp": TCP, "udp": UDP, "icmp": ICMP, "other": OTHER}
    span = float((flows["start"] + flows["duration"]).max(initial=0))
    timed = "times" not in lacks and len(flows) > 0
    return {
        "format": recording.format,
        "flows": len(flows),
        "packets": int(flows["packets_out"].sum()) + int(flows["packets_back"].sum()),
        "bytes": int(flows["bytes_out"].sum(dtype=float) + flows["bytes_back"].sum(dtype=float)),
        "protocols": {name: int((flows["proto"] == number).sum()) for name, number in protocols.items()},
        "attack_flows": sum(attacks) if unlabelled < len(flows) else None,
        "unlabelled_flows": unlabelled,
        "attacks": dict(zip(recording.categories, attacks, strict=True)),
        "hosts": None if "addresses" in lacks else len(recording.addresses),
        "start": round(recording.epoch, 6) if timed else None,
        "end": round(recording.epoch + span, 6) if timed else None,
        "replayable": not lacks and len(flows) > 0,
        "skipped": recording.skipped,
        "warnings": [*sample.giveaways(), *_warnings(recording, lacks, unlabelled), *recording.notes],
    }


def _warnings(recording: Recording, lacks: str, unlabelled: int) -> list[str]:
    flows, warnings = recording.flows, []
    if lacks:
        warnings.append(f"The file has no {lacks}: it serves for per-flow learning, but cannot be replayed.")
    if 0 < unlabelled < len(flows):
        warnings.append(f"{unlabelled:,} flows have no label or a background one; they do not count as benign.")
    if empty := int(((flows["packets_out"] == 0) & (flows["packets_back"] == 0)).sum()):
        warnings.append(f"{empty:,} flows have a packet count of 0 in the file.")
    return warnings


class _Sample:
    """A uniform sample of each class's rows with all their columns, and what one column alone reveals."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        # For benign flows, then attacks: the rows that drew the lowest lots, and those lots.
        self._rows = [pl.DataFrame(), pl.DataFrame()]
        self._lots = [np.empty(0), np.empty(0)]

    def add(self, cells: pl.DataFrame, attack: np.ndarray) -> None:
        for kind, members in enumerate((attack == BENIGN, attack > BENIGN)):
            lots = np.append(self._lots[kind], self._random.random(members.sum()))
            rows = pl.concat([self._rows[kind], cells.filter(pl.Series(members))], how="diagonal")
            lowest = np.argsort(lots)[:_SAMPLE]
            self._rows[kind], self._lots[kind] = rows[lowest], lots[lowest]

    def giveaways(self) -> list[str]:
        benign, attacks = map(len, self._rows)
        if min(benign, attacks) < _FEWEST:
            return []
        rows, attack = pl.concat(self._rows, how="diagonal"), np.arange(benign + attacks) >= benign
        scores = {column.name: _accuracy(column, attack) for column in rows}
        telling = sorted((-score, name.partition("\0")[0]) for name, score in scores.items() if score >= GIVEAWAY)
        if not telling:
            return []
        named = ", ".join(f"{name or 'an unnamed column'} ({-score:.1%})" for score, name in telling[:5])
        more = f" and {len(telling) - 5} more" if len(telling) > 5 else ""
        return [
            f"One field alone gives the labels away: {named}{more}, by balanced accuracy on held-out flows. "
            "A detector that sees such a field can score well without learning anything about attacks."
        ]


def _accuracy(column: pl.Series, attack: np.ndarray) -> float:
    """Learn which values mean an attack from every other row, and try that on the rest."""
    text = column.fill_null("").str.strip_chars()
    readings = [text.rank("dense").to_numpy().astype(int)]
    numbers = text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False).to_numpy()
    if len(known := numbers[np.isfinite(numbers)]):
        edges = np.quantile(known, np.linspace(0, 1, _RANGES + 1)[1:-1], method="lower")
        readings.append(np.searchsorted(edges, numbers))
    learn, best = np.arange(len(attack)) % 2 == 0, 0.0
    for values in readings:
        benign_share, attack_share = (
            np.bincount(values[rows], minlength=values.max() + 1) / rows.sum()
            for rows in (learn & ~attack, learn & attack)
        )
        alarm = (attack_share > benign_share)[values]
        best = max(best, (alarm[~learn & attack].mean() + 1 - alarm[~learn & ~attack].mean()) / 2)
    return float(best)


def show(summary: dict[str, Any]) -> None:
    def count(value: int | None, absent: str = "") -> str:
        return absent if value is None else f"{value:,}"

    def listed(counts: dict[str, int]) -> str:
        ranked = sorted(counts.items(), key=lambda item: -item[1])
        lines = [f"{number:,} {name}" for name, number in ranked[:_SHOWN] if number]
        return "\n".join(lines + [f"and {len(ranked) - _SHOWN:,} more kinds"] * (len(ranked) > _SHOWN))

    def date(time: float | None) -> str:
        if time is None or time > LAST_TIME:
            return "no times" if time is None else f"{time:.0f} s after 1970"
        return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S} UTC"

    rows = [
        ("Format", summary["format"]),
        ("Flows", count(summary["flows"])),
        ("", listed(summary["protocols"]).replace("\n", ", ")),
        ("Packets", count(summary["packets"])),
        ("IP bytes", count(summary["bytes"])),
        ("Attack flows", count(summary["attack_flows"], "no labels")),
        ("", listed(summary["attacks"])),
        ("Hosts", count(summary["hosts"], "no addresses")),
        ("Start", date(summary["start"])),
        ("End", date(summary["end"])),
        ("Skipped", listed(summary["skipped"]) or "nothing"),
        *(("Warning", warning) for warning in summary["warnings"]),
    ]
    console = Console()
    table = Table(show_header=False, box=None, pad_edge=False)
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for name, value in rows:
        if value:  # a file's own text may hold markup or terminal codes
            printable = "".join(letter for letter in value if letter.isprintable() or letter == "\n")
            table.add_row(name, Text(printable, style="yellow" if name == "Warning" else ""))
    console.print(table, width=min(console.width, 80))
