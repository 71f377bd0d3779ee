"""A page as a list of blocks, which page.html escapes and lays out; and the look of its figures."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from testbed.results.csv_and_latex import Cells, Row, as_cells, flatten, write_table

WIDTH = 10.0  # inches, of every figure
BLUE, RED, AMBER, GREY, INK = "#1f66ad", "#c62f2f", "#fbdca7", "#aab2bb", "#222b35"
STYLE: Any = {
    "text.parse_math": False,  # a user's `$` is a dollar sign
    "text.usetex": False,
    "pdf.fonttype": 42,  # publishers refuse the default Type 3 fonts
    "svg.fonttype": "none",
    "svg.hashsalt": "testbed",  # the same folder gives the same page
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e6e9ed",
    "legend.frameon": False,
}
MOST_ROWS = 300  # shown of one table; its CSV has them all


@dataclass
class Page:
    folder: Path
    title: str
    badges: list[str]
    verdict: list[str]  # the headline, then what qualifies it
    valid: bool = True
    subfolders: bool = True  # files go under figures/ and tables/, and not beside the page
    blocks: list[Row] = field(default_factory=list)

    def section(self, title: str, *lines: str) -> None:
        self.blocks.append({"kind": "section", "title": title})
        self.say(*lines)

    def say(self, *lines: str) -> None:
        self.blocks.append({"kind": "lines", "lines": lines})

    def command(self, lead: str, line: str) -> None:
        self.blocks.append({"kind": "command", "lead": lead, "text": line})

    def listing(self, file: str) -> None:
        self.blocks.append({"kind": "listing", "file": file, "text": (self.folder / file).read_text("utf-8")})

    def figure(self, name: str, caption: str, figure: Figure) -> bytes:
        """Saves it as PDF, and returns the SVG that the page shows."""
        if engine := figure.get_layout_engine():  # once; left to savefig, each format would be drawn twice
            engine.execute(figure)
            figure.set_layout_engine(None)
        file = self._subfolder("figures") / f"{name}.pdf"
        figure.savefig(self.folder / file, metadata={"CreationDate": None})
        figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
        encoded = base64.b64encode(svg.getvalue()).decode()
        self.blocks.append({"kind": "picture", "file": file.as_posix(), "caption": caption, "svg": encoded})
        return svg.getvalue()

    def table(self, name: str, caption: str, rows: Sequence[Row], cells: Cells | None = None, **options: Any) -> None:
        """Saves the rows as CSV and LaTeX, and shows them, or `cells` in their place."""
        if not rows:
            return
        where = self._subfolder("tables")
        write_table(self.folder / where, name, caption, rows)
        if len(rows) > MOST_ROWS:
            caption += f" (the first {MOST_ROWS} of {len(rows):,})"
        cells = cells or [[text(value) for value in row] for row in as_cells(rows[:MOST_ROWS])]
        self.show((where / f"{name}.csv").as_posix(), caption, cells, **options)

    def show(self, file: str, caption: str, cells: Cells, folded: bool = True, links: Row | None = None) -> None:
        """`links` gives the files that cells with those texts lead to."""
        table = {"file": file, "caption": caption, "columns": cells[0], "rows": cells[1:], "links": links or {}}
        self.blocks.append(table | {"kind": "table", "folded": folded})

    def _subfolder(self, name: str) -> Path:
        where = Path(name if self.subfolders else "")
        (self.folder / where).mkdir(exist_ok=True)
        return where

    def write(self) -> None:
        templates = Environment(
            loader=PackageLoader("testbed.results.report", ""), autoescape=True, undefined=StrictUndefined
        )
        html = templates.get_template("page.html").render(vars(self))
        partial = self.folder / ".report.html"
        partial.write_text(html, "utf-8", "replace")  # arguments need not be valid UTF-8
        partial.replace(self.folder / "report.html")


def sheet(height: float) -> Figure:
    return Figure(figsize=(WIDTH, height), layout="constrained")


def facts(values: Mapping[str, Any]) -> list[Row]:
    return [{"name": name, "value": value} for name, value in flatten(values).items()]


def text(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1e3 else f"{value:,.0f}"
    return "-" if value is None else str(value)
