"""A page as a list of blocks, which page.html escapes and lays out; and the look of its figures."""

import base64
import gzip
import hashlib
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure
from matplotlib.text import Text

from testbed.results.csv_and_latex import Cells, Row, as_cells, flatten, write_table

WIDTH = 4.6  # inches, of every figure on a page: a phone shows one at about its real size
BLUE, RED, AMBER, GREY, INK = "#1f66ad", "#c62f2f", "#fbdca7", "#aab2bb", "#222b35"
ORANGE, PURPLE, GREEN = "#b96a00", "#7b3fb3", "#237a3c"
STYLE: Any = {
    "text.parse_math": False,  # a user's `$` is a dollar sign
    "text.usetex": False,
    "pdf.fonttype": 42,  # publishers refuse the default Type 3 fonts
    "svg.fonttype": "none",
    "svg.hashsalt": "testbed",  # the same folder gives the same page
    "font.size": 9,
    "figure.titlesize": 9,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e6e9ed",
    "legend.frameon": False,
}
_MOST_ROWS = 50_000  # shown of one table; its CSV has them all
_BOKEH = ("bokeh/server/static/js/bokeh.min.js", "bokeh/server/static/js/bokeh-api.min.js")


@dataclass
class Page:
    folder: Path
    title: str
    badges: list[str]
    verdict: list[str]  # the headline, then what qualifies it
    valid: bool = True
    subtitle: str = ""
    subfolders: bool = True  # files go under figures/ and tables/, and not beside the page
    blocks: list[Row] = field(default_factory=list)
    # What the page's scripts show. It travels compressed, so no text in it can be taken for markup.
    data: Row = field(default_factory=lambda: {"tables": [], "marks": [], "timeline": None})
    attached: bytearray = field(default_factory=bytearray)

    def section(self, title: str, *lines: str) -> None:
        self.blocks.append({"kind": "section", "title": title})
        self.say(*lines)

    def say(self, *lines: str) -> None:
        self.blocks.append({"kind": "lines", "lines": lines})

    def command(self, lead: str, line: str) -> None:
        self.blocks.append({"kind": "command", "lead": lead, "text": line})

    def listing(self, file: Path) -> None:
        self.blocks.append({"kind": "listing", "file": file.name, "text": file.read_text("utf-8", "replace")})

    def save_pdf(self, name: str, figure: Figure) -> str:
        for words in figure.findobj(Text):  # a ligature makes a PDF embed its font twice, which is slow
            words.set_fontfeatures(["-liga"])
        file = self._subfolder("figures") / f"{name}.pdf"
        figure.savefig(self.folder / file, metadata={"CreationDate": None})
        return file.as_posix()

    def figure(self, name: str, caption: str, figure: Figure) -> bytes:
        """Saves it as PDF, and returns the SVG that the page shows."""
        if engine := figure.get_layout_engine():  # once; left to savefig, each format would be drawn twice
            engine.execute(figure)
            figure.set_layout_engine(None)
        file = self.save_pdf(name, figure)
        figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
        self.blocks.append({"kind": "picture", "file": file, "caption": caption, "svg": _base64(svg.getvalue())})
        return svg.getvalue()

    def table(self, name: str, caption: str, rows: Sequence[Row], cells: Cells | None = None, **options: Any) -> None:
        """Saves the rows as CSV and LaTeX, and shows them, or `cells` in their place."""
        if not rows:
            return
        where = self._subfolder("tables")
        write_table(self.folder / where, name, caption, rows)
        if not cells:
            columns, *values = as_cells(rows)
            cells = [[column.replace("_", " ") for column in columns], *([*map(text, row)] for row in values)]
        self.show((where / f"{name}.csv").as_posix(), caption, cells, **options)

    def show(
        self,
        file: str,
        caption: str,
        cells: Cells,
        folded: bool = True,
        links: Sequence[str | None] = (),
        marks: Sequence[int] = (),
    ) -> None:
        """By row, `links` has the file that its first cell leads to, and `marks` its mark on the timeline."""
        columns, *rows = cells
        if len(rows) > _MOST_ROWS:
            caption += f" (the first {_MOST_ROWS:,} of {len(rows):,})"
        self.data["tables"].append({"columns": columns, "rows": rows[:_MOST_ROWS], "links": links, "marks": marks})
        self.blocks.append({"kind": "table", "file": file, "caption": caption, "folded": folded})

    def timeline(self, caption: str, files: Mapping[str, str], data: Row) -> None:
        """`files` has its PDFs, by what they show."""
        self.data["timeline"] = data
        self.blocks.append({"kind": "timeline", "caption": caption, "files": files})

    def mark(self, mark: Row) -> int:
        """Puts it on the timeline, and returns its number."""
        self.data["marks"].append(mark)
        return len(self.data["marks"]) - 1

    def attach(self, content: bytes) -> int:
        """Returns its offset among the bytes that the scripts get."""
        self.attached += content
        return len(self.attached) - len(content)

    def _subfolder(self, name: str) -> Path:
        where = Path(name if self.subfolders else "")
        (self.folder / where).mkdir(exist_ok=True)
        return where

    def write(self) -> None:
        here = Path(__file__).parent
        files = [here / "tables.js", here / "page.js"]
        if self.data["timeline"]:  # importing Bokeh would take a second, and only its JavaScript is needed
            files = [
                *(Path(str(distribution("bokeh").locate_file(f))) for f in _BOKEH),
                here / "timeline/timeline.js",
                *files,
            ]
        script = "\n".join(file.read_text("utf-8") for file in files)
        contents = {"data": json.dumps(self.data, separators=(",", ":")).encode(), "attached": bytes(self.attached)}
        templates = Environment(
            loader=PackageLoader("testbed.results.report", ""), autoescape=True, undefined=StrictUndefined
        )
        html = templates.get_template("page.html").render(
            vars(self),
            script=script,
            script_hash=_base64(hashlib.sha256(script.encode()).digest()),
            packed={name: _base64(gzip.compress(content, 3, mtime=0)) for name, content in contents.items()},
        )
        (self.folder / "report.html").write_text(html, "utf-8", "replace")  # arguments need not be valid UTF-8


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def sheet(height: float) -> Figure:
    return Figure(figsize=(WIDTH, height), layout="constrained")


def facts(values: Mapping[str, Any]) -> list[Row]:
    return [{"name": name, "value": value} for name, value in flatten(values).items()]


def clock(seconds: float | None) -> str:
    """A moment of the run, as h:mm:ss.s."""
    if seconds is None:
        return "-"
    minutes, tenths = divmod(round(10 * float(seconds)), 600)
    return f"{minutes // 60}:{minutes % 60:02}:{tenths / 10:04.1f}"


def text(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1e3 else f"{value:,.0f}"
    return "-" if value is None else str(value)
