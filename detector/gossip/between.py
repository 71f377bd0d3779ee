"""Getting a window's messages to the peers in other organisations, as signed reports.

Colleagues first exchange their messages. Their *delegate* then sends its report to one host of each other
organisation, which passes it on to its own colleagues. Every host checks the signature for itself. Delegates change
with every window and pass over silent hosts, and any host that holds a report hands it to one that asks.
"""

import math
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from detector.gossip.exchange import Exchange
from detector.gossip.reports import Report, Reports
from detector.gossip.routes import ASK, PASSED, REPORT, SHARE, WANT, Send, places
from detector.gossip.wire import MOST_REPORT_BYTES

_ASKED = 3  # missing organisations, by one host at a time


class OrganisationExchange:
    """An `Exchange` for a peer group of several organisations; `inner` is the one among colleagues.

    A REPORT or PASSED datagram has a list of reports in place of a mask, and an ASK has a mask of delegations.
    `messages` holds the peer group's by window. Simulation has none.
    """

    def __init__(
        self,
        me: int,
        inner: Exchange,
        reports: Reports,
        seed: int,
        messages: Mapping[int, np.ndarray] | None = None,
        round_trip: float = 0.0,
    ) -> None:
        self._round_trip = round_trip  # the longest between organisations
        self._me, self._inner, self._reports, self._messages = me, inner, reports, messages
        self._random, self._delegations = random.Random(seed), reports.delegations
        self._own = reports.delegation_of(me)
        self._colleagues = [host for host in self._delegations[self._own] if host != me]
        self._offset = reports.rows(self._own).start
        self._others = [number for number in range(len(self._delegations)) if number != self._own]
        self._held: dict[int, dict[int, Report]] = defaultdict(dict)  # by window, the other delegations'
        self._to_pass_on: dict[int, list[Report]] = defaultdict(list)  # by window
        self._last: dict[int, int] = dict.fromkeys(self._others, -1)  # who was in each report of the last window
        self._own_report: Report | None = None
        self.window, self._last_news = -1, -math.inf
        self._repair_at = self._settle_at = math.inf

    @property
    def due(self) -> float:
        return min(self._inner.due, self._repair_at, self._settle_at)

    @property
    def complete(self) -> bool:
        return self._inner.complete and len(self._held[self.window]) == len(self._others)

    @property
    def heard(self) -> int:
        return self._inner.heard << self._offset | sum(map(self._covered, self._held[self.window].values()))

    def open(self, window: int, now: float, deadline: float) -> list[Send]:
        if self.window >= 0:
            self._last = {number: self._reports.hosts(report) for number, report in self._held[self.window].items()}
        for by_window in (self._held, self._to_pass_on):
            for earlier in [number for number in by_window if number < window]:
                del by_window[earlier]
        self.window, self._deadline, self._ticks = window, deadline, 0
        sends = self._shifted(self._inner.open(window, now, deadline))
        self._own_report, self._settled, self._halfway = None, False, (now + deadline) / 2
        self._tick, self._settle_at = max(self._inner.tick, self._round_trip), now + self._inner.tick
        self._set_timer(now)
        return sends + self._proceed(False)

    def receive(self, sender: int, kind: int, window: int, content: Any, now: float) -> tuple[int, list[Send]]:
        """Returns the mask of the hosts whose messages are new, and what to send."""
        new, sends = 0, list[Send]()
        if kind in (SHARE, WANT):
            mask = content >> self._offset & self._inner.everyone
            new, sends = self._inner.receive(sender, kind, window, mask, now)
            new, sends = new << self._offset, self._shifted(sends)
        elif kind == ASK:
            return 0, self._answer(sender, content) if window == self.window else []
        else:
            for report in content:
                new |= self._accept(sender, kind, window, report)
        if new:
            self._last_news = now
        return new, sends + self._proceed(False) if window == self.window else sends

    def wake(self, now: float) -> list[Send]:
        sends = self._shifted(self._inner.wake(now)) if now >= self._inner.due else []
        if now >= self._settle_at:
            # A report that leaves a slow colleague out is weaker evidence, and hides the others less.
            awaited = self._inner.everyone & ~self._inner.heard & ~self._inner.down
            if awaited and now < self._halfway:
                self._settle_at = min(now + self._inner.tick, self._halfway)
            else:
                sends += self._settle()
        if now >= self._repair_at:
            self._set_timer(now)
            sends += self._proceed(True)
            if now - self._last_news >= self._tick / 2:  # else they are slow, and not lost
                sends += self._ask()
        return sends

    def _delegate(self, delegation: int, present: int = 0) -> int:
        """The first in this window's order of the hosts that are `present`, or were in their last report."""
        hosts, present = self._delegations[delegation], present or self._last.get(delegation, -1)
        order = ((self.window + step) % len(hosts) for step in range(len(hosts)))
        return next(hosts[place] for place in order if present >> place & 1)

    def _accept(self, sender: int, kind: int, window: int, report: Report) -> int:
        """The first sound report of a delegation stands. Returns the mask of its hosts if this is that one."""
        held = self._held[window].get(report.delegation) if window >= self.window else None
        if report == held or not self._reports.check(report, window, sender):
            return 0
        if held or window < self.window or report.delegation == self._own:
            return 0
        self._held[window][report.delegation] = report
        if self._messages is not None:
            self._reports.fill(report, self._messages[window])
        if kind == REPORT:
            self._to_pass_on[window].append(report)
        return self._covered(report)

    def _settle(self) -> list[Send]:
        """Stop waiting for colleagues, and report if we are the delegate among those that were heard."""
        if self._settled:
            return []
        self._settled, self._settle_at = True, math.inf
        if self._delegate(self._own, self._inner.heard) != self._me:
            return []
        return [(self._delegate(other), REPORT, self.window, [self._report()]) for other in self._others]

    def _proceed(self, impatient: bool) -> list[Send]:
        """Report once all colleagues are heard, and pass reports on once no more would fit or are awaited."""
        sends = self._settle() if self._inner.complete else []
        if self._to_pass_on[self.window]:
            batches = self._batches(self._to_pass_on.pop(self.window))
            has_room = self._reports.size(batches[-1]) + min(self._reports.sizes) <= MOST_REPORT_BYTES
            if has_room and self._missing() and not impatient:
                self._to_pass_on[self.window] = batches.pop()
            sends += [(host, PASSED, self.window, batch) for batch in batches for host in self._colleagues]
        if self.complete:
            self._repair_at = math.inf
        return sends

    def _ask(self) -> list[Send]:
        """A colleague at first. Then also hosts of the missing organisations, and one of an organisation that was
        heard. For those that were silent in the last window, only that one is asked, and only once."""
        self._ticks += 1
        held, missing, asked = self._held[self.window], self._missing(), []
        if missing and self._colleagues:
            asked.append(self._random.choice(self._colleagues))
        if self._ticks > 1:
            for number in self._random.sample(missing, min(len(missing), _ASKED)):
                asked.append(self._delegations[number][(self._me + self._ticks) % len(self._delegations[number])])
        if held and (self._ticks == 2 or (self._ticks > 2 and missing)):
            report = self._random.choice([*held.values()])
            alive = [*places(self._reports.hosts(report))]
            asked.append(self._delegations[report.delegation][self._random.choice(alive)])
        wanted = sum(1 << number for number in self._others if number not in held)
        return [(host, ASK, self.window, wanted) for host in asked if wanted]

    def _answer(self, asker: int, wanted: int) -> list[Send]:
        held = self._held[self.window]
        reports = [held[number] for number in places(wanted) if number in held]
        if wanted >> self._own & 1 and self._settled:
            reports.append(self._report())
        return [(asker, PASSED, self.window, batch) for batch in self._batches(reports)]

    def _report(self) -> Report:
        if not self._own_report:
            messages = None if self._messages is None else self._messages[self.window]
            self._own_report = self._reports.make(self._own, self.window, self._inner.heard, messages)
        return self._own_report

    def _missing(self) -> list[int]:
        """Organisations that were silent in the last window are not waited for."""
        return [number for number in self._last if number not in self._held[self.window]]

    def _batches(self, reports: Sequence[Report]) -> list[list[Report]]:
        batches: list[list[Report]] = []
        for report in reports:
            if not batches or self._reports.size([*batches[-1], report]) > MOST_REPORT_BYTES:
                batches.append([])
            batches[-1].append(report)
        return batches

    def _covered(self, report: Report) -> int:
        return self._reports.hosts(report) << self._reports.rows(report.delegation).start

    def _shifted(self, sends: list[Send]) -> list[Send]:
        """From places among colleagues to places in the peer group."""
        return [(receiver, kind, window, mask << self._offset) for receiver, kind, window, mask in sends]

    def _set_timer(self, now: float) -> None:
        self._repair_at = now + self._tick if now + self._tick < self._deadline else math.inf
