"""Federations in scenarios: real processes on virtual hosts, held to the same training in one process."""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from detector.federated.aggregator import Aggregator
from detector.federated.client import Client
from detector.federated.model import initial_weights
from detector.federated.settings import Federation
from detector.federated.transport import GREETING, MODEL, UPDATE, Server, pack, size, take_part, unpack
from notation import InputError, RunError
from testbed.commands.check import show_estimates
from testbed.commands.run import run_site
from testbed.config.scenario import open_scenario
from testbed.plan.seeds import Purpose
from testbed.plan.site import open_site
from testbed.results import terminal
from testbed.system.progress import View
from testbed.training import federation, sizing
from testbed.training.data_set import DataSet
from testbed.training.federation import Federations

FAULTS = """[
    {hosts: web1, mode: late, rounds: [2]}, {hosts: web2, mode: dead, rounds: [3]}, {hosts: web3, mode: zero},
    {hosts: web4, mode: nan, rounds: [1]}, {hosts: web5, mode: infinite, rounds: [1, 4]},
    {hosts: web6, mode: flip}]"""
KEYS = [bytes([number]) * 32 for number in range(2)]


@pytest.fixture(scope="module", autouse=True)
def few_windows():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sizing, "TRAIN_WINDOWS", 1200)
        yield


@pytest.fixture(scope="module")
def federated(make_site):
    def make(options, *settings):
        run = f"detectors.run=[{{use: federated, {options}}}]"
        return make_site(run, "detectors.false_alerts=60/h", "duration=3s", *settings)

    return make


def train(site, engine, progress=lambda *_: None):
    federations = Federations(engine)
    trained = federations.train(site.scenario.detectors.run[0], DataSet(site, Purpose.TRAIN, progress))
    return trained and pickle.loads(trained[0]), federations.reports["federated"], " ".join(federations.notes())


@pytest.fixture(scope="module")
def runs(federated, tmp_path_factory):
    """Clients in three subnets, one of them behind the NAT, and one of every fault."""
    site = federated(f"hosts: [client1, web, dns1], server: dns2, rounds: 5, deadline: 2s, faults: {FAULTS}")
    return [run_site(site, engine, tmp_path_factory.mktemp(engine), View()) for engine in ("emulate", "simulate")]


def test_the_links_yield_exactly_the_weights_of_one_process(runs):
    live, model = (run["federation"]["federated"] for run in runs)
    assert live["weights_sha256"] == model["weights_sha256"]
    assert [run["detectors"]["federated"]["caught"] for run in runs] == [1, 1]


def test_rounds_survive_late_dead_and_useless_clients(runs):
    for run in runs:
        assert [entry["unused"] for entry in run["federation"]["federated"]["rounds"]] == [
            {"web3": "zero", "web4": "not finite", "web5": "not finite"},
            {"web3": "zero", "web1": "missing"},
            {"web3": "zero", "web2": "missing"},
            {"web3": "zero", "web2": "missing", "web5": "not finite"},
            {"web3": "zero", "web2": "missing"},
        ]
        assert "12 updates were left out: 5 of web3 (zero), 3 of web2 (missing)" in " ".join(terminal.health_lines(run))
        assert not [reason for reason in run["invalid_reasons"] if "client" in reason]


def test_the_client_that_flips_its_labels_is_named_on_both_engines(runs):
    for run in runs:
        assert run["federation"]["federated"]["rounds"][-1]["suspects"] == ["web6"]
        assert "suspected of poisoning, but not left out: web6." in " ".join(terminal.health_lines(run))


