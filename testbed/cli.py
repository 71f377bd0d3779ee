"""The command line. Each command imports what it needs when it runs, so that `--help` is instant.

What is slow to import comes after the progress bar is up.
"""

import atexit
import gc
import importlib
import json
import os
import platform
import shutil
import sys
import textwrap
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

import testbed
from notation import InputError, RunError
from testbed.system.subprocesses import collect_seldom
from testbed.system.version import __version__

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

ScenarioPath = Annotated[Path, typer.Argument(metavar="SCENARIO", help="A YAML file, or a shipped name such as dos.")]
Changes = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a key. Repeatable.")]
Data = Annotated[list[Path] | None, typer.Option("--data", metavar="FILE", help="A flow file or capture. Repeatable.")]
RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a finished run.")]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="An empty folder. By default a new one under runs/.")]


def _print_version(asked: bool) -> None:
    if asked:
        print("testbed", __version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """A sealed network testbed for collaborative intrusion detection.

    \b
    sudo testbed run dos                 train, then emulate a flood
    testbed run dos --engine simulate    the same without root
    testbed run --help                   a command's options and examples
    """


@app.command()
def run(
    scenario: ScenarioPath,
    engine: Annotated[
        Literal["emulate", "simulate"], typer.Option(help="Real namespaces, or a virtual clock.")
    ] = "emulate",
    out: Out = None,
    changes: Changes = None,
    data: Data = None,
    jobs: Annotated[
        int | None, typer.Option(metavar="N", help="Simulated cells at a time. By default one for each core.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run the cells on this Dask cluster.")
    ] = None,
) -> None:
    """Run a scenario, or every cell of its sweep.

    \b
    sudo testbed run dos --set attacks.flood.rate=20/s
    testbed run behind-nat --engine simulate --set duration=2h
    testbed run dos --engine simulate --set 'sweep.seed=[1, 2, 3]'
    testbed run studies/families --engine simulate --scheduler tcp://head:8786
    """
    results = testbed.load(scenario, *changes or (), data=data or ()).run(engine, out, jobs=jobs, scheduler=scheduler)
    results.show()
    raise typer.Exit(not results.valid)


@app.command()
def check(scenario: ScenarioPath, changes: Changes = None, data: Data = None) -> None:
    """Validate a scenario, and estimate what it takes. Needs no root.

    testbed check my.yaml --set duration=10h
    """
    testbed.load(scenario, *changes or (), data=data or ()).check()


@app.command()
def schema() -> None:
    """Print the JSON Schema of scenarios, for editors.

    \b
    testbed schema > scenario.schema.json
    Then start a scenario with this line:
    # yaml-language-server: $schema=scenario.schema.json
    """
    from testbed.config.schema import schema

    print(json.dumps(schema(), indent=1))


@app.command()
def score(
    run: RunFolder,
    detector: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A built-in, or FILE.py:Class. Repeatable.")
    ] = None,
    alerts: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Another IDS's alerts, as JSON or CSV. Repeatable.")
    ] = None,
    out: Out = None,
) -> None:
    """Try other detectors on a finished run's windows.

    \b
    testbed score runs/dos-20270102-120000 --detector mine.py:Busy
    testbed score runs/dos-20270102-120000 --alerts eve.json
    """
    from testbed.results.terminal import show_detectors
    from testbed.system.progress import console, watching

    with watching() as view:
        from testbed.commands.score import rescore
        from testbed.system.worker import isolated

        folder, metrics = isolated(
            detector or [], partial(rescore, run, detector or [], out, alerts=alerts or []), view
        )
    show_detectors(metrics["recorded"] | metrics["detectors"])
    console.print("\n".join(metrics["notes"]))
    console.print(f"Results: {folder}", soft_wrap=True)
    raise typer.Exit(not metrics["valid"])


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="The folders of finished runs or sweeps.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write into this empty folder, and leave the runs as they are.")
    ] = None,
) -> None:
    """Make reports again, and put several runs side by side.

    \b
    testbed report runs/dos-20270102-120000
    testbed report before after --out compared
    """
    from testbed.system.progress import console, watching

    with watching() as view:
        from testbed.commands.report import make_reports

        page = make_reports(runs, out, view)
    console.print(f"Report: {page}", soft_wrap=True)


@app.command()
def export(
    run: RunFolder,
    out: Out = None,
    layout: Annotated[Literal["csv", "parquet"], typer.Option("--format", help="Of the tables.")] = "csv",
    pcap: Annotated[
        Literal["headers", "full", "none"], typer.Option(help="How much of each packet the pcaps hold.")
    ] = "headers",
) -> None:
    """Write a finished run as a labelled data set, with pcaps.

    testbed export runs/dos-20270102-120000 --format parquet
    """
    from testbed.system.progress import console, watching

    with watching() as view:
        from testbed.results.export import export_run

        folder = export_run(run, out, layout, pcap, view.progress)
    console.print(f"Data set: {folder}", soft_wrap=True)


@app.command()
def audit(scenario: ScenarioPath, changes: Changes = None, out: Out = None) -> None:
    """Run controls and leak checks on a scenario, in simulation.

    testbed audit behind-nat
    """
    from testbed.config.scenario import open_scenario, validate
    from testbed.system.progress import console, watching

    with watching() as view:
        from testbed.commands.audit import run_audit
        from testbed.system.worker import isolated

        written = open_scenario(scenario, changes or ())
        detectors = [choice.use for choice in validate(written).detectors.run]
        folder, metrics = isolated(detectors, partial(run_audit, written, out), view)
    for name, check in metrics["checks"].items():
        console.print(f"{'pass' if check['passed'] else 'FAIL'}  {name}", style="green" if check["passed"] else "red")
        console.print("\n".join(f"      {line}" for line in check["findings"]))
    console.print("\n".join([*metrics["notes"], f"Results: {folder}"]), soft_wrap=True)
    raise typer.Exit(not metrics["valid"])


