"""The results of a run in words and one table, for the terminal and the report."""

from collections.abc import Mapping, Sequence

from rich import box
from rich.table import Table

from notation import spoken
from testbed.results.csv_and_latex import Cells, Row
from testbed.results.response import response_lines
from testbed.results.service import service_lines
from testbed.system.progress import console

PUBLISHED_NOTE = "Published: from the gossip formula and DGI times of Constantinescu (2025), who ran no network."
_MOST_FAULTS = 6
_SCALE_COLUMNS = {  # key: heading, format
    "agents": ("agents", "d"),
    "slowdown": ("slow down", "g"),
    "coverage": ("cover", ".1%"),
    "hop_ms": ("hop ms", ".1f"),
    "complete_ms": ("complete ms", ".1f"),
    "complete_p99_ms": ("p99 ms", ".1f"),
    "cpu_share": ("CPU share", ".2f"),
    "graph_ms": ("GAT ms", ".2f"),
    "published_gossip_ms": ("publ. gossip ms", "g"),
    "published_dgi_ms": ("publ. DGI ms", "g"),
}


def number(value: float | None, form: str = ".2f", unit: str = "") -> str:
    return "-" if value is None else f"{value:{form}}{unit}"


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def main_cells(result: Row) -> list[str]:
    """Attacks caught, time to detect and false alerts."""
    return [
        f"{result['caught']} of {result['attacks']}" if result["attacks"] else "-",
        number(result["time_to_detect_s"], ".1f", " s"),
        number(result["false_alerts_per_hour"], ".1f", "/h"),
    ]


def detector_table(detectors: Row) -> Cells:
    rows = [
        [
            name,
            *main_cells(d),
            *(number(d[key]) for key in ("precision", "recall", "f1")),
            number(d["roc_auc"], ".3f"),
        ]
        for name, d in detectors.items()
    ]
    return [("detector", "caught", "time to detect", "false alerts", "precision", "recall", "F1", "ROC-AUC"), *rows]


def detector_lines(detectors: Row) -> list[str]:
    """What the table's figures rest on."""
    first, lines = next(iter(detectors.values())), []
    if first["attacks"] is None:
        counts = ", ".join(f"{name} {d['alerting_windows']}" for name, d in detectors.items())
        lines.append(
            f"The data has no labels, so there is no accuracy to report. Host-windows with an alert: {counts}."
        )
    elif counted := {name: d for name, d in detectors.items() if d["attack_free_hours"]}:
        hours = min(d["attack_free_hours"] for d in counted.values())
        observed = spoken(hours * 3600)
        ranges = ", ".join(
            "{} {:.1f} to {:.1f}".format(name, *d["false_alerts_interval"]) for name, d in counted.items()
        )
        lines.append(f"False alerts were counted over {observed} free of attacks; 95% intervals per hour: {ranges}.")
    else:
        lines.append("No detector ran at a time free of attacks, so false alerts could not be counted.")
    hows = dict.fromkeys(d["calibration"] for d in detectors.values() if d.get("calibrated_by") != "fixed")
    lines += [f"Thresholds come from {how}." for how in hows]
    lines += caveat_lines(detectors)
    for name, d in detectors.items():
        if suspects := [f"{host} ({share:.0%} of windows)" for host, share in d.get("suspects", {}).items()]:
            lines.append(f"{name} set aside {', '.join(suspects)}: lying, or alone under attack.")
        if new := d.get("newcomers"):
            lines.append(_newcomers(name, new))
    return lines


def caveat_lines(detectors: Row) -> list[str]:
    """For a run, or for one setting of a sweep."""
    lines = []
    if over := [
        f"{name} ({d['false_alerts_per_hour']:.1f}/h)" for name, d in detectors.items() if d.get("over_budget")
    ]:
        lines.append(f"Significantly over the budget of false alerts: {', '.join(over)}.")
    if apart := [f"{name} {d['already_alerting']}" for name, d in detectors.items() if d.get("already_alerting")]:
        lines.append(
            f"Attacks counted apart, with no time, as an earlier one's alert was still on: {', '.join(apart)}."
        )
    return lines


def _show_by_name(detectors: Row) -> None:
    """A row for each attack's name and each detector, if there are several names."""
    names = dict.fromkeys(name for d in detectors.values() for name in d.get("per_name", ()))
    rows = [
        [name, detector, f"{own['caught']} of {own['attacks']}", number(own["time_to_detect_s"], ".1f", " s")]
        for name in names
        for detector, d in detectors.items()
        if (own := d.get("per_name", {}).get(name))
    ]
    if len(names) > 1:
        print_table([("attack", "detector", "caught", "time to detect"), *rows])


