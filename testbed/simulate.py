"""The engine with a virtual clock: exactly repeatable, and in need of neither root nor Linux."""

from collections.abc import Sequence

import numpy as np

from detector.gossip.exchange import START_S
from testbed.decisions import score_recording
from testbed.lies import Lies
from testbed.models import Model, Progress
from testbed.observation import observe
from testbed.outcome import MASK_BYTES, Outcome
from testbed.peers import message_width
from testbed.post import Post
from testbed.site import Site
from testbed.syllabus import RUN
from testbed.truth import Truth
from testbed.workload import Dice, Workload


def simulate(
    site: Site, workload: Workload, models: Sequence[Model], truth: Truth, lies: Lies | None, progress: Progress
) -> Outcome:
    dice, running = Dice(RUN, site.scenario.seed), site.running()
    post = Post(site, message_width(models), dice)
    windows, congestion = [], []
    heard, decided = np.zeros(running.shape, f"V{MASK_BYTES}"), np.full(running.shape, np.nan)
    for window, seen in enumerate(observe(site, workload, dice, tail=True)):
        if window < site.windows:
            windows.append(seen.windows)
            congestion.append(seen.transit.congestion().astype(np.float32))
            post.courier.meet(congestion[-1])
            post.exchange(window, running, heard, decided)
            progress("Simulating the run", (window + 1) / site.windows)
    features = np.stack(windows, axis=1)
    features[~running] = np.nan
    scores, opinions = score_recording(site, models, features, heard, truth, lies, progress)
    rising = np.zeros(running.shape, bool)
    for model in models:
        rising |= np.diff((scores[model.name] > model.threshold).astype(np.int8), prepend=0) == 1
    for window in np.flatnonzero(rising.any(axis=0)).tolist():
        post.courier.meet(congestion[window])
        post.spread_alerts(window, running[:, window], np.flatnonzero(rising[:, window]), decided[:, window])
    turns = np.array(site.turns)[site.circle, None] + START_S
    alone = np.where(running, (np.arange(site.windows) + 1) * site.window + turns, np.nan)
    sent, captured = seen.counts.sent, seen.counts.seen
    packets = {"planned": sent, "sent": sent, "captured": captured, "expected": captured, "capture_drops": 0}
    packets |= seen.counts.losses()
    return Outcome("simulate", features, heard, decided, alone, scores, np.concatenate(post.log), packets, opinions)
