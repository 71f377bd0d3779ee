"""Endless traffic from a recording: its clients' sessions, drawn whole, at any rate.

A session is one client's flows until a pause. Each is drawn as a Poisson process of its own, so the flows keep
the sizes and the bursts that they had, and only the mix of visitors is new.
"""

from collections.abc import Sequence

import numpy as np

from traffic.flows import OPEN, TCP, TCP_HEADERS
from traffic.generate import peak_rate, pick_clients, share_of_peak
from traffic.profiles import STEADY, Load
from traffic.settings import Stream

PAUSE_S = 600.0  # a session ends after such a pause
LONGEST_S = 3600.0, 1200.0, 400.0, 120.0, 40.0, 15.0  # or at the first of these ages that gives enough sessions
ENOUGH = 600
_SIZE_CLASSES, _BALANCED = 40, 10_000


class Sessions:
    """`flows` lie session by session, each in order of start; `sizes` says how many each session has."""

    format: str | None = None  # of the recording

    def __init__(self, flows: np.ndarray, sizes: np.ndarray) -> None:
        self.flows, self.sizes, self._first = flows, sizes, sizes.cumsum() - sizes
        self._offsets = flows["start"] - flows["start"][self._first].repeat(sizes)

    @staticmethod
    def of(flows: np.ndarray) -> "Sessions":
        flows = flows.take(np.lexsort((flows["start"], flows["client"])))
        begins = (np.diff(flows["client"], prepend=-1) != 0) | (np.diff(flows["start"], prepend=0) > PAUSE_S)
        age = flows["start"] - flows["start"][begins][begins.cumsum() - 1]
        for longest in LONGEST_S:
            firsts = np.flatnonzero(begins | (np.diff(age // longest, prepend=0) > 0))
            if len(firsts) >= ENOUGH:
                break
        return Sessions(flows, np.diff(firsts, append=len(flows)))

    def split(self, count: int) -> list["Sessions"]:
        """Parts that share no session, and have flows of the same sizes.

        Each of the longest sessions goes to the part that has the fewest flows like its own; the rest go in turn.
        """
        answers = self.flows["bytes_back"]
        classes = np.quantile(answers, np.linspace(0, 1, _SIZE_CLASSES, endpoint=False)[1:]).searchsorted(answers)
        part, held = np.arange(len(self.sizes)) % count, np.zeros((count, 2 * _SIZE_CLASSES))
        for at in (-self.sizes).argsort(kind="stable")[:_BALANCED]:
            smaller = np.bincount(classes[self._first[at] :][: self.sizes[at]], minlength=_SIZE_CLASSES).cumsum()
            own = np.append(smaller, self.sizes[at] - smaller)
            part[at] = (held @ own).argmin()
            held[part[at]] += own
        return [Sessions(self.flows[(part == n).repeat(self.sizes)], self.sizes[part == n]) for n in range(count)]

    def draw(
        self,
        stream: Stream,
        clients: Sequence[int],
        targets: Sequence[int],
        span: tuple[float, float],
        duration: float,
        rng: np.random.Generator,
        load: Load = STEADY,
    ) -> np.ndarray:
        """As `generate`. Some sessions are under way when the span begins, so that its rate is there at once."""
        within, lengths = min(span[1], duration - span[0]), self._offsets[self._first + self.sizes - 1]
        each_per_s = peak_rate(stream, len(targets), load) / len(self.flows)
        drawn = np.arange(len(self.sizes)).repeat(rng.poisson(each_per_s * (lengths + within)))
        sizes = self.sizes[drawn]
        visit = np.arange(len(drawn)).repeat(sizes)
        rows = np.arange(len(visit)) + (self._first[drawn] - (sizes.cumsum() - sizes))[visit]
        offsets = rng.uniform(-lengths[drawn], within)[visit] + self._offsets[rows]
        kept = np.flatnonzero((offsets >= 0) & (offsets < within))
        # One draw for a whole visit, so that a lower rate has fewer visits and not thinner ones.
        kept = kept[rng.random(len(drawn))[visit[kept]] < share_of_peak(stream, span, offsets[kept], load, rng)]
        kept = kept[offsets[kept].argsort(kind="stable")]

        flows, aims = self.flows.take(rows[kept]), rng.choice(targets, len(drawn))
        flows["start"], flows["target"] = span[0] + offsets[kept], aims[visit[kept]]
        flows["client"] = pick_clients(clients, aims, rng)[visit[kept]]
        silent = (rng.random(len(flows)) < stream.abandon) & (flows["proto"] == TCP)
        handshake = {"packets_out": 2, "packets_back": 1, "bytes_out": 2 * TCP_HEADERS, "bytes_back": TCP_HEADERS}
        for name, value in (handshake | {"state": OPEN, "duration": 0}).items():
            flows[name][silent] = value
        return flows
