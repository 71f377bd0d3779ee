from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from notation import InputError
from testbed.config.document import SHIPPED
from testbed.config.scenario import Scenario, cells, open_scenario, validate
from testbed.plan.site import open_site

DOS = (SHIPPED / "dos.yaml").read_text()


def load(folder, text):
    (folder / "mine.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
    return open_site(open_scenario(folder / "mine.yaml"))


NEED_DATA = {
    SHIPPED / f"{name}.yaml" for name in ("replay", "studies/real-background", "studies/web-log", "studies/match-day")
}


@pytest.mark.parametrize("path", sorted(set(SHIPPED.rglob("*.yaml")) - NEED_DATA), ids=lambda p: p.stem)
def test_shipped_scenarios_are_valid_and_load_again_from_their_resolved_form(path):
    for _, cell in cells(open_scenario(path)):
        scenario = open_site(cell).scenario
        assert Scenario.model_validate(yaml.safe_load(yaml.safe_dump(scenario.plain()))) == scenario


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "to: store, rate: 60",
            "to: stor, rate: 60",
            'mine.yaml:24: attacks.flood.to: no host or balancer "stor"; did you mean "store"?',
        ),
        ("duration: 60s", "duration: 60", 'mine.yaml:4: duration: "60" is not a length of time'),
        ("duration: 60s", "duraton: 60s", 'mine.yaml:4: duraton: unknown key; did you mean "duration"?'),
        ("jitter:", "jiter:", 'mine.yaml:17: topology.links.outside.jiter: unknown key; did you mean "jitter"?'),
        ("rate: 5/s", "rat: 5/s", 'mine.yaml:21: traffic.lookups.rat: unknown key; did you mean "rate"?'),
        ("seed: 1", "seed: 1\nseed: 2", "mine.yaml:4: seed: repeated from"),
        ("syn_flood", "syn-flood", 'mine.yaml:24: attacks.flood.kind: no kind "syn-flood"; did you mean "syn_flood"?'),
        ("ppo, cusum", "ppo, cusun", 'did you mean "cusum"?'),
        (
            "ppo, cusum",
            "{use: ppo, hiden: 8}",
            'mine.yaml:29: detectors.run.1.hiden: unknown key; did you mean "hidden"?',
        ),
        ("10.1.0.0/24", "8.8.8.0/24", "mine.yaml:9: topology.subnets.shop.cidr: 8.8.8.0/24 is not a /24 inside"),
        ("10.2.0.0/24", "10.1.0.0/24", "another subnet already has"),
        ("from: bot, to: store", "from: bot, to: 10.1.0.1", 'no host or balancer "10.1.0.1"'),
        ("from: bot, to: store", "from: web1, to: bot", "bot1 is hidden behind a NAT"),
        ("from: bot, to: store", "from: web1, to: store", "shares a subnet with a backend"),
        (
            "policy: random",
            "policy: fair",
            "mine.yaml:14: topology.balancers.store.policy: \"fair\" will not do: it should be 'random'",
        ),
        ("500ms", "4s", "mine.yaml:31: gossip.deadline: 4s is not shorter than the window"),
        ("  nat:", "\tnat:", "mine.yaml:11: not valid YAML"),
        ("rate: 30/s", "rate: 1e9/s", "over the limit"),
        ("name: dos", "extends: mine.yaml", "cannot extend itself"),
    ],
)
def test_errors_say_where_what_and_how_to_fix(tmp_path, old, new, message):
    with pytest.raises(InputError) as error:
        load(tmp_path, DOS.replace(old, new))
    assert message in str(error.value)


def test_extends_merges_maps_replaces_lists_and_removes_nulls():
    scenario = validate(open_scenario(Path("behind-nat")))
    assert (scenario.traffic["browsing"].kind, scenario.traffic["browsing"].rate) == ("http", 40)
    assert list(scenario.attacks) == ["quiet"]
    assert len(scenario.detectors.run) == 5
    assert str(scenario.topology.subnets["shop"].cidr) == "10.1.0.0/24"


def test_set_changes_a_key_and_takes_it_out_of_the_sweep():
    assert len(cells(open_scenario(Path("scale"), ["sweep.seed=[1, 2]"]))) == 8
    [(_, cell)] = cells(open_scenario(Path("scale"), ["topology.subnets.site.copies=3"]))
    site = open_site(cell)
    assert (site.names[-1], [len(subnet) for subnet in site.peer_groups]) == ("web75", [25] * 3)


def test_links_inherit_from_default_and_the_narrowest_name_wins(make_site):
    plan = make_site("topology.links.web2={delay: 7ms}", "topology.links.web={delay: 3ms, loss: 1%}").plan
    links = plan.links[:, 0][["delay", "loss", "rate"]]
    assert links[plan.groups["web"][:2]].tolist() == [(0.003, 0.01, 1e8), (0.007, 0.01, 1e8)]
    assert links[plan.hosts :].tolist() == [(0.015, 0, 1e8), (0.001, 0, 1e8), (0.001, 0, 1e8)]


@pytest.mark.parametrize(
    "saved", [DOS.replace("\n", "\r\n").encode("utf-8-sig"), DOS.encode("utf-16")], ids=["bom", "utf-16"]
)
def test_a_file_saved_on_windows_means_the_same(tmp_path, saved):
    assert load(tmp_path, saved).scenario == load(tmp_path, DOS).scenario


def test_an_alias_bomb_is_refused(tmp_path):
    bomb = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
        f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12)
    )
    with pytest.raises(InputError, match="over the limit"):
        load(tmp_path, bomb)


@given(st.integers(0, len(DOS)), st.integers(0, 12), st.text("[]{}:,-&*!#\n 0a.%", max_size=4))
def test_a_damaged_scenario_is_valid_or_refused_with_its_file(tmp_path_factory, at, length, text):
    try:
        assert load(tmp_path_factory.mktemp("damaged"), DOS[:at] + text + DOS[at + length :]).windows > 0
    except InputError as error:
        assert "mine.yaml" in str(error)


def test_check_describes_a_scenario_and_bad_input_exits_with_2(testbed):
    assert "18 hosts in 3 subnets, 8 monitored" in testbed("check", "dos")
    assert "--set: seed:" in testbed("check", "dos", status=2, seed="x")
    assert 'did you mean "dos"?' in testbed("run", "doss.yaml", status=2)


@pytest.mark.parametrize(("window", "deadline"), [("3s", 1), ("6s", 1), ("1s", 0.333), ("100ms", 0.05)])
def test_the_default_gossip_deadline_follows_the_window(make_site, window, deadline):
    scenario = make_site("gossip=null", f"detectors.window={window}").scenario
    assert scenario.gossip.deadline == deadline
    assert Scenario.model_validate(scenario.plain()) == scenario
    assert make_site("gossip.deadline=60ms", f"detectors.window={window}").scenario.gossip.deadline == 0.06
