"""Numbering the hosts of a flow log."""

import ipaddress
import re
import socket

import numpy as np

from traffic.readers.logs.formats import keyword

_INVENTED = ipaddress.ip_network("240.0.0.0/4")  # reserved, so that no real host has such an address
_SHOWN = 3  # names in the note


def host(text: str, integers: bool = False, names: bool = False) -> bytes | str | None:
    """A packed address, which with `integers` may be written as one; or with `names`, a name."""
    try:
        if integers and keyword(text).isdecimal():
            return int(keyword(text)).to_bytes(4)
        return socket.inet_pton(socket.AF_INET6 if ":" in text else socket.AF_INET, text)
    except (OSError, ValueError, OverflowError):
        is_name = names and re.fullmatch(r"[^\s:]+", text) and not re.fullmatch(r"[\d.]+", text)
        return text.lower() if is_name else None


class Hosts:
    """Those of the rows that are kept, numbered as they are met."""

    def __init__(self) -> None:
        self.numbers: dict[bytes | str, int] = {}

    def number(self, hosts: list[bytes | str], places: np.ndarray) -> np.ndarray:
        """The numbers of the hosts at those places in the list."""
        used, numbers = np.flatnonzero(np.bincount(places)), np.zeros(len(hosts), np.int32)
        numbers[used] = [self.numbers.setdefault(hosts[place], len(self.numbers)) for place in used.tolist()]
        return numbers[places]

    def addresses(self) -> tuple[list[bytes], list[str]]:
        """Packed, with one invented for each name; and a note on those."""
        free = (address for address in _INVENTED.hosts() if address.packed not in self.numbers)
        invented = {name: next(free) for name in self.numbers if isinstance(name, str)}
        addresses = [invented[one].packed if isinstance(one, str) else one for one in self.numbers]
        if not invented:
            return addresses or [bytes(4)], []  # flows without addresses all name host 0
        shown = ", ".join(f"{name[:40]} is {invented[name]}" for name in list(invented)[:_SHOWN])
        more = f", and so on for {len(invented):,} names" if len(invented) > _SHOWN else ""
        return addresses, [f"Hosts that have only a name are given an address: {shown}{more}."]
