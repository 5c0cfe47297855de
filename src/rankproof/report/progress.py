"""A progress bar on a terminal, and a plain line now and then in a log. Both go to standard error."""

import sys
import time

from rich.progress import BarColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bar

from rankproof.report.terminal import open_console
from rankproof.text import printable

_REDRAW_SECONDS = 0.1
# In a log the lines grow rarer as the run goes on, within these bounds.
_FIRST_LINE_SECONDS, _SHORTEST_SILENCE, _LONGEST_SILENCE = 3.0, 5.0, 60.0


class ProgressDisplay:
    """Shows how far the work has come. It never sees a report."""

    def __init__(self) -> None:
        self._console = open_console(sys.stderr)
        self._bar: Bar | None = None
        self._started = time.monotonic()
        self._live = self._console.is_terminal and not self._console.is_dumb_terminal
        self._next = self._started + (_REDRAW_SECONDS if self._live else _FIRST_LINE_SECONDS)

    def say(self, text: str) -> None:
        self._console.print(printable(text))

    def update(self, label: str, done: float, total: float) -> None:
        now = time.monotonic()
        if now < self._next:
            return
        elapsed = now - self._started
        if not self._live:
            self._next = now + min(max(elapsed / 2, _SHORTEST_SILENCE), _LONGEST_SILENCE)
            self.say(f"{elapsed:5.0f} s {100 * done / max(total, 1):3.0f}%  {label}")
            return
        self._next = now + _REDRAW_SECONDS
        if self._bar is None:
            columns = (
                BarColumn(30),
                TaskProgressColumn(),
                TimeElapsedColumn(),
                TextColumn("{task.description}", markup=False),
            )
            self._bar = Bar(*columns, console=self._console, transient=True, auto_refresh=False, redirect_stdout=False)
            self._bar.add_task("")
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], description=printable(label), completed=done, total=total, refresh=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None
