"""The command line, as the tests call it."""

import multiprocessing
import os
import runpy
import subprocess
import sys
from contextlib import chdir
from multiprocessing import forkserver
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SMALL = ROOT / "tests" / "small.yaml"
PRELOADED = [
    "testbed.cli",
    "testbed.api",
    "testbed.commands.run",
    "testbed.commands.score",
    "testbed.commands.sweep",
    "testbed.engine.emulate.emulation",
    "testbed.results.export",
    "testbed.results.terminal",
    "detector.baselines.cusum",
    "filelock",
    "matplotlib.backends.backend_pdf",
    "matplotlib.backends.backend_svg",
    "numba.np.arraymath",
]


class Command:
    """Starts a new Python for each call, as users do."""

    def __init__(self, folders):
        self._folders = folders

    def argv(self, *arguments, **settings):
        changes = [part for key, value in settings.items() for part in ("--set", f"{key.replace('__', '.')}={value}")]
        return [sys.executable, "-m", "testbed", *map(str, arguments), *changes]

    def __call__(self, *arguments, status=0, text="", **settings):
        returned, out, err = self._execute(self.argv(*arguments, **settings), text)
        assert returned == status, out + err
        assert "Traceback" not in err
        return out + err

    def folder(self):
        return self._folders.mktemp("run") / "out"

    def run(self, scenario=SMALL, engine="simulate", *more, status=0, **settings):
        from testbed.results.run_folder import RunFolder

        folder = self.folder()
        self("run", scenario, "--engine", engine, "--out", folder, *more, status=status, **settings)
        return RunFolder(folder)

    def _execute(self, argv, text):
        done = subprocess.run(argv, input=text, capture_output=True, text=True, cwd=ROOT)
        return done.returncode, done.stdout, done.stderr


class ForkedCommand(Command):
    """Forks each call from a process that has done the imports, which are most of a short run, and nothing else.

    The calls share what Python settles as it starts, such as the seed of its hashes and the encoding of its output.
    A test that depends on any of that, as one of repeatability does, calls `fresh`.
    """

    def __init__(self, folders):
        super().__init__(folders)
        self.fresh = Command(folders)
        forkserver.set_forkserver_preload(PRELOADED)
        with chdir(ROOT):
            forkserver.ensure_running()

    def _execute(self, argv, text):
        if text:
            return super()._execute(argv, text)
        streams = self._folders.mktemp("streams")
        child = multiprocessing.get_context("forkserver").Process(target=_main, args=(argv, dict(os.environ), streams))
        child.start()
        try:
            child.join()
        finally:
            child.kill()
        return child.exitcode, (streams / "stdout").read_text(), (streams / "stderr").read_text()


def _main(argv, environment, streams):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(streams / "stdout", os.O_WRONLY | os.O_CREAT), 1)
    os.dup2(os.open(streams / "stderr", os.O_WRONLY | os.O_CREAT), 2)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(ROOT)
    sys.argv = argv[2:]
    runpy.run_module("testbed", run_name="__main__")
