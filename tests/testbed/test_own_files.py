"""Users' files that have the names of our packages."""

import json
import subprocess
import sys

import pytest

NAMES = ["detector", "traffic", "topology", "notation"]


def python(folder, *arguments):
    return subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)


@pytest.fixture
def folder(tmp_path):
    for name in NAMES:
        (tmp_path / f"{name}.py").write_text("class Mine:\n    def score(self, window, peers):\n        return 7\n")
    return tmp_path


def test_a_run_among_such_files_takes_its_detector_from_one(folder, small, testbed):
    for library in ("random", "scapy", "yaml"):
        (folder / f"{library}.py").write_text("raise SystemExit('the library was replaced')")
    settings = {"duration": "2s", "detectors__run": "[detector.py:Mine, always]"}
    done = python(folder, *testbed.argv("run", small, "--out", "out", **settings)[1:])
    assert "Traceback" not in done.stderr and (folder / "out").exists(), done.stderr
    metrics = json.loads((folder / "out" / "metrics.json").read_text())
    assert (metrics["engine"], set(metrics["detectors"])) == ("emulate", {"Mine", "always"})


def test_a_script_among_such_files_gets_our_packages(folder):
    done = python(folder, "-c", "import testbed; testbed.load('dos'); from traffic.readers import read")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", NAMES)
def test_such_a_file_is_named_if_it_was_imported_first(folder, name):
    done = python(folder, "-c", f"import {name}, testbed")
    assert f'ImportError: {folder / name}.py is imported as "{name}"' in done.stderr


def test_our_own_package_may_be_imported_first(tmp_path):
    done = python(tmp_path, "-c", "from traffic.readers import read; import testbed")
    assert done.returncode == 0, done.stderr
