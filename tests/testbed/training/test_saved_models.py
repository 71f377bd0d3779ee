import hashlib
import json
import os
import pickle
import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier

from detector.interface import Detector, Episode, TrainingData, score_episode
from detector.learning.trees import Trees
from detector.settings import CATALOGUE, Choice
from detector.window import FEATURES
from notation import InputError
from testbed.commands.bundle import moved, pack
from testbed.commands.check import estimate
from testbed.config.scenario import open_scenario
from testbed.plan.site import open_site
from testbed.training.data_set import DataSet
from testbed.training.prepare import prepare

STORED = Path(__file__).parents[2] / "stored" / "models-1"
NOISY = """
import random

class Noisy:
    def __init__(self, table):
        self.weight = float(open(table).read())

    def fit(self, train, validation):
        self.usual = train["syns"].mean() + random.random()

    def share(self, window):
        return [window["syns"]]

    def score(self, window, peers):
        return self.weight * sum(peer.values[0] for peer in peers) - self.usual + random.random()
"""


def models(site):
    return {model.name: model for model in prepare(site, lambda *_: None)[0]}


def handshakes(counts):
    """Classed flows to port 80, from (hosts, windows, 2) counts of those that are half-open and those abandoned."""
    window, agent, outcome = np.indices(counts.swapaxes(0, 1).shape).reshape(3, -1)
    columns = window, agent, np.full_like(agent, 6 << 16 | 80), (6 + outcome) << 18, counts[agent, window, outcome]
    return np.column_stack(columns).astype(np.int32)


def invented(hosts=3, windows=12):
    """Counts that no library's random generator shapes."""
    counts = np.arange(hosts * windows * len(FEATURES)).reshape(hosts, windows, -1) ** 2 % 13
    names = [f"web{n + 1}" for n in range(hosts)]
    label, classed = np.zeros((hosts, windows), np.int8), handshakes(counts[..., :2])
    return Episode(names, np.zeros(hosts, int), counts.astype(np.float32), label, classed=classed)


@pytest.fixture
def stored(tmp_path, make_site):
    """Makes the site of a copy of the stored models, with only one of them."""
    folder = shutil.copytree(STORED, tmp_path / "stored")

    def only(name, *settings, entry=None):
        written = open_scenario(folder / "scenario.yaml")
        run = [e for e in written.data["detectors"]["run"] if name in str(e)][:1]
        run = json.dumps(entry or run).replace("Mean/", f"{folder}/Mean/")
        load = [f"detectors.run={run}", "detectors.load=null", f"detectors.load.{name}={folder / name}"]
        return make_site(*load, *settings, scenario=folder / "scenario.yaml")

    only.folder = folder
    return only


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(DataSet, "data", property(lambda _: pytest.fail("it asked for training data")))


def test_saved_models_give_identical_scores_elsewhere_with_no_training(testbed, tmp_path, monkeypatch):
    (tmp_path / "noisy.py").write_text(NOISY)
    (tmp_path / "table.txt").write_text("0.5")
    run = f"[{{use: ppo_dgi, updates: 20}}, {{use: '{tmp_path}/noisy.py:Noisy', table: {tmp_path}/table.txt}}]"
    first = testbed.run(
        STORED / "scenario.yaml", detectors__run=run, detectors__load="null", detectors__false_alerts="600/h"
    )
    elsewhere = shutil.move(first.folder, tmp_path / "elsewhere")
    first.folder = Path(elsewhere)
    (tmp_path / "noisy.py").unlink()
    (tmp_path / "table.txt").unlink()
    monkeypatch.setenv("TESTBED_CACHE", str(tmp_path / "empty"))
    load = f"{{ppo_dgi: {elsewhere}/models/ppo_dgi, Noisy: {elsewhere}/models/Noisy}}"
    second = testbed.fresh.run(first.folder / "scenario.yaml", detectors__load=load)
    assert second.table("scores").equals(first.table("scores"))
    assert second.table("scores")["score"].n_unique() > 25
    assert second.metrics["detectors"] == first.metrics["detectors"]
    assert not (tmp_path / "empty").exists()  # nothing was even simulated
    shutil.rmtree(elsewhere)
    assert set(models(open_site(second.scenario()))) == {"ppo_dgi", "Noisy"}  # from its own copies


def test_stored_models_still_load_and_score_as_they_did(make_site, no_training):
    loaded = models(make_site(scenario=STORED / "scenario.yaml"))
    expected = json.loads((STORED / "scores.json").read_text())
    assert set(loaded) == set(expected)
    for name, model in loaded.items():
        np.testing.assert_allclose(score_episode(model.load(), invented()), expected[name], atol=1e-4, rtol=1e-4)
        assert model.threshold == json.loads((STORED / name / "model.json").read_text())["threshold"]


