"""`export`: a finished run as a labelled data set, rebuilt from its folder alone."""

import re
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

import numpy as np
import polars as pl

from detector.window import FEATURES
from notation import ETHERNET, InputError
from testbed.plan.workload import Workload
from testbed.results.datasheet import write_datasheet
from testbed.results.run_folder import RunFolder
from testbed.system.output_folder import claim, publishing
from testbed.system.progress import Progress
from topology.links import SIGHTING
from topology.plan import MAC_PREFIX, Plan, dotted
from traffic.flows import FLOW, ICMP, OTHER, PLANNED, TCP, UDP
from traffic.outages import OUTAGE, Outages
from traffic.readers.logs.formats import FORMULA
from traffic.readers.states import STATES
from traffic.servers.pcap import FILE_HEADER, RECORD_HEADER, header_bytes, records

TableFormat = Literal["csv", "parquet"]
Pcap = Literal["headers", "full", "none"]
MAX_PCAP_BYTES = 4 << 30  # of each file
_CAPTURES = {"before-nat.pcap": "client", "after-nat.pcap": "server"}  # whose view of the addresses each has
_BATCH = 1 << 14  # packets written at once
_STEP_S = 1.0


def export_run(run: Path, out: Path | None, layout: TableFormat, pcap: Pcap, progress: Progress) -> Path:
    stored = RunFolder(run)
    if "window_s" not in stored.manifest:
        raise InputError(f"{run}: holds no traffic to export; give the folder of a `run`, or one cell of a sweep")
    nodes, windows = stored.table("nodes"), stored.table("windows")
    workload = _workload(stored, windows["window"].n_unique())
    flows = _as_sent(workload, progress)
    if "service" in stored.metrics or "programs" in stored.metrics:  # the schedule does not hold their packets
        pcap = "none"
    if pcap != "none" and (size := _pcap_bytes(flows, pcap)) > MAX_PCAP_BYTES:
        problem = f"each pcap would take {size / 2**30:,.1f} GiB, over the limit of {MAX_PCAP_BYTES >> 30} GiB"
        raise InputError(f"{run}: {problem}; add --pcap {'headers' if pcap == 'full' else 'none'}")
    tables = {
        "flows": _flow_table(stored, flows, workload, nodes),
        "windows": _window_table(windows, stored.manifest["window_s"]),
        "labels": _attack_table(stored, nodes),
    }
    with claim(out, f"{stored.metrics['scenario']}-export") as folder, publishing(folder) as partial:
        for name, table in tables.items():
            _write_table(table, partial / f"{name}.{layout}")
        rows = {f"{name}.{layout}": len(table) for name, table in tables.items()}
        if pcap != "none":
            rows |= dict.fromkeys(_CAPTURES, _write_pcaps(partial, workload, nodes, pcap, progress))
        write_datasheet(partial, stored, rows, tables["flows"]["label"], pcap == "full")
    return folder


def _workload(stored: RunFolder, windows: int) -> Workload:
    duration, window = stored.manifest["duration_s"], stored.manifest["window_s"]
    if windows < int(duration / window + 1e-9):  # the run was stopped early
        duration = windows * window
    script = stored.rows("script", PLANNED) if (stored.folder / "script.parquet").exists() else None
    outages = stored.rows("outages", OUTAGE) if (stored.folder / "outages.parquet").exists() else None
    table = stored.table("flows")
    public = table["public"].to_numpy(writable=True)
    forged = table["forged"].to_numpy(writable=True) if "forged" in table else np.zeros_like(public)  # an earlier run
    flows, address = stored.rows("flows", FLOW), stored.table("nodes")["address"].to_numpy()
    dialled = table["dialled"].to_numpy(writable=True) if "dialled" in table else address[flows["target"]]
    return Workload(duration, flows, script, [], np.zeros(0), public, forged, dialled, Outages(outages))


def _as_sent(workload: Workload, progress: Progress) -> np.ndarray:
    """The flows with the counts of their packets, since the run's end cuts some of them short."""
    flows = workload.flows.copy()
    packets, size = np.zeros((2, 2 * len(flows)), np.int64)  # out, then back, for each flow
    last = flows["start"].copy()
    for number, planned in enumerate(workload.packets(_STEP_S)):
        place = 2 * planned["flow"] + planned["back"]
        np.add.at(packets, place, 1)
        np.add.at(size, place, planned["size"].astype(np.int64))
        np.maximum.at(last, planned["flow"], planned["time"])
        progress("Rebuilding the flows", min((number + 1) * _STEP_S / workload.duration, 1))
    flows["duration"] = last - flows["start"]
    for side, way in enumerate(("out", "back")):
        flows[f"packets_{way}"], flows[f"bytes_{way}"] = packets[side::2], size[side::2]
    return flows


