import hashlib
import multiprocessing
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pydantic import ValidationError
from sklearn.metrics import roc_auc_score

from detector.federated.aggregator import Aggregator
from detector.federated.client import Client
from detector.federated.model import Scorer, initial_weights, response
from detector.federated.preprocessing import categories, magnitudes
from detector.federated.rounds import alone, federate
from detector.federated.settings import Federation
from detector.federated.shards import split
from notation import InputError

RULES = ["fedavg", "fedadam", "fedadagrad", "median", "trimmed_mean"]


def floats(*values):
    return np.array(values, np.float32)


def ring(count, seed):
    """Labels that no line separates."""
    features = np.random.default_rng(seed).normal(size=(count, 2)).astype(np.float32)
    return features, np.linalg.norm(features, axis=1) > 1.2


def ring_auc(settings, rounds):
    *_, last = rounds
    features, labels = ring(1000, 99)
    return roc_auc_score(labels, Scorer(settings, 2, last.weights)(features))


def always(mode):
    return dict.fromkeys(range(8), mode)


def two_rounds(rule):
    """Clients of 1 and 3 records move one weight by 0.7 and 0.3 (mean 0.4), then 0.3 and -0.5 (mean -0.3)."""
    server = Aggregator(Federation(aggregator=rule, server_learning_rate=0.1), floats(1), [1, 3])
    first = server.step({0: floats(1.7), 1: floats(1.3)}).weights
    return [first[0], server.step({0: first + 0.3, 1: first - 0.5}).weights[0]]


def test_fedavg_matches_a_worked_example():
    assert two_rounds("fedavg") == pytest.approx([1.4, 1.1], abs=1e-6)


def test_fedadam_matches_a_worked_example():
    # m = 0.1 * 0.4 = 0.04           v = 0.99e-6 + 0.01 * 0.16 = 0.00160099      root 0.0400124
    # m = 0.036 - 0.03 = 0.006       v = 0.00158498 + 0.01 * 0.09 = 0.00248498   root 0.0498496
    first = 1 + 0.1 * 0.04 / 0.0410124
    assert two_rounds("fedadam") == pytest.approx([first, first + 0.1 * 0.006 / 0.0508496], abs=1e-6)


def test_fedadagrad_matches_a_worked_example():
    # v = 1e-6 + 0.16, root 0.40000125; then v = 0.160001 + 0.09, root 0.500001
    first = 1 + 0.1 * 0.4 / 0.40100125
    assert two_rounds("fedadagrad") == pytest.approx([first, first - 0.1 * 0.3 / 0.501001], abs=1e-6)


@pytest.mark.parametrize(("rule", "expected"), [("median", [3, 5]), ("trimmed_mean", [4, 6])])
def test_robust_rules_match_a_worked_example_and_ignore_record_counts(rule, expected):
    updates = [floats(1, 9), floats(2, 4), floats(3, 5), floats(7, 10), floats(100, -100)]
    server = Aggregator(Federation(aggregator=rule, hidden=()), floats(0, 0), [1, 1, 1, 1, 1000])
    assert server.step(dict(enumerate(updates))).weights.tolist() == expected


@pytest.mark.parametrize("rule", RULES)
def test_unusable_updates_are_named_and_count_for_nothing(rule):
    start, good = floats(1, 2), floats(2, 1)
    bad = {1: floats(np.nan, 1), 2: floats(1, -np.inf), 3: floats(0, 0), 4: start, 5: floats(1), 9: good}
    server = Aggregator(Federation(aggregator=rule, hidden=()), start, [1] * 7)
    assert server.step({}).weights.tolist() == server.step(bad).weights.tolist() == [1, 2]
    outcome = server.step(bad | {0: good})
    assert np.array_equal(outcome.weights, Aggregator(server.settings, start, [1]).step({0: good}).weights)
    assert outcome.unused == {
        1: "not finite",
        2: "not finite",
        3: "zero",
        4: "zero",
        5: "wrong size",
        6: "missing",
    }


anything = arrays(np.float32, 3, elements=st.floats(width=32))


