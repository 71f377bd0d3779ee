"""The page that goes with an exported data set: what it holds, how it was made, and whom to credit."""

from collections.abc import Mapping
from pathlib import Path

import polars as pl

from testbed.results.run_folder import RunFolder
from testbed.system.output_folder import sha256
from traffic.readers.logs.formats import FORMATS

_MOST_LABELS = 30
_CONTENTS = """\
Times are seconds from the run's start; the pcaps count them from 1970. Sizes are IP bytes. Addresses are the
testbed's own.

- `flows`: each flow as it was sent, cut off at the run's end. `src` and `dst` are what its client sees;
  `src_after_nat` and `dst_after_balancer`, what its server sees. A spoofed flow has its forged address in `src`,
  and its true sender in `client`. `testbed inspect` reads this file.
- `windows`: the features that each monitored host measured, and the label by which it was scored. They are
  empty where its detector was stopped.
- `labels`: each attack's first and last packet, once for each monitored host that it reached.

Labels come from the schedule, never from a detector. `unlabelled` does not mean benign. In CSV, text that a
spreadsheet would run as a formula has an apostrophe before it."""
_CAPTURES = """\
The pcaps are **rebuilt from the run's schedule, not captured**. Both hold every packet at the time it was due
to be sent: no link delay, loss, gossip or ARP. `before-nat.pcap` has the clients' view of the addresses, and
`after-nat.pcap` the servers', past any NAT and balancer. Ports are the same in both, so a packet's flow and
label follow from its addresses, ports and time. MAC addresses are derived from IP addresses."""
_REAL = """\
This run had servers or programs, whose packets its schedule does not hold, so there are no pcaps here. `flows` has
the flows to servers **as they were planned**, and none of a program's.
The scenario's `pcaps` saves the real packets."""


def write_datasheet(folder: Path, stored: RunFolder, rows: Mapping[str, int], labels: pl.Series, full: bool) -> None:
    manifest, metrics = stored.manifest, stored.metrics
    counts = labels.value_counts().sort("count", "label", descending=[True, False]).rows()
    lines = [
        f"# Data set from the scenario {_literal(metrics['scenario'])}",
        "",
        f"One {manifest['engine']}d run of {manifest['duration_s']:g} s in windows of {manifest['window_s']:g} s, "
        f"with seed {manifest['seeds']['run']}, by testbed {manifest['versions']['testbed']}.",
        *(f"- **The run is invalid:** {reason}" for reason in metrics["invalid_reasons"]),
        "\n| File | Rows or packets | Bytes | SHA-256 |\n|---|---|---|---|",
        *(f"| {n} | {count:,} | {(folder / n).stat().st_size:,} | {sha256(folder / n)} |" for n, count in rows.items()),
        "\n| Label | Flows |\n|---|---|",
        *(f"| {_literal(label)} | {count:,} |" for label, count in counts[:_MOST_LABELS]),
        *([f"| {len(counts) - _MOST_LABELS:,} more | |"] if len(counts) > _MOST_LABELS else []),
        f"\n{_CONTENTS}",
    ]
    if any(name.endswith(".pcap") for name in rows):
        payloads = "Payloads are zeros." if full else "Frames are cut after their headers, and keep their true length."
        lines.append(f"\n{_CAPTURES} {payloads}")
    if "service" in metrics or "programs" in metrics:
        lines.append(f"\n{_REAL}")
    lines.append("\n## Source\n")
    if not manifest["data"]:
        lines.append("All traffic is generated. Attacks are shapes (flags, sizes, timing), and hold no exploit.")
    else:
        credit = next((entry.credit for entry in FORMATS if entry.name == manifest["data"][0]["format"]), "")
        lines += [
            "This derives from the files below. Their labels are their publishers', and their terms apply here "
            "too: credit them, and check those terms before passing this on. Host names may be their real "
            f"addresses. {credit}".rstrip(),
            "\n| File | Format | Bytes | SHA-256 |\n|---|---|---|---|",
            *(f"| {_literal(d['name'])} | {d['format']} | {d['bytes']:,} | {d['sha256']} |" for d in manifest["data"]),
        ]
    notes = [f"Left out of the source: {count:,} {cause}." for cause, count in metrics["skipped"].items()]
    if notes := notes + metrics["notes"]:
        lines += ["\n## Notes of the run\n", *(f"- {note}" for note in notes)]
    (folder / "README.md").write_text("\n".join(lines) + "\n", "utf-8")


def _literal(text: str) -> str:
    """Users' text, so that Markdown shows it and does not obey it."""
    return "`" + "".join(c if c.isprintable() and c not in "`|" else " " for c in text) + "`"
