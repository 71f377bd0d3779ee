"""What a flow log or a capture holds, as `testbed inspect` reports it."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError
from rich.console import Console
from rich.table import Table
from rich.text import Text

from notation import InputError, Seconds
from traffic.flows import ICMP, OTHER, TCP, UDP, UNLABELLED, Recording
from traffic.readers import Labels, scan
from traffic.readers.columns import ColumnMap
from traffic.readers.recording import WHOLE, Span, require_flows
from traffic.readers.source import LAST_TIME, are_captures

_SHOWN = 12  # attacks in the table


def inspect_files(
    paths: Sequence[Path], columns: ColumnMap | None = None, labels: Labels | None = None, span: Span = WHOLE
) -> dict[str, Any]:
    """`start` and `end` are Unix times. What the files do not say is None."""
    if are_captures(paths):
        recording, leaks = scan(paths, columns, False, labels, span), []
    else:
        from testbed.commands.leakage import Sample  # which needs Polars, and that is slow to import

        sample = Sample()  # of the whole file, by its own labels
        recording = scan(paths, columns, False, labels, span, watch=sample.add)
        leaks = sample.leaks() if labels is None and span == WHOLE else []
    if set(recording.skipped) != {"not IP"}:  # a file of ARP alone is sound, and has counts to show
        require_flows(paths, recording)
    flows, lacks = recording.flows, recording.lacks
    unlabelled = int((flows["attack"] == UNLABELLED).sum())
    attacks = np.bincount(flows["attack"].clip(0), minlength=len(recording.categories) + 1)[1:].tolist()
    protocols = {"tcp": TCP, "udp": UDP, "icmp": ICMP, "other": OTHER}
    counts = {name: int((flows["proto"] == number).sum()) for name, number in protocols.items()}
    size = int(flows["bytes_out"].sum(dtype=float) + flows["bytes_back"].sum(dtype=float))
    last = float((flows["start"] + flows["duration"]).max(initial=0))
    timed = "times" not in lacks and len(flows) > 0
    return {
        "format": recording.format,
        "flows": len(flows),
        "packets": int(flows["packets_out"].sum()) + int(flows["packets_back"].sum()),
        "bytes": None if "protocols" in lacks else size,  # the protocol decides the size of the headers
        "protocols": {"unknown": len(flows)} if "protocols" in lacks else counts,
        "attack_flows": sum(attacks) if unlabelled < len(flows) else None,
        "unlabelled_flows": unlabelled,
        "attacks": dict(zip(recording.categories, attacks, strict=True)),
        "hosts": None if "addresses" in lacks else len(recording.addresses),
        "start": round(recording.epoch + flows["start"][0], 6) if timed else None,
        "end": round(recording.epoch + last, 6) if timed else None,
        "replayable": not lacks and len(flows) > 0,
        "skipped": recording.skipped,
        "warnings": [*leaks, *_warnings(recording, unlabelled), *recording.notes],
    }


def read_span(begin: str, end: str | None) -> Span:
    """From the command's options."""
    seconds = TypeAdapter(Seconds).validate_python
    try:
        return Span(seconds(begin), WHOLE.end if end is None else seconds(end))
    except ValidationError as invalid:
        raise InputError(f"--begin or --end: {invalid.errors()[0]['ctx']['error']}") from None


def _warnings(recording: Recording, unlabelled: int) -> list[str]:
    flows, warnings = recording.flows, []
    if lacks := recording.lacks:
        warnings.append(f"The file has no {lacks}: it serves for per-flow learning, but cannot be replayed.")
    if 0 < unlabelled < len(flows):
        warnings.append(f"{unlabelled:,} flows have no label or a background one; they do not count as benign.")
    if empty := int(((flows["packets_out"] == 0) & (flows["packets_back"] == 0)).sum()):
        warnings.append(f"{empty:,} flows have a packet count of 0 in the file.")
    return warnings


def show(summary: dict[str, Any]) -> None:
    def count(value: int | None, absent: str = "") -> str:
        return absent if value is None else f"{value:,}"

    def listed(counts: dict[str, int]) -> str:
        ranked = sorted(counts.items(), key=lambda item: -item[1])
        lines = [f"{number:,} {name}" for name, number in ranked[:_SHOWN] if number]
        if len(ranked) > _SHOWN:
            lines.append(f"and {len(ranked) - _SHOWN:,} more kinds")
        return "\n".join(lines)

    def date(time: float | None) -> str:
        if time is None or time > LAST_TIME:
            return "no times" if time is None else f"{time:.0f} s after 1970"
        return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S} UTC"

    rows = [
        ("Format", summary["format"]),
        ("Flows", count(summary["flows"])),
        ("", listed(summary["protocols"]).replace("\n", ", ")),
        ("Packets", count(summary["packets"])),
        ("IP bytes", count(summary["bytes"], "unknown without protocols")),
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
