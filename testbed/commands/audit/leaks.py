"""Leak checks: ways in which labels, the future or the run's own traffic could reach a detector."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from sklearn.metrics import roc_auc_score
from sklearn.tree import DecisionTreeClassifier

from testbed.commands.audit.subject import Audit, Finding
from testbed.plan.seeds import Purpose
from testbed.plan.site import Site
from testbed.plan.workload import Workload, plan_run
from testbed.training.data_set import DataSet
from testbed.training.episodes import make_episode
from testbed.training.sizing import training_attacks, training_site
from traffic.kinds import built_in

GIVEAWAY_AUC, CLOCK_AUC = 0.8, 0.62
_SIZES_AND_TIMING = "bytes_out", "bytes_back", "packets_out", "packets_back", "duration"
_VARIATIONS = 4  # training episodes whose flows are checked


def giveaways(audit: Audit) -> list[Finding]:
    """No header field that is not part of an attack's shape tells the label, in a run or in the variations that
    detectors learn from. Neither does the clock."""
    taught = training_site(audit.site)
    variations = [make_episode(taught, Purpose.TRAIN, number) for number in range(_VARIATIONS)]
    findings = _header_fields("", [audit.attacked.workload], audit.site.window)
    findings += [*_header_fields(" in training", variations, audit.site.window), _ports(taught, variations)]
    truths = DataSet(taught, Purpose.TRAIN, lambda *_: None).truths
    if len(truths) < 20:
        return [*findings, (True, f"the clock in training: not tested, with only {len(truths)} episodes")]
    attacked = np.array([(truth.label > 0).any(axis=0) for truth in truths])
    clock = np.broadcast_to(np.arange(attacked.shape[1]), attacked.shape)
    return [*findings, _predicts("the clock in training", clock.ravel(), attacked.ravel(), CLOCK_AUC)]


def _header_fields(where: str, workloads: Sequence[Workload], window: float) -> list[Finding]:
    flows, public = (np.concatenate(parts) for parts in zip(*((w.flows, w.public) for w in workloads), strict=True))
    rows = np.flatnonzero(np.isin(flows["server"], flows["server"][flows["attack"] > 0]))
    rows = rows[:: len(rows) // 200_000 + 1]
    fields = {
        "source address": public,
        "source port": flows["sport"],
        "sequence number": flows["seed"],  # from which it is drawn
        "round-trip time": flows["lag"],
        "time within the window": flows["start"] % window,
    }
    attack = flows["attack"][rows] > 0
    return [_predicts(name + where, values[rows], attack, GIVEAWAY_AUC) for name, values in fields.items()]


def _ports(site: Site, variations: Sequence[Workload]) -> Finding:
    """A variation of an attack goes to a port that the attack itself goes to."""
    ports = {
        stream.name: site.ports(stream, attack=True)[stream.targets]
        for stream in training_attacks(site)
        if not stream.sessions
    }
    strays = set()
    for workload in variations:
        for number, attack in enumerate(workload.attacks, 1):
            if not attack.recorded and (usual := ports.get(f"attacks.{attack.name}", np.zeros(1))).all():
                strays |= set(np.setdiff1d(workload.flows["dport"][workload.flows["attack"] == number], usual).tolist())
    return (
        not strays,
        f"ports that attacks use only in training: {', '.join(map(str, sorted(strays))) or 'none'}",
    )


def _predicts(name: str, values: np.ndarray, attack: np.ndarray, limit: float) -> Finding:
    """Can a small tree, grown on the first half, tell the second half's labels from this one value?"""
    half = len(values) // 2
    if len(np.unique(attack[half:])) < 2:
        return True, f"{name}: not tested, since these hosts get no benign flows"
    column = values.astype(np.float64)[:, None] - float(values.min())
    tree = DecisionTreeClassifier(max_leaf_nodes=32, random_state=0).fit(column[:half], attack[:half])
    auc = roc_auc_score(attack[half:], tree.predict_proba(column[half:])[:, -1])
    return auc < limit, f"{name}: ROC-AUC {auc:.2f}"


