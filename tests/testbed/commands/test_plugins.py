import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from detector.interface import Deployment, Episode, Peers, TrainingData, score_episode, score_peer_group
from detector.plugins import adapter
from detector.plugins.adapter import Plugin
from detector.window import FEATURES
from notation import InputError, RunError
from testbed import load

BUSY = """
class Busy:
    def share(self, window):
        return [window["packets_in"]]

    def score(self, window, peers):
        return window["packets_in"] + sum(peer.values[0] for peer in peers)
"""
WINDOWS = np.arange(6, dtype=np.float32).reshape(2, 3, 1).repeat(len(FEATURES), axis=2)
EPISODE = Episode(["a", "b"], np.zeros(2, int), WINDOWS, np.array([[0, 0, 2], [0, -1, 0]]))


def fitted(folder, source, seed=0, **options):
    (folder / "mine.py").write_text(source)
    detector = Plugin(f"{folder / 'mine.py'}:Busy", options, seed)
    detector.fit(TrainingData(lambda: [EPISODE], lambda: [EPISODE], None, 3.0, 0, None))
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
    assert score_peer_group(detector, ["a", "b"], WINDOWS, heard, detector.start("ab"))[0].tolist() == [3, 304, 2]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('window["packets_in"] +', 'window["packets"] +', "mine.py:7: Busy raised KeyError: 'packets'"),
        ('window["packets_in"] +', 'float("nan") +', "mine.py:6: Busy.score returned nan"),
        ('return window["packets_in"] +', "return None and", "mine.py:6: Busy.score returned None"),
        ('return window["packets_in"] +', "while True: ", "mine.py:7: Busy hung for 0.2 s"),
        ('window["packets_in"] +', "__import__('time').sleep(60) +", "mine.py:7: Busy hung for 0.2 s"),
        ('[window["packets_in"]]', '[int(window["syns"]) * 0xA000001]', "Busy.share shared the integer 503316483"),
        ('[window["packets_in"]]', "[2**63 - 2**30 - 1]", "which would be rounded"),
        ('[window["packets_in"]]', '[1.0] * int(1 + window["syns"])', "mine.py:3: Busy.share shared 4 values, but 1"),
        ('[window["packets_in"]]', "[1e999]", "mine.py:3: Busy.share returned [inf]"),
        ("def share(self, window):", "def share(self, window)", "mine.py:3: Busy raised SyntaxError"),
        ("class Busy", "class Bussy", 'no class "Busy"'),
    ],
)
def test_a_faulty_detector_is_named_with_its_line(tmp_path, monkeypatch, old, new, message):
    monkeypatch.setattr(adapter, "CALL_LIMIT_S", 0.2)
    with pytest.raises((RunError, InputError)) as error:
        score_episode(fitted(tmp_path, BUSY.replace(old, new)), EPISODE)
    assert message in str(error.value)


@given(number=st.integers(-(2**48), 2**48), kind=st.sampled_from(["int", "np.int64"]))
def test_a_shared_integer_arrives_exact(tmp_path_factory, number, kind):
    source = f"""
import numpy as np

class Busy:
    def share(self, window):
        return [0.5, {kind}({number}), 7]
    def score(self, window, peers):
        return peers[0].values == [0.5, {number}, 7]
"""
    detector = fitted(tmp_path_factory.mktemp("exact"), source)
    assert score_episode(detector, EPISODE).all()
    assert detector.width == 3 + (abs(number) > 2**24)


DRAWING = """
import random
import numpy as np

def draw():
    return random.random() + np.random.rand()

AT_IMPORT = draw()

class Busy:
    def __init__(self):
        self.drawn = [AT_IMPORT, draw()]
    def fit(self, train, validation):
        self.drawn.append(draw())
    def share(self, window):
        return [draw()]
    def score(self, window, peers):
        return [*self.drawn, draw(), peers[0].values[0], AT_IMPORT][int(window["syns"])]
"""


