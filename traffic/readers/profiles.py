"""Tables of times and counts, which say how a rate rose and fell."""

from pathlib import Path

import numpy as np

from notation import InputError
from traffic.readers.logs.cells import Cells
from traffic.readers.logs.formats import PROFILE
from traffic.readers.logs.rows import blocks


def read_profile(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Unix times in order, and the count at each."""
    times, counts = [np.zeros(0)], [np.zeros(0)]
    for block in blocks(path, PROFILE, every_column=False):
        if lost := +block.skipped:
            raise InputError(f"{path}: a line has too few cells ({next(iter(lost))}); give each a time and a count")
        cells = Cells(block, block.skipped)
        cells.skip({"": cells.blank()})
        cells.check_thousands("count")
        times.append(cells.times("start", cells.date_spelling("start")))
        counts.append(cells.numbers("count"))
        cells.check("start", np.isnan(times[-1]), "not a time; fill it in, or remove the line")
        cells.check("count", ~(counts[-1] >= 0), "not a count; write a number from 0 up")
    distinct, first = np.unique(np.concatenate(times), return_index=True)
    if len(distinct) < max(sum(map(len, times)), 2):
        raise InputError(f"{path}: a profile needs two or more lines, each with a time of its own; merge or add some")
    return distinct, np.concatenate(counts)[first]
