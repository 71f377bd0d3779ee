"""What each attack was, and why each detector caught or missed it."""

from typing import NamedTuple

import numpy as np
import polars as pl

from notation import spoken
from testbed.metrics.detection import Scored, onsets
from testbed.plan.truth import QUIET_S, Span
from testbed.results.csv_and_latex import Row
from testbed.results.report.page import clock, text
from testbed.results.report.record import Record
from testbed.results.terminal import count, name_fault
from traffic.servers.settings import Program
from traffic.settings import Stream

_MOST_FAULTS = 3  # that are named beside one attack


class Finding(NamedTuple):
    """Of one detector on one attack."""

    entry: Row  # from the metrics' `per_attack`
    outcome: str  # in a few words
    reason: str


class Attack(NamedTuple):
    span: Span
    findings: dict[str, Finding]  # by detector; none if it began in the warm-up
    faults: str  # those that overlap it


def describe_attacks(record: Record) -> dict[str, Row]:
    """By the name of each attack that reached a monitored host: `what` it was, its `attackers` and its `targets`."""
    flows = record.flows.drop_nulls("attack").partition_by("attack", as_dict=True)
    described = {}
    for name in dict.fromkeys(attack.name for attack in record.truth.attacks):
        own, stream = flows[name,], record.scenario.attacks.get(name)
        what = _in_words(stream) if stream else count(int(own["flows"].sum()), "recorded flow")
        described[name] = {"what": what} | name_parties(record, own)
    return described


def name_parties(record: Record, flows: pl.DataFrame) -> Row:
    return {"attackers": record.name_nodes(flows["client"]), "targets": record.name_nodes(flows["target"])}


def _in_words(stream: Stream | Program) -> str:
    """Such as "60 flows a second of spoofed syn flood for 21 s"."""
    if isinstance(stream, Program):
        return f"the program `{stream.run}`"
    words = [text(stream.rate or stream.rate_per_target), "flows a second"]
    if stream.rate_per_target:
        words.append("per target")
    words.append("of spoofed" if stream.spoof else "of")
    if stream.shape != "steady":
        words.append(stream.shape)
    words.append("resampled traffic" if stream.file else stream.kind.replace("_", " "))
    if stream.length:
        words.append(f"for {spoken(stream.length)}")
    return " ".join(words)


def explain_attacks(record: Record) -> list[Attack]:
    """In order of time. Whether one was caught, and when, is what the metrics say."""
    attacks = [Attack(span, {}, _faults_during(record, span)) for span in record.truth.attacks]
    for detector in record.detectors:
        entries = record.metrics["detectors"][detector.name]["per_attack"]
        began = onsets(detector.scores, detector.threshold)
        for attack, entry in zip(attacks[len(attacks) - len(entries) :], entries, strict=True):
            attack.findings[detector.name] = Finding(entry, *_explain(record, detector, began, attack.span, entry))
    return attacks


def _faults_during(record: Record, span: Span) -> str:
    faults = [f for f in record.metrics["faults"] if f["at_s"] < span.end and span.start < (f["until_s"] or np.inf)]
    names = list(dict.fromkeys(map(name_fault, faults)))
    rest = f"; and {len(names) - _MOST_FAULTS} more" if len(names) > _MOST_FAULTS else ""
    return "; ".join(names[:_MOST_FAULTS]) + rest


def _explain(record: Record, detector: Scored, began: np.ndarray, span: Span, entry: Row) -> tuple[str, str]:
    during, agents = record.truth.windows_of(span), np.array(span.agents)
    if entry["caught"] is None:
        alerting = agents[detector.scores[agents, max(during.start - 1, 0)] > detector.threshold]
        return "counted apart", f"An earlier attack's alert was still on at {record.name_agents(alerting)}."
    if not entry["caught"]:
        cause, reason = _why_missed(record, detector, began, span)
        return f"missed: {cause}", reason
    outcome = f"{entry['time_to_detect_s']:.1f} s"
    rows, columns = np.nonzero(began[agents, during])
    if not len(rows):  # before format 4, an alert in a host's first window could count though it never stopped
        rows, columns = np.nonzero(detector.scores[agents, during] > detector.threshold)
    first = detector.decided[agents[rows], columns + during.start].argmin()
    agent, window = int(agents[rows[first]]), int(columns[first] + during.start)
    reason = f"{record.hosts[agent]} alerted after {outcome}, with a score of "
    reason += f"{text(float(detector.scores[agent, window]))} over the threshold of {text(detector.threshold)}."
    if own_words := record.reasons.get((detector.name, agent, window)):
        reason += f" Its reason: {own_words}"
    return outcome, reason


def _why_missed(record: Record, detector: Scored, began: np.ndarray, span: Span) -> tuple[str, str]:
    during, agents = record.truth.windows_of(span), np.array(span.agents)
    agents = agents[detector.placed[agents]]
    if not len(agents):
        return "runs elsewhere", "It runs on none of the attack's hosts."
    scores = detector.scores[agents, during]
    undecided = record.name_agents(agents[np.isnan(scores).any(axis=1)])
    if np.isnan(scores).all():
        return "no decision", f"No decision counted at {undecided}, where it was stopped, lying or absent."

    if stuck := record.name_agents(agents[(scores > detector.threshold).any(axis=1)]):
        cause, lines = "already alerting", [f"It was alerting at {stuck} beforehand, and no new alert began."]
    else:
        row, column = np.unravel_index(np.nanargmax(scores), scores.shape)
        when = clock(detector.decided[agents[row], during.start + column])
        highest = f"{text(float(scores[row, column]))} on {record.hosts[agents[row]]} at {when}"
        cause = "score too low"
        lines = [f"Its highest score, {highest}, did not pass the threshold of {text(detector.threshold)}."]
    if undecided:
        lines.append(f"For some or all of the time, no decision counted at {undecided}.")
    if elsewhere := record.name_agents(np.flatnonzero(began[:, during].any(axis=1))):
        lines.append(f"An alert began at {elsewhere}, which the attack did not reach.")
    rows, columns = np.nonzero(began[agents, during.stop : record.truth.windows_of(span, QUIET_S).stop])
    if len(rows):
        late = detector.decided[agents[rows], columns + during.stop].min() - span.end
        lines.append(f"An alert began {spoken(late)} after the attack had ended.")
    return cause, " ".join(lines)