@app.command()
def doctor() -> None:
    """Try what this machine can do, and print the fix for each lack."""
    from testbed.engine.emulate.doctor import examine

    lacks = []
    for finding in examine():
        if finding.needed and not finding.works:
            lacks.append(finding)
        mark = "ok" if finding.works else "MISSING" if finding.needed else "absent"
        print(f"{mark:8}{finding.what}" + ("" if finding.works else f"\n{'':8}{finding.fix}"))
    if lacks and all(lack.only_for for lack in lacks):
        print(f"This machine can emulate only scenarios without {' or '.join(lack.only_for for lack in lacks)}.")
    else:
        print("This machine cannot emulate yet." if lacks else "This machine can emulate.")
    raise typer.Exit(bool(lacks))


@app.command()
def shell(
    scenario: ScenarioPath,
    changes: Changes = None,
    data: Data = None,
    live: Annotated[bool, typer.Option("--live", help="Run the scenario meanwhile, and save its results.")] = False,
    out: Out = None,
) -> None:
    """Open the Mininet prompt on a scenario's network.

    \b
    sudo testbed shell dos
    sudo testbed shell outage --live --set duration=10m
    """
    from testbed.config.scenario import open_scenario
    from testbed.engine.emulate.doctor import require_emulation
    from testbed.plan.site import open_site
    from testbed.system.progress import busy

    if live:
        from testbed.api import Results
        from testbed.commands.shell import run_with_prompt

        results = Results(run_with_prompt(open_scenario(scenario, changes or (), data or ()), out))
        results.show()
        raise typer.Exit(not results.valid)
    if out:
        raise InputError("--out: only a run has results; add --live")
    with busy("Preparing"):
        from testbed.engine.emulate.emulation import open_prompt

        site = open_site(open_scenario(scenario, changes or (), data or ()))
        require_emulation(site)
    raise typer.Exit(bool(open_prompt(site)))


@app.command()
def inspect(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Flow files or captures, of one format.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    columns: Annotated[
        Path | None, typer.Option(metavar="YAML", help="A column map, for a CSV of no known format.")
    ] = None,
    labels: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A CSV of when the attacks ran, or one label for each packet.")
    ] = None,
    begin: Annotated[str, typer.Option(metavar="TIME", help="Leave out flows before this, from the first.")] = "0s",
    end: Annotated[str | None, typer.Option(metavar="TIME", help="Leave out flows from this on, as in 2h.")] = None,
) -> None:
    """Say what a flow file or capture holds.

    testbed inspect conn.log.gz --json
    """
    from testbed.system.progress import busy

    with busy("Reading"):
        from testbed.commands.inspect import inspect_files, read_span, show

        column_map = None
        if columns:
            from testbed.config.scenario import open_columns

            column_map = open_columns(columns)
        summary = inspect_files(files, column_map, labels, read_span(begin, end))
    print(json.dumps(summary, indent=1)) if as_json else show(summary)


@app.command()
def reproduce(
    study: Annotated[
        Literal["decentralized", "federated"], typer.Argument(metavar="STUDY", help="Which published study.")
    ],
    data: Annotated[list[Path], typer.Option(metavar="FILE", help="A UNSW-NB15 file. Repeatable.")],
    out: Out = None,
) -> None:
    """Repeat a published study, and compare with its figures.

    \b
    testbed reproduce decentralized --data UNSW-NB15_1.csv --data UNSW-NB15_2.csv
    testbed reproduce federated --data training-set.csv --data testing-set.csv
    """
    from testbed.system.output_folder import claim, publishing
    from testbed.system.progress import console, watching

    with claim(out, study) as folder, watching() as view:
        module = importlib.import_module(f"testbed.commands.reproduce.{study}")
        with publishing(folder) as scratch:
            metrics = module.reproduce(data, scratch, view.progress)
    module.show(metrics)
    console.print(f"Results: {folder}", soft_wrap=True)


def _fit_address_limit() -> None:
    """glibc reserves 64 MiB of addresses for each thread, and those of Polars alone would break `ulimit -v`."""
    if platform.libc_ver()[0] != "glibc":
        return
    import ctypes
    import resource

    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        ctypes.CDLL(None).mallopt(-8, 1)  # M_ARENA_MAX
        os.environ["MALLOC_ARENA_MAX"] = "1"  # the same, for child processes


def _complain(message: str) -> None:
    if sys.stderr.isatty():  # break lines between words, and never inside a path
        wrapper = textwrap.TextWrapper(
            shutil.get_terminal_size().columns, break_long_words=False, break_on_hyphens=False
        )
        message = "\n".join(map(wrapper.fill, message.splitlines()))
    print(message, file=sys.stderr)


def main() -> None:
    _fit_address_limit()
    collect_seldom()
    atexit.register(gc.freeze)  # or Python spends a tenth of a short run on collecting what the libraries leave
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="testbed")
    except (InputError, RunError, OSError) as error:
        _complain(f"error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
    except MemoryError:
        sys.exit("error: out of memory; use a shorter recording or duration, or allow more memory")
