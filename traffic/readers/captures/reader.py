"""Captures to flows, through the same meter as live traffic, a few megabytes at a time."""

import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np

from notation import InputError
from traffic import flows as f
from traffic.meter import LINGER_S, Meter
from traffic.readers import source as limits
from traffic.readers.captures import frames
from traffic.readers.recording import OUTSIDE, Span, assemble
from traffic.readers.source import PCAP, PCAPNG, Source, check_limit, opened
from traffic.readers.states import from_server, tcp_state, turn_round

IDLE_S = 120.0  # longer than the live meter's, so that a connection that pauses stays one flow
BATCH = 1 << 15  # packets
_REORDER = 1 << 10  # packets held back, in case the next ones are stamped earlier
_BIG_ENDIAN = {b"\x1a\x2b\x3c\x4d": True, b"\x4d\x3c\x2b\x1a": False}
_RESOLUTION, _OFFSET = 9, 14  # options of a pcapng interface
_MAX_INTERFACES = 1024
_NO_LABELS = np.empty(0, np.int16)
# PLANNED, for the rare capture with packets over 65,535 bytes. A replay cuts them to size.
_OVERSIZED = np.dtype([(name, "u4" if name == "size" else f.PLANNED[name]) for name in f.PLANNED.names or ()])


def read_captures(
    paths: Sequence[Path], keep_packets: bool, labels: Path | None, span: Span, sifting: bool = False
) -> f.Recording:
    """`labels` has a line for each frame. `sifting` holds only the span's packets, and the flows that reach into it."""
    marks, categories = _NO_LABELS, list[str]()
    if labels:
        from traffic.readers.labels import read_packet_labels  # which needs Polars

        marks, categories = read_packet_labels(labels)
    decoder, meter = _Decoder(keep_packets and not sifting, marks), Meter(IDLE_S)
    ended: list[tuple[np.ndarray, np.ndarray]] = []  # serials, flows
    kept: list[tuple[np.ndarray, np.ndarray]] = []  # packets, their senders
    marked: list[np.ndarray] = []  # the serials and the labels of packets
    sieve = Span(span.begin - 1, span.end + 1) if sifting else Span(-np.inf, np.inf)  # the caller cuts exactly
    notes, first, latest = [], None, -np.inf
    due = flow_count = packet_count = outside = 0

    def close(end: float) -> int:
        nonlocal outside
        records = meter.close(end)
        done = records[records["ended"]]
        if sifting:
            inside = (done["last"] - first >= sieve.begin) & (done["first"] - first < sieve.end)
            done, outside = done[inside], outside + int((~inside).sum())
        ended.append(_flows(done))
        return len(records)

    for packets in _in_order(decoder, sorted(paths, key=_first_time) if len(paths) > 1 else paths):
        if packets["time"][0] < latest:
            close(np.inf)
            notes = ["The clock steps back, or files overlap in time; flows open at that point were split."]
        first = float(packets["time"][0]) if first is None else first
        serials = meter.feed(packets)
        latest, flow_count, due = packets["time"][-1], max(flow_count, int(serials.max()) + 1), due - len(packets)
        if sifting:
            inside = sieve.holds(packets["time"] - first)
            packets, serials = packets[inside], serials[inside]
        held = sum(len(part) for part, _ in ended) if sifting else flow_count
        check_limit(paths[0], "flows", limits.MAX_FLOWS, held)
        if keep_packets and len(packets):
            kept.append((_planned(packets, serials), _end(packets["src"], packets["sport"])))
            packet_count += len(packets)
            check_limit(paths[0], "packets to replay", limits.MAX_PACKETS, packet_count)
        if labels:
            marked.append(np.unique(serials << 16 | packets["attack"] - f.UNLABELLED))
        if due < 0:  # closing costs as much as there are open flows, so it waits for that many packets
            # This early a time ends only what is idle, so flows do not depend on where batches end.
            due = 8 * BATCH + 4 * close(latest - IDLE_S + LINGER_S)
    close(np.inf)
    if labels:
        decoder.check_labels(labels)
    if decoder.base[0] > limits.LAST_TIME:
        notes.append("The capture's clock reads later than the year 2200; its intervals are taken as they are.")
    held_serials = np.sort(np.concatenate([part for part, _ in ended])) if sifting else None

    def rows(wanted: np.ndarray) -> np.ndarray:
        return wanted if held_serials is None else held_serials.searchsorted(wanted)

    flows = np.empty(flow_count - outside, f.FLOW)
    while ended:
        part_serials, part = ended.pop()
        flows[rows(part_serials)] = part
    for pairs in marked:  # a flow is an attack if any of its packets is
        np.maximum.at(flows["attack"], rows(pairs >> 16), (pairs & 0xFFFF) + f.UNLABELLED)
    for packets, _ in kept:
        packets["flow"] = rows(packets["flow"])
    planned = _join(kept, flows) if kept else None
    name, skipped = "+".join(sorted(decoder.kinds)), decoder.skipped() + Counter({OUTSIDE: outside})
    origin, base = first if sifting else None, int(decoder.base[0])
    return assemble(name, flows, decoder.addresses(), categories, skipped, notes, span, origin, base, planned)