@given(st.sampled_from(RULES), st.lists(st.dictionaries(st.integers(0, 4), anything), min_size=1, max_size=3))
def test_weights_stay_finite_and_ignore_the_order_of_arrival(rule, rounds):
    one, other = (Aggregator(Federation(aggregator=rule, hidden=()), floats(1, 2, 3), range(1, 6)) for _ in range(2))
    for updates in rounds:
        weights = one.step(updates).weights
        assert weights.dtype == np.float32 and np.isfinite(weights).all()
        assert np.array_equal(weights, other.step(dict(reversed(updates.items()))).weights)


@given(
    st.sampled_from(["median", "trimmed_mean"]),
    arrays(np.float32, st.tuples(st.integers(2, 4), st.just(3)), elements=st.floats(1, 2, width=32)),
    anything,
)
def test_one_liar_cannot_pull_a_robust_rule_outside_the_honest_range(rule, honest, lie):
    server = Aggregator(Federation(aggregator=rule, hidden=()), floats(0, 0, 0), [1] * 5)
    weights = server.step(dict(enumerate([lie, *honest]))).weights
    assert (honest.min(0) <= weights).all() and (weights <= honest.max(0)).all()


@given(st.sampled_from(["iid", "dirichlet"]), st.integers(1, 9), st.integers(9, 200), st.integers(0, 99))
def test_shards_hold_every_record_once_and_none_is_empty(partition, clients, count, seed):
    shards = split(Federation(partition=partition, clients=clients, alpha=0.01), np.arange(count) % 2, seed)
    assert len(shards) == clients and all(map(len, shards))
    assert sorted(np.concatenate(shards)) == list(range(count))


def test_dirichlet_skews_the_label_mix_and_iid_does_not():
    labels = np.arange(10_000) % 2
    iid, skewed = (
        np.ptp([labels[rows].mean() for rows in split(Federation(partition=partition), labels, 0)])
        for partition in ("iid", "dirichlet")
    )
    assert iid < 0.06 and skewed > 0.4


def test_more_clients_than_records_are_refused():
    with pytest.raises(InputError, match="fewer clients"):
        split(Federation(), np.zeros(4), 0)


@given(arrays(np.float64, (5, 2)))
def test_a_record_is_encoded_the_same_whatever_the_other_records(values):
    encoded = magnitudes(values, [1, 1e-3], [1e6, 60])
    assert encoded.shape == (5, 16) and (np.abs(encoded) <= 1).all()
    assert np.array_equal(encoded[:1], magnitudes(values[:1], [1, 1e-3], [1e6, 60]))


def test_encodings_follow_the_given_range_and_vocabulary():
    # log(1 + 9) is half of log(1 + 99); the first wave is a quarter turn long.
    encoded = magnitudes([[np.nan], [9], [99], [1e9]], 1, 99, waves=1)
    assert encoded[:, 0] == pytest.approx([0, np.sin(np.pi / 4), 1, 1])
    assert categories(["udp", "gre"], ["tcp", "udp"]).tolist() == [[0, 1], [0, 0]]


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_learns_a_curved_boundary(rule):
    settings = Federation(aggregator=rule, rounds=8)
    assert ring_auc(settings, federate(settings, [ring(128, seed) for seed in range(3)], 0)) > 0.97


def test_federation_beats_a_client_that_saw_half_of_the_world():
    settings, (features, labels) = Federation(aggregator="fedavg", rounds=8), ring(500, 0)
    halves = [(features[side], labels[side]) for side in (features[:, 0] < 0, features[:, 0] >= 0)]
    assert ring_auc(settings, alone(settings, features, labels, 0)) > 0.99
    local = np.mean([ring_auc(settings, alone(settings, *half, 0)) for half in halves])
    assert ring_auc(settings, federate(settings, halves, 0)) > local + 0.05


