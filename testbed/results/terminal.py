"""The results of a run in words and one table, for the terminal and the report."""

from typing import Any

from rich import box
from rich.table import Table

from notation import spoken
from testbed.system.progress import console

COLUMNS = ("detector", "caught", "time to detect", "false alerts", "precision", "recall", "F1", "ROC-AUC")
NAME_COLUMNS = ("attack", "detector", "caught", "time to detect")
_MOST_FAULTS = 6


def number(value: float | None, form: str = ".2f", unit: str = "") -> str:
    return "-" if value is None else f"{value:{form}}{unit}"


def detector_rows(detectors: dict[str, Any]) -> list[list[str]]:
    return [
        [
            name,
            f"{d['caught']} of {d['attacks']}" if d["attacks"] else "-",
            number(d["time_to_detect_s"], ".1f", " s"),
            number(d["false_alerts_per_hour"], ".1f", "/h"),
            *(number(d[key]) for key in ("precision", "recall", "f1")),
            number(d["roc_auc"], ".3f"),
        ]
        for name, d in detectors.items()
    ]


def detector_lines(detectors: dict[str, Any]) -> list[str]:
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


def caveat_lines(detectors: dict[str, Any]) -> list[str]:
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


def name_rows(detectors: dict[str, Any]) -> list[list[str]]:
    """A row for each attack's name and each detector, if there are several names."""
    names = dict.fromkeys(name for d in detectors.values() for name in d.get("per_name", ()))
    rows = [
        [name, detector, f"{own['caught']} of {own['attacks']}", number(own["time_to_detect_s"], ".1f", " s")]
        for name in names
        for detector, d in detectors.items()
        if (own := d.get("per_name", {}).get(name))
    ]
    return rows if len(names) > 1 else []


def _show_by_name(detectors: dict[str, Any]) -> None:
    if rows := name_rows(detectors):
        print_table(NAME_COLUMNS, rows)


def _loss_lines(metrics: dict[str, Any]) -> list[str]:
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


def _newcomers(name: str, figures: dict[str, Any]) -> str:
    new, old = (number(figures[key], ".3f") for key in ("roc_auc", "peers_roc_auc"))
    return (
        f"{name}: newcomers have ROC-AUC {new} from their tenth window, their peers {old} (joins: {figures['joins']})."
    )


def health_lines(metrics: dict[str, Any]) -> list[str]:
    packets, gossip = metrics["packets"], metrics["gossip"]
    expected = f" of {packets['expected']:,} expected" if packets["expected"] is not None else ""
    lines = [
        f"Packets: {packets['sent']:,} sent of {packets['planned']:,}; {packets['captured']:,} captured{expected}."
    ]
    lines += _loss_lines(metrics)
    if gossip["coverage"] is not None:
        hop, complete = (number(gossip[key]["p50"], ".2f", " ms") for key in ("hop_ms", "complete_ms"))
        cpu = (
            f"CPU share {number(gossip['cpu_share'])}"
            if metrics["engine"] == "emulate"
            else "modelled, with no CPU time"
        )
        lines.append(
            f"Gossip: {gossip['agents']} agents, coverage {gossip['coverage']:.2%}, "
            f"median hop {hop}, complete in {complete}; {cpu}."
        )
    if gossip["slowdown_to_cure"]:
        lines.append(
            f"This machine inflates those latencies; --set slowdown={gossip['slowdown_to_cure']} should cure it."
        )
    if len(metrics["faults"]) > _MOST_FAULTS:
        lines.append(f"Of {len(metrics['faults'])} faults, the first {_MOST_FAULTS}:")
    for fault in metrics["faults"][:_MOST_FAULTS]:
        recovered = (
            f"whole again {fault['recovered_after_s']:g} s after its end"
            if fault["recovered_after_s"] is not None
            else "no recovery seen"
            if fault["until_s"]
            else "it lasts to the end"
        )
        lines.append(
            f"Fault {fault['kind']} at {fault['at_s']:g} s: {fault['undecided_windows']} host-windows undecided, "
            f"{fault['datagrams_lost']} datagrams lost, coverage {number(fault['coverage'], '.1%')}; {recovered}."
        )
    if metrics["skipped"]:
        lines.append(
            "Left out of the recording: " + "; ".join(f"{n:,} {cause}" for cause, n in metrics["skipped"].items()) + "."
        )
    return lines + metrics["notes"]


