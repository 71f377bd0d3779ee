"""Training data and models, kept under a hash of all that shaped them."""

import hashlib
import json
import logging
import os
import pickle
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from testbed.system.output_folder import locked

MOST_BYTES = 4 << 30  # past this, the entries that were used longest ago go
_ROOT = Path(__file__).parents[2]
_PACKAGES = "notation", "topology", "traffic", "detector", "testbed"
_T = TypeVar("_T")
_waiting = ContextVar("waiting", default=True)  # for an entry that another process is making


class _Taken(Exception):
    pass


def folder() -> Path:
    return Path(os.environ.get("TESTBED_CACHE") or Path.home() / ".cache" / "testbed")


def digest(*parts: Any) -> str:
    """The order of keys counts, since that of a scenario's hosts and attacks shapes what is learnt."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


@cache
def sources() -> str:
    paths = [path for name in _PACKAGES for path in sorted(_ROOT.glob(f"{name}/**/*.py"))]
    return digest([path.read_text("utf-8") for path in (*paths, _ROOT / "traffic" / "kinds.yaml")])


@cache
def code() -> str:
    """A hash of our source, and of the versions of the libraries whose objects are stored."""
    return digest(sources(), [version(name) for name in ("numpy", "torch", "torch-geometric", "scikit-learn")])


def holds(key: str) -> bool:
    return os.path.exists(folder() / key)


def remember(key: str, make: Callable[[], _T]) -> _T:
    """What is stored under the key or, if that is missing or damaged, what `make` returns."""
    entry = folder() / key
    with ExitStack() as stack:
        try:
            folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(locked(entry.with_suffix(".lock"), _waiting.get()))  # so that only one run makes it
        except TimeoutError:
            raise _Taken from None
        except OSError as error:
            _warn(error.strerror)
        if stored := _read(entry):
            return pickle.loads(stored)
        stack.callback(_waiting.reset, _waiting.set(True))
        value = make()
        _write(entry, cloudpickle.dumps(value))
        return value


def share(fetches: Iterable[Callable[[], _T]]) -> list[_T]:
    """Call each, but pass over those that another process is making: runs that need the same then split the work."""
    fetched, before = [], _waiting.set(False)
    try:
        for fetch in fetches:
            with suppress(_Taken):
                fetched.append(fetch())
    finally:
        _waiting.reset(before)
    return fetched


def _read(entry: Path) -> bytes | None:
    stored = None
    with suppress(OSError), entry.open("rb") as file:
        checksum, rest = file.read(32), file.read()
        stored = rest if hashlib.sha256(rest).digest() == checksum else None
        os.utime(entry)
    return stored


def _write(entry: Path, stored: bytes) -> None:
    try:
        with entry.open("wb") as file:
            file.writelines([hashlib.sha256(stored).digest(), stored])
    except OSError as error:
        _warn(error.strerror)
        with suppress(OSError):
            entry.unlink()
    with suppress(FileNotFoundError):  # another run is trimming
        _trim()


@cache
def _warn(problem: str) -> None:
    advice = "training will be repeated; set TESTBED_CACHE to another folder"
    logging.getLogger(__name__).warning(f"warning: cannot write to {folder()} ({problem}), so {advice}")


def _trim() -> None:
    total = 0
    entries = [(path.stat(), path) for path in folder().glob("[0-9a-f]" * 32)]
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime)[1:]:
        total += status.st_size
        if total > MOST_BYTES:
            path.unlink(missing_ok=True)
