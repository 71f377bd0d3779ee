"""The files that a scenario names: which keys name one, and where it is."""

import filecmp
import os
import re
from collections.abc import Callable
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from detector.settings import Choice, is_federated
from notation import InputError
from testbed.config import document
from testbed.config.document import Document, Key, Place
from testbed.system.output_folder import sha256

_RECORDING = r"(traffic|attacks|detectors\.training\.attacks)\.[^.]+\.(file(\.\d+)?|labels|profile\.file)"
TRAINING_SCENARIO = ("detectors", "training", "scenario")
BACKBONE = ("topology", "backbone")
MODEL_DESCRIPTION, MODEL_ARRAYS, MODEL_SOURCE = "model.json", "arrays.npz", "detector.py"


def with_paths(written: Document, change: Callable[[Key, str], str], root: Path | None = None) -> Document:
    """A copy in which each file or model's folder that is named has passed through `change`.

    An option of a user's class names a file only if there is one. With a `root`, it is sought below that.
    """

    def visit(key: Key, value: str) -> str:
        dotted = ".".join(key)
        if is_option(written, key):
            found = os.path.isfile(f"{root}{value}") if root else bool(_option_files(written, key, value))
            is_file = found and not _is_plain_word(value)
        elif re.fullmatch(r"detectors\.run(\.\d+)?(\.use)?", dotted) and ".py:" in value:
            file, _, name = value.rpartition(":")
            return f"{change(key, file)}:{name}"
        elif re.fullmatch(r"detectors\.run(\.\d+)?\.data(\.\d+)?", dotted):
            is_file = is_federated(_entry(written, key)[0].get("use"))
        elif is_model(key) or is_rules(written, key):
            is_file = True
        else:
            is_file = key in (TRAINING_SCENARIO, BACKBONE) or bool(re.fullmatch(_RECORDING, dotted))
        return change(key, value) if is_file else value

    return Document(_with_texts(written.data, visit), written.places)


def locate(written: Document, key: Key, file: str) -> str:
    """The absolute path. Paths are relative to the file in which they were written."""
    if key == TRAINING_SCENARIO:
        try:
            return str(document.find(Path(file), written.place(key).folder).resolve())
        except InputError as error:
            raise written.error(key, str(error)) from None
    if is_option(written, key):
        first, *others = _option_files(written, key, file)
        if rivals := [other for other in others if not filecmp.cmp(first, other, shallow=False)]:
            raise written.error(key, f'"{file}" could be {first} or {rivals[0]}, which differ; write the whole path')
        return first
    path = written.place(key).folder / Path(file).expanduser()
    if is_model(key):
        if not os.path.isfile(path / MODEL_DESCRIPTION):
            advice = "give a run's models/NAME folder, relative to the file that names it"
            raise written.error(key, f'no {MODEL_DESCRIPTION} in "{path}"; {advice}')
    elif not path.is_file():
        raise written.error(key, f'no file "{path}"; paths are relative to the file that names them')
    return str(path.resolve())


def with_folders(written: Document) -> Document:
    """A copy in which each command has its `folder`, as an absolute path."""
    for section in ("servers", "traffic", "attacks"):
        entries = written.data.get(section)
        for name, entry in entries.items() if isinstance(entries, dict) else ():
            if isinstance(entry, dict) and "run" in entry and (section == "servers" or entry.get("kind") == "program"):
                key = section, str(name), "folder" if "folder" in entry else "run"
                place = written.place(key)
                folder = place.folder / Path(str(entry.get("folder", ""))).expanduser()
                data = written.data | {
                    section: written.data[section] | {name: entry | {"folder": str(folder.resolve())}}
                }
                written = Document(data, written.places)
    return written


def is_model(key: Key) -> bool:
    return key[:-1] == ("detectors", "load")


def is_rules(written: Document, key: Key) -> bool:
    entry, rest = _entry(written, key)
    return entry.get("use") == "suricata" and rest == ("rules",)


