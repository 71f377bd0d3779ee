"""Steps of the wall clock, as the run's processes would see them. The machine's own clock is left alone."""

import json
import time

import pytest

from testbed.engine.emulate.live.job import ClockWatch

STEPPER = """
import os, time
real = time.time_ns
time.time_ns = lambda: real() + {seconds} * 10**9 * os.path.exists({marker!r})

class Stepper:
    windows = 0

    def score(self, window, peers):
        self.windows += 1
        if self.windows == 2 and os.getppid() == 1:  # an agent in the seal
            open({marker!r}, "w").close()
        return 0
"""


def steps_seen(monkeypatch, *readings):
    """Each reading is a monotonic, a wall and a monotonic time in milliseconds. The first starts the watch."""
    times = iter([round(ms * 1e6) for reading in readings for ms in reading])
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic_ns", lambda: next(times))
        patch.setattr(time, "time_ns", lambda: next(times))
        watch = ClockWatch()
        return [watch.step() for _ in readings[1:]]


@pytest.mark.parametrize("ms", [2, -2, 3_600_000])
def test_a_step_is_remembered_even_if_it_is_undone(monkeypatch, ms):
    seen = steps_seen(monkeypatch, (0, 500, 0), (10, 510, 10), (20, 520 + ms, 20), (30, 530, 30))
    assert seen == [0, ms / 1000, ms / 1000]


def test_a_process_that_is_held_up_sees_no_step_and_misses_none(monkeypatch):
    readings = (0, 500, 90), (100, 690, 190), (200, 700, 290), (300, 800, 300), (400, 895, 400)
    assert steps_seen(monkeypatch, *readings) == [0, 0, 0, -0.005]


@pytest.mark.parametrize(("seconds", "way"), [(-3600, "back"), (3600, "forward")])
def test_a_step_ends_the_run_as_invalid(testbed, small, tmp_path, seconds, way):
    (tmp_path / "stepper.py").write_text(STEPPER.format(seconds=seconds, marker=str(tmp_path / "stepped")))
    detectors = f"{{run: [{tmp_path}/stepper.py:Stepper], false_alerts: 120/h}}"
    run = testbed.run(small, "emulate", status=1, detectors=detectors)
    assert not run.metrics["valid"]
    reasons = json.dumps(run.metrics["invalid_reasons"])
    assert f"the wall clock stepped {way} by 3,600.0" in reasons
    assert "slowdown" not in reasons
    assert run.table("scores")["window"].max() < 5  # of six
