"""The noise cannot be seeded, so tests of its size leave margins of six standard errors or more."""

import multiprocessing

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import optimize, stats
from sklearn.metrics import roc_auc_score

from detector.federated import privacy
from detector.federated.client import Client, tensors
from detector.federated.model import Scorer, flatten, initial_weights, network
from detector.federated.rounds import federate
from detector.federated.settings import Federation, Privacy
from notation import RunError

PRIVATE = Federation(privacy={}, aggregator="fedavg")
LAPLACE = Federation(rounds=4, local_epochs=1, privacy={"mechanism": "laplace", "epsilon": 2})


def independent_epsilon(noise, rate, steps, delta):
    """The privacy loss of one subsampled Gaussian step, put on a grid and composed by FFT."""
    output = np.linspace(-10 * noise, 10 * noise + 1, 200_001)
    without = stats.norm.pdf(output, 0, noise)
    within = (1 - rate) * without + rate * stats.norm.pdf(output, 1, noise)
    grid, width = np.fft.fftfreq(2**18) * 16, 16 / 2**18

    def one_way(p, q):
        cells = np.rint(np.log(p / q) / width).astype(int) % len(grid)
        mass = np.fft.irfft(np.fft.rfft(np.bincount(cells, p / p.sum(), len(grid))) ** steps)
        return optimize.brentq(lambda e: mass @ np.maximum(0, 1 - np.exp(e - grid)) - delta, 0, 7)

    return max(one_way(within, without), one_way(without, within))


def test_the_independent_calculation_agrees_with_the_exact_gaussian_formula():
    epsilon, mu = independent_epsilon(20, 1, 100, 1e-5), np.sqrt(100) / 20
    delta = stats.norm.cdf(mu / 2 - epsilon / mu) - np.exp(epsilon) * stats.norm.cdf(-mu / 2 - epsilon / mu)
    assert delta == pytest.approx(1e-5, rel=0.01)


def test_total_epsilon_matches_an_independent_calculation_of_the_noise_really_drawn(monkeypatch):
    drawn, gaussian = [], privacy._gaussian
    monkeypatch.setattr(privacy, "_gaussian", lambda like, sd: drawn.append(sd) or gaussian(like, sd))
    client = Client(PRIVATE, np.ones((10, 144)), np.ones(10), seed=0, index=0)
    for number in range(PRIVATE.rounds):
        client.update(number, initial_weights(PRIVATE, 144, 0))
    promise = client.guarantee
    # Rows of 144 inputs are clipped to 3 for the centre. A gradient, clipped to 2, is a matrix and a bias.
    assert drawn == [3 * promise.noise] * 10 + [2 * promise.noise] * 2 * (promise.releases - 10)
    epsilon = independent_epsilon(promise.noise, 0.5, promise.releases, 1e-5)
    assert 0.98 < epsilon <= promise.epsilon <= 1
    assert "one record" in str(promise) and "total epsilon 0.99" in str(promise)


def test_the_accountant_follows_the_delta_and_the_sample_rate_that_were_asked_for():
    asked = Federation(rounds=1, local_epochs=1, privacy={"epsilon": 3, "delta": 1e-7, "sample_rate": "20%"})
    promise = privacy.guarantee(asked)
    assert 2.9 < independent_epsilon(promise.noise, 0.2, 2 * 5, 1e-7) <= promise.epsilon <= 3


def one_step(features, labels, noise, hidden=()):
    """The sum of clipped gradients and noise, about a centre of zero."""
    settings = Federation(local_epochs=1, hidden=hidden, privacy={"sample_rate": "100%"})
    features, labels = tensors(features, labels)
    trainer = privacy.DpSgd(settings, settings.privacy, noise, features)
    trainer.centre, trainer._features = torch.zeros(features.shape[1]), features
    start = initial_weights(settings, features.shape[1], 0)
    model = network(settings, features.shape[1], start)
    trainer.train(model, labels)
    return (flatten(model) - start) * len(labels)


@given(arrays(np.float32, 3, elements=st.floats(-1e6, 1e6, width=32)), st.booleans(), st.booleans())
def test_one_record_moves_a_step_by_at_most_the_clip(record, label, deep):
    features, labels, hidden = np.eye(3), np.array([0, 1, 1]), (4,) if deep else ()
    within = one_step(np.vstack([features, record]), np.append(labels, label), 1e-12, hidden)
    assert np.linalg.norm(within - one_step(features, labels, 1e-12, hidden)) <= 2 + 1e-4


