"""Sending frames on schedule, many to a system call."""

import numpy as np
from numba import njit, types

from notation import ETHERNET
from notation.clock import REALTIME, now_ns
from traffic.frames import HEADER_BYTES

_TICK_NS = 200_000  # the shortest sleep: packets due closer together than this leave together
_BATCH = 256
_ZEROS = np.zeros(2048, np.uint8)

_word = types.intp
_sendmmsg = types.ExternalFunction("sendmmsg", types.intc(types.intc, _word, types.intc, types.intc))
_nanosleep = types.ExternalFunction("nanosleep", types.intc(_word, _word))


def send(headers: np.ndarray, sizes: np.ndarray, sockets: np.ndarray, due_ns: np.ndarray) -> np.ndarray:
    """Put each frame on its packet socket once it is due, in Unix nanoseconds.

    Returns how many nanoseconds late each one left, or -1 where the kernel refused it.
    """
    return _send(headers, sizes.astype(np.int64) + ETHERNET, sockets.astype(np.int32), due_ns, _ZEROS)


@njit(cache=True, nogil=True)
def _send(
    headers: np.ndarray, lengths: np.ndarray, sockets: np.ndarray, due: np.ndarray, zeros: np.ndarray
) -> np.ndarray:
    late, clock = np.empty(len(due), np.int64), np.zeros(2, np.int64)
    pieces = np.zeros((_BATCH, 4), np.int64)  # two struct iovec: the header, then the filler
    messages = np.zeros((_BATCH, 8), np.int64)  # struct mmsghdr on a 64-bit machine
    for slot in range(_BATCH):
        pieces[slot, 2] = zeros.ctypes.data
        messages[slot, 2], messages[slot, 3] = pieces[slot].ctypes.data, 2
    row, now = 0, now_ns(REALTIME, clock)
    while row < len(due):
        if due[row] > now:
            clock[0], clock[1] = divmod(max(due[row] - now, _TICK_NS), 1_000_000_000)
            _nanosleep(clock.ctypes.data, 0)
            now = now_ns(REALTIME, clock)
            continue
        count = 0
        while count < min(_BATCH, len(due) - row):
            frame = row + count
            if sockets[frame] != sockets[row] or due[frame] > now:
                break
            pieces[count, 0] = np.int64(headers.ctypes.data) + frame * HEADER_BYTES
            pieces[count, 1] = min(lengths[frame], HEADER_BYTES)
            pieces[count, 3] = lengths[frame] - pieces[count, 1]
            count += 1
        sent = _sendmmsg(sockets[row], messages.ctypes.data, count, 0)
        now = now_ns(REALTIME, clock)
        for frame in range(row, row + max(sent, 1)):
            late[frame] = now - due[frame] if sent > 0 else -1
        row += max(sent, 1)
    return late
