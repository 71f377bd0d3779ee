"""Building the network, sending and capturing."""

import mmap
import os
import re
import statistics
import struct
import tempfile
import time
from pathlib import Path

import numpy as np
from mininet.net import Mininet
from mininet.nodelib import LinuxBridge

from benchmarks.figures import costs, rates
from benchmarks.sealed import in_seal
from detector.features import summarise
from testbed.config.scenario import Scenario
from testbed.engine.emulate.live.job import Clock
from testbed.engine.emulate.live.sender import Sender
from testbed.plan.site import make_site
from testbed.plan.workload import plan_run
from topology import seal
from topology.network import Network
from topology.plan import dotted, mac, make_plan
from topology.probe import probe
from topology.relay import request_real_time
from topology.settings import Topology
from traffic.capture import Capture
from traffic.meter import Meter

_AT_ONCE = Clock(0, 1)  # by this clock, every packet is long overdue


def network():
    ours = statistics.median(in_seal(_our_network) for _ in range(3))
    return costs(
        ours, in_seal(_stock_network), "s", "start and stop 250 hosts in 10 subnets; stock Mininet on Linux bridges"
    )


def _our_network():
    plan = make_plan(Topology(subnets={"site": {"hosts": {"web": 25}, "copies": 10}}))
    began = time.perf_counter()
    Network(plan).stop()
    return time.perf_counter() - began


def _stock_network():
    Mininet.inited = True  # skips fixLimits, which changes sysctls of the whole machine
    for table in ("ip", "ip6", "arp"):
        Path(f"/proc/sys/net/bridge/bridge-nf-call-{table}tables").write_text("0")  # in this namespace only
    began, net = time.perf_counter(), Mininet(switch=LinuxBridge, controller=None)
    router = net.addHost("router")
    for subnet in range(10):
        switch = net.addSwitch(f"s{subnet + 1}")
        net.addLink(router, switch)
        for host in range(25):
            net.addLink(net.addHost(f"h{25 * subnet + host + 1}"), switch)
    net.start()
    net.stop()
    return time.perf_counter() - began


def _pair(seconds):
    """A client and a server, with about 20,000 packets a second of http between them."""
    browsing = {"kind": "http", "from": "client", "to": "web", "rate": "1000/s"}
    topology = {"subnets": {"lan": {"hosts": {"client": 1, "web": 1}}}}
    site = make_site(Scenario(duration=f"{seconds}s", topology=topology, traffic={"browsing": browsing}))
    workload, network = plan_run(site), Network(site.plan)
    probe(network)  # as in a run; until then the bridge floods every frame
    network.arm(workload.port_maps)
    wires = {host: network.wire_socket(host) for host in range(2)}
    return network, workload, Sender(site.plan, workload, wires)


def _sent(sender, slices, clock):
    return sum(int((late >= 0).sum()) for late in sender.send(slices, clock))


def send_scapy():
    bare = in_seal(_send, "scapy", False)
    what = "one host's http packets, built and sent across a bridge; scapy on one socket"
    return rates(*in_seal(_send, "scapy"), "packets/s", f"{what}. Onto a bare link: {bare[0] / bare[1]:.0f}x")


def send_tcpreplay():
    what = "one host's http packets; we build them as we go, tcpreplay --topspeed has them preloaded"
    return rates(*in_seal(_send, "tcpreplay"), "packets/s", what)


def _send(peer, bridged=True):
    network, workload, sender = _pair(30)
    if not bridged:
        seal.call(["ip", "link", "set", "port1", "nomaster"])
    slices = [planned[planned["back"]] for planned in workload.packets(0.4)]
    _sent(sender, slices[:1], _AT_ONCE)
    request_real_time(10)  # as in a run; the peers inherit it

    def ours():
        began = time.perf_counter()
        return _sent(sender, slices, _AT_ONCE) / (time.perf_counter() - began)

    with network.inside("web1"), tempfile.NamedTemporaryFile(suffix=".pcap") as pcap:
        if peer == "scapy":
            return ours(), _scapy(network.plan, workload, slices[3])
        pcap.write(struct.pack("IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 1))
        for planned in slices:
            for header, size in zip(sender.headers(planned)[0], (planned["size"] + 14).tolist(), strict=True):
                pcap.write(struct.pack("4I", 0, 0, size, size) + header.tobytes().ljust(size, b"\0"))
        pcap.flush()
        command = ["tcpreplay", "--topspeed", "--preload-pcap", "--no-flow-stats", "-i", "eth0", pcap.name]
        pairs = [(ours(), float(re.search(r"([\d.]+) pps", seal.call(command))[1])) for _ in range(5)]
        return np.median(pairs, axis=0).tolist()


def _scapy(plan, workload, planned):
    from scapy.all import IP, TCP, Ether, conf

    (client, web), wire = plan.address, conf.L2socket(iface="eth0")
    base, ports = (
        Ether(src=mac(web), dst=mac(client)) / IP(src=dotted(web), dst=dotted(client)),
        workload.flows["sport"],
    )
    began = time.perf_counter()
    for _, flow, seq, ack, size, flags, _ in planned.tolist():
        wire.send(base / TCP(sport=80, dport=int(ports[flow]), seq=seq, ack=ack, flags=flags) / bytes(size - 40))
    return len(planned) / (time.perf_counter() - began)


def capture():
    what = "live packets to features at 20,000 a second; NFStream with its statistics and without protocol detection"
    return rates(in_seal(_capture, "ours"), in_seal(_capture, "nfstream"), "packets per CPU-second", what)


def _capture(who):
    import psutil

    network, workload, sender = _pair(12)
    slices = list(workload.packets(0.05))
    _sent(sender, [slices[0][:0]], _AT_ONCE)
    metered = np.frombuffer(mmap.mmap(-1, 8), np.int64)
    (meter := Meter()).feed(Capture("lo", 0, 0, 1).read(0))  # on a fresh install, compiling outlasts the wait below
    summarise(meter.close(1.0), np.zeros(1, np.int64), 1, 0.0, 1.0)
    if (pid := os.fork()) == 0:
        seal.join(network.namespace("web1"))
        (_our_capture if who == "ours" else _nfstream)(int(network.plan.address[1]), metered)
    time.sleep(6)  # it loads its code, which is not counted
    family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]

    def spent():
        paths = [f"/proc/{p.pid}/task/{thread.id}/schedstat" for p in family for thread in p.threads()]
        return sum(int(Path(path).read_text().split()[0]) for path in paths) / 1e9

    before, clock = spent(), Clock(time.time_ns(), 1)
    sent = _sent(sender, slices, clock)
    time.sleep(6)
    # NFStream still holds its latest flows; it is credited with their packets, and spared the cost of reporting them.
    if metered[0] < (0.99 if who == "ours" else 0.5) * sent:
        raise RuntimeError(f"{who} metered only {metered[0]} of {sent} packets")
    return sent / (spent() - before)


def _our_capture(address, metered):
    tap, meter, rows, origin = Capture("eth0", address, 0, 1 << 16), Meter(), np.zeros(1, np.int64), time.time_ns()
    for second in range(60):
        meter.feed(tap.read(origin))
        if second % 3 == 0:
            metered += int(summarise(meter.close(float(second)), rows, 1, second - 3.0, float(second))[0, :2].sum())
        time.sleep(1)


def _nfstream(_, metered):
    from nfstream import NFStreamer

    for flow in NFStreamer(
        "eth0",
        n_meters=1,
        statistical_analysis=True,
        n_dissections=0,
        idle_timeout=2,
        active_timeout=3,
        snapshot_length=128,
    ):
        metered += flow.bidirectional_packets
