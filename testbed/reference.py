"""The reference of scenario keys, from the settings classes: python -m testbed.reference > docs/reference.md"""

from collections.abc import Iterator
from typing import Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from detector.settings import CATALOGUE
from detector.window import COUNTS, SPREADS
from testbed.config.scenario import Scenario, models_in
from testbed.config.schema import defaults

_HEAD = """# Reference

Every key of a scenario, and every feature of a window. [scenarios.md](scenarios.md) explains the format.
This page is made by `python -m testbed.reference > docs/reference.md`.
"""


def reference() -> str:
    seen: set[type[BaseModel]] = set()
    parts = [_HEAD, *_sections(Scenario, "The top level", seen)]
    for name, entry in CATALOGUE.items():
        names = [other for other, its in CATALOGUE.items() if its.options is entry.options]
        if entry.options.model_fields and name == names[0]:
            parts += _sections(entry.options, "Options of " + ", ".join(f"`{other}`" for other in names), seen)
    rows = [f"| `{name}` | {meaning} |" for name, meaning in (COUNTS | SPREADS).items()]
    parts += ["## Features of a window\n", "A flow is *active* if it had a packet in the window.\n"]
    return "\n".join([*parts, "| Feature | Meaning |", "|---|---|", *rows])


def _sections(model: type[BaseModel], title: str, seen: set[type[BaseModel]]) -> Iterator[str]:
    if model in seen:
        return
    seen.add(model)
    fields = model.model_fields
    shown = {
        name: f"`{', '.join(value) if isinstance(value, list) else str(value).lower()}`"
        for name, value in defaults(model).items()
    }
    rows = [
        f"| `{field.alias or name}` | {'required' if field.is_required() else shown.get(name, '')} "
        f"| {_meaning(field)} |"
        for name, field in fields.items()
    ]
    intro = [f"{model.__doc__}\n"] if model.__doc__ else []
    yield "\n".join([f"## {title}\n", *intro, "| Key | Default | Meaning |", "|---|---|---|", *rows, ""])
    for name, field in fields.items():
        for inner in models_in(field.annotation):
            yield from _sections(inner, f"{inner.__name__} (under `{field.alias or name}`)", seen)


def _meaning(field: FieldInfo) -> str:
    kinds = [kind for kind in (field.annotation, *get_args(field.annotation)) if get_origin(kind) is Literal]
    values, words = [f"`{value}`" for kind in kinds for value in get_args(kind)], (field.description or "").split()
    if any(value not in " ".join(words) for value in values):
        words.insert(0, f"One of {', '.join(values)}.")
    return " ".join(words)


if __name__ == "__main__":
    print(reference())
