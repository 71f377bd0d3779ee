"""A run's alerts: when each began, how long it lasted, and whether it was right."""

import numpy as np
import polars as pl

from testbed.metrics.detection import INCIDENT_S, Scored
from testbed.results.report.record import Record

_MOST_ALERTS = 10_000  # on a page
_VERDICTS = ("false", "stayed on until false", "true", "near an attack", "not scored")


def list_alerts(record: Record) -> tuple[pl.DataFrame, int]:
    """In order of time, and how many there are in all. Of too many, it keeps the first of each attack or incident."""
    attack_at = np.full(record.truth.label.shape, -1, np.int32)
    for number, span in enumerate(record.truth.attacks):
        attack_at[span.agents, record.truth.windows_of(span)] = number
    alerts = pl.concat([_alerts_of(record, detector, attack_at) for detector in record.detectors])
    incident = pl.when(pl.col("attack") < 0).then(pl.col("time_s") // INCIDENT_S)
    rank = pl.col("time_s").rank("ordinal").over("detector", "attack", incident)
    kept = alerts.sort(rank, maintain_order=True).head(_MOST_ALERTS).sort("time_s", maintain_order=True)
    names = dict(enumerate(span.name for span in record.truth.attacks))
    keys = kept.select("detector", "agent", "window").rows()
    return kept.with_columns(
        host=pl.Series(record.hosts).gather(kept["agent"]),
        attack=pl.Series(map(names.get, kept["attack"]), dtype=pl.String),
        reason=pl.Series(map(record.reasons.get, keys), dtype=pl.String),
    ), len(alerts)


def false_spans(record: Record, detector: Scored) -> list[list[float]]:
    """From when to when some host alerts in attack-free time."""
    false = (detector.scores > detector.threshold).any(axis=0) & record.scorer.truth.quiet()
    return (np.flatnonzero(np.diff(false, prepend=False, append=False)).reshape(-1, 2) * record.truth.window).tolist()


def _alerts_of(record: Record, detector: Scored, attack_at: np.ndarray) -> pl.DataFrame:
    truth = record.scorer.truth
    changes = np.diff(detector.scores > detector.threshold, axis=1, prepend=False, append=False)
    agents, windows = np.nonzero(changes)
    agent, first, stop = agents[::2], windows[::2], windows[1::2]
    quiet, attack = truth.quiet(), attack_at[agent, first]
    quiet_before = np.concatenate([[0], quiet.cumsum()])
    known = truth.label[agent, first] >= 0
    cases = [quiet[first], quiet_before[stop] > quiet_before[first], known & (attack >= 0)]
    cases += [known & ~truth.clear()[first], np.ones(len(agent), bool)]
    return pl.DataFrame(
        {
            "time_s": detector.decided[agent, first],
            "detector": pl.repeat(detector.name, len(agent), eager=True),
            "agent": agent,
            "window": first,
            "verdict": pl.Series(_VERDICTS).gather(np.argmax(cases, axis=0)),
            "attack": attack,
            "lasted_s": (stop - first) * truth.window,
            "score": detector.scores[agent, first].astype(float),
        }
    )
