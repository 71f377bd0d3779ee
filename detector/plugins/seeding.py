"""Seeding the global random generators, from which a user's detector may draw."""

import random
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import numpy as np


class _TorchSeeder:
    """An import hook. Torch takes seconds to load, so it is seeded only if and when something imports it."""

    seed = 0

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "torch" else None
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_seed(module: ModuleType) -> None:
                load(module)
                module.manual_seed(self.seed)

            spec.loader.exec_module = load_and_seed  # type: ignore[method-assign]
        return spec


_seeder = _TorchSeeder()


def seed_all(*key: object) -> None:
    """Python, NumPy and torch each get a seed of their own, which depends on the whole key."""
    seeds = random.Random(repr(key))
    random.seed(seeds.getrandbits(64))
    np.random.seed(seeds.getrandbits(32))
    _seeder.seed = seeds.getrandbits(63)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(_seeder.seed)
    elif _seeder not in sys.meta_path:
        sys.meta_path.insert(0, _seeder)
