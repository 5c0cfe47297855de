"""Reports from a sweep that has not ended in order: kept on disk in case of a kill, or given after a halt."""

import threading
import time
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace

from rankproof.collectives.evidence import Failure, Halt
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.verdict.conclude import conclude
from rankproof.errors import UsageError
from rankproof.model.sweep import SweepReport
from rankproof.progress import Progress

_UNFINISHED = Halt("inconclusive", "the sweep has not ended: it is still running, or its processes were killed")
_KEEP_SECONDS = 5.0
# Drawing a report from many failures is slow, and must not eat into the sweep.
_WORK_FOR_EACH_KEEP = 50


class Reporter:
    """Gives `progress` one final report, and interim ones before it. The watchdog's thread uses it too."""

    def __init__(self, ledger: Ledger, options: Options, progress: Progress, rank: int, size: int) -> None:
        self.ledger, self.size = ledger, size
        self._options, self._progress, self._rank = options, progress, rank
        self._lock = threading.Lock()
        self._due, self._pause = 0.0, 0.25
        self._closed = False

    def keep_if_due(self) -> None:
        """Call as often as you like: now and then it stores the report so far, which is never a pass."""
        started = time.monotonic()
        if started >= self._due:
            self.keep(_UNFINISHED, [])
            self._pause = min(2 * self._pause, _KEEP_SECONDS)
            self._due = started + max(self._pause, _WORK_FOR_EACH_KEEP * (time.monotonic() - started))

    def keep(self, halt: Halt, pending: list[Failure]) -> None:
        """Store the report that stands if we are killed now. `pending` are failures that the ranks have not merged."""
        # The ledger may change under the watchdog's thread, and then a later report will do.
        with self._lock, suppress(RuntimeError):
            if not self._closed:
                self._progress.keep(self._build_report(halt, pending, alone=False))

    def report(self, halt: Halt, pending: list[Failure], *, alone: bool) -> int:
        """Give the final report after a halt, for all ranks or this one alone. Returns the exit status."""
        with self._lock:
            report = self._build_report(halt, pending, alone=alone)
            self._closed = True
            try:
                if alone:
                    self._progress.finish_alone(report, self._rank)
                else:
                    self._progress.finish(report)
            except (UsageError, OSError) as error:
                with suppress(OSError):
                    self._progress.say(str(error))
        return report.exit_status

    def finish(self, report: SweepReport) -> None:
        """Give the report of a sweep that ended in order, unless the watchdog has given one."""
        with self._lock:
            closed, self._closed = self._closed, True
            if not closed:
                self._progress.finish(report)

    def _build_report(self, halt: Halt, pending: list[Failure], *, alone: bool) -> SweepReport:
        old = self.ledger
        ledger = replace(old, ops=deepcopy(old.ops), failures=dict(old.failures), halts=list(old.halts))
        ledger.add_pending(pending)
        ledger.add_halt(halt)
        return conclude(ledger, self._options, self.size, only_rank=self._rank if alone else None)
