"""A scenario's `federated` detectors: who takes part, their training on either engine, and what is said of it."""

from __future__ import annotations

import hashlib
import json
import os
import pickle
import secrets
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from detector.federated.settings import FederatedOptions, Mode
from detector.federated.shards import split
from detector.settings import Choice
from notation import RunError, SettingError
from testbed import cache
from testbed.processes import sealed
from testbed.scenario import Engine
from testbed.site import Site
from topology.plan import Plan

if TYPE_CHECKING:
    from detector.federated.aggregator import Round
    from testbed.live.logs import Log, Logs
    from testbed.training import Lessons

Shard = tuple[np.ndarray, np.ndarray]  # one client's (records, inputs) features and (records,) labels
Report = dict[str, Any]
_CODE = ("detector/federated/*.py", "testbed/federation.py")


@dataclass(frozen=True)
class Parties:
    options: FederatedOptions
    plan: Plan
    seed: int
    server: int  # a node
    clients: list[int]  # nodes
    faults: list[dict[int, Mode]]  # by client, then by round from 0


@dataclass(frozen=True)
class Job:
    """What the seal is given. Each process keeps only its own files, and so sees no other's records or key."""

    parties: Parties
    inputs: int
    records: list[int]
    parcels: list[Log]  # by client: its key, features and labels, pickled
    keys: Log  # for the aggregator
    weights: Log  # from the aggregator
    logs: Logs


def find_parties(site: Site, choice: Choice) -> Parties:
    plan, options, settings = site.plan, choice.options(), site.scenario.detectors
    key, clients = f"detectors.run.{settings.run.index(choice)}", site.agents[site.placement[choice.label]].tolist()
    sides = set(plan.nat[clients].tolist())
    reachable = [host for host in range(plan.hosts) if plan.nat[host] < 0 or sides == {plan.nat[host]}]
    named = plan.resolve([options.server], f"{key}.server") if options.server else reachable
    if options.server and len(named) > 1:
        raise SettingError(f"{key}.server", f"that is {len(named)} hosts; name one, such as {plan.names[named[0]]}")
    if not set(named) & set(reachable):
        raise SettingError(f"{key}.server", "a NAT hides it from a client; put the aggregator outside every NAT")
    faults: list[dict[int, Mode]] = [{} for _ in clients]
    for number, fault in enumerate(options.faults):
        rounds = fault.rounds or range(1, options.rounds + 1)
        if fault.mode == "dead":
            rounds = range(min(rounds), options.rounds + 1)
        for node in plan.resolve(fault.hosts, at := f"{key}.faults.{number}.hosts", balancers=True):
            if node not in clients:
                raise SettingError(at, f"{plan.names[node]} is no client; name a host that runs {choice.label}")
            own = faults[clients.index(node)]
            own |= {n - 1: fault.mode for n in rounds if own.get(n - 1) != "dead"}
    return Parties(options, plan, settings.training.seed, min(named, key=clients.__contains__), clients, faults)


@dataclass
class Federations:
    """Trains them for `training.prepare`, and keeps what each has to report."""

    engine: Engine = "simulate"
    reports: dict[str, Report] = field(default_factory=dict)

    @staticmethod
    def check(site: Site) -> None:
        """Refuse bad names before anything is trained."""
        for choice in site.scenario.detectors.run:
            if choice.use == "federated":
                find_parties(site, choice)

    def train(self, choice: Choice, lessons: Lessons) -> tuple[bytes, str] | None:
        """The stored detector and its hash; nothing if it learnt from flow records, which no host has."""
        parties = find_parties(lessons.site, choice)
        options, placed = parties.options, lessons.site.placement[choice.label]
        from detector.federated.detector import Federated, own_records
        from detector.federated.privacy import guarantee

        def run(shard: Callable[[int], Shard]) -> tuple[np.ndarray, Report]:
            def progress(fraction: float) -> None:
                lessons.progress(f"Federating {choice.label}", fraction)

            weights, report = (_over_links if self.engine == "emulate" else _in_process)(parties, shard, progress)
            return weights, _account(choice.label, parties, weights, report)

        def on_windows() -> tuple[np.ndarray, Report]:
            episodes = lessons.episodes(placed)
            return run(lambda client: own_records(episodes, client))

        if options.data:
            weights, report = _on_partition(parties, run)
        elif self.engine == "emulate" or options.privacy:  # times are measured, and noise is drawn, in every run
            weights, report = on_windows()
        else:
            shaping = options.model_dump(mode="json"), parties.clients, lessons.key
            weights, report = cache.remember(cache.digest(cache.code(*_CODE), shaping), on_windows)
        promise = guarantee(options)
        self.reports[choice.label] = report | {"privacy": promise and asdict(promise)}
        if options.data:
            return None
        key = cache.digest(cache.code(*_CODE), options.layers, report["weights_sha256"])
        return pickle.dumps(Federated(options, weights)), key

    @property
    def invalid_reasons(self) -> list[str]:
        return [f"training {name}: {why}" for name, r in self.reports.items() for why in r["invalid_reasons"]]

    def notes(self) -> list[str]:
        return [line for name, r in self.reports.items() for line in (*_lines(name, r), _privacy_line(name, r))]


