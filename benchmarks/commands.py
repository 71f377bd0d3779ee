"""Whole commands, as a user waits for them: each in a fresh process, from an empty cache on."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.figures import costs, failed
from benchmarks.memory import mebibytes

_HERE = Path(__file__).parent
_TESTBED = sys.executable, "-m", "testbed"
_PLUGIN = f"{_HERE.parent / 'examples' / 'abandoned.py'}:Abandoned"
_API = "import sys, testbed; sys.exit(not testbed.load(*sys.argv[3:]).run(*sys.argv[1:3]).valid)"
_WRITE_CAPTURE = "import sys, benchmarks.reading as r; r.write_capture(r.Path(sys.argv[1]), int(sys.argv[2]) * 10**6)"
_INPUTS = {"small": ("dos", 10), "large": (_HERE / "campus.yaml", 200)}  # a scenario, and a capture's megabytes
_EMULATED = "duration=9s"
_TRAINING_S = 30


def commands():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TESTBED_CACHE"] = f"{folder}/cache"
        for command in ("--help", "schema", "doctor"):
            yield command.strip("-"), _time(f"testbed {command}", [*_TESTBED, command])
        yield "compilation", _compilation(Path(folder))
        for size, (scenario, megabytes) in _INPUTS.items():
            (place := Path(folder, size)).mkdir()
            yield from ((f"{name}_{size}", result) for name, result in _on_scenario(scenario, place))
            yield f"inspect_{size}", _inspect(megabytes, place)
        yield "audit_small", _time("testbed audit dos", [*_TESTBED, "audit", "dos", "--out", f"{folder}/audit"])


def reproduce(study, *files):
    with tempfile.TemporaryDirectory() as folder:
        data = [f"--data={file}" for file in files]
        return _time(f"testbed reproduce {study}", [*_TESTBED, "reproduce", study, *data, "--out", folder])


def _compilation(folder):
    """The same run before and after Numba has stored its machine code."""
    command = [*_TESTBED, "run", "dos", "--engine=simulate", "--set=detectors.run=[any_flow]", "--out"]
    _time("", [*command, folder / "first"])  # so that no later command pays for it
    first, second = (_time("", [*command, folder / n], NUMBA_CACHE_DIR=str(folder / "numba")) for n in "ab")
    return first | costs(first["ours"] - second["ours"], None, "s", "what the first simulation of an install adds")


def _on_scenario(scenario, folder):
    name = Path(scenario).stem

    def run(what, engine, out, *settings, peer=None):
        options = [f"--engine={engine}", f"--out={folder / out}", *(f"--set={setting}" for setting in settings)]
        return _time(f"testbed run {name}, {what}", [*_TESTBED, "run", scenario, *options], peer)

    yield "check", _time(f"testbed check {name}", [*_TESTBED, "check", scenario])
    yield "shell", _time(f"testbed shell {name}, left at once", [*_TESTBED, "shell", scenario])
    first = run("simulated, with an empty cache", "simulate", "first")
    for engine, settings in (("simulate", []), ("emulate", [_EMULATED])):
        how = " ".join([f"{engine}d", *settings])
        plain = run(how, engine, engine, *settings)
        yield engine, plain
        if engine == "simulate":
            aim, what = _TRAINING_S if name == "dos" else None, f"what an empty cache adds to a run of {name}"
            yield "training", first | costs(first["ours"] - plain["ours"], aim, "s", what)
        script = [sys.executable, "-c", _API, engine, folder / f"api_{engine}", scenario, *settings]
        yield f"api_{engine}", _time(f"the same from Python, {how}; the command", script, plain)
        what = f"{how}, with a plug-in that is fitted and calibrated each time; the cached built-in detectors"
        yield (
            f"plugin_{engine}",
            run(what, engine, f"plugin_{engine}", *settings, f"detectors.run=[{_PLUGIN}]", peer=plain),
        )
    for command, options in (("score", ["--detector=cusum"]), ("export", [])):
        arguments = [*_TESTBED, command, folder / "simulate", *options, "--out", folder / command]
        yield command, _time(" ".join(["testbed", command, *options, "on the simulated run"]), arguments)


def _inspect(megabytes, folder):
    capture = folder / "capture.pcap"
    subprocess.run([sys.executable, "-c", _WRITE_CAPTURE, capture, str(megabytes)], check=True)  # we stay small
    command = [*_TESTBED, "inspect", capture]
    _time("", command)  # compiles the reader
    peer = _time("", ["tshark", "-n", "-q", "-z", "conv,tcp", "-r", capture])
    return _time(f"testbed inspect on a {megabytes} MB capture; tshark's table of flows", command, peer)


def _time(what, command, peer=None, **environment):
    """The peak is that of the largest process or, if more, of all together at one of the samples."""
    samples, ended = [], threading.Event()

    def sample():
        while not ended.wait(2):
            with suppress(psutil.Error):
                samples.append(mebibytes(psutil.Process().children(recursive=True)))

    with tempfile.TemporaryFile() as output:
        threading.Thread(target=sample, daemon=True).start()
        pipes, began = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}, time.perf_counter()
        child = subprocess.Popen(command, env=os.environ | environment, **pipes)
        _, child.returncode, usage = os.wait4(child.pid, 0)
        result = costs(time.perf_counter() - began, peer and peer["ours"], "s", what)
        ended.set()
        output.seek(0)
        result |= {"cpu_s": usage.ru_utime + usage.ru_stime, "peak_mib": max([usage.ru_maxrss / 1024, *samples])}
        return failed(result, output.read()[-600:].decode(errors="replace").strip()) if child.returncode else result
