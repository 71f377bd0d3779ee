"""Where every random draw of a run and of its training comes from."""

import zlib
from dataclasses import dataclass
from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    """What traffic is made for. Purposes share no random draws, and a run shares no recorded flows with the others."""

    RUN = 0
    TRAIN = 1
    VALIDATE = 2
    CALIBRATE = 3  # a recording's parts for training and validation together, with no generated attack


@dataclass(frozen=True)
class RandomStreams:
    """Independent random streams by name, so that adding one stream leaves the others' flows as they were."""

    purpose: Purpose
    seed: int
    episode: int = 0

    def __call__(self, name: str, repeat: int = 0) -> np.random.Generator:
        key = (self.purpose, self.episode, zlib.crc32(name.encode()), repeat)
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))
