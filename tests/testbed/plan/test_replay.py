import hashlib
import json
import struct
from pathlib import Path

import numpy as np
import pytest
from scapy.layers.inet import ICMP, IP, TCP, UDP
from scapy.layers.inet6 import IPv6

from notation import InputError
from testbed.commands.score import rescore
from testbed.commands.sweep import run_document
from testbed.config.scenario import open_scenario
from testbed.plan.site import open_site
from testbed.plan.truth import find_truth
from testbed.plan.workload import plan_run
from testbed.system.progress import View
from traffic.flows import FIN, MIDSTREAM, UNLABELLED

A, B = "192.0.2.1", "198.51.100.2"
USUAL = {"start": 0, "duration": 0.5, "src": A, "sport": 4000, "dst": B, "dport": 80, "proto": "tcp", "state": "closed"}
USUAL |= {"packets_out": 5, "packets_back": 4, "bytes_out": 500, "bytes_back": 2000, "label": "benign"}
THROUGH_THE_SHOP = (
    "duration=null",
    "traffic={browsing: null, lookups: null, recorded: {kind: replay, from: client, to: store, train: 50%}}",
    "attacks.flood={at: 20s, for: 10s}",
)


def steady(seconds=150, **changes):
    return [{"start": n and n + 0.25, "sport": 2000 + n} | changes for n in range(seconds)]


@pytest.fixture
def log(tmp_path):
    def write(rows):
        lines = [USUAL, *((USUAL | row).values() for row in rows)]
        (tmp_path / "log.csv").write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
        return tmp_path / "log.csv"

    return write


@pytest.fixture
def capture(tmp_path):
    def write(timed):
        records = [
            struct.pack("<4I", *divmod(round(time * 1e6), 10**6), len(packet), len(packet)) + packet
            for time, packet in sorted((time, bytes(packet)) for time, packet in timed)
        ]
        (tmp_path / "x.pcap").write_bytes(
            struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 101) + b"".join(records)
        )
        return tmp_path / "x.pcap"

    return write


def document(path, *settings, scenario="replay", **replay):
    changes = [f"traffic.recorded.{key}={value}" for key, value in replay.items()]
    return open_scenario(Path(scenario), ["detectors.run=[cusum]", *settings, *changes], [path])


def site_of(*arguments, **options):
    return open_site(document(*arguments, **options))


def run(path, *settings, **options):
    return run_document(document(path, *settings, **options), "simulate", path.parent / "run", View())[1]


def sent(site):
    return np.concatenate(list(plan_run(site).packets(60)))


def test_flows_without_packets_are_sent_as_one_and_stay_attacks(log):
    empty = {"packets_out": 0, "packets_back": 0, "bytes_out": 0, "bytes_back": 0, "state": "midstream"}
    metrics = run(log([*steady(), {"start": 130, "label": "ddos"} | empty]))
    assert metrics["packets"]["sent"] == 30 * 9 + 1
    assert [attack["name"] for attack in metrics["detectors"]["cusum"]["per_attack"]] == ["ddos"]
    assert any("1 flows have a packet count of 0" in note for note in metrics["notes"])


def test_bursts_of_one_label_that_overlap_across_hosts_are_one_attack(log):
    def burst(host, start, label="ddos"):
        return [{"start": start + n, "dst": f"198.51.100.{host}", "label": label} for n in range(10)]

    site = site_of(
        log([*steady(200), *burst(2, 164), *burst(3, 171), *burst(4, 178), *burst(5, 189), *burst(2, 166, "scan")])
    )
    attacks = find_truth(site, plan_run(site)).attacks
    assert [(a.name, len(a.agents), int(a.end - a.start)) for a in attacks] == [
        ("ddos", 3, 23),
        ("scan", 1, 9),
        ("ddos", 1, 9),
    ]


@pytest.mark.parametrize("state", ["closed", "open", "reset", "half_open", "refused", "midstream"])
def test_flow_seen_only_from_its_server_keeps_its_packets_and_bytes(log, state):
    packets = sent(site_of(log(steady(packets_out=0, bytes_out=0, state=state))))
    assert packets["back"].all() and (len(packets), packets["size"].sum()) == (30 * 4, 30 * 2000)


def test_sizes_that_no_packet_can_have_are_changed_and_counted(log):
    site = site_of(log([*steady(), {"start": 130, "bytes_out": 5}, {"start": 131, "bytes_back": 10**6}]))
    assert sent(site)["size"].sum() == 30 * 2500 + (5 * 40 + 2000) + (500 + 4 * 1500)
    assert [note[:18] for note in site.source.notes] == ["1 flows have fewer", "1 flows have more "]


