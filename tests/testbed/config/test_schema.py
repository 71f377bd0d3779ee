import json
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

from testbed.config.document import SHIPPED
from testbed.config.scenario import open_scenario, validate


@pytest.fixture(scope="module")
def editor(testbed):
    schema = json.loads(testbed("schema"))
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


@pytest.mark.parametrize("path", sorted(SHIPPED.rglob("*.yaml")), ids=lambda path: path.stem)
def test_a_shipped_scenario_fits_as_written_and_as_saved(editor, path):
    editor.validate(yaml.safe_load(path.read_text()))
    editor.validate(validate(open_scenario(Path(path))).plain())


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("duration: 1.5 MIN", "duraton: 1.5 MIN"),
        ("duration: 3s", "duration: 3"),
        ("duration: 3s", "duration: 3/s"),
        ("attacks: {flood: null}", "attacks: {9flood: null}"),
        ("traffic: {browsing: {rate: 3/s}}", "traffic: {browsing: {rte: 3/s}}"),
        ("traffic: {browsing: {kind: http}}", "traffic: {browsing: {kind: htp}}"),
        ("{kinds: {own: {like: dns}}, attacks: {a: {kind: own}}}", "attacks: {a: {kind: own}}"),
        ("kinds: {own: {lasts: [1s, 2s], ends: open}}", "kinds: {own: {lasts: [1s, 2s], payload: abc}}"),
        ("kinds: {own: {response: {median: 3kB, sigma: 1}}}", "kinds: {own: {response: {median: 3s, sigma: 1}}}"),
        ("traffic: {old: {kind: replay, file: a.log}}", "traffic: {old: {kind: http, train: 50%}}"),
        ("topology: {links: {default: {rate: 1Gbit}}}", "topology: {links: {default: {rate: 1GB}}}"),
        ("faults: [{at: 1s, for: 2s, stop_host: web1}]", "faults: [{at: 1s, length: 2s, stop_host: web1}]"),
        ("detectors: {run: cusum}", "detectors: {run: cusun}"),
        ("detectors: {run: [{use: ppo, name: a, hidden: 8}]}", "detectors: {run: [{use: ppo, name: a, hiden: 8}]}"),
        ("detectors: {run: [{use: cusum, pooled: true}]}", "detectors: {run: [{use: ppo, pooled: true}]}"),
        ("detectors: {run: [{use: 'a.py:B', any: 1}]}", "detectors: {run: [{use: always, any: 1}]}"),
    ],
)
def test_a_slip_is_marked(editor, right, wrong):
    editor.validate(yaml.safe_load(right))
    assert not editor.is_valid(yaml.safe_load(wrong))
