import os
import shutil

import pytest

from notation import RunError
from testbed.engine.emulate import doctor
from topology import seal

PARTITION = "faults=[{at: 1s, partition: [web1, web2]}]"
PLAIN = "topology.nat=null", "topology.balancers=null", "traffic.browsing.to=web", "attacks.flood.to=web"


@pytest.fixture
def replace_tool(tmp_path, monkeypatch):
    """Put a shell script in a tool's place; `$real` is the tool itself."""

    def replace(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\nreal={shutil.which(name, path=seal.search_path())}\n{script}\n")
        (tmp_path / name).chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    return replace


def test_this_machine_has_all_that_is_needed():
    assert [finding.what for finding in doctor.examine() if finding.needed and not finding.works] == []


@pytest.mark.parametrize(
    ("feature", "lack"),
    [
        ("snat", "nftables with NAT"),
        ("numgen inc", "nftables with NAT"),
        ("daddr set", "address rewriting in nftables"),
        ("notrack", "nftables maps and untracked packets"),
        ("table bridge", "nftables on bridges"),
    ],
)
def test_a_lack_in_nftables_stops_only_the_runs_that_need_it(make_site, replace_tool, feature, lack):
    replace_tool("nft", f'sed "s/{feature}/unsupported/" | $real "$@"')
    with pytest.raises(RunError, match=f"cannot emulate without {lack}:"):
        doctor.require_emulation(make_site(PARTITION))
    doctor.require_emulation(make_site(*PLAIN))


def test_jitter_beyond_netem_needs_the_relays_taps(make_site, replace_tool):
    replace_tool("tc", "exit 0")
    replace_tool("ip", '[ "$1" != tuntap ] && $real "$@"')
    fault = "faults=[{at: 1s, link: web1, delay: 1s, jitter: 1s}]"
    doctor.require_emulation(make_site(fault, "slowdown=2"))
    with pytest.raises(RunError, match=r"netem cannot give over 2\.147 s of jitter"):
        doctor.require_emulation(make_site(fault, "slowdown=3"))


@pytest.mark.parametrize(("setting", "cause"), [("1\n", "AppArmor blocks"), ("0\n", "this user may not")])
def test_ubuntus_block_on_user_namespaces_is_named(tmp_path, monkeypatch, replace_tool, setting, cause):
    replace_tool("unshare", "exit 1")
    (tmp_path / "setting").write_text(setting)
    monkeypatch.setattr(doctor, "_APPARMOR_BLOCK", tmp_path / "setting")
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    *_, last = doctor.examine()
    assert (last.what, last.works) == ("sealed namespaces", False)
    assert last.fix.startswith(cause)
