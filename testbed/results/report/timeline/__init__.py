"""The timeline of a run, as the data that timeline.js draws, and the tables whose rows lead to its moments.

A *mark* is one attack, fault, alert or action on it. Every word that the browser shows of one is written here.
"""

import numpy as np
import polars as pl

from notation import spoken
from testbed.results import terminal
from testbed.results.csv_and_latex import Row, flatten
from testbed.results.report.attacks import Attack, explain_attacks
from testbed.results.report.headline import sentence
from testbed.results.report.page import Page, clock, text
from testbed.results.report.record import Record
from testbed.results.report.timeline.alerts import false_spans, list_alerts
from testbed.results.report.timeline.figure import close_up, draw_timeline
from testbed.results.report.timeline.scores import ALERTING, Scaled, pool, scale_scores
from testbed.results.report.timeline.service import Curve, add_actions, add_harm, service_curves

# The bytes of scores on a page, over all detectors: those of each host, and the highest of any host.
_HOST_SCORES, _HIGHEST_SCORES = 3_000_000, 1_000_000


def add_timeline(page: Page, record: Record, described: dict[str, Row]) -> None:
    """`described` is what `describe_attacks` gives."""
    page.section("Timeline")
    scaled, (alerts, all_alerts) = [scale_scores(detector) for detector in record.detectors], list_alerts(record)
    curves = service_curves(record)
    whole = (0, record.duration + record.scenario.gossip.deadline)
    files = {"the whole run": page.save_pdf("timeline", draw_timeline(record, scaled, curves, alerts, whole))}
    if (near := close_up(record, alerts)) and near[1] - near[0] < record.duration / 2:
        files["a close-up"] = page.save_pdf("scores", draw_timeline(record, scaled, curves, alerts, near))
    detectors = [_add_scores(page, record, number, own) for number, own in enumerate(scaled)]
    caption = "Scores are drawn where their window ends, on a scale that is compressed far from the threshold."
    if (step := max(detector["by_host"]["step"] for detector in detectors)) > 1:
        caption += f" To keep the page small, a single host's score is its highest in {step} windows."
    page.timeline(
        caption,
        files,
        {"duration": record.duration, "window": record.truth.window, "warm_up": record.scenario.warm_up}
        | {"hosts": record.hosts, "alerting": ALERTING, "detectors": detectors}
        | {"curves": [_add_curve(page, curve) for curve in curves]},
    )
    _add_attacks(page, record, described)
    add_harm(page, record)
    _add_faults(page, record)
    _add_alerts(page, record, alerts, all_alerts)
    add_actions(page, record)


