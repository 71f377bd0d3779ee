"""Training data and models, kept under a hash of all that shaped them."""

import fcntl
import hashlib
import json
import os
import pickle
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

MOST_BYTES = 4 << 30  # past this, the entries that were used longest ago go
_ROOT = Path(__file__).parents[1]
_T = TypeVar("_T")


def folder() -> Path:
    return Path(os.environ.get("TESTBED_CACHE") or Path.home() / ".cache" / "testbed")


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


@cache
def code(*patterns: str) -> str:
    """A hash of those source files, and of the versions of the libraries whose objects are stored."""
    sources = [path.read_text("utf-8") for pattern in patterns for path in sorted(_ROOT.glob(pattern))]
    return digest(sources, [version(name) for name in ("numpy", "torch", "torch-geometric", "scikit-learn")])


def remember(key: str, make: Callable[[], _T]) -> _T:
    """What is stored under the key or, if that is missing or damaged, what `make` returns."""
    folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    with (folder() / key).open("a+b") as entry:
        fcntl.flock(entry, fcntl.LOCK_EX)  # runs that want the same thing wait for the first to make it
        entry.seek(0)
        checksum, stored = entry.read(32), entry.read()
        if hashlib.sha256(stored).digest() == checksum:
            os.utime(entry.fileno())
            return pickle.loads(stored)
        value = make()
        stored = cloudpickle.dumps(value)
        entry.truncate(0)
        entry.write(hashlib.sha256(stored).digest())
        entry.write(stored)
    _trim()
    return value


def _trim() -> None:
    total = 0
    entries = [(path.stat(), path) for path in folder().glob("[0-9a-f]" * 32)]
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime)[1:]:
        total += status.st_size
        if total > MOST_BYTES:
            path.unlink(missing_ok=True)