def test_every_draw_follows_the_training_seed_and_those_of_a_run_its_own_seed_too(tmp_path):
    def drawn(training, run):
        detector = pickle.loads(pickle.dumps(fitted(tmp_path, DRAWING, training)))
        return score_episode(detector.deployed(Deployment(seed=run)), EPISODE).ravel()

    first = drawn(0, 1)
    assert (first == drawn(0, 1)).all() and (first != drawn(1, 1)).all()
    assert (first != drawn(0, 2)).tolist() == [False, False, False, True, True, False]
    calibrating = fitted(tmp_path, DRAWING)
    assert len({first[3], *(score_episode(calibrating, EPISODE)[1, 0] for _ in range(2))}) == 3


def test_a_seed_that_the_detector_sets_itself_is_kept(tmp_path):
    source = DRAWING.replace("self.drawn = [", "random.seed(5); np.random.seed(5); self.drawn = [")
    assert len({score_episode(fitted(tmp_path, source, seed), EPISODE)[0, 2] for seed in range(2)}) == 1


def test_torch_is_seeded_alike_whether_or_not_it_was_loaded_before():
    program = (
        "import sys; from detector.plugins.seeding import seed_all; seed_all(3); assert 'torch' not in sys.modules;"
        "import torch; late = torch.rand(1); seed_all(3); assert torch.rand(1) == late;"
        "seed_all(4); assert torch.rand(1) != late"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_waiting_for_a_processor_does_not_count_against_the_limit(tmp_path, monkeypatch):
    source = """
import time

class Busy:
    def score(self, window, peers):
        began, enough = time.monotonic(), time.process_time() + 0.12
        while time.process_time() < enough:
            pass
        return time.monotonic() - began
"""
    monkeypatch.setattr(adapter, "CALL_LIMIT_S", 0.2)
    detector, cores = fitted(tmp_path, source), os.sched_getaffinity(0)
    alone = Peers(["a"], np.zeros(1, int), np.zeros((1, 1, 0)), np.ones((1, 1, 1), bool))
    os.sched_setaffinity(0, [min(cores)])
    rivals = [subprocess.Popen([sys.executable, "-Sc", "for _ in range(10**9): pass"]) for _ in range(5)]
    try:
        assert detector.score(WINDOWS[:1, :1], alone, detector.start("a")) > adapter.CALL_LIMIT_S
    finally:
        os.sched_setaffinity(0, cores)
        for rival in rivals:
            rival.kill()
            rival.wait()


def checked(small, folder, source, **options):
    (folder / "mine.py").write_text(source)
    load(small).change({"detectors.run": [{"use": f"{folder}/mine.py:Busy", **options}]}).check()


@pytest.mark.parametrize(
    "source",
    [
        BUSY,
        "from elsewhere import Busy",
        "from elsewhere import *",
        "Busy = make()",
        "import elsewhere\nclass Busy(elsewhere.Base): pass",
        BUSY.replace("Busy", "Base") + "class Busy(Base): pass",
        "if True:\n    class Busy:\n        def score(self, window, peers): pass",
        "class Busy: pass\nBusy.score = max",
    ],
)
def test_check_executes_nothing_and_accepts_what_could_work(small, tmp_path, source):
    checked(small, tmp_path, f"open({str(tmp_path / 'ran')!r}, 'w')\n{source}")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (BUSY.replace("Busy", "Bussy"), 'mine.py: no class "Busy"; did you mean "Bussy"'),
        (BUSY.replace("peers):", "peers)"), "mine.py:6: SyntaxError"),
        (BUSY + "return", "mine.py:8: SyntaxError"),
        (BUSY.replace("score", "scor"), "Busy needs a method score"),
        (BUSY + "    def __init__(self, drift): pass", 'mine.py:8: Busy takes no option "drif"; did you mean "drift"'),
    ],
)
def test_check_reads_what_is_wrong_with_a_detector(small, tmp_path, source, message):
    with pytest.raises(InputError, match=message):
        checked(small, tmp_path, source, drif=1)