def describe(outcome: Round) -> Report:
    return {"unused": [*outcome.unused.items()], "suspects": outcome.suspects}  # pairs, as JSON keys are text


def _in_process(
    parties: Parties, shard: Callable[[int], Shard], progress: Callable[[float], None]
) -> tuple[np.ndarray, Report]:
    from detector.federated.rounds import federate

    shards, rounds = [shard(client) for client in range(len(parties.clients))], []
    progress(0)
    for outcome in federate(parties.options, shards, parties.seed, faults=parties.faults):
        rounds.append(describe(outcome))
        progress(len(rounds) / parties.options.rounds)
    records = [len(labels) for _, labels in shards]
    return outcome.weights, {"records": records, "rounds": rounds, "network": None, "invalid_reasons": []}


def _over_links(
    parties: Parties, shard: Callable[[int], Shard], progress: Callable[[float], None]
) -> tuple[np.ndarray, Report]:
    from testbed.live.logs import Log, Logs

    progress(0)
    with ExitStack() as stack:
        logs, output = stack.enter_context(closing(Logs(0))), stack.enter_context(tempfile.TemporaryFile())
        keys, result, *parcels = files = [Log("V32"), Log(np.float32), *(Log() for _ in parties.clients)]
        for file in files:
            stack.callback(os.close, file.descriptor)
        records = []
        for client, parcel in enumerate(parcels):
            key, (features, labels) = secrets.token_bytes(32), shard(client)
            keys.append([key])
            parcel.append(np.frombuffer(pickle.dumps((key, features, labels)), np.uint8))
            records.append(len(labels))
        job = Job(parties, features.shape[1], records, parcels, keys, result, logs)
        descriptors = [*logs.descriptors, *(file.descriptor for file in files)]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output, "start_new_session": True}
        with sealed("testbed.live.federation", job, descriptors, **pipes) as child:
            while child.poll() is None and not logs.notes("error"):
                with suppress(subprocess.TimeoutExpired):
                    child.wait(0.25)
                progress(len(logs.notes("round")) / parties.options.rounds)
        if errors := logs.notes("error"):
            raise RunError(errors[0])
        if child.returncode or not len(result.read()):
            output.seek(0)
            printed = output.read()[-2000:].decode(errors="replace").strip()
            raise RunError(f"the federation ended before its last round; is the machine out of memory?\n{printed}")
        rounds = logs.notes("round")
        network = _timing(rounds, logs.notes("trained")) | logs.notes("links")[0] | logs.notes("refused")[0]
        network["server"] = parties.plan.names[parties.server]
        report = {"records": records, "rounds": rounds, "network": network, "invalid_reasons": logs.notes("lost")}
        return result.read().copy(), report


def _timing(rounds: list[Report], trained: Sequence[tuple[int, int, float]]) -> Report:
    """Splits the wait for each answer that was in time into the client's training and the rest."""
    training = {(number, client): seconds for client, number, seconds in trained}
    answers = [(training[n, client], wait) for n, entry in enumerate(rounds) for client, wait in entry.pop("waits")]
    series = {
        "round_s": [entry["seconds"] for entry in rounds],
        "training_s": [own for own, _ in answers],
        "transfer_s": [wait - own for own, wait in answers],
    }
    totals = {key: sum(entry[key] for entry in rounds) for key in ("seconds", "message_bytes", "link_bytes")}
    spreads = {key: {"p50": float(np.median(s)), "max": max(s)} if s else None for key, s in series.items()}
    return totals | spreads | {"cores": os.cpu_count()}


