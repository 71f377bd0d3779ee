"""What scripts/try-vm runs in the guest, as the user who logs in: do links on netem behave as simulated ones?"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

# A link's settings, then the size in bytes and the number each second of the frames that are offered to it.
LINKS = [
    ({"delay": "10ms"}, 200, 200),
    ({"delay": "10ms", "jitter": "4ms"}, 200, 100),
    ({"delay": "10ms", "loss": "20%"}, 200, 1000),
    ({"delay": "10ms", "rate": "1Mbit"}, 1400, 50),
    ({"delay": "10ms", "rate": "1Mbit"}, 1400, 180),
    ({"delay": "10ms", "rate": "500kbit"}, 64, 2000),
    ({"delay": "10ms", "rate": "500kbit", "loss": "20%"}, 64, 2000),
]
FAULTS = [
    {"at": "1.7s", "for": "2s", "link": "web1", "down": True},
    {"at": "4.7s", "for": "2s", "link": "web4", "delay": "40ms"},
    {"at": "7.7s", "for": "2s", "partition": [["web1", "web2", "web3"], ["web4", "web5", "web6"]]},
]
failures = []


def compare(what: str, measured: Any, wanted: Any, within: float = 0) -> None:
    good = measured == wanted or (within > 0 and None not in (measured, wanted) and abs(measured - wanted) <= within)
    shown = [round(value, 3) if isinstance(value, float) else value for value in (measured, wanted)]
    print(f"{'ok  ' if good else 'FAIL'} {what}: {shown[0]}, against {shown[1]}", flush=True)
    if not good:
        failures.append(what)


def both_engines(scenario: str, *changes: str) -> list[dict[str, Any]]:
    results = []
    for engine in ("emulate", "simulate"):
        out = Path(tempfile.mkdtemp(), "run")
        options = [word for change in (f"slowdown={SLOWDOWN}", *changes) for word in ("--set", change)]
        command = ["sudo", "python", "-m", "testbed", "run", scenario, "--engine", engine, "--out", out, *options]
        done = subprocess.run(command, capture_output=True, text=True)
        if not (out / "metrics.json").exists():
            sys.exit(f"FAIL {engine}: {done.stdout}{done.stderr}")
        results.append(json.loads((out / "metrics.json").read_bytes()))
    compare("reasons for being invalid", results[0]["invalid_reasons"], [])
    compare("shaping", results[0]["health"]["shaping"], "netem")
    return results


def run(scenario: str = "tests/small.yaml") -> None:
    real, model = both_engines(scenario)
    compare("packets captured", real["packets"]["captured"], real["packets"]["expected"])
    compare("a gossip hop's link time, ms", real["gossip"]["hop_ms"]["link"], model["gossip"]["hop_ms"]["link"], 0.5)
    for name, detector in real["detectors"].items():
        print(f"     {name}:", {key: detector[key] for key in ("caught", "time_to_detect_s", "false_alerts")})
    print("     health:", real["health"])


def dos() -> None:
    run("scenarios/dos.yaml")


def faults() -> None:
    real, model = both_engines("tests/small.yaml", "duration=12s", f"faults={json.dumps(FAULTS)}")
    compare("packets captured", real["packets"]["captured"], expected := real["packets"]["expected"], 0.01 * expected)
    for name, seen, wanted in zip(("down", "delay", "partition"), real["faults"], model["faults"], strict=True):
        compare(f"{name}: applied at, s", seen["applied_s"], wanted["applied_s"], 0.1)
        compare(f"{name}: datagrams lost", seen["datagrams_lost"], lost := wanted["datagrams_lost"], 0.3 * lost)
        compare(f"{name}: gossip coverage", seen["coverage"], wanted["coverage"], 0.05)
        compare(f"{name}: slowest hop, ms", seen["slowest_hop_ms"], wanted["slowest_hop_ms"], 5)
        compare(f"{name}: recovered after, s", seen["recovered_after_s"], wanted["recovered_after_s"], 0.01)


def shell() -> None:
    command = ["sudo", "python", "-m", "testbed", "shell", "tests/small.yaml"]
    typed = "web1 ping -q -c 20 -i 0.05 web2\nclient1 ping -q -c 20 -i 0.05 web1\nexit\n"
    done = subprocess.run(command, input=typed, capture_output=True, text=True, timeout=60 * SLOWDOWN)
    means = [float(mean) for mean in re.findall(r"mdev = [\d.]+/([\d.]+)", done.stdout + done.stderr)]
    compare("exit status and pings answered", (done.returncode, len(means)), (0, 2))
    for path, mean, wanted in zip(("in a subnet", "through the NAT"), means, (4, 36), strict=False):
        compare(f"mean ping {path}, ms", mean, wanted, 1 + 0.05 * wanted)


def links() -> None:
    from topology import seal

    for number in range(len(LINKS)):
        command = [sys.executable, __file__, "--slowdown", str(SLOWDOWN), "--link", str(number)]
        if subprocess.run(["sudo", *seal.command(command)]).returncode:
            failures.append(f"link {number}")


def measure_link(settings: dict[str, str], size: int, rate: int, seconds: int = 3) -> None:
    """Inside the seal: send across one link, and give the simulator's rule the same times of sending."""
    from topology import seal
    from topology.network import Network
    from topology.plan import LIVE_PORT, dotted, make_plan
    from topology.probe import receive_stamped, stamped_socket
    from topology.settings import Topology
    from topology.transit import cross

    seal.enter()
    plan = make_plan(Topology.model_validate({"subnets": {"lan": {"hosts": {"h": 2}}}, "links": {"h1": settings}}))
    network, ends, sent, delays = Network(plan, slowdown=SLOWDOWN), [], [], []
    for name in ("h1", "h2"):
        with network.inside(name):
            ends.append(stamped_socket(LIVE_PORT))
    start = time.monotonic()
    for step in range(int((seconds + 0.5) * rate)):
        time.sleep(max(0, start + step / rate * SLOWDOWN - time.monotonic()))
        if step < seconds * rate:
            sent.append(time.time_ns())
            ends[0].sendto(sent[-1].to_bytes(size - 42), (dotted(plan.address[1]), LIVE_PORT))
        with suppress(BlockingIOError):
            while True:
                data, _, arrived = receive_stamped(ends[1])
                delays.append((arrived - int.from_bytes(data)) / 1e6 / SLOWDOWN)
    link, busy, modelled, draw = plan.links.view(np.recarray)[0], 0.0, [], random.Random(1).random
    for now in (np.array(sent) - sent[0]) / 1e9 / SLOWDOWN:
        if (due := cross.py_func(link, busy, now, size, draw(), draw())) > 0:
            busy = due
            modelled.append((due - now) * 1e3)
    print(f"   {network.shaping} {settings}, offered {len(sent)} frames of {size} bytes in {seconds} s")
    compare("frames delivered", len(delays), len(modelled), 0.04 * len(modelled))
    for percentile in (10, 50, 90):
        real, model = (float(np.percentile(values, percentile)) for values in (delays, modelled))
        compare(f"delay p{percentile}, ms", real, model, 0.5 + 0.08 * model)


if __name__ == "__main__":
    checks = {check.__name__: check for check in (links, run, faults, shell, dos)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"any of {', '.join(checks)}; all by default")
    parser.add_argument("--slowdown", type=float, default=1)
    parser.add_argument("--link", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    SLOWDOWN = arguments.slowdown
    if arguments.link is not None:
        measure_link(*LINKS[arguments.link])
    else:
        for name in arguments.checks or checks:
            print(f"== {name}, on Linux {os.uname().release}", flush=True)
            checks[name]()
    sys.exit(bool(failures))
