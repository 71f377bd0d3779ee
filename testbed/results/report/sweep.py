"""The pages of a sweep and of a reproduction. Both show the tables that the study itself saved."""

import csv
import re
import shlex
from pathlib import Path

from testbed.results import terminal
from testbed.results.report import charts
from testbed.results.report.page import MOST_ROWS, Page, Row, count, text
from testbed.results.report.run import add_repeat
from testbed.results.report.verdict import sweep_verdict

_MOST_DRAWN = 40  # settings in the comparison's figure


def sweep_page(folder: Path, metrics: Row) -> Page:
    badges = ["sweep", f"{metrics['engine']}d", count(len(metrics["cells"]), "cell")]
    page = Page(folder, metrics["scenario"], badges, sweep_verdict(metrics), metrics["valid"])
    groups = {terminal.describe(g["values"]) or "all seeds": g for g in metrics["groups"] if g["detectors"]}
    if groups:
        page.section("Detection")
        caption = "Means over valid runs, with 95% intervals."
        caption += f" The first {_MOST_DRAWN} of {len(groups):,} settings." * (len(groups) > _MOST_DRAWN)
        drawn = {label: group["detectors"] for label, group in list(groups.items())[:_MOST_DRAWN]}
        page.figure("comparison", caption, charts.draw_comparison(drawn))
        page.say(
            "Against baseline: how many times sooner, paired by run. Brackets are 95% intervals. A verdict needs an "
            "interval that excludes 1, a gap of 2% and a permutation test over the attacks at 5%, and is withheld if "
            "the quicker detector is over the budget."
        )
        for label, group in list(groups.items())[:MOST_ROWS]:
            caption, rows = f"{label}: {count(group['runs'], 'valid run')}", terminal.sweep_rows(group)
            page.show("summary.csv", caption, terminal.SWEEP_COLUMNS, rows, folded=len(groups) > 8)
            page.say(*terminal.caveat_lines(group["detectors"]))
        page.section("Gossip latency")
        scale, caption = metrics["scalability"], "The first valid run of each setting."
        if len({row["agents"] for row in scale}) > 1:
            page.figure("scalability", caption, charts.draw_scalability(scale))
        if any(row["published_dgi_ms"] for row in scale):
            caption += " Published: from the gossip formula and DGI times of Constantinescu (2025), who ran no network."
        caption += " Simulated gossip takes no CPU time." * (metrics["engine"] == "simulate")
        # Those rows come in the order of the cells, which an invalid cell makes differ from that of the groups.
        valid = [cell["values"] for cell in metrics["cells"] if cell["status"] == "valid"]
        settings = [{key: values[key] for key in metrics["groups"][0]["values"]} for values in valid]
        labels = {repr(setting): terminal.describe(setting) or "all seeds" for setting in settings}.values()
        rows = [[label, *row] for label, row in zip(labels, terminal.scale_rows(scale), strict=True)]
        filled = [c for c in zip(["setting", *terminal.SCALE_COLUMNS], *rows, strict=True) if set(c[1:]) != {"-"}]
        columns, *shown = zip(*filled, strict=True)
        page.show("scalability.csv", caption, columns, shown, folded=False)
    if metrics.get("notes"):
        page.section("Notes", *metrics["notes"])
    page.section("Cells", "Each cell that finished has its own report, with its network, scores and health.")
    cells = [
        {"cell": cell["folder"]}
        | {key: str(value) for key, value in cell["values"].items()}
        | {"status": cell["status"], "reasons": "; ".join(cell["reasons"])}
        for cell in sorted(metrics["cells"], key=lambda cell: cell["status"] == "valid")
    ]
    links = {cell["cell"]: f"{cell['cell']}/report.html" for cell in cells if cell["status"] != "failed"}
    page.table("cells", "All cells, with any that are not valid first", cells, folded=False, links=links)
    add_repeat(page, metrics["engine"])
    return page


def reproduction_page(folder: Path, metrics: Row) -> Page:
    """Its verdict is the metrics' `summary` (sentences), their `*_note`s, and each `published_*` of the first table."""
    notes = [note for key, note in metrics.items() if key.endswith("_note")]
    compared = [line for row in next(iter(metrics.get("tables", {}).values()), []) for line in _against_published(row)]
    verdict = [*notes[:1], *metrics.get("summary", []), *compared, *notes[1:]]
    page = Page(folder, f"The {metrics['study']} study", [], verdict)
    page.section("Tables")
    order = {name: place for place, name in enumerate(metrics.get("tables", []))}
    for path in sorted(folder.glob("*.csv"), key=lambda path: (order.get(path.stem, len(order)), path.name)):
        with path.open(newline="", encoding="utf-8") as file:
            columns, *rows = csv.reader(file)
        caption = re.findall(r"\\caption\{(.*)\}", path.with_suffix(".tex").read_text("utf-8"))[0]
        cells = [[_rounded(cell) for cell in row] for row in rows]
        caption = re.sub(r"\\(\W|_)", r"\1", caption).removesuffix(verdict[0] if verdict else "")
        page.show(path.name, caption, columns, cells, folded=False)
    page.section("Figures")
    for path in sorted(folder.glob("*.pdf")):
        svg = path.with_suffix(".svg")  # a page cannot show a PDF
        page.picture(path.name, path.stem.replace("_", " "), svg.read_bytes() if svg.exists() else b"")
    page.section("Repeat it")
    data = [word for file in metrics.get("files", []) for word in ("--data", file["file"])]
    page.command("In the folder of the data:", shlex.join(["testbed", "reproduce", metrics["study"], *data]))
    return page


def _against_published(row: Row) -> list[str]:
    cost = f", at an FPR of {text(row['fpr'])}" if "fpr" in row else ""  # a detection rate says nothing without it
    return [
        f"{next(iter(row.values()))}: {key.upper()} {text(value)} here{cost}; published, {text(published)}."
        for key, value in row.items()
        if (published := row.get(f"published_{key}")) is not None
    ]


def _rounded(cell: str) -> str:
    return text(float(cell)) if re.fullmatch(r"-?\d+(\.\d+(e-\d+)?|e-\d+)", cell) else cell or "-"
