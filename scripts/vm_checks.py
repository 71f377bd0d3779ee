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

# A link's settings, then the size in bytes and the number each second of the frames that are offered to it;
# and for how many seconds, if not 2.
LINKS = [
    ({"delay": "10ms"}, 200, 200),
    ({"delay": "10ms", "jitter": "4ms"}, 200, 100),
    ({"delay": "10ms", "loss": "20%"}, 200, 1000),
    ({"delay": "10ms", "rate": "1Mbit"}, 1400, 50),
    ({"delay": "10ms", "rate": "1Mbit"}, 1400, 180),
    ({"delay": "10ms", "rate": "200kbit"}, 64, 800),
    ({"delay": "10ms", "rate": "200kbit", "loss": "20%"}, 64, 800, 4),  # so that p10 lies past the queue's filling
]
FAULTS = [
    {"at": "1.7s", "for": "2s", "link": "web1", "down": True},
    {"at": "4.7s", "for": "2s", "link": "web4", "delay": "40ms"},
    {"at": "7.7s", "for": "2s", "partition": [["web1", "web2", "web3"], ["web4", "web5", "web6"]]},
]
RUNS = {
    "run": ["tests/small.yaml"],
    "faults": ["tests/small.yaml", "duration=12s", f"faults={json.dumps(FAULTS)}"],
    "dos": ["scenarios/dos.yaml"],
}
# Delays so long that the emulated processor's own few milliseconds are small beside any one link.
LONG_LINKS = {"default": {"delay": "100ms"}, "outside": {"delay": "250ms", "jitter": None}}
PINGS = {"web1 ping web2": 2 * (100 + 100), "client1 ping web1": 2 * (100 + 250 + 100 + 100)}
SIMULATED = Path.home() / "simulated.json"
failures = []


def compare(what: str, measured: Any, wanted: Any, within: float = 0) -> None:
    good = measured == wanted or (within > 0 and None not in (measured, wanted) and abs(measured - wanted) <= within)
    shown = [round(value, 3) if isinstance(value, float) else value for value in (measured, wanted)]
    print(f"{'ok  ' if good else 'FAIL'} {what}: {shown[0]}, against {shown[1]}", flush=True)
    if not good:
        failures.append(what)


def metrics(name: str, engine: str, *more: str) -> dict[str, Any]:
    scenario, *changes = RUNS[name]
    out = Path(tempfile.mkdtemp(), "run")
    options = [word for change in (*changes, *more) for word in ("--set", change)]
    command = ["sudo", "python", "-m", "testbed", "run", scenario, "--engine", engine, "--out", out, *options]
    done = subprocess.run(command, capture_output=True, text=True)
    if not (out / "metrics.json").exists():
        sys.exit(f"FAIL {engine}: {done.stdout}{done.stderr}")
    return json.loads((out / "metrics.json").read_bytes())


def prepare(names: list[str]) -> None:
    """At native speed, before the guest boots: compile, train and simulate."""
    metrics("run", "emulate", "topology.links=null", "duration=2s")
    SIMULATED.write_text(json.dumps({name: metrics(name, "simulate") for name in names if name in RUNS}))


def cache_entries() -> set[bytes]:
    return set(subprocess.check_output(["sudo", "find", "/root/.cache/testbed", "-type", "f"]).splitlines())


def both_engines(name: str) -> list[dict[str, Any]]:
    before = cache_entries()
    results = [metrics(name, "emulate", f"slowdown={SLOWDOWN}"), json.loads(SIMULATED.read_bytes())[name]]
    compare("cache entries that the guest had to make", len(cache_entries() - before), 0)
    compare("reasons for being invalid", results[0]["invalid_reasons"], [])
    print("     packets:", results[0]["packets"], "simulated:", results[1]["packets"])
    compare("shaping", results[0]["health"]["shaping"], "netem")
    return results


def run(name: str = "run") -> None:
    real, model = both_engines(name)
    compare("packets captured", real["packets"]["captured"], real["packets"]["expected"])
    compare("a gossip hop's link time, ms", real["gossip"]["hop_ms"]["link"], model["gossip"]["hop_ms"]["link"], 0.5)
    for kind, detector in real["detectors"].items():
        for key, within in (("caught", 0), ("false_alerts", 0), ("time_to_detect_s", 0.5), ("roc_auc", 0.02)):
            compare(f"{kind}: {key}", detector[key], model["detectors"][kind][key], within)
    print("     gossip:", real["gossip"])
    print("     health:", real["health"])


def dos() -> None:
    run("dos")