def test_robust_rules_withstand_the_client_that_ruins_fedavg():
    shards, liar = [ring(128, seed) for seed in range(5)], {2: always("scale")}
    plain, robust = Federation(aggregator="fedavg", rounds=8), Federation(rounds=8)
    assert ring_auc(plain, federate(plain, shards, 0, liar)) < 0.7
    outcomes = list(federate(robust, shards, 0, liar))
    assert ring_auc(robust, outcomes) > 0.97
    assert (outcomes[1].suspects, outcomes[-1].suspects) == ([], [2])  # two rounds are too few to tell


def test_a_flipping_client_learns_the_opposite():
    settings = Federation(rounds=8)
    assert ring_auc(settings, federate(settings, [ring(256, 0)], 0, {0: always("flip")})) < 0.03


@pytest.mark.parametrize("rule", ["trimmed_mean", "fedavg"])
@pytest.mark.parametrize("mode", [None, "flip", "scale"])
def test_only_the_poisoner_is_suspected_among_clients_of_unlike_size_and_label_mix(rule, mode):
    random, shards = np.random.default_rng(9000), []
    for count, attacks in [(300, 0.5), (1200, 0.9), (100, 0.2), (400, 0.05), (300, 0.7)]:
        labels = random.random(count) < attacks
        shards.append((random.normal(size=(count, 12)) + np.outer(labels, [1] * 4 + [0] * 8), labels))
    *_, last = federate(Federation(aggregator=rule, rounds=8), shards, 0, {0: always(mode)})
    assert last.suspects == [0] * bool(mode)


@pytest.mark.parametrize("hidden", [(), (4,), (5, 3)])
def test_the_response_is_the_slope_of_a_network_whose_units_are_all_active(hidden):
    settings = Federation(hidden=hidden)
    weights = np.abs(initial_weights(settings, 6, 0))
    logits = Scorer(settings, 6, weights)(np.eye(7, 6))
    assert response(settings, weights) == pytest.approx(logits[:6] - logits[6], abs=1e-5)


def digest(number=3, index=1):
    settings, features = Federation(), np.random.default_rng(0).random((200, 300))
    client = Client(settings, features, features[:, 0] > 0.5, seed=7, index=index)
    return hashlib.sha256(client.update(number, initial_weights(settings, 300, 7))).hexdigest()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_update_is_the_same_in_any_process_and_differs_by_round_and_client():
    here = digest()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(digest).get(120) == here
    script = f"import runpy; print(runpy.run_path({__file__!r})['digest']())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == here
    assert len({here, digest(number=4), digest(index=2)}) == 3


def test_a_client_that_missed_rounds_answers_as_if_it_had_not():
    settings = Federation()
    start = initial_weights(settings, 2, 0)
    present, absent = (Client(settings, *ring(100, 0), seed=0, index=0) for _ in range(2))
    present.update(0, start)
    assert np.array_equal(present.update(1, start), absent.update(1, initial_weights(settings, 2, 0)))


@pytest.mark.parametrize(
    ("features", "labels", "message"),
    [
        (np.zeros((0, 2)), np.zeros(0), "at least one record"),
        (np.zeros((3, 2)), np.zeros(2), "one label"),
        (np.array([[0.0], [np.nan]]), np.zeros(2), "record 1"),
        (np.zeros((2, 1)), np.array([2, 0]), "record 0"),
    ],
)
def test_records_that_cannot_be_learned_are_refused(features, labels, message):
    with pytest.raises(InputError, match=message):
        Client(Federation(), features, labels, seed=0, index=0)


def test_weights_of_another_model_are_refused():
    with pytest.raises(InputError, match="same features and settings"):
        Scorer(Federation(), 3, initial_weights(Federation(), 2, 0))


def test_settings_load_without_torch_and_round_trip():
    script = "import sys, detector.federated.settings; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
    settings = Federation(privacy={}, trim="10%")
    assert settings.privacy.mechanism == "dp_sgd"
    assert Federation.model_validate_json(settings.model_dump_json()) == settings
    for bad in ({"trim": "50%"}, {"privacy": {"epsilon": 1e4}}, {"privacy": {"sample_rate": "0%"}}):
        with pytest.raises(ValidationError):
            Federation(**bad)
