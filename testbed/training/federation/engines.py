"""A federation's rounds on each engine: in this process, or over the emulated links in a seal of their own."""

from __future__ import annotations

import os
import pickle
import secrets
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from notation import RunError
from testbed.training.federation.parties import Parties, Report, Shards, Trained

if TYPE_CHECKING:
    from detector.federated.aggregator import Round
    from testbed.engine.emulate.live.logs import Log, Logs


@dataclass(frozen=True)
class Job:
    """What the seal is given. Each process keeps only its own files, and so sees no other's records or key."""

    parties: Parties
    inputs: int
    records: list[int]
    bundles: list[Log]  # by client: its key, features and labels, pickled
    keys: Log  # for the aggregator
    weights: Log  # from the aggregator
    logs: Logs


def describe(outcome: Round) -> Report:
    return {"unused": [*outcome.unused.items()], "suspects": outcome.suspects}  # pairs, as JSON keys are text


def in_process(parties: Parties, shard: Shards, progress: Callable[[float], None]) -> Trained:
    from detector.federated.rounds import federate

    shards, rounds = [shard(client) for client in range(len(parties.clients))], []
    progress(0)
    for outcome in federate(parties.options, shards, parties.seed, faults=parties.faults):
        rounds.append(describe(outcome))
        progress(len(rounds) / parties.options.rounds)
    records = [len(labels) for _, labels in shards]
    return outcome.weights, {"records": records, "rounds": rounds, "network": None, "invalid_reasons": []}


def over_links(parties: Parties, shard: Shards, progress: Callable[[float], None]) -> Trained:
    from testbed.engine.emulate.follow import follow
    from testbed.engine.emulate.live.logs import Log, Logs

    progress(0)
    with ExitStack() as stack:
        logs = stack.enter_context(closing(Logs(0)))
        keys, result, *bundles = files = [Log("V32"), Log(np.float32), *(Log() for _ in parties.clients)]
        for file in files:
            stack.callback(os.close, file.descriptor)
        records = []
        for client, bundle in enumerate(bundles):
            key, (features, labels) = secrets.token_bytes(32), shard(client)
            keys.append([key])
            bundle.append(np.frombuffer(pickle.dumps((key, features, labels)), np.uint8))
            records.append(len(labels))
        job = Job(parties, features.shape[1], records, bundles, keys, result, logs)
        status, printed = follow(
            "testbed.training.federation.sealed",
            job,
            [file.descriptor for file in files],
            lambda: progress(len(logs.notes("round")) / parties.options.rounds),
        )
        if status or not len(result.read()):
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
