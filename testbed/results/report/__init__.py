"""report.html: one offline page for a run or a sweep, made from its folder's files alone."""

import json
from pathlib import Path

from matplotlib import rc_context

from testbed.results.report.page import STYLE
from testbed.results.report.run import run_page
from testbed.results.report.sweep import sweep_page
from testbed.results.run_folder import RunFolder
from testbed.system.output_folder import hand_over


def add_report(folder: Path) -> None:
    """Also writes the page's figures as PDF under figures/, and its tables as CSV and LaTeX under tables/.

    It comes after the results are in place, so that a failure here loses none of them.
    """
    metrics = json.loads((folder / "metrics.json").read_bytes())
    with rc_context(STYLE):
        page = sweep_page(folder, metrics) if "cells" in metrics else run_page(RunFolder(folder))
    page.write()
    made = ("report.html", "figures", "figures/*", "tables", "tables/*")
    hand_over(*(path for pattern in made for path in folder.glob(pattern)))
