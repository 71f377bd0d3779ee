import pytest

from notation import InputError
from testbed.config.scenario import open_scenario, validate
from traffic.readers import read

EPOCH = 1_700_000_000  # 2023-11-14 22:13:20 UTC
A, B, C, SIX = "192.0.2.1", "198.51.100.2", "192.0.2.77", "2001:db8::1"
# One a second: client, server, port.
FLOWS = [(A, B, 80), (A, B, 53), (B, A, 80), (C, B, 80), (SIX, B, 80), (A, B, 80)]
HEADER = "start,duration,src,dst,sport,dport,proto,state,packets_out,packets_back,bytes_out,bytes_back\n"


@pytest.fixture
def log(tmp_path):
    rows = [
        f"{EPOCH + at},9,{src},{dst},4000,{port},tcp,open,3,2,200,900\n" for at, (src, dst, port) in enumerate(FLOWS)
    ]
    (path := tmp_path / "flows.csv").write_text(HEADER + "".join(rows))
    return path


@pytest.fixture
def with_file(log, tmp_path):
    def load(text):
        (path := tmp_path / "labels.csv").write_text(text)
        return read([log], labels=path)

    return load


@pytest.mark.parametrize(
    ("rules", "attacks"),
    [
        ([], [0, 0, 0, 0, 0, 0]),
        ([{"src": A}], [1, 1, 0, 0, 0, 1]),
        ([{"src": A, "dst": B, "start": "2023-11-14 22:13:21", "end": EPOCH + 2}], [0, 1, 1, 0, 0, 0]),
        ([{"start": "2023-11-14T23:13:24+01:00"}], [0, 0, 0, 0, 1, 1]),
        ([{"src": ["192.0.2.64/26", "2001:db8::/32"]}], [0, 0, 0, 1, 1, 0]),
        ([{"dst": B, "dport": 53, "proto": "tcp"}], [0, 1, 0, 0, 0, 0]),
        ([{"dst": B}, {"name": "scan", "src": C}, {"name": "unlabelled", "src": SIX}], [1, 1, 0, 2, -1, 1]),
    ],
)
def test_a_schedule_labels_the_flows_that_it_names(log, rules, attacks):
    recording = read([log], labels=rules)
    assert (recording.flows["attack"].tolist(), recording.notes) == (attacks, [])


@pytest.mark.parametrize(
    "text",
    [
        f"name,src,dst,start,end\nflood,{A},{B},2023-11-14 22:13:21,2023-11-14 22:13:22\n",
        f"Log\n\nVictim;Attack;Attacker;Start time;End time;Notes\n{B};flood;{A};{EPOCH + 1};{EPOCH + 2};x\n;;;;;\n",
        "attack\tsrc\tstart\tend\nflood\t\t14/11/2023 22:13:21\t14/11/2023 22:13:22",
    ],
)
def test_a_schedule_may_be_a_table(with_file, text):
    recording = with_file(text)
    assert (recording.flows["attack"].tolist(), recording.categories) == ([0, 1, 1, 0, 0, 0], ["flood"])


def test_a_rule_that_matches_nothing_is_named(log):
    (note,) = read([log], labels=[{"src": A}, {"name": "late", "start": "2023-11-14 23:13:20"}]).notes
    assert '1 of the 2 label rules, such as "late"' in note and "2023-11-14 22:13:20 UTC" in note


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("name,attacker\nflood,mallory\n", 'labels.csv:2: attacker: "mallory" is not an address'),
        (f"name,start,end\nflood,{EPOCH + 1},{EPOCH}\n", "labels.csv:2: `end` is before `start`"),
        (f"name,start,bot address\nflood,{EPOCH},{A}\n", 'no column "bot address"'),
        (f"name,start,end\nflood,{EPOCH}\nscan,{EPOCH},{EPOCH}\n", "too few cells"),
        ("name,start\nflood,01/02/2023 10:00\n", "ambiguous date"),
        ("name,start\nflood,45244.9\n", "not a date or a Unix time"),
        ("0\n1\n", "fits only a capture"),
    ],
)
def test_a_bad_schedule_is_refused_with_its_cause(with_file, text, cause):
    with pytest.raises(InputError, match=cause):
        with_file(text)


@pytest.mark.parametrize("labels", ["labels.csv", "[{name: flood, start: 2023-11-14 22:15:00, end: 1700000109}]"])
def test_a_replay_takes_labels(make_site, tmp_path, labels):
    rows = [f"{EPOCH + at}.5,1,{A},{B},4000,80,tcp,open,3,2,200,900\n" for at in range(200)]
    (tmp_path / "flows.csv").write_text(HEADER + "".join(rows))
    (tmp_path / "labels.csv").write_text(f"name,start,end\nflood,{EPOCH + 100},{EPOCH + 109}\n")
    scenario = tmp_path / "labelled.yaml"
    scenario.write_text(f"extends: replay\ntraffic:\n  recorded:\n    file: flows.csv\n    labels: {labels}\n")
    trace = make_site(scenario=scenario).source
    assert (trace.categories, trace.flows["attack"].tolist()) == (["flood"], [0] * 100 + [1] * 9 + [0] * 91)


def test_a_slip_in_a_rule_is_located(tmp_path):
    (path := tmp_path / "slip.yaml").write_text("extends: replay\ntraffic:\n  recorded:\n    labels:\n    - scr: x\n")
    with pytest.raises(InputError, match=r'slip.yaml:5: traffic.recorded.labels.0.scr: .*did you mean "src"'):
        validate(open_scenario(path))
