"""Setting up an agent's gossip machines, the same way for both engines."""

from collections.abc import Sequence

import numpy as np

from detector.gossip import wire
from detector.gossip.alerts import Alerts
from detector.gossip.exchange import Exchange, PublishedExchange
from notation import SettingError
from testbed.engine.models import Model
from testbed.plan.site import Site


def message_width(models: Sequence[Model]) -> int:
    """One message carries what all the detectors share."""
    if (width := sum(model.width for model in models)) > wire.MOST_FLOATS:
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


def make_alerts(site: Site, agent: int) -> Alerts:
    region, peer_group = site.regions[int(site.peer_group[agent])]
    return Alerts(agent, region, peer_group, site.scenario.gossip)
