"""The harm that attacks do: how many honest requests were served, and how quickly."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from testbed.plan.site import Site
from testbed.plan.workload import Workload
from traffic.flows import BENIGN
from traffic.servers.requests import OUTCOMES, PENDING, SERVED, TIMED_OUT, last_piece

AROUND_S = 30.0  # how far `before` and `after` reach from an attack


@dataclass(frozen=True)
class Service:
    """A run's connections to its servers, in order of start."""

    flow: np.ndarray
    start: np.ndarray
    counted: np.ndarray  # it is an honest request, which had all its time before the run ended
    outcome: np.ndarray  # its place in OUTCOMES
    latency: np.ndarray  # seconds; NaN unless it was served

    @staticmethod
    def of(workload: Workload, results: np.ndarray, end: float) -> "Service":
        requests = workload.requests
        counted = honest_requests(workload) & (requests["gives_up"] <= end)
        outcome = np.where(counted & (results["outcome"] == PENDING), TIMED_OUT, results["outcome"])
        latency = np.where(outcome == SERVED, results["time"] - last_piece(requests), np.nan)
        return Service(requests["flow"], np.ascontiguousarray(requests["start"]), counted, outcome, latency)

    def between(self, start: float, end: float) -> np.ndarray:
        """The rows of the counted requests that began then."""
        first, last = self.start.searchsorted([start, end])
        return first + np.flatnonzero(self.counted[first:last])

    def lost(self, start: float, end: float) -> int:
        return int((self.outcome[self.between(start, end)] != SERVED).sum())

    def figures(self, rows: np.ndarray) -> dict[str, Any]:
        latency = self.latency[rows][self.outcome[rows] == SERVED]
        middle, high = (np.percentile(latency, [50, 95]) * 1e3).tolist() if len(latency) else (None, None)
        served = len(latency) / len(rows) if len(rows) else None
        return {"requests": len(rows), "served": served, "latency_ms": {"p50": middle, "p95": high}}


def honest_requests(workload: Workload) -> np.ndarray:
    """By request: it is benign, and expects an answer."""
    return (workload.flows["attack"][workload.requests["flow"]] == BENIGN) & (workload.requests["response"] > 0)


def measure_service(site: Site, workload: Workload, service: Service, detectors: dict[str, Any]) -> dict[str, Any]:
    """`detectors` is that part of metrics.json."""
    programs = {(own.key.partition(".")[2], own.start, own.end, own.end) for own in site.launches if own.attack}
    attacks = sorted([*workload.attack_times(), *programs], key=lambda attack: (attack[1], attack[0]))
    attacked, disturbed, per_attack = np.zeros(len(service.flow), bool), np.zeros(len(service.flow), bool), []
    patience = max(listener.settings.patience for listener in site.listeners)
    for name, start, end, last in attacks:
        attacked[service.between(start, end)] = True
        disturbed[service.between(start - patience, last)] = True
        earlier = max((until for _, _, until, _ in attacks if until <= start), default=0.0)
        later = min((begin for _, begin, _, _ in attacks if begin >= end and begin > start), default=np.inf)
        spans = {
            "before": (max(start - AROUND_S, earlier), start),
            "during": (start, end),
            "after": (end, min(end + AROUND_S, later)),
        }
        harm_ends = max(end, min(last, later))
        alerts = {detector: _first_alert(own, name, start, last) for detector, own in detectors.items()}
        per_attack.append(
            {"name": name, "start_s": start, "end_s": end}
            | {when: service.figures(service.between(*span)) for when, span in spans.items()}
            | {"lost": service.lost(start, harm_ends)}
            | {
                "lost_before_alert": {
                    detector: None if alert is None else service.lost(start, min(alert, harm_ends))
                    for detector, alert in alerts.items()
                }
            }
        )
    rows = np.flatnonzero(service.counted)
    failures = np.bincount(service.outcome[rows], minlength=len(OUTCOMES)).tolist()
    return service.figures(rows) | {
        "served_under_attack": service.figures(np.flatnonzero(attacked))["served"],
        "served_without_attack": service.figures(rows[~disturbed[rows]])["served"],
        "failed": dict(zip(OUTCOMES[SERVED + 1 :], failures[SERVED + 1 :], strict=True)),
        "per_attack": per_attack,
    }


def _first_alert(detector: dict[str, Any], name: str, start: float, last: float) -> float | None:
    """When it caught that attack; infinity if it missed it, and None if it was not timed on it."""
    own = [a for a in detector["per_attack"] if a["name"] == name and start - 1e-6 <= a["start_s"] <= last]
    if not own or own[0]["caught"] is None:
        return None
    return own[0]["start_s"] + own[0]["time_to_detect_s"] if own[0]["caught"] else np.inf
