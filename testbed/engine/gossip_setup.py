"""Setting up an agent's gossip machines, the same way for both engines."""

from collections.abc import Mapping, Sequence

import numpy as np

from detector.gossip import wire
from detector.gossip.alerts import Alerts
from detector.gossip.between import OrganisationExchange
from detector.gossip.exchange import TICKS, Exchange, PublishedExchange
from detector.gossip.reports import Reports, Signer
from detector.gossip.tampering import Tamperer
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


def summed_floats(site: Site, models: Sequence[Model]) -> np.ndarray:
    """By float of a message: it is a built-in detector's, and so leaves its organisation only as a mean."""
    built_in = {choice.label for choice in site.scenario.detectors.run if choice.entry}
    summed = np.zeros(message_width(models), bool)
    for model, columns in zip(models, message_columns(models), strict=True):
        summed[columns] = model.name in built_in
    return summed


def make_reports(site: Site, agent: int, summed: np.ndarray, signer: Signer) -> Reports | None:
    """None unless its peer group spans organisations."""
    if len(delegations := site.peering.delegations[site.peer_group[agent]]) == 1:
        return None
    reports = Reports(delegations, summed, signer)
    if (size := max(reports.sizes)) > wire.MOST_REPORT_BYTES:
        problem = f"an organisation's floats would take {size:,} bytes, and a datagram holds {wire.MOST_REPORT_BYTES:,}"
        raise SettingError("detectors.run", f"{problem}; run fewer at once, or have your own detector share bytes")
    return reports


def make_exchange(
    site: Site, agent: int, width: int, reports: Reports | None = None, messages: Mapping[int, np.ndarray] | None = None
) -> Exchange | OrganisationExchange:
    """`messages` are the peer group's by window, from which reports are made."""
    settings, members, seed = site.scenario.gossip, site.peering.colleagues[agent], site.scenario.seed << 16 | agent
    common = agent, members, settings, wire.capacity(width), seed
    nodes, longest = site.agents[members], site.peering.longest_trip
    trip = float(site.plan.trip(*np.meshgrid(nodes, nodes)).max()) if reports else longest  # between colleagues
    if settings.protocol == "tree":
        inner = Exchange(*common, round_trip=2 * trip)
    else:
        inner = PublishedExchange(*common, hop=max(float(np.max(site.plan.trip(nodes, nodes))), trip))
    return OrganisationExchange(agent, inner, reports, seed, messages, 2 * longest) if reports else inner


def make_tamperer(site: Site, agent: int, reports: Reports | None) -> Tamperer | None:
    faults = [fault for fault in site.scenario.faults if fault.tamper and site.tampering(fault)[agent]]
    spans = [(*span, str(fault.mode)) for fault in faults for span in fault.spans(site.duration)]
    return Tamperer(agent, reports, spans) if reports and spans else None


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
    peering = site.peering
    region, round_trip = peering.region[agent], 2 * peering.longest_trip
    return Alerts(agent, region, region.index(peering.colleagues[agent]), site.scenario.gossip, round_trip)
