"""What logs and captures share: the time range to keep, and the final order of a recording."""

import math
import socket
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from notation import InputError
from traffic.flows import Recording

OUTSIDE = "outside the time range"


class Span(NamedTuple):
    """Seconds from the first flow of the files."""

    begin: float
    end: float

    def holds(self, times: np.ndarray) -> np.ndarray:
        return (times >= self.begin) & (times < self.end)


WHOLE = Span(0.0, math.inf)


def require_flows(paths: Sequence[Path], recording: Recording) -> None:
    if not len(recording.flows):
        causes = ", ".join(f"{cause}: {rows:,}" for cause, rows in recording.skipped.items())
        found = f"everything was skipped ({causes})" if causes else "nothing follows the header"
        raise InputError(f"{paths[0]}: no IP flows, as {found}; check how the file was written")


def assemble(
    name: str,
    flows: np.ndarray,
    addresses: list[bytes],
    categories: list[str],
    skipped: Counter[str],
    notes: list[str],
    span: Span,
    first: float | None = None,
    base: int = 0,
    packets: np.ndarray | None = None,
) -> Recording:
    """Put flows, addresses and categories in order, and start the clock at the first flow, or at `first`.

    Times count from the Unix time `base`. `addresses` are packed; those that no flow uses are dropped.
    """
    if (np.diff(flows["start"]) < 0).any():
        order = np.argsort(flows["start"], kind="stable")
        flows = flows.take(order)
        if packets is not None:
            packets["flow"] = np.argsort(order)[packets["flow"]]
    sifted = first is not None
    if first is None:
        first = float(flows["start"][0]) if len(flows) else 0.0
    flows["start"] -= first
    if packets is not None:
        packets["time"] -= first
    elif span != WHOLE:
        inside = span.holds(flows["start"])
        skipped[OUTSIDE] += int((~inside).sum())
        if skipped[OUTSIDE] and not inside.any():
            last = "widen the range" if sifted else f"the last flow starts at {flows['start'][-1]:g}s"
            raise InputError(f"no flow starts between `begin` and `end`, which count from the first; {last}")
        flows = flows[inside]
    used = np.zeros(len(addresses), bool)
    used[flows["client"]] = used[flows["target"]] = True
    hosts = sorted(np.flatnonzero(used).tolist(), key=lambda host: (len(addresses[host]), addresses[host]))
    place = np.zeros(len(addresses), np.int32)
    place[hosts] = np.arange(len(hosts))
    flows["client"] = place[flows["client"]]
    flows["target"] = flows["server"] = place[flows["target"]]
    names = sorted(categories)
    number = {category: at for at, category in enumerate(names, 1)}
    flows["attack"] = np.array([0, *map(number.get, categories), -1], np.int32)[flows["attack"]]
    family = {4: socket.AF_INET, 16: socket.AF_INET6}
    spelled = [socket.inet_ntop(family[len(addresses[host])], addresses[host]) for host in hosts]
    return Recording(name, flows, spelled, base + first, names, dict(+skipped), packets, notes)
