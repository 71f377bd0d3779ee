import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from testbed.metrics import detection
from testbed.metrics.detection import Scored, Scorer
from testbed.metrics.detector_entry import _of_peers
from testbed.plan.truth import Span, Truth
from testbed.training import calibration


def measure(scores, threshold, decided, truth, names, placed, deadline=0.0):
    return Scorer(truth, 1 / 3600, deadline).measure(Scored("d", threshold, scores, decided, placed), names)


def measured(*alerting, dead=()):
    """100 windows of 3 s at two hosts. The first is attacked from 31 s to 59 s, in windows 10 to 19."""
    label, scores = np.zeros((2, 100), np.int8), np.zeros((2, 100))
    label[0, 10:20] = 1
    for cells in alerting:
        scores[cells] = 1
    for cells in dead:
        scores[cells] = np.nan
    decided = np.tile(np.arange(1, 101) * 3 + 0.25, (2, 1))
    return measure(scores, 0.5, decided, Truth(3, label, [Span("a", 31, 59, [0])]), ["x", "y"], np.ones(2, bool))


def test_time_to_detect_runs_from_the_first_packet_to_the_decision():
    result = measured(np.s_[0, 12:20], np.s_[1, 10:12])  # the second host is not targeted, and does not count
    assert (result["caught"], result["time_to_detect_s"]) == (1, 39.25 - 31)
    assert (result["precision"], result["recall"], result["fpr"]) == (0.8, 0.8, 2 / 190)
    assert result["any_host"]["recall"] == 1


@pytest.mark.parametrize(
    "alerting", [np.s_[0, 0:0], np.s_[0, 9:25], np.s_[0, 20:22]], ids=["silent", "ringing", "late"]
)
def test_a_miss_costs_30_s_if_the_attack_was_shorter(alerting):
    result = measured(alerting)
    assert (result["caught"], result["time_to_detect_s"]) == (0, 30)


def test_an_alert_that_stops_and_starts_again_catches():
    assert measured(np.s_[0, 9:12], np.s_[0, 13:15])["time_to_detect_s"] == 42.25 - 31


def test_an_alarm_that_never_stops_counts_120_an_hour():
    result = measured(np.s_[:, :])
    assert result["attack_free_hours"] == pytest.approx(80 * 3 / 3600)
    assert result["false_alerts_per_hour"] == pytest.approx(120)
    assert result["roc_auc"] == 0.5


def test_alerts_are_false_only_from_30_s_after_an_attack():
    assert measured(np.s_[:, 20:30])["false_alerts"] == 0
    assert measured(np.s_[0, 30], np.s_[1, 39])["false_alerts"] == 1
    assert measured(np.s_[0, 30], np.s_[1, 40])["false_alerts"] == 2


def test_a_dead_detector_misses_and_what_is_undefined_is_null():
    result = measured(dead=[np.s_[0, :]])
    assert (result["recall"], result["precision"], result["per_host"]["y"]["recall"]) == (0, None, None)
    assert result["roc_auc"] < 0.5


def test_time_in_which_no_detector_ran_is_not_counted_as_free_of_false_alerts():
    result = measured(np.s_[:, :], dead=[np.s_[:, 50:]])
    assert result["attack_free_hours"] == pytest.approx(30 * 3 / 3600)
    assert result["false_alerts_per_hour"] == pytest.approx(120)


def test_the_interval_is_the_exact_poisson_one():
    assert detection.rate_interval(5, 10) == pytest.approx([0.16235, 1.16683], abs=1e-5)
    assert detection.rate_interval(0, 1) == pytest.approx([0, 3.6889], abs=1e-4)


@given(st.integers(0, 999), st.floats(2, 40))
def test_the_threshold_is_the_lowest_that_keeps_the_budget(seed, per_hour):
    scores = np.random.default_rng(seed).normal(size=(3, 2400))
    found = calibration.calibrate([scores], [Truth(3, np.zeros((3, 2400), np.int8), [])], per_hour / 3600)
    over, at = (np.flatnonzero(a.any(axis=0)) for a in (scores > found.threshold, scores >= found.threshold))
    assert not len(over) or calibration.keeps_budget(over, 3, 2 * per_hour)
    assert not calibration.keeps_budget(at, 3, 2 * per_hour - 1e-9)
    assert detection.count_incidents(over, 3) < 2 * per_hour
    assert (found.method, str(found)) == ("budget", "the budget, on 2.0 attack-free hours")


@pytest.mark.parametrize(("per_hour", "lasting", "least"), [(4, 1, 0.2), (26, 1, 0.75), (26, 40, 0.3)])
def test_a_calibrated_rate_is_near_the_budget_and_seldom_far_over_it(per_hour, lasting, least):
    """A detector gives a uniform score to each of 400 events, which last one window or four incidents."""
    rng, rates = np.random.default_rng(0), []
    for _ in range(200):
        scores = np.zeros((400, 70))
        scores[:, :lasting] = rng.random((400, 1))
        truth = Truth(3, np.zeros((1, scores.size), np.int8), [])
        found = calibration.calibrate([scores.reshape(1, -1)], [truth], per_hour / (3 * scores.size))
        rates.append((1 - found.threshold) * 400 * np.ceil(lasting / 10) / per_hour)
    assert least < np.mean(rates) < 1 and np.mean(np.array(rates) > 1.25) <= 0.05


