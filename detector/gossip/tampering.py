"""What a host under a `tamper` fault does to other organisations' reports. It has only its own organisation's keys."""

from collections.abc import Sequence

from detector.gossip.reports import Report, Reports
from detector.gossip.routes import PASSED, REPORT, Send


class Tamperer:
    """`spans` are (start, end, mode)."""

    def __init__(self, me: int, reports: Reports, spans: Sequence[tuple[float, float, str]]) -> None:
        self._reports, self._spans, self._own = reports, spans, reports.delegation_of(me)
        self.sent = 0  # false reports

    def change(self, sends: list[Send], now: float) -> list[Send]:
        """What it sends in place of those datagrams."""
        modes, changed = {mode for start, end, mode in self._spans if start <= now < end}, []
        for receiver, kind, window, content in sends:
            if kind == PASSED and "alter" in modes:
                self.sent += sum(report.delegation != self._own for report in content)
                content = [report if report.delegation == self._own else _altered(report) for report in content]
            elif kind == REPORT and "impersonate" in modes:
                others = [number for number in range(len(self._reports.delegations)) if number != self._own]
                victims = [number for number in others if number != self._reports.delegation_of(receiver)] or others
                forged = self._reports.forged(victims[window % len(victims)], window)
                changed.append((receiver, kind, window, [forged]))
                self.sent += 1
            changed.append((receiver, kind, window, content))
        return changed


def _altered(report: Report) -> Report:
    return report._replace(body=report.body[:-1] + bytes([report.body[-1] ^ 0x80]))  # the last float's sign
