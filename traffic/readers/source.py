"""Opening users' files, and the limits on what they may hold."""

import gzip
import io
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from notation import InputError

MAX_FLOWS = 10_000_000
MAX_ADDRESSES = 1_000_000
MAX_PACKETS = 50_000_000  # kept for replay; a capture's flows alone have no such limit
MAX_LABEL_RULES = 1_000_000
MAX_PACKET_ATTACKS = 1_000  # different labels of packets
MAX_RECORD = 1 << 20  # bytes in a line or a frame
MAX_EXPANSION = 300  # of a gzipped log
MAX_PARQUET = 1 << 29  # bytes
NEAR, FAR = 0.8, 1.25  # times a limit: a guess between the two is checked by counting
LAST_TIME = 7_258_118_400  # Unix time of the year 2200
_USE_PART = "use a shorter time range, with `begin` and `end`"

PCAPNG = b"\n\r\r\n"
PCAP = {  # magic number: (big-endian, ticks a second)
    b"\xd4\xc3\xb2\xa1": (False, 10**6),
    b"\xa1\xb2\xc3\xd4": (True, 10**6),
    b"\x4d\x3c\xb2\xa1": (False, 10**9),
    b"\xa1\xb2\x3c\x4d": (True, 10**9),
}


@dataclass(frozen=True)
class Source:
    path: Path
    stream: io.BufferedReader | gzip.GzipFile  # the content, with gzip undone
    stored: io.BufferedReader
    size: int  # bytes as stored

    def scale(self, count: int) -> int:
        """How many the whole file holds, if it goes on as it began; 0 once there is no need to guess."""
        done = self.stored.tell()
        return count * self.size // done if 0 < done < self.size else 0


@contextmanager
def opened(path: Path) -> Iterator[Source]:
    path = Path(path)
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: this is a folder, pipe or device; name the files to read")
        with path.open("rb") as stored:
            zipped = stored.peek(2).startswith(b"\x1f\x8b")
            yield Source(path, gzip.GzipFile(fileobj=stored) if zipped else stored, stored, path.stat().st_size)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path}: the gzip data is damaged or cut ({error}); copy the file again") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; check the path and its permissions") from None


class TooLarge(InputError):
    """Input past a limit."""


def check_limit(path: Path, what: str, limit: int, count: int, expected: int = 0, fix: str = _USE_PART) -> None:
    """`expected` is a guess from the file's first part, which spares the wait when it is well over."""
    if count > limit or expected > FAR * limit:
        amount = "more than" if count > limit else f"about {expected:,} {what}, and the limit is"
        raise TooLarge(f"{path}: the input holds {amount} {limit:,} {what}; {fix}")


def are_captures(paths: Sequence[Path]) -> bool:
    """Whether the files are captures rather than flow logs."""
    if not paths:
        raise InputError("no file to read; name a flow log or a capture")
    kinds, seen = {}, set()
    for path in paths:
        with opened(path) as source:
            kinds[source.stream.read(4) in (PCAPNG, *PCAP)] = path
        if source.path.resolve() in seen:
            raise InputError(f"{path}: named twice, which would double its flows; name it once")
        seen.add(source.path.resolve())
    if len(kinds) > 1:
        raise InputError(f"{kinds[True]} is a capture and {kinds[False]} is not; give files of one format")
    return True in kinds
