"""The reason for an alert: what was seen, on which hosts, against what was expected."""

from dataclasses import dataclass

import numpy as np
from numba import njit

from detector.classes.excess import SPANS, excess, expected
from notation import rounded

_NAMED_HOSTS = 3


@dataclass(frozen=True)
class Candidates:
    """J classes, as N hosts counted them in the last T windows. Hosts that were not heard count nothing."""

    names: list[str]  # (J,)
    hosts: list[str]  # (N,)
    flows: np.ndarray  # (N, T, J)
    parent_flows: np.ndarray  # (N, T, J)
    share: np.ndarray  # (J,) of the parent
    parent_rate: np.ndarray  # (J,) of the hosts together

    def reason(self, window: float) -> tuple[float, str]:
        """Of the class and span that stand out most: by how much, and in words."""
        backwards = (np.cumsum(x.sum(axis=0, dtype=float)[::-1], axis=0) for x in (self.flows, self.parent_flows))
        score, number, span, mean = _most_excessive(
            *backwards, self.share.astype(float), self.parent_rate.astype(float)
        )
        by_host = self.flows[:, -span:, number].sum(axis=1)
        hosts = [self.hosts[place] for place in np.flatnonzero(by_host)] or self.hosts
        where = ", ".join(hosts) if len(hosts) <= _NAMED_HOSTS else f"{len(hosts)} hosts"
        flows = f"{by_host.sum():,.0f} flow{'' if round(by_host.sum()) == 1 else 's'}"
        return score, f"{self.names[number]}: {flows} on {where} in {span * window:g} s, {rounded(mean)} expected"


@njit(cache=True)
def _most_excessive(
    flows: np.ndarray, parent_flows: np.ndarray, share: np.ndarray, parent_rate: np.ndarray
) -> tuple[float, int, int, float]:
    best = -1.0, 0, 1, 0.0
    for number in range(len(share)):
        for span in SPANS[len(flows) >= SPANS]:
            own = flows[span - 1, number]
            others = max(parent_flows[span - 1, number] - own, 0.0)
            mean = expected(others, share[number], parent_rate[number] * span)
            score = excess(own, others, mean)
            if score > best[0]:
                best = score, number, span, mean
    return best
