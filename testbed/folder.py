"""Where results go: a folder that is never overwritten, appears whole or not at all, and is the user's."""

import fcntl
import json
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from notation import InputError

_PARTIAL = ".partial"


@contextmanager
def claim(out: Path | None, name: str, resumes: str | None = None) -> Iterator[Path]:
    """Lock an empty folder: `out`, or a new one under runs/. It may be in use if it holds the file `resumes`."""
    stem = Path("runs", f"{re.sub(r'[^A-Za-z0-9_.-]+', '_', name).lstrip('.-')}-{time.strftime('%Y%m%d-%H%M%S')}")
    made = [folder for folder in (out or stem, *(out or stem).parents) if not folder.exists()]
    try:
        for attempt in count(1):
            folder = out or (stem if attempt == 1 else stem.with_name(f"{stem.name}-{attempt}"))
            try:
                folder.mkdir(parents=True, exist_ok=bool(out))
                break
            except FileExistsError:  # another run began in the same second
                if out:
                    raise
        lock = os.open(folder, os.O_RDONLY)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"{folder}: another run is writing there; choose another --out") from None
    except OSError as error:
        raise InputError(f"{folder}: cannot make this folder ({error.strerror}); choose another with --out") from None
    try:
        if {entry.name for entry in folder.iterdir()} - {_PARTIAL} and not (resumes and (folder / resumes).exists()):
            raise InputError(f"{folder}: not empty, and results are never overwritten; choose another --out")
        if not os.access(folder, os.W_OK):
            raise InputError(f"{folder}: no permission to write there; choose another --out")
        hand_over(*made[1:], *([folder] if made else []))
        yield folder
    finally:
        os.close(lock)
        if made:
            with suppress(OSError):
                folder.rmdir()  # only if nothing came of the run


@contextmanager
def publishing(folder: Path) -> Iterator[Path]:
    """A scratch folder whose files move into `folder` if all goes well, metrics.json last."""
    partial = folder / _PARTIAL
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        yield partial
        hand_over(*partial.rglob("*"))
        for path in sorted(partial.iterdir(), key=lambda path: path.name == "metrics.json"):
            if path.is_dir():
                shutil.rmtree(folder / path.name, ignore_errors=True)
            path.replace(folder / path.name)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def hand_over(*paths: Path) -> None:
    """Give what root has just made to the user who called sudo."""
    if os.geteuid() == 0 and "SUDO_UID" in os.environ:
        for path in paths:
            os.chown(path, int(os.environ["SUDO_UID"]), int(os.environ.get("SUDO_GID", -1)), follow_symlinks=False)


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=1, allow_nan=False) + "\n", "utf-8")
