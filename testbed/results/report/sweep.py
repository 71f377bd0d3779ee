"""The page of a sweep."""

from pathlib import Path

from testbed.results import terminal
from testbed.results.csv_and_latex import Row
from testbed.results.report import charts
from testbed.results.report.headline import sweep_verdict
from testbed.results.report.page import MOST_ROWS, Page
from testbed.results.report.run import add_repeat
from testbed.results.terminal import count

_MOST_DRAWN = 40  # settings in the comparison's figure


def sweep_page(folder: Path, metrics: Row) -> Page:
    badges = ["sweep", f"{metrics['engine']}d", count(len(metrics["cells"]), "cell")]
    page = Page(folder, metrics["scenario"], badges, sweep_verdict(metrics), metrics["valid"])
    groups = {terminal.describe(g["values"]) or "all seeds": g for g in metrics["groups"] if g["detectors"]}
    if groups:
        page.section("Detection")
        caption = "Means over valid runs, with 95% intervals."
        if len(groups) > _MOST_DRAWN:
            caption += f" The first {_MOST_DRAWN} of {len(groups):,} settings."
        drawn = {label: group["detectors"] for label, group in list(groups.items())[:_MOST_DRAWN]}
        page.figure("comparison", caption, charts.draw_comparison(drawn))
        page.say(
            "Against baseline: how many times sooner, paired by run. Brackets are 95% intervals. A verdict needs an "
            "interval that excludes 1, a gap of 2% and a permutation test over the attacks at 5%, and is withheld if "
            "the quicker detector is over the budget."
        )
        for label, group in list(groups.items())[:MOST_ROWS]:
            caption = f"{label}: {count(group['runs'], 'valid run')}"
            page.show("summary.csv", caption, terminal.sweep_table(group), folded=len(groups) > 8)
            page.say(*terminal.caveat_lines(group["detectors"]))
        _add_scalability(page, metrics)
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


def _add_scalability(page: Page, metrics: Row) -> None:
    page.section("Gossip latency")
    scale, caption = metrics["scalability"], "The first valid run of each setting."
    if len({row["agents"] for row in scale}) > 1:
        page.figure("scalability", caption, charts.draw_scalability(scale))
    if any(row["published_dgi_ms"] for row in scale):
        caption += f" {terminal.PUBLISHED_NOTE}"
    if metrics["engine"] == "simulate":
        caption += " Simulated gossip takes no CPU time."
    # Those rows come in the order of the cells, which an invalid cell makes differ from that of the groups.
    valid = [cell["values"] for cell in metrics["cells"] if cell["status"] == "valid"]
    settings = [{key: values[key] for key in metrics["groups"][0]["values"]} for values in valid]
    labels = {repr(setting): terminal.describe(setting) or "all seeds" for setting in settings}.values()
    columns = [("setting", *labels), *zip(*terminal.scale_table(scale), strict=True)]
    filled = [column for column in columns if set(column[1:]) != {"-"}]
    page.show("scalability.csv", caption, [*zip(*filled, strict=True)], folded=False)
