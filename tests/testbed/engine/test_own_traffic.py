"""Users' detectors that read flows or packets, share bytes and explain their alerts."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from detector.plugins import tables
from detector.window import FEATURES
from notation import InputError, RunError
from testbed.commands.audit import CHECKS
from testbed.commands.audit.subject import Audit
from testbed.commands.run import run_site
from testbed.commands.score import rescore
from testbed.engine.observation import observe
from testbed.engine.simulate.simulation import Simulation
from testbed.engine.simulate.transfers import SimulatedTransfers, Surroundings
from testbed.engine.window_meter import WindowMeter
from testbed.metrics.gossip import gossip_by_detector
from testbed.plan.seeds import Purpose, RandomStreams
from testbed.plan.truth import find_truth
from testbed.plan.workload import plan_run
from testbed.results.run_folder import RunFolder
from testbed.system.progress import View
from testbed.training import sizing
from testbed.training.data_set import DataSet
from testbed.training.episodes import make_episode
from testbed.training.prepare import prepare
from topology.plan import FORGED
from traffic.flows import ACK, PACKET, SYN, TCP

EXAMPLES = Path(__file__).parents[3] / "examples"
QUICK = ("detectors.false_alerts=120/h", "detectors.hosts=web")
OWN_ADDRESSES = ("topology.nat=null", "traffic.browsing.from=client", "traffic.lookups.from=client")
SOURCE = """
class Counter:
    needs = ["flows", "packets"]
    def score(self, window, peers):
        flows, packets = window.flows, window.packets
        assert "label" not in flows.dtype.names + packets.dtype.names and window.host.startswith("web")
        assert len(flows) == window["flows_in"] + window["flows_out"] and (packets.time < window.time).all()
        assert (flows.last >= window.time - 1.001).all()
        assert packets["size"].sum() == window["bytes_in"] + window["bytes_out"]
        self.syns = (packets["flags"] == 2).sum()
        return self.syns
    def explain(self):
        return f"{self.syns} SYNs\\n"

