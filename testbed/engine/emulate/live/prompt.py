"""The Mininet prompt on a scenario's network, inside the seal."""

import os
import sys

from mininet.cli import CLI
from mininet.log import setLogLevel

from notation import RunError
from testbed.system.subprocesses import take_payload
from topology import seal
from topology.network import Network
from topology.probe import probe


def main() -> None:
    plan = take_payload()
    try:
        seal.enter()
        network = Network(plan)
        probe(network)
    except (RunError, OSError) as error:
        sys.exit(f"error: {error}")
    setLogLevel("output")
    CLI.readlineInited = True  # or it would keep a history file in the home folder
    print(f"{plan.hosts} hosts, sealed off from this machine's network. Try `nodes`, `pingall`, `help`, `exit`.")
    CLI(network.mininet)
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
