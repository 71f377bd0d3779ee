import subprocess
import sys

import numpy as np
import pytest

from testbed import InputError, Results, load

HOSTILE = "=1+1 <script>'x'</script> $(id) `id`;"


def test_a_change_makes_a_checked_copy(small):
    first = load(small, "seed=7")
    second = first.change({"seed": np.int64(8), "attacks.flood": None, "sweep.slowdown": range(1, 3)})
    assert (first.settings["seed"], [*first.settings["attacks"]]) == (7, ["flood"])
    assert [second.settings[key] for key in ("seed", "attacks", "sweep")] == [8, {}, {"slowdown": [1, 2]}]
    with pytest.raises(InputError, match=r'change\(\): duraton: unknown key; did you mean "duration"'):
        first.change({"duraton": "3s"})
    with pytest.raises(InputError, match='did you mean "simulate"'):
        first.run("simulated")


def test_a_sweeps_tables_join_its_cells_and_names_stay_text(small, tmp_path):
    sweep = load(small).change({"sweep": {"name": [HOSTILE], "seed": [1, 2]}})
    results = Results(sweep.run("simulate", tmp_path, jobs=1, quiet=True).folder)
    assert f"'{HOSTILE}" in (tmp_path / "summary.csv").read_text()
    assert "<script>'x'" not in (tmp_path / "report.html").read_text()
    assert results.table("summary").select("name", "detector", "runs").rows() == [(HOSTILE, "always", 2)]
    assert results.table("detectors").select("seed", "f1").rows() == [
        (values["seed"], cell.metrics["detectors"]["always"]["f1"]) for values, cell in results.cells
    ]
    # The second cell ran in a process that had run the first.
    alone = sweep.change({"name": HOSTILE, "seed": 2}).run("simulate", tmp_path / "alone", quiet=True)
    flows = results.table("flows").filter(**{"sweep.seed": 2})
    assert flows.drop("name", "sweep.seed").equals(alone.table("flows"))
    assert alone.metrics == results.cells[1][1].metrics
    with pytest.raises(InputError, match='did you mean "scores"'):
        results.table("score")
    (tmp_path / "metrics.json").unlink()
    with pytest.raises(InputError, match="this sweep is not finished"):
        Results(tmp_path)


def test_help_and_check_load_nothing_heavy_and_simulate_nothing_of_linux(small, tmp_path):
    program = """
import sys
sys.modules |= dict.fromkeys(["fcntl", "resource", "mininet", "topology.seal", "testbed.engine.emulate", "distributed"])
import testbed.cli
assert "numpy" not in sys.modules
testbed.load(sys.argv[1]).check()
assert not {"numba", "polars", "scipy", "torch", "matplotlib"} & set(sys.modules)
assert testbed.load(sys.argv[1]).run("simulate", sys.argv[2]).valid
"""
    subprocess.run([sys.executable, "-c", program, small, tmp_path], check=True)
