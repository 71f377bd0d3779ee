"""What a study hands to a paper: tables as CSV and LaTeX, and figures as PDF.

Text is only ever text: no spreadsheet runs it as a formula, and neither LaTeX nor Matplotlib as markup.
"""

import csv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

Cell = str | float | None

_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"[": "{[}", "*": "{*}"}  # at the start of a row, these would be options of the line break
    | dict.fromkeys(range(32), " ")
)


def write_table(out: Path, name: str, caption: str, rows: Sequence[Mapping[str, Cell]]) -> None:
    """Write NAME.csv at full precision and NAME.tex to four figures. None, or a missing key, is blank."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    cells: list[Sequence[Cell]] = [columns, *([row.get(column) for column in columns] for row in rows)]
    with (out / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(map(_csv, row) for row in cells)
    align = "".join("l" if any(isinstance(row.get(c), str) for row in rows) else "r" for c in columns)
    head, *body = (" & ".join(map(_latex, row)) + r" \\" for row in cells)
    lines = [r"\begin{table}", r"\centering", rf"\caption{{{_latex(caption)}}}"]
    lines += [r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{% needs graphicx"]
    lines += [rf"\begin{{tabular}}{{{align}}}", r"\hline", head, r"\hline", *body, r"\hline"]
    lines += [r"\end{tabular}}", r"\end{table}", ""]
    (out / f"{name}.tex").write_text("\n".join(lines), encoding="utf-8")


def _csv(cell: Cell) -> Cell:
    formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if formula else cell


def _latex(cell: Cell) -> str:
    if isinstance(cell, str):
        return cell.translate(_LATEX)
    if cell is None:
        return "--"
    return f"{cell:.4g}" if isinstance(cell, float) and abs(cell) < 1e3 else f"{cell:,.0f}"


@dataclass(frozen=True)
class Panel:
    x_label: str
    y_label: str
    lines: Mapping[str, tuple[Sequence[float], Sequence[float]]]
    """The x and the y values of each named line."""
    levels: Mapping[str, float] = field(default_factory=dict)
    """Named horizontal lines, such as a published value."""
    log_x: bool = False


def write_figure(out: Path, name: str, title: str, panels: Sequence[Panel]) -> None:
    """Write NAME.pdf and NAME.svg, with its panels two abreast."""
    across, down = min(len(panels), 2), (len(panels) + 1) // 2
    # Publishers refuse the default Type 3 fonts.
    with rc_context({"pdf.fonttype": 42, "font.size": 9}):
        figure = Figure(figsize=(4.5 * across, 3 * down + 0.5), layout="constrained")
        figure.suptitle(_plain(title), wrap=True)
        for place, panel in enumerate(panels, 1):
            axes = figure.add_subplot(down, across, place, xscale="log" if panel.log_x else "linear")
            axes.set(xlabel=_plain(panel.x_label), ylabel=_plain(panel.y_label))
            drawn = [axes.plot(x, y, marker=".")[0] for x, y in panel.lines.values()]
            drawn += [
                axes.axhline(level, color=f"C{colour}", linestyle=":")
                for colour, level in enumerate(panel.levels.values(), len(drawn))
            ]
            axes.legend(drawn, [_plain(label) for label in (*panel.lines, *panel.levels)], fontsize=7)
            if not panel.log_x:
                axes.locator_params("x", integer=True)
            axes.grid(alpha=0.3)
        figure.savefig(out / f"{name}.pdf", metadata={"CreationDate": None})
        figure.savefig(out / f"{name}.svg", metadata={"Date": None})  # for the report


def _plain(text: str) -> str:
    return text.replace("$", r"\$")
