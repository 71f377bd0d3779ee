"""Labels that are given beside a recording, by schedule or for each packet."""

import re
from bisect import bisect_left
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from ipaddress import ip_address, ip_network
from pathlib import Path

import numpy as np
import polars as pl
from pydantic import ValidationError

from notation import InputError
from traffic import flows as f
from traffic.readers import source as limits
from traffic.readers.columns import LabelRule
from traffic.readers.logs.attacks import Attacks
from traffic.readers.logs.cells import Cells, distinct_cells, protocol, tidy, trim
from traffic.readers.logs.formats import SCHEDULE
from traffic.readers.logs.layout import columns_found, plain
from traffic.readers.logs.rows import blocks, whole_lines
from traffic.readers.source import check_limit, opened

_HEADING = re.compile(r"x|y|labels?|class|target|is.+")  # above one label for each packet
_REMARK = re.compile(r"^(id)?$|comment|note|remark|descr|reference|name|label|category")  # columns that match no flows
_ROUNDING = 1e-6  # seconds


def is_schedule(path: Path) -> bool:
    with opened(path) as source:
        return columns_found(path, source.stream.read(limits.MAX_RECORD), SCHEDULE) > 1


def read_packet_labels(path: Path) -> tuple[np.ndarray, list[str]]:
    """The `attack` of each frame, from the last cell of each line; and the attacks' names."""
    attacks, parts = Attacks(), [np.empty(0, np.int16)]
    with opened(path) as source:
        for number, text in enumerate(whole_lines(source, b"")):
            lines = pl.Series(text.decode("utf-8-sig", "replace").splitlines(), dtype=pl.String)
            lines = lines.filter(lines.str.contains(r'[^\s,;"]'))
            words = lines.str.strip_chars_end(" \t,;").str.replace(r"^.*[,;\t]", "")
            if number == 0 and len(lines) and (_HEADING.fullmatch(plain(words[0])) or lines[0].startswith(",")):
                words = words[1:]
            distinct, places = distinct_cells(words, trim)
            numbers = np.array([attacks.number(SCHEDULE, word) for word in distinct], np.int64)
            if len(attacks.names) > limits.MAX_PACKET_ATTACKS:
                raise InputError(
                    f"{path}: the lines end in over {limits.MAX_PACKET_ATTACKS:,} different labels; put each "
                    "packet's label last on its line, or write a schedule (see docs/data.md)"
                )
            parts.append(numbers.astype(np.int16)[places])
    return np.concatenate(parts), attacks.names


def read_schedule(path: Path) -> list[LabelRule]:
    rules: list[LabelRule] = []
    for block in blocks(path, SCHEDULE, every_column=False):
        if lost := +block.skipped:
            raise InputError(f"{path}: a line has too few cells ({next(iter(lost))}); give it all, even if empty")
        if unknown := [name for name in block.layout.unread if not _REMARK.search(plain(name))]:
            keys = ", ".join(LabelRule.model_fields)
            raise InputError(
                f'{path}: a schedule has no column "{unknown[0][:40]}"; remove it, or name it one of {keys}'
            )
        cells = Cells(block, block.skipped)
        cells.skip({"": cells.blank()})
        columns: dict[str, list] = {field: [tidy(text) for text in cells.text(field)] for field in cells.fields}
        for field in cells.fields.keys() & {"start", "end"}:
            seconds = cells.times(field, cells.date_spelling(field))
            columns[field] = ["" if np.isnan(time) else datetime.fromtimestamp(time, UTC) for time in seconds]
        for line, *row in zip(cells.lines, *columns.values(), strict=True):
            try:
                rules.append(LabelRule(**{field: cell for field, cell in zip(columns, row, strict=True) if cell}))
            except ValidationError as invalid:
                error = invalid.errors()[0]
                where = "".join(f"{cells.fields[str(field)]}: " for field in error["loc"][:1])
                raise InputError(f"{path}:{line}: {where}{error['msg'].removeprefix('Value error, ')}") from None
        check_limit(path, "label rules", limits.MAX_LABEL_RULES, len(rules), fix="join those that share an attack")
    return rules


def apply_schedule(recording: f.Recording, rules: list[LabelRule]) -> f.Recording:
    """Flows that no rule matches are benign. Where several do, the last one counts."""
    flows, attacks, notes, unmatched = recording.flows, Attacks(), list(recording.notes), []
    if (flows["attack"] != f.UNLABELLED).any():
        notes.append("The file's own labels are replaced by the schedule.")
    flows["attack"] = f.BENIGN
    starts = np.ascontiguousarray(flows["start"])
    among = partial(_among, [(address.version, int(address)) for address in map(ip_address, recording.addresses)])
    for rule in rules:
        start = rule.start.timestamp() - recording.epoch - _ROUNDING if rule.start else -np.inf
        end = rule.end.timestamp() - recording.epoch + _ROUNDING if rule.end else np.inf
        during = flows[slice(*starts.searchsorted([start, end]))]
        client, target, sport, dport = (during[name] for name in ("client", "target", "sport", "dport"))
        matches = among(client, rule.src) & among(target, rule.dst) & _at(sport, rule.sport) & _at(dport, rule.dport)
        if rule.src and rule.dst:  # replies, and connections that the victim opens back
            matches |= (
                among(target, rule.src) & among(client, rule.dst) & _at(dport, rule.sport) & _at(sport, rule.dport)
            )
        if rule.proto:
            matches &= during["proto"] == protocol(rule.proto)
        if matches.any():
            during["attack"][matches] = attacks.number(SCHEDULE, rule.name)
        else:
            unmatched.append(rule.name)
    if unmatched:
        first = f"{np.datetime64(int(recording.epoch + starts[0]), 's')}".replace("T", " ")
        notes.append(
            f'No flow matches {len(unmatched):,} of the {len(rules):,} label rules, such as "{unmatched[0][:40]}". '
            f"The flows start at {first} UTC; check the rules' addresses and time zone."
        )
    return replace(recording, categories=attacks.names, notes=notes)


def _among(keys: list[tuple[int, int]], hosts: np.ndarray, networks: list[str] | None) -> np.ndarray:
    """A recording's addresses are in order, so a network is a range of hosts."""
    inside = np.full(len(hosts), networks is None)
    for network in map(ip_network, networks or ()):
        low, high = (
            bisect_left(keys, (network.version, int(network[0]) + past)) for past in (0, network.num_addresses)
        )
        inside |= (hosts >= low) & (hosts < high)
    return inside


def _at(ports: np.ndarray, port: int | None) -> np.ndarray | bool:
    return port is None or ports == port