def test_packets_due_after_the_end_are_counted(log):
    metrics = run(log([*steady(), {"start": 149, "duration": 10**6, "proto": "udp"}]))
    assert metrics["packets"]["sent"] == 30 * 9 + 1
    assert "8 packets are not sent, as their flows outlast the run." in metrics["notes"]


def test_capture_keeps_sizes_flags_and_timing_even_in_a_connection_that_began_earlier(capture):
    ways = [IP(src=A, dst=B) / TCP(sport=4000, flags="A"), IP(src=B, dst=A) / TCP(sport=80, dport=4000, flags="PA")]
    timed = [(n + n % 7 / 10, ways[n % 2] / bytes(n)) for n in range(1, 150)]
    site = site_of(capture([(0, IP(src=A, dst=B) / TCP(sport=4000)), *timed]))
    packets, flows = sent(site), plan_run(site).flows
    assert packets["time"] + 120 == pytest.approx([time for time, _ in timed[119:]])
    assert packets[["size", "flags", "back"]].tolist() == [
        (40 + n, 24 if n % 2 else 16, n % 2) for n in range(120, 150)
    ]
    assert flows[["packets_out", "packets_back", "state"]].tolist() == [(15, 15, MIDSTREAM)]


def test_capture_packets_are_made_to_fit_the_links(capture):
    odd = [
        IP(src=A, dst=B) / TCP(seq=2**32 - 1000, flags="FA") / bytes(4000),
        IP(src=A, dst=B, proto=47),
        IP(src=A, dst=B) / ICMP(type=3) / bytes(28),
        IPv6(src="2001:db8::1", dst="2001:db8::2") / UDP() / bytes(10),
    ]
    path = capture([*((n, IP(src=B, dst=A) / UDP()) for n in range(0, 150, 50)), *enumerate(odd, 146)])
    packets = sent(site := site_of(path))
    assert packets["size"].tolist() == [1500, 1500, 1120, 28, 56, 58]
    assert packets["seq"][:3].tolist() == [2**32 - 1000, 460, 1920]
    assert (packets["flags"][:3] & FIN).tolist() == [0, 0, FIN]
    assert sum(note.startswith("1 packets are") for note in site.source.notes) == 2


def test_speed_range_and_gaps_shape_the_clock(log):
    path = log([*steady(400), *({"start": 10_000 + n} for n in range(400))])
    trace = site_of(path, speed=2, begin="100s", end="10100s", longest_gap="10s").source
    assert trace.skipped == {"outside the time range": 100 + 300}
    assert np.diff(trace.flows["start"]).tolist() == [0.5] * 299 + [10] + [0.5] * 99
    assert set(trace.flows["duration"]) == {0.25}


def test_a_gap_in_a_capture_is_idle_only_if_no_packet_is_in_it(capture):
    talk = [(n, IP(src=A, dst=B) / UDP()) for n in range(0, 300, 10)]
    trace = site_of(capture([*talk, (1000, IP(src=A, dst=B) / UDP(dport=9))]), speed=2, begin="20s").source
    assert np.diff(trace.script["time"]).tolist() == [5] * 27 + [60]
    assert trace.flows[["start", "duration"]].tolist() == [(0, 135), (195, 0)]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"speed": 10}, "too short to learn from"),
        ({"train": "10%"}, "too short to learn from"),
        ({"begin": "1h"}, "the last flow starts at 149.25s"),
        ({"begin": "9s", "end": "0s"}, "not after `begin`"),
        ({"to": "web"}, "a topology of your own"),
    ],
)
def test_replay_that_cannot_work_says_why(log, options, cause):
    with pytest.raises(InputError, match=cause):
        site_of(log(steady()), **options)


def test_too_many_packets_to_learn_from_are_refused(log):
    with pytest.raises(InputError, match="packets to learn from is over the limit"):
        site_of(log([{"packets_out": 2**31 - 1}, *steady()]))


def test_group_addresses_receive_but_are_not_monitored(log):
    groups = [{"start": 140, "dst": group, "proto": "udp"} for group in ("224.0.0.5", "ff02::1", "255.255.255.255")]
    site = site_of(log(steady() + groups))
    assert site.names == [B] and len(sent(site)) == 33 * 9


def test_thousands_of_remote_addresses_share_a_few_senders(log):
    rows = [{"start": n / 20, "src": f"10.{n // 250}.{n % 250}.7"} for n in range(3000)]
    site = site_of(log(rows), f"detectors.hosts=[{B}, 10.11.0.7]")
    workload = plan_run(site)
    assert site.names == ["10.11.0.7", B] and site.plan.hosts == 2 + len(site.plan.carriers)
    assert len(np.unique(workload.public)) == len(workload.flows) == 600


