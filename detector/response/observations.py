"""What an agent that chooses actions is told about a window, in the environment and in the built-in policy alike."""

import numpy as np

from detector.response.settings import ACTIONS
from detector.response.suspects import STANDINGS
from detector.window import FEATURES

OBSERVED = [*FEATURES, *STANDINGS, *(f"took_{action}" for action in ACTIONS), "windows_taken"]
LAST_ACTION = np.dtype([("action", "i8"), ("windows", "i8")])  # a place in ACTIONS, and for how long it has been on
_TAKEN = np.eye(len(ACTIONS))


def observation(features: np.ndarray, suspects: np.ndarray, last: np.ndarray) -> np.ndarray:
    """(hosts, OBSERVED), each through asinh, which is a logarithm for large values and leaves 0 as it is."""
    columns = [features, *(suspects[name] for name in STANDINGS), _TAKEN[last["action"]], last["windows"]]
    return np.arcsinh(np.nan_to_num(np.column_stack(columns)), dtype=np.float32)


def note_actions(last: np.ndarray, actions: np.ndarray) -> None:
    """Bring each host's LAST_ACTION up to date."""
    last["windows"] = np.where((actions == last["action"]) & (actions > 0), last["windows"] + 1, 0)
    last["action"] = actions
