"""One alert to the last host: our agents against Serf, on the same 1 ms links."""

import os
import selectors
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import polars as pl

from benchmarks.figures import costs
from benchmarks.sealed import in_seal
from detector.gossip.routes import ALERT, WANT
from testbed.commands.run import run_site
from testbed.config.scenario import Scenario
from testbed.plan.site import make_site
from testbed.results.run_folder import RunFolder
from testbed.system.progress import View
from topology.network import Network
from topology.plan import dotted

_EVENTS, _SPREAD_S = 7, 2.5


def small():
    return _compare(25)


def large():
    return _compare(125)


def _compare(hosts):
    # Only web1 gets traffic, in pulses, and alerts at each. `always` is there to put an agent on every host.
    site = make_site(
        Scenario(
            duration=f"{6 * _EVENTS + 6}s",
            topology={"subnets": {"lan": {"hosts": {"web": hosts}}}, "links": {"default": {"delay": "1ms"}}},
            traffic={
                "pulse": {"kind": "dns", "from": "web2", "to": "web1", "rate": "9/s", "shape": "pulsed", "pulse": "6s"}
            },
            detectors={"hosts": "web", "window": "1.5s", "run": ["always", {"use": "any_flow", "hosts": "web1"}]},
        )
    )
    with tempfile.TemporaryDirectory() as folder:
        metrics = run_site(site, "emulate", Path(folder), View())
        log = RunFolder(Path(folder)).table("gossip").filter(pl.col("kind") > WANT, pl.col("window") > 0)
    if not metrics["valid"] or metrics["gossip"]["alerts"]["coverage"] < 1:
        raise RuntimeError(f"our run will not do: {metrics['invalid_reasons']}, {metrics['gossip']['alerts']}")
    ours = log.group_by("window").agg(
        ms=1e3 * (pl.col("read").filter(pl.col("kind") == ALERT).max() - pl.min("sent")), size=pl.sum("size")
    )
    serf_ms, serf_bytes = in_seal(_serf, site.plan)
    what = (
        f"median of {len(ours)} and {_EVENTS} alerts among {hosts} hosts; Serf's LAN profile. IP bytes for each alert: "
        f"{ours['size'].median():,.0f} against {serf_bytes:,.0f} over its idle traffic"
    )
    return costs(ours["ms"].median(), serf_ms, "ms", what)


def _serf(plan):
    network, selector, agents = Network(plan), selectors.DefaultSelector(), []

    def serf(host, *arguments):
        with network.inside(plan.names[host]):
            return subprocess.Popen(["serf", *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

    def listen(seconds, text=b"\0"):
        """When each agent logged that text."""
        heard, end = {}, time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            for key, _ in selector.select(left):
                if text in os.read(key.fd, 1 << 16):
                    heard.setdefault(key.fd, time.monotonic())
        return heard

    def sent():
        rows = [row for a in agents for row in Path(f"/proc/{a.pid}/net/dev").read_text().splitlines() if "eth0" in row]
        return sum(int(row.split()[9]) - 14 * int(row.split()[10]) for row in rows)

    for host in range(plan.hosts):
        join = [f"-retry-join={dotted(plan.address[0])}", "-retry-interval=1s"] if host else []
        agents.append(serf(host, "agent", f"-node={plan.names[host]}", f"-bind={dotted(plan.address[host])}", *join))
        selector.register(agents[-1].stdout, selectors.EVENT_READ)
        listen(0.05)
    for _ in range(30):
        listen(3)
        if all(
            serf(host, "members").communicate()[0].count(b"alive") == plan.hosts for host in range(0, plan.hosts, 12)
        ):
            break
    listen(10)  # for the gossip about joins to die down

    before = sent()
    listen(2 * _SPREAD_S)
    idle, spans, sizes = (sent() - before) / 2, [], []
    for number in range(_EVENTS):
        before, event = sent(), serf(0, "event", "-coalesce=false", f"alert{number}")
        heard = listen(_SPREAD_S, f"user-event: alert{number}".encode())
        event.communicate()
        # From when the origin itself logs it. If someone never hears, the time waited stands in.
        spans.append(max(heard.values()) - min(heard.values()) if len(heard) == plan.hosts else _SPREAD_S)
        sizes.append(sent() - before - idle)
    return 1e3 * statistics.median(spans), statistics.median(sizes)
