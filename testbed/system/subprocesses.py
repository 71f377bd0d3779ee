"""Starting another Python that runs this same code."""

import gc
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def python_environment() -> dict[str, str]:
    """The same import path, and no thread pools: they would not survive a fork, and gain nothing here."""
    path = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])
    one_thread = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    return os.environ | one_thread | {"PYTHONPATH": path}


def collect_seldom() -> None:
    """Torch and its like leave a million objects, which the collector would go through again and again."""
    gc.set_threshold(50_000)


def has_spare_core() -> bool:
    """Not in a process that was asked to keep to one thread, as those of a sweep are."""
    return (os.cpu_count() or 1) > 1 and os.environ.get("OMP_NUM_THREADS") != "1"


@contextmanager
def sealed(module: str, payload: Any, descriptors: Sequence[int] = (), **options: Any) -> Iterator[subprocess.Popen]:
    """Run a module in a seal of its own, where `take_payload` gives it the payload."""
    from topology import seal  # Linux only

    with tempfile.TemporaryFile() as file:
        pickle.dump(payload, file)
        file.seek(0)
        command = seal.command([sys.executable, "-P", "-m", module, str(file.fileno())])
        child = subprocess.Popen(command, pass_fds=[file.fileno(), *descriptors], env=python_environment(), **options)
    with child:
        try:
            yield child
        finally:
            child.kill()


def take_payload() -> Any:
    with open(int(sys.argv[1]), "rb") as file:
        return pickle.load(file)