class Bulky:
    def __init__(self, length=16384):
        self.length = length
    def message(self, host, time):
        return f"{host} {time}".encode().ljust(16) * (self.length // 16)
    def share(self, window):
        return self.message(window.host, window.time)
    def score(self, window, peers):
        return sum(peer.payload == self.message(peer.host, window.time) for peer in peers)

class Floats:
    def share(self, window):
        return [window["syns"]]
    def score(self, window, peers):
        return len(peers)

class Blacklist:
    needs = "flows"
    def __init__(self, lowest):
        self.lowest = lowest
    def score(self, window, peers):
        return (window.flows["src"] >= self.lowest).sum()

class Unasked:
    def score(self, window, peers):
        return len(window.flows)

class Misspelt(Unasked):
    needs = "flow"
"""


@pytest.fixture(scope="module")
def mine(tmp_path_factory):
    (path := tmp_path_factory.mktemp("own") / "mine.py").write_text(SOURCE)
    return path


def running(*choices):
    return f"detectors.run={json.dumps(choices)}"


def simulate(site, models=None):
    models, workload = models or prepare(site, lambda *_: None)[0], plan_run(site)
    outcome = Simulation(site, workload, models, find_truth(site, workload), None).finish(lambda *_: None)
    return outcome, gossip_by_detector(site, models, outcome)


def test_a_reply_counts_only_once_its_opening_packet_has_arrived():
    def packet(time, port, reply):
        row = np.zeros(1, PACKET)
        row[["time", "proto", "size", "outgoing", "reply"]] = time, TCP, 40, reply, reply
        row[["src", "dst", "sport", "dport", "flags", "ack"]] = (
            (2, 1, 80, port, SYN | ACK, 1) if reply else (1, 2, port, 80, SYN, 0)
        )
        return row

    meter, seen = WindowMeter(np.zeros(1, int), ["flows", "packets"]), []
    for window, packets in enumerate([[packet(0.8, 7, True), packet(0.9, 8, True)], [packet(1.1, 8, False)]]):
        meter.feed(np.concatenate(packets, dtype=PACKET))
        [traffic] = meter.read(window, window, window + 1).traffic
        seen.append((traffic["packets"]["time"].tolist(), traffic["flows"][["src", "sport"]].tolist()))
    assert seen == [([], []), ([0.9, 1.1], [(1, 8)])]


def test_flows_and_packets_add_up_to_the_features_on_lossy_links(make_site):
    site = make_site("topology.links.default.loss=10%")
    meter = WindowMeter(site.agent_of, ["flows", "packets"])
    for seen in observe(site, plan_run(site), RandomStreams(Purpose.RUN, 1), meter=meter):
        for row, traffic in zip(seen.windows, seen.traffic, strict=True):
            features = dict(zip(FEATURES, row, strict=True))
            assert traffic["packets"]["outgoing"].sum() == features["packets_out"]
            assert traffic["flows"]["inbound"].sum() == features["flows_in"]


def test_fit_gets_labelled_flows_from_a_bounded_number_of_windows(make_site, monkeypatch):
    monkeypatch.setattr(sizing, "TRAIN_WINDOWS", 400)
    site = make_site(*QUICK)
    episodes = DataSet(site, Purpose.TRAIN, lambda *_: None, ("flows",)).episodes(site.peer_group == 0)
    flows, windows = tables.traffic_table(episodes, "flows"), tables.window_table(episodes)
    attack = flows.filter(label=1)
    assert len(flows) == windows["flows_in"].sum() and len(attack) > 1000 and attack["requests"].max() == 0
    assert (flows.filter(label=0)["requests"] > 0).mean() > 0.8
    assert attack.join(windows, on=["episode", "host", "window"])["label_right"].mean() > 0.99
    monkeypatch.setattr(tables, "MOST_ROWS", len(flows) // 3 + 1)
    assert tables.traffic_table(episodes, "flows").equals(flows.filter(pl.col("window") % 3 == 0))


def test_only_for_detectors_that_see_addresses_do_other_hosts_attack(make_site):
    site = make_site(*OWN_ADDRESSES)
    usual, varied = (make_episode(site, Purpose.TRAIN, 0, other).flows for other in (False, True))
    attackers = [{site.plan.names[n][:3] for n in f["client"][f["attack"] > 0]} for f in (usual, varied)]
    assert attackers == [{"bot"}, {"cli"}]
    assert len({frozenset(varied["client"][varied["attack"] == n]) for n in range(1, varied["attack"].max())}) > 1


@pytest.mark.parametrize("spoof", ["false", "true"])
def test_the_audit_fails_a_detector_that_knows_only_the_attackers_addresses(make_site, mine, spoof):
    plan = make_site(*OWN_ADDRESSES).plan
    blacklist = {"use": f"{mine}:Blacklist", "lowest": int(plan.address[plan.names.index("bot1")])}
    if spoof == "true":
        blacklist["lowest"] = int(FORGED[0])
    site = make_site(
        *QUICK, *OWN_ADDRESSES, f"attacks.flood={{spoof: {spoof}, rate: 5/s}}", running(blacklist, f"{mine}:Counter")
    )
    findings = CHECKS["addresses"](Audit(site, prepare(site, lambda *_: None)[0]))
    assert [passed for passed, _ in findings] == [False, True]


def test_16_kib_from_25_hosts_arrive_despite_loss_and_slow_links_delay_only_that_detector(make_site, mine):
    detectors = running(f"{mine}:Bulky", {"use": f"{mine}:Bulky", "name": "Light", "length": 32}, f"{mine}:Floats")
    models = prepare(make_site(*QUICK, detectors), lambda *_: None)[0]

    def run(*settings):
        large = "topology.subnets.shop.hosts.web=25", "duration=2s", "gossip.deadline=900ms"
        return simulate(make_site(*QUICK, *large, detectors, *settings), models)

    (_, fast), (_, slow) = run(), run("topology.links.default.rate=10Mbit")
    lossy, repaired = run("topology.links.default={rate: 10Mbit, loss: 1%}")
    assert (lossy.scores["Bulky"] == 24).all() and repaired["Bulky"]["coverage"] == 1
    least_ms = 24 * 16384 * 8 / 10e6 * 1e3
    assert fast["Bulky"]["wait_ms"] < least_ms / 4 and least_ms < slow["Bulky"]["wait_ms"] < 1.5 * least_ms
    assert slow["Light"]["wait_ms"] < 20 and slow["Floats"]["wait_ms"] < 20
    assert 24 * 16384 < slow["Bulky"]["bytes_per_agent_s"] < 1.1 * 24 * 16384
    assert slow["Light"]["bytes_per_agent_s"] == 24 * (32 + 74)


def test_a_burst_of_traffic_at_the_windows_end_delays_bytes_only_until_it_has_drained(make_site):
    site = make_site(*QUICK, "topology.links.default.rate=10Mbit")

    def waited(queued):
        transfers, congestion = SimulatedTransfers(site, "always"), np.zeros((2, 2 * len(site.plan.links)))
        congestion[0] = queued
        transfers.meet(Surroundings(congestion, np.zeros(6), 0.0))
        transfers.exchange(0, dict.fromkeys(range(6), bytes(16384)))
        return transfers.cost.deliveries["waited"][:, 0].mean()

    assert 0.02 < waited(0.06) - waited(0) < 0.06


@pytest.mark.parametrize(
    ("name", "options", "more", "message"),
    [
        ("Bulky", {"length": 65552}, [], r"mine.py:\d+: Bulky.share .* 65,552; the limit is 65,536 bytes, so share"),
        ("Unasked", {}, [], r'mine.py:\d+: Unasked raised .* put needs = "flows" in the class'),
        ("Misspelt", {}, [], "Misspelt.needs is 'flow'; write \"flows\""),
        ("Counter", {}, ["faults=[{at: 1s, poison: web1, mode: loud}]"], "a liar falsifies features only"),
    ],
)
def test_a_mistake_is_named_with_its_fix(make_site, mine, name, options, more, message):
    with pytest.raises((RunError, InputError), match=message):
        simulate(make_site(*QUICK, running({"use": f"{mine}:{name}", **options}), *more))


@pytest.fixture(scope="module")
def both_engines(make_site, mine, tmp_path_factory):
    """By engine, what a run said and its folder. It has the examples, and two detectors that check what they get."""
    examples = ["entropy.py:Entropy", "flow_classifier.py:FlowClassifier", "learned_message.py:LearnedMessage"]
    detectors = running(*(f"{EXAMPLES}/{use}" for use in examples), f"{mine}:Counter", f"{mine}:Bulky")
    site = make_site(*QUICK, detectors, "topology.nat=null", "duration=9s", "attacks.flood={at: 3s, for: 3s}")
    runs = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sizing, "TRAIN_WINDOWS", 800)
        trained = prepare(site, lambda *_: None)  # once, as the examples are not cached
        patch.setattr("testbed.commands.run.prepare", lambda *_: trained)
        for engine in ("simulate", "emulate"):
            view, said, folder = View(), [], tmp_path_factory.mktemp(engine)
            view.say = said.append
            run_site(site, engine, folder, view)
            runs[engine] = "".join(said), RunFolder(folder)
    return runs


@pytest.mark.parametrize("name", ["Entropy", "FlowClassifier", "LearnedMessage", "Counter"])
def test_the_engines_agree(both_engines, name):
    model, live = (run.table("scores").filter(detector=name)["score"] for _, run in both_engines.values())
    assert np.corrcoef(model, live)[0, 1] >= 0.98


def test_the_examples_are_short():
    lines = {path.name: len(path.read_text().splitlines()) for path in EXAMPLES.glob("*.py")}
    assert lines.pop("outliers.py") < 2 * 60 and lines.pop("train_defender.py") < 80  # two detectors, and a script
    assert max(lines.values()) < 60


def test_bytes_cross_the_real_links_whole_and_are_charged_to_their_detector(both_engines):
    for _, run in both_engines.values():
        assert (run.table("scores").filter(detector="Bulky")["score"] == 5).all()
        sent = {name: result["gossip"]["bytes_per_agent_s"] for name, result in run.metrics["detectors"].items()}
        assert sent["Counter"] == 0 < sent["FlowClassifier"] < sent["LearnedMessage"] < 5 * 4096 < sent["Entropy"]
        assert 5 * 16384 < sent["Bulky"] < 1.5 * 5 * 16384


@pytest.mark.parametrize("engine", ["simulate", "emulate"])
def test_score_gives_the_runs_own_scores_and_explanations(both_engines, mine, tmp_path, engine):
    run = both_engines[engine][1]
    out = rescore(run.folder, [f"{mine}:Counter", f"{mine}:Bulky"], tmp_path / "again", View())[0]
    scores = run.table("scores").filter(pl.col("detector").is_in(["Counter", "Bulky"]))
    assert pl.read_parquet(out / "scores.parquet").equals(scores)
    assert (
        pl.read_parquet(out / "alerts.parquet")
        .drop("time_s")
        .equals(run.table("alerts").filter(detector="Counter").drop("time_s"))
    )


def test_each_alert_that_begins_is_explained_in_the_folder_and_on_the_screen(both_engines):
    printed, run = both_engines["emulate"]
    scores = run.table("scores").filter(detector="Counter")
    begun = scores.filter(pl.col("alert") & ~pl.col("alert").shift(fill_value=False).over("host"))
    explained = begun.join(run.table("alerts"), on=["detector", "host", "window"])
    assert len(begun) and explained["reason"].to_list() == [f"{score:.0f} SYNs" for score in explained["score"]]
    assert len(explained) == len(begun) and " SYNs)" in printed