UNRULY = """
import os, threading, time

class Unruly:
    def fit(self, train, validation):
        print("fitting")
        threading.Thread(target=time.sleep, args=(600,)).start()
        os.chdir("/")
    def score(self, window, peers):
        assert os.getcwd() == "/"
        return window["syns"]

class Exits:
    def score(self, window, peers):
        os._exit(0)

class Stubborn:
    def __init__(self):
        from detector.plugins import adapter
        adapter.CALL_LIMIT_S = 0.1
    def score(self, window, peers):
        for _ in range(1000):
            try:
                time.sleep(1)
            except:
                pass

class Compiled(Stubborn):
    def score(self, window, peers):
        return sum(range(10**12))
"""


def test_a_detector_cannot_hold_up_move_or_end_the_callers_process(testbed, small, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(UNRULY)

    def run(name):
        experiment = load(small, f"detectors.run=[mine.py:{name}]", "detectors.false_alerts=120/h")
        return experiment.run("simulate", name, quiet=True)

    with ThreadPoolExecutor() as other:
        assert other.submit(run, "Unruly").result().valid
    assert (tmp_path / "Unruly/report.html").exists() and capsys.readouterr().out == "fitting\n"
    with pytest.raises(RunError, match=r"mine\.py: Stubborn hung for 0\.1 s"):
        run("Stubborn")
    with pytest.raises(RunError, match=r"mine\.py: Compiled hung"):
        run("Compiled")
    use, ended = f"{tmp_path}/mine.py:Exits", "mine.py: Exits ended its process with status 0"
    assert ended in testbed("score", tmp_path / "Unruly", "--detector", use, "--out", tmp_path / "a", status=1)
    settings = {"detectors__run": f"[{use}]", "detectors__false_alerts": "120/h"}
    assert ended in testbed("audit", small, "--out", tmp_path / "b", status=1, **settings)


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


@pytest.mark.parametrize(
    ("failure", "message"),
    [("1 / 0", "mine.py:7: Busy raised ZeroDivisionError"), ("os._exit(0)", "mine.py: Busy ended its process")],
)
def test_a_detector_that_fails_on_a_live_host_fails_the_run(testbed, small, tmp_path, failure, message):
    live = f"os.getppid() == 1 and window['syns'] and {failure}"
    source = "import os" + BUSY.replace('return window["packets_in"] +', f"return ({live}) +")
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
    assert message in said
    assert "in the detector on web" in said


def test_a_live_host_is_not_failed_for_the_window_that_it_rehearses_on(testbed, tmp_path):
    (tmp_path / "mine.py").write_text("""
class Busy:
    def score(self, window, peers):
        assert __import__("os").getpid() != 1  # the supervisor, which only rehearses
        return window["log_bytes_mean"]
""")
    settings = {"detectors__run": f"[{tmp_path}/mine.py:Busy]", "detectors__false_alerts": "120/h", "duration": "2s"}
    assert testbed.run(engine="emulate", **settings).table("scores")["score"].max() > 3


def test_the_agents_of_a_run_share_one_gossip_key_and_no_other_run_has_it(testbed, tmp_path):
    (tmp_path / "mine.py").write_text("""
import gc, os, zlib

class Busy:
    def score(self, window, peers):
        found = gc.get_objects() if os.getppid() == 1 else []
        return sum(zlib.crc32(a._wire._keys.encrypt(0, b"a", b"b")) >> 8 for a in found if type(a).__name__ == "Agent")
""")
    settings = {"detectors__run": f"[{tmp_path}/mine.py:Busy]", "detectors__false_alerts": "120/h", "duration": "2s"}
    keys = [testbed.run(engine="emulate", **settings).table("scores")["score"].unique().to_list() for _ in range(2)]
    assert [*map(len, keys)] == [1, 1] and keys[0] != keys[1]
