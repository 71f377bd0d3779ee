"""What the terminal shows while work goes on: live on a terminal, plain lines in a pipe."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import numpy as np
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

console = Console(markup=False, highlight=False, emoji=False)  # users' names are never read as markup
_HOSTS_SHOWN, _ALERTS_SHOWN, _LINE_EVERY_S = 10, 4, 10.0
Progress = Callable[[str, float], None]  # a stage, and how much of it is done


class RunOutline(NamedTuple):
    hosts: list[str]
    thresholds: dict[str, float]  # by detector
    window: float
    duration: float


class View:
    """Takes note of a run's course, and shows nothing."""

    interrupted = False  # the user stopped a run, whose results so far were kept

    def __init__(self) -> None:
        self._stage, self._fraction, self._since = "", 1.0, time.monotonic()
        self._run: RunOutline | None = None
        self._now, self._packets = 0.0, 0
        self._explanations: dict[tuple[int, int, int], str] = {}

    def progress(self, stage: str, fraction: float) -> None:
        if stage != self._stage:
            self._since = time.monotonic()
        self._stage, self._fraction = stage, fraction

    def begin(self, run: RunOutline) -> None:
        self._run, self._names, self._thresholds = run, [*run.thresholds], np.array([*run.thresholds.values()])
        self._scores = np.full((len(run.hosts), len(self._names)), np.nan)

    def explain(self, explanations: list[tuple[int, int, int, str]]) -> None:
        """The detector, agent, window and text of alerts that a coming update brings."""
        self._explanations |= {(detector, agent, window): text for detector, agent, window, text in explanations}

    def update(self, now: float, packets: int, decisions: np.ndarray) -> None:
        assert self._run
        self._now, self._packets = now, packets
        started: dict[tuple[int, int], list[str]] = {}
        reasons: dict[tuple[int, int], str] = {}
        for row in decisions:
            for detector in np.flatnonzero(row["raised"]).tolist():
                started.setdefault((row["window"], detector), []).append(host := self._run.hosts[row["agent"]])
                if text := self._explanations.pop((detector, row["agent"], row["window"]), ""):
                    reasons.setdefault((row["window"], detector), f" ({host}: {text})")
            self._scores[row["agent"]] = row["scores"]
        for (window, detector), hosts in sorted(started.items()):
            where = ", ".join(sorted(hosts)[:6]) + (f" and {len(hosts) - 6} more" if len(hosts) > 6 else "")
            where += reasons.get((window, detector), "")
            self._alert(f"{(window + 1) * self._run.window:6g} s  ALERT {self._names[detector]} on {where}")
        self.progress("Running", now / self._run.duration)

    def say(self, line: str) -> None:
        """A line that stays on the screen."""

    def _alert(self, line: str) -> None:
        self.say(line)

    def _status(self) -> str:
        if self._stage == "Running" and self._run:
            return f"{self._now:.0f} s of {self._run.duration:g} s, {self._packets:,} packets"
        done = f"{self._fraction:.0%}, " if self._fraction else ""
        return f"{done}{time.monotonic() - self._since:.0f} s"


class Lines(View):
    _printed = 0.0

    def progress(self, stage: str, fraction: float) -> None:
        new = stage != self._stage
        super().progress(stage, fraction)
        if new or time.monotonic() - self._printed > _LINE_EVERY_S:
            self._printed = time.monotonic()
            print(stage if new else f"{stage}: {self._status()}", flush=True)

    def say(self, line: str) -> None:
        print(line, flush=True)


class Board(View):
    def __init__(self) -> None:
        super().__init__()
        self._alerts: deque[str] = deque(maxlen=_ALERTS_SHOWN)

    def say(self, line: str) -> None:
        console.print(line, soft_wrap=True)

    def _alert(self, line: str) -> None:
        self._alerts.append(line)

    def __rich__(self) -> RenderableType:
        bar = Table.grid(padding=(0, 1))
        drawn = ProgressBar(1, self._fraction, width=24, pulse=not self._fraction)
        bar.add_row(Text(self._stage, "bold"), drawn, self._status())
        if self._stage != "Running" or not self._run:
            return bar
        table = Table("host", box=None, header_style="bold", pad_edge=False)
        for name in self._names:
            table.add_column(name, justify="right")
        excess = np.nan_to_num(self._scores - self._thresholds, nan=-np.inf)
        for agent in sorted(np.argsort(-excess.max(axis=1), kind="stable")[:_HOSTS_SHOWN]):
            cells = [
                Text(
                    "-" if np.isnan(score) else f"{score:.1f}{'!' if over > 0 else ' '}", "bold red" if over > 0 else ""
                )
                for score, over in zip(self._scores[agent], excess[agent], strict=True)
            ]
            table.add_row(self._run.hosts[agent], *cells)
        table.add_row("threshold", *(f"{threshold:.1f} " for threshold in self._thresholds), style="dim")
        hidden = len(excess) - _HOSTS_SHOWN
        rest = [Text(f"and {hidden} hosts with lower scores", "dim")] if hidden > 0 else []
        return Group(bar, table, *rest, *(Text(line, "red") for line in [*self._alerts]))


@contextmanager
def watching() -> Iterator[View]:
    if not console.is_terminal:
        yield Lines()
        return
    board = Board()
    board.progress("Preparing", 0)
    with Live(board, console=console, transient=True, refresh_per_second=4):
        yield board


@contextmanager
def busy(stage: str) -> Iterator[None]:
    """For work of unknown length, whose output may be piped: shown on a terminal only."""
    with watching() if console.is_terminal else nullcontext(View()) as view:
        view.progress(stage, 0)
        yield
