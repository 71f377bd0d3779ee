"""The gap between the engines in service: sudo .venv/bin/python -m benchmarks.engines [CASE...]

Each case is outage.yaml, shortened and changed. It prints a row of the table in docs/findings/servers.md.
"""

import sys
import tempfile
from pathlib import Path

import testbed

COMMON = [
    "duration=66s",
    "seed=2",
    "attacks.hold={at: 4s, for: 50s}",
    "detectors={run: [always], false_alerts: 60/h}",
    "kinds.junk={proto: udp, turns: 10, lasts: 0.5s, request: 1400B}",
    "kinds.download={like: http, response: 100kB}",
    "kinds.slow_customer={like: http, turns: 4, request: 100B, response: 3kB, lasts: [2s, 6s]}",
]
NARROW = "topology.links.shop={rate: 10Mbit}"
CASES = {
    "held": [],
    "held, 15/s": ["attacks.hold.rate=15/s"],
    "held, 16 slots, 5/s": ["servers.site.connections=16", "attacks.hold.rate=5/s"],
    "held, 256 slots, 200/s": ["servers.site.connections=256", "attacks.hold.rate=200/s"],
    "held, 100 ms, 2% loss": ["topology.links.outside={delay: 100ms, loss: 2%}"],
    "held, slow customers": ["traffic.slow={kind: slow_customer, from: client, to: store, rate: 15/s}"],
    "silent, 300/s": ["attacks.hold={kind: abandoned_connections, rate: 300/s}"],
    "SYN flood, 1,000/s": ["attacks.hold={kind: syn_flood, rate: 1000/s}"],
    "requests, 400/s, 8 slots": ["attacks.hold={kind: http_flood, rate: 400/s}", "servers.site.connections=8"],
    "downloads fill 10 Mbit": ["attacks.hold={kind: download, rate: 20/s}", NARROW],
    "UDP at 1.1 times 10 Mbit": ["attacks.hold={kind: junk, rate: 95/s}", NARROW],
    "UDP at 2 times 10 Mbit": ["attacks.hold={kind: junk, rate: 175/s}", NARROW],
    "UDP at 4 times 10 Mbit": ["attacks.hold={kind: junk, rate: 350/s}", NARROW],
    "no attack, 10% loss": ["attacks.hold=null", "topology.links.outside.loss=10%"],
    "no attack, 25% loss, 50 ms": ["attacks.hold=null", "topology.links.outside={delay: 50ms, loss: 25%}"],
    "no attack, 3 Mbit": ["attacks.hold=null", "topology.links.shop={rate: 3Mbit}"],
    # The model was last changed before any of the following was emulated.
    "held, ramped, 5% loss": ["attacks.hold={rate: 25/s, shape: ramped}", "topology.links.outside.loss=5%"],
    "downloads fill 20 Mbit, 40 ms": [
        "attacks.hold={kind: download, rate: 35/s}",
        "topology.links={shop: {rate: 20Mbit}, outside: {delay: 40ms}}",
    ],
    "UDP at 3 times 5 Mbit, no jitter": [
        "attacks.hold={kind: junk, rate: 130/s}",
        "topology.links={shop: {rate: 5Mbit}, outside: {delay: 5ms, jitter: 0ms}}",
    ],
    "UDP in pulses on 2 Mbit hosts": [
        "attacks.hold={kind: junk, rate: 250/s, shape: pulsed}",
        "topology.links.web={rate: 2Mbit}",
    ],
    "no attack, 15% loss, 30 ms": ["attacks.hold=null", "topology.links.outside={delay: 30ms, loss: 15%}"],
}


def figures(case, engine):
    with tempfile.TemporaryDirectory() as folder:
        metrics = testbed.load("outage", *COMMON, *CASES[case]).run(engine, Path(folder, "run"), quiet=True).metrics
    if not metrics["valid"]:
        sys.exit(f"{case}: {metrics['invalid_reasons']}")
    service = metrics["service"]
    during = service["per_attack"][0]["during"] if service["per_attack"] else service
    return service["served"], service["latency_ms"]["p50"], during["served"], during["latency_ms"]["p50"]


def main():
    for case in sys.argv[1:] or CASES:
        pairs = zip(figures(case, "emulate"), figures(case, "simulate"), (".1%", ".0f") * 2, strict=True)
        cells = [f"{real:{form}} | {model:{form}}" for real, model, form in pairs]
        print(f"| {case} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
