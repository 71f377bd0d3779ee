"""How results leave the seal: append-only files with no name, so that a kill leaves nothing on disk."""

import copy
import fcntl
import json
import os
import tempfile
from collections.abc import Iterable
from typing import Any

import numpy as np

from detector.classed_table import COLUMNS
from detector.response.orders import ORDER
from detector.response.suspects import SUSPECTS
from detector.window import FEATURES
from testbed.engine.outcome import DELIVERY, EXPLANATION, MASK_BYTES
from traffic.flows import PACKET
from traffic.servers.requests import RESULT

_MASK = f"V{MASK_BYTES}"
# A datagram is known by its sender and serial. `handed` is when the agent gave it to the kernel.
SENT = np.dtype(
    [
        *[("sender", "i4"), ("serial", "u4"), ("receiver", "i4"), ("kind", "u1"), ("window", "i4"), ("size", "u2")],
        *[("handed", "f8"), ("cause_sender", "i4"), ("cause_serial", "u4"), ("timer", "f4")],
    ]
)
LEFT = np.dtype([("sender", "i4"), ("serial", "u4"), ("time", "f8")])
RECEIVED = np.dtype([("sender", "i4"), ("serial", "u4"), ("arrived", "f8"), ("read", "f8"), ("new", _MASK)])
SLICE = np.dtype([("time", "f8"), ("planned", "i8"), ("sent", "i8"), ("on_time", "i8"), ("latest", "f8")])


class Log:
    """Rows of one layout, which many processes append and one reads."""

    def __init__(self, dtype: Any = np.uint8) -> None:
        self.dtype = np.dtype(dtype)
        with tempfile.TemporaryFile() as file:
            self.descriptor = os.dup(file.fileno())
        fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_APPEND)

    def append(self, rows: Any) -> None:
        data = np.asarray(rows, self.dtype).tobytes()
        if os.write(self.descriptor, data) != len(data):
            raise OSError(f"no space left in {tempfile.gettempdir()}")

    def read(self, first: int = 0) -> np.ndarray:
        """Mapped, not loaded: the packets of a long run need not fit in memory."""
        count = os.fstat(self.descriptor).st_size // self.dtype.itemsize
        if count <= first:
            return np.zeros(0, self.dtype)
        with open(self.descriptor, "rb", closefd=False) as file:
            return np.memmap(file, self.dtype, "r", shape=count)[first:].view(np.ndarray)


class Logs:
    def __init__(self, detectors: int, programs: Iterable[tuple[str, int]] = (), tapped: Iterable[int] = ()) -> None:
        """`programs` are the key and the node of each server and other program. The `tapped` nodes get pcaps."""
        # The last three are real CPU seconds.
        self.decisions = Log(
            [
                *[("agent", "i4"), ("window", "i4"), ("decided", "f8"), ("alone", "f8"), ("heard", _MASK)],
                *[("features", "f4", len(FEATURES)), ("scores", "f4", (detectors,)), ("raised", "?", (detectors,))],
                *[("waited", "f4"), ("transfers", DELIVERY, (detectors,))],  # for the floats, and for bytes
                ("suspects", SUSPECTS),
                *[("features_s", "f4"), ("graph_s", "f4"), ("policy_s", "f4")],
            ]
        )
        self.packets, self.slices = Log(PACKET), Log(SLICE)
        self.sent, self.left, self.received = Log(SENT), Log(LEFT), Log(RECEIVED)
        self.classed = Log([("row", "i4", len(COLUMNS))])
        self.explanations, self._notes = Log(EXPLANATION), Log()
        self.results, self.connections = Log(RESULT), Log(SLICE)  # of the requests to servers
        self.orders, self.obeyed = Log(ORDER), Log(ORDER)  # as they were given, and as they took effect
        self.outputs = {program: Log() for program in dict.fromkeys(programs)}
        self.pcaps = {node: Log() for node in tapped}

    @property
    def descriptors(self) -> list[int]:
        return [log.descriptor for log in self._all()]

    def _all(self) -> list[Log]:
        logs = [*vars(self).values(), *self.outputs.values(), *self.pcaps.values()]
        return [log for log in logs if isinstance(log, Log)]

    def note(self, topic: str, value: Any) -> None:
        self._notes.append(bytearray(json.dumps([topic, value]).encode() + b"\n"))

    def notes(self, topic: str) -> list[Any]:
        lines = self._notes.read().tobytes().split(b"\n")[:-1]
        return [json.loads(line)[1] for line in lines if line.startswith(f'["{topic}"'.encode())]

    def duplicate(self) -> "Logs":
        """The same files, to be closed separately."""
        logs = copy.deepcopy(self)
        for log in logs._all():
            log.descriptor = os.dup(log.descriptor)
        return logs

    def close(self) -> None:
        for descriptor in self.descriptors:
            os.close(descriptor)
