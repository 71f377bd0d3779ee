"""Controls: traffic and messages on which a sound detector must show no skill."""

import math
from dataclasses import replace

import numpy as np
from scipy.special import bdtrc
from scipy.stats import rankdata
from sklearn.metrics import roc_auc_score

from detector.interface import Detector, Episode, Peers, score_episode
from testbed.commands.audit.subject import Audit, Finding, MessageLog
from testbed.engine.models import FEWEST_ALERTS
from testbed.metrics import detection
from testbed.plan.seeds import Purpose, RandomStreams
from testbed.plan.truth import Span
from testbed.plan.workload import Attack, Burst, build, plan_run
from traffic.flows import BENIGN

CROWD, CROWD_S, MOST_CROWDS_ALERTED = 3, 45.0, 0.3


def no_attack(audit: Audit) -> list[Finding]:
    """Hours of the scenario without its attacks: each threshold keeps its budget."""
    budget = audit.site.scenario.detectors.false_alerts
    quiet = replace(audit.site, attacks=[], duration=audit.affordable(10 / budget))
    observed, findings = audit.observe(plan_run(quiet)), []
    if not (hours := observed.truth.seconds(observed.truth.quiet()) / 3600):
        return [(True, "not tested, since no time in the recording's scored part is known to be free of attacks")]
    for model in audit.calibrated():
        alerting = (audit.score(model, observed) > model.threshold).any(axis=0) & observed.truth.quiet()
        count = detection.count_incidents(np.flatnonzero(alerting), audit.site.window)
        # The threshold is itself an estimate, so compare the two Poisson counts, as a binomial.
        calibrated_s = model.calibration.seconds
        spent = max(round(budget * calibrated_s), FEWEST_ALERTS)
        chance = bdtrc(count - 1, count + spent, hours / (hours + calibrated_s / 3600))
        findings.append(
            (
                chance > 0.002,
                f"{model.name}: {count} false alerts in {hours:.1f} h, budget {budget * 3600 * hours:.1f}",
            )
        )
    return findings


def flash_crowd(audit: Audit) -> list[Finding]:
    """Each steady stream in turn triples: a detector that learnt from labels does not take that for an attack."""
    if not audit.steady:
        return [(True, "there is no steady benign stream to swell")]
    surge = {"rate_per_target": None, "length": CROWD_S}
    crowds = [
        replace(r, settings=r.settings.model_copy(update=surge | {"rate": (CROWD - 1) * r.flows_per_s}))
        for r in audit.steady
    ]
    observed, findings = audit.observe(audit.repeated([(crowd, True) for crowd in crowds], "crowds")), []
    label_free = {c.label for c in audit.site.scenario.detectors.run if c.entry and c.entry.anomaly}
    for model in audit.calibrated():
        alerted = [
            d.caught is not False
            for d in detection.delays(audit.score(model, observed), model.threshold, observed.truth)
        ]
        excused = ", as an anomaly detector should" if model.name in label_free else ""
        passed = bool(excused) or sum(alerted) <= max(MOST_CROWDS_ALERTED * len(alerted), 2)
        findings.append((passed, f"{model.name}: alerts in {sum(alerted)} of {len(alerted)} crowds{excused}"))
    return findings


