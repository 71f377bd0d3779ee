"""A scenario as it is saved with its results: with copies of the files that it names, so that it runs anywhere.

Recordings, and other files that may be large or private, are named where they are.
"""

import re
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

from testbed.config.document import Document, Key, Place, dump
from testbed.config.files import (
    BACKBONE,
    TRAINING_SCENARIO,
    choice_at,
    files_of_model,
    is_model,
    is_option,
    is_rules,
    locate,
    plain_word_files,
    with_paths,
)
from testbed.config.scenario import Scenario, open_scenario, validate

MOST_OPTION_BYTES = 16 << 20  # for each file that a detector's options name
# A copy under one of these names would be in the way of the results.
_TAKEN = {
    "detectors",
    "scenarios",
    "packets",
    "figures",
    "tables",
    "cells",
    "models",
    "loaded",
    "backbones",
    "programs",
    "pcaps",
}


class Copies:
    """Read before the run, so that an edit made meanwhile is not saved as what ran."""

    def __init__(self, scenario: Scenario) -> None:
        self._contents: dict[str, bytes] = {}  # by path within the folder
        self._names: dict[tuple[str, str], str] = {}  # that path, by the original and the name wanted for it
        self._data = self._moved(Document(scenario.plain(), {(): Place(scenario.name, Path())})).data

    def add_sweep(self, written: Document, swept: Sequence[tuple[dict[str, Any], Document]]) -> None:
        """Swept values name files too."""
        sweep = validate(written).sweep
        for values, cell in swept:
            moved = self._moved(cell).data
            for key, value in values.items():
                before, after = (_at(data, key.split(".")) for data in (cell.data, moved))
                if before != after:
                    place = [*map(repr, sweep[key])].index(repr(value))
                    self._data["sweep"][key][place] = _renamed(self._data["sweep"][key][place], before, after)
        for key in ("deadline", "graph"):  # each cell's default follows its window, paths and organisations
            if _at(written.data, ["gossip", key]) is None:
                del self._data["gossip"][key]

    def save(self, folder: Path) -> None:
        (folder / "scenario.yaml").write_text(dump(self._data), "utf-8")
        for name, content in self._contents.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)

    def _moved(self, written: Document) -> Document:
        for word in plain_word_files(written):
            if word not in _TAKEN and word not in self._contents and Path(word).stat().st_size <= MOST_OPTION_BYTES:
                self._contents[word] = Path(word).read_bytes()
        return with_paths(written, lambda key, file: self._copy(written, key, locate(written, key, file)))

    def _copy(self, written: Document, key: Key, file: str) -> str:
        """What the saved scenario calls that file."""
        if is_model(key):
            wanted = f"loaded/{_safe(key[-1])}"
        elif key == TRAINING_SCENARIO:
            wanted = f"scenarios/{Path(file).stem}.yaml"
        elif is_rules(written, key):
            wanted = f"detectors/{Path(file).name}"
        elif key == BACKBONE:
            wanted = f"backbones/{Path(file).name}"
        elif is_option(written, key) and Path(file).stat().st_size <= MOST_OPTION_BYTES:
            wanted = f"detectors/{_label(written, key)}/{Path(file).name}"
        elif choice_at(written, key) and not is_option(written, key):
            wanted = f"detectors/{_label(written, key)}.py"
        else:
            return file
        if (file, wanted) not in self._names:
            path = Path(wanted)
            names = (path.with_stem(f"{path.stem}-{n}").as_posix() if n > 1 else wanted for n in count(1))
            self._names[file, wanted] = name = next(name for name in names if name not in self._names.values())
            if is_model(key):
                self._contents |= {f"{name}/{part.name}": part.read_bytes() for part in files_of_model(file)}
            elif key == TRAINING_SCENARIO:
                self._contents[name] = _training_scenario(Path(file))
            else:
                self._contents[name] = Path(file).read_bytes()
        return self._names[file, wanted]


def _training_scenario(file: Path) -> bytes:
    """With `extends` followed, and without its own detectors, training scenario and sweep, which training ignores."""
    data = validate(open_scenario(file)).plain()
    del data["sweep"], data["detectors"]["run"], data["detectors"]["load"], data["detectors"]["thresholds"]
    data["detectors"].pop("baseline", None)
    data["detectors"]["training"].pop("scenario", None)
    return dump(data).encode()


def _label(written: Document, key: Key) -> str:
    choice = choice_at(written, key)
    return _safe(str(choice.get("name") or choice["use"].rpartition(":")[2]))


def _safe(name: str) -> str:
    return re.sub(r"[^\w-]", "_", name)


def _at(data: Any, key: Sequence[str]) -> Any:
    """None if there is nothing there."""
    for part in key:
        if isinstance(data, list):
            data = {str(number): item for number, item in enumerate(data)}
        data = data.get(part) if isinstance(data, dict) else None
    return data


def _renamed(value: Any, before: Any, after: Any) -> Any:
    """A swept value with the renamings that its cell has had. The cell may hold more than the value set."""
    if isinstance(value, dict):
        return {name: _renamed(item, _at(before, [name]), _at(after, [name])) for name, item in value.items()}
    if isinstance(value, list):
        return [_renamed(item, _at(before, [str(n)]), _at(after, [str(n)])) for n, item in enumerate(value)]
    return after if isinstance(value, str) and value == before else value
