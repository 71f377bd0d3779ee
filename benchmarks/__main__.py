import argparse
import json
import pkgutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.figures import describe
from testbed.system.subprocesses import python_environment

# name: (where, the ratio aimed at). Each returns one result of `benchmarks.figures`, or yields several with names.
USUAL = {
    "network": ("wire:network", 12),
    "send": ("wire:send_tcpreplay", 1.1),
    "send_scapy": ("wire:send_scapy", 100),
    "capture": ("wire:capture", 4),
    "gossip": ("gossip:large", 20),
    "ppo": ("learning:ppo_stacked", 50),
    "dgi": ("learning:dgi", 8),
    "simulation": ("learning:simulation", 3),
    "pcap": ("reading:pcap", 3),
    "commands": ("commands:commands", None),
}
WHEN_NAMED = {
    "gossip_25": ("gossip:small", 10),
    "ppo_collector": ("learning:ppo_collector", 15),
    "unsw": ("reading:unsw", 3),
    "load": ("load:unshaped", 1),
    "load_shaped": ("load:shaped", 1),
    "agent_memory": ("load:agents", 1),
    "soak": ("load:soak", 0.98),
}
BENCHMARKS = USUAL | WHEN_NAMED
STUDIES = "decentralized", "federated"
_MARK = "result: "  # other lines are the peers' chatter


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Run as root, when nothing else runs.")
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"by default {', '.join(USUAL)}; if named, {', '.join(WHEN_NAMED)}"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the ratios and all figures there")
    for study in STUDIES:
        parser.add_argument(
            f"--{study}", action="append", metavar="FILE", help=f"time `reproduce {study}` on this file; repeatable"
        )
    parser.add_argument("--one", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        return _run_here(*arguments.one)
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"no benchmark {min(unknown)}; choose from {', '.join(BENCHMARKS)}")

    studies = {study: files for study in STUDIES if (files := getattr(arguments, study))}
    jobs = [(name, *BENCHMARKS[name]) for name in arguments.names or (() if studies else USUAL)]
    jobs += [(f"reproduce_{study}", "commands:reproduce", None, study, *files) for study, files in studies.items()]
    results, broken, began = {}, [], time.monotonic()
    for job, where, aim, *extra in jobs:
        command = [sys.executable, "-m", "benchmarks", "--one", job, where, *extra]  # a fresh process for each
        environment = python_environment() if where.startswith("learning") else None
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as child:
            for name, result in (json.loads(line[len(_MARK) :]) for line in child.stdout if line.startswith(_MARK)):
                results[name] = result
                print(describe(name, result, aim), flush=True)
        broken += [job] if child.returncode else []
    if arguments.json:
        ratios = {name: result["ratio"] for name, result in results.items() if result["ratio"]}
        arguments.json.write_text(json.dumps({"ratios": ratios, "results": results}, indent=1))
    print(f"In all: {time.monotonic() - began:.0f} s")
    if broken := broken + [name for name, result in results.items() if "failed" in result]:
        sys.exit(f"failed: {', '.join(broken)}")


def _run_here(name, where, *arguments):
    found = pkgutil.resolve_name(f"benchmarks.{where}")(*arguments)
    for named in [(name, found)] if isinstance(found, dict) else found:
        print(_MARK + json.dumps(named), flush=True)


main()
