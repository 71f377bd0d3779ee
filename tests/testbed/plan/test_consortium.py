import pytest

from notation import InputError


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ("topology.wan={north: null, south: null}", r"split, with no way from amsterdam to paris, madrid; join them"),
        ("topology.wan.north.between=[paris, paris]", "a loop from paris to itself; name two"),
        ("topology.wan.north.between=[paris, wien]", 'no router "wien"; add it'),
        ("topology.subnets.public.router=pariss", 'did you mean "paris"'),
        ("topology.routers=[amsterdam, paris, madrid, rome, vienna, bot]", "both a router and a group; rename"),
        ("topology.nat.nl_gate.forward={080: nl_web1}", "port 80 is forwarded twice; keep one"),
        ("topology.nat.nl_gate.forward={81: nl_web1, 81: nl_web2}", "repeated from --set; keep one"),
        ("topology.nat.nl_gate.forward={80: nl_web}", "forwarded to 3 hosts at once; name one"),
        ("topology.nat.nl_gate.forward={80: nl_gate}", "could make a loop; name a host"),
        ("topology.nat.nl_gate.forward={80: fr_portal}", "fr_portal is not behind nl_gate"),
        ("topology.nat.nl_gate.forward={http: nl_portal}", '"http" is not a port'),
        ("topology.nat.nl_gate.forward=null", "nl_portal is hidden behind a NAT, .* forward a port"),
        ("topology.nat.nl_gate.forward={80: null, 443: nl_portal}", "does not forward port 80 to nl_portal; add it"),
        ("topology.nat={nl_gate: {hides: [nl_lan, fr_lan]}}", "at different routers"),
        ("topology.balancers.nl_portal.backends=[nl_web, client1]", "behind carrier and some behind nl_gate"),
        ("topology.balancers.nl_portal.backends=nl_portal", "could make a loop; name hosts"),
        ("attacks.campaign.kind=port_scan", "no one TCP or UDP port"),
        ("organisations={nl: fr, fr: nl}", "an organisation, which could make a loop; name subnets"),
        ("organisations.nl=[nl_lan, fr_web2]", "fr_web2 already belongs to nl; keep it in one"),
        ("organisations.nl=null", "nl_web1 runs a detector and belongs to none"),
        ("organisations={nl: null, paris: nl_lan}", "already names something else"),
        ("gossip.graph=[nl_web1, fr_web1]", "write each group as a list"),
        ("gossip.graph=[[nl, fr], [fr_web1, es]]", "fr_web1 is in an earlier list too"),
        ("gossip.graph=everyone", r"gossip.graph: .*'all' or 'organisation'"),
        ("faults=[{at: 1s, tamper: fr, mode: loud}]", "alter or impersonate"),
        ("faults=[{at: 1s, tamper: bot, mode: alter}]", "nothing to tamper with"),
    ],
)
def test_a_mistake_is_named_with_its_fix(make_site, settings, complaint):
    with pytest.raises(InputError, match=complaint):
        make_site(settings, scenario="consortium")


@pytest.mark.parametrize(
    ("setting", "groups"),
    [
        ("seed=1", ["nl fr es it at"]),
        ("gossip.graph=organisation", ["nl", "fr", "es", "it", "at"]),
        ("gossip.graph=learned", ["nl", "fr", "es", "it", "at"]),
        ("gossip.neighbours=8", ["nl it", "fr at", "es"]),
        ("gossip.graph=[[at, nl], [fr, es, it]]", ["nl at", "fr es it"]),
    ],
)
def test_peer_groups_hold_whole_organisations(make_site, setting, groups):
    site = make_site(setting, scenario="consortium")
    expected = [[f"{name}_web{number}" for name in group.split() for number in (1, 2, 3)] for group in groups]
    assert [[site.names[agent] for agent in members] for members in site.peer_groups] == expected


@pytest.mark.parametrize(
    ("settings", "deadline"),
    [([], 1), (["topology.links.madrid.delay=200ms"], 1.68), (["topology.links.madrid.delay=1s"], 2.7)],
)
def test_the_default_deadline_suits_the_longest_path(make_site, settings, deadline):
    assert make_site(*settings, scenario="consortium").scenario.gossip.deadline == deadline
    assert make_site(*settings, "gossip.deadline=1s", scenario="consortium").scenario.gossip.deadline == 1


def test_the_default_deadline_allows_for_checking_many_reports(make_site):
    each_its_own = ", ".join(f"org{number}: web{number}" for number in range(1, 61))
    settings = "topology.subnets.shop.hosts.web=60", "detectors.hosts=web", f"organisations={{{each_its_own}}}"
    assert make_site(*settings, "gossip=null", scenario="dos").scenario.gossip.deadline == 2.124  # 60 times 59 reports
