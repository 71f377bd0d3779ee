"""The page of a sweep."""

from pathlib import Path

from testbed.results import terminal
from testbed.results.csv_and_latex import Row
from testbed.results.report import charts
from testbed.results.report.headline import sweep_verdict
from testbed.results.report.page import Page
from testbed.results.report.run import add_repeat
from testbed.results.report.settings import add_by_attack, add_figures
from testbed.results.sweep_summary import as_columns, scalability_settings
from testbed.results.terminal import count

_MOST_SETTINGS = 300  # that get a table each


def sweep_page(folder: Path, metrics: Row, out: Path) -> Page:
    badges = ["sweep", f"{metrics['engine']}d", count(len(metrics["cells"]), "cell")]
    page = Page(out, metrics["scenario"], badges, sweep_verdict(metrics), metrics["valid"])
    if groups := [group | {"label": _label(group["values"])} for group in metrics["groups"] if group["detectors"]]:
        page.section("Detection")
        add_figures(page, groups, "Means over valid runs, with 95% intervals.")
        page.say(
            "Against baseline: how many times sooner, paired by run. Brackets are 95% intervals. A verdict needs an "
            "interval that excludes 1, a gap of 2% and a permutation test over the attacks at 5%, and is withheld if "
            "the quicker detector is over the budget."
        )
        for group in groups[:_MOST_SETTINGS]:
            caption = f"{group['label']}: {count(group['runs'], 'valid run')}"
            page.show("summary.csv", caption, terminal.sweep_table(group), folded=len(groups) > 8)
            page.say(*terminal.caveat_lines(group["detectors"]))
        add_by_attack(page, groups)
        _add_scalability(page, metrics)
    if metrics.get("notes"):
        page.section("Notes", *metrics["notes"])
    page.section("Cells", "Each cell that finished has its own report, with its network, scores and health.")
    cells = [
        {"cell": cell["folder"]}
        | as_columns(cell["values"])
        | {"status": cell["status"], "reasons": "; ".join(cell["reasons"])}
        for cell in sorted(metrics["cells"], key=lambda cell: cell["status"] == "valid")
    ]
    links = [None if cell["status"] == "failed" else f"{cell['cell']}/report.html" for cell in cells]
    page.table("cells", "All cells, with any that are not valid first", cells, folded=False, links=links)
    add_repeat(page, folder, metrics["engine"])
    return page


def _label(values: Row) -> str:
    return terminal.describe(values) or "all seeds"


def _add_scalability(page: Page, metrics: Row) -> None:
    page.section("Gossip latency")
    scale, caption = metrics["scalability"], "The first valid run of each setting."
    if len({row["agents"] for row in scale}) > 1:
        page.figure("scalability", caption, charts.draw_scalability(scale))
    if any(row["published_dgi_ms"] for row in scale):
        caption += f" {terminal.PUBLISHED_NOTE}"
    if metrics["engine"] == "simulate":
        caption += " Simulated gossip takes no CPU time."
    labels = map(_label, scalability_settings(metrics))
    columns = [("setting", *labels), *zip(*terminal.scale_table(scale), strict=True)]
    filled = [column for column in columns if set(column[1:]) != {"-"}]
    page.show("scalability.csv", caption, [*zip(*filled, strict=True)], folded=False)
