"""Rows of a flow log to flows."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from notation import ETHERNET, InputError
from traffic import flows as f
from traffic.readers import source as limits
from traffic.readers.cells import (
    NOT_IP,
    UNREADABLE,
    UNSET,
    Cells,
    flag_bits,
    packed_address,
    protocol,
    tidy,
    trim,
)
from traffic.readers.columns import ColumnMap
from traffic.readers.formats import PER_SECOND, Format, from_map, keyword
from traffic.readers.layout import JSON, Layout, plain
from traffic.readers.recording import assemble
from traffic.readers.replies import join_replies
from traffic.readers.rows import blocks
from traffic.readers.source import check_limit
from traffic.readers.states import UNKNOWN, counted_state, named_state, settle_resets, tcp_state

_FULL_FRAME, _LEAST_FRAME = 1514, 42  # bytes
_MOST = {"packets": 2**31 - 1, "bytes": 2**53}
_LONGEST = 10 * 365 * 86400  # seconds that a flow may last
_FLAG_COUNTS = {"syns": f.SYN, "acks": f.ACK, "fins": f.FIN, "resets": f.RST}
_FLAG_WAYS = ("flags_out", "flags_back")
_CIC_DAYS = [("2017-07-03", "2017-07-08"), ("2018-02-14", "2018-03-03")]  # of CIC-IDS2017 and CSE-CIC-IDS2018
_NO_FLAGS = "The file has no usable TCP flags, so its TCP flows count as midstream."

# Is shown, block by block, the file's other columns and the flows' `attack`.
Watcher = Callable[[pl.DataFrame, np.ndarray], None]


class Log:
    """Reads files of one format, and numbers their addresses and attacks as it meets them."""

    layout: Layout  # of the latest file

    def __init__(self, columns: ColumnMap | None, watch: Watcher | None = None) -> None:
        """With `watch`, files are read for counting, even those that could not be replayed."""
        self._given, self._watch = from_map(columns) if columns else None, watch
        self._count = 0  # flows
        self._hosts: dict[bytes, int] = {}
        self._categories: dict[str, tuple[int, str]] = {}  # by name in lower case: number, first spelling
        self._labels: dict[str, set[str]] = {"label": set(), "category": set()}  # as they were written
        self._skipped: Counter[str] = Counter()
        self._notes: dict[str, None] = {}
        self._spelling: str | None = None  # of the file's dates
        self._unmarked_hours = False  # some file's may be those of a 12-hour clock
        self._flags: list[np.ndarray] = []  # of one-way records
        # Whether the file has a count of TCP flags over 1, and counts too low for their flow's packets.
        self._counts_many = self._counts_short = False

    def read(self, paths: Sequence[Path], join: bool = False) -> f.Recording:
        """With `join`, a one-way record and its reply become one flow."""
        store = bytearray()  # grows in place, where joining arrays would copy them all
        for path in paths:
            self._spelling, first = None, self._count
            self._counts_many = self._counts_short = False
            for block in blocks(path, self._given, every_column=self._watch is not None):
                self._accept(path, block.layout, paths[0])
                self._skipped += block.skipped
                cells = Cells(block, self._skipped)
                if block.unended:
                    self._skip_cut_label(cells)
                store += self._convert(cells).view(np.uint8).data
                self._count = len(store) // f.FLOW.itemsize
                check_limit(path, "flows", limits.MAX_FLOWS, self._count)
                check_limit(path, "addresses", limits.MAX_ADDRESSES, len(self._hosts))
            self._judge_flag_counts(np.frombuffer(store, f.FLOW)[first:])
        flows = np.frombuffer(store, f.FLOW)
        if self._unmarked_hours:
            self._find_afternoons(flows["start"], paths[0])
        if self.layout.format.one_way and join and len(flows):
            flows = join_replies(flows, np.concatenate(self._flags))
            if joined := self._count - len(flows):
                self._notes[f"{joined:,} one-way records were joined to the records that they answer."] = None
        elif self.layout.format.one_way:
            self._notes["Each record covers one direction; a replay joins a connection's two into one flow."] = None
        categories = [name for _, name in self._categories.values()]
        addresses = list(self._hosts) or [bytes(4)]  # flows without addresses all name host 0
        return assemble(self.layout.format.name, flows, addresses, categories, self._skipped, list(self._notes))

    def _accept(self, path: Path, layout: Layout, first: Path) -> None:
        name = layout.format.name
        if layout.lacks and not self._watch:
            raise InputError(
                f"{path}: this {name} file has no {layout.lacks}, so its flows cannot be replayed; it serves "
                "for per-flow learning only. For replay, use the data set's raw flows or its captures"
            )
        earlier = getattr(self, "layout", layout)
        if (earlier.format.name, earlier.lacks) != (name, layout.lacks):
            raise InputError(f"{path} ({name}) is laid out unlike {first}; give files of one format")
        self.layout = layout
        if unread := ", ".join(f'"{name[:40]}"' for name in layout.unread_labels[:5]):
            self._notes[f"No labels were read. If {unread} holds them, name it as `label` in a column map."] = None

    def _convert(self, cells: Cells) -> np.ndarray:
        self._keep_ip_flows(cells)
        self._read_amounts(cells)
        values, fields = cells.values, cells.fields
        self._split_totals(values)
        flows = np.zeros(len(cells), f.FLOW)
        tcp, udp = values["proto"] == f.TCP, values["proto"] == f.UDP
        for way in ("out", "back"):
            if f"packets_{way}" in values and f"bytes_{way}" in values and "proto" in fields:
                values[f"bytes_{way}"] = _ip_bytes(cells.format, values[f"bytes_{way}"], values[f"packets_{way}"], tcp)
        values |= {port: cells.ports(port, tcp | udp) for port in ("sport", "dport") if port in fields}
        values["attack"] = cells.each(partial(self._attack, cells.format), "label", "category", clean=trim)
        for name in values.keys() & f.FLOW.names:  # type: ignore[operator]
            flows[name] = values[name]
        flows["state"] = self._states(cells, flows, tcp) * tcp
        if cells.format.vague_resets:
            settle_resets(flows)
        if self._watch:
            labels = [fields[field] for field in ("label", "category") if field in fields]
            self._watch(cells.table.drop(pl.selectors.by_name(labels)), flows["attack"])
        return flows

    def _skip_cut_label(self, cells: Cells) -> None:
        """A file cut inside its last cell would otherwise gain an attack named "BENI"."""
        for field, seen in self._labels.items():
            if cells.fields.get(field) == self.layout.names[-1] and len(cells):
                text = tidy(cells.text(field)[0])
                cut = text not in seen and any(label.startswith(text) for label in seen)
                cells.skip({"cut last line": np.array([cut])})

    def _keep_ip_flows(self, cells: Cells) -> None:
        if "event" in cells.fields:
            events = cells.format.events
            cells.skip({"not a flow event": cells.each(lambda text: keyword(text) in events, "event") == 0})
        if self.layout.separator == JSON and "state" in cells.fields:  # Zeek's other logs have no such key
            cells.skip({"not a flow event": cells.text("state").is_null().to_numpy()})
        proto = cells.each(protocol, "proto") if "proto" in cells.fields else np.full(len(cells), f.OTHER)
        if self.layout.lacks:  # every row is a sample to learn from, whatever its protocol
            proto[proto < 0] = f.OTHER
        cells.values["proto"] = proto
        nowhere = np.zeros(len(cells), bool)
        ends = {end: field for end, field in (("client", "src"), ("target", "dst")) if field in cells.fields}
        for end, field in ends.items():
            cells.values[end] = cells.each(lambda text: self._host(cells.format, text), field)
            nowhere |= cells.values[end] < 0
        causes = {"not IP": proto == NOT_IP, "no IP address": nowhere, "missing value": proto == UNSET}
        if self.layout.lacks or nowhere.any():
            field = "src" if "src" in cells.fields else "bytes_out"
            name = plain(cells.fields[field])
            again = cells.each(lambda text: plain(text) == name, field) == 1
            causes = {"": cells.blank(), "repeated header": again} | causes
        for end, field in ends.items():
            if len(cells) > 1 and not self._count and (cells.values[end] < 0).all():
                wrong = (proto >= 0) & ~causes["repeated header"]
                cells.check(field, wrong, "not an IP address, nor is any below it; write them as in 192.0.2.1")
        cells.skip(causes)

    def _host(self, found: Format, text: str) -> int:
        address = packed_address(text, found.integer_addresses)
        return self._hosts.setdefault(address, len(self._hosts)) if address else UNREADABLE

    def _read_amounts(self, cells: Cells) -> None:
        amounts = {
            field: cells.counts(field, _MOST[kind])
            for field in cells.fields
            if (kind := field.partition("_")[0]) in _MOST
        }
        if "duration" in cells.fields:
            ticks, unit = cells.numbers("duration"), cells.format.duration_unit
            if cells.format.whole_durations:
                cells.check("duration", ticks % 1 > 0, f"not in whole {unit}; give a column map with its unit")
            amounts["duration"] = ticks / PER_SECOND[unit]
            cells.check("duration", amounts["duration"] > _LONGEST, "over ten years; check the column's unit")
        if "rate" in cells.fields:
            rate, packets = cells.numbers("rate"), amounts["packets_out"] + amounts["packets_back"]
            amounts["duration"] = np.divide(packets, rate, out=amounts["duration"], where=rate > 0).round(6)
        if cells.format.unset_is_zero:
            amounts = {field: np.nan_to_num(values) for field, values in amounts.items()}
        if "start" in cells.fields and len(cells):
            self._spelling = self._spelling or self._date_spelling(cells)
            amounts["start"] = cells.times("start", self._spelling)
            if "end" in cells.fields and "duration" not in amounts:
                amounts["duration"] = (cells.times("end", self._spelling) - amounts["start"]).round(6)
        for kind in _MOST:
            if f"{kind}_total" in amounts and f"{kind}_out" in amounts:
                amounts[f"{kind}_back"] = amounts[f"{kind}_total"] - amounts[f"{kind}_out"]
                cells.check(f"{kind}_out", amounts[f"{kind}_back"] < 0, "more than the total; mend the line")
        cells.values |= amounts
        backwards = amounts.get("duration", np.zeros(len(cells))) < 0
        cells.skip({"missing value": np.isnan(sum(amounts.values())), "negative duration": backwards})

    def _date_spelling(self, cells: Cells) -> str | None:
        spelling = cells.date_spelling("start")
        if spelling and cells.format.day_first and spelling.startswith(("%d/", "%d-%m")):
            self._notes[f"Dates were read with the day first, as {cells.format.name} writes them."] = None
            self._unmarked_hours |= cells.format.twelve_hours and spelling.endswith(("%M", "%S%.f"))
        if spelling and "%S" not in spelling and not cells.format.time_format:
            self._notes["Times have no seconds, so the order of flows within a minute is unknown."] = None
        return spelling

    def _find_afternoons(self, starts: np.ndarray, path: Path) -> None:
        """CIC-IDS2017 runs from 8 to 5 on a 12-hour clock. As written, each afternoon would precede its morning."""
        hours = starts % 86400 // 3600
        used = set(np.unique(hours).tolist())
        if not used or not used <= set(range(1, 13)):
            return
        day = np.datetime64(int(starts.max()), "s")
        by_day = max(used) >= 8 or any(np.datetime64(first) <= day < np.datetime64(end) for first, end in _CIC_DAYS)
        if by_day and min(used) < 7 and 7 not in used:
            starts[hours < 7] += 12 * 3600
            self._notes["The clock has 12 hours and no AM or PM; hours before 7 were read as afternoon."] = None
        elif {1, 12} <= used:
            raise InputError(
                f"{path}: the times are ambiguous: the hours run from 1 to 12 with no AM or PM, and no night shows "
                "where the day begins; add AM and PM, or write a 24-hour clock as in 2018-12-01 13:17:11"
            )
        else:
            self._notes["The clock may have 12 hours, but has no AM or PM; hours were read as written."] = None

    def _split_totals(self, values: dict[str, np.ndarray]) -> None:
        """Half of the packets each way, or as near to that as the frames' sizes allow."""
        if "packets_out" in values:
            return
        total, out, back = values["packets_total"], values["bytes_out"], values["bytes_back"]
        least = np.maximum(np.ceil(out / _FULL_FRAME), total - back // _LEAST_FRAME)
        most = np.minimum(out // _LEAST_FRAME, total - np.ceil(back / _FULL_FRAME))
        share = np.ceil(total / 2).clip(least, most).clip(1, total - 1).clip(0)
        values["packets_out"] = np.select([back == 0, out == 0], [total, 0], share)
        values["packets_back"] = total - values["packets_out"]
        self._notes["The file counts both directions' packets together; their split is an estimate."] = None

    def _states(self, cells: Cells, flows: np.ndarray, tcp: np.ndarray) -> np.ndarray:
        found, flags = cells.format, np.zeros(len(flows), np.uint8)
        if "state" in cells.fields:
            states = cells.each(partial(named_state, found.states), "state")
            if (unknown := tcp & (states == UNKNOWN)).any():
                self._notes[f'Flows with an unknown TCP state in "{cells.fields["state"]}" count as midstream.'] = None
                states[unknown] = f.MIDSTREAM
        elif "flags_out" in cells.fields:
            ways = {way: cells.each(partial(flag_bits, base=found.flags_base), way) for way in _FLAG_WAYS}
            for way, bits in ways.items():
                cells.check(way, tcp & (bits < 0), "not TCP flags; write a number, or letters as in .AP.SF")
            states, flags = tcp_state(*ways.values()), (ways["flags_out"] * tcp).astype(np.uint8)
        elif _FLAG_COUNTS.keys() <= cells.fields.keys():
            counts = {bit: np.nan_to_num(cells.numbers(field)) for field, bit in _FLAG_COUNTS.items()}
            self._counts_many |= any((count > 1).any() for count in counts.values())
            self._counts_short |= (tcp & (sum(counts.values()) < flows["packets_out"] + flows["packets_back"])).any()
            states = counted_state(flows, counts)
        else:
            states = np.full(len(flows), f.MIDSTREAM)
            if tcp.any():
                self._notes[_NO_FLAGS] = None
        if found.one_way:
            self._flags.append(flags)
        return states

    def _judge_flag_counts(self, flows: np.ndarray) -> None:
        """Early CICFlowMeter versions count only a flow's first packet, and under the wrong flags' names."""
        if self._counts_short and not self._counts_many:
            flows["state"][flows["proto"] == f.TCP] = f.MIDSTREAM
            self._notes[_NO_FLAGS] = None

    def _attack(self, found: Format, label: str, category: str) -> int:
        if not tidy(label) and keyword(label) in found.benign:  # such as "none", which elsewhere is no value
            return f.BENIGN
        label, category = tidy(label), tidy(category)
        self._labels["label"].add(label)
        self._labels["category"].add(category)
        label, category = found.relabel(label, category)
        word = keyword(label or category)
        if word in found.benign:
            return f.BENIGN
        if not word or word in found.unlabelled:
            return f.UNLABELLED
        name = category or ("attack" if word in ("1", "true") else label)
        return self._categories.setdefault(name.lower(), (len(self._categories) + 1, name))[0]


def _ip_bytes(found: Format, size: np.ndarray, packets: np.ndarray, tcp: np.ndarray) -> np.ndarray:
    if found.sizes == "payload":
        return size + packets * np.where(tcp, f.TCP_HEADERS, f.OTHER_HEADERS)
    return (size - packets * ETHERNET).clip(0) if found.sizes == "frame" else size
