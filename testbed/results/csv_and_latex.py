"""Tables for a paper, as CSV and LaTeX. Text is only ever text: it is never run as a formula, or read as markup."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Cell = str | float | None
Cells = Sequence[Sequence[str]]  # a table as it is shown: its headings, and then its rows

_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"[": "{[}", "*": "{*}"}  # at the start of a row, these would be options of the line break
    | dict.fromkeys(range(32), " ")
)


def as_cells(rows: Sequence[Row]) -> list[list[Any]]:
    """A row of headings, which are the keys of all the rows, and then each row's values."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    return [columns, *([row.get(column) for column in columns] for row in rows)]


def write_table(out: Path, name: str, caption: str, rows: Sequence[Row]) -> None:
    """Write NAME.csv at full precision and NAME.tex to four figures. None, or a missing key, is blank."""
    cells = as_cells(rows)
    with (out / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(map(_csv, row) for row in cells)
    align = "".join("l" if any(isinstance(row.get(c), str) for row in rows) else "r" for c in cells[0])
    head, *body = (" & ".join(map(_latex, row)) + r" \\" for row in cells)
    lines = [r"\begin{table}", r"\centering", rf"\caption{{{_latex(caption)}}}"]
    lines += [r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{% needs graphicx"]
    lines += [rf"\begin{{tabular}}{{{align}}}", r"\hline", head, r"\hline", *body, r"\hline"]
    lines += [r"\end{tabular}}", r"\end{table}", ""]
    (out / f"{name}.tex").write_text("\n".join(lines), encoding="utf-8")


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested maps under dotted keys, and an interval as its two ends. Other lists are left out."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if key.endswith("_interval"):
            flat |= dict(zip((f"{prefix}{key}_low", f"{prefix}{key}_high"), value or (None, None), strict=True))
        elif isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        elif not isinstance(value, list):
            flat[prefix + key] = value
    return flat


def _csv(cell: Cell) -> Cell:
    formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if formula else cell


def _latex(cell: Cell) -> str:
    if isinstance(cell, str):
        return cell.translate(_LATEX)
    if cell is None:
        return "--"
    return f"{cell:.4g}" if isinstance(cell, float) and abs(cell) < 1e3 else f"{cell:,.0f}"
