"""Where results go: a folder that is never overwritten, appears whole or not at all, and is the user's."""

import hashlib
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from notation import InputError, RunError

_PARTIAL, _LOCK = ".partial", ".lock"
_TRIAL_BYTES = 1 << 20


@contextmanager
def locked(path: Path, wait: bool) -> Iterator[None]:
    """Hold that lock file, which a kill releases too. Without `wait`, raises TimeoutError if another holds it."""
    from filelock import FileLock  # slow enough to show in `check`

    with FileLock(path, timeout=-1 if wait else 0):
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()


@contextmanager
def claim(out: Path | None, name: str, resumes: str | None = None) -> Iterator[Path]:
    """Lock an empty folder: `out`, or a new one under runs/. It may be in use if it holds the file `resumes`."""
    stem = Path("runs", f"{re.sub(r'[^A-Za-z0-9_.-]+', '_', name).lstrip('.-')}-{time.strftime('%Y%m%d-%H%M%S')}")
    folder = out or stem
    with ExitStack() as stack:
        try:
            made = [path for path in (folder, *folder.parents) if not path.exists()]
            for attempt in count(2):
                try:
                    folder.mkdir(parents=True, exist_ok=bool(out))
                    break
                except FileExistsError:  # another run began in the same second
                    if out:
                        raise
                    folder, made = stem.with_name(f"{stem.name}-{attempt}"), made or [stem]
            if made:
                stack.callback(remove_if_empty, folder)
                hand_over(folder, *made[1:])
            stack.enter_context(locked(folder / _LOCK, wait=False))
            hand_over(folder / _LOCK)
        except TimeoutError:
            raise InputError(f"{folder}: another run is writing there; choose another --out") from None
        except OSError as error:
            raise InputError(f"{folder}: cannot write there ({error.strerror}); choose another --out") from None
        found = {entry.name for entry in folder.iterdir()} - {_PARTIAL, _LOCK}
        if found and resumes not in found:
            raise InputError(f"{folder}: not empty, and results are never overwritten; choose another --out")
        with saving(folder):
            yield folder


@contextmanager
def saving(folder: Path) -> Iterator[None]:
    """Says so if a failure came of a full disk, for which Polars and Matplotlib raise all manner of errors."""
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception:
        try:
            with tempfile.TemporaryFile(dir=folder) as trial:
                trial.write(bytes(_TRIAL_BYTES))
        except OSError as error:
            raise RunError(f"{folder}: cannot save ({error.strerror}); make room, or choose another --out") from None
        raise


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def publishing(folder: Path) -> Iterator[Path]:
    """A scratch folder whose files move into `folder` if all goes well, metrics.json last."""
    partial = folder / _PARTIAL
    discard_partial(folder)
    try:
        with saving(folder):  # before the scratch folder's room is given back
            partial.mkdir()
            yield partial
        hand_over(*partial.rglob("*"))
        for path in sorted(partial.iterdir(), key=lambda path: path.name == "metrics.json"):
            _move(path, folder / path.name)
    finally:
        discard_partial(folder)


def discard_partial(folder: Path) -> None:
    shutil.rmtree(folder / _PARTIAL, ignore_errors=True)


def _move(path: Path, target: Path) -> None:
    """A folder that is there already keeps its other files, which may be the user's."""
    if path.is_dir() and target.is_dir():
        for inner in path.iterdir():
            _move(inner, target / inner.name)
    else:
        path.replace(target)


def hand_over(*paths: Path) -> None:
    """Give what root has just made to the user who called sudo."""
    if "SUDO_UID" in os.environ and os.geteuid() == 0:
        for path in paths:
            os.chown(path, int(os.environ["SUDO_UID"]), int(os.environ.get("SUDO_GID", -1)), follow_symlinks=False)


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=1, allow_nan=False) + "\n", "utf-8")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