def test_time_and_bytes_are_measured_only_on_the_links(runs):
    live, model = (run["federation"]["federated"] for run in runs)
    first, network = live["rounds"][0], live["network"]
    assert first["message_bytes"] == 2 * 8 * size(live["weights"]) < first["link_bytes"]
    # Lower bounds, which no load can break: the round trip to client1, the deadline, and the shortest path.
    assert (first["seconds"] > 0.032, live["rounds"][1]["seconds"] >= 2) == (True, True)
    assert network["transfer_s"]["p50"] > 0.004
    assert f"{network['link_bytes'] / 1e6:.2f} MB" in " ".join(terminal.health_lines(runs[0]))
    assert model["network"] is None
    assert "no network time or bytes were measured" in " ".join(terminal.health_lines(runs[1]))


def forks_in_the_seal():
    """Of the federation that this process started, in the order of their start."""

    def below(pid):
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return [
            int(c) for c in children if b"testbed.training.federation.sealed" in Path(f"/proc/{c}/cmdline").read_bytes()
        ]

    [unshare] = below(os.getpid())
    [supervisor] = below(unshare)
    return below(supervisor)


def test_a_private_federation_survives_a_killed_client_and_a_cut_link(federated):
    options = "hosts: [web1, web2, web3, web4], rounds: 4, deadline: 1s, privacy: {epsilon: 2}"
    site = federated(f"{options}, faults: [{{hosts: web3, mode: late}}]", "topology.links.web1={loss: 100%}")
    killed = []

    def kill_web4(stage, fraction):
        if stage.startswith("Federating") and fraction and not killed:
            killed.append(forks_in_the_seal()[-2])  # the last is the aggregator
            os.kill(killed[0], signal.SIGKILL)

    detector, report, said = train(site, "emulate", kill_web4)
    assert report["rounds"][-1]["unused"] == dict.fromkeys(["web1", "web3", "web4"], "missing")
    assert "the client on web4 ended with signal 9" in report["invalid_reasons"]
    assert np.isfinite(detector.weights).all()
    assert 1.9 < report["privacy"]["epsilon"] <= 2
    assert f"one record (a record is one window of one host): total epsilon {report['privacy']['epsilon']:.3g}" in said
    assert "the threshold" in said


def test_only_training_without_noise_repeats(federated):
    for options, same in (("", True), (", privacy: {mechanism: laplace}", False)):
        one, other = (train(federated(f"rounds: 1{options}"), "simulate")[0].weights for _ in range(2))
        assert np.array_equal(one, other) == same


def test_the_only_client_that_sees_attacks_is_neither_outvoted_nor_suspected(federated):
    def trained(options):
        return train(federated(f"hosts: web, rounds: 5{options}", "attacks.flood.to=web1"), "simulate")[1:]

    report, said = trained("")
    assert (report["aggregator"], report["rounds"][-1]["suspects"]) == ("fedavg", [])
    assert "half of the clients saw no attack" in said
    assert "trimmed_mean may drop what the others learnt" in trained(", aggregator: trimmed_mean")[1]


def test_a_federation_that_learnt_nothing_fails(federated):
    with pytest.raises(RunError, match="no usable update"):
        train(federated("rounds: 2, faults: [{hosts: [web, dns], mode: nan}]"), "simulate")


def test_data_trains_on_the_partition(shared_data):
    files = sorted((shared_data / "unsw-nb15-partition").glob("*.csv"))  # the test partition comes first
    site = open_site(open_scenario(Path("federated"), ["detectors.run.0.rounds=2"], files))
    detector, report, said = train(site, "simulate")
    assert (detector, sum(report["records"].values()), len(report["records"])) == (None, 17_535, 6)
    assert report["partition"]["roc_auc"] > 0.9 > report["partition"]["source_ttl_roc_auc"]
    assert "not the whole published files" in said and "the other way round" in said


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("server=hb", 'server: no host, group or subnet "hb"; did you mean "hub"?'),
        ("server=web", "that is 6 hosts"),
        ("server=bot1", "a NAT hides it"),
        ("faults=[{hosts: dns1, mode: dead}]", "faults.0.hosts: dns1 is no client"),
        ("faults=[{hosts: web1, mode: nan, rounds: [21]}]", "round 21 of 20"),
        ("clients=3", "replace `clients` with `hosts`"),
        ("partition=iid", "remove `partition`"),
        ("privacy.epsilom=1", 'privacy.epsilom: unknown key; did you mean "epsilon"?'),
        ("deadline=5", "not a length of time"),
        ("data=absent.csv", 'no file "absent.csv"'),
    ],
)
def test_bad_options_are_refused_before_anything_runs(setting, message):
    with pytest.raises(InputError, match=r"detectors\.run\.0") as error:
        show_estimates(open_scenario(Path("federated"), [f"detectors.run.0.{setting}"]))
    assert message in str(error.value)