def twin(audit: Audit) -> list[Finding]:
    """Half the benign flows are labelled as attacks now and then, and nothing else changes: all are at chance."""
    spans, duration = audit.attacked.truth.attacks, audit.attacked.workload.duration
    if audit.site.source.finite:  # at other times than the recorded attacks, whose flows lose their labels here
        spans = [Span("twin", duration * (n + 0.3) / 12, duration * (n + 0.7) / 12, []) for n in range(12)]
    benign = [Burst(stream, (0.0, duration), False) for stream in audit.steady]
    plain = build(audit.site, benign, duration, RandomStreams(Purpose.RUN, audit.site.scenario.seed, 1))
    flows, rng = plain.flows.copy(), np.random.default_rng(audit.site.scenario.seed)
    flows["attack"] = BENIGN
    for number, span in enumerate(spans, 1):
        during = (flows["start"] >= span.start) & (flows["start"] + flows["duration"] < span.end)
        flows["attack"][during & (rng.random(len(flows)) < 0.5)] = number
    observed = audit.observe(replace(plain, flows=flows, attacks=[Attack("twin", "twin")] * len(spans)))
    stretch = audit.observe(replace(plain, duration=min(spans[0].end, plain.duration)))
    same = np.array_equal(stretch.windows, observed.windows[:, : stretch.windows.shape[1]])
    same &= np.array_equal(stretch.classed, observed.classed[: len(stretch.classed)])
    findings = [(same, f"labels {'do not change' if same else 'CHANGE'} the features")]
    blocks = np.searchsorted(
        [span.start for span in spans], np.arange(observed.windows.shape[1]) * audit.site.window + audit.site.window
    )
    for model in audit.models:
        scores, placed = audit.score(model, observed), audit.site.placed(model.name)
        # Ranks are taken host by host, and the spread between twins gives the error.
        ranks, attacked = rankdata(scores[placed], axis=1) / scores.shape[1], observed.truth.label[placed] > 0
        ranks, attacked = ranks[attacked.any(axis=1)], attacked[attacked.any(axis=1)]
        gaps = [
            ranks[inside].mean() - ranks[outside].mean()
            for block in range(1, len(spans) + 1)
            if (inside := attacked & (blocks == block)).any() and (outside := ~attacked & (blocks == block)).any()
        ]
        gap, error = (np.mean(gaps), np.std(gaps, ddof=1) / math.sqrt(len(gaps))) if len(gaps) > 1 else (0, 0)
        findings.append((abs(gap) <= max(4 * error, 0.02), f"{model.name}: ROC-AUC {0.5 + gap:.3f} +- {2 * error:.3f}"))
    return findings


def shuffled_peers(audit: Audit) -> list[Finding]:
    """With peers' messages taken from other windows, the gain over a host alone vanishes.

    A little may stay: a detector that is used to peers can use its own packets better beside false ones
    than beside none.
    """
    talkers = [model for model in audit.models if model.width or model.shares_bytes]
    if not talkers:
        return [(True, "no detector uses its peers")]
    observed = audit.attacked
    # The first attacked subnet stands for all, since this control scores host by host.
    rows = np.array(audit.site.peer_groups[audit.site.peer_group[observed.truth.attacks[0].agents[0]]])[:32]
    episode = audit.episode(observed, rows)

    def auc(detector: Detector, grouped: Episode) -> float:
        return roc_auc_score(grouped.label.ravel() > 0, score_episode(detector, grouped).ravel())

    here = [model for model in audit.models if audit.site.placed(model.name)[rows].all()]
    alone = max((auc(model.load(), replace(episode, peer_group=rows)) for model in here), default=0.5)
    findings = []
    for model in [model for model in talkers if model in here]:
        logged = MessageLog(model.load())
        together = auc(logged, episode)
        shuffled = auc(_Shuffled(model.load(), logged.messages()), episode)
        findings.append(
            (
                shuffled - alone <= max(0.02, (together - alone) / 4),
                f"{model.name}: ROC-AUC {together:.3f}, shuffled {shuffled:.3f}; best alone {alone:.3f}",
            )
        )
    return findings


class _Shuffled(MessageLog):
    """Hands each host its peers' messages from random windows of an earlier tape."""

    def __init__(self, detector: Detector, messages: np.ndarray) -> None:
        super().__init__(detector)
        self._messages, self._rng = messages, np.random.default_rng(0)

    def score(self, windows: np.ndarray, peers: Peers, state: np.ndarray) -> np.ndarray:
        others, scores = self._messages[:, self._rng.integers(self._messages.shape[1], size=windows.shape[1])], []
        for host in range(len(windows)):
            values, one = others.copy(), slice(host, host + 1)
            values[host] = peers.values[host]
            heard = replace(peers, own=peers.own[one], values=values, heard=peers.heard[one])
            scores.append(self.detector.score(windows[one], heard, state[one]))
        return np.concatenate(scores)
