"""The Mininet prompt inside the seal: on a scenario's idle network, or beside a run."""

import os
import select
import signal
import sys
import threading
from collections.abc import Callable

from mininet.cli import CLI
from mininet.log import setLogLevel

from notation import RunError
from testbed.engine.emulate.live.job import Clock, Job, Terminal
from testbed.engine.emulate.live.processes import Task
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
    _converse(network)
    os._exit(0)


def _converse(network: Network) -> None:
    setLogLevel("output")
    CLI.readlineInited = True  # or it would keep a history file in the home folder
    hosts = network.plan.hosts
    print(f"{hosts} hosts, sealed off from this machine's network. Try `nodes`, `pingall`, `help`, `exit`.", flush=True)
    CLI(network.mininet)
    sys.stdout.flush()


def prompt_task(job: Job, network: Network, terminal: Terminal, wait_for_start: Callable[[], Clock]) -> Task:
    """It ends with the run, or sooner if the user leaves it."""

    def pass_on_interrupts(clock: Clock) -> None:
        waiting = select.poll()
        waiting.register(terminal.interrupts, select.POLLIN)
        while waiting.poll(1000 * clock.seconds_until(job.end)) and os.read(terminal.interrupts, 1):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        print("\nThe run is over.", flush=True)
        os._exit(0)

    def work() -> None:
        for source, standard in ((terminal.input, 0), (terminal.output, 1), (terminal.output, 2)):
            os.dup2(source, standard)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=pass_on_interrupts, args=[wait_for_start()], daemon=True).start()
        _converse(network)
        job.logs.note("prompt_closed", True)
        print("The run goes on to its end; Ctrl-C stops it sooner.", flush=True)

    shells = [node.stdin.fileno() for node in network.mininet.values()]
    return Task("the prompt", work, keeps=[*terminal, *shells])


if __name__ == "__main__":
    main()
