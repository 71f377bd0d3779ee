import csv
import hashlib
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn import metrics as reference

from detector.interface import Episode
from detector.settings import LearnerOptions
from notation import InputError
from testbed.commands.reproduce import decentralized
from testbed.commands.reproduce.decentralized import arms, comparison, study, windows
from traffic.readers.logs.formats import UNSW_NAMES

START = 1_500_000_000  # a multiple of the window
SERVER, VICTIM = "149.171.126.0", "149.171.126.10"
BRIEF = LearnerOptions(updates=10)


def flow(to, second, label=0, **cells):
    usual = {"srcip": "10.0.0.1", "proto": "tcp", "state": "FIN", "service": "-", "sport": 5000, "dsport": 80}
    usual |= {"dur": 0.5, "spkts": 4, "dpkts": 4, "sbytes": 9000 if label else 300, "dbytes": 400}
    times = {"stime": START + second - 5, "ltime": START + second}
    return usual | times | {"dstip": to, "label": label, "attack_cat": "DoS" * label} | cells


def invent(path, flows):
    with path.open("w", newline="") as file:
        csv.DictWriter(file, UNSW_NAMES, restval=0).writerows(flows)
    return path


def traffic(first=0, last=100):
    """A server that is always busy, and a victim that gets an attack, a benign flow or nothing in each window."""
    kinds = np.random.default_rng(0).integers(3, size=last).tolist()
    benign = [flow(SERVER, 3 * n) for n in range(first, last)]
    return benign + [flow(VICTIM, 3 * n, kinds[n]) for n in range(first, last) if kinds[n] < 2]


