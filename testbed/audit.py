"""`audit`: controls that a true result survives, and a leak does not. All of it runs in simulation."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import bdtrc
from scipy.stats import rankdata
from sklearn.metrics import roc_auc_score
from sklearn.tree import DecisionTreeClassifier

from detector.interface import Detector, Episode, Peers, score_episode
from detector.settings import CATALOGUE
from notation import SettingError
from testbed import faults, scoring
from testbed.document import Document
from testbed.folder import claim, publishing, write_json
from testbed.models import FIXED_RULE, Model
from testbed.simulate import observe
from testbed.site import Route, Site, open_site
from testbed.syllabus import RUN, TRAIN, VALIDATE, packets_per_window, repertoire, training_site
from testbed.training import Lessons, prepare
from testbed.truth import Truth, find_truth
from testbed.variation import make_episode
from testbed.view import View
from testbed.workload import Attack, Burst, Dice, Workload, build, plan_run

PACKETS = 25e6  # the most that one control may take
REPEATS = 30  # of attacks, twins and crowds
CROWD, CROWD_S, MOST_CROWDS_ALERTED = 3, 45.0, 0.3
GIVEAWAY_AUC, CLOCK_AUC = 0.8, 0.62
Finding = tuple[bool, str]


@dataclass
class Trace:
    workload: Workload
    windows: np.ndarray
    truth: Truth


@dataclass
class Audit:
    site: Site
    models: Sequence[Model]

    @cached_property
    def steady(self) -> list[Route]:
        return [r for r in self.site.benign if r.stream.at is None and r.stream.length is None]

    @cached_property
    def attacked(self) -> Trace:
        """The scenario's attacks, over and over, on its steady traffic."""
        return self.trace(self.repeated([(route, True) for route in self.site.attacks], "attacks"))

    def affordable(self, seconds: float) -> float:
        return min(seconds, PACKETS / packets_per_window(self.site) * self.site.window)

    def repeated(self, events: list[tuple[Route, bool]], name: str) -> Workload:
        """The events in turn, with rests between them that are at least as long as they are."""
        dice, longest = Dice(RUN, self.site.scenario.seed), max(min(r.stream.length or 60, 300) for r, _ in events)
        period = 2 * longest + 40 * self.site.window
        count = max(int(self.affordable(REPEATS * period) / period), 4)
        starts = (np.arange(count) + dice(name).uniform(0.3, 0.5, count)) * period
        bursts = [Burst(route, (0.0, count * period), False) for route in self.steady]
        for number, start in enumerate(starts.tolist()):
            route, attack = events[number % len(events)]
            bursts.append(Burst(route, (start, min(route.stream.length or 60, 300)), attack))
        return build(self.site, bursts, 0, count * period, dice)

    def trace(self, workload: Workload) -> Trace:
        seen = observe(self.site, workload, Dice(RUN, self.site.scenario.seed))
        return Trace(workload, np.stack([window.windows for window in seen], axis=1), find_truth(self.site, workload))

    def score(self, model: Model, trace: Trace, detector: Detector | None = None) -> np.ndarray:
        placed, scores = self.site.placement[model.name], np.full(trace.windows.shape[:2], np.nan, np.float32)
        names = np.array(self.site.names)[placed].tolist()
        episode = Episode(names, self.site.circle[placed], trace.windows[placed], trace.truth.label[placed])
        scores[placed] = score_episode(detector or model.load(), episode)
        return scores

    def no_attack(self) -> list[Finding]:
        """Hours of the scenario without its attacks: each threshold keeps its budget."""
        budget = self.site.scenario.detectors.false_alerts
        quiet = replace(self.site, attacks=[], duration=self.affordable(10 / budget))
        trace, hours, findings = self.trace(plan_run(quiet)), quiet.duration / 3600, []
        for model in self.calibrated():
            alerting = (self.score(model, trace) > model.threshold).any(axis=0)
            count = scoring.count_incidents(np.flatnonzero(alerting), self.site.window)
            # The threshold is itself an estimate, so compare the two Poisson counts, as a binomial.
            spent = round(budget * 3600 * model.quiet_hours)
            chance = bdtrc(count - 1, count + spent, hours / (hours + model.quiet_hours))
            findings.append(
                (
                    chance > 0.002,
                    f"{model.name}: {count} false alerts in {hours:.1f} h, budget {budget * 3600 * hours:.1f}",
                )
            )
        return findings

    def flash_crowd(self) -> list[Finding]:
        """Each steady stream in turn triples: a detector that learnt from labels does not take that for an attack."""
        if not self.steady:
            return [(True, "there is no steady benign stream to swell")]
        surge = {"rate_per_target": None, "length": CROWD_S}
        crowds = [
            replace(r, stream=r.stream.model_copy(update=surge | {"rate": (CROWD - 1) * r.flows_per_s}))
            for r in self.steady
        ]
        trace, findings = self.trace(self.repeated([(crowd, True) for crowd in crowds], "crowds")), []
        label_free = {c.label for c in self.site.scenario.detectors.run if c.entry is CATALOGUE["autoencoder"]}
        for model in self.calibrated():
            alerted = [
                caught for caught, _ in scoring.delays(self.score(model, trace) > model.threshold, None, trace.truth)
            ]
            excused = ", as an anomaly detector should" if model.name in label_free else ""
            passed = bool(excused) or sum(alerted) <= max(MOST_CROWDS_ALERTED * len(alerted), 2)
            findings.append((passed, f"{model.name}: alerts in {sum(alerted)} of {len(alerted)} crowds{excused}"))
        return findings

    def twin(self) -> list[Finding]:
        """Half the benign flows are labelled as attacks now and then, and nothing else changes: all are at chance."""
        spans = self.attacked.truth.attacks
        benign = [Burst(route, (0.0, self.attacked.workload.duration), False) for route in self.steady]
        plain = build(self.site, benign, 0, self.attacked.workload.duration, Dice(RUN, self.site.scenario.seed, 1))
        flows, rng = plain.flows.copy(), np.random.default_rng(self.site.scenario.seed)
        for number, span in enumerate(spans, 1):
            during = (flows["start"] >= span.start) & (flows["start"] + flows["duration"] < span.end)
            flows["attack"][during & (rng.random(len(flows)) < 0.5)] = number
        trace = self.trace(replace(plain, flows=flows, attacks=[Attack("twin", "twin")] * len(spans)))
        stretch = self.trace(replace(plain, duration=min(spans[0].end, plain.duration))).windows
        same = np.array_equal(stretch, trace.windows[:, : stretch.shape[1]])
        findings = [(same, f"labels {'do not change' if same else 'CHANGE'} the features")]
        blocks = np.searchsorted(
            [span.start for span in spans], np.arange(trace.windows.shape[1]) * self.site.window + self.site.window
        )
        for model in self.models:
            scores, placed = self.score(model, trace), self.site.placement[model.name]
            # Ranks are taken host by host, and the spread between twins gives the error.
            ranks, attacked = rankdata(scores[placed], axis=1) / scores.shape[1], trace.truth.label[placed] > 0
            ranks, attacked = ranks[attacked.any(axis=1)], attacked[attacked.any(axis=1)]
            gaps = [
                ranks[inside].mean() - ranks[outside].mean()
                for block in range(1, len(spans) + 1)
                if (inside := attacked & (blocks == block)).any() and (outside := ~attacked & (blocks == block)).any()
            ]
            gap, error = (np.mean(gaps), np.std(gaps, ddof=1) / math.sqrt(len(gaps))) if len(gaps) > 1 else (0, 0)
            findings.append(
                (abs(gap) <= max(4 * error, 0.02), f"{model.name}: ROC-AUC {0.5 + gap:.3f} +- {2 * error:.3f}")
            )
        return findings

    def shuffled_peers(self) -> list[Finding]:
        """With peers' messages taken from other windows, the gain over a host alone vanishes.

        A little may stay: a detector that is used to peers can use its own packets better beside false ones
        than beside none.
        """
        talkers = [model for model in self.models if model.width]
        if not talkers:
            return [(True, "no detector uses its peers")]
        trace = self.attacked
        # The first attacked subnet stands for all, since this control scores host by host.
        rows = np.array(self.site.circles[self.site.circle[trace.truth.attacks[0].agents[0]]])[:32]
        label = trace.truth.label[rows]

        def auc(detectors: Iterable[Detector], groups: Sequence[np.ndarray]) -> float:
            episodes = [
                Episode([self.site.names[r] for r in g], 0 * g, trace.windows[g], trace.truth.label[g]) for g in groups
            ]
            return roc_auc_score(label.ravel() > 0, np.concatenate([*map(score_episode, detectors, episodes)]).ravel())

        here = [model for model in self.models if self.site.placement[model.name][rows].all()]
        alone, findings = (
            max((auc((model.load() for _ in rows), list(rows[:, None])) for model in here), default=0.5),
            [],
        )
        for model in [model for model in talkers if model in here]:
            taped = _Shuffled(model.load())
            together = auc([taped], [rows])
            shuffled = auc([taped.rewound()], [rows])
            findings.append(
                (
                    shuffled - alone <= max(0.02, (together - alone) / 4),
                    f"{model.name}: ROC-AUC {together:.3f}, shuffled {shuffled:.3f}; best alone {alone:.3f}",
                )
            )
        return findings

    def giveaways(self) -> list[Finding]:
        """No header field that is not part of an attack's shape tells the label, and neither does the clock."""
        workload, findings = self.attacked.workload, []
        flows = workload.flows
        rows = np.flatnonzero(np.isin(flows["server"], flows["server"][flows["attack"] > 0]))
        rows = rows[:: len(rows) // 200_000 + 1]
        fields = {
            "source address": workload.public,
            "source port": flows["sport"],
            "sequence number": flows["seed"],  # from which it is drawn
            "round-trip time": flows["lag"],
            "time within the window": flows["start"] % self.site.window,
        }
        for name, values in fields.items():
            findings.append(_predicts(name, values[rows], flows["attack"][rows] > 0, GIVEAWAY_AUC))
        truths = Lessons(training_site(self.site), TRAIN, lambda *_: None).truths
        attacked = np.array([(truth.label > 0).any(axis=0) for truth in truths])
        clock = np.broadcast_to(np.arange(attacked.shape[1]), attacked.shape)
        if len(truths) < 20:
            return [*findings, (True, f"the clock in training: not tested, with only {len(truths)} episodes")]
        return [*findings, _predicts("the clock in training", clock.ravel(), attacked.ravel(), CLOCK_AUC)]

    def truncation(self) -> list[Finding]:
        """Cutting the trace short leaves the earlier scores as they were: nothing reads the future."""
        whole = self.attacked
        cut = self.trace(
            replace(
                whole.workload, duration=(whole.truth.windows_of(whole.truth.attacks[0]).start + 3) * self.site.window
            )
        )
        findings = []
        for model in self.models:
            short = self.score(model, cut)
            change = np.nanmax(abs(short - self.score(model, whole)[:, : short.shape[1]]) / (1 + abs(short)))
            findings.append((change < 1e-3, f"{model.name}: scores change by at most {change:.1e}"))
        return findings

    def seeds(self) -> list[Finding]:
        """Training, calibration and the run draw different flows, even when given the same seed."""
        scenario = self.site.scenario
        same_seed = replace(
            self.site,
            scenario=scenario.model_copy(update={"seed": scenario.detectors.training.seed}),
            duration=min(self.site.duration, 600),
        )
        drawn = {
            "the run": plan_run(same_seed),
            "training": make_episode(training_site(self.site), TRAIN, 0),
            "calibration": make_episode(self.site, VALIDATE, 0),
        }
        names, findings = list(drawn), []
        for one, other in zip(names, names[1:] + names[:1], strict=True):
            shared = np.isin(drawn[one].flows["seed"], drawn[other].flows["seed"]).mean()
            findings.append((shared < 0.01, f"{one} shares {shared:.1%} of its flows' draws with {other}"))
        return findings

    def calibrated(self) -> list[Model]:
        return [model for model in self.models if model.calibration != FIXED_RULE]


CHECKS = {
    "no attack": Audit.no_attack,
    "flash crowd": Audit.flash_crowd,
    "twin": Audit.twin,
    "shuffled peers": Audit.shuffled_peers,
    "giveaways": Audit.giveaways,
    "truncation": Audit.truncation,
    "seeds": Audit.seeds,
}


def run_audit(written: Document, out: Path | None, view: View) -> tuple[Path, dict[str, Any]]:
    site = open_site(written)
    site = replace(site, timeline=faults.timeline([], site.plan))
    with claim(out, f"{site.scenario.name}-audit") as folder, written.locating():
        if site.playlist:
            raise SettingError("traffic", "an audit needs generated traffic; for a file, use `testbed inspect`")
        models, notes = prepare(site, view.progress)
        audit, checks = Audit(site if site.attacks else replace(site, attacks=repertoire(site)), models), {}
        if not audit.attacked.truth.attacks:
            raise SettingError("detectors.hosts", "no attack reaches a monitored host; monitor the hosts under attack")
        for number, (name, check) in enumerate(CHECKS.items()):
            view.progress("Auditing", number / len(CHECKS))
            findings = check(audit)
            checks[name] = {
                "passed": all(passed for passed, _ in findings),
                "findings": [text if passed else f"{text} (FAILS)" for passed, text in findings],
            }
        metrics: dict[str, Any] = {
            "scenario": site.scenario.name,
            "engine": "simulate",
            "checks": checks,
            "notes": notes,
        }
        metrics["valid"] = all(check["passed"] for check in checks.values())
        with publishing(folder) as partial:
            write_json(partial / "metrics.json", metrics)
    return folder, metrics


def _predicts(name: str, values: np.ndarray, attack: np.ndarray, limit: float) -> Finding:
    """Can a small tree, grown on the first half, tell the second half's labels from this one value?"""
    half = len(values) // 2
    if len(np.unique(attack[half:])) < 2:
        return True, f"{name}: not tested, since these hosts get no benign flows"
    column = values.astype(np.float64)[:, None] - float(values.min())
    tree = DecisionTreeClassifier(max_leaf_nodes=32, random_state=0).fit(column[:half], attack[:half])
    auc = roc_auc_score(attack[half:], tree.predict_proba(column[half:])[:, -1])
    return auc < limit, f"{name}: ROC-AUC {auc:.2f}"


class _Shuffled(Detector):
    """Records a detector's messages; once rewound, hands each host its peers' messages from random windows."""

    def __init__(self, detector: Detector) -> None:
        self._detector, self.stepwise = detector, detector.stepwise
        self._recorded: list[np.ndarray] = []
        self._tape: np.ndarray | None = None
        self._rng = np.random.default_rng(0)

    def rewound(self) -> "_Shuffled":
        self._tape = np.concatenate(self._recorded, axis=1)
        return self

    def start(self, names: Sequence[str]) -> np.ndarray:
        return self._detector.start(names)

    def share(self, windows: np.ndarray, state: np.ndarray) -> np.ndarray:
        self._recorded.append(self._detector.share(windows, state))
        return self._recorded[-1]

    def score(self, windows: np.ndarray, peers: Peers, state: np.ndarray) -> np.ndarray:
        if self._tape is None:
            return self._detector.score(windows, peers, state)
        others, scores = self._tape[:, self._rng.integers(self._tape.shape[1], size=windows.shape[1])], []
        for host in range(len(windows)):
            values, one = others.copy(), slice(host, host + 1)
            values[host] = peers.values[host]
            scores.append(
                self._detector.score(
                    windows[one], Peers(peers.names, peers.own[one], values, peers.heard[one]), state[one]
                )
            )
        return np.concatenate(scores)
