"""About how much memory a run takes at its peak, with an empty cache.

The sizes are those of the arrays where they can be, and otherwise fitted to measured runs.
"""

import math
import os

from detector.gossip import routes, wire
from detector.settings import MOST_CELLS, NoveltyOptions
from detector.window import FEATURES
from testbed.engine.outcome import DATAGRAM
from testbed.plan.seeds import Purpose
from testbed.plan.site import Site
from testbed.training.sizing import episode_shape

_MIB = 2**20
_LIBRARIES, _REPORT, _TORCH = 230 * _MIB, 75 * _MIB, 430 * _MIB
_SKLEARN = 75 * _MIB
_PROCESS, _AGENT = 150 * _MIB, 8 * _MIB  # one more Python; and a live detector, beside the pages that it shares
_FLOW_PLANNED, _FLOW_HELD = 217, 95  # bytes for each, while they are sorted and from then on
_WINDOW = 4 * len(FEATURES)  # bytes for a host-window of training or calibration data
_CLASSED = 20  # bytes for a flow of those, once it is classed
_COUNTS, _COUNTS_PER_KIND = 14, 32  # of classes in a message, roughly
_WINDOW_LEARNT = 600  # what a learning detector adds to each that it trains on
_WINDOW_SCORED, _SCORE = 870, 60  # for a host-window of the run, with its copies for the report; and for each detector


def peak_mib(site: Site, trained_on: Site) -> dict[str, float]:
    """By engine: the highest of a run's stages. `trained_on` is the site that its detectors learn from."""
    run, flows = site.scenario.detectors.run, site.estimate()[0]
    own = any(not choice.entry for choice in run)
    learners = sum(bool(choice.entry and choice.entry.needs_labels) for choice in run)
    recording = [array.nbytes for array in site.source.arrays()]
    start = _LIBRARIES + 2 * sum(recording) + (_PROCESS + sum(recording) if own else 0)
    held = start + flows * _FLOW_HELD
    if learners or any(choice.use == "autoencoder" for choice in run):
        held += _SKLEARN

    data_sets = (
        []
        if all(choice.use == "always" for choice in run)
        else [(trained_on, Purpose.TRAIN), (site.foreseen, Purpose.VALIDATE)]
    )
    windows = [math.prod(episode_shape(where, purpose)) * len(where.agents) for where, purpose in data_sets]
    data, torch = sum(windows) * _WINDOW, _TORCH if learners else 0
    flows_per_window = site.window * sum(stream.flows_per_s * stream.duty(86400) for stream in site.benign)
    data += int(_CLASSED * flows_per_window * sum(math.prod(episode_shape(*each)) for each in data_sets))
    simulating = data + max((_episodes_under_way(*each) for each in data_sets), default=0)
    fitting = 2 * data + torch  # the cache takes a copy
    if own:
        fitting += 2 * data  # the tables for `fit`, in float64
    if learners:
        fitting += windows[0] * _WINDOW_LEARNT
    if learners > 1 and (os.cpu_count() or 1) > 1:
        fitting += _PROCESS + torch + data  # a second process trains too

    trained = held + simulating + torch  # the allocator keeps what the episodes' threads have freed
    # The log of gossip is in memory twice while it is joined, and is most of a long run of large peer groups.
    results = len(site.agents) * site.windows * (_WINDOW_SCORED + len(run) * _SCORE)
    results += 2 * DATAGRAM.itemsize * datagrams(site)
    peak = max(start + flows * _FLOW_PLANNED, held + simulating, held + fitting, trained + results + _REPORT)
    live = trained + _PROCESS + torch / 2 + flows * _FLOW_HELD + len(site.agents) * _AGENT
    return {"simulate": peak / _MIB, "emulate": max(peak, live) / _MIB}


def datagrams(site: Site) -> int:
    """Those that carry the run's messages, if none is lost."""
    gossip = site.scenario.gossip
    options = [choice.options() for choice in site.scenario.detectors.run]
    width = sum(option.message for option in options if getattr(option, "graph", "none") != "none")
    if width or any(isinstance(option, NoveltyOptions) and option.pooled for option in options):
        width += min(_COUNTS + _COUNTS_PER_KIND * len({stream.settings.kind for stream in site.benign}), MOST_CELLS)
    capacity = wire.capacity(width)
    total = 0
    for size in map(len, site.peer_groups):
        if gossip.protocol == "tree":
            loads = [mask.bit_count() for sends in routes.rounds(0, size, gossip.fanout) for mask in sends.values()]
        else:
            held = [min((gossip.fanout + 1) ** number, size) for number in range(math.ceil(math.log2(size)))]
            loads = held * min(gossip.fanout, size - 1)
        total += size * sum(math.ceil(load / max(capacity, 1)) for load in loads)
    return total * site.windows


def _episodes_under_way(site: Site, purpose: Purpose) -> float:
    """Bytes for the flows of those that are simulated at once."""
    count, length = episode_shape(site, purpose)
    flows = site.estimate()[0] * length * site.window / site.duration
    return min(count, os.cpu_count() or 1, 4) * flows * _FLOW_PLANNED