def _loss_lines(metrics: Row) -> list[str]:
    packets, lines = metrics["packets"], []
    for traffic, causes in packets.get("lost", {}).items():
        if counts := [f"{count:,} ({cause.replace('_', ' ')})" for cause, count in causes.items() if count]:
            lines.append(f"{traffic.capitalize()} packets lost on the links: {', '.join(counts)}.")
    if lines and metrics["engine"] == "emulate":
        lines.append("Those losses are from a simulated pass of the same packets, since no packet carries its label.")
        if drops := metrics["health"].get("relay_drops"):
            lines.append(
                f"The real links lost {drops['lost']:,} frames, and {drops['full_queue']:,} more to full queues."
            )
    if packets.get("withheld"):
        lines.append(f"{packets['withheld']:,} packets were not sent, as their flow's two ends were cut off.")
    return lines


def _newcomers(name: str, figures: Row) -> str:
    new, old = (number(figures[key], ".3f") for key in ("roc_auc", "peers_roc_auc"))
    return (
        f"{name}: newcomers have ROC-AUC {new} from their tenth window, their peers {old} (joins: {figures['joins']})."
    )


def name_fault(fault: Row) -> str:
    """Such as "poison on web7, web8 (mode loud)"."""
    if "where" not in fault:  # before format 4
        return fault["kind"]
    return f"{fault['kind']} on {fault['where']}" + (f" ({fault['how']})" if fault["how"] else "")


def fault_evidence(fault: Row) -> str:
    if fault["recovered_after_s"] is not None:
        recovered = f"whole again {fault['recovered_after_s']:g} s after its end"
    else:
        recovered = "no recovery seen" if fault["until_s"] else "it lasts to the end"
    return (
        f"{fault['undecided_windows']} host-windows undecided, {fault['datagrams_lost']} datagrams lost, "
        f"coverage {number(fault['coverage'], '.1%')}; {recovered}"
    )


def fault_effects(fault: Row) -> dict[str, str]:
    """By detector: how it did while the fault lasted."""
    effects = {}
    for name, own in fault["detectors"].items():
        effects[name] = f"caught {own['caught']} of {own['attacks']}" if own["attacks"] else "met no attack"
        if own["false_alerts"] is not None:
            effects[name] += f" and raised {count(own['false_alerts'], 'false alert')}"
    return effects


def fault_summary(fault: Row) -> str:
    return "; ".join(f"{name} {effect}" for name, effect in fault_effects(fault).items())


def _organisation_lines(figures: Row) -> list[str]:
    lines = []
    for scope in ("within", "between"):
        if (coverage := figures[scope]["coverage"]) is None:
            lines.append(f"No messages are exchanged {scope} organisations.")
        else:
            complete = number(figures[scope]["complete_ms"]["p50"], ".2f", " ms")
            lines.append(f"{scope.capitalize()} organisations: coverage {coverage:.2%}, complete in {complete}.")
    if (false := figures["false_reports"])["sent"] or false["dropped"]:
        senders = "".join(f", {dropped:,} from {name}" for name, dropped in false["dropped_from"].items())
        lines.append(f"False reports: {false['sent']:,} sent and {false['dropped']:,} dropped{senders}.")
    return lines


def health_lines(metrics: Row) -> list[str]:
    packets, gossip = metrics["packets"], metrics["gossip"]
    expected = f" of {packets['expected']:,} expected" if packets["expected"] is not None else ""
    lines = [
        f"Packets: {packets['sent']:,} sent of {packets['planned']:,}; {packets['captured']:,} captured{expected}."
    ]
    lines = service_lines(metrics) + response_lines(metrics) + lines + _loss_lines(metrics)
    if gossip["coverage"] is not None:
        hop, complete = (number(gossip[key]["p50"], ".2f", " ms") for key in ("hop_ms", "complete_ms"))
        cpu = (
            f"CPU share {number(gossip['cpu_share'])}"
            if metrics["engine"] == "emulate"
            else "modelled, with no CPU time"
        )
        groups = f" in {count(gossip['peer_groups'], 'peer group')}" if "peer_groups" in gossip else ""  # from format 4
        lines.append(
            f"Gossip: {gossip['agents']} agents{groups}, coverage {gossip['coverage']:.2%}, "
            f"median hop {hop}, complete in {complete}; {cpu}."
        )
    if "organisations" in gossip:
        lines += _organisation_lines(gossip["organisations"])
    if gossip["slowdown_to_cure"] and "service" not in metrics and "programs" not in metrics:
        lines.append(
            f"This machine inflates those latencies; --set slowdown={gossip['slowdown_to_cure']} should cure it."
        )
    if len(metrics["faults"]) > _MOST_FAULTS:
        lines.append(f"Of {len(metrics['faults'])} faults, the first {_MOST_FAULTS}:")
    for fault in metrics["faults"][:_MOST_FAULTS]:
        lines.append(f"Fault {name_fault(fault)} at {fault['at_s']:g} s: {fault_evidence(fault)}.")
        if "detectors" in fault:  # not before format 4
            lines[-1] += f" Meanwhile {fault_summary(fault)}."
    if metrics["skipped"]:
        lines.append(
            "Left out of the recording: " + "; ".join(f"{n:,} {cause}" for cause, n in metrics["skipped"].items()) + "."
        )
    return lines + metrics["notes"]


