"""A folder of results repeats its run with nothing else of the first machine."""

import html
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from notation import InputError
from testbed import Results, load
from testbed.config.files import identity
from testbed.config.scenario import cells, validate
from testbed.results import copies
from testbed.results.report.page import Page
from testbed.results.report.run import add_repeat

WEIGHTED = """
import random

class Mine:
    def __init__(self, weights, mode="fast"):
        self.weight = float(open(weights).read()) + random.random()

    def score(self, window, peers):
        return self.weight * window["syns"] + random.random()
"""


@pytest.fixture
def home(small, tmp_path, monkeypatch):
    (home := tmp_path / "first machine").mkdir()
    (home / "other").mkdir()
    files = {"mine.py": WEIGHTED, "w.txt": "2", "other/w.txt": "3", "other/mine.py": WEIGHTED + "# another\n"}
    files["base.yaml"] = f"extends: {small}\ngossip: null\ndetectors: {{false_alerts: 120/h}}"
    files["trained_on.yaml"] = "extends: own.yaml\nattacks: {flood: {rate: 70/s}}"
    run = "[{use: 'mine.py:Mine', weights: w.txt}]"
    files["own.yaml"] = f"extends: base.yaml\ndetectors: {{training: {{scenario: trained_on.yaml}}, run: {run}}}"
    for name, content in files.items():
        (home / name).write_text(content)
    monkeypatch.chdir(home)
    return home


def test_a_moved_run_repeats_exactly_once_the_originals_are_gone(home, tmp_path, monkeypatch):
    load("own.yaml").run("simulate", "out", quiet=True)
    first = Results(shutil.move(home / "out", tmp_path / "moved"))
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(home)
    assert not [path for path in first.folder.rglob("*.*") if b"first machine" in path.read_bytes()]
    again = load(first.folder / "scenario.yaml").run("simulate", "again", quiet=True)
    for name in ("scenario.yaml", "manifest.json", "metrics.json", "scores.parquet"):
        assert (again.folder / name).read_bytes() == (first.folder / name).read_bytes()


@pytest.mark.parametrize(
    "sweep",
    [
        {"detectors.run.0.weights": ["w.txt", "other/w.txt"], "detectors.run.0.use": ["mine.py:Mine"]},
        {"detectors.run": [["always"], [{"use": "other/mine.py:Mine", "weights": "base.yaml"}], "mine.py:Mine"]},
        {"detectors.training": [{"scenario": "base.yaml"}, {"scenario": None}, {"seed": 1}]},
        {"detectors.window": ["1s", "200ms", "3s"]},
    ],
)
def test_a_saved_sweep_has_the_same_cells(home, tmp_path, monkeypatch, sweep):
    def described(written):
        scenarios = [validate(cell) for _, cell in cells(written)]
        return [
            (
                [choice.use if choice.entry else identity(choice) for choice in scenario.detectors.run],
                scenario.detectors.training.scenario and load(scenario.detectors.training.scenario).settings["attacks"],
                scenario.gossip.deadline,
            )
            for scenario in scenarios
        ]

    experiment = load("own.yaml").change({"sweep": sweep})
    before, saved = described(experiment.written), copies.Copies(validate(experiment.written))
    saved.add_sweep(experiment.written, cells(experiment.written))
    saved.save(tmp_path)
    monkeypatch.chdir("/")
    shutil.rmtree(home)
    assert described(load(tmp_path / "scenario.yaml").written) == before


@pytest.mark.parametrize("name", ["w.txt", "weights"])
def test_a_sweep_does_not_resume_over_a_changed_file_that_an_option_names(home, name):
    (home / name).write_text("2")
    sweep = load("own.yaml", f"detectors.run.0.weights={name}", "sweep.seed=[1]")
    assert sweep.run("simulate", "out", quiet=True).valid
    assert [path.read_text() for path in Path("out").rglob(name)] == ["2", "2"]  # the sweep's, and its cell's
    (home / name).write_text("3")
    with pytest.raises(InputError, match="this one before a change"):
        sweep.run("simulate", "out", quiet=True)


def test_an_option_stays_text_unless_it_is_plainly_one_file(home, monkeypatch):
    (home / "fast").touch()
    for text in ("fast", "v1.0", "other/", "a\0.b", "x." * 5000):
        changed = load("own.yaml").change({"detectors.run.0.mode": text})
        assert changed.settings["detectors"]["run"][0]["mode"] == text
    monkeypatch.chdir("other")
    with pytest.raises(InputError, match=r'weights: "w\.txt" could be .* which differ; write the whole path'):
        load("../own.yaml")


def test_a_large_file_is_named_where_it_is(home, tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "MOST_OPTION_BYTES", 0)
    copies.Copies(validate(load("own.yaml").written)).save(tmp_path)
    assert load(tmp_path / "scenario.yaml").settings["detectors"]["run"][0]["weights"] == str(home / "w.txt")


def test_the_printed_command_finds_the_program_though_sudo_resets_the_path(tmp_path):
    for name, script in (("sudo", 'PATH=/usr/bin:/bin exec "$@"'), ("testbed", 'echo "$@"')):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "scenario.yaml").touch()
    page = Page(tmp_path, "a run", [], ["a verdict"], True)
    add_repeat(page, tmp_path, "emulate")
    page.write()
    command = html.unescape(re.search(r'class="command">(.*?)</pre>', (tmp_path / "report.html").read_text())[1])
    said = subprocess.check_output(command, shell=True, env={"PATH": f"{tmp_path}:{os.defpath}"}, text=True)
    assert said == "run scenario.yaml --engine emulate\n"