class _Decoder:
    """Reads files into packets whose addresses are numbers, the same in all the files."""

    def __init__(self, limited: bool = False, labels: np.ndarray = _NO_LABELS) -> None:
        self._labels = labels
        self.base = np.array([-1])
        self.kinds: set[str] = set()
        self._limited, self._count = limited, 0
        self._hosts = np.zeros((limits.MAX_ADDRESSES + 2 * BATCH + 1, 2), np.int64)
        self._index = np.zeros(2 << len(self._hosts).bit_length(), np.int32)
        self._outcomes = np.zeros(len(frames.CAUSES) + 1, np.int64)
        self._cut = 0
        self._links: set[int] = set()

    def addresses(self) -> list[bytes]:
        packed = self._hosts[: self._hosts[0, 0] + 1].astype(">i8").tobytes()
        prefix = frames.MAPPED.to_bytes(16)[:12]
        return [packed[at : at + 16].removeprefix(prefix) for at in range(0, len(packed), 16)]

    def skipped(self) -> Counter[str]:
        counts = dict(zip(frames.CAUSES, self._outcomes[:-1].tolist(), strict=True))
        return Counter(counts | {"cut last packet": self._cut})

    def check_labels(self, path: Path) -> None:
        count = int(self._outcomes.sum())
        if not count <= len(self._labels) <= count + self._cut:
            raise InputError(
                f"{path}: {len(self._labels):,} labels for {count:,} packets; give a line for each packet, IP or "
                "not, or a schedule with the columns name, src, dst, start and end"
            )

    def packets(self, path: Path) -> Iterator[np.ndarray]:
        with opened(path) as source:
            before, unsupported = self._count, self.skipped()["unsupported link type"]
            counted = False
            for batch in self._batches(source):
                self._count += len(batch)
                check_limit(
                    path, "addresses", limits.MAX_ADDRESSES, int(self._hosts[0, 0]), fix="split it with editcap"
                )
                if self._limited:
                    expected = source.scale(self._count - before)
                    check_limit(path, "packets to replay", limits.MAX_PACKETS, self._count, expected)
                    if expected > limits.NEAR * limits.MAX_PACKETS and not counted:
                        counted = True  # keeping that many would take gigabytes
                        for count in accumulate(map(len, _Decoder().packets(path))):
                            check_limit(path, "packets to replay", limits.MAX_PACKETS, before + count)
                yield batch
        if self._count == before and self.skipped()["unsupported link type"] > unsupported:
            raise InputError(
                f"{path}: link type {', '.join(map(str, sorted(self._links)))} is not supported; capture on "
                "Ethernet, Linux cooked (`-i any`), loopback or raw IP"
            )

    def _batches(self, source: Source) -> Iterator[np.ndarray]:
        buffer = np.empty(2 * limits.MAX_RECORD, np.uint8)
        head = source.stream.read(24)
        if len(head) < 24:
            raise InputError(f"{source.path}: the capture ends inside its header; copy the file again")
        blocks = head.startswith(PCAPNG)
        self.kinds.add("pcapng" if blocks else "pcap")
        big, ticks = PCAP.get(head[:4], (False, 0))
        link = int.from_bytes(head[20:], "big" if big else "little") & 0xFFFF  # the rest describes checksums
        interfaces = np.array([] if blocks else [(link, ticks, 0)], frames.INTERFACE_ROW)
        buffer[:24] = np.frombuffer(head, np.uint8)
        at, end = 0 if blocks else 24, 24
        tables = self.base, self._hosts, self._index, self._outcomes, self._labels
        batch, count = np.zeros(BATCH, frames.CAPTURED), 0
        while True:
            why, at, added = frames.walk(buffer[:end], at, blocks, big, interfaces, *tables, batch[count:])
            count += added
            if why == frames.DESCRIPTION:
                why, at, big, interfaces = _describe(buffer[:end], at, big, interfaces)
            if why == frames.DAMAGED:
                raise InputError(
                    f"{source.path}: the capture is damaged at byte {source.stream.tell() - end + at:,}: a "
                    f"record has an impossible time, interface or length (the limit is {limits.MAX_RECORD:,} "
                    "bytes); copy the file again, or mend it with pcapfix"
                )
            if count == BATCH:
                yield batch
                batch, count = np.zeros(BATCH, frames.CAPTURED), 0
            if why == frames.MORE:
                buffer[: end - at], at, end = buffer[at:end], 0, end - at
                if not (added := source.stream.readinto(buffer[end:].data)):
                    break
                end += added
        self._cut += end > 0
        self._links = set(interfaces["link"].tolist())
        yield from [batch[:count]] if count else []


