"""What a scenario's traffic starts from. Streams are generated on top of it."""

import numpy as np

from testbed.plan.seeds import Purpose
from traffic.flows import FLOW


class Source:
    """This is the source of a scenario that is generated whole: it is endless, and brings no flows of its own.

    `replay.Trace` is the source of one that replays a recording.
    """

    finite = False  # there is only so much of it for each purpose
    labelled = True  # its labels can tell that a window is free of attacks
    format: str | None = None
    categories: list[str] = []  # the names of its attacks 1, 2, ...
    monitored: list[int] = []  # nodes that are monitored unless the scenario says otherwise
    notes: list[str] = []
    skipped: dict[str, int] = {}

    def seconds(self, purpose: Purpose) -> float:
        return np.inf

    def part(self, purpose: Purpose, length: float) -> tuple[np.ndarray, np.ndarray | None]:
        """The FLOWs of the first `length` seconds for that purpose, and their PLANNED packets if it knows them."""
        return np.zeros(0, FLOW), None

    def count(self, purpose: Purpose, length: float) -> tuple[int, int]:
        """How many flows and packets that part has."""
        return 0, 0

    def cut_time(self, purpose: Purpose, length: float, window: float) -> dict[int, float]:
        """By window of that part: the seconds of idle time that were cut out there."""
        return {}

    def arrays(self) -> list[np.ndarray]:
        """All that it holds."""
        return []
