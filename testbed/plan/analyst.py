"""Where verdicts come from: a simulated analyst who looks at alerts, or an oracle that knows every window."""

import numpy as np

from detector.interface import ROUND
from testbed.plan.seeds import Purpose, RandomStreams
from testbed.plan.site import Site
from testbed.plan.truth import Truth


def judged(site: Site, decided: int) -> slice | None:
    """The windows whose verdicts come once so many windows have been decided, if any do."""
    last = decided - site.deployment.lag
    return slice(last - ROUND, last) if site.deployment.lag and last >= ROUND and not decided % ROUND else None


class Analyst:
    def __init__(self, site: Site, truth: Truth) -> None:
        self._settings, self._label = site.scenario.detectors, np.sign(truth.label)
        # An incident is looked at once for the whole site, so all its hosts get an answer, or a wrong one, together.
        self._draws = RandomStreams(Purpose.RUN, site.scenario.seed)("analyst").random((site.windows // ROUND + 1, 2))

    def verdicts(self, agents: np.ndarray, windows: slice, alerts: np.ndarray) -> np.ndarray:
        """For the (agents, ROUND) alerts in those windows: 1 an attack, 0 none, -1 no verdict."""
        label, analyst = self._label[agents, windows], self._settings.analyst
        if self._settings.feedback == "oracle":
            return label
        answered, wrong = self._draws[windows.start // ROUND] < (analyst.answers, analyst.wrong)
        real = (alerts & (label > 0)).any(axis=1, keepdims=True)
        return np.where(alerts & (label >= 0) & answered, real != wrong, -1).astype(np.int8)