def test_a_step_carries_gaussian_noise_of_the_stated_size():
    noise = one_step(np.zeros((4, 20_000)), np.ones(4), 3.0)
    assert noise.std() == pytest.approx(3 * 2, rel=0.04)
    assert abs(stats.kurtosis(noise)) < 0.3


def test_one_record_moves_the_centre_by_at_most_the_clip():
    settings, features = Federation(privacy={"sample_rate": "100%"}), torch.zeros(10, 16)
    features[0] = 1e6
    centre = privacy.DpSgd(settings, settings.privacy, 1e-9, features).centre
    assert centre.norm().item() == pytest.approx(1 / 10, rel=1e-4)


def test_the_centre_does_not_use_how_many_records_were_sampled(monkeypatch):
    monkeypatch.setattr(privacy.DpSgd, "_batches", lambda _: iter([torch.arange(10)]))  # twice the expected number
    centre = privacy.DpSgd(PRIVATE, PRIVATE.privacy, 1e-9, torch.full((10, 16), 0.1)).centre
    assert centre.tolist() == pytest.approx([0.2] * 16)


def test_records_are_sampled_at_the_accounted_rate():
    trainer = privacy.DpSgd(PRIVATE, PRIVATE.privacy, 1.0, torch.zeros(10_000, 1))
    sizes = [len(batch) for batch in trainer._batches()]
    assert np.mean(sizes) == pytest.approx(5000, abs=100) and len(set(sizes)) > 1


def test_a_step_that_samples_no_record_still_adds_noise():
    settings = Federation(local_epochs=1, privacy={"sample_rate": "1%"})
    start = initial_weights(settings, 2, 0)
    model = network(settings, 2, start)
    privacy.DpSgd(settings, settings.privacy, 1.0, torch.ones(1, 2)).train(model, torch.ones(1))
    assert np.isfinite(flatten(model)).all() and (flatten(model) != start).all()


def test_dp_sgd_learns_from_features_far_from_zero():
    features = np.random.default_rng(0).normal(0.2, 0.1, (6000, 8)).astype(np.float32)
    labels = features[:, 0] > features[:, 1] + 0.05

    def learns():
        *_, last = federate(PRIVATE, [(features[i::2], labels[i::2]) for i in range(2)], 0)
        scores = Scorer(PRIVATE, 8, last.weights)(features)
        return roc_auc_score(labels, scores) > 0.95 and ((scores > 0) == labels).mean() > 0.85

    assert learns() or (learns() and learns())  # private noise cannot be seeded, so one bad draw is allowed


def test_laplace_noise_adds_up_to_the_total_epsilon():
    client = Client(LAPLACE, np.ones((4, 2000)), np.ones(4), seed=0, index=0)
    start = initial_weights(LAPLACE, 2000, 0)
    noise = client.update(0, start) - start
    scale, sensitivity = np.abs(noise).mean(), 2 * LAPLACE.privacy.update_clip
    assert LAPLACE.rounds * sensitivity / scale == pytest.approx(client.guarantee.epsilon, rel=0.04)
    assert noise.std() / scale == pytest.approx(np.sqrt(2), rel=0.04)  # a Gaussian's is 1.25
    assert (client.guarantee.epsilon, client.guarantee.unit) == (2, "one client's records")


@given(arrays(np.float32, 4, elements=st.floats(width=32)))
def test_laplace_clips_any_update(after):
    settings = Federation(privacy=Privacy(mechanism="laplace", epsilon=1e15, update_clip=1))
    sent = privacy.laplace(np.ones(4, np.float32), after, settings.privacy, privacy.guarantee(settings))
    assert np.abs(sent - 1).sum() <= 1 + 1e-5


def test_a_client_refuses_to_overspend_even_on_a_repeated_round():
    client, start = Client(LAPLACE, np.eye(2), np.arange(2), seed=0, index=0), initial_weights(LAPLACE, 2, 0)
    assert len({client.update(0, start).tobytes() for _ in range(LAPLACE.rounds)}) == LAPLACE.rounds
    with pytest.raises(RunError, match="budget is spent"):
        client.update(0, start)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("settings", [PRIVATE, LAPLACE], ids=["dp_sgd", "laplace"])
def test_forked_copies_of_one_client_draw_different_noise(settings):
    client, start = Client(settings, np.eye(2), np.arange(2), seed=0, index=0), initial_weights(settings, 2, 0)
    client.update(0, start)
    context = multiprocessing.get_context("fork")
    sent = context.Queue()
    for _ in range(2):
        context.Process(target=lambda: sent.put(client.update(1, start)), daemon=True).start()
    assert not np.allclose(sent.get(timeout=120), sent.get(timeout=120))
