"""The page of several runs or sweeps side by side."""

import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

import yaml

from testbed.results import terminal
from testbed.results.csv_and_latex import Row, flatten
from testbed.results.report.headline import side_by_side_verdict
from testbed.results.report.page import Page
from testbed.results.report.settings import add_by_attack, add_figures, settings_of

_NO_SETTINGS = ("name", "sweep")  # of a scenario's keys


def side_by_side_page(results: Sequence[tuple[Path, Row, Path]], out: Path, final: Path) -> Page:
    """`results` has each one's folder, its metrics and its own report. The page will move from `out` to `final`."""
    folders = [folder.resolve() for folder, _, _ in results]
    shared = os.path.commonpath([folder.parent for folder in folders])
    groups: list[Row] = []
    for folder, (_, metrics, report) in zip(folders, results, strict=True):
        name, settings = os.path.relpath(folder, shared), _read_settings(folder)
        link = quote(os.fsencode(os.path.relpath(report.resolve(), final.resolve())))
        own = {"engine": metrics["engine"], "link": link, "valid": "cells" in metrics or metrics["valid"]}
        for group in metrics.get("groups", [{"values": {}, "detectors": metrics.get("detectors")}]):
            if group["detectors"]:
                label = f"{name}: {terminal.describe(group['values'])}" if group["values"] else name
                values = settings | _dotted(group["values"])
                groups.append(own | {"label": label, "values": values, "detectors": group["detectors"]})
    keys = dict.fromkeys(key for group in groups for key in group["values"])
    differing = [key for key in keys if len({str(group["values"].get(key)) for group in groups}) > 1]
    for group in groups:
        group["values"] = {key: group["values"].get(key, "-") for key in differing}

    page = Page(out, "Side by side", [], side_by_side_verdict(groups), all(group["valid"] for group in groups))
    if groups:
        _add_groups(page, groups, differing)
    return page


def _add_groups(page: Page, groups: Sequence[Row], differing: Sequence[str]) -> None:
    page.section("Detection")
    # A curve would join runs that differ in more than its key, or only by chance.
    plotted = (
        groups if len(differing) == 1 and not differing[0].endswith("seed") else [g | {"values": {}} for g in groups]
    )
    add_figures(page, plotted, "Bars are 95% intervals, where there are any.")
    rows, cells, links = [], [["run", "detector", "caught", "time to detect", "false alerts", "valid"]], []
    for group in groups:
        for name, result in group["detectors"].items():
            figures = flatten(result | {"per_host": {}, "per_name": {}})
            rows.append(settings_of(group) | {"detector": name, "valid": group["valid"]} | figures)
            cells.append([group["label"], name, *terminal.main_cells(result), "yes" if group["valid"] else "no"])
            links.append(group["link"])
    page.table("detectors", "Each run's name leads to its own report.", rows, cells, folded=False, links=links)
    add_by_attack(page, groups)
    page.section("Settings that differ")
    rows = [{"key": key} | {group["label"]: str(group["values"][key]) for group in groups} for key in differing]
    page.table("settings", "From each scenario, with its defaults filled in.", rows, folded=False)
    if not rows:
        page.say("There are none.")


def _read_settings(folder: Path) -> Row:
    written = yaml.safe_load((folder / "scenario.yaml").read_bytes())
    return _dotted({key: value for key, value in written.items() if key not in _NO_SETTINGS})


def _dotted(values: Row, prefix: str = "") -> Row:
    """Nested maps under dotted keys. A list is one value."""
    flat: Row = {}
    for key, value in values.items():
        flat |= _dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
