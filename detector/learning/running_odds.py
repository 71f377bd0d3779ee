"""*Running odds* are the log-odds that one kind of attack is under way, updated by Bayes' rule from each window's
learnt evidence. An LSTM could learn to keep such sums itself, but only from far more attacks than training has.

Each step is one of a two-state hidden Markov model, in log-odds above those of an onset. It is compiled, with
its gradient, since a loop over torch's operations is slow.
"""

from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor

LOG_ONSET, _LOG_END = -5.0, -3.0  # the chance that an attack begins, or ends, in a window
_TURN = float(np.exp(LOG_ONSET + _LOG_END))


class RunningOdds(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, evidence: Tensor, carried: Tensor) -> tuple[Tensor, Tensor]:
        """From (hosts, T, K) evidence and the (hosts, K) carried in: the running odds, and what is carried out."""
        after = carried.detach().numpy().copy()
        odds_by_kind, context.slopes = _forward(evidence.detach().contiguous().numpy(), after)
        context.mark_non_differentiable(out := torch.from_numpy(after))
        return torch.from_numpy(odds_by_kind), out

    @staticmethod
    def backward(context: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, None]:
        return torch.from_numpy(_backward(gradient.contiguous().numpy(), context.slopes)), None


@njit(cache=True, nogil=True)
def _forward(evidence: np.ndarray, carried: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    odds_by_kind, slopes = np.empty_like(evidence), np.empty_like(evidence)
    for host, step, kind in np.ndindex(evidence.shape):
        odds_by_kind[host, step, kind] = log_odds = carried[host, kind] + evidence[host, step, kind]
        odds = np.exp(min(np.float64(log_odds), 50.0))
        carried[host, kind] = np.log((1 + odds) / (1 + _TURN * odds))
        slopes[host, step, kind] = 1 / (1 + _TURN * odds) - 1 / (1 + odds)
    return odds_by_kind, slopes


@njit(cache=True, nogil=True)
def _backward(gradient: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    total = gradient.copy()
    for host in range(len(total)):
        for step in range(total.shape[1] - 2, -1, -1):
            for kind in range(total.shape[2]):
                total[host, step, kind] += slopes[host, step, kind] * total[host, step + 1, kind]
    return total
