"""A real scheduler and workers, on the loopback of a seal."""

import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from notation import InputError, RunError
from testbed import load
from testbed.commands import bundle
from testbed.config.scenario import validate

ADDRESS = "tcp://127.0.0.1:8786"
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
# Each run of a cell signs the log, and the third stays there until it is killed.
SIGNING = """
import os, time

class Mine:
    def __init__(self, log):
        with open(log, "a+") as file:
            print(os.getpid(), file=file, flush=True)
            file.seek(0)
            if file.read().split()[2:] == [str(os.getpid())]:
                time.sleep(300)

    def score(self, window, peers):
        return window["syns"]
"""


def wait_for(condition):
    for _ in range(5000):
        if condition():
            return
        time.sleep(0.05)
    raise TimeoutError


def start_scheduler():
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.Popen([sys.executable, "-m", "dask", "scheduler", "--host", "127.0.0.1", "--no-dashboard"], **QUIET)


def start_worker(scratch, hidden, threads):
    """To it, the folder `hidden` is empty."""
    hide = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', hidden]
    options = ["--host", "127.0.0.1", "--no-dashboard", "--no-nanny", "--local-directory", scratch]
    command = [sys.executable, "-m", "dask", "worker", ADDRESS, *options, "--nthreads", str(threads)]
    return psutil.Popen([*hide, *command], **QUIET)


def contents(folder, *patterns):
    return {path.relative_to(folder): path.read_bytes() for pattern in patterns for path in folder.rglob(pattern)}


def test_a_sweep_equals_the_local_one_though_a_worker_is_killed(testbed, small, tmp_path, in_seal):
    (home := tmp_path / "client's home").mkdir()
    (home / "mine.py").write_text(SIGNING)
    (home / "base.yaml").write_text(f"extends: {small}\ndetectors: {{false_alerts: 120/h}}")
    (home / "school.yaml").write_text("extends: base.yaml\nattacks: {flood: {rate: 70/s}}")
    (home / "study.yaml").write_text(
        "extends: base.yaml\nsweep: {seed: [1, 2, 3]}\ndetectors:\n training: {scenario: school.yaml}\n"
        f" run: [{{use: 'mine.py:Mine', log: {tmp_path}/log}}, cusum]"
    )
    run = ["run", home / "study.yaml", "--engine", "simulate", "--out"]
    (log := tmp_path / "log").touch()
    command = testbed.argv(*run, home / "far", "--scheduler", ADDRESS)

    def sweep():
        start_scheduler()
        workers = [start_worker(tmp_path / "dask", home, threads=1) for _ in range(2)]
        client = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        wait_for(
            lambda: (
                client.poll() is not None
                or (len(log.read_text().split()), len([*home.glob("far/cells/*/metrics.json")])) == (3, 2)
            )
        )
        assert client.poll() is None, client.communicate()[0]
        stuck = psutil.Process(int(log.read_text().split()[2]))
        next(worker for worker in workers if worker.pid in [parent.pid for parent in stuck.parents()]).kill()
        stuck.wait(20)
        said = client.communicate()[0]
        assert client.returncode == 0, said

    in_seal(sweep)
    assert len(log.read_text().split()) == 4  # only the cell that was cut short began twice
    testbed(*run, home / "near")
    compared = "metrics.json", "*.parquet", "scenario.yaml", "summary.csv", "*.pdf"
    assert contents(home / "far", *compared) == contents(home / "near", *compared)
    assert contents(home / "far", "*.*").keys() == contents(home / "near", "*.*").keys()


def test_emulated_cells_take_a_worker_each(testbed, small, tmp_path, in_seal):
    (home := tmp_path / "home").mkdir()
    arguments = "run", small, "--out", home, "--scheduler", ADDRESS
    command = testbed.argv(*arguments, duration="1s", sweep="{seed: [1, 2]}")

    def sweep():
        start_scheduler()
        client = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        assert any("none yet" in line for line in client.stdout)
        worker, busy = start_worker(tmp_path / "dask", home, threads=2), set()
        wait_for(lambda: busy.update(c.pid for c in worker.children()) or client.poll() is not None)
        return len([pid for pid in busy if psutil.pid_exists(pid)])

    assert in_seal(sweep) == 1  # one process ran both, though there were threads for two
    assert "failed" not in [cell["status"] for cell in json.loads((home / "metrics.json").read_text())["cells"]]
    assert len([*home.glob("cells/*/packets/0000.parquet")]) == 2


def test_a_bad_address_is_bad_input(small, tmp_path):
    with pytest.raises(InputError, match="write it as tcp://HOST:8786"):
        load(small).run("simulate", tmp_path, scheduler="127.0.0.1:port", quiet=True)


def test_data_travels_unless_it_is_too_large_and_then_must_be_there(tmp_path, monkeypatch):
    (data := tmp_path / "flows.csv").write_text("recorded")
    written = load("replay", data=data).written
    whole, [packed] = bundle.pack([written])
    monkeypatch.setattr(bundle, "MOST_BYTES", 7)
    bare = bundle.pack([written])[0]

    def arrives(sent, folder):
        [file] = validate(bundle.moved(packed, sent.unpack(tmp_path / folder))).traffic["recorded"].file
        return Path(file).read_text()

    assert arrives(bare, "shared") == "recorded"
    data.write_text("another machine's file of that name")
    assert arrives(whole, "apart") == "recorded"
    with pytest.raises(RunError, match=r"flows\.csv: .* copy it to that path on every worker"):
        arrives(bare, "lacking")
