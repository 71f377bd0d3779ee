"""Packets become Ethernet frames. Scapy defines each protocol's template; NumPy patches it in bulk."""

import numpy as np
from scapy.layers import inet
from scapy.layers.l2 import Ether

from traffic.flows import ICMP, OTHER, REPLY_TOS, TCP, UDP

HEADER_BYTES = 54  # Ethernet, IP and TCP; shorter headers are followed by the zeros of their payload


def _templates() -> np.ndarray:
    base = Ether(src="00:00:00:00:00:00", dst="00:00:00:00:00:00")
    base /= inet.IP(src="0.0.0.0", dst="0.0.0.0", id=0, flags="DF", ttl=64, chksum=0)
    layers = {
        TCP: base / inet.TCP(window=64240, chksum=0),
        UDP: base / inet.UDP(chksum=0),
        ICMP: base / inet.ICMP(chksum=0),
        OTHER: base.copy(),
    }
    layers[OTHER].proto = OTHER
    table = np.zeros((256, HEADER_BYTES), np.uint8)
    for proto, layer in layers.items():
        table[proto, : len(layer)] = list(bytes(layer))
    return table.view(">u2").astype(np.uint16)


_TEMPLATES = _templates()
# Places of the fields, in 16-bit words.
_TO, _FROM, _IP, _LENGTH, _ID, _IP_SUM, _SRC, _DST, _L4 = 0, 3, 7, 8, 9, 12, 13, 15, 17
_SUM_PLACE = {TCP: _L4 + 8, UDP: _L4 + 3, ICMP: _L4 + 1}


def headers(packets: np.ndarray, from_mac: np.ndarray, to_mac: np.ndarray, tos: np.ndarray | int = 0) -> np.ndarray:
    """(packets, HEADER_BYTES) bytes. A frame is the first `size + ETHERNET` bytes of its row and then zeros.

    `tos` marks those that are no `reply`.
    """
    proto, size = packets["proto"], packets["size"]
    words = np.ascontiguousarray(_TEMPLATES[proto].T)  # (word, packet)

    def put(place: int, values: np.ndarray, width: int, where: np.ndarray | bool = True) -> None:
        for word in range(width):
            np.copyto(words[place + word], values >> 16 * (width - 1 - word), "unsafe", where)

    tcp, udp, icmp = proto == TCP, proto == UDP, proto == ICMP
    put(_TO, to_mac, 3)
    put(_FROM, from_mac, 3)
    put(_IP, words[_IP] | np.where(packets["reply"], REPLY_TOS, tos), 1)
    put(_LENGTH, size, 1)
    put(_ID, packets["ack"], 1, ~tcp)
    put(_SRC, packets["src"], 2)
    put(_DST, packets["dst"], 2)
    put(_L4, packets["sport"], 1, ~icmp)
    put(_L4 + 1, packets["dport"], 1, ~icmp)
    put(_L4 + 2, packets["seq"], 2, tcp)
    put(_L4 + 4, packets["ack"], 2, tcp)
    put(_L4 + 6, words[_L4 + 6] & 0xFF00 | packets["flags"], 1, tcp)
    put(_L4 + 2, size - 20, 1, udp)
    put(_L4, np.zeros(1, np.uint16), 1, icmp & (packets["sport"] == 0))  # an echo reply
    put(_L4 + 2, packets["sport"] | packets["dport"], 1, icmp)
    put(_L4 + 3, packets["ack"], 1, icmp)

    words[_IP_SUM] = _checksum(words[_IP:_L4].sum(axis=0, dtype=np.uint32))
    pseudo = words[_SRC:_L4].sum(axis=0, dtype=np.uint32) + proto + (size - 20)
    checksum = _checksum(words[_L4:].sum(axis=0, dtype=np.uint32) + pseudo * ~icmp)
    checksum[udp & (checksum == 0)] = 0xFFFF  # in UDP, zero means that there is none
    for number, place in _SUM_PLACE.items():
        put(place, checksum, 1, proto == number)
    return words.T.astype(">u2", order="C").view(np.uint8)


def _checksum(total: np.ndarray) -> np.ndarray:
    total = (total & 0xFFFF) + (total >> 16)
    return ~(total + (total >> 16)) & 0xFFFF
