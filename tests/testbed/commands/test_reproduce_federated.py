import csv
import hashlib
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

from detector.federated.model import Scorer
from detector.federated.rounds import federate
from detector.federated.settings import Federation
from detector.federated.shards import split
from notation import InputError
from testbed.commands.reproduce import federated
from testbed.commands.reproduce.federated import arms
from testbed.commands.reproduce.federated.study import _differences
from testbed.results.csv_and_latex import write_table
from testbed.results.report.charts import Panel
from testbed.results.report.reproduction import save_reproduction
from testbed.training.federation import unsw_partition

COLUMNS = ["id", *unsw_partition.INPUTS, "attack_cat", "label"]
SHORT = Federation(aggregator="fedavg", rounds=2, local_epochs=1, batch_size=16)


def invent(path, first_id, count=200, **cells):
    """A file in the partition's layout, in which only the TTL tells attacks apart."""
    random = np.random.default_rng(first_id)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, restval=0)
        writer.writeheader()
        for row in range(count):
            flow = {"id": first_id + row, "proto": "tcp", "sbytes": random.integers(40, 9000)}
            writer.writerow(flow | {"sttl": 254 if row % 2 else 31, "label": row % 2} | (cells if row == 3 else {}))
    return path


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A short study of swapped files, of which the test file counts as the published one."""
    data, out, stages = tmp_path_factory.mktemp("data"), tmp_path_factory.mktemp("out"), []
    files = [invent(data / "=[bold]a_b.csv", 1), invent(data / "train.csv", 100_000, 1000, dur="")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(unsw_partition.SHA256, "test", hashlib.sha256(files[0].read_bytes()).hexdigest())
        patch.setattr(arms, "DP_SGD_SWEEP", (1,))
        metrics = federated.reproduce(files, out, lambda _, done: stages.append(done), settings=SHORT)
    return metrics, out, stages


def test_the_study_writes_its_metrics_tables_and_figures(study):
    metrics, out, stages = study
    assert json.loads((out / "metrics.json").read_text()) == metrics
    assert stages == sorted(stages) and (stages[0], stages[-1]) == (0, 1)
    figures = {path.stem for path in out.glob("*.pdf") if path.read_bytes().startswith(b"%PDF")}
    assert figures == {"curves_fedavg", "curves_fedadam", "curves_fedadagrad", "epsilon", "differences"}
    for name, rows in metrics["tables"].items():
        written = list(csv.DictReader((out / f"{name}.csv").read_text().splitlines()))
        assert [(float(r["tpr"]), float(r["fpr"])) for r in written] == [(r["tpr"], r["fpr"]) for r in rows]
        assert {row["data"] for row in written} == {"sample"}
        assert "not a reproduction" in (out / f"{name}.tex").read_text()


def test_the_study_says_what_it_was_given(study, capsys):
    metrics = study[0]
    assert [(f["rows"], f["published"], f["imputed_cells"]) for f in metrics["files"]] == [
        (1000, False, 1),
        (200, True, 0),
    ]
    federated.show(metrics)
    shown = capsys.readouterr().out
    for words in ("not a reproduction", "swapped", "=[bold]a_b.csv", "protects one record", "total epsilon"):
        assert words in shown
    assert max(map(len, shown.splitlines())) <= 80 and "…" not in shown


def test_arms_learn_the_ttl_unless_it_is_withheld(study):
    aucs = {row["arm"]: row["roc_auc"] for rows in study[0]["tables"].values() for row in rows}
    assert min(aucs[arm] for arm in ("Centralized", "FedAvg", "Local only", "Source TTL alone")) > 0.99
    assert max(aucs[f"{arm}, no TTL"] for arm in ("Centralized", "FedAvg", "Boosted trees")) < 0.62
    assert aucs["Alert on everything"] == 0.5


def test_differences_pair_each_round_with_the_centralized_epoch_of_the_same_seed():
    def run(*values):
        return {"curves": dict.fromkeys(arms.CURVES, values)}

    arm = arms.Arm("main", "FedAvg", SHORT, published="federated")
    row = _differences(arm, [run(0.5, 1.0)], [run(0.8, 0.9), run(0, 0)])
    assert (row["mad_tpr"], row["msd_tpr"]) == pytest.approx((0.2, 0.05))
    assert row["published_msd"] == 0.0082001


@given(st.lists(st.tuples(st.booleans(), st.integers(-3, 3)), max_size=40))
def test_measures_agree_with_their_definitions(pairs):
    labels, scores = map(np.array, zip((True, 1), (False, 1), *pairs, strict=True))
    measured = arms.measures(labels, scores)
    assert measured["roc_auc"] == pytest.approx(reference.roc_auc_score(labels, scores))
    assert measured["f1"] == pytest.approx(reference.f1_score(labels, scores > 0))
    assert (measured["tpr"], measured["fpr"]) == ((scores[labels] > 0).mean(), (scores[~labels] > 0).mean())
    enough = [level for level in range(-3, 4) if (scores[labels] >= level).mean() >= 0.9531]
    assert measured["fpr_at_tpr_0.9531"] == (scores[~labels] >= max(enough)).mean()


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"dur": "1,500"}, r':5: dur is "1,500", not a number'),
        ({"sbytes": "inf"}, r':5: sbytes is "inf"'),
        ({"rate": "-1"}, r':5: rate is "-1"'),
        ({"label": ""}, r':5: label is "", not 0 or 1'),
    ],
)
def test_a_bad_cell_is_refused_with_its_line(tmp_path, cells, message):
    with pytest.raises(InputError, match=message):
        unsw_partition.read(invent(tmp_path / "a.csv", 1, **cells))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: b"", "is empty"),
        (lambda text: text.partition(b"\n")[0], "no records"),
        (lambda text: text[:-20], "cut inside its last line"),
        (lambda text: text.replace(b"sttl", b"ttl"), 'one column "sttl"'),
        (lambda text: text.replace(b",1\r", b",0\r"), "the same label"),
        (lambda text: text.decode().encode("utf-16"), "not UTF-8 text"),
    ],
)
def test_a_damaged_file_is_refused_with_its_cause(tmp_path, damage, message):
    path = invent(tmp_path / "a.csv", 1)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        unsw_partition.read(path)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: "UNSW-NB15, training set\n\n" + text.upper().replace(",", "\t"),
        lambda text: text.replace("\n", "\n" + "," * (len(COLUMNS) - 1) + "\n"),
    ],
)
def test_a_resaved_partition_reads_as_the_clean_one(tmp_path, resave):
    clean = invent(tmp_path / "a.csv", 1, dur=0.25)
    (tmp_path / "b.csv").write_text(resave(clean.read_text()))
    table = unsw_partition.read(tmp_path / "b.csv").table
    assert table.equals(unsw_partition.read(clean).table) and table["dur"][3] == 0.25


def test_the_files_must_be_two_that_exist_and_share_no_rows(tmp_path):
    path = invent(tmp_path / "a.csv", 1)
    for files, message in (([path], "two files"), ([path, tmp_path / "b"], "No such"), ([path, path], "also in")):
        with pytest.raises(InputError, match=message):
            unsw_partition.read_pair(files)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("unsw-floats-ruined-by-spreadsheet.csv", "a spreadsheet took its decimal point"),
        ("unsw-raw-rows-under-partition-header.csv", "raw UNSW-NB15 rows"),
    ],
)
def test_files_that_were_published_damaged_are_refused(shared_data, name, cause):
    with pytest.raises(InputError, match=cause):
        unsw_partition.read(shared_data / "damaged" / name)


def test_real_partitions_are_told_apart_and_learned(shared_data):
    folder = shared_data / "unsw-nb15-partition"
    train, test, swapped = unsw_partition.read_pair(
        [folder / "UNSW_NB15_testing-set.csv", folder / "UNSW_NB15_training-set.sample17535.csv"]
    )
    assert swapped and test.sha256 == unsw_partition.SHA256["test"] and len(train.labels) == 17_535
    settings, features, labels = Federation(aggregator="fedavg", rounds=3), train.features(), train.labels
    *_, last = federate(settings, [(features[rows], labels[rows]) for rows in split(settings, labels, 0)], 0)
    scores = Scorer(settings, features.shape[1], last.weights)(test.features())
    assert reference.roc_auc_score(test.labels, scores) > 0.97


def test_text_stays_text_in_tables_and_figures(tmp_path):
    rows = [{"name": "=1+1", "x": -0.123456}, {"name": "[a]_\\input{b} 5%\n$&", "x": None, "@y": 82332}]
    write_table(tmp_path, "t", "100% #1", rows)
    with (tmp_path / "t.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [
            ["name", "x", "'@y"],
            ["'=1+1", "-0.123456", ""],
            [rows[1]["name"], "", "82332"],
        ]
    latex = (tmp_path / "t.tex").read_text().splitlines()
    assert r"\caption{100\% \#1}" in latex and r"=1+1 & -0.1235 & -- \\" in latex
    assert r"{[}a]\_\textbackslash{}input\{b\} 5\% \$\& & -- & 82,332 \\" in latex
    broken = r"$\nosuchmacro{$"
    metrics = {"study": "federated", "data": "sample", "data_note": broken, "files": []}
    figures = {"f": (broken, [Panel(broken, broken, {broken: [(1, 3), (2, 4)]}, {"_a": 3})])}
    save_reproduction(tmp_path, metrics, {"t": ("", rows)}, figures)
    assert (tmp_path / "f.pdf").read_bytes().startswith(b"%PDF")