def test_unlabelled_flow_leaves_both_of_its_ends_unscored(log):
    site = site_of(log([*steady(), {"start": 130, "label": "unlabelled"}]), f"detectors.hosts=[{A}, {B}]")
    label = find_truth(site, plan_run(site)).label
    assert np.argwhere(label).tolist() == [[0, 3], [1, 3]] and label.min() == UNLABELLED


def test_without_labels_there_are_alerts_and_no_accuracy(log):
    burst = [{"start": 135 + n / 100, "sport": 9000 + n, "label": ""} for n in range(500)]
    metrics = run(log(steady(label="") + burst), "detectors.run=[ppo]")
    assert list(metrics["detectors"]) == ["cusum", "autoencoder"]
    for result in metrics["detectors"].values():
        assert result["alerting_windows"] > 0
        assert {result[key] for key in ("caught", "false_alerts_per_hour", "precision", "f1", "roc_auc")} == {None}


@pytest.mark.parametrize(("label", "known"), [("benign", True), ("", False)])
def test_recording_is_the_background_of_a_generated_attack_behind_a_nat(log, label, known):
    path = log(steady(300, label=label))
    metrics = run(path, *THROUGH_THE_SHOP, "detectors.hosts=web", scenario="dos")
    result = metrics["detectors"]["cusum"]
    assert (result["attacks"], result["caught"]) == (1, 1)
    assert [result[key] is not None for key in ("precision", "f1", "false_alerts_per_hour")] == [known] * 3


def test_unlabelled_recording_is_scored_by_a_detector_that_learnt_from_another(log, tmp_path):
    log([*steady(), *({"start": n, "label": "scan"} for n in (30, 100))]).rename(tmp_path / "labelled.csv")
    (other := tmp_path / "other.yaml").write_text("extends: replay\ntraffic: {recorded: {file: labelled.csv}}")
    settings = f"detectors.training.scenario={other}", "detectors.run=[{use: ppo, updates: 2}]"
    metrics = run(log(steady(label="")), *settings, train="10%")
    assert list(metrics["detectors"]) == ["ppo"] and metrics["detectors"]["ppo"]["f1"] is None
    assert metrics["packets"]["sent"] == 135 * 9


def test_score_repeats_a_replay_and_refuses_changed_data(log, tmp_path):
    path = log([*steady(), {"start": 130, "label": "scan"}])
    metrics, digest = run(path), hashlib.sha256(path.read_bytes()).hexdigest()
    assert digest in (tmp_path / "run" / "manifest.json").read_text()
    metrics["detectors"]["cusum"]["gossip"] = None  # its floats are not sent again
    assert rescore(tmp_path / "run", ["cusum"], tmp_path / "again", View())[1]["detectors"] == metrics["detectors"]
    log(steady())
    with pytest.raises(InputError, match=r"log\.csv has changed"):
        rescore(tmp_path / "run", ["cusum"], tmp_path / "later", View())


def test_no_flow_of_a_public_log_vanishes(shared_data):
    trace = site_of(shared_data / "flows" / "iot23-34-1.conn.log.labeled").source
    assert (len(trace.flows), (trace.flows["attack"] > 0).sum()) == (23_145, 21_222)
    assert (trace.flows["packets_out"] + trace.flows["packets_back"]).min() == 1


def test_flows_of_a_log_that_counts_minutes_do_not_pile_up_on_the_minute(log):
    trace = open_site(document(log([{"start": 60 * (n // 100), "sport": 2000 + n} for n in range(400)]))).source
    assert np.bincount((trace.flows["start"] // 3).astype(int)).max() < 20
    assert "whole minutes" in " ".join(trace.notes)


def test_seeds_of_one_recording_are_not_taken_for_new_evidence(log):
    rows = steady(300) + [{"start": start + 0.5, "sport": 9, "label": "scan"} for start in (20, 200, 245)]
    path, sweep = log(rows), "sweep={seed: [1, 2, 3]}"
    metrics = run(path, sweep)
    result = metrics["groups"][0]["detectors"]["cusum"]
    once = json.loads((path.parent / "run/cells/0001/metrics.json").read_text())["detectors"]["cusum"]
    assert result["time_to_detect_s"] and result["time_to_detect_interval"] is None
    assert result["false_alerts_interval"][1] > 3.6 / once["attack_free_hours"]
    assert "not the budget" in metrics["notes"][0] and "same recording" in metrics["notes"][1]
    with pytest.raises(InputError, match="before a change"):
        run(log(rows[1:]), sweep)


def test_a_private_federation_holds_each_recorded_window_once(log):
    detector = "detectors.run=[{use: federated, rounds: 1, hosts: web, privacy: {mechanism: laplace}}]"
    metrics = run(log(steady()), *THROUGH_THE_SHOP, detector, scenario="dos")
    assert set(metrics["federation"]["federated"]["records"].values()) == {19}  # three quarters of half of 50
