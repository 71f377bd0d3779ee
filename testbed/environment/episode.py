"""One run that is stepped from outside: what the environment asks of an engine."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from testbed.engine.models import Model
from testbed.engine.outcome import Outcome
from testbed.metrics.service import Service, honest_requests, measure_service
from testbed.plan.site import Site
from testbed.plan.truth import find_truth
from testbed.plan.workload import plan_run
from testbed.system.progress import View
from testbed.training.prepare import prepare_poisoning


class Window(NamedTuple):
    """By agent that acts. Features and scores are NaN where a fault has stopped it."""

    features: np.ndarray
    suspects: np.ndarray
    scores: np.ndarray  # of each detector
    served: np.ndarray  # honest requests that it answered in the window


class Episode:
    def __init__(self, site: Site, models: Sequence[Model]) -> None:
        self._site, self._workload = site, plan_run(site)
        # Labelling takes a quarter of a simulation's time, and only the analyst and liars read the labels.
        labelled = site.deployment.lag or site.liars.any()
        truth = find_truth(site, self._workload if labelled else self._workload.subset(np.zeros(0, int)))
        self._run = site, self._workload, models, truth, prepare_poisoning(site, truth, View().progress)
        self._honest = honest_requests(self._workload)

    def watch(self) -> Window:
        """Let the next window pass."""
        raise NotImplementedError

    def respond(self, actions: Sequence[str]) -> None:
        """To the window that was watched last."""
        raise NotImplementedError

    def _outcome(self) -> Outcome:
        raise NotImplementedError

    def close(self) -> None:
        """Give up whatever it holds outside this process."""

    def finish(self) -> dict[str, Any]:
        """After the last window: those parts of a run's metrics.json."""
        outcome, site, service = self._outcome(), self._site, None
        if outcome.results is not None:
            requests = Service.of(self._workload, outcome.results, site.windows * site.window)
            service = measure_service(site, self._workload, requests, {})
        return {"valid": not outcome.invalid_reasons, "invalid_reasons": outcome.invalid_reasons, "service": service}

    def _count(self, requests: np.ndarray) -> np.ndarray:
        """By agent that acts: how many of those requests are honest and went to its host."""
        servers = self._workload.flows["server"][self._workload.requests["flow"][requests[self._honest[requests]]]]
        counts = np.bincount(servers, minlength=len(self._site.plan.names))
        return counts[self._site.agents[self._site.acting]].astype(float)