def grid_of(path):
    return windows.summarise(windows.read([path])[0], str(path))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A short study of four files that count as the published ones."""
    data, out, stages = tmp_path_factory.mktemp("data"), tmp_path_factory.mktemp("out"), []
    files = [invent(data / f"[bold]{n}.csv", traffic(25 * n, 25 * n + 25)) for n in range(4)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(windows, "SHA256", {hashlib.sha256(file.read_bytes()).hexdigest() for file in files})
        metrics = decentralized.reproduce(files, out, lambda _, done: stages.append(done), seeds=2, options=BRIEF)
    return metrics, out, stages


def test_the_study_writes_its_metrics_tables_and_figures(finished):
    metrics, out, stages = finished
    assert json.loads((out / "metrics.json").read_text()) == metrics and metrics["data"] == "published"
    assert stages == sorted(stages) and (stages[0], stages[-1]) == (0, 1)
    assert {path.stem for path in out.glob("*.pdf")} == {"attacks", "system", "hosts"}
    assert {path.stem for path in out.glob("*.tex")} == {*metrics["tables"], "files"}
    written = list(csv.DictReader((out / "hosts.csv").read_text().splitlines()))
    assert [float(row["f1"]) for row in written] == [row["f1"] for row in metrics["tables"]["hosts"]]
    shared = next(row for row in written if (row["arm"], row["episode"]) == ("Shared", "3"))
    assert (shared["host"], shared["published_f1"], shared["runs"]) == (VICTIM, "0.956", "2")
    assert [row["published_f1"] for row in metrics["tables"]["recorded"][:4]] == [0.895, 0.911, 0.914, None]
    assert not any(row["published_f1"] for row in metrics["tables"]["busy"])


def test_the_tables_score_the_last_fifth(finished):
    late = [row for row in traffic() if row["ltime"] >= START + 3 * 80 and row["dstip"] == VICTIM]
    attacks = sum(row["label"] for row in late)
    for test, alerts in {"recorded": len(late), "busy": 20}.items():
        rule = next(row for row in finished[0]["tables"][test] if row["arm"] == "Any flow")
        assert (rule["precision"], rule["recall"]) == (attacks / alerts, 1)
        assert finished[0]["tables"][f"{test}_paired"][0]["f1_baseline"] == rule["f1_all_hosts"]


def test_one_published_file_of_four_is_a_sample_everywhere(tmp_path, monkeypatch, capsys):
    path = invent(tmp_path / "[bold]a.txt", traffic())
    monkeypatch.setattr(windows, "SHA256", {hashlib.sha256(path.read_bytes()).hexdigest(), "b", "c", "d"})
    metrics = decentralized.reproduce([path], tmp_path, lambda *_: None, seeds=1, options=BRIEF)
    decentralized.show(metrics)
    shown = capsys.readouterr().out
    assert metrics["data"] == "sample" and "1 of the 4" in metrics["data_note"]
    for text in (shown, *(file.read_text() for file in [tmp_path / "report.html", *tmp_path.glob("*.tex")])):
        assert "not a reproduction" in text
    assert "[bold]a.txt" in shown and "…" not in shown and max(map(len, shown.splitlines())) <= 80


def test_a_window_sums_the_flows_that_end_in_it_and_long_silences_vanish(tmp_path):
    late = 10**6 * 3
    extra = [flow(VICTIM, late, sbytes=100, proto="udp"), flow(VICTIM, late + 2, 1, sbytes=300, dsport=8080)]
    grid = grid_of(invent(tmp_path / "a.csv", [*traffic(), *extra, flow("10.9.9.9", 0)]))
    assert grid.names == ["10.9.9.9", SERVER, VICTIM] and grid.peer_group.tolist() == [0, 1, 1]
    assert grid.label.shape == (3, 101) and grid.label[:, -1].tolist() == [0, 0, 1]
    assert not grid.windows[:2, -1].any()
    last = dict(zip(windows.WIDE, grid.windows[2, -1], strict=True))
    counts = {"flows": 2, "sbytes_sum": 400, "sbytes_mean": 200, "sbytes_min": 100, "ports": 2, "sbytes_8": 1}
    assert {name: np.expm1(last[name]) for name in counts} == pytest.approx(counts, rel=1e-5)
    assert (last["udp"], last["low_ports"]) == (0.5, 0.5)


def test_no_feature_holds_a_label_an_address_a_ttl_or_the_time(tmp_path):
    tells = {"srcip": "10.6.6.6", "sttl": 254, "dttl": 252, "ct_state_ttl": 1, "tcprtt": 0.1, "ct_dst_ltm": 9}
    changed = [row | tells | {"label": 0, "attack_cat": "", "ltime": row["ltime"] + 3000} for row in traffic()]
    one, other = grid_of(invent(tmp_path / "a.csv", traffic())), grid_of(invent(tmp_path / "b.csv", changed))
    assert np.array_equal(one.windows, other.windows) and one.label.any() and not other.label.any()


def echo():
    """Host 0 is under attack whenever its neighbour's traffic is high; its own says nothing."""
    features = np.random.default_rng(0).choice([-1, 1], (2, 500, 2)).astype(np.float32)
    return Episode(["a", "b"], np.zeros(2, int), features, np.tile(features[1, :, 0] > 0, (2, 1)).astype(np.int8))


@pytest.mark.parametrize(("arm", "hears"), [("Independent", False), ("With DGI", True), ("Shared", True)])
def test_every_arm_learns_and_only_the_independent_one_is_blind_to_its_neighbour(arm, hears):
    *earlier, scores = arms.train(arm, echo(), 400, 0)
    areas = [comparison.measures(scores[host], echo().label[host, 400:])["roc_auc"] for host in (0, 1)]
    assert len(earlier) == 2 and areas[1] > 0.95
    assert areas[0] > 0.85 if hears else areas[0] < 0.7


def test_fine_tuning_moves_the_encoder():
    encoder, features = arms.OnlineEncoder(2, np.zeros(2, int)), torch.from_numpy(echo().windows)
    before = encoder.extend(features)
    encoder.fine_tune(features)
    after = encoder.extend(features)
    assert torch.equal(after[..., :2], features) and not torch.allclose(before, after)


