"""Writing pcap files. Their times are scenario seconds, so a run begins on 1 January 1970."""

import struct

import numpy as np

from notation import ETHERNET
from traffic import frames
from traffic.flows import OTHER_HEADERS, TCP, TCP_HEADERS

FILE_HEADER = struct.pack("<IHHiIII", 0xA1B23C4D, 2, 4, 0, 0, 65535, 1)  # nanoseconds, Ethernet
RECORD_HEADER = struct.Struct("<4I")  # seconds, nanoseconds, bytes kept, bytes in the frame


def header_bytes(proto: np.ndarray) -> np.ndarray:
    return np.where(proto == TCP, TCP_HEADERS, OTHER_HEADERS)


def records(packets: np.ndarray, mac_prefix: int, whole: bool = True) -> memoryview:
    """Of PACKETs, whose payload is zeros or, unless `whole`, is cut off."""
    length = packets["size"].astype(np.int64) + ETHERNET
    kept = length if whole else header_bytes(packets["proto"]) + ETHERNET
    seconds, nanoseconds = np.divmod(np.rint(packets["time"] * 1e9).astype(np.int64), 10**9)
    stamps = np.stack([seconds, nanoseconds, kept, length], axis=1).astype("<u4").view(np.uint8)
    from_mac, to_mac = (packets[end].astype(np.int64) | mac_prefix for end in ("src", "dst"))
    heads, sizes = np.hstack([stamps, frames.headers(packets, from_mac, to_mac)]), RECORD_HEADER.size + kept
    offsets = np.arange(heads.shape[1])
    inside, data = offsets < sizes[:, None], np.zeros(sizes.sum(), np.uint8)
    data[((np.cumsum(sizes) - sizes)[:, None] + offsets)[inside]] = heads[inside]
    return data.data
