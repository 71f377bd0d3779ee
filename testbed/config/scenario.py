"""The scenario as checked settings, and the cells of its sweep."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import (
    BaseModel,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from detector.response.settings import Policy, Response, Rule
from detector.settings import CATALOGUE, Choice, Gossip, is_federated
from notation import InputError, Name, Names, Seconds, SettingError, Settings, suggest
from testbed.config import document
from testbed.config.detectors import Detectors
from testbed.config.document import Document, Key, Place
from testbed.config.faults import Fault
from testbed.config.files import locate, with_folders, with_paths
from topology.settings import Topology
from traffic.kinds import Kind, all_kinds
from traffic.readers.columns import ColumnMap
from traffic.servers.settings import Program, Server
from traffic.settings import RESAMPLE, Replay, Stream

Engine = Literal["emulate", "simulate"]
MAX_CELLS = 10_000
_Model = TypeVar("_Model", bound=BaseModel)
_ENTRIES: dict[str, type[BaseModel]] = {"<stream>": Stream, "<replay>": Replay, "<program>": Program}
_FORMS = (
    "[key]",
    "[file]",
    "[rule]",
    "[rules]",
    "[policy]",
    "[value]",
    "[range]",
    "[log-normal]",
    "[word]",
    "[lists]",
)  # pydantic puts these into an error's key


def _kind(entry: Any) -> Any:
    return entry.get("kind") if isinstance(entry, dict) else getattr(entry, "kind", None)


def _attack_tag(entry: Any) -> str:
    return "<program>" if _kind(entry) == "program" else "<stream>"


def _tag(entry: Any) -> str:
    return "<replay>" if _kind(entry) == "replay" else _attack_tag(entry)


_Generated = Annotated[Stream, Tag("<stream>")]
_Run = Annotated[Program, Tag("<program>")]
_Traffic = Annotated[_Generated | Annotated[Replay, Tag("<replay>")] | _Run, Discriminator(_tag)]
_Attack = Annotated[_Generated | _Run, Discriminator(_attack_tag)]


class Scenario(Settings):
    name: str = Field("scenario", min_length=1, max_length=100)
    """Names the run's folder. By default the file's name."""
    extends: str | None = None
    """Another scenario to start from: maps merge, lists replace, and `null` removes a key."""
    seed: int = Field(1, ge=0)
    """Seeds the run's traffic and links, and never its training."""
    duration: Seconds | None = Field(None, gt=0, le=30 * 86400)
    """Length of the run. Required, except that a replay lasts as long as its replayed part, or this if shorter."""
    warm_up: Seconds = 0.0
    """Leave this much of the run's beginning out of the detectors' figures, while they adapt."""
    slowdown: float = Field(1.0, ge=1, le=1000)
    """Emulate this many times slower than real time. Results stay in scenario time."""
    topology: Topology
    """The network."""
    organisations: dict[Name, Names] = Field({}, max_length=1000)
    """The subnets, groups or hosts of each. Each has its own keys, and its name stands for its hosts."""
    kinds: dict[Name, Kind] = Field({}, max_length=200)
    """Shapes of flow of your own, for `traffic` and `attacks`."""
    servers: dict[Name, Server] = Field({}, max_length=200)
    """Real web servers, which attacks can harm."""
    traffic: dict[Name, _Traffic] = Field({}, max_length=200)
    """Benign streams and programs, or a recording."""
    attacks: dict[Name, _Attack] = Field({}, max_length=200)
    """Streams and programs that are labelled as attacks."""
    detectors: Detectors = Field(default_factory=Detectors)
    """What runs on the monitored hosts."""
    gossip: Gossip = Field(default_factory=Gossip, validate_default=True)
    """How detectors talk to each other."""
    response: Response | None = None
    """What the monitored hosts do about attacks: a rule, a list of rules, or a policy. It needs `servers`."""
    faults: list[Fault] = Field([], max_length=60)
    """What breaks, and when."""
    pcaps: Names | None = None
    """Hosts and balancers whose real packets an emulated run saves, payloads included."""
    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    """Dotted keys and their values; every combination is run."""

    @field_validator("gossip")
    @classmethod
    def _defaults_follow_the_rest(cls, gossip: Gossip, info: ValidationInfo) -> Gossip:
        if info.data.get("organisations") and "graph" not in gossip.model_fields_set:
            gossip = gossip.model_copy(update={"graph": "all"})
        detectors = info.data.get("detectors")  # missing if they are invalid
        return gossip.for_window(detectors.window) if detectors else gossip

    @model_validator(mode="after")
    def _streams_suit_their_kinds(self) -> Self:
        for name in {"replay", RESAMPLE, "program"} & {*self.kinds}:
            meaning = "a command" if name == "program" else "a recording"
            raise SettingError(f"kinds.{name}", f"that name stands for {meaning}; choose another")
        kinds, taught = all_kinds(self.kinds), self.detectors.training.attacks or {}
        sections: dict[str, Any] = {
            "traffic": self.traffic,
            "attacks": self.attacks,
            "detectors.training.attacks": taught,
        }
        for section, streams in sections.items():
            for name, stream in streams.items():
                if isinstance(stream, Stream):
                    stream.check_kind(f"{section}.{name}", kinds)
        return self

    @property
    def replays(self) -> dict[str, Replay]:
        return {name: entry for name, entry in self.traffic.items() if isinstance(entry, Replay)}

    @property
    def programs(self) -> dict[str, Program]:
        """By dotted key."""
        sections = {"traffic": self.traffic.items(), "attacks": self.attacks.items()}
        return {
            f"{key}.{name}": e for key, entries in sections.items() for name, e in entries if isinstance(e, Program)
        }

    @property
    def rules(self) -> list[Rule]:
        if isinstance(self.response, list):
            return self.response
        return [self.response] if isinstance(self.response, Rule) else []

    @property
    def policy(self) -> Policy | None:
        return self.response if isinstance(self.response, Policy) else None

    def plain(self) -> dict[str, Any]:
        """With every default filled in, in a form that loads again."""
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


