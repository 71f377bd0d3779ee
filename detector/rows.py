"""Episodes as the tensors that the network trains on: whole cliques side by side, in rows as wide as the largest.

Shapes: R rows, N hosts in a row, T windows (padded to whole chunks), F features.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from detector.interface import Episode
from detector.ppo import CHUNK


class Rows:
    def __init__(self, episodes: Sequence[Episode]) -> None:
        cliques = [(number, hosts) for number, episode in enumerate(episodes) for hosts in episode.cliques()]
        cliques.sort(key=lambda clique: -len(clique[1]))
        width, filled = len(cliques[0][1]), [0]
        # For each episode and host: its row, its place in that row, and the place of its clique's first host.
        self._at = np.zeros((3, len(episodes), len(episodes[0].label)), int)
        for number, hosts in cliques:
            row = min(range(len(filled)), key=filled.__getitem__)
            if filled[row] + len(hosts) > width:
                row = len(filled)
                filled.append(0)
            self._at[:, number, hosts] = np.broadcast_arrays(row, filled[row] + np.arange(len(hosts)), filled[row])
            filled[row] += len(hosts)
        self._lengths = [episode.label.shape[1] for episode in episodes]
        shape = (len(filled), width, CHUNK * math.ceil(max(self._lengths) / CHUNK))
        features = np.zeros((*shape, episodes[0].windows.shape[2]), np.float32)
        label, clique = np.full(shape, -1, np.int8), np.full(shape, -1, np.int32)
        for episode, row, place, first, length in zip(episodes, *self._at, self._lengths, strict=True):
            at = np.s_[row, place, :length]
            features[at], label[at], clique[at] = episode.windows, episode.label, first[:, None]
        arrays = {"features": features, "label": np.sign(label), "kind": label, "clique": clique}
        self.inputs = {name: torch.from_numpy(array) for name, array in arrays.items()}

    def by_episode(self, values: Tensor) -> list[np.ndarray]:
        """(R, N, T) values as each episode's (H, W)."""
        return [values.numpy()[row, place, :n] for row, place, _, n in zip(*self._at, self._lengths, strict=True)]


def disrupt(clique: Tensor) -> Tensor:
    """Cut some rows' cliques in two, and now and then cut one host off, as faults and loss will."""
    rows, hosts, _ = clique.shape
    parted = (torch.rand(rows, 1, 1) < 0.15) & (torch.rand(rows, hosts, 1) < torch.rand(rows, 1, 1))
    alone = (torch.rand(clique.shape) < 0.01) | (torch.rand(rows, hosts, 1) < 0.02)
    disrupted = torch.where(alone, 2 * hosts + torch.arange(hosts)[:, None], clique + hosts * parted)
    return torch.where(clique < 0, clique, disrupted)
