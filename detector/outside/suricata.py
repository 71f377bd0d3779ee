"""Suricata's configuration, its rules with a `{count}` to calibrate, and its log of alerts."""

import calendar
import functools
import json
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from notation import InputError

SHIPPED_RULES = Path(__file__).with_suffix(".rules")
RULES_FILE = "suricata.rules"  # in its folder, and in a run's models/NAME
READY = b"Engine started"
_COUNT = "{count}"
_THRESHOLD = re.compile(
    r"\bthreshold:\s*type both,\s*track by_(dst|src),\s*count \{count\},\s*seconds ([1-9]\d*)\s*;", re.IGNORECASE
)
_NAMES = re.compile(r'\b(msg:\s*"(\\.|[^"\\])*"|(sid|rev):\s*\d+)\s*;\s*')
_ALERT = re.compile(
    rb"(\d\d/\d\d/\d{4}-\d\d:\d\d):(\d\d\.\d+) .*?\[\*\*\] \[\d+:(\d+):\d+\] (.*) \[\*\*\].* ([\d.]+):\d+ -> ([\d.]+):"
)


@dataclass(frozen=True)
class RateRule:
    """One with a `{count}`."""

    matches: str  # the rule without its threshold and its names, up to its closing bracket
    by_source: bool
    seconds: int


class Rules:
    def __init__(self, path: Path | None) -> None:
        self.shipped, path = path is None, path or SHIPPED_RULES
        try:
            content = path.read_bytes()
            text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        except UnicodeError:
            raise InputError(f"{path}: it is not UTF-8 text; save it as that") from None
        self._lines, self.rates = re.sub(r"\\[ \t]*\r?\n", "", text).splitlines(), []
        if not any(map(_is_rule, self._lines)):
            raise InputError(f"{path}: it holds no rule; write one on each line, in Suricata's syntax")
        for line in filter(_is_rate_rule, self._lines):
            if not (found := _THRESHOLD.search(line)) or line.count(_COUNT) > 1:
                form = "threshold:type both, track by_dst, count {count}, seconds 10;"
                raise InputError(f'{path}: "{line[:60]}...": {_COUNT} is calibrated only as in `{form}`, or by_src')
            matches = _NAMES.sub("", _THRESHOLD.sub("", line)).strip().removesuffix(")")
            self.rates.append(RateRule(" ".join(matches.split()), found[1].lower() == "src", int(found[2])))

    @property
    def text(self) -> str:
        return "\n".join(self._lines) + "\n"

    def matching(self) -> tuple[str, list[int]]:
        """Rules that alert on every packet that a rate rule would count, and the `sid` for each rate rule."""
        distinct = [*dict.fromkeys(rule.matches for rule in self.rates)]
        text = "".join(f"{matches} sid:{number};)\n" for number, matches in enumerate(distinct, 1))
        return text, [distinct.index(rule.matches) + 1 for rule in self.rates]

    def filled(self, counts: Sequence[int]) -> str:
        left = iter(counts)
        lines = [line.replace(_COUNT, str(next(left))) if _is_rate_rule(line) else line for line in self._lines]
        return "\n".join(lines) + "\n"


def _is_rule(line: str) -> bool:
    return bool(line.strip()) and not line.lstrip().startswith("#")


def _is_rate_rule(line: str) -> bool:
    return _is_rule(line) and _COUNT in line


def prepare(folder: Path, rules: str, address: str, capture: str = "") -> list[str]:
    """Write its files into an empty folder, and return its arguments. It prints its alerts.

    It watches eth0 through the `capture` filter or, without one, reads a pcap from its standard input. It has no
    socket for commands, and it never looks for updates.
    """
    groups = ["HTTP", "SMTP", "SQL", "DNS", "TELNET", "DC"]
    addresses = {"HOME_NET": f"[{address}]", "EXTERNAL_NET": "!$HOME_NET"}
    settings = {
        "vars": {
            "address-groups": addresses | {f"{group}_SERVERS": "$HOME_NET" for group in groups},
            "port-groups": {"HTTP_PORTS": "80", "SSH_PORTS": "22", "FTP_PORTS": "21"},
        },
        "default-log-dir": str(folder),
        "outputs": [{"fast": {"enabled": True, "filename": "/dev/stdout", "append": True}}],
        "logging": {"default-log-level": "notice", "outputs": [{"console": {"enabled": True}}]},
        **dict.fromkeys(("classification-file", "reference-config-file", "threshold-file"), "/dev/null"),
        "runmode": "single",
        "stats": {"enabled": False},
        "unix-command": {"enabled": False},
        "capture": {"disable-offloading": False},
        "af-packet": [
            {
                "interface": "eth0",
                "cluster-id": 1,
                "cluster-type": "cluster_flow",
                "disable-promisc": True,
                "defrag": True,
            }
            | {"use-mmap": True, "tpacket-v3": False, "ring-size": 4096, "bpf-filter": capture}
        ],
        "app-layer": {"protocols": {name: {"enabled": True} for name in ("http", "tls", "dns", "ssh")}},
    }
    (folder / "suricata.yaml").write_text(f"%YAML 1.1\n---\n{json.dumps(settings, indent=1)}\n")
    (folder / RULES_FILE).write_text(rules, "utf-8")
    files = ["-c", str(folder / "suricata.yaml"), "-S", str(folder / RULES_FILE)]
    return [*files, "-k", "none", "--init-errors-fatal", *(["--af-packet=eth0"] if capture else ["-r", "/dev/stdin"])]


class Logged(NamedTuple):
    time: float  # Unix, of the packet
    sid: int
    message: bytes
    source: bytes
    destination: bytes


def read_log(lines: Iterable[bytes]) -> Iterator[Logged]:
    """The alerts among what it printed, when its time zone was UTC."""
    for line in lines:
        if found := _ALERT.match(line):
            yield Logged(_minute(found[1]) + float(found[2]), int(found[3]), found[4], found[5], found[6])


@functools.lru_cache(1)
def _minute(text: bytes) -> int:
    return calendar.timegm(time.strptime(text.decode(), "%m/%d/%Y-%H:%M"))


def dropped(output: bytes) -> tuple[int, int]:
    """How many packets its capture got and how many it lost, from what it printed as it stopped."""
    found = re.findall(rb"packets: (\d+), drops: (\d+)", output)
    return (int(found[-1][0]), int(found[-1][1])) if found else (0, 0)


def packets_read(output: bytes) -> int:
    """From a pcap. It stops at a damaged packet, and still ends with status 0."""
    found = re.search(rb"read \d+ files?, (\d+) packets", output)
    return int(found[1]) if found else 0
