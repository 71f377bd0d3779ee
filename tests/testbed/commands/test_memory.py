import re
import subprocess
import sys

import pytest

from detector.gossip.routes import SHARE
from testbed import load
from testbed.commands.check import estimate
from testbed.commands.memory import datagrams


@pytest.mark.parametrize("protocol", ["tree", "published"])
def test_the_gossip_of_a_run_is_counted_beforehand(small, make_site, tmp_path, protocol):
    settings = "topology.subnets.shop.hosts.web=21", f"gossip.protocol={protocol}"
    sent = load(small, *settings).run("simulate", tmp_path, quiet=True).table("gossip").filter(kind=SHARE)
    assert datagrams(make_site(*settings)) == pytest.approx(len(sent), rel=0.05)


def test_the_estimate_is_near_the_peak_of_a_run_that_is_mostly_gossip(small, make_site, tmp_path):
    settings = "topology.subnets.shop.hosts.web=100", "duration=20m"
    program = (
        "import sys, testbed; testbed.load(*sys.argv[2:]).run('simulate', sys.argv[1], quiet=True);"
        "print(open('/proc/self/status').read())"
    )
    status = subprocess.check_output([sys.executable, "-c", program, tmp_path, small, *settings], text=True)
    peak = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024
    assert estimate(make_site(*settings))["simulate_mib"] == pytest.approx(peak, rel=0.25)
