import numpy as np
import pytest

from testbed.metrics.limit import cusum_delay, limits


def test_the_optimal_cusums_delay_is_that_of_a_simulated_one():
    rng, honest, added, quiet = np.random.default_rng(0), 12.0, 6.0, 200
    thresholds, sums = np.linspace(2, 5, 31)[:, None], np.zeros((31, 2000))

    def step(sums, mean):
        return np.maximum(sums + rng.poisson(mean, sums.shape[-1]) * np.log1p(added / honest) - added, 0)

    alerts = np.zeros(len(thresholds))
    for _ in range(600):
        sums = step(sums, honest)
        alerts += (sums > thresholds).mean(axis=1) / 600
        sums[sums > thresholds] = 0
    best = np.abs(alerts - 1 / quiet).argmin()
    delays, sums, waiting = (part := rng.random(2000)).copy(), step(sums[best], honest + part * added), True
    for _ in range(100):
        waiting &= sums <= thresholds[best]
        delays, sums = delays + waiting, step(sums, honest + added)
    assert cusum_delay(honest, added, quiet) == pytest.approx(delays.mean(), rel=0.06)


def test_only_an_attack_with_honest_look_alikes_has_a_limit(make_site):
    attacks = "{quiet: {kind: abandoned_connections, from: bot, to: store, rate: 2/s}, flood: {kind: http_flood}}"
    assert not limits(make_site(f"attacks={attacks}").scenario)
    assert [*limits(make_site(f"attacks={attacks}", "traffic.browsing.abandon=10%").scenario)] == ["quiet"]
