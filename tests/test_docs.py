"""The commands and examples of the README and of every page in docs/. docs/contributing.md lists the rules."""

import json
import os
import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml
from typer.main import get_command

from notation import InputError
from testbed.cli import app
from testbed.config.scenario import open_scenario, validate
from testbed.reference import reference

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
SHIPPED = sorted(ROOT.glob("scenarios/*.yaml"))
SMALL = ROOT / "tests/small.yaml"
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
SHELL = ("", "sh", "bash")
CALL = re.compile(
    r'(?:^|&& )(?:sudo )?(?:\S*python -m testbed|testbed|"\$\(which testbed\)"|scripts/(?=run )) ?(?=[a-z-])'
)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)).removeprefix("docs/"))


def blocks(page, *languages):
    return [text for language, text in FENCE.findall(page.read_text()) if language in languages]


def file_name(block):
    return (named := re.match(r"# (\S+\.\w+)\n", block)) and named[1]


def code_lines(page):
    """The lines of shell blocks, and all inline code."""
    lines = [line for block in blocks(page, *SHELL) for line in block.replace("\\\n", " ").splitlines()]
    return [" ".join(line.split()) for line in lines + re.findall(r"`([^`]+)`", FENCE.sub("", page.read_text()))]


def commands(page):
    """The arguments of each call of testbed. A synopsis has all its options, and the first of each choice."""
    for line in code_lines(page):
        for call in CALL.finditer(line):
            rest = re.split(r" (?:&&|[>|&])(?: |$)", line[call.end() :])[0]
            rest = re.sub(r"\[(--[^]|]+)[^]]*](?:\.\.\.)?", r"\1", rest)
            yield shlex.split(rest, comments=True)


def lay_out(page, folder):
    """The files of a reader who has followed the page. One invented flow log stands for all their recordings."""
    for name in ("scenarios", "examples", "tests"):
        (folder / name).symlink_to(ROOT / name)
    text = page.read_text()
    for block in blocks(page, "python", "yaml"):
        used_as = [file for file, name in re.findall(r"\b(\w+\.py):(\w+)", text) if f"class {name}" in block]
        for name in filter(None, {file_name(block), *used_as}):
            (folder / name).write_text(block)
    log = "start,duration,src,dst,sport,dport,proto,state,packets_out,packets_back,bytes_out,bytes_back,label\n"
    for second in range(900):
        label = "flood" if second % 100 > 90 else "benign"
        log += f"{second},0.5,192.0.2.{second % 5 + 1},198.51.100.1,{4000 + second},80,6,closed,5,5,600,4000,{label}\n"
    profile = "time,count\n" + "".join(f"{year}-01-01 00:00:00,{year}\n" for year in range(1990, 2030))
    for name in re.findall(r"(?<![\w./-])[\w.-]+\.(?:log|csv|pcap)(?:\.gz)?\b", text):
        (folder / name).write_text(profile if re.search("by_minute|count", name) else log)


def shorten(folder):
    """Stand-ins that take the shipped scenarios' names in that folder. All have windows of 1 s and 60 false alerts
    an hour, and learn from tests/small.yaml in 20 steps. `dos` also has that file's 6 s of light traffic."""
    for path in SHIPPED:
        run = [
            choice.model_dump(exclude_none=True) | ({"updates": 20} if hasattr(choice.options(), "updates") else {})
            for choice in validate(open_scenario(path)).detectors.run
        ]
        short = {
            "extends": str(SMALL if path.stem == "dos" else path),
            "detectors": {"window": "1s", "false_alerts": "60/h", "training": {"scenario": str(SMALL)}, "run": run},
            "gossip": {"deadline": "400ms"},
        }
        for name in (path.stem, path.name):
            (folder / name).write_text(json.dumps(short))


