"""Setting up an agent's gossip machines, the same way for both engines."""

from collections.abc import Sequence

import numpy as np

from detector.gossip import wire
from detector.gossip.alerts import Alerts
from detector.gossip.exchange import TICKS, Exchange, PublishedExchange
from detector.gossip.transfer import Transfer
from notation import SettingError
from testbed.engine.models import Model
from testbed.plan.site import Site
from topology.paths import SKIPPED
from traffic.flows import MTU

_QUEUED_S = 0.005  # of pieces that a transfer may keep waiting on its slowest link
_IN_FLIGHT = 4, 64  # pieces: the least and the most
_HEAD_START_S = 0.05
_ANSWER_S = 0.02  # that a busy peer may take


def message_columns(models: Sequence[Model]) -> list[np.ndarray]:
    """One message carries what all the detectors share. These are the places of each one's floats in it.

    Detectors with the same classes of flows send the same counts, which are carried once.
    """
    columns, width, counts_at = [], 0, dict[str, int]()
    for model in models:
        key, counts = model.counts
        if key not in counts_at:
            counts_at[key], width = width, width + counts
        columns.append(np.r_[counts_at[key] : counts_at[key] + counts, width : width + model.width - counts])
        width += model.width - counts
    return columns


def message_width(models: Sequence[Model]) -> int:
    if (width := int(np.concatenate([[-1], *message_columns(models)]).max()) + 1) > wire.MOST_FLOATS:
        problem = f"together they share {width} floats, and a datagram holds {wire.MOST_FLOATS}; run fewer at once"
        raise SettingError("detectors.run", problem)
    return width


def make_exchange(site: Site, agent: int, width: int) -> Exchange:
    settings, members = site.scenario.gossip, site.peer_groups[site.peer_group[agent]]
    common = agent, members, settings, wire.capacity(width), site.scenario.seed << 16 | agent
    if settings.protocol == "tree":
        return Exchange(*common)
    nodes = site.agents[members]
    return PublishedExchange(*common, hop=float(np.max(site.plan.trip(nodes, nodes))))


def head_start(site: Site, models: Sequence[Model]) -> float:
    """The longest that a host holds back its bytes while it waits for its peers' floats."""
    return min(_HEAD_START_S, site.scenario.gossip.deadline / TICKS) if message_width(models) else 0.0


def make_transfer(site: Site, agent: int, detector: str) -> Transfer:
    """It awaits enough pieces to keep its slowest link busy for its longest round trip, and little more."""
    plan, placed = site.plan, site.placed(detector)
    members = [member for member in site.peer_groups[site.peer_group[agent]] if placed[member]]
    senders = site.agents[members]
    receivers = np.full_like(senders, site.agents[agent])
    directions, round_trip = plan.path(senders, receivers), 2 * float(plan.trip(senders, receivers).max())
    piece_s = 8 * MTU / float(plan.links["rate"].take(directions[directions != SKIPPED]).min())
    in_flight = int(np.clip((2 * round_trip + _QUEUED_S) / piece_s, *_IN_FLIGHT))
    return Transfer(agent, members, in_flight, 2 * (round_trip + in_flight * piece_s) + _ANSWER_S)


def make_alerts(site: Site, agent: int) -> Alerts:
    region, peer_group = site.regions[int(site.peer_group[agent])]
    return Alerts(agent, region, peer_group, site.scenario.gossip)
