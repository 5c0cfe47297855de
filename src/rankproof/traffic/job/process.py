"""A guarded process, from before it has joined a job to its exit."""

import atexit
import dis
import multiprocessing
import multiprocessing.util
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from types import FrameType
from typing import TYPE_CHECKING

from rankproof.errors import UsageError, first_line
from rankproof.interception import sites
from rankproof.jobs.launchers import find_launcher
from rankproof.progress import Progress
from rankproof.traffic.options import GuardOptions

# The rest loads numpy, which must not come before the script has set its variables.
if TYPE_CHECKING:
    from rankproof.model.guard import GuardFinding, GuardReport
    from rankproof.traffic.job.messages import GuardChannel
    from rankproof.traffic.job.rank_guard import FrameworkWatch, RankGuard

_INTERRUPTED = 130


class GuardedProcess:
    def __init__(
        self,
        options: GuardOptions,
        progress_for: Callable[[int], Progress],
        others_report: Callable[[], "GuardReport | None"],
        on_exit: Callable[["GuardReport"], None],
    ) -> None:
        """`progress_for` gives where a rank's reports go, and `others_report` any that another process has put there.

        `on_exit` gets the job's report, if this process made it or started the rank that did.
        """
        self.options = options
        self.callbacks: list[Callable[[GuardFinding], object]] = []
        self.guard: RankGuard | None = None
        self._exit: tuple[SystemExit, FrameType] | None = None
        self.has_children = False
        """Whether it has started processes, which may be the job's ranks."""
        self._progress_for, self._others_report, self._on_exit = progress_for, others_report, on_exit
        self._trouble: BaseException | None = None
        self._has_ended = False
        self.has_failed = False
        """Whether the script has ended badly."""
        atexit.register(self._end)

    def start_guard(self, rank: int, watch: "FrameworkWatch", join: Callable[[], "GuardChannel"]) -> "RankGuard":
        """Call once the framework has made its job."""
        from rankproof.traffic.job.rank_guard import RankGuard

        self.guard = RankGuard(rank, self.options, self._progress_for(rank), self.callbacks, watch)
        self.guard.start(join)
        if multiprocessing.parent_process() is not None:
            multiprocessing.util.Finalize(None, self._end, exitpriority=0)  # A forked one runs no `atexit`.
        return self.guard

    def stand_down(self, error: BaseException) -> None:
        if self.guard is not None:
            self.guard.stand_down(error)
        elif self._trouble is None:
            from rankproof.traffic.unguarded import describe_trouble

            self._trouble = error
            self._progress_for(0).say(f"rankproof guard stands down, and the job goes on: {describe_trouble(error)[0]}")

    @property
    def can_start(self) -> bool:
        return self.guard is None and self._trouble is None

    def note_exit(self, ending: SystemExit) -> None:
        """Call on the main thread when it raises this, since Python does not tell its exit handlers the status."""
        # In a child of `multiprocessing`, the frames from this one outwards are not the script's.
        *_, outermost = takewhile(lambda frame: frame.f_code.co_qualname != "BaseProcess._bootstrap", sites.frames())
        self._exit = (ending, outermost)

    def _noted_status(self) -> int:
        """What the script gave to `sys.exit`. If it caught that, its outermost frame has come to a return."""
        if self._exit is None:
            return 0
        ending, outermost = self._exit
        last_instruction = dis.opname[outermost.f_code.co_code[outermost.f_lasti]]
        return 0 if last_instruction.startswith("RETURN_") else _exit_status_of(ending)

    def _end(self) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        error = sys.exception() or getattr(sys, "last_value", None)
        status, text = self._ending(error)
        self.has_failed = bool(status)
        report = self._report_without_a_job(status, text) if self.guard is None else self.guard.finish(status, text)
        if report is not None:
            self._on_exit(report)

    def _ending(self, error: BaseException | None) -> tuple[int, str]:
        if isinstance(error, KeyboardInterrupt):
            return _INTERRUPTED, "the script was interrupted"
        if error is not None and not isinstance(error, SystemExit):
            return 1, f"the script raised {type(error).__name__}: {first_line(error)}".removesuffix(": ")
        status = _exit_status_of(error) if error is not None else self._noted_status()
        return status, f"the script exited with status {status}" if status else "the script has ended"

    def _report_without_a_job(self, status: int, text: str) -> "GuardReport | None":
        """Only a process that could have been rank 0 speaks: not a data loader's worker, or the parent of the ranks."""
        launcher = None
        with suppress(UsageError):
            launcher = find_launcher()
            if multiprocessing.parent_process() or (launcher and launcher.rank) or (self.has_children and not launcher):
                return None
        if self.has_children and (report := self._others_report()) is not None:
            return report  # A launcher has started one process a host, and that has started the ranks.
        from rankproof.traffic.unguarded import report_without_job, stood_down_report

        if self._trouble is not None:
            report = stood_down_report(self._trouble)
        else:
            report = report_without_job(
                text if status else "", was_launched=launcher is not None and launcher.size != 1
            )
        self._progress_for(0).finish(report := replace(report, script_status=status))
        return report


def _exit_status_of(ending: SystemExit) -> int:
    """As the parent of a process would see it."""
    code = ending.code
    return code & 0xFF if isinstance(code, int) else int(code is not None)
