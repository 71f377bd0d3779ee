"""The process that gives verdicts. It knows the truth, so that no agent has to."""

import pickle
import time
from collections.abc import Callable

import numpy as np

from testbed.engine.emulate.live.job import Clock, Job
from testbed.plan.analyst import Analyst, judged


def run_analyst(job: Job, verdicts: np.ndarray, wait_for_start: Callable[[], Clock]) -> None:
    """Fills in the (detectors, agents, windows) verdicts, which the agents read when they are due."""
    site, analyst = job.site, Analyst(job.site, pickle.loads(job.truth.read().data))
    thresholds, agents = np.array([model.threshold for model in job.models]), np.arange(len(site.agents))
    alerts, read, clock = np.zeros(verdicts.shape, bool), 0, wait_for_start()
    for windows in filter(None, (judged(site, decided) for decided in range(site.windows))):
        time.sleep(clock.seconds_until((windows.stop + 0.5) * site.window + site.scenario.gossip.deadline / 2))
        rows = job.logs.decisions.read(read)
        alerts[:, rows["agent"], rows["window"]], read = (rows["scores"] > thresholds).T, read + len(rows)
        for own, raised in zip(verdicts, alerts, strict=True):
            own[:, windows] = analyst.verdicts(agents, windows, raised[:, windows])