def test_every_built_in_detector_that_learns_can_be_saved():
    for name, entry in CATALOGUE.items():
        kind = pkgutil.resolve_name(entry.where)
        assert kind.fit is Detector.fit or (kind.save is not Detector.save and kind.restore is not Detector.restore), (
            name
        )


def attacked(seed):
    random = np.random.default_rng(seed)
    label = np.tile(np.arange(64) % 32 > 23, (3, 1)).astype(np.int8)
    windows = random.poisson(5 + 2 * label[..., None] * (np.arange(len(FEATURES)) % 3 == 0)).astype(np.float32)
    return Episode(["a", "b", "c"], np.zeros(3, int), windows, label, classed=handshakes(windows[..., :2]))


@pytest.mark.parametrize(
    "entry",
    [
        {"use": "cusum_pooled"},
        {"use": "novelty_pooled"},
        {"use": "autoencoder"},
        {"use": "any_flow"},
        {"use": "ppo_dgi", "updates": 2, "policy": "host"},
        {"use": "ppo", "updates": 2, "memory": False},
    ],
    ids=lambda entry: entry["use"],
)
def test_a_restored_detector_scores_to_the_bit_as_the_fitted_one(entry):
    choice = Choice(**entry)
    fitted, restored = (pkgutil.resolve_name(choice.entry.where)(choice.options()) for _ in range(2))
    data = [attacked(0)], [attacked(1)]
    fitted.fit(
        TrainingData(lambda: data[0], lambda: data[1], lambda s, _: (0, float(s[0].max())), 1, 0, lambda _: None)
    )
    restored.restore(fitted.save())
    assert restored.width == fitted.width
    assert np.array_equal(score_episode(restored, attacked(2)), score_episode(fitted, attacked(2)))


def test_trees_score_to_the_bit_as_scikit_learn_does():
    episode, windows = attacked(0), attacked(1).windows
    windows[0, :9, ::3] = np.nan
    theirs = HistGradientBoostingClassifier(early_stopping=False, random_state=0)
    theirs.fit(episode.windows.reshape(-1, len(FEATURES)), episode.label.ravel())
    ours = 2 * Trees.restored(Trees.fitted([episode]).save()).blend(np.zeros((3, 64), np.float32), windows)
    assert np.array_equal(ours.ravel(), theirs.decision_function(windows.reshape(-1, len(FEATURES))).astype(np.float32))


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("ppo_dgi", ["detectors.window=2s"], "windows of 1s, not 2s; set `detectors.window: 1s`"),
        ("ppo_dgi", ["detectors.run.0.hidden=8"], "`hidden: 4`, and here that is 8"),
        ("ppo_dgi", ["detectors.false_alerts=1/h"], "for 60 false alerts an hour, not 1; add"),
        ("ppo_dgi", ["topology.subnets.inside.hosts.web=4"], "never met web4"),
        ("any_flow", ["topology.subnets.inside.hosts.web=4"], "never met web4"),
        ("cusum_pooled", ["topology.subnets.inside.hosts.web=4"], "other hosts or peer groups"),
        ("cusum_pooled", ["gossip.graph=learned"], "other hosts or peer groups"),
        ("Mean", ["detectors.run=[{use: cusum, name: Mean}]"], "no model of cusum; .*detector.py:Mean`, if you trust"),
        ("always", ["detectors.load.always=nowhere"], '--set: detectors.load.always: no model.json in "nowhere"'),
        ("always", ["detectors.run=[cusum]"], '"always" is not in `detectors.run`'),
        ("always", ["detectors.thresholds.always=high"], '"high" is no threshold'),
    ],
)
def test_a_model_that_does_not_fit_is_refused_with_the_cause(stored, no_training, name, settings, cause):
    for use in (estimate, models):
        with pytest.raises(InputError, match=cause):
            use(stored(name, *settings))


def test_a_plugin_that_has_changed_is_refused(stored, tmp_path):
    (tmp_path / "mean.py").write_text((STORED / "Mean" / "detector.py").read_text().replace("- self", "+ self"))
    with pytest.raises(InputError, match="is not the file that it was fitted with"):
        models(stored("Mean", entry=[f"{tmp_path}/mean.py:Mean"]))


