"""Choosing each flow's backend and source port.

Connection tracking loses replayed packets that come early, mid-stream or with odd flags, and runs out of
ports. So NAT and balancer rewrite planned flows without state: a *port map* is one (client, target, server),
each port map owns a shuffled set of source ports for the whole run, and the port tells the kernel the rest.
Spoofed flows have port maps of their own, since their answers must not reach the client.
"""

import zlib

import numpy as np
from numba import njit

from notation import SettingError
from topology.plan import FORGED, LIVE_PORT, Plan

FIRST_PORT = 1024
_REST_S = 20.0  # a port rests this long after its flow, so that flow meters have let the flow go
_SPARE = 8  # ports held for each one that a port map needs at its busiest
MAPPED_PORT = np.dtype([("client", "i4"), ("target", "i4"), ("server", "i4"), ("port", "u2"), ("spoofed", "?")])


def balance(
    plan: Plan,
    clients: np.ndarray,
    targets: np.ndarray,
    rng: np.random.Generator,
    absent: np.ndarray | None = None,
    forged: np.ndarray | None = None,
) -> np.ndarray:
    """The server of each flow; flows come in order of their start. `absent` marks nodes to pass over."""
    servers = targets.copy()
    for balancer in plan.balancers.values():
        rows = np.flatnonzero(targets == balancer.node)
        backends = [host for host in balancer.backends if absent is None or not absent[host]] or balancer.backends
        if balancer.policy == "round_robin":
            turns = np.arange(len(rows))
        elif balancer.policy == "random":
            turns = rng.integers(len(backends), size=len(rows))
        else:
            seen = plan.public(clients[rows], targets[rows], 0 if forged is None else forged[rows])
            addresses, which = np.unique(seen, return_inverse=True)
            turns = np.array([source_hash(source) for source in addresses], np.int64)[which]
        servers[rows] = np.array(backends)[turns % len(backends)]
    return servers


def source_hash(address: int) -> int:
    return zlib.crc32(int(address).to_bytes(4))


def rewritten(plan: Plan, clients: np.ndarray, servers: np.ndarray) -> np.ndarray:
    """Which flows pass a NAT or could be mistaken for a balancer's, and so must take a port map's port."""
    return (plan.public(clients, servers) != plan.address[clients]) | _is_backend(plan)[servers]


def sources(plan: Plan, port_maps: np.ndarray) -> np.ndarray:
    """The address that each one's server sees. The first of the FORGED ones stands for them all."""
    forged = port_maps["spoofed"] * np.uint32(int(FORGED[0]))
    return plan.public(port_maps["client"], port_maps["server"], forged)


def assign_ports(
    plan: Plan, flows: np.ndarray, rng: np.random.Generator, spoofed: np.ndarray | bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """A source port for each flow, and the MAPPED_PORT rows that NAT and balancers must know.

    `flows` has `client`, `target`, `server`, `start` and `duration`, in order of start.
    """
    nodes, ends = len(plan.names), ("client", "target", "server")
    key = np.ravel_multi_index([flows[end] for end in ends], (nodes, nodes, nodes))
    keys, port_map, counts = np.unique(2 * key + spoofed, return_inverse=True, return_counts=True)
    port_maps = np.zeros(len(keys), MAPPED_PORT)
    keys, port_maps["spoofed"] = np.divmod(keys, 2)
    port_maps["client"], port_maps["target"], port_maps["server"] = np.unravel_index(keys, (nodes, nodes, nodes))
    starts = np.ascontiguousarray(flows["start"])
    free_at = starts + flows["duration"] + _REST_S
    need = _most_at_once(port_map, len(port_maps), starts, free_at, np.argsort(free_at))

    # Port maps share their ports when their packets could be confused: same source address, same destination.
    shared = _is_backend(plan)[port_maps["server"]] | plan.hidden(port_maps["server"], port_maps["client"])
    destination = np.where(shared, nodes, port_maps["server"])
    source = sources(plan, port_maps).astype(np.int64)
    _, group, sharers = np.unique(source * (nodes + 1) + destination, return_inverse=True, return_counts=True)
    forwarded = [port - FIRST_PORT for own in plan.forwards.values() for port in own if port >= FIRST_PORT]
    usable = np.delete(np.arange(FIRST_PORT, LIVE_PORT), forwarded)
    ports = len(usable)
    if sharers.max(initial=0) > ports:
        problem = f"one address would need ports for {sharers.max():,} pairs of client and backend"
        raise SettingError("topology.nat", f"{problem}, and has {ports:,}; spread the clients over more NATs")
    fair = 1 + (ports - sharers[group]) * need // np.bincount(group, need).astype(np.int64)[group]
    held = np.minimum(np.minimum(counts, _SPARE * need), fair)

    table = np.repeat(port_maps, held)
    row_group = np.repeat(group, held)
    order = np.argsort(row_group, kind="stable")
    sizes = np.bincount(row_group)
    place = np.arange(len(table)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    shifts = rng.integers(ports, size=len(sizes))
    table["port"][order] = rng.permutation(usable)[(place + shifts[row_group[order]]) % ports]
    rows = _take_turns(port_map, np.cumsum(held) - held, held, starts, free_at)
    return table["port"][rows], table[rewritten(plan, table["client"], table["server"])]


def _is_backend(plan: Plan) -> np.ndarray:
    return np.isin(np.arange(len(plan.names)), [host for b in plan.balancers.values() for host in b.backends])


@njit(cache=True, nogil=True)
def _most_at_once(
    port_map: np.ndarray, port_maps: int, starts: np.ndarray, ends: np.ndarray, by_end: np.ndarray
) -> np.ndarray:
    now, most, ended = np.zeros(port_maps, np.int64), np.zeros(port_maps, np.int64), 0
    for flow in range(len(port_map)):
        while ends[by_end[ended]] <= starts[flow]:
            now[port_map[by_end[ended]]] -= 1
            ended += 1
        now[port_map[flow]] += 1
        most[port_map[flow]] = max(most[port_map[flow]], now[port_map[flow]])
    return most


@njit(cache=True, nogil=True)
def _take_turns(
    port_map: np.ndarray, first: np.ndarray, held: np.ndarray, starts: np.ndarray, ends: np.ndarray
) -> np.ndarray:
    """Each flow takes its port map's next free port or, if those tried are all busy, the one free soonest."""
    rows, turn, busy = np.empty(len(port_map), np.int64), np.zeros(len(held), np.int64), np.zeros(held.sum())
    for flow, own in enumerate(port_map):
        best = first[own] + turn[own] % held[own]
        for step in range(min(held[own], 64)):
            row = first[own] + (turn[own] + step) % held[own]
            if busy[row] < busy[best]:
                best = row
            if busy[best] <= starts[flow]:
                break
        turn[own] = best - first[own] + 1
        rows[flow], busy[best] = best, ends[flow]
    return rows