def _account(label: str, parties: Parties, weights: np.ndarray, report: Report) -> Report:
    """The report, with clients under their hosts' names."""
    names = [parties.plan.names[node] for node in parties.clients]
    for entry in report["rounds"]:
        entry["unused"] = {names[client]: why for client, why in entry["unused"]}
        entry["suspects"] = [names[client] for client in entry["suspects"]]
    if all(len(entry["unused"]) == len(names) for entry in report["rounds"]):
        raise RunError(f"{label}: no usable update came in any round; raise its `deadline`, or remove `faults`")
    return report | {
        "records": dict(zip(names, report["records"], strict=True)),
        "aggregator": parties.options.aggregator,
        "weights": len(weights),
        "weights_sha256": hashlib.sha256(weights.tobytes()).hexdigest(),
        "partition": None,
    }


def _on_partition(
    parties: Parties, run: Callable[[Callable[[int], Shard]], tuple[np.ndarray, Report]]
) -> tuple[np.ndarray, Report]:
    from sklearn.metrics import roc_auc_score

    from detector.federated.model import Scorer
    from testbed.reproduce.partition import SHA256, read, read_pair

    options, files = parties.options, [Path(file) for file in parties.options.data or ()]
    train, test, swapped = read_pair(files) if len(files) > 1 else (read(files[0]), None, False)
    features, labels = train.features(), train.labels
    rows = split(options.model_copy(update={"clients": len(parties.clients)}), labels, parties.seed)
    weights, report = run(lambda client: (features[rows[client]], labels[rows[client]]))
    published = train.sha256 == SHA256["training"] and (not test or test.sha256 == SHA256["test"])
    found: Report = {"train": train.path.name, "test": None, "swapped": swapped, "sample": not published}
    if test:
        scores = Scorer(options, features.shape[1], weights)(test.features())
        found |= {
            "test": test.path.name,
            "roc_auc": float(roc_auc_score(test.labels, scores)),
            "tpr": float((scores[test.labels] > 0).mean()),
            "fpr": float((scores[~test.labels] > 0).mean()),
            "source_ttl_roc_auc": float(roc_auc_score(test.labels, test.table["sttl"].fill_null(0))),
        }
    return weights, report | {"partition": found}


def _lines(name: str, report: Report) -> list[str]:
    network, part, records = report["network"], report["partition"], report["records"]
    source = f"rows of {part['train']}" if part else "windows of their own"
    opening = f"{name}: {len(records)} clients learnt from {sum(records.values()):,} {source}"
    opening += f" in {len(report['rounds'])} rounds"
    if network:
        lines = [
            f"{opening}, with the aggregator on {network['server']}: {network['seconds']:.1f} s and "
            f"{network['link_bytes'] / 1e6:.2f} MB on its link. The median round took {network['round_s']['p50']:.2f} "
            f"s; the median update, {network['transfer_s']['p50']:.3f} s of transfer and "
            f"{network['training_s']['p50']:.2f} s of training on {network['cores']} cores that all hosts share."
        ]
    else:
        lines = [f"{opening}, in one process: no network time or bytes were measured."]
    if unused := Counter(pair for entry in report["rounds"] for pair in entry["unused"].items()):
        counts = [f"{count} of {host} ({why})" for (host, why), count in unused.most_common(8)]
        lines.append(
            f"{name}: {unused.total()} updates were left out: {', '.join(counts)}{', ...' * (len(unused) > 8)}."
        )
    if part:
        result = "it was not scored, for want of the test partition as a second --data"
        if part["test"]:
            result = (
                f"on {part['test']}, ROC-AUC {part['roc_auc']:.3f} (source TTL alone: {part['source_ttl_roc_auc']:.3f})"
                f", TPR {part['tpr']:.3f} at FPR {part['fpr']:.3f}"
            )
        caveats = " These are not the whole published files." * part["sample"]
        caveats += " The two were given the other way round." * part["swapped"]
        lines.append(f"{name}: {result}.{caveats}")
    return lines


def sweep_notes(cells: Sequence[Path]) -> list[str]:
    """Each distinct guarantee among those runs' folders."""
    runs = [json.loads(file.read_bytes()) for cell in cells if (file := cell / "metrics.json").exists()]
    return [*dict.fromkeys(_privacy_line(*pair) for run in runs for pair in run.get("federation", {}).items())]


def _privacy_line(name: str, report: Report) -> str:
    if not (promise := report["privacy"]):
        return f"{name}: no privacy was asked for, so its weights may reveal the records."
    record = "a row of the partition" if report["partition"] else "one window of one host"
    outside = "the test scores" if report["partition"] else "the threshold (set on pooled validation windows), scores"
    return (
        f"{name}: {promise['mechanism']} protects {promise['unit']} (a record is {record}): total epsilon "
        f"{promise['epsilon']:.3g}, delta {promise['delta']:g}, spent anew by each run. That covers the weights; "
        f"record counts, timing, {outside} and this testbed's own files are outside it."
    )
