"""Real servers, programs and Suricata inside the seal. One short run serves most of the tests."""

import json
import os
import subprocess
import time

import polars as pl
import psutil
import pytest
from scapy.layers.inet import TCP
from scapy.utils import rdpcap

from notation import InputError

SCENARIO = """
extends: outage
duration: 9s
topology:
  subnets:
    outside: {hosts: {client: 2, bot: 1}}
    shop: {hosts: {web: 2, app: 1}}
servers:
  site: {connections: 8, patience: 2s}
  mine: {hosts: app, port: 8000, run: "python3 -m http.server {port}", folder: /usr, patience: 2s}
traffic:
  browsing: {rate: 15/s}
  calls: {kind: http, from: client, to: app, port: 8000, rate: 4/s}
  lookups: {kind: dns, from: client, to: app, rate: 5/s}
  fetch: {kind: program, from: client1, to: store, run: "curl -sS -r 0-4999 -o /dev/null -w %{size_download} http://{to}/"}
  who: {kind: program, from: bot, run: "grep -E ^(Uid|CapEff|CapPrm|NoNewPrivs) /proc/self/status"}
  words: {kind: program, from: bot, run: "echo '{host}; $(id)' > *"}
attacks:
  hold: {rate: 60/s, at: 2s, for: 8s}
  pings: {kind: program, from: bot, to: app, run: "ping -i 0.2 {to}", at: 1s, for: 2s}
pcaps: [web1, store]
detectors: {window: 1s, false_alerts: 60/h, hosts: [web, app], run: [{use: suricata, hosts: [web1, app, store]}]}
"""
IDLE = {"duration": "3s", "attacks": "null", "detectors": "{run: [always], window: 1s, false_alerts: 120/h}"}


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    path = tmp_path_factory.mktemp("servers") / "servers.yaml"
    path.write_text(SCENARIO)
    return path


@pytest.fixture(scope="module")
def real(testbed, scenario):
    return testbed.run(scenario, "emulate")


@pytest.fixture(scope="module")
def modelled(testbed, scenario):
    left_out = dict.fromkeys(("traffic.fetch", "traffic.who", "traffic.words", "attacks.pings", "pcaps"), "null")
    return testbed.run(scenario, **left_out, servers__mine__run="null")


def printed(run, name):
    return (run.folder / "programs" / f"{name}.log").read_text()


def test_held_connections_deny_real_service(real):
    [attack] = real.metrics["service"]["per_attack"][-1:]
    assert attack["before"]["served"] == 1 and attack["during"]["served"] < 0.6
    assert attack["lost_before_alert"]["suricata"] < attack["lost"]
    assert "worker_connections are not enough" in printed(real, "servers.site.web1")
    table = real.table("service")
    assert (len(table), table["requests"].sum()) == (9, real.metrics["service"]["requests"])


def test_the_model_agrees_request_by_request(real, modelled):
    one, other = (run.table("requests").filter("counted") for run in (real, modelled))
    assert one["flow"].equals(other["flow"]) and len(one) > 100
    assert (one["outcome"] == other["outcome"]).mean() > 0.9
    assert (one["latency_s"] / other["latency_s"]).median() == pytest.approx(1, abs=0.2)


def test_scheduled_frames_draw_no_answer_from_a_hosts_kernel(real, modelled):
    assert real.table("windows")["udp"].sum() == pytest.approx(modelled.table("windows")["udp"].sum(), abs=2)
    pinged = real.table("packets").filter(proto=1)
    assert pinged["outgoing"].sum() == (~pinged["outgoing"]).sum() > 3


def test_your_own_server_answers_the_same_flows(real):
    flows = real.table("flows").with_row_index("flow").filter(dport=8000)
    calls = real.table("requests").filter("counted", pl.col("flow").is_in(flows["flow"].to_list()))
    assert set(calls["outcome"]) == {"served"}
    assert printed(real, "servers.mine.app1").count('"GET / HTTP/1.1" 200') >= len(calls) > 10
    assert "took servers.mine for nginx" in " ".join(real.metrics["notes"])


def test_programs_run_without_root_or_a_shell(real):
    assert printed(real, "traffic.fetch.client1") == "5000"
    assert printed(real, "traffic.words.bot1") == "bot1; $(id) > *\n"
    status = dict(line.split()[:2] for line in printed(real, "traffic.who.bot1").splitlines())
    assert status.pop("Uid:") != "0"
    assert status == {"CapEff:": "0" * 16, "CapPrm:": "0" * 16, "NoNewPrivs:": "1"}


def test_a_program_that_attacks_is_labelled_stopped_and_caught(real):
    ended = {own["name"]: own for own in real.metrics["programs"]}
    assert (ended["traffic.fetch"]["status"], ended["attacks.pings"]["status"]) == (0, None)
    [span] = (attack for attack in real.manifest["attacks"] if attack["name"] == "pings")
    assert (span["start_s"], span["end_s"] - span["start_s"]) == (ended["attacks.pings"]["start_s"], pytest.approx(2))
    assert real.metrics["detectors"]["suricata"]["per_name"]["pings"]["caught"] == 1
    assert "bytes from" in printed(real, "attacks.pings.bot1")
    assert "Many pings" in " ".join(real.table("alerts").filter(host="app1")["reason"])


