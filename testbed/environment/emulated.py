"""An episode on real packets. It goes on in real time, and a thread follows it as `testbed run` would."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np

from detector.response.settings import CALLER
from notation import RunError
from testbed.engine.emulate.emulation import emulate
from testbed.engine.emulate.live.job import Clock
from testbed.engine.emulate.live.logs import Logs
from testbed.engine.emulate.validity import LATE_S
from testbed.engine.models import Model
from testbed.engine.outcome import Outcome
from testbed.engine.step import make_responder
from testbed.environment.episode import Episode, Window
from testbed.plan.site import Site
from testbed.system.progress import View
from traffic.servers.requests import SERVED

_POLL_S = 0.005


class _Stoppable(View):
    """The engine calls its view four times a second, and ends the seal if that raises."""

    stopped = False

    def progress(self, stage: str, fraction: float) -> None:
        if self.stopped:
            raise RunError("the environment was closed")

    def update(self, now: float, packets: int, decisions: np.ndarray) -> None:
        self.progress("", 0)


class EmulatedEpisode(Episode):
    def __init__(self, site: Site, models: Sequence[Model]) -> None:
        super().__init__(site, models)
        self._responders = {agent: make_responder(site, agent) for agent in site.acting}
        self._due = site.running(site.scenario.gossip.deadline + LATE_S)
        self._window, self._decisions, self._results = -1, 0, 0  # the last two count the rows of logs that are past
        self._view, self._ended, self._logs = _Stoppable(), Future[Outcome](), Future[Logs]()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def _follow(self) -> None:
        try:
            self._ended.set_result(emulate(*self._run, self._view, lend=self._borrow))
        except BaseException as error:
            self._ended.set_exception(error)
        finally:
            if self._view.stopped:
                self._close_logs()

    def _borrow(self, logs: Logs) -> None:
        """The run closes its own descriptors when it ends."""
        self._logs.set_result(logs.duplicate())

    def watch(self) -> Window:
        site, self._window = self._site, self._window + 1
        while True:
            ended = self._ended.done()
            if self._logs.done() and (origins := self._logs.result().notes("origin")):
                self._clock, rows = Clock(origins[0], 1.0), self._logs.result().decisions.read(self._decisions)
                own = rows[rows["window"] == self._window]
                due = np.flatnonzero(self._due[:, self._window])
                if np.isin(due, own["agent"]).all() and self._clock.now() > (self._window + 1) * site.window:
                    break
            if ended:
                raise RunError(f"the emulated run ended early: {'; '.join(self._ended.result().invalid_reasons)}")
            time.sleep(_POLL_S)
        self._decisions += int(np.argmax(np.append(rows["window"] > self._window, True)))
        self._rows = np.zeros(len(site.agents), rows.dtype)
        self._rows["features"] = self._rows["scores"] = np.nan
        self._rows[own["agent"]] = own
        results = self._logs.result().results.read(self._results)
        self._results += len(results)
        acting, served = self._rows[site.acting], self._count(results["request"][results["outcome"] == SERVED])
        return Window(acting["features"], acting["suspects"], acting["scores"], served)

    def respond(self, actions: Sequence[str]) -> None:
        site, now = self._site, self._clock.now()
        if (delay := now - (self._window + 1) * site.window) > site.window:
            problem = f"it came {delay:.1f} s after its window ended, and real packets do not wait"
            advice = f"step within the {site.window:g} s of a window, or lengthen `detectors.window`, and call reset()"
            raise RunError(f"step: {problem}; {advice}")
        for agent, action in zip(site.acting, actions, strict=True):
            if np.isnan(self._rows["features"][agent, 0]):  # it is stopped, and its filter stays as it was
                self._responders[agent] = make_responder(site, agent)
            else:
                orders = self._responders[agent].order(
                    self._window, now, {CALLER: action}, self._rows["suspects"][agent]
                )
                self._logs.result().orders.append(orders)

    def _outcome(self) -> Outcome:
        return self._ended.result()

    def close(self) -> None:
        self._view.stopped = True
        if threading.current_thread() is not self._thread:  # the garbage collector may run in any thread
            self._thread.join()
            del self._ended  # its outcome maps the run's files
            self._close_logs()

    def _close_logs(self) -> None:
        logs, self._logs = self._logs, Future()
        if logs.done():
            logs.result().close()