def _flow_table(stored: RunFolder, flows: np.ndarray, workload: Workload, nodes: pl.DataFrame) -> pl.DataFrame:
    def column(name: str) -> pl.Series:
        return pl.Series(np.ascontiguousarray(flows[name]))

    def spelled(addresses: np.ndarray) -> pl.Series:
        distinct, which = np.unique(addresses, return_inverse=True)
        return pl.Series([dotted(address) for address in distinct], dtype=pl.String).gather(which)

    address, names = nodes["address"].to_numpy(), nodes["name"]
    protocols = {TCP: "tcp", UDP: "udp", ICMP: "icmp", OTHER: str(OTHER)}
    states = column("state").set(column("proto") != TCP, None)
    states = states.replace_strict({number: name for name, number in STATES.items()}, return_dtype=pl.String)
    labels = pl.Series(["unlabelled", "benign", *map(_attack_label, stored.manifest["attack_numbers"])])
    table = {
        "start": column("start").round(6),
        "duration": column("duration").round(6),
        "src": spelled(np.where(workload.forged, workload.forged, address[flows["client"]])),
        "sport": column("sport"),
        "dst": spelled(workload.dialled),
        "dport": column("dport"),
        "proto": column("proto").replace_strict(protocols, return_dtype=pl.String),
        "state": states,
        **{name: column(name) for name in ("packets_out", "packets_back", "bytes_out", "bytes_back")},
        "src_after_nat": spelled(workload.public),
        "dst_after_balancer": spelled(address[flows["server"]]),
        "client": names.gather(column("client")),
        "server": names.gather(column("server")),
        "label": labels.gather(column("attack") + 1),
    }
    return pl.DataFrame(table).filter(pl.col("packets_out") + pl.col("packets_back") > 0)


def _attack_label(name: str) -> str:
    """An attack whose name would be read as another kind of label says that it is one."""
    return f"attack {name}" if re.fullmatch("benign|unlabelled|nan?|null|none|true|1", name.lower()) else name


def _window_table(windows: pl.DataFrame, window: float) -> pl.DataFrame:
    label = pl.col("label").replace_strict({-1: "unlabelled", 0: "benign", 1: "attack"}, return_dtype=pl.String)
    return windows.select("host", "window", (pl.col("window") * window).round(6).alias("start"), *FEATURES, label)


def _attack_table(stored: RunFolder, nodes: pl.DataFrame) -> pl.DataFrame:
    """A row for each attack and each monitored host that it reaches."""
    host = dict(nodes.filter(pl.col("agent") >= 0).select("agent", "name").rows())
    rows = [
        (number, _attack_label(attack["name"]), round(attack["start_s"], 6), round(attack["end_s"], 6), host[agent])
        for number, attack in enumerate(stored.manifest["attacks"], 1)
        for agent in attack["agents"]
    ]
    schema = {"attack": pl.Int64, "label": pl.String, "start": pl.Float64, "end": pl.Float64, "host": pl.String}
    return pl.DataFrame(rows, schema, orient="row")


def _write_table(table: pl.DataFrame, path: Path) -> None:
    if path.suffix == ".parquet":
        table.write_parquet(path)
    else:  # the apostrophe keeps a spreadsheet from running a label as a formula
        table.with_columns(pl.col(pl.String).str.replace(f"^({FORMULA})", "'${1}")).write_csv(path)


def _pcap_bytes(flows: np.ndarray, pcap: Pcap) -> int:
    packets = flows["packets_out"].astype(np.int64) + flows["packets_back"]
    kept = flows["bytes_out"] + flows["bytes_back"] if pcap == "full" else packets * header_bytes(flows["proto"])
    return len(FILE_HEADER) + int(kept.sum() + packets.sum() * (RECORD_HEADER.size + ETHERNET))


def _write_pcaps(folder: Path, workload: Workload, nodes: pl.DataFrame, pcap: Pcap, progress: Progress) -> int:
    """Returns how many packets each file holds."""
    plan, count = Plan(), 0
    plan.address, plan.owner = nodes["address"].to_numpy(writable=True), np.arange(len(nodes), dtype=np.int32)
    with ExitStack() as stack:
        files = {end: stack.enter_context((folder / name).open("wb")) for name, end in _CAPTURES.items()}
        for file in files.values():
            file.write(FILE_HEADER)
        for number, planned in enumerate(workload.packets(_STEP_S)):
            for first in range(0, len(planned), _BATCH):
                batch = planned[first : first + _BATCH]
                sightings = np.zeros(len(batch), SIGHTING)
                sightings["time"], sightings["row"] = batch["time"], np.arange(len(batch))
                for end, file in files.items():
                    sightings["node"] = workload.flows[end][batch["flow"]]
                    file.write(records(workload.seen(batch, sightings, plan), MAC_PREFIX, pcap == "full"))
            count += len(planned)
            progress("Writing the pcaps", min((number + 1) * _STEP_S / workload.duration, 1))
    return count