def rewrite(folder, described=(), **arrays):
    np.savez(folder / "arrays.npz", **dict(np.load(folder / "arrays.npz")) | arrays)
    description = json.loads((folder / "model.json").read_text())
    description["arrays_sha256"] = hashlib.sha256((folder / "arrays.npz").read_bytes()).hexdigest()
    (folder / "model.json").write_text(json.dumps(description | dict(described)))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: rewrite(folder, {"format": 2}), "by a later release; upgrade"),
        (lambda folder: rewrite(folder, {"features": ["syns"]}), "reads other features"),
        (lambda folder: rewrite(folder, {"threshold": None}), "model.json is damaged .threshold"),
        (lambda folder: rewrite(folder, weights=np.array([{}])), "not as a run writes it"),  # which is a pickle
        (lambda folder: rewrite(folder, weights=np.zeros((1, 3))), "arrays are not those of cusum_pooled"),
        (lambda folder: rewrite(folder, **{"vetting.spread": np.zeros(2)}), "arrays are not those of cusum_pooled"),
        (lambda folder: os.truncate(folder / "arrays.npz", 99), "arrays.npz is damaged"),
        (lambda folder: os.truncate(folder / "model.json", 99), "is not JSON"),
        (lambda folder: (folder / "arrays.npz").unlink(), "cannot read arrays.npz"),
    ],
)
def test_a_damaged_model_is_refused(stored, damage, cause):
    damage(stored.folder / "cusum_pooled")
    with pytest.raises(InputError, match=cause):
        models(stored("cusum_pooled"))


def test_a_description_saved_by_a_windows_editor_still_loads(stored):
    file = stored.folder / "always" / "model.json"
    file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    assert models(stored("always"))["always"].threshold == 0.5


def test_a_given_threshold_skips_calibration(stored, no_training):
    [model] = models(stored("autoencoder", "detectors.thresholds.autoencoder=7", "detectors.false_alerts=1/h")).values()
    assert (model.threshold, model.calibration.method) == (7, "given")


def test_a_loaded_model_is_calibrated_and_vets_on_other_hosts_when_asked(stored):
    more = "topology.subnets.inside.hosts.web=4", "detectors.thresholds.cusum_pooled=calibrate"
    before, after = (models(stored("cusum_pooled", *settings))["cusum_pooled"] for settings in ((), more))
    assert after.hash == before.hash and after.calibration.method == "budget" and after.threshold != before.threshold
    assert np.isfinite(score_episode(after.load(), invented(hosts=4))).all()


def test_a_loaded_model_travels_to_a_cluster(tmp_path, no_training):
    folder = shutil.copytree(STORED, tmp_path / "here")
    written = open_scenario(folder / "scenario.yaml", ["detectors.run=[any_flow]", "detectors.load=null"])
    bundle, [packed] = pickle.loads(
        pickle.dumps(pack([written.with_setting(f"detectors.load.any_flow={folder}/any_flow")]))
    )
    shutil.rmtree(folder)
    assert set(models(open_site(moved(packed, bundle.unpack(tmp_path))))) == {"any_flow"}


def test_loading_and_saving_cusum_does_not_import_torch(stored):
    site = stored("cusum_pooled")
    program = "import pickle, sys; from testbed.training.prepare import prepare;"
    program += (
        "[model], _ = prepare(pickle.load(sys.stdin.buffer), print); print(len(model.files), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], input=pickle.dumps(site)).split() == [
        b"2",
        b"False",
    ]


COUNTING = """
class Counting:
    {declaration}

    def __init__(self, table, drift=0):
        pass

    def fit(self, train, validation):
        with open(__file__ + ".fits", "a") as file:
            file.write("x")

    def score(self, window, peers):
        return 0
"""


@pytest.fixture
def fits(tmp_path, make_site, monkeypatch):
    """Prepares a plug-in, and tells whether that fitted it."""
    monkeypatch.setattr("testbed.training.sizing.TRAIN_WINDOWS", 400)
    (tmp_path / "data").mkdir()
    for name in ("table.txt", "layers.py", "data/rows.csv"):
        (tmp_path / name).write_text("1")

    def run(declaration, *settings):
        (tmp_path / "own.py").write_text(COUNTING.format(declaration=declaration))
        (log := tmp_path / "own.py.fits").write_text("")
        entry = f"detectors.run=[{{use: '{tmp_path}/own.py:Counting', table: {tmp_path}/table.txt}}]"
        own = entry, "detectors.load=null", "detectors.false_alerts=600/h", *settings
        models(make_site(*own, scenario=STORED / "scenario.yaml"))
        return log.read_text() == "x"

    return run


def test_a_plugin_that_declares_nothing_is_fitted_for_each_run(fits):
    assert fits("") and fits("")


def test_a_fit_is_reused_until_something_that_it_declares_changes(fits, tmp_path):
    declared = 'depends_on = ["layers.py", "data"]'
    assert fits(declared)
    assert not fits(declared) and not fits(declared, "seed=9") and not fits(declared, "detectors.thresholds.Counting=1")
    assert fits(declared, "detectors.run.0.drift=1") and fits(declared, "detectors.training.seed=1")
    assert fits(declared + "  # edited")
    for name in ("table.txt", "layers.py", "data/rows.csv", "data/new.csv"):
        (tmp_path / name).write_text("2")
        assert fits(declared), name


@pytest.mark.parametrize(("value", "cause"), [('["gone.py"]', "gone.py., which is not there"), ("True", "list files")])
def test_a_wrong_declaration_is_refused(fits, value, cause):
    with pytest.raises(InputError, match=cause):
        fits(f"depends_on = {value}")