def test_too_little_quiet_time_falls_back_on_f1_and_says_so():
    truth = Truth(3, np.array([[0, 0, 1, 0, 1, 1]], np.int8), [])
    found = calibration.calibrate([np.array([[1.0, 2, 3, 4, 5, 6]])], [truth], 1 / 3600)
    assert (found.threshold, found.method, str(found).startswith("best validation F1")) == (2.5, "f1", True)


def test_a_rate_is_over_the_budget_only_if_its_whole_interval_is():
    flags = [detection.false_alert_figures(count, 10, 1 / 3600)["over_budget"] for count in (0, 17, 18)]
    assert flags == [False, False, True]


def delays(alerting, *spans, dead=np.s_[0:0], warm_up=0):
    scores = np.zeros((1, 100))
    scores[0, alerting], scores[0, dead] = 1, np.nan
    truth = Truth(3, np.zeros((1, 100), np.int8), [Span("a", *span, [0]) for span in spans])
    return detection.delays(scores, 0.5, truth.since(warm_up))


def test_an_attack_under_an_earlier_ones_alert_has_no_time():
    assert delays(np.s_[11:40], (31, 100), (60, 70)) == [(True, 5), (None, None)]
    assert delays(np.s_[11:40], (31, 100), (60, 70), warm_up=40) == [(None, None)]
    totals = detection.attack_figures(
        [{"name": "a", "caught": c, "time_to_detect_s": s} for c, s in [(True, 5), (None, None)]]
    )
    assert totals["per_name"]["a"] == {"attacks": 1, "caught": 1, "already_alerting": 1, "time_to_detect_s": 5}


def test_an_alert_that_outlasts_its_attack_by_over_30_s_excuses_no_miss():
    assert delays(np.s_[11:], (31, 50), (200, 240)) == [(True, 5), (False, 40)]


def test_a_detector_that_always_alerts_catches_nothing_from_the_start_or_after_a_restart():
    assert delays(np.s_[:], (0, 40), (20, 30), (150, 200), dead=np.s_[45:52]) == [(False, 40), (False, 30), (False, 50)]
    assert delays(np.s_[:14], (0, 40)) == [(True, 3)]


def test_the_first_targeted_host_to_decide_sets_the_time_to_detect():
    alerts, decided = np.zeros((3, 10), bool), np.arange(1, 11) * 3 + np.array([[0.1], [0.2], [0.3]])
    alerts[1, 5] = alerts[2, 3] = True
    truth = Truth(3, np.zeros((3, 10), np.int8), [Span("a", 4, 20, [1, 2])])
    assert detection.delays(alerts, 0.5, truth, decided) == [(True, pytest.approx(12.3 - 4))]
    assert detection.delays(alerts, 0.5, truth) == [(True, 12 - 4)]  # in calibration, at the window's end


def test_misses_count_in_the_mean_and_never_cost_less_than_a_catch():
    scores, decided = np.zeros((1, 10)), np.arange(1, 11)[None] * 3.0 + 0.5
    scores[0, 1] = 1
    truth = Truth(3, np.zeros((1, 10), np.int8), [Span("caught", 5, 9, [0]), Span("brief", 21, 21.5, [0])])
    result = measure(scores, 0.5, decided, truth, ["x"], np.ones(1, bool), deadline=1)
    assert (result["caught"], result["time_to_detect_s"]) == (1, (1.5 + 30) / 2)
    long_windows = Truth(60, np.zeros((1, 10), np.int8), [Span("brief", 121, 122, [0])])
    assert detection.delays(scores, 0.5, long_windows, deadline=1) == [(False, 60)]


def test_pooled_figures_leave_out_unlabelled_windows_and_hosts_without_the_detector():
    label = np.array([[1, 1, 0, 0, -1], [1, 1, 0, 0, 0]], np.int8)
    scores = np.array([[3, 1, 2, 0, 9], [np.nan] * 5])  # 1 is the threshold itself, and no alert
    result = measure(scores, 1, np.zeros((2, 5)), Truth(3, label, []), ["x", "y"], np.array([True, False]))
    figures = [result[name] for name in ("precision", "recall", "f1", "fpr", "roc_auc", "pr_auc")]
    assert figures == pytest.approx([0.5, 0.5, 0.5, 0.5, 0.75, (1 + 2 / 3) / 2])


def test_neither_attacks_nor_unlabelled_windows_raise_the_threshold():
    scores, label = np.random.default_rng(0).random((2, 2400)), np.zeros((2, 2400), np.int8)
    scores[:, 1000:1400], label[0, 1000:1200], label[1, 1200:1400] = 5, 1, -1
    found = calibration.calibrate([scores], [Truth(3, label, [Span("a", 3000, 3599, [0])])], 4 / 3600)
    assert 0.99 < found.threshold < 1


@pytest.mark.parametrize(("strayed", "heard", "named"), [(5, 15, False), (10, 30, True), (20, 100, False)])
def test_a_suspect_has_strayed_both_often_and_for_long(strayed, heard, named):
    opinions = {host: {"strayed": {"c": (strayed, heard)}} for host in "ab"}
    assert _of_peers(opinions) == {"suspects": {"c": strayed / heard} if named else {}}
