import numpy as np
import polars as pl
import pytest

SETTINGS = {
    "duration": "6s",
    "attacks__campaign": "{at: 1s, rate: 5/s}",
    "detectors__window": "1s",
    "detectors__false_alerts": "600/h",
    "detectors__run": "[cusum_pooled, {use: always, hosts: [amsterdam, nl_gate, carrier]}]",
    "gossip__deadline": "800ms",
    "faults": "[{at: 1.5s, tamper: fr, mode: impersonate}, {at: 2.5s, link: north, down: true}]",
}


@pytest.fixture(scope="module")
def simulated(testbed):
    return testbed.run("consortium", **SETTINGS)


def test_gossip_crosses_nats_and_goes_round_a_dead_link(simulated):
    gossip = simulated.metrics["gossip"]
    figures = gossip["organisations"]
    assert (gossip["peer_groups"], figures["within"]["coverage"], figures["between"]["coverage"]) == (4, 1, 1)
    assert figures["within"]["complete_ms"]["p99"] == pytest.approx(1, abs=0.01)
    assert figures["between"]["complete_ms"]["p99"] == pytest.approx(1 + 44 + 1, abs=0.01)  # Paris to Amsterdam
    assert figures["false_reports"] == {"sent": 20, "dropped": 20, "dropped_from": {"fr": 20}}
    assert [*simulated.metrics["detectors"]["cusum_pooled"]["per_organisation"]] == ["nl", "fr", "es", "it", "at"]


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
    assert figures["false_reports"]["dropped_from"] == {"fr": figures["false_reports"]["sent"]}
    real, modelled = (run.table("scores").filter(detector="cusum_pooled")["score"] for run in (emulated, simulated))
    assert np.corrcoef(real, modelled)[0, 1] > 0.95
    real, modelled = (
        run.table("windows").group_by("host", maintain_order=True).agg(pl.sum("packets_in", "packets_out")).drop("host")
        for run in (emulated, simulated)
    )
    assert real.to_numpy() == pytest.approx(modelled.to_numpy(), rel=0.03, abs=5)