def faults() -> None:
    real, model = both_engines("faults")
    compare("packets captured", real["packets"]["captured"], expected := real["packets"]["expected"], 0.01 * expected)
    for name, seen, wanted in zip(("down", "delay", "partition"), real["faults"], model["faults"], strict=True):
        compare(f"{name}: applied at, s", seen["applied_s"], wanted["applied_s"], 0.1)
        compare(f"{name}: datagrams lost", seen["datagrams_lost"], lost := wanted["datagrams_lost"], 0.3 * lost)
        compare(f"{name}: gossip coverage", seen["coverage"], wanted["coverage"], 0.05)
        compare(f"{name}: slowest hop, ms", seen["slowest_hop_ms"], wanted["slowest_hop_ms"], 5)
        compare(f"{name}: recovered after, s", seen["recovered_after_s"], wanted["recovered_after_s"], 0.01)


def shell() -> None:
    """The prompt runs in real time. Load can only add to a round trip, so the quickest one shows the links."""
    links = f"topology.links={json.dumps(LONG_LINKS)}"
    command = ["sudo", "python", "-m", "testbed", "shell", "tests/small.yaml", "--set", links]
    typed = "".join(f"{line.replace('ping', 'ping -q -c 20 -i 0.2')}\n" for line in PINGS) + "exit\n"
    done = subprocess.run(command, input=typed, capture_output=True, text=True, timeout=60 * SLOWDOWN)
    print(done.stdout + done.stderr)
    quickest = re.findall(r"mdev = ([\d.]+)/", done.stdout + done.stderr)
    compare("exit status and pings answered", (done.returncode, len(quickest)), (0, len(PINGS)))
    for (line, wanted), measured in zip(PINGS.items(), quickest, strict=False):
        compare(f"{line}: quickest of 20, ms", float(measured), wanted, 0.01 * wanted)


def links() -> None:
    from topology import seal

    command = [sys.executable, __file__, "--slowdown", str(SLOWDOWN), "--sealed"]
    compare("exit status", subprocess.run(["sudo", *seal.command(command)]).returncode, 0)


def measure_links() -> None:
    from topology import seal
    from topology.network import Network
    from topology.plan import make_plan
    from topology.settings import Topology

    seal.enter()
    shapes = {f"h{number + 1}": settings for number, (settings, *_) in enumerate(LINKS)}
    plan = make_plan(Topology(subnets={"lan": {"hosts": {"h": len(LINKS), "sink": 1}}}, links=shapes))
    network = Network(plan, slowdown=SLOWDOWN)
    compare("shaping", network.shaping, "netem")
    for number, link in enumerate(LINKS):
        measure_link(network, number, *link)


def measure_link(network: Any, host: int, settings: dict[str, str], size: int, rate: int, seconds: int = 2) -> None:
    """Send across one link, and give the simulator's rule the same times of sending."""
    from topology.links import cross
    from topology.plan import LIVE_PORT, dotted
    from topology.probe import receive_stamped, stamped_socket

    plan, ends, sent, delays = network.plan, [], [], []
    for node in (host, len(LINKS)):
        with network.inside(network.name(node)):
            ends.append(stamped_socket(LIVE_PORT))
    start = time.monotonic()
    for step in range(int((seconds + 0.25) * rate)):
        time.sleep(max(0, start + step / rate * SLOWDOWN - time.monotonic()))
        if step < seconds * rate:
            sent.append(time.time_ns())
            ends[0].sendto(sent[-1].to_bytes(size - 42), (dotted(plan.address[len(LINKS)]), LIVE_PORT))
        with suppress(BlockingIOError):
            while True:
                data, _, arrived = receive_stamped(ends[1])
                delays.append((arrived - int.from_bytes(data)) / 1e6 / SLOWDOWN)
    link, busy, modelled, draw = plan.links.view(np.recarray)[host, 0], 0.0, [], random.Random(1).random
    for now in (np.array(sent) - sent[0]) / 1e9 / SLOWDOWN:
        if (due := cross.py_func(link, busy, now, size, draw(), draw())) > 0:
            busy = due
            modelled.append((due - now) * 1e3)
    print(f"   {settings}, offered {len(sent)} frames of {size} bytes in {seconds} s")
    compare("frames delivered", len(delays), len(modelled), 0.04 * len(modelled))
    within = 1 + (len(modelled) < len(sent)) * 8e3 * size / link.rate  # a full queue may differ by one frame
    for percentile in (10, 50, 90):
        real, model = (float(np.percentile(values, percentile)) for values in (delays, modelled))
        compare(f"delay p{percentile}, ms", real, model, within + 0.03 * model)


if __name__ == "__main__":
    checks = {check.__name__: check for check in (links, run, faults, shell, dos)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"any of {', '.join(checks)}; all by default")
    parser.add_argument("--slowdown", type=float, default=1)
    parser.add_argument("--prepare", action="store_true", help=prepare.__doc__)
    parser.add_argument("--sealed", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    SLOWDOWN = arguments.slowdown
    if arguments.prepare:
        prepare(arguments.checks or list(checks))
    elif arguments.sealed:
        measure_links()
    else:
        for name in arguments.checks or checks:
            print(f"== {name}, on Linux {os.uname().release}", flush=True)
            checks[name]()
    sys.exit(bool(failures))