def print_table(columns: tuple[str, ...] | list[str], rows: list[list[str]]) -> None:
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


def show_detectors(detectors: dict[str, Any]) -> None:
    _show_by_name(detectors)
    print_table(COLUMNS, detector_rows(detectors))
    console.print("\n".join(detector_lines(detectors)))


def show_run(metrics: dict[str, Any]) -> None:
    show_detectors(metrics["detectors"])
    console.print("\n".join(health_lines(metrics)))
    engine = f"{metrics['engine']}d"
    if metrics["valid"]:
        console.print(f"Valid {engine} run.", style="bold green")
    else:
        console.print(
            "\n".join([f"INVALID {engine} run:", *(f"- {r}" for r in metrics["invalid_reasons"])]), style="bold red"
        )


SWEEP_COLUMNS = ("detector", "caught", "time to detect", "false alerts", "against baseline", "verdict")


def _with_interval(value: float | None, interval: list[float] | None, form: str, unit: str) -> str:
    ends = [f"{end:{form}}" if end < 10_000 else "" for end in interval or []]  # two runs can bound next to nothing
    return number(value, form, unit) + (f" ({'-'.join(ends)})" if ends else "")


def describe(values: dict[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in values.items())


def sweep_rows(group: dict[str, Any]) -> list[list[str]]:
    return [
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


def show_sweep(metrics: dict[str, Any]) -> None:
    for group in metrics["groups"]:
        runs = f"{group['runs']} valid {metrics['engine']}d run{'s' * (group['runs'] != 1)}"
        console.print(f"\n{describe(group['values']) or metrics['scenario']}: {runs}", style="bold")
        if group["detectors"]:
            print_table(SWEEP_COLUMNS, sweep_rows(group))
            for line in caveat_lines(group["detectors"]):
                console.print(line)
            for name, d in group["detectors"].items():
                if new := d.get("newcomers"):
                    console.print(_newcomers(name, new))
                if suspects := [f"{host} in {runs}" for host, runs in d.get("suspected_in_runs", {}).items()]:
                    console.print(f"{name} set aside {', '.join(suspects)} of these runs.")
            attacks = dict.fromkeys(attack for d in group["detectors"].values() for attack in d["by_attack"])
            if len(attacks) > 1:
                rows = [
                    [
                        name,
                        *(number(value, ".1f") for value in (*map(d["by_attack"].get, attacks), d["geometric_mean_s"])),
                    ]
                    for name, d in group["detectors"].items()
                ]
                print_table(["seconds", *(attack[:6] for attack in attacks), "geom. mean"], rows)
    console.print("Against baseline: how many times sooner, paired by run. Brackets: 95% intervals.")
    if len({row["agents"] for row in metrics["scalability"]}) > 1:
        print_table(SCALE_COLUMNS, scale_rows(metrics["scalability"]))
        console.print("Published: from the gossip formula and DGI times of Constantinescu (2025), who ran no network.")
    for note in metrics.get("notes", ()):
        console.print(note)
    for cell in metrics["cells"]:
        if cell["status"] != "valid":
            reasons = "; ".join(cell["reasons"])
            console.print(
                f"{cell['status'].upper()} {cell['folder']} ({describe(cell['values'])}): {reasons}", style="red"
            )


SCALE_COLUMNS = (
    *("agents", "slow down", "cover", "hop ms", "complete ms", "p99 ms", "CPU share", "GAT ms"),
    *("publ. gossip ms", "publ. DGI ms"),
)


def scale_rows(rows: list[dict[str, Any]]) -> list[list[str]]:
    forms = {"agents": "d", "slowdown": "g", "coverage": ".1%", "hop_ms": ".1f", "complete_ms": ".1f"}
    forms |= {"complete_p99_ms": ".1f", "cpu_share": ".2f", "graph_ms": ".2f"}
    forms |= {"published_gossip_ms": "g", "published_dgi_ms": "g"}
    return [[number(row[key], form) for key, form in forms.items()] for row in rows]
