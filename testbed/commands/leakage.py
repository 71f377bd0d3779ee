"""Whether one column of a flow log gives its labels away."""

import numpy as np
import polars as pl

from traffic.flows import BENIGN

LEAKING = 0.95  # balanced accuracy from one field alone
_SAMPLE, _FEWEST = 10_000, 10  # flows of each class that the check uses at most, and needs at least
_RANGES = 32  # into which a numeric field is cut


class Sample:
    """A uniform sample of each class's rows with all their columns, and what one column alone reveals."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        # For benign flows, then attacks: the rows that drew the lowest random numbers, and those numbers.
        self._rows = [pl.DataFrame(), pl.DataFrame()]
        self._draws = [np.empty(0), np.empty(0)]

    def add(self, cells: pl.DataFrame, attack: np.ndarray) -> None:
        for kind, members in enumerate((attack == BENIGN, attack > BENIGN)):
            draws = np.append(self._draws[kind], self._random.random(members.sum()))
            rows = pl.concat([self._rows[kind], cells.filter(pl.Series(members))], how="diagonal")
            lowest = np.argsort(draws)[:_SAMPLE]
            self._rows[kind], self._draws[kind] = rows[lowest], draws[lowest]

    def leaks(self) -> list[str]:
        benign, attacks = map(len, self._rows)
        if min(benign, attacks) < _FEWEST:
            return []
        rows, attack = pl.concat(self._rows, how="diagonal"), np.arange(benign + attacks) >= benign
        scores = {column.name: _accuracy(column, attack) for column in rows}
        telling = sorted((-score, name.partition("\0")[0]) for name, score in scores.items() if score >= LEAKING)
        if not telling:
            return []
        named = ", ".join(f"{name or 'an unnamed column'} ({-score:.1%})" for score, name in telling[:5])
        more = f" and {len(telling) - 5} more" if len(telling) > 5 else ""
        return [
            f"One field alone gives the labels away: {named}{more}, by balanced accuracy on held-out flows. "
            "A detector that sees such a field can score well without learning anything about attacks."
        ]


def _accuracy(column: pl.Series, attack: np.ndarray) -> float:
    """Learn which values mean an attack from every other row, and try that on the rest."""
    text = column.fill_null("").str.strip_chars()
    readings = [text.rank("dense").to_numpy().astype(int)]
    numbers = text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False).to_numpy()
    if len(known := numbers[np.isfinite(numbers)]):
        edges = np.quantile(known, np.linspace(0, 1, _RANGES + 1)[1:-1], method="lower")
        readings.append(np.searchsorted(edges, numbers))
    learn, best = np.arange(len(attack)) % 2 == 0, 0.0
    for values in readings:
        benign_share, attack_share = (
            np.bincount(values[rows], minlength=values.max() + 1) / rows.sum()
            for rows in (learn & ~attack, learn & attack)
        )
        alarm = (attack_share > benign_share)[values]
        best = max(best, (alarm[~learn & attack].mean() + 1 - alarm[~learn & ~attack].mean()) / 2)
    return float(best)
