"""From alerts, or a policy's choice, to the orders that both engines carry out."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from detector.response.settings import ACTIONS, ALWAYS, Means, Policy, Rule

HOST, BALANCER, ROUTER = 1, 2, 4
PLACES = {"host": HOST, "balancer": BALANCER, "router": ROUTER}
CLASS = [("proto", "u1"), ("port", "u2"), ("least", "u2"), ("most", "u2")]  # the last two are IP bytes

# What is done for one host from `time` until its next order. Each action's field holds its place, or 0 if it is off.
ORDER = np.dtype(
    [
        ("time", "f8"),
        ("host", "i4"),  # a node
        *[(action, "u1") for action in ACTIONS[1:]],
        ("idle", "f8"),
        ("limit", "f8"),
        ("source", "u4"),
        *CLASS,
    ]
)
# For each action: the fields of an order that say what it is aimed at.
TARGETS = {
    "close_idle": ["idle"],
    "limit_new": ["limit"],
    "block_source": ["source"],
    "block_class": [name for name, _ in CLASS],
}
_EXCESS = {"block_source": "source_excess", "block_class": "class_excess"}


@dataclass
class _Taken:
    action: str
    means: Means
    last: int  # the last window after which it is on
    suspects: np.void  # of the window in which its target stood out most


class Responder:
    """One host's. A block is aimed at the suspect that has stood out most since the block began."""

    def __init__(self, host: int, rules: Sequence[Rule], policy: Policy | None, window: float) -> None:
        self._host, self._rules, self._policy, self._seconds = host, rules, policy, window
        self._taken: dict[int | str, _Taken] = {}  # by the rule's number or the policy's action, oldest first
        self._was_on = True  # for all it knows, if it has just been started again

    def order(self, window: int, time: float, cues: Mapping[str, str], suspects: np.void) -> np.ndarray:
        """One ORDER, or none while there is nothing to do or to undo.

        `cues` are by detector: the reason of each that alerts, and the action of the one that is the policy.
        """
        if self._policy and (action := cues.get(self._policy.detector)):
            self._taken.setdefault(action, _Taken(action, self._policy, window, suspects)).last = window
        for number, rule in enumerate(self._rules):
            if rule.when == ALWAYS or (rule.when in cues and rule.reason in cues[rule.when]):
                taken = self._taken.setdefault(number, _Taken(rule.action, rule, -1, suspects))
                if taken.last < window:
                    taken.last = window + max(math.ceil(rule.length / self._seconds - 1e-9), 1) - 1
        self._taken = {key: t for key, t in self._taken.items() if t.last >= window and t.action != "allow"}
        orders = np.zeros(int(self._was_on or bool(self._taken)), ORDER)
        self._was_on = bool(self._taken)
        orders["time"], orders["host"] = time, self._host
        for taken in self._taken.values():  # of two rules with one action, the one that began later wins
            excess = _EXCESS.get(taken.action)
            if excess and suspects[excess] > taken.suspects[excess]:
                taken.suspects = suspects
            orders[taken.action] = HOST if taken.action == "close_idle" else PLACES[taken.means.where]
            for name in TARGETS[taken.action]:
                orders[name] = taken.suspects[name] if excess else getattr(taken.means, name)
        return orders


def burst(limit: float) -> int:
    """How many connections `limit_new` lets a source open at once."""
    return max(int(limit), 1)