def open_scenario(path: Path, settings: Sequence[str] = (), data: Sequence[Path] = ()) -> Document:
    written = document.load(document.find(path))
    for setting in settings:
        written = written.with_setting(setting)
    if data:
        traffic, files, place = written.data.get("traffic"), [*map(str, data)], Place("--data", Path())
        entries = traffic.items() if isinstance(traffic, dict) else []
        kinds = {name: entry.get("kind") for name, entry in entries if isinstance(entry, dict)}
        if takers := [name for wanted in ("replay", RESAMPLE) for name, kind in kinds.items() if kind == wanted]:
            return written.changed(f"traffic.{takers[0]}.file", files, place)
        run = validate(written).detectors.run
        if not (federated := [number for number, choice in enumerate(run) if is_federated(choice.use)]):
            raise InputError(
                f"--data: {path} has no traffic of `kind: replay` or `resample` to take it; start from replay.yaml"
            )
        if not isinstance(listed := written.data["detectors"]["run"], list):
            written.data["detectors"]["run"] = [listed]
        for number in federated:
            if isinstance(use := written.data["detectors"]["run"][number], str):
                written.data["detectors"]["run"][number] = {"use": use}
            written = written.changed(f"detectors.run.{number}.data", files, place)
    return written


def open_columns(path: Path) -> ColumnMap:
    """A file that holds just what would stand under a replay's `columns`."""
    if not path.is_file():
        raise InputError(f"{path}: no such file; --columns takes a YAML file, as docs/data.md shows")
    written = document.load(path)
    del written.data["name"]
    return _validate(written, ColumnMap)


def validate(written: Document) -> Scenario:
    return _validate(with_folders(written), Scenario)


def _validate(written: Document, model: type[_Model]) -> _Model:
    try:
        with written.locating():
            return model.model_validate(with_paths(written, partial(locate, written)).data)
    except ValidationError as invalid:
        # A misspelt key also makes the right one missing; the misspelling is the news.
        errors = sorted(invalid.errors(), key=lambda error: error["type"] != "extra_forbidden")
        raise _explain(written, model, errors[0]) from None


def cells(written: Document) -> list[tuple[dict[str, Any], Document]]:
    """The swept values and the document of each run."""
    scenario = validate(written)
    sweep, training = scenario.sweep, scenario.detectors.training
    if (count := math.prod(map(len, sweep.values()))) > MAX_CELLS:
        raise written.error(("sweep",), f"{count:,} cells is over the limit of {MAX_CELLS:,}; sweep fewer values")
    for key, values in sweep.items():
        if len({repr(value) for value in values}) < len(values):
            raise written.error(("sweep", key), "a value is listed twice, which would count one run as two")
    base, result = written.changed("sweep", None, written.place(("sweep",))), []
    if any(key.split(".")[0] == "attacks" for key in sweep) and training.attacks is None and not training.per_cell:
        streams = {name: e for name, e in written.data.get("attacks", {}).items() if _kind(e) != "program"}
        base = base.changed("detectors.training.attacks", streams, written.place(("attacks",)))
    for combination in itertools.product(*sweep.values()):
        cell = base
        for key, value in zip(sweep, combination, strict=True):
            cell = cell.changed(key, value, written.place(("sweep", key)))
        result.append((dict(zip(sweep, combination, strict=True)), cell))
    return result


def _explain(written: Document, model: type[BaseModel], error: Any) -> InputError:
    key = tuple(str(part) for part in error["loc"] if part not in (*_ENTRIES, *_FORMS))
    if error["type"] == "extra_forbidden":
        return written.error(key, f"unknown key; {suggest(key[-1], _keys_beside(written, model, key))}")
    if error["type"] == "missing":
        return written.error(key[:-1], f"`{key[-1]}` is missing; add it")
    if error["type"] == "value_error":
        return written.error(key, str(error["ctx"]["error"]))
    problem = error["msg"].replace("Input should", "it should").replace("a valid dictionary", "a map of keys")
    if "than" in error["type"] and isinstance(text := error["input"], str):  # a bound is in the plain unit
        problem += " (100%)" if "%" in text else "/s" if "/" in text else "bit" if "b" in text.lower() else "s"
    if error["type"] == "string_pattern_mismatch":
        problem = "a name starts with a letter, and has up to 40 letters, digits, - and _"
    return written.error(key, f'"{error["input"]!s:.60}" will not do: {problem.partition(" or instance of")[0]}')


def _keys_beside(written: Document, root: type[BaseModel], key: Key) -> set[str]:
    models: list[type[BaseModel]] = [root]
    if key[:2] == ("detectors", "run"):
        models = [Choice, *(entry.options for entry in CATALOGUE.values())]
    for part in key[:-1]:  # a part that is no field is a user's name or a list's index
        fields = [f for model in models for name, f in model.model_fields.items() if part == (f.alias or name)]
        models = [model for f in fields for model in models_in(f.annotation)] or models
    if len(models) > 1 and key[0] in ("traffic", "attacks"):
        tag = _tag if key[0] == "traffic" else _attack_tag
        models = [_ENTRIES[tag(written.data[key[0]][key[1]])]]
    if key[0] == "response":
        models = [Rule] if len(key) > 2 else [Policy] if "policy" in written.data["response"] else [Rule, Policy]
    return {f.alias or name for model in models for name, f in model.model_fields.items()}


def models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from models_in(argument)
