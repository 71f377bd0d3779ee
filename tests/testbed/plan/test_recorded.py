"""Traffic that is made from recordings: resampled sessions, rate profiles, and attacks injected among real flows."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from notation import InputError
from testbed.commands.audit import CHECKS
from testbed.commands.audit.subject import Audit
from testbed.plan.seeds import Purpose
from testbed.plan.truth import find_truth
from testbed.plan.workload import plan_run
from testbed.training.episodes import make_episode
from testbed.training.prepare import prepare
from traffic.flows import SYN
from traffic.profiles import RateProfile
from traffic.requests import payload
from traffic.schedule import Schedule

HEADER = "start,duration,src,sport,dst,dport,proto,state,packets_out,packets_back,bytes_out,bytes_back,label\n"
ONLY = "traffic={browsing: null, lookups: null}"


def write_log(path, state="closed", clients=90, gap=lambda client: 20.0):
    """Each client makes one visit of five flows, and is known by their sizes."""
    starts = np.cumsum([gap(client) for client in range(clients)])
    rows = [
        f"{start + n / 3},0.2,10.0.0.{client + 1},{2000 + n},10.9.0.1,8080,tcp,{state},7,6,700,{5000 + client},benign\n"
        for client, start in enumerate(starts)
        for n in range(5)
    ]
    path.write_text(HEADER + "".join(rows))
    return path


@pytest.fixture
def resampled(make_site, tmp_path):
    def make(*settings, state="closed"):
        stream = (
            f"{{kind: resample, file: {write_log(tmp_path / 'log.csv', state)}, from: client, to: store, rate: 20/s}}"
        )
        return make_site(ONLY, f"traffic.visitors={stream}", "duration=10m", *settings)

    return make


def test_sessions_come_whole_at_the_rate_and_are_never_both_learnt_and_scored(resampled):
    site = resampled("attacks=null", "traffic.visitors.port=8080")
    flows = plan_run(site).flows
    assert len(flows) == pytest.approx(20 * 600, rel=0.06)
    first = flows[np.flatnonzero(flows["start"] > 60)[0]]
    visit = flows[(flows["bytes_back"] == first["bytes_back"]) & (flows["client"] == first["client"])]
    assert np.isclose((visit["start"] - first["start"]) * 3, np.arange(-4, 5)[:, None], atol=1e-6).sum() == 5
    others = [make_episode(site, purpose, 0).flows for purpose in (Purpose.TRAIN, Purpose.VALIDATE)]
    sizes = [set(own["bytes_back"][own["attack"] == 0]) for own in (flows, *others)]
    assert [*map(len, sizes)] == pytest.approx([30] * 3, abs=1) and len(set().union(*sizes)) == 90


def test_generated_and_logged_flows_with_the_same_totals_have_the_same_packets(resampled):
    flows = plan_run(resampled("attacks.flood={kind: http, for: 20s}")).flows
    injected = flows[flows["attack"] > 0]
    assert {0, 1460} == set(injected["segment"]) and set(flows["segment"][flows["attack"] == 0]) == {1460}
    assert set(injected["dport"]) == set(flows["dport"])


@pytest.mark.parametrize("kind", ["resample, rate: 5/s", "replay"])
def test_beside_an_access_log_a_generated_request_differs_only_in_its_answer(make_site, tmp_path, kind):
    lines = [
        f'10.0.0.{n % 200} - - [01/Aug/2020:{n // 60:02}:{n % 60:02}:00 +0000] "GET /{n % 2 * "a"} HTTP/1.0" 200 {n}'
        for n in range(600)
    ]
    (tmp_path / "access.log").write_text("\n".join(lines))
    stream = f"traffic.visitors={{kind: {kind}, file: {tmp_path}/access.log, from: client, to: store}}"
    flows = plan_run(make_site(ONLY, stream, "duration=10m", "attacks.flood={kind: http_flood, for: 20s}")).flows
    flows = flows[payload(flows, "back") > 0]
    injected, logged = (set(payload(own, "out")) for own in (flows[flows["attack"] > 0], flows[flows["attack"] == 0]))
    assert injected == logged == {264, 265} and len(set(flows["state"])) == 1
    assert np.allclose(flows["duration"], 0.1 + payload(flows, "back") / 1e6, atol=1e-5)


def test_on_a_log_without_flags_an_injected_flood_has_none_either(resampled):
    for state, syns in (("closed", True), ("midstream", False)):
        packets = Schedule(plan_run(resampled("duration=10s", state=state)).flows).until(np.inf)
        assert (packets["flags"] & SYN).any() == syns


@pytest.mark.parametrize(("kind", "passes", "words"), [("resample", True, "are like"), ("http", False, "differ from")])
def test_the_audit_says_whether_injected_flows_are_like_the_recording(resampled, tmp_path, kind, passes, words):
    file = f", file: {tmp_path / 'log.csv'}" if kind == "resample" else ""
    site = resampled("traffic.visitors.rate=2/s", f"attacks.flood={{kind: {kind}, rate: 5/s{file}}}")
    [(passed, text)] = CHECKS["injected flows"](Audit(site, []))
    assert passed == passes and words in text


@pytest.mark.parametrize("text", ["time,count\n{}\n", "Requests by minute\n\nPERIOD;Count\n{}\n"])
def test_a_profile_multiplies_the_rate_and_has_a_mean_of_one_over_the_run(make_site, tmp_path, text):
    rows = "\n".join(
        f"2020-01-01 00:0{minute}:00{';' if ';' in text else ','}{n}" for minute, n in enumerate([99, 10, 30, 0, 99])
    )
    (tmp_path / "load.csv").write_text(text.format(rows))
    profile = f"traffic.browsing={{rate: 50/s, profile: {{file: {tmp_path}/load.csv, begin: '2020-01-01 00:01:00'}}}}"
    flows = plan_run(make_site(profile, "traffic.lookups=null", "attacks=null", "duration=3m")).flows
    assert np.bincount((flows["start"] // 60).astype(int), minlength=3) == pytest.approx([2250, 6750, 0], rel=0.06)
    with pytest.raises(InputError, match=r"profile.begin: the table runs from 2020-01-01 00:00:00 to .*00:05:00"):
        make_site(profile, "duration=5m")


@given(st.lists(st.integers(1, 99), min_size=2, max_size=30), st.floats(0, 1), st.floats(1, 5000))
def test_any_stretch_of_a_profile_has_a_mean_of_one(counts, where, duration):
    times = np.arange(len(counts)) * 60.0
    load = RateProfile(times - where * times[-1], np.array(counts, float)).of_run(duration)
    assert load.at(np.linspace(0, duration, 20_000, endpoint=False)).mean() == pytest.approx(1, rel=0.02)


@pytest.fixture
def replayed(make_site, tmp_path):
    def make(*settings, **log):
        file = write_log(tmp_path / "log.csv", **log)
        return make_site(f"traffic.recorded.file={file}", "detectors.run=[cusum]", *settings, scenario="replay")

    return make


def test_time_that_is_cut_out_of_a_recording_counts(replayed):
    site = replayed("traffic.recorded.train=50%", gap=lambda client: 3600.0 if client == 80 else 20.0)
    truth = find_truth(site, plan_run(site))
    assert truth.seconds(truth.quiet()) == pytest.approx(site.duration + 3600 - 4 / 3 - 60, abs=0.1)


@pytest.mark.parametrize(("budget", "method"), [("10/h", "budget"), ("1/h", "nearest_budget")])
def test_a_recording_is_calibrated_on_all_its_time_and_to_the_nearest_budget(replayed, budget, method):
    site = replayed(f"detectors.false_alerts={budget}")
    [model], _ = prepare(site, lambda *_: None)
    assert (model.calibration.method, model.calibration.seconds) == (method, site.source.seconds(Purpose.CALIBRATE))
    assert method == "budget" or str(model.calibration).startswith("7.58 false alerts an hour, the nearest budget")


def test_a_host_that_is_in_every_flow_is_the_one_that_was_recorded(make_site, tmp_path):
    rows = [
        f"{n},1,10.0.0.1,{2000 + n},10.9.{n % 20}.1,80,tcp,closed,5,4,500,900,{'benign' if n < 190 else 'scan'}\n"
        for n in range(200)
    ]
    (tmp_path / "log.csv").write_text(HEADER + "".join(rows))
    settings = f"traffic.recorded.file={tmp_path}/log.csv"
    assert make_site(settings, scenario="replay").names == ["10.0.0.1"]
    dropped = make_site(settings, "traffic.recorded.attacks=drop", scenario="replay").source
    assert (len(dropped.flows), dropped.skipped) == (190, {"labelled as attacks, and dropped": 10})


def test_check_says_when_no_attack_is_scored_and_a_replay_can_be_audited(testbed, tmp_path):
    file = write_log(tmp_path / "log.csv", clients=240, gap=lambda client: 4.0 + client % 3)
    settings = {"traffic__recorded__file": file, "detectors__run": "[cusum]", "traffic__recorded__train": "50%"}
    assert "no labelled attack falls in the scored part" in testbed("check", "replay", **settings)
    settings["attacks__flood"] = "{kind: syn_flood, from: 10.0.0.1, to: 10.9.0.1, rate: 5/s, at: 30s, for: 20s}"
    said = testbed("audit", "replay", "--out", tmp_path / "out", status=1, **settings)
    assert "pass  twin" in said and "pass  injected flows" in said and "FAIL  giveaways" in said  # by its address


def test_the_study_on_real_background_takes_the_public_files(testbed, shared_data):
    profile = {"traffic__browsing__profile__file": shared_data / "web" / "worldcup98" / "invocation_count.csv.gz"}
    log = shared_data / "web" / "nasa-1995-08-01.log.gz"
    assert "is valid" in testbed("check", "studies/real-background", "--data", log, **profile)
