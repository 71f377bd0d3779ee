import numpy as np
import polars as pl
import pytest

from detector.gossip.routes import ASK
from testbed.engine.outcome import MASK_BYTES, from_masks
from testbed.engine.simulate.gossip import SimulatedGossip
from testbed.plan.seeds import Purpose, RandomStreams

FAULTS = [
    "{at: 1.5s, tamper: fr, mode: impersonate}",
    "{at: 1.5s, link: north, down: true}",
    "{at: 2.5s, partition: [nl, es]}",
]
SETTINGS = {
    "duration": "4s",
    "attacks__campaign": "{at: 1s, rate: 5/s}",
    "detectors__window": "1s",
    "detectors__false_alerts": "600/h",
    "detectors__hosts": "[nl, fr, es, it, at, amsterdam, nl_gate, carrier]",
    "detectors__run": "[cusum_pooled]",
    "detectors__training__scenario": "tests/small.yaml",  # whose episodes other tests have simulated
    "gossip__deadline": "900ms",
    "faults": f"[{', '.join(FAULTS)}]",
}


def read_across_the_partition(run):
    """Of the datagrams between nl and es: whether each was read, before the partition and during it."""
    owners = run.table("nodes").filter(pl.col("agent") >= 0).sort("agent")["organisation"].fill_null("").to_numpy()
    log = run.table("gossip")
    ends = zip(owners[log["sender"]], owners[log["receiver"]], strict=True)
    log = log.filter([{*pair} == {"nl", "es"} for pair in ends])
    return [set(log.filter(when)["read"].is_not_null()) for when in (pl.col("sent") < 2.4, pl.col("window") >= 2)]


@pytest.fixture(scope="module")
def simulated(testbed):
    return testbed.run("consortium", **SETTINGS)


def test_gossip_crosses_nats_and_goes_round_a_dead_link_and_a_partition(simulated):
    gossip = simulated.metrics["gossip"]
    figures = gossip["organisations"]
    assert (gossip["peer_groups"], figures["within"]["coverage"], figures["between"]["coverage"]) == (4, 1, 1)
    assert figures["within"]["complete_ms"]["p99"] == pytest.approx(1, abs=0.01)
    assert simulated.metrics["faults"][1]["slowest_hop_ms"] == pytest.approx(44, abs=0.01)  # Paris to Amsterdam
    assert read_across_the_partition(simulated) == [{True}, {False}]
    assert figures["false_reports"] == {"sent": 12, "dropped": 12, "dropped_from": {"fr": 12}}
    assert [*simulated.metrics["detectors"]["cusum_pooled"]["per_organisation"]] == ["nl", "fr", "es", "it", "at"]
    assert (simulated.folder / "figures" / "backbone.pdf").exists()


def test_a_sensor_sees_what_passes_it(simulated):
    totals = simulated.table("windows").group_by("host").agg(pl.sum("packets_in", "packets_out"))
    seen = {host: np.array(counts) for host, *counts in totals.rows()}
    assert seen["nl_gate"] == pytest.approx(sum(seen[f"nl_web{number}"] for number in (1, 2, 3)), abs=5)
    assert (seen["nl_gate"] < seen["amsterdam"]).all()  # until the fault, Vienna's traffic passes too
    assert (seen["amsterdam"] < 2 * seen["nl_gate"]).all()
    assert seen["carrier"][::-1] == pytest.approx(sum(own for host, own in seen.items() if "web" in host), rel=0.03)


def test_an_emulated_run_gives_the_simulated_scores(testbed, simulated):
    emulated = testbed.run("consortium", "emulate", **SETTINGS)
    figures = emulated.metrics["gossip"]["organisations"]
    assert figures["between"]["coverage"] > 0.9 and emulated.metrics["health"]["rejected_datagrams"] == {}
    assert read_across_the_partition(emulated) == [{True}, {False}]
    assert figures["false_reports"]["dropped_from"] == {"fr": figures["false_reports"]["sent"]}
    real, modelled = (run.table("scores").filter(detector="cusum_pooled")["score"] for run in (emulated, simulated))
    assert np.corrcoef(real, modelled)[0, 1] > 0.95
    testbed("score", emulated.folder, "--detector", "cusum_pooled", "--out", out := testbed.folder())
    assert np.allclose(pl.read_parquet(out / "scores.parquet")["score"], real, atol=1e-3)  # so the means were right
    real, modelled = (
        run.table("windows").group_by("host", maintain_order=True).agg(pl.sum("packets_in", "packets_out")).drop("host")
        for run in (emulated, simulated)
    )
    assert real.to_numpy() == pytest.approx(modelled.to_numpy(), rel=0.03, abs=5)


def gossip_alone(site):
    """(agents, windows, peers) who heard whom, and the datagrams."""
    gossip, running = SimulatedGossip(site, np.ones(8, bool), RandomStreams(Purpose.RUN, 1)), site.running()
    heard = np.zeros(running.shape, f"V{MASK_BYTES}")
    for window in range(site.windows):
        gossip.exchange(window, running, heard, np.zeros(running.shape))
    return from_masks(heard, len(site.agents)), np.concatenate(gossip.log)


def test_long_paths_cause_no_needless_repair(make_site):
    heard, log = gossip_alone(make_site("duration=9s", "topology.links.madrid.delay=300ms", scenario="consortium"))
    assert heard.all() and not (log["kind"] == ASK).any()


def test_a_dead_colleague_silences_no_organisation_even_with_no_time_for_repair(make_site):
    settings = "duration=9s", "topology.links.madrid.delay=600ms", "gossip.deadline=1s"
    heard, _ = gossip_alone(make_site(*settings, "faults=[{at: 0s, stop_detector: nl_web1}]", scenario="consortium"))
    assert heard[3:, 1:, 1:].all()


def test_lost_reports_are_repaired(make_site):
    heard, log = gossip_alone(make_site("duration=90s", "topology.links.default.loss=1%", scenario="consortium"))
    assert heard.mean() > 0.999 and np.isnan(log["read"]).sum() > 50
