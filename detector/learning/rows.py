"""Episodes as the tensors that the network trains on: whole peer groups side by side, in rows as wide as the largest.

Shapes: R rows, N hosts in a row, T windows (padded to whole chunks), F features.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from detector.interface import Episode
from detector.learning.ppo import CHUNK


class Rows:
    def __init__(self, episodes: Sequence[Episode]) -> None:
        peer_groups = [(number, hosts) for number, episode in enumerate(episodes) for hosts in episode.peer_groups()]
        peer_groups.sort(key=lambda peer_group: -len(peer_group[1]))
        width, filled = len(peer_groups[0][1]), [0]
        # For each episode and host: its row, its place in that row, and the place of its peer group's first host.
        self._at = np.zeros((3, len(episodes), len(episodes[0].label)), int)
        for number, hosts in peer_groups:
            row = min(range(len(filled)), key=filled.__getitem__)
            if filled[row] + len(hosts) > width:
                row = len(filled)
                filled.append(0)
            self._at[:, number, hosts] = np.broadcast_arrays(row, filled[row] + np.arange(len(hosts)), filled[row])
            filled[row] += len(hosts)
        self._lengths = [episode.label.shape[1] for episode in episodes]
        shape = (len(filled), width, CHUNK * math.ceil(max(self._lengths) / CHUNK))
        features = np.zeros((*shape, episodes[0].windows.shape[2]), np.float32)
        label, peer_group = np.full(shape, -1, np.int8), np.full(shape, -1, np.int32)
        for episode, row, place, first, length in zip(episodes, *self._at, self._lengths, strict=True):
            at = np.s_[row, place, :length]
            features[at], label[at], peer_group[at] = episode.windows, episode.label, first[:, None]
        arrays = {"features": features, "label": np.sign(label), "kind": label, "peer_group": peer_group}
        self.inputs = {name: torch.from_numpy(array) for name, array in arrays.items()}

    def by_episode(self, values: Tensor) -> list[np.ndarray]:
        """(R, N, T) values as each episode's (H, W)."""
        return [values.numpy()[row, place, :n] for row, place, _, n in zip(*self._at, self._lengths, strict=True)]


def disrupt(peer_group: Tensor) -> Tensor:
    """Cut some rows' peer groups in two, and now and then cut one host off, as faults and loss will."""
    rows, hosts, _ = peer_group.shape
    parted = (torch.rand(rows, 1, 1) < 0.15) & (torch.rand(rows, hosts, 1) < torch.rand(rows, 1, 1))
    alone = (torch.rand(peer_group.shape) < 0.01) | (torch.rand(rows, hosts, 1) < 0.02)
    disrupted = torch.where(alone, 2 * hosts + torch.arange(hosts)[:, None], peer_group + hosts * parted)
    return torch.where(peer_group < 0, peer_group, disrupted)
