"""Rounds over TCP. Clients call the aggregator, so they may sit behind a NAT.

    kind (1) | client (2) | round (4) | float32 weights, except in a greeting | tag (32)

The tag is an HMAC-SHA256 under a key that only that client and the aggregator hold. Nothing is encrypted.
Both ends know how many weights there are, so no length is taken from the wire.
"""

import asyncio
import hmac
import socket
import struct
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from detector.federated.aggregator import Aggregator, Round
from detector.federated.client import Client
from detector.federated.preprocessing import Floats

GREETING, MODEL, UPDATE = range(3)
_HEADER, _TAG = struct.Struct("!BHI"), 32


def size(weights: int) -> int:
    """Bytes in a message."""
    return _HEADER.size + 4 * weights + _TAG


def pack(key: bytes, kind: int, client: int, number: int = 0, weights: Floats | None = None) -> bytes:
    body = _HEADER.pack(kind, client, number) + (b"" if weights is None else weights.astype("<f4").tobytes())
    return body + hmac.digest(key, body, "sha256")


def unpack(key: bytes, kind: int, client: int, message: bytes) -> tuple[int, Floats] | None:
    """The round and the weights, if this is a true message of that kind for that client."""
    body, tag = message[:-_TAG], message[-_TAG:]
    signed = hmac.compare_digest(hmac.digest(key, body, "sha256"), tag)
    if not signed or _HEADER.unpack_from(body)[:2] != (kind, client):
        return None
    return _HEADER.unpack_from(body)[2], np.frombuffer(body, "<f4", offset=_HEADER.size).astype(np.float32)


def take_part(
    address: tuple[str, int],
    key: bytes,
    client: Client,
    weights: int,
    deadline: float,
    trained: Callable[[int, float], None],
) -> None:
    """Answer rounds until the aggregator is gone or fails to prove itself. `trained` gets a round and its seconds."""
    with (
        suppress(ConnectionError, TimeoutError),
        socket.create_connection(address) as link,
        link.makefile("rb") as feed,
    ):
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link.sendall(pack(key, GREETING, client.index))
        latest = -1  # a replayed round would spend privacy budget
        while (model := unpack(key, MODEL, client.index, feed.read(size(weights)))) and model[0] > latest:
            latest, began = model[0], time.monotonic()
            if (fault := client.faults.get(latest)) == "dead":
                return
            update = client.update(*model)
            trained(latest, time.monotonic() - began)
            time.sleep(deadline if fault == "late" else 0)
            link.sendall(pack(key, UPDATE, client.index, latest, update))


@dataclass
class Exchange:
    """What crossed the network in one round."""

    number: int
    began: float = field(default_factory=time.monotonic)
    updates: dict[int, Floats] = field(default_factory=dict)
    waits: dict[int, float] = field(default_factory=dict)  # seconds from asking a client to having its update
    message_bytes: int = 0


class Server:
    """A client is asked once in a round, and only when it owes no answer, so nothing queues for a straggler."""

    def __init__(self, aggregator: Aggregator, keys: Sequence[bytes], deadline: float) -> None:
        self._aggregator, self._keys, self._deadline = aggregator, keys, deadline
        self._seen: set[int] = set()
        self._links: dict[int, asyncio.StreamWriter] = {}
        self._owed: dict[int, tuple[int, float]] = {}  # by client: the round that it was last asked for, and when
        self._open: Exchange | None = None
        self._news = asyncio.Event()
        self.refused = 0  # forged or replayed messages; each ends its connection

    async def admit(self, listener: socket.socket) -> None:
        """Wait for the clients, for one deadline at most. The others may still join later."""
        self._listener = await asyncio.start_server(self._attend, sock=listener, backlog=socket.SOMAXCONN)
        await self._wait(lambda: len(self._seen) == len(self._keys))

    async def round(self, number: int) -> tuple[Round, Exchange]:
        self._open = exchange = Exchange(number)
        for client in self._links.keys() - self._owed.keys():
            self._ask(client, exchange)
        await self._wait(lambda: self._links.keys() <= exchange.updates.keys())
        self._open = None
        return self._aggregator.step(exchange.updates), exchange

    async def _wait(self, done: Callable[[], bool]) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._deadline):
                while not done():
                    self._news.clear()
                    await self._news.wait()

    def _ask(self, client: int, exchange: Exchange) -> None:
        message = pack(self._keys[client], MODEL, client, exchange.number, self._aggregator.weights)
        self._owed[client] = exchange.number, time.monotonic()
        self._links[client].write(message)
        exchange.message_bytes += len(message)

    async def _attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Being cancelled is the end of the federation; asyncio would log it as an error.
        with suppress(asyncio.IncompleteReadError, OSError, asyncio.CancelledError):
            greeting = await reader.readexactly(size(0))
            client = _HEADER.unpack_from(greeting)[1]
            new = client < len(self._keys) and client not in self._seen
            if new and unpack(self._keys[client], GREETING, client, greeting):
                self._seen.add(client)
                self._links[client] = writer
                try:
                    await self._listen(client, reader)
                finally:
                    del self._links[client]
                    self._news.set()
            self.refused += 1
        writer.close()

    async def _listen(self, client: int, reader: asyncio.StreamReader) -> None:
        """Returns at the first message that is not the answer it owes."""
        while True:
            if self._open and client not in self._open.updates:
                self._ask(client, self._open)
            self._news.set()
            message = await reader.readexactly(size(len(self._aggregator.weights)))
            update, owed = unpack(self._keys[client], UPDATE, client, message), self._owed.pop(client, None)
            if not update or not owed or update[0] != owed[0]:
                return
            if exchange := self._open:
                exchange.message_bytes += len(message)
                if update[0] == exchange.number:
                    exchange.updates[client], exchange.waits[client] = update[1], time.monotonic() - owed[1]
