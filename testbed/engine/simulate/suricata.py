"""Suricata on simulated packets, which it reads as a pcap. It opens no socket."""

import os
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

import numpy as np

from detector.outside import suricata
from detector.outside.alerts import Alert
from notation import RunError
from testbed.engine.models import Model
from testbed.engine.observation import observe
from testbed.plan.seeds import Purpose, RandomStreams
from testbed.plan.site import Site
from testbed.plan.workload import Workload
from testbed.system.installed import find_program, last_lines, unprivileged_ids
from testbed.system.progress import Progress
from topology.plan import MAC_PREFIX, dotted
from traffic.flows import PACKET

_BATCH = 1 << 15  # packets that are written at once
_AT_ONCE = 32  # processes, of about 60 MB each


def batches(agents: Sequence[int]) -> list[Sequence[int]]:
    """Of agents, for one call of `inspect` each."""
    return [agents[first : first + _AT_ONCE] for first in range(0, len(agents), _AT_ONCE)]


def simulated_alerts(
    site: Site, workload: Workload, model: Model, orders: np.ndarray, progress: Progress
) -> list[Alert]:
    """The run's packets are simulated again for it, under its response's `orders`, and come out the same."""

    def windows() -> Iterator[np.ndarray]:
        randomness = RandomStreams(Purpose.RUN, site.scenario.seed)
        for window, seen in enumerate(observe(site, workload, randomness, orders=orders)):
            progress(f"Scoring with {model.name}", window / site.windows)
            yield seen.packets

    return [
        Alert(own.time, agent, own.message.decode(errors="replace"))
        for batch in batches(np.flatnonzero(site.placed(model.name)).tolist())
        for agent, logged in inspect(site, batch, model.rules, windows())
        for own in logged
    ]


def inspect(
    site: Site, agents: Sequence[int], rules: str, windows: Iterable[np.ndarray]
) -> Iterator[tuple[int, Iterator[suricata.Logged]]]:
    """Gives each agent's PACKETs to a Suricata of its own. Yields each agent and its alerts."""
    nodes = site.agents[list(agents)].tolist()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)
        program = shutil.copy(find_program("suricata"), folder)  # the Python environment may be closed to others
        # It writes its alerts and its messages through two descriptors, so both must append.
        outputs = [stack.enter_context((folder / f"{node}.log").open("a+b")) for node in nodes]
        for output in outputs:
            os.unlink(output.name)
        processes = []
        for node, output in zip(nodes, outputs, strict=True):
            (own := folder / str(node)).mkdir()
            arguments = suricata.prepare(own, rules, dotted(site.plan.address[node]))
            processes.append(stack.enter_context(_start([str(program), *arguments], own, output)))
            stack.callback(processes[-1].kill)
        written: Counter[int] = Counter()
        pipes = {node: process.stdin for node, process in zip(nodes, processes, strict=True) if process.stdin}
        with suppress(BrokenPipeError):  # it has ended, and says why below
            _feed(pipes, windows, written)
        for process in processes:
            process.communicate()
        for agent, node, process, output in zip(agents, nodes, processes, outputs, strict=True):
            output.seek(max(output.seek(0, os.SEEK_END) - 4000, 0))
            ending = output.read()
            if process.returncode or suricata.packets_read(ending) != written[node]:
                raise RunError(f"Suricata failed on {site.names[agent]}. Its last lines:\n{last_lines(ending)}")
        for agent, output in zip(agents, outputs, strict=True):
            output.seek(0)
            yield agent, suricata.read_log(output)


def _start(command: list[str], folder: Path, output: IO[bytes]) -> subprocess.Popen:
    user, group = unprivileged_ids() if os.geteuid() == 0 else (0, 0)
    identity: dict = {"user": user, "group": group, "extra_groups": []} if user else {}
    folder.chmod(0o777)
    os.fchmod(output.fileno(), 0o666)  # it opens its streams anew, by their names in /dev
    streams: dict = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
    process = subprocess.Popen(command, cwd=folder, env={"TZ": "UTC"}, **streams, **identity)
    assert process.stdin
    os.fchmod(process.stdin.fileno(), 0o666)
    return process


def _feed(pipes: dict[int, IO[bytes]], windows: Iterable[np.ndarray], written: Counter[int]) -> None:
    """Counts in `written` the packets of each node."""
    from traffic.servers import pcap  # which needs scapy, and other simulations do not

    def write(parts: list[np.ndarray]) -> None:
        packets = np.concatenate([part.view(np.uint8) for part in parts]).view(PACKET)
        for node, pipe in pipes.items():
            if len(own := packets[packets["node"] == node]):
                written[node] += len(own)
                pipe.write(pcap.records(own, MAC_PREFIX))

    for pipe in pipes.values():
        pipe.write(pcap.FILE_HEADER)
    parts, count = [np.zeros(0, PACKET)], 0
    for packets in windows:
        parts.append(packets)
        if (count := count + len(packets)) > _BATCH:
            write(parts)
            parts, count = parts[:1], 0
    write(parts)
