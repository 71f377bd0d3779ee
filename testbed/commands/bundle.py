"""The files that scenarios name, packed for a machine that may not have them.

There each keeps its whole path below one root, so that taking the root away gives back the sender's paths.
"""

import json
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from notation import RunError
from testbed.config.document import Document, Key
from testbed.config.files import TRAINING_SCENARIO, files_of_model, is_model, locate, plain_word_files, with_paths
from testbed.config.scenario import open_scenario
from testbed.system import cache
from testbed.system.output_folder import locked, sha256

MOST_BYTES = 256 << 20  # in all; the files past this must be on the other machine already


@dataclass
class Bundle:
    hashes: dict[str, str] = field(default_factory=dict)  # of plug-ins and data, by path
    contents: dict[str, bytes] = field(default_factory=dict)  # of those that travel
    scenarios: dict[str, dict[str, Any]] = field(default_factory=dict)  # for training, with `extends` followed
    words: dict[str, str] = field(default_factory=dict)  # hashes of the files that plain words name, which stay

    def unpack(self, folder: Path) -> Path:
        """Once for each folder. Returns the root."""
        root = folder.resolve() / cache.digest(self.hashes, self.scenarios)
        with locked(root.with_suffix(".lock"), wait=True):
            if not (done := root.with_suffix(".done")).exists():
                shutil.rmtree(root, ignore_errors=True)
                for file in [*self.hashes, *self.scenarios]:
                    self._place(file, root)
                done.touch()
        return root

    def _place(self, file: str, root: Path) -> None:
        path = Path(f"{root}{file}")
        path.parent.mkdir(parents=True, exist_ok=True)
        if file in self.scenarios:
            path.write_text(json.dumps(moved(Document(self.scenarios[file]), root).data, ensure_ascii=False), "utf-8")
        elif _hash(file) == self.hashes[file]:
            path.symlink_to(file)  # so that a plug-in finds what lies beside it
        elif file in self.contents:
            path.write_bytes(self.contents[file])
        else:
            problem = f"the sweep's files are over the {MOST_BYTES >> 20} MiB that can be sent"
            raise RunError(f"{file}: {problem}, and a worker lacks this one; copy it to that path on every worker")


def survey(documents: Iterable[Document]) -> tuple[Bundle, list[Document]]:
    """A bundle with no contents, and the documents with absolute paths."""
    bundle = Bundle()

    def absolute(written: Document) -> Document:
        def note(key: Key, file: str) -> str:
            file = locate(written, key, file)
            if is_model(key):
                parts = map(str, files_of_model(file))
                bundle.hashes |= {part: _hash(part) for part in parts if part not in bundle.hashes}
            elif key == TRAINING_SCENARIO and file not in bundle.scenarios:
                bundle.scenarios[file] = {}  # it may name itself
                bundle.scenarios[file] = absolute(open_scenario(Path(file))).data
            elif key != TRAINING_SCENARIO and file not in bundle.hashes:
                bundle.hashes[file] = _hash(file)
            return file

        bundle.words |= {word: _hash(word) for word in plain_word_files(written) if word not in bundle.words}
        return with_paths(written, note)

    return bundle, [*map(absolute, documents)]


def pack(documents: Iterable[Document]) -> tuple[Bundle, list[Document]]:
    """The documents are ready to be `moved`."""
    (bundle, packed), room = survey(documents), MOST_BYTES
    for size, file in sorted((Path(file).stat().st_size, file) for file in bundle.hashes):
        if (room := room - size) >= 0:
            bundle.contents[file] = Path(file).read_bytes()
    return bundle, packed


def moved(written: Document, root: Path) -> Document:
    """Once the bundle is unpacked there."""
    return with_paths(written, lambda _, file: f"{root}{file}", root)


def _hash(file: str) -> str:
    """Empty if it cannot be read."""
    try:
        return sha256(Path(file))
    except OSError:
        return ""
