"""Suricata's rules and their calibration, and alerts from files."""

import numpy as np
import pytest

from detector.outside.alerts import Alert
from detector.outside.suricata import Rules
from notation import InputError, RunError
from testbed.engine.observation import observe
from testbed.engine.outside import alerts_from_file, score_alerts
from testbed.engine.simulate.suricata import inspect
from testbed.metrics.detection import count_incidents
from testbed.plan.seeds import Purpose, RandomStreams
from testbed.plan.truth import Span, Truth
from testbed.plan.workload import plan_run
from testbed.training.suricata import choose_counts, running_counts
from traffic.servers import pcap

RULE = (
    r'alert tcp any any -> $HOME_NET any (msg:"a\; b"; flags:S; '
    "threshold:type both, track by_dst, count {count}, seconds 2; sid:7;)"
)


def test_the_counts_of_one_pass_say_when_suricata_would_alert(make_site, tmp_path):
    site = make_site("duration=300s", "attacks.flood=null")
    packets = [seen.packets for seen in observe(site, plan_run(site), RandomStreams(Purpose.RUN, 1))]
    (tmp_path / "my.rules").write_text(RULE)
    rules = Rules(tmp_path / "my.rules")
    matches, alerts = (
        np.array([own.time for _, logged in inspect(site, [0], text, packets) for own in logged])
        for text in (rules.matching()[0], rules.filled([7]))
    )
    assert len(alerts) > 10
    assert np.array_equal(matches[running_counts(matches, np.zeros(len(matches), np.int64), 2) == 7], alerts)


def test_suricata_fails_the_run_if_it_rejects_a_rule_or_stops_reading(make_site, monkeypatch):
    site = make_site()
    packets = [seen.packets for seen in observe(site, plan_run(site), RandomStreams(Purpose.RUN, 1))]
    with pytest.raises(RunError, match="no-such-keyword"):
        list(inspect(site, [0], "alert tcp any any -> any any (no-such-keyword; sid:1;)", packets))
    records = pcap.records
    monkeypatch.setattr(pcap, "records", lambda *arguments: records(*arguments)[:-10])
    with pytest.raises(RunError, match="Suricata failed on web1"):
        list(inspect(site, [0], RULE.replace("{count}", "1"), packets))


def test_rules_share_the_budget():
    means, budget, rng = np.array([[5], [50], [0]]), 10 / 3600, np.random.default_rng(0)
    truth = Truth(3.0, np.zeros((1, 50_000), np.int8), [])
    counts, calibration = choose_counts(rng.poisson(means, (3, 50_000)), truth, budget)
    fresh = rng.poisson(means, (3, 50_000)) >= np.array(counts)[:, None]
    assert 0.5 < count_incidents(np.flatnonzero(fresh.any(axis=0)), 3.0) / (150_000 * budget) < 1.15
    assert (calibration.method, counts[2]) == ("budget", 1) and fresh[:2].any(axis=1).all()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_rules_are_read_as_editors_save_them(tmp_path, encoding):
    text = f"# {{count}}\r\n\r\n{RULE}\r\n".replace("flags:S; ", "flags:S; \\\r\n")
    (tmp_path / "my.rules").write_bytes(text.encode(encoding))
    assert Rules(tmp_path / "my.rules").filled([9]) == f"# {{count}}\n\n{RULE.replace('{count}', '9')}\n"


@pytest.mark.parametrize(("text", "message"), [("# none", "no rule"), (RULE.replace("both", "limit"), "only as in")])
def test_rules_that_cannot_be_calibrated_are_refused(tmp_path, text, message):
    (tmp_path / "my.rules").write_text(text)
    with pytest.raises(InputError, match=message):
        Rules(tmp_path / "my.rules")


@pytest.mark.parametrize(
    "text",
    [
        "time,host,reason\n2.5,web2,scan\n",
        "\ufeffTime;Dst;Msg\r\n2,5;10.1.0.2;scan\r\n\r\n",
        '{"ts": 2.5, "id.orig_h": "10.1.0.2", "id.resp_h": "203.0.113.1", "note": "scan"}\n',
        '{"timestamp": "1970-01-01T00:00:01.0+0000", "event_type": "flow"}\n{"timestamp": '
        '"1970-01-01T01:00:02.500000+0100", "event_type": "alert", "dest_ip": "10.1.0.2", '
        '"alert": {"signature": "scan"}}',
    ],
)
def test_alerts_are_read_from_tables_and_json(make_site, tmp_path, text):
    (tmp_path / "alerts").write_text(text)
    assert alerts_from_file(make_site(), tmp_path / "alerts") == [Alert(2.5, 1, "scan")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,host\n1700000000,web1\n", "alerts:2: .* outside the run"),
        ("time,host\n1,web1\n2,client1\n", "alerts:3: 'client1' is not monitored"),
        ("time,host\nsoon,web1\n", "alerts:2"),
        ('{"time": 1, "host": "web1"}\n{"time"', "alerts:2: the line is not a JSON object"),
        ('{"host": "web1"}', "no readable time"),
    ],
)
def test_bad_alerts_are_refused_with_their_line(make_site, tmp_path, text, message):
    (tmp_path / "alerts").write_text(text)
    with pytest.raises(InputError, match=message):
        alerts_from_file(make_site(), tmp_path / "alerts")


def test_an_alert_before_the_attack_gives_no_negative_time(make_site):
    site, watched = make_site(), np.ones((8, 6), bool)
    truth = Truth(1.0, np.zeros((8, 6), np.int8), [Span("flood", 2.5, 5.0, [0, 1])])
    scored = score_alerts(site, truth, [Alert(2.1, 0, "a"), Alert(2.7, 0, "b"), Alert(2.2, 1, "c")], watched, 0)
    assert (scored.scores[:3, 2].tolist(), scored.timing.deliveries["decided"][:2, 2].tolist()) == (
        [2, 1, 0],
        [2.7, 3.0],
    )