def test_checking_the_scenario_does_not_import_torch():
    program = "import sys, testbed; testbed.load('federated').check(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 0


@pytest.mark.parametrize(
    "answer",
    [
        pack(KEYS[0], UPDATE, 1, 0, np.float32([9, 9])),
        pack(KEYS[1], MODEL, 1, 0, np.float32([9, 9])),
        pack(KEYS[1], UPDATE, 1, 7, np.float32([9, 9])),
        pack(KEYS[1], UPDATE, 1, 0, np.float32([8, 8])).replace(np.float32(8).tobytes(), np.float32(9).tobytes()),
    ],
    ids=["another client's key", "reflected", "another round", "altered"],
)
def test_the_aggregator_refuses_false_messages(answer):
    async def federation(listener):
        server = Server(Aggregator(Federation(), np.float32([1, 1]), [1, 1]), KEYS, deadline=30)
        greetings = [pack(KEYS[0], GREETING, 1), pack(KEYS[0], GREETING, 5), *map(pack, KEYS, [GREETING] * 2, (0, 1))]
        links = [socket.create_connection(listener.getsockname()) for _ in range(5)]
        for link, greeting in zip(links, [*greetings, greetings[2]], strict=True):
            link.sendall(greeting)
        await server.admit(listener)
        links[2].sendall(pack(KEYS[0], UPDATE, 0, 0, np.float32([2, 3])))
        links[3].sendall(answer)
        outcome, _ = await server.round(0)
        for link in links:
            link.close()
        return outcome.weights.tolist(), outcome.unused, server.refused

    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert asyncio.run(federation(listener)) == ([2, 3], {1: "missing"}, 4)


@pytest.mark.parametrize(("key", "number"), [(KEYS[1], 1), (KEYS[0], 0)], ids=["forged", "replayed"])
def test_a_client_trains_only_for_true_new_rounds(key, number):
    settings = Federation(local_epochs=1)
    client, weights = Client(settings, np.eye(2), np.arange(2), seed=0, index=0), initial_weights(settings, 2, 0)
    trained = []

    async def aggregator(listener):
        arguments = listener.getsockname(), KEYS[0], client, len(weights), 1, lambda n, _: trained.append(n)
        done = asyncio.get_running_loop().run_in_executor(None, take_part, *arguments)
        with listener.accept()[0] as link, link.makefile("rb") as feed:
            link.sendall(pack(KEYS[0], MODEL, 0, 0, weights) + pack(key, MODEL, 0, number, weights))
            link.shutdown(socket.SHUT_WR)
            await done
            return feed.read()[size(0) :]

    with socket.create_server(("127.0.0.1", 0)) as listener:
        answered = unpack(KEYS[0], UPDATE, 0, asyncio.run(aggregator(listener)))
    assert trained == [0]
    assert np.array_equal(answered[1], client.update(0, weights))


@pytest.mark.parametrize(
    ("privacy", "records", "delta"), [("{}", 99_999, 1e-5), ("{}", 100_000, 1e-6), ("{delta: 0.001}", 100_000, 1e-3)]
)
def test_the_default_delta_stays_below_one_over_a_clients_records(federated, privacy, records, delta):
    site = federated(f"privacy: {privacy}")
    parties = federation.find_parties(site, site.scenario.detectors.run[0])
    assert federation._holding(parties, records).options.privacy.delta == pytest.approx(delta)
