import argparse
import json
import pkgutil
import subprocess
import sys
from pathlib import Path

from testbed.processes import python_environment

# name: (where, the ratio aimed at). Each returns `ours`, `peer`, `unit`, `what` and their `ratio`.
BENCHMARKS = {
    "network": ("wire:network", 12),
    "send_scapy": ("wire:send_scapy", 100),
    "send": ("wire:send_tcpreplay", 1.1),
    "capture": ("wire:capture", 4),
    "gossip_25": ("gossip:small", 10),
    "gossip": ("gossip:large", 20),
    "ppo_collector": ("learning:ppo_collector", 15),
    "ppo": ("learning:ppo_stacked", 50),
    "dgi": ("learning:dgi", 8),
    "simulation": ("learning:simulation", 3),
    "pcap": ("reading:pcap", 3),
    "unsw": ("reading:unsw", 3),
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Run when nothing else does.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        return print(json.dumps(pkgutil.resolve_name(f"benchmarks.{BENCHMARKS[arguments.one][0]}")()))
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"no benchmark {min(unknown)}; choose from {', '.join(BENCHMARKS)}")

    results = {}
    for name in arguments.names or BENCHMARKS:
        command = [sys.executable, "-m", "benchmarks", "--one", name]  # a fresh process for each
        environment = python_environment() if BENCHMARKS[name][0].startswith("learning") else None
        printed = subprocess.run(command, stdout=subprocess.PIPE, check=True, env=environment).stdout
        result = results[name] = json.loads(printed.splitlines()[-1])
        print(f"{name}: {result['ratio']:.3g}x (aim: {BENCHMARKS[name][1]}x)")
        print(f"  {result['ours']:,.6g} against {result['peer']:,.6g} {result['unit']}\n  {result['what']}", flush=True)
    if arguments.json:
        ratios = {name: result["ratio"] for name, result in results.items()}
        arguments.json.write_text(json.dumps({"ratios": ratios, "results": results}, indent=1))


main()
