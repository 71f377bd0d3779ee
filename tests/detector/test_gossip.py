import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from detector.gossip import wire
from detector.gossip.keys import make_keyrings
from detector.gossip.routes import SHARE, WANT, places, rounds
from detector.gossip.wire import Wire

KEY, VALUES = make_keyrings([0] * 12)[0], np.array([[1, 2], [3, 4]], np.float32)


def ends():
    return Wire(KEY, 0, range(3), 2), Wire(KEY, 1, range(3), 2)


def test_a_datagram_arrives_as_it_was_sent():
    sender, receiver = ends()
    data = sender.pack(1, SHARE, 5, 0b101, VALUES.tobytes())
    got = receiver.unpack(data)
    assert (got.sender, got.kind, got.window, got.content, got.values.tolist()) == (0, SHARE, 5, 0b101, VALUES.tolist())
    assert len(data) + 28 == wire.size(SHARE, 0b101, 2)


@given(st.data())
def test_any_changed_bit_or_cut_is_dropped_and_counted(data):
    sender, receiver = ends()
    sound = sender.pack(1, SHARE, 5, 0b101, VALUES.tobytes())
    changed = bytearray(sound)
    changed[data.draw(st.integers(0, len(sound) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert receiver.unpack(bytes(changed)) is None
    assert receiver.unpack(sound[: data.draw(st.integers(0, len(sound) - 1))]) is None
    assert receiver.rejected["forged"] + receiver.rejected["truncated"] == 2
    assert receiver.unpack(sound)


def test_forged_replayed_and_poisoned_datagrams_are_dropped_and_counted():
    sender, receiver = ends()
    sound = sender.pack(1, WANT, 5, 1)
    assert receiver.unpack(sound)
    bad = [
        Wire(make_keyrings([0] * 12)[0], 0, range(3), 2).pack(1, WANT, 6, 1),
        sound,
        sender.pack(2, WANT, 5, 1),  # meant for someone else
        sound[:20],
        sender.pack(1, SHARE, 5, 0b11, (VALUES * np.nan).tobytes()),
        sender.pack(1, SHARE, 5, 0b111, VALUES.tobytes()),
        sender.pack(1, WANT, 5, 0b1000),
    ]
    assert [receiver.unpack(data) for data in bad] == [None] * 7
    assert receiver.rejected == {"forged": 1, "replayed": 2, "truncated": 1, "not_finite": 1, "malformed": 2}


@pytest.mark.parametrize("width", [1, 8, 37, wire.MOST_FLOATS])
def test_a_full_datagram_fits_the_mtu(width):
    assert 1500 - 4 * width < wire.size(SHARE, (1 << wire.capacity(width)) - 1, width) <= 1500


def copies_delivered(size, fanout, down):
    """How many times each host gets host 0's message."""
    copies = [1] + [0] * (size - 1)
    for number in range(len(rounds(0, size, fanout))):
        for host in [host for host in range(size) if copies[host] and not down >> host & 1]:
            for peer, origins in rounds(host, size, fanout, down)[number].items():
                copies[peer] += origins & 1
    return copies


@given(st.integers(1, 253), st.integers(1, 5))
def test_each_message_reaches_each_peer_once_within_the_fanout(size, fanout):
    assert copies_delivered(size, fanout, 0) == [1] * size
    assert all(len(sends) <= fanout for sends in rounds(0, size, fanout))


@given(st.integers(2, 70), st.integers(1, 4), st.integers(0, 2**70))
def test_dead_peers_are_routed_around(size, fanout, dead):
    down = dead & (1 << size) - 2
    copies = copies_delivered(size, fanout, down)
    assert all(copies[host] for host in places(~down & (1 << size) - 1))


def test_no_earlier_datagram_can_be_replayed_and_each_sender_has_its_own_count():
    sender, receiver = ends()
    early, late = sender.pack(1, WANT, 5, 1), sender.pack(1, WANT, 6, 1)
    assert receiver.unpack(early) and receiver.unpack(late) and not receiver.unpack(early)
    assert receiver.unpack(Wire(KEY, 2, range(3), 2).pack(1, WANT, 5, 1))
    restarted, _ = ends()
    assert receiver.unpack(restarted.pack(1, WANT, 7, 1))


def test_the_key_does_not_admit_outsiders_unknown_kinds_or_infinities():
    sender, receiver = ends()
    bad = [
        Wire(KEY, 9, range(9, 12), 2).pack(1, SHARE, 5, 0b11, VALUES.tobytes()),
        sender.pack(1, 99, 5, 1),
        sender.pack(1, SHARE, 5, 0b11, (VALUES * np.inf).tobytes()),
    ]
    assert [receiver.unpack(data) for data in bad] == [None] * 3


def test_a_datagram_shows_nothing_of_its_values_even_when_they_repeat():
    sender, _ = ends()
    first, second = (sender.pack(1, SHARE, 5, 0b101, VALUES.tobytes())[12:] for _ in range(2))
    assert not any(value.tobytes() in first for value in VALUES.ravel())
    assert sum(one == other for one, other in zip(first, second, strict=True)) < 10