def follow(page, folder, program, script):
    """Run that script on the page's files, with every duration of hours cut to 5 minutes."""
    lay_out(page, folder)
    hours = re.compile(r"""(duration["']?[:=] ?["']?)\d+h""")
    for path in folder.glob("*.yaml"):
        path.write_text(hours.sub(r"\g<1>5m", path.read_text()))
    shorten(folder)
    (folder / "script").write_text(hours.sub(r"\g<1>5m", script))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run([*program, "script"], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def check(arguments):
    """Parse a command with the real command line, and `check` its scenario. Capitals stand for the reader's own."""
    cli, (verb, *rest) = get_command(app), arguments
    if verb.startswith("-"):
        assert cli.main(arguments, standalone_mode=False) == 0
        return
    assert verb in cli.commands
    if not rest or "--help" in rest:
        return
    given = cli.commands[verb].make_context(verb, rest).params
    if "scenario" in given and not str(given["scenario"]).isupper():
        options = [f"--set={change}" for change in given["changes"] or ()]
        options += [f"--data={file}" for file in given.get("data") or ()]
        assert not cli.main(["check", str(given["scenario"]), *options], standalone_mode=False)


def test_the_reference_matches_the_settings():
    assert (ROOT / "docs/reference.md").read_text() == reference() + "\n"


@each([page for page in PAGES if any(commands(page))])
def test_commands_parse_and_their_scenarios_are_valid(page, tmp_path, monkeypatch):
    lay_out(page, tmp_path)
    monkeypatch.chdir(tmp_path)
    for arguments in commands(page):
        print("testbed", *arguments)
        check(arguments)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("testbed rnu dos", "rnu"),
        ("sudo python -m testbed run dos --engin simulate", "--engin"),
        ("scripts/run scenarios/gone.yaml", "gone"),
        ("cd x && testbed audit dos --set attacks.flood.rat=1/s  # why", "rat"),
        ("testbed export RUN [--format xml|csv]", "xml"),
    ],
)
def test_a_stale_command_is_noticed(line, complaint, tmp_path):
    (page := tmp_path / "page.md").write_text(f"Try `{line}`.\n\n```sh\n{line}\n```\n")
    in_block, inline = commands(page)
    assert in_block == inline
    with pytest.raises(Exception, match=complaint):
        check(inline)


@each([page for page in PAGES if blocks(page, "yaml")])
def test_yaml_is_a_scenario_or_a_change_to_a_shipped_one(page, tmp_path, monkeypatch):
    lay_out(page, tmp_path)
    monkeypatch.chdir(tmp_path)
    for block in blocks(page, "yaml"):
        keys, errors = yaml.safe_load(block), []
        starts = [""] if {"extends", "name"} & set(keys) else [f"extends: {path.name}\n" for path in SHIPPED]
        for start in starts:
            Path("example.yaml").write_text(start + block)
            try:
                # A column map describes the reader's own file, which the invented log is not.
                validate(open_scenario(Path("example.yaml"))) if "columns:" in block else check(
                    ["check", "example.yaml"]
                )
                break
            except InputError as error:
                errors.append(str(error))
        assert len(errors) < len(starts), "\n".join([block, *errors])


@each([page for page in PAGES if not all(map(file_name, blocks(page, "python")))])
def test_python_examples_run(page, tmp_path):
    script = "\n".join(block for block in blocks(page, "python") if not file_name(block))
    follow(page, tmp_path, [sys.executable], script)


def test_the_tutorial_runs(tmp_path):
    page = ROOT / "docs/tutorial.md"
    follow(page, tmp_path, ["bash", "-e"], "\n".join(['sudo() { "$@"; }', *blocks(page, *SHELL)]))
    first, compared = (json.loads((tmp_path / name / "metrics.json").read_text()) for name in ("first", "compare"))
    assert (first["engine"], first["valid"]) == ("emulate", True)
    assert compared["groups"][0]["detectors"]["Together"]["sooner"] > 1


@each(PAGES)
def test_scripts_modules_and_paths_exist(page):
    code = "\n".join(code_lines(page))
    folders = "scripts|scenarios|examples|tests|docs|notation|topology|traffic|detector|testbed|benchmarks|\\.ci"
    made_by_the_reader = re.findall(r"Save it as `(\S+)`", page.read_text())
    paths = set(re.findall(rf"(?<![\w./-])(?:{folders})/[\w./-]*", code)) - set(made_by_the_reader)
    assert [path for path in paths if not (ROOT / path).exists()] == []
    assert [module for module in re.findall(r"python -m ([\w.]+)", code) if not find_spec(module)] == []


@each(PAGES)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", FENCE.sub("", page.read_text())):
        path = page.parent / target if target else page
        assert path.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", FENCE.sub("", path.read_text()), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_readme_links_to_every_page():
    linked = {ROOT / target for target in re.findall(r"\]\(([^)#]+)", PAGES[0].read_text())}
    assert [page for page in PAGES[1:] if page not in linked] == []
