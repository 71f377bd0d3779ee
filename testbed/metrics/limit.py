"""The time to detect of the optimal CUSUM, for an attack that only adds to a Poisson stream of honest look-alikes.

That CUSUM sees every flow the moment that it begins, and is told both rates. Among detectors that decide once in a
window and keep the same false-alert budget, none is quicker in the worst case (Moustakides, 1986).
"""

from functools import cache

import numpy as np
from scipy.special import gammaln

from testbed.config.scenario import Scenario
from traffic.kinds import all_kinds
from traffic.settings import Stream

_STATES, _HALVINGS = 300, 14
_FIRST_WINDOW = 0.1, 0.3, 0.5, 0.7, 0.9  # how much of it is left when the attack begins
_MOST_FLOWS = 2000  # in a window


def limits(scenario: Scenario) -> dict[str, float]:
    """Seconds by attack, for those whose flows are all of a sort that honest streams also send."""
    found, window = {}, scenario.detectors.window
    for name, attack in scenario.attacks.items():
        if not isinstance(attack, Stream) or not attack.rate or attack.shape != "steady":
            continue
        if (honest := _look_alikes(scenario, attack)) and (honest + attack.rate) * window < _MOST_FLOWS:
            windows = cusum_delay(honest * window, attack.rate * window, 1 / scenario.detectors.false_alerts / window)
            found[name] = max(windows * window - 1 / attack.rate, 0)  # time to detect counts from the first flow
    return found


def _look_alikes(scenario: Scenario, attack: Stream) -> float:
    """Honest flows a second that are abandoned, half-open or refused, as the attack's all are.

    Streams that come and go are left out, which only lowers the limit.
    """
    kinds = all_kinds(scenario.kinds)
    own = kinds.get(attack.kind)
    if not own or not own.ends or len(own.ends) > 1 or own.request or own.response or own.takes_turns:
        return 0
    [ending], rate = own.ends, 0.0
    for stream in scenario.traffic.values():
        if not isinstance(stream, Stream) or stream.to != attack.to or stream.at or stream.length or not stream.rate:
            continue
        if (
            not (kind := kinds.get(stream.kind))
            or not kind.ends
            or (stream.port or kind.port) != (attack.port or own.port)
        ):
            continue
        if ending == "open":
            rate += stream.rate * stream.abandon
        elif ending in ("half_open", "refused"):
            rate += stream.rate * (1 - stream.abandon) * kind.ends.get(ending, 0)
    return rate


@cache
def cusum_delay(honest: float, added: float, quiet: float) -> float:
    """Mean windows to detect `added` flows a window among `honest` ones, with `quiet` windows between false alerts.

    The sum is taken as a Markov chain on a grid (Brook and Evans, 1972), which has been running before the attack.
    """
    counts = np.arange(int(honest + added + 10 * np.sqrt(honest + added)) + 10)
    steps = counts * np.log1p(added / honest) - added

    def moves(mean: float, threshold: float) -> np.ndarray:
        """The chances of going from state to state in one window without an alert."""
        states, chances = np.arange(_STATES)[:, None], np.zeros((_STATES, _STATES + 1))
        after = np.clip(np.round(states + steps * _STATES / threshold), 0, _STATES).astype(int)
        np.add.at(chances, (states, after), np.exp(counts * np.log(mean) - mean - gammaln(counts + 1)))
        return chances[:, :-1]

    def visits(mean: float, threshold: float) -> np.ndarray:
        """From each state: how often the sum is in each before it alerts. The inverse exists even if it never does."""
        return np.linalg.inv(np.eye(_STATES) - (1 - 1e-12) * moves(mean, threshold))

    low, high = 1e-3, np.log(max(quiet, 2))
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (middle, high) if visits(honest, middle)[0].sum() < quiet else (low, middle)
    before, left = visits(honest, low)[0], visits(honest + added, low).sum(axis=1)
    delays = [part + before @ moves(honest + part * added, low) @ left / before.sum() for part in _FIRST_WINDOW]
    return float(np.mean(delays))
