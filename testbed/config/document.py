"""A scenario's YAML as plain data that remembers where each key was written: `extends` and `--set`."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from notation import InputError, SettingError, suggest

MAX_BYTES, MAX_VALUES, MAX_DEPTH = 256 * 1024, 20_000, 20
# A wheel carries the scenarios inside the package; a checkout has them beside it.
SHIPPED = next(path for folder in Path(__file__).parents[1:3] if (path := folder / "scenarios").is_dir())

_SLIPS = {
    "[^#]*\t": "a tab; indent with spaces",
    "[^#]*\xa0": "a no-break space, as copying from a web page leaves; type a plain space",
    "```": "a Markdown fence; remove it and the one at the end",
}

Key = tuple[str, ...]


@dataclass(frozen=True)
class Place:
    label: str  # `dos.yaml:23`, or `--set`
    folder: Path  # what paths written there are relative to


@dataclass
class Document:
    data: dict[str, Any] = field(default_factory=dict)
    places: dict[Key, Place] = field(default_factory=dict)

    def place(self, key: Key) -> Place:
        """Of the key or, if it was not written, of what would hold it."""
        return next(self.places[key[:n]] for n in range(len(key), -1, -1) if key[:n] in self.places)

    def error(self, key: Key, problem: str) -> InputError:
        return InputError(": ".join(filter(None, [self.place(key).label, ".".join(key), problem])))

    @contextmanager
    def locating(self) -> Iterator[None]:
        try:
            yield
        except SettingError as error:
            raise self.error(tuple(error.key.split(".")), error.problem) from None

    def changed(self, dotted: str, value: Any, place: Place) -> "Document":
        """A copy with one key set, by the rules of `extends`. A key that is set is no longer swept."""
        key = tuple(dotted.split(".", 1) if dotted.startswith("sweep.") else dotted.split("."))
        result = Document(copy.deepcopy(self.data), {k: p for k, p in self.places.items() if k[: len(key)] != key})
        result.places[key] = place
        if isinstance(result.data.get("sweep"), dict):
            result.data["sweep"].pop(dotted, None)
        holder: Any = result.data
        for depth, part in enumerate(key):
            step: Any = part
            if isinstance(holder, list) and part.isdecimal() and int(part) < len(holder):
                step = int(part)
            elif not isinstance(holder, dict):
                raise result.error(key, f'{".".join(key[:depth])} is {holder!r}, which has no "{part}"; set it whole')
            old = holder[step] if isinstance(holder, list) else holder.get(step)
            if depth == len(key) - 1:
                if value is None and old is None and depth == 1 and key[0] in ("traffic", "attacks"):
                    raise result.error(key, f"there is no such entry to remove; {suggest(part, holder)}")
                holder[step] = _merge(old, value)
                if value is None:
                    del holder[step]
            elif old is None:
                holder[step] = {}
                holder = holder[step]
                result.places[key[: depth + 1]] = place
            else:
                holder = old
        return result

    def with_setting(self, setting: str) -> "Document":
        dotted, equals, text = setting.partition("=")
        if not equals or not dotted.strip():
            raise InputError(f'--set "{setting}": write KEY=VALUE, as in --set attacks.flood.rate=30/s')
        place = Place("--set", Path())
        return self.changed(dotted.strip(), _Reader("--set", place.folder).read(text), place)


def find(path: Path, folder: Path = Path()) -> Path:
    """The file at that path or, failing that, the shipped scenario of that name."""
    for candidate in (folder / path, SHIPPED / path.parent / f"{path.name.removesuffix('.yaml')}.yaml"):
        if candidate.is_file():
            return candidate
    shipped = [file.stem for file in SHIPPED.glob("*.yaml")]
    raise InputError(f"{folder / path}: no such file or shipped scenario; {suggest(path.stem, shipped)}")


def load(path: Path, children: tuple[Path, ...] = ()) -> Document:
    with path.open("rb") as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise InputError(f"{path}: over the limit of {MAX_BYTES // 1024} KiB for a scenario; is it the right file?")
    reader = _Reader(str(path), path.parent)
    data = reader.read(text)
    if not isinstance(data, dict):
        found = "the file is empty; " if data is None else ""
        raise InputError(f"{path}:1: {found}a scenario is a map of keys such as `topology:` and `traffic:`")
    own = Document(data, reader.places)
    parent = Document()
    if (name := data.pop("extends", None)) is not None:
        try:
            base = find(Path(str(name)), path.parent)
        except InputError as error:
            raise own.error(("extends",), str(error)) from None
        if base.resolve() in (*children, path.resolve()) or len(children) > MAX_DEPTH:
            raise own.error(("extends",), f'"{name}" leads back to this file; a scenario cannot extend itself')
        parent = load(base, (*children, path.resolve()))
    if data.get("name") is None:
        data["name"] = path.stem
    return Document(_merge(parent.data, data), parent.places | own.places)


def dump(data: dict[str, Any]) -> str:
    return yaml.safe_dump(data, sort_keys=False)


def _merge(old: Any, new: Any) -> Any:
    if not isinstance(new, dict):
        return new
    merged = dict(old) if isinstance(old, dict) else {}
    for key, value in new.items():
        merged[key] = _merge(merged.get(key), value)
    return {key: value for key, value in merged.items() if value is not None}


class _TooLarge(Exception):
    """Holds the mark at which reading stopped."""


class _Composer(yaml.SafeLoader):
    """Stops at the limits, since parsing all of a file that is over them takes seconds."""

    _count = _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._count += index is not None  # a key has none
        if self._count > MAX_VALUES or self._depth > MAX_DEPTH:
            raise _TooLarge(self.get_mark())
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


class _Reader:
    """Walks YAML's nodes itself, to keep their lines and to avoid YAML 1.1's `no`, `010` and `1:30`."""

    def __init__(self, label: str, folder: Path) -> None:
        self._label, self._folder, self._count = label, folder, 0
        self.places: dict[Key, Place] = {(): Place(label, folder)}

    def read(self, text: str | bytes) -> Any:
        try:
            node = yaml.compose(text, _Composer)
            return self._value(node, ()) if node else None
        except yaml.MarkedYAMLError as error:
            where = self._at(error.problem_mark).label
            raise InputError(f"{where}: not valid YAML: {error.problem}; {_hint(error.problem_mark)}") from None
        except yaml.YAMLError as error:
            raise InputError(f"{self._label}: not text ({str(error).splitlines()[0]}); save it as UTF-8") from None
        except _TooLarge as error:
            where, limit = self._at(*error.args).label, f"{MAX_VALUES:,} values or {MAX_DEPTH} levels"
            raise InputError(f"{where}: with its aliases expanded this is over the limit of {limit}") from None

    def _at(self, mark: Any) -> Place:
        return Place(self._label if self._label == "--set" else f"{self._label}:{mark.line + 1}", self._folder)

    def _value(self, node: yaml.Node, key: Key, depth: int = 0) -> Any:
        self._count += 1
        if self._count > MAX_VALUES or depth > MAX_DEPTH:
            raise _TooLarge(node.start_mark)
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else _scalar(node.value)
        if isinstance(node, yaml.SequenceNode):
            self.places |= {(*key, str(n)): self._at(item.start_mark) for n, item in enumerate(node.value)}
            return [self._value(item, (*key, str(n)), depth + 1) for n, item in enumerate(node.value)]
        inherited: dict[str, Any] = {}
        result: dict[str, Any] = {}
        for name_node, value in node.value:
            name, place = name_node.value, self._at(name_node.start_mark)
            if not isinstance(name, str):
                raise InputError(f"{place.label}: a key must be a plain word")
            if name in result:
                first = self.places[*key, name].label
                raise InputError(f"{place.label}: {'.'.join((*key, name))}: repeated from {first}; keep one")
            if name == "<<" and isinstance(value, yaml.MappingNode):
                inherited |= self._value(value, key, depth + 1)
            else:
                self.places[*key, name] = place
                result[name] = self._value(value, (*key, name), depth + 1)
        return inherited | result


def _hint(mark: Any) -> str:
    """The likely cause of a syntax error, which may lie on the line before and be invisible."""
    lines = list(enumerate((mark.buffer or "").splitlines(), 1))[max(mark.line - 1, 0) : mark.line + 1]
    for number, line in reversed(lines):
        for pattern, advice in _SLIPS.items():
            if re.match(pattern, line):
                return f"line {number} has {advice}"
    return "check the indentation and brackets"


def _scalar(text: str) -> Any:
    if re.fullmatch(r"[-+]?[0-9]{1,18}", text):
        return int(text)
    if re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", text):
        return float(text)
    return {"": None, "~": None, "null": None, "true": True, "false": False}.get(text.lower(), text)