def injected_flows(audit: Audit) -> list[Finding]:
    """How generated attacks differ from the recorded flows beside them. An attack's kind is meant to differ. A
    benign kind, or a resampled one, is meant not to, and a detector that catches it has learnt only that."""
    site, workload, findings = audit.site, audit.attacked.workload, []
    if not site.attacks or not (site.source.finite or any(stream.sessions for stream in site.benign)):
        return [(True, "no attack is injected into recorded traffic")]
    flows, names = workload.flows, np.array(["", *("" if a.recorded else a.name for a in workload.attacks)])
    for stream in site.attacks:
        name = stream.name.partition(".")[2]
        injected = names[flows["attack"].clip(0)] == name
        beside = (flows["attack"] <= 0) & np.isin(flows["server"], flows["server"][injected])
        if not beside.any():
            findings.append((True, f"{name}: not tested, since its hosts get no benign flows"))
            continue
        rows = np.random.default_rng(0).permutation(np.flatnonzero(injected | beside))[:200_000]
        tests = [_predicts(column, flows[column][rows], injected[rows], GIVEAWAY_AUC) for column in _SIZES_AND_TIMING]
        differences = [text for alike, text in tests if not alike]
        looks_benign = stream.sessions or stream.settings.kind in built_in().kinds.keys() - built_in().attacks
        if differences:
            text = f"{name}: its sizes and timing differ from the recording's ({', '.join(differences)})"
            findings.append((not looks_benign, text))
        else:
            findings.append((True, f"{name}: its sizes and timing are like the recording's"))
    if workload.script is not None:
        findings.append(
            (False, "a capture keeps its real packets, which differ from generated ones; replay a flow log")
        )
    return findings


def addresses(audit: Audit) -> list[Finding]:
    """When attackers trade addresses with honest senders, and nothing else changes, a detector keeps its skill."""
    models, observed = [model for model in audit.models if model.needs], audit.attacked
    if not models:
        return [(True, "no detector sees addresses")]
    public, attack = observed.workload.public, observed.workload.flows["attack"] > 0
    known, place = np.unique(public, return_inverse=True)
    attackers = np.unique(place[attack])
    honest = np.setdiff1d(place[~attack], attackers)[: len(attackers)]
    if not len(honest) and np.isin(attackers, place[~attack]).all():
        return [(True, "not tested, since attacks and benign traffic come from the same addresses")]
    traded = known.copy()
    # Those that find nobody to trade with get the unused addresses that follow the honest ones.
    following = public[~attack].max(initial=0) + np.arange(2 * len(known), dtype=np.uint32)
    traded[attackers] = np.setdiff1d(following, known)[: len(attackers)]
    traded[attackers[: len(honest)]], traded[honest] = known[honest], known[attackers[: len(honest)]]
    moved, findings = audit.observe(replace(observed.workload, public=traded[place])), []
    for model in models:
        placed = audit.site.placed(model.name)
        label = observed.truth.label[placed].ravel() > 0
        if not label.any():
            findings.append((True, f"{model.name}: not tested, since no attack reaches its hosts"))
            continue
        before, after = (roc_auc_score(label, audit.score(model, own)[placed].ravel()) for own in (observed, moved))
        text = f"{model.name}: ROC-AUC {before:.3f}, and {after:.3f} with the attackers at other addresses"
        findings.append((before - after <= max(0.02, (before - 0.5) / 4), text))
    return findings


def truncation(audit: Audit) -> list[Finding]:
    """Cutting the trace short leaves the earlier scores as they were: nothing reads the future."""
    whole = audit.attacked
    cut = audit.observe(
        replace(whole.workload, duration=(whole.truth.windows_of(whole.truth.attacks[0]).start + 3) * audit.site.window)
    )
    findings = []
    for model in audit.models:
        short = audit.score(model, cut)
        change = np.nanmax(abs(short - audit.score(model, whole)[:, : short.shape[1]]) / (1 + abs(short)))
        findings.append((change < 1e-3, f"{model.name}: scores change by at most {change:.1e}"))
    return findings


def seeds(audit: Audit) -> list[Finding]:
    """Training, calibration and the run draw different flows, even when given the same seed."""
    scenario = audit.site.scenario
    same_seed = replace(
        audit.site,
        scenario=scenario.model_copy(update={"seed": scenario.detectors.training.seed}),
        duration=min(audit.site.duration, 600),
    )
    drawn = {
        "the run": plan_run(same_seed),
        "training": make_episode(training_site(audit.site), Purpose.TRAIN, 0),
        "calibration": make_episode(audit.site, Purpose.VALIDATE, 0),
    }
    names, findings = list(drawn), []
    for one, other in zip(names, names[1:] + names[:1], strict=True):
        shared = np.isin(drawn[one].flows["seed"], drawn[other].flows["seed"]).mean()
        findings.append((shared < 0.01, f"{one} shares {shared:.1%} of its flows' draws with {other}"))
    return findings