def test_suricata_is_timed_by_its_alerts_on_both_engines(real, modelled):
    live, offline = (run.metrics["detectors"]["suricata"] for run in (real, modelled))
    assert live["calibrated_by"] == "budget" and live["cost"]["memory_mib"] > 10
    times = [own["per_name"]["hold"]["time_to_detect_s"] for own in (live, offline)]
    assert 0 < times[1] < 0.5 and times[0] == pytest.approx(times[1], abs=0.15)
    assert "{count}" not in (real.folder / "models/suricata/suricata.rules").read_text().split("\n", 2)[2]


def test_pcaps_hold_the_real_payloads(real):
    nodes = real.table("nodes").with_row_index("node")
    for name in ("web1", "store"):
        frames = rdpcap(str(real.folder / f"pcaps/{name}.pcap"))
        [node] = nodes.filter(name=name)["node"]
        assert sum(frame.time < 8 for frame in frames) == pytest.approx(
            len(real.table("packets").filter(pl.col("time") < 8, node=node)), abs=5
        )
        starts = {bytes(frame[TCP].payload)[:12] for frame in frames}
        assert {b"GET / HTTP/1", b"HTTP/1.1 206"} <= starts


def test_another_ids_is_scored_from_its_alerts(testbed, real, tmp_path):
    start = real.manifest["attacks"][-1]["start_s"]
    (tmp_path / "mine.csv").write_text(f"time,host,reason\n{start + 1.25},web1,too many\n")
    testbed("score", real.folder, "--alerts", tmp_path / "mine.csv", "--out", tmp_path / "out")
    scored = json.loads((tmp_path / "out/metrics.json").read_text())["detectors"]["mine"]
    assert scored["per_name"]["hold"]["time_to_detect_s"] == pytest.approx(1.25)


def test_a_server_that_dies_fails_the_run_with_its_last_lines(testbed):
    server = """{run: "sh -c 'echo no database; exit 3'", folder: /}"""
    message = testbed("run", "outage", "--out", testbed.folder(), status=1, servers__site=server, **IDLE)
    assert "servers.site on web" in message and "ended with status 3" in message and "no database" in message


def test_a_starved_program_makes_the_run_invalid_and_no_harm_is_reported(testbed):
    spinners = "sh -c 'for n in 1 2 3 4; do timeout --foreground 9 sha1sum /dev/zero & done; wait'"
    command = f"taskset -c {min(os.sched_getaffinity(0))} chrt --idle 0 {spinners}"
    program = f'{{kind: program, from: client1, run: "{command}", folder: /}}'
    run = testbed.run("outage", "emulate", status=1, traffic__spin=program, **IDLE)
    assert any("traffic.spin on client1 waited for a processor" in why for why in run.metrics["invalid_reasons"])
    assert run.metrics["service"] is None and not (run.folder / "service.parquet").exists()


def test_the_prompt_opens_beside_a_run_and_a_kill_leaves_nothing(testbed):
    daemon = '{kind: program, from: client1, run: "setsid sleep 300", folder: /}'
    command = testbed.argv("shell", "outage", "--live", "--out", testbed.folder(), **IDLE | {"duration": "300s"})
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*command, "--set", f"traffic.daemon={daemon}"], **streams) as shell:
        try:
            shell.stdin.write("client1 curl -s -r 0-9 -o /dev/null -w 'status %{http_code}\\n' store\n")
            shell.stdin.flush()
            assert any("status 206" in line for line in shell.stdout)
            started = psutil.Process(shell.pid).children(recursive=True)
            servers = [
                own.pid for own in psutil.process_iter(["name"]) if own in started and own.info["name"] == "nginx"
            ]
            assert len({os.readlink(f"/proc/{pid}/ns/net") for pid in servers}) == 4
        finally:
            shell.kill()
    give_up = time.monotonic() + 60
    while (left := [own for own in started if _lives(own)]) and time.monotonic() < give_up:
        time.sleep(0.05)
    assert not left  # and a namespace with no name ends with its last process


def _lives(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_check_shows_the_commands_and_runs_none(testbed, scenario, tmp_path):
    shown = testbed("check", scenario, traffic__who__run=f"touch {tmp_path}/ran")
    assert "servers.mine runs `python3 -m http.server 8000` in /usr on app1" in shown
    assert "servers.site runs nginx on web1 and 1 more" in shown and "http://203.0.113.101/" in shown
    assert f"traffic.who runs `touch {tmp_path}/ran` in" in shown and f"in {scenario.parent} on bot1" in shown
    assert not (tmp_path / "ran").exists()
    assert 'no folder "/no/such"' in testbed("check", scenario, status=2, traffic__who__folder="/no/such")


def test_simulation_refuses_programs_by_name(testbed, scenario):
    message = testbed("run", scenario, "--engine", "simulate", "--out", testbed.folder(), status=2)
    assert "traffic.fetch: simulation cannot run a program" in message


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("slowdown=2", "cannot stretch TCP's timers"),
        ("servers.other={hosts: web2}", "servers.site already has port 80 on web2"),
        ("servers.site.hosts=wbe", 'did you mean "web"'),
        ("""servers.site.run="echo 'x" """, "no closing quotation"),
        ("traffic.who.run=ping {to}", "there is no target"),
        ("traffic.who.rate=3/s", "traffic.who.rate: unknown key"),
        ("attacks.pings.fro=bot", 'did you mean "f'),
        ("pcaps=wb1", 'did you mean "web1"'),
        ("detectors.run=[{use: suricata, hosts: gateway}]", "only on hosts and balancers"),
        ("detectors.thresholds={suricata: 3}", "its `rules`"),
    ],
)
def test_bad_settings_are_named(make_site, scenario, change, message):
    with pytest.raises(InputError, match=message):
        make_site(change, scenario=scenario)
