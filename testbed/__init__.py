"""Scenarios in, measured results out: the two engines, training, scoring and the command line.

docs/python.md describes the names below. They are imported on first use, so that `testbed --help` stays instant.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from testbed.api import Experiment, InputError, Results, RunError, load

__all__ = ["Experiment", "InputError", "Results", "RunError", "load"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'testbed' has no attribute '{name}'")
    return getattr(import_module("testbed.api"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
