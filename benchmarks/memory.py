"""The memory of processes that share pages, each page split between those that hold it."""

from contextlib import suppress
from pathlib import Path


def mebibytes(processes, field="Pss"):
    """`Pss_Anon` leaves out mapped files, whose share moves with whatever else on the machine maps them."""
    total = 0
    for process in processes:
        with suppress(OSError, IndexError):  # it has just ended
            total += int(Path(f"/proc/{process.pid}/smaps_rollup").read_text().split(f"{field}:")[1].split()[0])
    return total / 1024
