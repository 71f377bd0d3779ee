"""Rows of a flow log to flows."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from notation import ETHERNET, InputError
from traffic import flows as f
from traffic.readers import source as limits
from traffic.readers.columns import ColumnMap
from traffic.readers.logs import access
from traffic.readers.logs.attacks import Attacks
from traffic.readers.logs.cells import (
    NOT_IP,
    UNREADABLE,
    UNSET,
    Cells,
    flag_bits,
    protocol,
    tidy,
    trim,
)
from traffic.readers.logs.formats import ACCESS_LOG, PER_SECOND, Format, from_map, keyword
from traffic.readers.logs.hosts import Hosts, host
from traffic.readers.logs.layout import JSON, Layout, plain
from traffic.readers.logs.replies import join_replies
from traffic.readers.logs.rows import blocks
from traffic.readers.recording import OUTSIDE, WHOLE, Span, assemble
from traffic.readers.source import check_limit
from traffic.readers.states import UNKNOWN, counted_state, named_state, settle_resets, tcp_state, with_acks

_FULL_FRAME, _LEAST_FRAME = 1514, 42  # bytes
_MOST = {"packets": 2**31 - 1, "bytes": 2**53}
_LONGEST = 10 * 365 * 86400  # seconds that a flow may last
_FLAG_COUNTS = {"syns": f.SYN, "acks": f.ACK, "fins": f.FIN, "resets": f.RST}
_FLAG_WAYS = ("flags_out", "flags_back")
_CIC_DAYS = [("2017-07-03", "2017-07-08"), ("2018-02-14", "2018-03-03")]  # of CIC-IDS2017 and CSE-CIC-IDS2018
_NO_FLAGS = "The file has no usable TCP flags, so its TCP flows count as midstream."

# Is shown, block by block, the file's other columns and the flows' `attack`.
Watcher = Callable[[pl.DataFrame, np.ndarray], None]


def read_logs(
    paths: Sequence[Path],
    join: bool,
    columns: ColumnMap | None,
    watch: Watcher | None,
    span: Span,
    sifting: bool = False,
) -> f.Recording:
    """With `join`, a one-way record and its reply become one flow. With `watch`, even files that could not be
    replayed are read. `sifting` takes two passes, and holds no row from outside the span."""
    if not sifting:
        return _Log(columns, watch).read(paths, join, span)
    survey = _Log(columns, watch, sieve=Span(np.inf, np.inf))
    survey.read(paths, False, WHOLE)
    sieve = Span(survey.first + span.begin - 1, survey.first + span.end + 1)  # `assemble` cuts exactly
    return _Log(columns, watch, sieve).read(paths, join, span)


class _Log:
    """Reads files of one format, and numbers their addresses and attacks as it meets them."""

    layout: Layout  # of the latest file

    def __init__(self, columns: ColumnMap | None, watch: Watcher | None, sieve: Span | None = None) -> None:
        """Rows that start outside the `sieve`, in Unix time, are dropped at once."""
        self._given, self._watch, self._sieve = from_map(columns) if columns else None, watch, sieve
        self.first = np.inf  # the earliest start that met the sieve
        self._count = 0  # flows
        self._hosts, self._attacks = Hosts(), Attacks()
        self._skipped: Counter[str] = Counter()
        self._notes: dict[str, None] = {}
        self._spelling: str | None = None  # of the file's dates
        self._unmarked_hours = False  # some file's may be those of a 12-hour clock
        self._flags: list[np.ndarray] = []  # of one-way records
        # Whether the file has a count of TCP flags over 1, and counts too low for their flow's packets.
        self._counts_many = self._counts_short = False

    def read(self, paths: Sequence[Path], join: bool, span: Span) -> f.Recording:
        store = bytearray()  # grows in place, where joining arrays would copy them all
        for path in paths:
            self._spelling, first = None, self._count
            self._counts_many = self._counts_short = False
            for block in blocks(path, self._given, self._watch is not None, sifting=self._sieve is not None):
                self._accept(path, block.layout, paths[0])
                self._skipped += block.skipped
                cells = Cells(block, self._skipped)
                if block.unended:
                    self._skip_cut_label(cells)
                store += self._convert(cells).view(np.uint8).data
                self._count = len(store) // f.FLOW.itemsize
                check_limit(path, "flows", limits.MAX_FLOWS, self._count)
                check_limit(path, "addresses", limits.MAX_ADDRESSES, len(self._hosts.numbers))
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
        addresses, named = self._hosts.addresses()
        name, notes = self.layout.format.name, [*self._notes, *named]
        origin = self.first if np.isfinite(self.first) else None
        recording = assemble(name, flows, addresses, self._attacks.names, self._skipped, notes, span, origin)
        return replace(recording, lacks=self.layout.lacks)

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
        if layout.format is ACCESS_LOG:
            self._notes[access.NOTE] = None
        if note := layout.label_note:
            self._notes[note] = None

    def _convert(self, cells: Cells) -> np.ndarray:
        hosts = self._keep_ip_flows(cells)
        self._read_amounts(cells)
        if self._sieve and "start" in cells.values and not self._unmarked_hours:  # those may be 12 hours out
            self.first = cells.values["start"].min(initial=self.first)
            cells.skip({OUTSIDE: ~self._sieve.holds(cells.values["start"])})
        values, fields = cells.values, cells.fields
        values |= {end: self._hosts.number(hosts, values[end]) for end in ("client", "target") if end in values}
        self._split_totals(values)
        flows = np.zeros(len(cells), f.FLOW)
        tcp, udp = values["proto"] == f.TCP, values["proto"] == f.UDP
        for way in ("out", "back"):
            if f"packets_{way}" in values and f"bytes_{way}" in values and "proto" in fields:
                values[f"bytes_{way}"] = _ip_bytes(cells.format, values[f"bytes_{way}"], values[f"packets_{way}"], tcp)
        values |= {port: cells.ports(port, tcp | udp) for port in ("sport", "dport") if port in fields}
        values["attack"] = cells.each(partial(self._attacks.number, cells.format), "label", "category", clean=trim)
        for name in values.keys() & f.FLOW.names:  # type: ignore[operator]
            flows[name] = values[name]
        flows["state"] = self._states(cells, flows, tcp) * tcp
        if self._watch:
            labels = [fields[field] for field in ("label", "category") if field in fields]
            self._watch(cells.table.drop(pl.selectors.by_name(labels)), flows["attack"])
        return flows

    def _skip_cut_label(self, cells: Cells) -> None:
        """A file cut inside its last cell would otherwise gain an attack named "BENI"."""
        for field, seen in self._attacks.written.items():
            if cells.fields.get(field) == self.layout.names[-1] and len(cells):
                text = tidy(cells.text(field)[0])
                cut = text not in seen and any(label.startswith(text) for label in seen)
                cells.skip({"cut last line": np.array([cut])})

    def _keep_ip_flows(self, cells: Cells) -> list[bytes | str]:
        """Returns the block's hosts. The values `client` and `target` are places in that list."""
        hosts: list[bytes | str] = []

        def place(text: str) -> int:
            if (found := host(text, cells.format.integer_addresses, cells.format.host_names)) is None:
                return UNREADABLE
            hosts.append(found)
            return len(hosts) - 1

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
            cells.values[end] = cells.each(place, field)
            nowhere |= cells.values[end] < 0
        causes = {"not IP": proto == NOT_IP, "no IP address": nowhere, "missing value": proto == UNSET}
        if self.layout.lacks or nowhere.any():
            field = "src" if "src" in cells.fields else "bytes_out"
            name = plain(cells.fields[field])
            again = cells.each(lambda text: plain(text) == name, field) == 1
            causes = {"": cells.blank(), "repeated header": again} | causes
        for end, field in ends.items():
            if len(cells) > 1 and not self._count and not np.isfinite(self.first) and (cells.values[end] < 0).all():
                wrong = (proto >= 0) & ~causes["repeated header"]
                cells.check(field, wrong, "not an IP address, nor is any below it; write them as in 192.0.2.1")
        cells.skip(causes)
        cells.check("proto", cells.values["proto"] == UNREADABLE, "not a protocol; write its name or number")
        return hosts

    def _read_amounts(self, cells: Cells) -> None:
        amounts = {
            field: cells.counts(field, _MOST[kind])
            for field in cells.fields
            if (kind := field.partition("_")[0]) in _MOST
        }
        if "duration" in cells.fields:
            ticks, unit = cells.numbers("duration"), cells.format.duration_unit
            if cells.format.whole_durations:
                cells.check_thousands("duration")
                cells.check("duration", ticks % 1 > 0, f"not in whole {unit}; give a column map with its unit")
            amounts["duration"] = ticks / PER_SECOND[unit]
            cells.check("duration", amounts["duration"] > _LONGEST, "over ten years; check the column's unit")
        if "rate" in cells.fields:
            rate, packets = cells.numbers("rate"), amounts["packets_out"] + amounts["packets_back"]
            amounts["duration"] = np.divide(packets, rate, out=amounts["duration"], where=rate > 0).round(6)
        if cells.format.unset_is_zero:
            amounts = {field: np.nan_to_num(values) for field, values in amounts.items()}
        times = [field for field in ("start", "end") if field in cells.fields]
        if times and len(cells):
            self._spelling = self._spelling or self._date_spelling(cells, times[0])
            amounts["start"] = cells.times(times[0], self._spelling)
            if times == ["end"]:
                amounts["start"] = amounts["start"] - amounts.get("duration", 0)
            elif "end" in times and "duration" not in amounts:
                amounts["duration"] = (cells.times("end", self._spelling) - amounts["start"]).round(6)
        for kind in _MOST:
            if f"{kind}_total" in amounts and f"{kind}_back" in amounts and f"{kind}_out" not in amounts:
                amounts[f"{kind}_out"] = amounts[f"{kind}_total"] - amounts[f"{kind}_back"]
                cells.check(f"{kind}_back", amounts[f"{kind}_out"] < 0, "more than the total; mend the line")
            elif f"{kind}_total" in amounts and f"{kind}_out" in amounts:
                amounts[f"{kind}_back"] = amounts[f"{kind}_total"] - amounts[f"{kind}_out"]
                cells.check(f"{kind}_out", amounts[f"{kind}_back"] < 0, "more than the total; mend the line")
        cells.values |= amounts
        backwards = amounts.get("duration", np.zeros(len(cells))) < 0
        cells.skip({"missing value": np.isnan(sum(amounts.values())), "negative duration": backwards})

    def _date_spelling(self, cells: Cells, field: str) -> str | None:
        spelling = cells.date_spelling(field)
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
            if (tcp & (states == UNKNOWN)).any():
                self._notes[f'Flows with an unknown TCP state in "{cells.fields["state"]}" count as midstream.'] = None
            states[states == UNKNOWN] = f.MIDSTREAM
            settle_resets(states, flows)
        elif "flags_out" in cells.fields:
            ways = {way: cells.each(partial(flag_bits, base=found.flags_base), way) for way in _FLAG_WAYS}
            for way, bits in ways.items():
                cells.check(way, tcp & (bits < 0), "not TCP flags; write a number, or letters as in .AP.SF")
            if found.omits_acks:
                ways["flags_out"] = with_acks(ways["flags_out"], flows)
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


def _ip_bytes(found: Format, size: np.ndarray, packets: np.ndarray, tcp: np.ndarray) -> np.ndarray:
    if found.sizes == "payload":
        return size + packets * np.where(tcp, f.TCP_HEADERS, f.OTHER_HEADERS)
    return (size - packets * ETHERNET).clip(0) if found.sizes == "frame" else size
