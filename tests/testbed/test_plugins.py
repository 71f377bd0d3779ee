import numpy as np
import polars as pl
import pytest

from detector import plugin
from detector.interface import Course, Episode, score_circle, score_episode
from detector.plugin import Plugin
from detector.window import FEATURES
from notation import InputError, RunError

BUSY = """
class Busy:
    def share(self, window):
        return [window["packets_in"]]

    def score(self, window, peers):
        return window["packets_in"] + sum(peer.values[0] for peer in peers)
"""
WINDOWS = np.arange(6, dtype=np.float32).reshape(2, 3, 1).repeat(len(FEATURES), axis=2)
EPISODE = Episode(["a", "b"], np.zeros(2, int), WINDOWS, np.array([[0, 0, 2], [0, -1, 0]]))


def fitted(folder, source, **options):
    (folder / "mine.py").write_text(source)
    detector = Plugin(f"{folder / 'mine.py'}:Busy", options)
    detector.fit(Course(lambda: [EPISODE], lambda: [EPISODE], None, 3.0, 0, None))
    return detector


def test_each_host_has_its_own_copy_and_share_never_runs_ahead_of_score(tmp_path):
    source = """
class Busy:
    def __init__(self, start):
        self.seen = [start]
    def fit(self, train, validation):
        self.attacks = train["label"].to_list()
    def share(self, window):
        self.seen.append(window["syns"])
        return []
    def score(self, window, peers):
        return sum(self.seen) * (self.attacks == [0, 0, 1, 0, 0])
"""
    assert score_episode(fitted(tmp_path, source, start=10), EPISODE).tolist() == [[10, 11, 13], [13, 17, 22]]


def test_hosts_do_not_share_a_list_that_stands_in_the_class(tmp_path):
    source = """
class Busy:
    seen = []
    def score(self, window, peers):
        self.seen.append(window["syns"])
        return sum(self.seen)
"""
    assert score_episode(fitted(tmp_path, source), EPISODE).tolist() == [[0, 1, 3], [3, 7, 12]]


def test_a_missing_peer_is_stood_in_for_by_its_last_message_for_one_window(tmp_path):
    detector = fitted(tmp_path, BUSY.replace("peer.values[0]", "peer.values[0] + 100 * peer.age"))
    heard = np.ones((2, 3, 2), bool)
    heard[0, 1:, 1] = False
    assert score_circle(detector, ["a", "b"], WINDOWS, heard, detector.start("ab"))[0].tolist() == [3, 304, 2]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('window["packets_in"] +', 'window["packets"] +', "mine.py:7: Busy raised KeyError: 'packets'"),
        ('window["packets_in"] +', 'float("nan") +', "mine.py:6: Busy.score returned nan"),
        ('return window["packets_in"] +', "return None and", "mine.py:6: Busy.score returned None"),
        ('return window["packets_in"] +', "while True: ", "mine.py:7: Busy hung for 0.2 s"),
        ('[window["packets_in"]]', '[1.0] * int(1 + window["syns"])', "mine.py:3: Busy.share shared 4 values, but 1"),
        ('[window["packets_in"]]', "[1e999]", "mine.py:3: Busy.share returned [inf]"),
        ("def share(self, window):", "def share(self, window)", "mine.py:3: Busy raised SyntaxError"),
        ("class Busy", "class Bussy", 'no class "Busy"'),
    ],
)
def test_a_faulty_detector_is_named_with_its_line(tmp_path, monkeypatch, old, new, message):
    monkeypatch.setattr(plugin, "CALL_LIMIT_S", 0.2)
    with pytest.raises((RunError, InputError)) as error:
        score_episode(fitted(tmp_path, BUSY.replace(old, new)), EPISODE)
    assert message in str(error.value)


def test_the_example_runs_unchanged_on_both_engines_and_rescoring_agrees(testbed):
    use = "examples/abandoned.py:Abandoned"
    settings = {"attacks__flood__kind": "abandoned_connections", "detectors__false_alerts": "60/h"}
    run, out = testbed.run(engine="emulate", detectors__run=f"[{use}]", **settings), testbed.folder()
    assert run.metrics["detectors"]["Abandoned"]["caught"] == 1
    assert "Abandoned" in testbed("score", run.folder, "--detector", use, "--out", out)
    assert np.allclose(pl.read_parquet(out / "scores.parquet")["score"], run.table("scores")["score"])


def test_a_run_can_be_scored_again_after_its_detectors_file_has_gone(testbed, tmp_path):
    (tmp_path / "mine.py").write_text(BUSY)
    run = testbed.run(detectors__run=f"[{tmp_path}/mine.py:Busy]", detectors__false_alerts="120/h")
    (tmp_path / "mine.py").unlink()
    said = testbed("score", run.folder, "--detector", "always", "--out", tmp_path / "out")
    assert "Busy" in said and pl.read_parquet(tmp_path / "out" / "scores.parquet")["alert"].all()


def test_a_detector_that_fails_on_a_live_host_fails_the_run(testbed, small, tmp_path):
    source = BUSY.replace(
        'return window["packets_in"] +', "return 1 / (__import__('os').getppid() != 1 or not window['syns']) +"
    )
    (tmp_path / "mine.py").write_text(source)
    said = testbed(
        "run",
        small,
        "--out",
        tmp_path / "out",
        status=1,
        detectors__run=f"[{tmp_path}/mine.py:Busy]",
        detectors__false_alerts="120/h",
    )
    assert "mine.py:7: Busy raised ZeroDivisionError" in said
    assert "in the detector on web" in said


def test_the_agents_of_a_run_share_one_gossip_key_and_no_other_run_has_it(testbed, tmp_path):
    (tmp_path / "mine.py").write_text("""
import gc, os, zlib

class Busy:
    def score(self, window, peers):
        found = gc.get_objects() if os.getppid() == 1 else []
        return sum(zlib.crc32(own._key) >> 8 for own in found if type(own).__name__ == "Wire" and own._key)
""")
    settings = {"detectors__run": f"[{tmp_path}/mine.py:Busy]", "detectors__false_alerts": "120/h", "duration": "2s"}
    keys = [testbed.run(engine="emulate", **settings).table("scores")["score"].unique().to_list() for _ in range(2)]
    assert [*map(len, keys)] == [1, 1] and keys[0] != keys[1]
