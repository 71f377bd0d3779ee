"""Scenarios in, measured results out: the two engines, training, scoring and the command line.

docs/python.md describes the names below. They are imported on first use, so that `testbed --help` stays instant.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from testbed.api import Experiment, InputError, Results, RunError, load

__all__ = ["Experiment", "InputError", "Results", "RunError", "load"]

_ROOT = os.path.dirname(os.path.dirname(__file__))
_SIBLINGS = "notation", "topology", "traffic", "detector"


class _SiblingFinder:
    """Finds our other packages next to this one. Python would first take a user's detector.py or traffic.py."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        return PathFinder.find_spec(name, [_ROOT]) if name in _SIBLINGS else None


def _claim_sibling_names() -> None:
    for name in _SIBLINGS:
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and os.path.realpath(file) != os.path.realpath(os.path.join(_ROOT, name, "__init__.py")):
            raise ImportError(f'{file} is imported as "{name}", and testbed has a package of that name; rename yours')
    sys.meta_path.insert(0, _SiblingFinder)


_claim_sibling_names()


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'testbed' has no attribute '{name}'")
    return getattr(import_module("testbed.api"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
