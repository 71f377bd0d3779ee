"""Link delay, jitter, loss and rate for kernels without netem: one process copies frames between taps."""

import ctypes
import fcntl
import heapq
import mmap
import os
import platform
import select
import struct
from collections.abc import Sequence

import numpy as np
from numba import njit, types

from notation.clock import MONOTONIC, now_ns
from topology.links import FULL, cross

_TUNSETIFF, _TUNSETPERSIST, _IFF_TAP, _IFF_NO_PI = 0x400454CA, 0x400454CB, 0x0002, 0x1000
_SLOTS, _SLOT_BYTES = 1 << 17, 1536  # frames in flight; memory is touched only as it is used
_BURST = 32  # frames read from one tap before the others get a turn
_LATE_S = 0.005
_RECENT, _RECENT_S = 4093, 0.0005  # the table of frames that have just left a link: its places, and for how long

# `late_s` sums how much later than due the frames left; `late` counts those over _LATE_S.
COUNTERS = np.dtype([(name, "f8") for name in ("frames", "lost", "full", "overflow", "late", "late_s")])

_word = types.intp
_read = types.ExternalFunction("read", _word(types.intc, _word, _word))
_write = types.ExternalFunction("write", _word(types.intc, _word, _word))
_ppoll = types.ExternalFunction("ppoll", types.intc(_word, _word, _word, _word))
_epoll_wait = types.ExternalFunction("epoll_wait", types.intc(types.intc, _word, types.intc, types.intc))


def open_tap(name: str) -> int:
    """A new tap in this thread's namespace."""
    tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TAP | _IFF_NO_PI))
    fcntl.ioctl(tap, _TUNSETPERSIST, 1)  # else closing each one waits for the kernel; namespaces go in bulk
    return tap


def request_real_time(priority: int) -> bool:
    """Ask for real-time scheduling, without which a busy machine adds its own delay. False if refused."""
    try:
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(priority))
    except PermissionError:
        return False
    return True


class Relay:
    """`taps[2 * i]` and `taps[2 * i + 1]` are the ends of `links[i]`, and upstream leads from the first to the second.
    `links` may be rewritten at any time.

    Each link makes a frame a little late. With `catch_up`, a frame that comes straight back for its next link counts as
    having arrived when it was due, so that this does not add up over a long path.
    """

    def __init__(self, taps: Sequence[int], links: np.ndarray, seed: int, catch_up: bool = False) -> None:
        self.links = np.frombuffer(mmap.mmap(-1, links.nbytes), links.dtype).reshape(links.shape)
        self.links[:] = links
        self.counters = np.frombuffer(mmap.mmap(-1, COUNTERS.itemsize), COUNTERS)
        ends = np.array(taps, np.int32)
        stride = 3 if platform.machine() == "x86_64" else 4  # struct epoll_event is packed only there
        arguments = (ends, self.links.ravel(), self.counters, stride, seed, catch_up)
        _relay(-1, *arguments)  # compile before the fork, so that the first frame does not wait
        self.pid = os.fork()
        if self.pid == 0:
            try:
                request_real_time(20)
                ctypes.CDLL(None).prctl(29, 1)  # PR_SET_TIMERSLACK of 1 ns, for when real time was refused
                with select.epoll() as poll:
                    for tap in taps:
                        poll.register(tap, select.EPOLLIN)
                    _relay(poll.fileno(), *arguments)
            finally:
                os._exit(1)
        for tap in taps:
            os.close(tap)


@njit(cache=True)
def _now(clock: np.ndarray) -> float:
    return now_ns(MONOTONIC, clock) * 1e-9


@njit(cache=True)
def _mark(frame: np.ndarray, size: int) -> int:
    """A hash of what routers and NATs leave as it is: the size, the IP identification, the source port and the four
    bytes that are TCP's acknowledgement or UDP's first data."""
    mark = size
    for place in (18, 19, 34, 35, 42, 43, 44, 45):
        mark = 257 * mark % ((1 << 53) - 111) + (frame[place] if place < size else 0)
    return mark


@njit(cache=True)
def _relay(
    poll: int, taps: np.ndarray, links: np.ndarray, shared: np.ndarray, stride: int, seed: int, catch_up: bool
) -> None:
    """Runs until the seal closes; given no descriptor to poll, it only gets compiled."""
    np.random.seed(seed)
    counters = shared[0]
    direction_of = np.zeros(taps.max() + 1, np.int64)
    direction_of[taps] = np.arange(len(taps))
    frames, free = np.empty((_SLOTS, _SLOT_BYTES), np.uint8), list(range(_SLOTS - 1, -1, -1))
    busy = np.zeros(len(taps))
    behind = np.zeros(len(taps))  # since when a tap has had frames left unread
    marks, due_at, left_at = np.zeros(_RECENT, np.int64), np.zeros(_RECENT), np.zeros(_RECENT)  # of recent frames
    ready, clock = np.zeros((len(taps), stride), np.int32), np.zeros(2, np.int64)
    waiting, one = np.array([poll, 1], np.int32), np.array([0, 1], np.int32)  # struct pollfd for POLLIN, little-endian
    held: list = [(0.0, 0, 0, 0, 0.0) for _ in range(0)]  # due, slot, size, tap, time lost before it was read
    while poll >= 0:
        for event in range(_epoll_wait(poll, ready.ctypes.data, len(taps), 0)):
            direction = direction_of[ready[event, stride - 2]]
            since = behind[direction] or _now(clock)
            behind[direction] = 0.0
            for _ in range(_BURST):
                slot = free[-1]
                size = _read(taps[direction], frames[slot].ctypes.data, _SLOT_BYTES)
                if size <= 0:
                    break
                arrived = now = _now(clock)
                if catch_up:
                    mark = _mark(frames[slot], size)
                    if marks[mark % _RECENT] == mark and now - left_at[mark % _RECENT] < _RECENT_S:
                        arrived, marks[mark % _RECENT] = due_at[mark % _RECENT], 0
                due = cross(links[direction], busy[direction], arrived, size, np.random.random(), np.random.random())
                if due == FULL:
                    counters.full += 1
                elif due < 0:
                    counters.lost += 1
                elif len(free) == 1:
                    counters.overflow += 1
                else:
                    busy[direction] = due
                    heapq.heappush(held, (due, free.pop(), size, np.int64(taps[direction ^ 1]), now - since))
            else:
                one[0], clock[0], clock[1] = taps[direction], 0, 0
                if _ppoll(one.ctypes.data, 1, clock.ctypes.data, 0) > 0:  # the burst may have been all that there was
                    behind[direction] = since
        now = _now(clock)
        for _ in range(_BURST * 8):
            if len(held) == 0 or held[0][0] > now:
                break
            due, slot, size, tap, unread = heapq.heappop(held)
            _write(tap, frames[slot].ctypes.data, size)
            if catch_up:
                mark = _mark(frames[slot], size)
                marks[mark % _RECENT], due_at[mark % _RECENT], left_at[mark % _RECENT] = mark, due, now
            free.append(slot)
            counters.frames += 1
            counters.late_s += now - due + unread
            counters.late += now - due + unread > _LATE_S
            now = _now(clock)
        wait = min(held[0][0] - now, 0.5) if len(held) else 0.5
        if wait > 0:
            clock[0], clock[1] = 0, int(wait * 1e9)
            _ppoll(waiting.ctypes.data, 1, clock.ctypes.data, 0)
