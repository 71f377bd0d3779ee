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
    ],
)
def test_a_mistake_is_named_with_its_fix(make_site, settings, complaint):
    with pytest.raises(InputError, match=complaint):
        make_site(settings, scenario="consortium")
