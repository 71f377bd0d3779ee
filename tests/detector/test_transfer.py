"""Messages of bytes: their datagrams, and the machine that moves them."""

import random
from collections import deque

from hypothesis import example, given
from hypothesis import strategies as st

from detector.gossip.keys import make_keyrings
from detector.gossip.transfer import Transfer
from detector.gossip.wire import FETCH, PIECE, Part, PartDatagram, Wire
from detector.interface import MOST_BYTES

KEY = make_keyrings([0] * 12)[0]


def carry(messages, loss=0.0, dies=None, seed=0):
    """Through real datagrams, a millisecond a hop. `dies` falls silent once it has sent its first pieces."""
    hosts, rng = range(len(messages)), random.Random(seed)
    machines = [Transfer(host, hosts, 8, 0.02) for host in hosts]
    wires, flying = [Wire(KEY, host, hosts, 0) for host in hosts], deque()

    def send(host, sends, now):
        for receiver, part in sends:
            data = wires[host].pack_part(receiver, 0, part)
            assert len(data) + 28 == part.size <= 1500
            if rng.random() >= loss and (host != dies or part.mask == 1):
                flying.append((now + 1, receiver, data))

    for now in range(2000):
        while flying and flying[0][0] <= now:
            _, host, data = flying.popleft()
            sender, _, part = wires[host].unpack(data)
            send(host, machines[host].receive(sender, part, now / 1000), now)
        for host, machine in enumerate(machines):
            if now == 3 * host:  # so that some first pieces come early
                send(host, machine.open(7, messages[host], now / 1000, 2.0), now)
            elif now / 1000 >= machine.due:
                send(host, machine.wake(now / 1000), now)
    return [machine.messages for machine in machines]


@example([0, 200, 201, 1626, 1627, MOST_BYTES], 0.1, 0)
@given(st.lists(st.integers(0, MOST_BYTES), min_size=1, max_size=4), st.sampled_from([0, 0.1]), st.integers(0, 99))
def test_messages_of_any_length_arrive_whole_despite_loss(lengths, loss, seed):
    messages = [random.Random(host).randbytes(length) for host, length in enumerate(lengths)]
    assert carry(messages, loss, seed=seed) == [dict(enumerate(messages))] * len(messages)


def test_a_peer_that_dies_in_mid_message_keeps_no_other_from_arriving():
    got = carry([bytes([host]) * 30_000 for host in range(4)], dies=1)
    assert [sorted(got[host]) for host in (0, 2, 3)] == [[0, 2, 3]] * 3


def test_forged_replayed_and_malformed_pieces_are_dropped():
    sender, receiver = Wire(KEY, 0, range(2), 0), Wire(KEY, 1, range(2), 0)
    piece = Part(PIECE, 5, 1, 3, b"abc")
    good = sender.pack_part(1, 2, piece)
    assert receiver.unpack(good) == PartDatagram(0, 2, piece)
    bad = [
        good,
        good[:20],
        good[:-1] + bytes([good[-1] ^ 1]),
        Wire(make_keyrings([0] * 12)[0], 0, range(2), 0).pack_part(1, 2, piece._replace(window=6)),
        Wire(KEY, 9, range(9, 11), 0).pack_part(1, 2, piece),
        *(sender.pack_part(1, 2, piece._replace(**wrong)) for wrong in ({"mask": 2}, {"length": 4}, {"kind": FETCH})),
    ]
    assert [receiver.unpack(data) for data in bad] == [None] * len(bad)
    assert receiver.rejected == {"replayed": 1, "truncated": 1, "forged": 2, "malformed": 4}
    restarted = Wire(KEY, 0, range(2), 0)
    assert receiver.unpack(restarted.pack_part(1, 2, piece._replace(window=6)))
