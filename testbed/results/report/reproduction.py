"""The files of a reproduction, written from its metrics. Every table and figure says whether it is of a sample."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib import rc_context

from testbed.results.csv_and_latex import Row
from testbed.results.report.charts import Panel, draw_panels
from testbed.results.report.page import STYLE, Page, text
from testbed.system.output_folder import write_json


def save_reproduction(
    folder: Path,
    metrics: Row,
    tables: Mapping[str, tuple[str, Sequence[Row]]],
    figures: Mapping[str, tuple[str, Sequence[Panel]]],
) -> None:
    """`tables` has each one's caption and rows, and `figures` each one's title and panels, by the file's name.

    The verdict is the metrics' `summary` (sentences), their `*_note`s, and each `published_*` of the first table.
    """
    write_json(folder / "metrics.json", metrics)
    data_note, *notes = (note for key, note in metrics.items() if key.endswith("_note"))
    compared = [line for row in next(iter(tables.values()))[1] for line in _against_published(row)]
    verdict = [data_note, *metrics.get("summary", []), *compared, *notes]
    page = Page(folder, f"The {metrics['study']} study", [], verdict, subfolders=False)
    page.section("Tables")
    for name, (caption, rows) in tables.items():
        page.table(name, f"{caption}. {data_note}", [row | {"data": metrics["data"]} for row in rows], folded=False)
    page.section("Figures")
    with rc_context(STYLE):
        for name, (title, panels) in figures.items():
            svg = page.figure(name, title, draw_panels(f"{title}\n{data_note}", panels))
            (folder / f"{name}.svg").write_bytes(svg)
    page.section("Repeat it")
    data = [word for file in metrics["files"] for word in ("--data", file["file"])]
    page.command("In the folder of the data:", shlex.join(["testbed", "reproduce", metrics["study"], *data]))
    page.write()


def _against_published(row: Row) -> list[str]:
    cost = f", at an FPR of {text(row['fpr'])}" if "fpr" in row else ""  # a detection rate says nothing without it
    return [
        f"{next(iter(row.values()))}: {key.upper()} {text(value)} here{cost}; published, {text(published)}."
        for key, value in row.items()
        if (published := row.get(f"published_{key}")) is not None
    ]