def files_of_model(folder: str) -> list[Path]:
    paths = [Path(folder, name) for name in (MODEL_DESCRIPTION, MODEL_ARRAYS, MODEL_SOURCE)]
    return [path for path in paths if path.is_file()]


def choice_at(written: Document, key: Key) -> dict[str, Any]:
    """The entry of `detectors.run` that holds the key, if it is a user's class."""
    entry = _entry(written, key)[0]
    return entry if ".py:" in str(entry.get("use")) else {}


def is_option(written: Document, key: Key) -> bool:
    """Of a user's class."""
    within = _entry(written, key)[1]
    return bool(within and choice_at(written, key)) and within[0] not in Choice.model_fields


def plain_word_files(written: Document) -> list[str]:
    """Options with no dot or slash that are names of files in the working folder. They may be meant as text."""
    found = []

    def visit(key: Key, value: str) -> str:
        if is_option(written, key) and _is_plain_word(value) and os.path.isfile(value):
            found.append(value)
        return value

    _with_texts(written.data, visit)
    return found


def identity(choice: Choice) -> list[Any]:
    """Of a user's class and its options. Files count by their contents, so it is the same for the copies."""
    written = Document({"detectors": {"run": choice.options() | {"use": choice.use}}}, {(): Place(choice.use, Path())})
    hashed = with_paths(written, lambda key, file: sha256(Path(locate(written, key, file))))
    return [hashed.data, [sha256(Path(word)) for word in plain_word_files(written)]]


def dependencies(choice: Choice, declared: Any) -> list[Any] | None:
    """Beside its `identity`, all that the fit of a user's class rests on. None if it has declared no `depends_on`."""
    if declared is None:
        return None
    paths = [declared] if isinstance(declared, str | Path) else declared
    if not isinstance(paths, list | tuple) or not all(isinstance(path, str | Path) for path in paths):
        raise InputError(f'{choice.use}: `depends_on` is {declared!r:.60}; list files and folders, as in ["nets.py"]')
    files = []
    for path in (Path(choice.use.rpartition(":")[0]).parent / Path(path).expanduser() for path in paths):
        if not path.exists():
            problem = f'`depends_on` names "{path}", which is not there; paths are relative to the class\'s file'
            raise InputError(f"{choice.use}: {problem}")
        walked = os.walk(path, followlinks=True)
        within = [Path(folder, name) for folder, _, names in walked if "__pycache__" not in folder for name in names]
        files += [(str(file), sha256(file)) for file in sorted([path, *within]) if file.is_file()]
    # A fitted object may keep the paths that it was given, so they count as well as the contents.
    return [choice.use, choice.options(), files, sorted(f"{d.name} {d.version}" for d in distributions())]


def _with_texts(value: Any, change: Callable[[Key, str], str], key: Key = ()) -> Any:
    if isinstance(value, dict):
        return {name: _with_texts(item, change, (*key, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_texts(item, change, (*key, str(number))) for number, item in enumerate(value)]
    return change(key, value) if isinstance(value, str) else value


def _entry(written: Document, key: Key) -> tuple[dict[str, Any], Key]:
    """The entry of `detectors.run` that holds the key, if any, and the rest of the key."""
    if key[:2] != ("detectors", "run"):
        return {}, ()
    run = written.data["detectors"]["run"]
    entry, rest = (run[int(key[2])], key[3:]) if isinstance(run, list) else (run, key[2:])
    return entry if isinstance(entry, dict) else {"use": entry}, rest


def _is_plain_word(text: str) -> bool:
    return "." not in text and "/" not in text


def _option_files(written: Document, key: Key, text: str) -> list[str]:
    """Those that it can name: beside the scenario, in the working folder, or beside the detector's own file."""
    use = (*key[: len(key) - len(_entry(written, key)[1])], "use")
    code = written.place(use).folder / os.path.expanduser(choice_at(written, key)["use"].rpartition(":")[0])
    paths = [folder / os.path.expanduser(text) for folder in (written.place(key).folder, Path(), code.parent)]
    return [str(path.parent.resolve() / path.name) for path in paths if os.path.isfile(path)]
