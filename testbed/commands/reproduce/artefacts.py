"""What a reproduction hands over: its metrics, tables and figures as files, and tables on the terminal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Column, Table

from testbed.results.tables import write_table
from testbed.system.output_folder import write_json

Row = dict[str, Any]


def write_results(out: Path, metrics: Row, tables: Mapping[str, tuple[str, Sequence[Row]]]) -> None:
    """`tables` has each one's caption and rows. Every one says whether it comes from a sample."""
    write_json(out / "metrics.json", metrics)
    for name, (caption, rows) in tables.items():
        write_table(out, name, f"{caption}. {metrics['data_note']}", [row | {"data": metrics["data"]} for row in rows])


def terminal() -> Console:
    return Console(width=80, markup=False, highlight=False, emoji=False)


def shown(title: str, rows: Sequence[Row], columns: Mapping[str, str], digits: int = 3) -> Table:
    """`columns` maps a row's keys to their headings."""

    def cell(value: str | float | None) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        return f"{value:,}" if isinstance(value, int) else f"{value:.{digits}f}"

    heads = [Column(head, justify="right" if place else "left") for place, head in enumerate(columns.values())]
    table = Table(*heads, title=title, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*(cell(row.get(key)) for key in columns))
    return table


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