def _add_scores(page: Page, record: Record, number: int, scaled: Scaled) -> Row:
    detector, rows = record.detectors[number], sum(int(each.placed.sum()) for each in record.detectors)
    return {
        "name": detector.name,
        "threshold": text(detector.threshold),
        "values": scaled.values.tolist(),
        "false": false_spans(record, detector),
        "agents": np.flatnonzero(detector.placed).tolist(),
        "by_host": _attach(page, scaled.levels[detector.placed], _HOST_SCORES // rows),
        "highest": _attach(page, scaled.levels.max(axis=0), _HIGHEST_SCORES // len(record.detectors)),
    }


def _add_curve(page: Page, curve: Curve) -> Row:
    grid = _attach(page, curve.levels, _HIGHEST_SCORES)
    return {
        "label": curve.label,
        "unit": curve.unit,
        "falls": curve.falls,
        "values": curve.values.tolist(),
        "grid": grid,
    }


def _attach(page: Page, levels: np.ndarray, most_columns: int) -> Row:
    levels, step = pool(levels, most_columns)
    return {"offset": page.attach(levels.tobytes()), "columns": levels.shape[-1], "step": step}


def _add_attacks(page: Page, record: Record, described: dict[str, Row]) -> None:
    attacks, names = explain_attacks(record), [detector.name for detector in record.detectors]
    rows, shown = [], []
    for attack in attacks:
        span, hosts = attack.span, record.name_agents(attack.span.agents)
        missed = [name in attack.findings and attack.findings[name].entry["caught"] is False for name in names]
        mark = page.mark(
            {"kind": "attack", "lane": span.name, "start": span.start, "end": span.end, "agents": span.agents}
            | {"missed": missed, "lines": _attack_lines(attack, described[span.name], hosts)}
        )
        rows += [
            {"detector": name} | finding.entry | {"hosts": hosts, "reason": finding.reason, "faults": attack.faults}
            for name, finding in attack.findings.items()
        ]
        if attack.findings:
            outcomes = [finding.outcome for finding in attack.findings.values()]
            shown.append((missed, mark, [span.name, clock(span.start), *outcomes, hosts]))
    shown.sort(key=lambda row: row[0], reverse=True)
    cells = [["attack", "start", *names, "monitored hosts"], *(row for _, _, row in shown)]
    caption = "Each attack and its time to detect, with misses first. A row leads to its moment."
    page.table("attacks", caption, rows, cells, folded=False, marks=[mark for _, mark, _ in shown])


def _attack_lines(attack: Attack, described: Row, hosts: str) -> list[tuple[str, str]]:
    span = attack.span
    what = f"{sentence(described)}. It was seen for {spoken(span.end - span.start)} at {hosts}."
    lines = [(f"{span.name} at {clock(span.start)}", what)]
    if attack.faults:
        lines.append(("Faults meanwhile", attack.faults))
    if not attack.findings:
        lines.append(("Not scored", "It began in the warm-up."))
    verbs = {True: "caught it", False: "missed it", None: "has no time for it"}
    return lines + [(f"{name} {verbs[own.entry['caught']]}", own.reason) for name, own in attack.findings.items()]


def _add_faults(page: Page, record: Record) -> None:
    faults, marks = record.metrics["faults"], []
    cells = [["fault", "start", "end", *record.metrics["detectors"]]]
    for fault, agents in zip(faults, record.fault_agents, strict=True):
        name, effects = terminal.name_fault(fault), terminal.fault_effects(fault)
        lines = [(f"Fault at {clock(fault['at_s'])}", f"{name}: {terminal.fault_evidence(fault)}."), *effects.items()]
        end = min(fault["until_s"] or record.duration, record.duration)
        mark = {"kind": "fault", "lane": name, "start": min(fault["at_s"], end), "end": end}
        marks.append(page.mark(mark | {"agents": agents, "lines": lines}))
        cells.append([name, clock(fault["at_s"]), clock(fault["until_s"]), *effects.values()])
    caption = "Each fault, and how the detectors did while it lasted."
    page.table("faults", caption, [flatten(fault) for fault in faults], cells, folded=False, marks=marks)


def _add_alerts(page: Page, record: Record, alerts: pl.DataFrame, all_alerts: int) -> None:
    numbers = {detector.name: number for number, detector in enumerate(record.detectors)}
    columns = ["time_s", "detector", "host", "verdict", "attack", "lasted_s", "score", "reason"]
    rows, marks = alerts.select(columns).to_dicts(), []
    cells = [["time", "detector", "host", "verdict", "attack", "lasted", "score", "reason"]]
    for row, (agent, window) in zip(rows, alerts.select("agent", "window").rows(), strict=True):
        time, lasted, score = clock(row["time_s"]), spoken(row["lasted_s"]), text(row["score"])
        said = f"{row['verdict']}, with a score of {score}. It lasted {lasted}."
        lines = [(f"Alert of {row['detector']} on {row['host']} at {time}", said)]
        if row["reason"]:
            lines.append(("Its reason", row["reason"]))
        mark = {"kind": "alert", "start": row["time_s"], "end": row["time_s"], "window": window, "agents": [agent]}
        mark |= {"detector": numbers[row["detector"]], "false": row["verdict"] == "false", "lines": lines}
        marks.append(page.mark(mark))
        attack, reason = text(row["attack"]), text(row["reason"])
        cells.append([time, row["detector"], row["host"], row["verdict"], attack, lasted, score, reason])
    caption = "Each alert. All the false ones within 30 s count as one false alert."
    if all_alerts > len(rows):
        caption += f" These are {len(rows):,} of {all_alerts:,}: the first of each attack, and of each 30 s."
    page.table("alerts", caption, rows, cells, marks=marks)