@pytest.mark.parametrize(
    "method",
    [
        *study.BASELINES.values(),
        lambda grid, start: comparison.default_detector(grid, start, seed=0, options=BRIEF),
        lambda grid, start: list(arms.train("With DGI", grid, start, 0))[-1],
    ],
)
def test_no_method_sees_later_windows_or_the_labels_it_is_scored_on(tmp_path, method):
    grid = grid_of(invent(tmp_path / "a.csv", traffic()))
    other = replace(grid, windows=grid.windows.copy(), label=grid.label.copy())
    other.label[:, 40:] ^= 1
    other.windows[:, 90:] *= 5
    assert method(grid, 40)[:, :50] == pytest.approx(method(other, 40)[:, :50], abs=1e-5)


def test_measures_agree_with_scikit_learn():
    random = np.random.default_rng(0)
    label = random.integers(2, size=300)
    scores = random.normal(label - 0.3)
    found = comparison.measures(scores, label)
    for name in ("precision", "recall", "accuracy", "f1", "balanced_accuracy"):
        assert found[name] == pytest.approx(getattr(reference, f"{name}_score")(label, scores > 0))
    assert found["roc_auc"] == pytest.approx(reference.roc_auc_score(label, scores))
    assert found["fpr"] == (scores[label == 0] > 0).mean()
    assert comparison.measures(-np.ones(3), np.zeros(3))["f1"] is None


def test_the_bootstrap_is_paired_and_keeps_bursts_together():
    label = np.ones((1, 400), np.int8)
    burst, spread = np.arange(400)[None, None] >= 80, np.arange(400)[None, None] % 5 > 0
    assert comparison.f1_interval(burst, burst, label) == [0, 0]
    (low, high), even = (comparison.f1_interval(alerts, label[None] > 0, label) for alerts in (burst, spread))
    assert even == pytest.approx([-1 / 9] * 2) and low < -0.17 and -0.07 < high < 0


def test_the_published_tables_are_whole_and_their_roc_auc_is_balanced_accuracy():
    rows = study.published()
    assert len(rows) == 3 * 3 * 11
    for precision, recall, accuracy, f1, balanced in (row.values() for row in rows.values()):
        attacks = (1 - accuracy) / (1 - recall + recall * (1 / precision - 1))  # their share
        fpr = attacks * recall * (1 / precision - 1) / (1 - attacks)
        assert (f1, balanced) == pytest.approx((2 / (1 / precision + 1 / recall), (recall + 1 - fpr) / 2), abs=0.003)


@pytest.mark.parametrize(
    ("flows", "copies", "words"),
    [
        (traffic(), 2, "give each file once"),
        (traffic(0, 99), 1, "at least 100 windows"),
        (traffic() + [flow(f"10.1.{n}.1", 0) for n in range(250)], 1, "252 destinations"),
        ([row for row in traffic() if not row["label"] or row["ltime"] < START + 200], 1, "last 20%.* no attack"),
        ([flow(VICTIM, 3 * n, 1) for n in range(100)], 1, "first 30%.* no benign"),
        ([*traffic(), flow(VICTIM, 0, dur=-2)], 1, "dur"),
    ],
)
def test_data_that_cannot_be_studied_is_refused(tmp_path, flows, copies, words):
    with pytest.raises(InputError, match=rf"a\.csv.*{words}"):
        decentralized.reproduce([invent(tmp_path / "a.csv", flows)] * copies, tmp_path, lambda *_: None)


def test_the_any_flow_rule_on_the_real_sample(shared_data):
    flows, _ = windows.read([shared_data / "unsw-nb15" / "UNSW-NB15_1.first20000.csv"])
    for table, hosts, f1 in ((flows, 29, 0.82), (windows.busy_victims(flows), 19, 0.57)):
        grid = windows.summarise(table, "")
        assert grid.label.shape == (hosts, 256)
        found = comparison.measures(comparison.any_flow(grid, 204), grid.label[:, 204:])
        assert found["f1"] == pytest.approx(f1, abs=0.01)