def print_table(cells: Cells) -> None:
    columns, *rows = cells
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=0, show_edge=False)
    for place, name in enumerate(columns):
        width = max([*map(len, name.split()), *(len(row[place]) for row in rows)])
        table.add_column(
            name,
            justify="right" if place else "left",
            overflow="fold",
            max_width=width + 1,
            min_width=min(width + 1, 9),
        )
    for row in rows:
        table.add_row(*row)
    console.print("", table, "")


def print_rows(title: str, rows: Sequence[Row], columns: Mapping[str, str], digits: int = 3) -> None:
    """`columns` maps a row's keys to their headings."""

    def cell(value: str | float | None) -> str:
        return value if isinstance(value, str) else number(value, "," if isinstance(value, int) else f".{digits}f")

    console.print(title, style="bold")
    print_table([[*columns.values()], *([cell(row.get(key)) for key in columns] for row in rows)])


def show_detectors(detectors: Row) -> None:
    _show_by_name(detectors)
    print_table(detector_table(detectors))
    console.print("\n".join(detector_lines(detectors)))


def show_run(metrics: Row) -> None:
    show_detectors(metrics["detectors"])
    console.print("\n".join(health_lines(metrics)))
    engine = f"{metrics['engine']}d"
    if metrics["valid"]:
        console.print(f"Valid {engine} run.", style="bold green")
    else:
        console.print(
            "\n".join([f"INVALID {engine} run:", *(f"- {r}" for r in metrics["invalid_reasons"])]), style="bold red"
        )


def _with_interval(value: float | None, interval: list[float] | None, form: str, unit: str) -> str:
    ends = [f"{end:{form}}" if end < 10_000 else "" for end in interval or []]  # two runs can bound next to nothing
    return number(value, form, unit) + (f" ({'-'.join(ends)})" if ends else "")


def describe(values: Row) -> str:
    return ", ".join(f"{key}={value}" for key, value in values.items())


def sweep_table(group: Row) -> Cells:
    rows = [
        [
            name,
            f"{d['caught']}/{d['attacks']}",
            _with_interval(d["time_to_detect_s"], d["time_to_detect_interval"], ".1f", " s"),
            _with_interval(d["false_alerts_per_hour"], d["false_alerts_interval"], ".1f", "/h"),
            _with_interval(d["sooner"], d["sooner_interval"], ".2f", "x"),
            d["verdict"],
        ]
        for name, d in group["detectors"].items()
    ]
    return [("detector", "caught", "time to detect", "false alerts", "against baseline", "verdict"), *rows]


def scale_table(rows: list[Row]) -> Cells:
    cells = [[number(row[key], form) for key, (_, form) in _SCALE_COLUMNS.items()] for row in rows]
    return [[heading for heading, _ in _SCALE_COLUMNS.values()], *cells]


def _show_group(group: Row) -> None:
    detectors = group["detectors"]
    print_table(sweep_table(group))
    for line in caveat_lines(detectors):
        console.print(line)
    for name, d in detectors.items():
        if new := d.get("newcomers"):
            console.print(_newcomers(name, new))
        if suspects := [f"{host} in {runs}" for host, runs in d.get("suspected_in_runs", {}).items()]:
            console.print(f"{name} set aside {', '.join(suspects)} of these runs.")
    attacks = dict.fromkeys(attack for d in detectors.values() for attack in d["by_attack"])
    if len(attacks) > 1:
        times = {name: [*map(d["by_attack"].get, attacks), d["geometric_mean_s"]] for name, d in detectors.items()}
        rows = [[name, *(number(time, ".1f") for time in own)] for name, own in times.items()]
        print_table([["seconds", *(attack[:6] for attack in attacks), "geom. mean"], *rows])


def show_sweep(metrics: Row) -> None:
    for group in metrics["groups"]:
        runs = count(group["runs"], f"valid {metrics['engine']}d run")
        console.print(f"\n{describe(group['values']) or metrics['scenario']}: {runs}", style="bold")
        if group["detectors"]:
            _show_group(group)
    console.print("Against baseline: how many times sooner, paired by run. Brackets: 95% intervals.")
    if len({row["agents"] for row in metrics["scalability"]}) > 1:
        print_table(scale_table(metrics["scalability"]))
        console.print(PUBLISHED_NOTE)
    for note in metrics.get("notes", ()):
        console.print(note)
    for cell in metrics["cells"]:
        if cell["status"] != "valid":
            which = f"{cell['folder']} ({describe(cell['values'])})"
            console.print(f"{cell['status'].upper()} {which}: {'; '.join(cell['reasons'])}", style="red")