def _describe(data: np.ndarray, at: int, big: bool, interfaces: np.ndarray) -> tuple[int, int, bool, np.ndarray]:
    """Take in a pcapng section or interface block. Returns why, where, byte order, interfaces."""
    section = data[at : at + 4].tobytes() == PCAPNG
    order = _BIG_ENDIAN.get(data[at + 8 : at + 12].tobytes()) if section else big
    mark = ">" if order else "<"
    (length,) = struct.unpack_from(f"{mark}I", data.data, at + 4)
    if order is None or not 20 <= length <= limits.MAX_RECORD or len(interfaces) > _MAX_INTERFACES:
        return frames.DAMAGED, at, big, interfaces
    if at + length > len(data):
        return frames.MORE, at, big, interfaces
    if section:
        return frames.FULL, at + length, order, interfaces[:0]
    body = data[at + 8 : at + length - 4].tobytes()
    ticks, offset, option = 10**6, 0, 8
    while option + 4 <= len(body):
        code, size = struct.unpack_from(f"{mark}HH", body, option)
        value = body[option + 4 : option + 4 + size]
        if code == _RESOLUTION and value:
            ticks = 2 ** (value[0] & 0x7F) if value[0] & 0x80 else 10 ** value[0]
        elif code == _OFFSET and len(value) == 8:
            (offset,) = struct.unpack(f"{mark}q", value)
        option += 4 + size + -size % 4
    if ticks >= 1 << 63:
        return frames.DAMAGED, at, big, interfaces
    row = np.array([(*struct.unpack_from(f"{mark}H", body), ticks, offset)], frames.INTERFACE_ROW)
    return frames.FULL, at + length, big, np.append(interfaces, row)


def _first_time(path: Path) -> float:
    decoder = _Decoder()
    return next((decoder.base[0] + batch["time"][0] for batch in decoder.packets(path)), 0.0)


def _in_order(decoder: _Decoder, paths: Sequence[Path]) -> Iterator[np.ndarray]:
    """Batches sorted by time. Cards with several queues stamp packets slightly out of order."""
    held = np.empty(0, frames.CAPTURED)
    for path in paths:
        for batch in decoder.packets(path):
            packets = np.concatenate([held.view(np.uint8), batch.view(np.uint8)]).view(frames.CAPTURED)
            if (np.diff(packets["time"]) < 0).any():
                packets = packets.take(np.argsort(packets["time"], kind="stable"))
            _share_ports(packets)
            held = packets[-_REORDER:]
            if len(packets) > _REORDER:
                yield packets[:-_REORDER]
    if len(held):
        yield held


def _share_ports(packets: np.ndarray) -> None:
    """Only a datagram's first fragment has its ports, and it need not be the first to arrive."""
    rows = np.flatnonzero(packets["datagram"])
    keys = np.array([packets[name][rows] for name in ("datagram", "proto", "src", "dst")])
    order = np.lexsort(keys)
    rows, keys = rows[order], keys[:, order]
    for step in (1, -1):  # from the nearest earlier fragment that has ports, or else from the nearest later one
        rows, keys = rows[::step], keys[:, ::step]
        has_ports = (packets["sport"][rows] | packets["dport"][rows]) != 0
        nearest = np.maximum.accumulate(np.where(has_ports, np.arange(len(rows)), 0))
        same = (keys == keys[:, nearest]).all(axis=0)
        for port in ("sport", "dport"):
            packets[port][rows[same]] = packets[port][rows[nearest[same]]]


def _flows(records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    flows = np.zeros(len(records), f.FLOW)
    for name in ("bytes_out", "bytes_back", "packets_out", "packets_back", "client", "sport", "dport"):
        flows[name] = records[name]
    flows["start"], flows["duration"] = records["first"], records["last"] - records["first"]
    flows["target"], flows["attack"] = records["server"], f.UNLABELLED
    flows["proto"] = np.where(np.isin(records["proto"], (f.TCP, f.UDP, f.ICMP)), records["proto"], f.OTHER)
    flows["state"] = tcp_state(records["flags_out"], records["flags_back"]) * (records["proto"] == f.TCP)
    turn_round(flows, ((records["flags_out"] | records["flags_back"]) & f.SYN == 0) & from_server(flows))
    return records["serial"].copy(), flows


def _end(host: np.ndarray, port: np.ndarray) -> np.ndarray:
    return host.astype(np.int64) << 16 | port


def _planned(packets: np.ndarray, serials: np.ndarray) -> np.ndarray:
    planned = np.zeros(len(packets), _OVERSIZED if packets["size"].max() > 0xFFFF else f.PLANNED)
    for name in ("time", "seq", "ack", "size", "flags"):
        planned[name] = packets[name]
    planned["flow"] = serials
    return planned


def _join(kept: list[tuple[np.ndarray, np.ndarray]], flows: np.ndarray) -> np.ndarray:
    clients = _end(flows["client"], flows["sport"])
    for packets, senders in kept:
        packets["back"] = senders != clients[packets["flow"]]
    layout = _OVERSIZED if any(packets.dtype == _OVERSIZED for packets, _ in kept) else f.PLANNED
    planned = np.concatenate([packets.astype(layout, copy=False).view(np.uint8) for packets, _ in kept]).view(layout)
    kept.clear()
    if (np.diff(planned["time"]) < 0).any():
        return planned.take(np.argsort(planned["time"], kind="stable"))
    return planned
