"""`shell --live`: a run, with the Mininet prompt open beside it."""

from pathlib import Path

from testbed.commands.run import run_site
from testbed.config.document import Document
from testbed.plan.site import open_site
from testbed.results.report import add_report
from testbed.system.output_folder import claim
from testbed.system.progress import Lines


class _BesideThePrompt(Lines):
    """Once the run has begun, it prints only the alerts."""

    def progress(self, stage: str, fraction: float) -> None:
        if stage != "Running":
            super().progress(stage, fraction)


def run_with_prompt(written: Document, out: Path | None) -> Path:
    site = open_site(written)
    with claim(out, site.scenario.name) as folder, written.locating():
        run_site(site, "emulate", folder, _BesideThePrompt(), prompt=True)
        add_report(folder)
    return folder
