"""The command line. Each command imports what it needs when it runs, so that `--help` is instant."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from notation import InputError, RunError

app = typer.Typer(
    help="A sealed network testbed for collaborative intrusion detection.\n\nStart with: sudo testbed run dos",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

ScenarioPath = Annotated[Path, typer.Argument(metavar="SCENARIO", help="A YAML file, or a shipped name such as dos.")]
Changes = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a key. Repeatable.")]
Data = Annotated[list[Path] | None, typer.Option("--data", metavar="FILE", help="A flow file or capture. Repeatable.")]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="An empty folder. By default a new one under runs/.")]


@app.command()
def run(
    scenario: ScenarioPath,
    engine: Annotated[
        Literal["emulate", "simulate"], typer.Option(help="Real namespaces, or a virtual clock.")
    ] = "emulate",
    out: Out = None,
    changes: Changes = None,
    data: Data = None,
) -> None:
    """Run a scenario, or every cell of its sweep.

    \b
    sudo testbed run dos --set attacks.flood.rate=20/s
    testbed run behind-nat --engine simulate --set duration=2h
    """
    from testbed.closing import show_run
    from testbed.folder import claim
    from testbed.scenario import open_scenario
    from testbed.site import open_site
    from testbed.view import console, watching

    written = open_scenario(scenario, changes or (), data or ())
    site = open_site(written)
    with claim(out, site.scenario.name) as folder, watching() as view, written.locating():
        from testbed.run import run_site

        metrics = run_site(site, engine, folder, view)
    show_run(metrics)
    console.print(f"Results: {folder}", soft_wrap=True)
    raise typer.Exit(not metrics["valid"])


@app.command()
def check(scenario: ScenarioPath, changes: Changes = None, data: Data = None) -> None:
    """Validate a scenario, and estimate what it takes. Needs no root.

    testbed check my.yaml --set duration=10h
    """
    from testbed.estimate import show_estimates
    from testbed.scenario import open_scenario

    show_estimates(open_scenario(scenario, changes or (), data or ()))


@app.command()
def doctor() -> None:
    """Try what this machine can do, and print the fix for each lack."""
    from testbed.doctor import examine

    findings = list(examine())
    for finding in findings:
        mark = "ok" if finding.works else "MISSING" if finding.needed else "absent"
        print(f"{mark:8}{finding.what}" + ("" if finding.works else f"\n{'':8}{finding.fix}"))
    ready = all(finding.works for finding in findings if finding.needed)
    print("This machine can emulate." if ready else "This machine cannot emulate yet.")
    raise typer.Exit(not ready)


@app.command()
def shell(scenario: ScenarioPath, changes: Changes = None, data: Data = None) -> None:
    """Open the Mininet prompt on a scenario's network.

    sudo testbed shell dos
    """
    from testbed.doctor import require_emulation
    from testbed.emulate import open_prompt
    from testbed.scenario import open_scenario
    from testbed.site import open_site

    site = open_site(open_scenario(scenario, changes or (), data or ()))
    require_emulation(site)
    raise typer.Exit(bool(open_prompt(site)))


def main() -> None:
    try:
        app(prog_name="testbed")
    except (InputError, RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
