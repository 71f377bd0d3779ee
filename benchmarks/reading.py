"""Reading speed against pandas and NFStream, on generated files: `python -m benchmarks pcap unsw`.

Each timing runs in a process of its own, after a warm-up on a small file, so that the times leave out
imports and compilation and the memory is that reader's alone. The median of `repeats` counts.
"""

import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.figures import costs
from traffic.flows import ACK, FIN, PSH, SYN
from traffic.readers import read
from traffic.readers.logs.formats import UNSW_NAMES

Reader = Callable[[Path], tuple[int, int]]  # returns the flows and packets that it found


def unsw(rows: int = 2_500_000, repeats: int = 3, sample: Path | None = None) -> dict[str, Any]:
    """A file made by repeating `sample`, or 20,000 invented rows of about the real ones' length."""
    text = sample.read_bytes() if sample else _unsw_rows(20_000)
    copies = max(rows // text.count(b"\n"), 1)

    def write(path: Path, small: bool) -> None:
        with path.open("wb") as file:
            file.writelines([text] * (1 if small else copies))

    count = copies * text.count(b"\n")
    what = f"{count:,} raw UNSW-NB15 rows to flows, against pandas on only the columns needed"
    return _compare(what, write, _with_pandas, repeats)


def pcap(megabytes: int = 1000, repeats: int = 3) -> dict[str, Any]:
    def write(path: Path, small: bool) -> None:
        write_capture(path, (1 if small else megabytes) * 10**6)

    what = f"a {megabytes:,} MB capture to flows, against NFStream without dissection or statistics"
    return _compare(what, write, _with_nfstream, repeats)


def _compare(what: str, write: Callable[[Path, bool], None], peer: Reader, repeats: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small"), Path(folder, "large")
        write(small, True)
        write(large, False)
        results = []
        for reader in (_with_ours, peer) * repeats:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results.append(process.submit(_measure, reader, small, large).result())
    (ours, memory, found), (theirs, _, expected) = (sorted(results[side::2])[repeats // 2] for side in (0, 1))
    if found != expected:
        raise AssertionError(f"flows and packets differ: {found} here, {expected} from the peer")
    return costs(ours, theirs, "s", what) | {"peak_mib": memory, "flows": found[0], "packets": found[1]}


def _measure(reader: Reader, small: Path, large: Path) -> tuple[float, int, tuple[int, int]]:
    reader(small)
    start = time.perf_counter()
    found = reader(large)
    seconds = time.perf_counter() - start
    # getrusage would report the parent's peak where that is higher.
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return seconds, int(peak) // 1024, found


def _with_ours(path: Path) -> tuple[int, int]:
    flows = read([path]).flows
    return len(flows), int(flows["packets_out"].sum() + flows["packets_back"].sum())


def _with_pandas(path: Path) -> tuple[int, int]:
    """The same cleaning, written for speed: text is read as categories and cleaned once for each value."""
    import pandas as pd  # type: ignore[import-untyped]

    text = ["srcip", "sport", "dstip", "dsport", "proto", "state", "attack_cat"]
    numbers = ["dur", "sbytes", "dbytes", "spkts", "dpkts", "stime", "label"]
    rows = pd.read_csv(path, names=UNSW_NAMES, usecols=text + numbers, dtype=dict.fromkeys(text, "category"))
    rows = rows[rows["proto"] != "arp"].sort_values("stime", kind="stable")
    rows["stime"] -= rows["stime"].min()
    for port in ("sport", "dsport"):
        rows[port] = rows[port].map(lambda cell: 0 if cell == "-" else int(cell, 0)).astype("int64")
    hosts = rows["srcip"].cat.categories.union(rows["dstip"].cat.categories)
    for end in ("srcip", "dstip"):
        rows[end] = rows[end].cat.set_categories(hosts).cat.codes
    rows["proto"] = rows["proto"].map(lambda name: {"icmp": 1, "tcp": 6, "udp": 17}.get(name, 253))
    rows["state"] = rows["state"].map(lambda name: {"CON": 1, "RST": 2, "REQ": 3}.get(name, 0))
    names = rows["attack_cat"].map(lambda name: name.strip().replace("Backdoors", "Backdoor"), "ignore")
    rows["attack_cat"] = pd.factorize(names)[0] + 1
    return len(rows), int(rows["spkts"].sum() + rows["dpkts"].sum())


def _with_nfstream(path: Path) -> tuple[int, int]:
    from nfstream import NFStreamer  # type: ignore[import-untyped]

    flows = NFStreamer(str(path), n_dissections=0, decode_tunnels=False, accounting_mode=1)
    packets = [flow.bidirectional_packets for flow in flows]
    return len(packets), sum(packets)


def _unsw_rows(count: int) -> bytes:
    random = np.random.default_rng(0)
    lines = []
    for row in range(count):
        attack = random.random() < 0.08
        kind = random.choice(["tcp,FIN", "udp,CON", "arp,INT"], p=[0.76, 0.235, 0.005])
        source, target, out, back, a, b = random.integers(1, [10, 20, 80, 80, 1 << 32, 1 << 32])
        sport, dport = random.integers(1024, 1 << 16), random.choice([53, 80, int(random.integers(1 << 16))])
        x, start = random.random(10), 1_400_000_000 + row // 25 - random.integers(3)
        lines.append(
            f"198.18.0.{source},{sport},198.19.126.{target},{dport},{kind},{x[0]:.6f},{out * 90},"
            f"{back * 700},31,29,7,14,-,{x[1] * 1e6:.4f},{x[2] * 1e6:.4f},{out},{back},255,255,{a},{b},"
            f"90,700,0,0,{x[3] * 99:.6f},{x[4] * 99:.6f},{start},{start + 1},{x[5]:.6f},{x[6]:.6f},"
            f"{x[7]:.6f},{x[8]:.6f},{x[9]:.6f},0,0,0,0,0,4,5,2,1,1,1,1,{' Fuzzers,1' if attack else ',0'}\n"
        )
    return "".join(lines).encode()


def write_capture(path: Path, size: int) -> None:
    """Rounds of 1,000 interleaved TCP connections, each of 20 packets that average 500 bytes."""
    talk = [(0, SYN, 0), (1, SYN | ACK, 0), (0, ACK, 0), (0, PSH | ACK, 200)]
    talk += [(1, ACK, 1460), (0, ACK, 0)] * 6 + [(1, PSH | ACK, 100), (0, FIN | ACK, 0), (1, FIN | ACK, 0)]
    talk += [(0, ACK, 0)]
    with path.open("wb") as file:
        file.write(np.array([0xA1B2C3D4, 0x00040002, 0, 0, 65535, 1], "<u4").tobytes())
        number = np.arange(1000)
        while file.tell() < size:
            ends: list[tuple[Any, Any]] = [
                (0xC6120000 + number % 5000, 1024 + number // 5000),
                (0xC6130000 + number % 50, 80),
            ]
            for step, (back, flags, payload) in enumerate(talk):
                (source, sport), (target, dport) = ends[back], ends[1 - back]
                micros = (number[0] * len(talk) + step * 1000 + number % 1000) * 50
                header = [1_400_000_000 + micros // 10**6, micros % 10**6, 54 + payload, 54 + payload]
                words = [0x45000028 + payload, 0, 0x40060000, source, target, sport << 16 | dport, 0, 1]
                words += [0x5000FFFF | flags << 16, 0]
                records = np.zeros((1000, 70 + payload), np.uint8)
                records[:, :16] = np.stack(np.broadcast_arrays(*header), 1).astype("<u4").view(np.uint8)
                records[:, 28] = 0x08  # Ethernet's type for IPv4
                records[:, 30:70] = np.stack(np.broadcast_arrays(*words), 1).astype(">u4").view(np.uint8)
                file.write(records.data)
            number += 1000
