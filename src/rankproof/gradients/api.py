"""Runs a script under watch, and judges it."""

import os
import time
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING

from rankproof.errors import UsageError
from rankproof.gradients.checks.conclude import conclude
from rankproof.gradients.checks.faults import report_without_checks, unjudged_report
from rankproof.gradients.options import Options
from rankproof.gradients.records import StopReason, Trace, WatcherFault
from rankproof.interception.releases import require_torch
from rankproof.jobs.joining import JoinError
from rankproof.jobs.launchers import Launcher, job_to_join
from rankproof.jobs.signals import catch_interrupts, raise_on_interrupt
from rankproof.jobs.supervisor import Supervisor
from rankproof.jobs.watchdog import SECONDS_TO_REPORT
from rankproof.model.grad import GradReport
from rankproof.progress import Progress
from rankproof.typechecks import as_progress
from rankproof.units import plural

if TYPE_CHECKING:
    from rankproof.gradients.job.runs import ScriptRuns

__all__ = ["Options", "check_script"]


def check_script(options: Options, progress: Progress) -> int:
    """Check a script. Gives the report to `progress.finish` on rank 0, and returns the exit status on every rank.

    The ranks are forks of this process, so it must not have computed with torch.
    """
    if not isinstance(options, Options):
        raise UsageError(f"options must be a rankproof.gradients.api.Options, not {options!r}")
    progress, launcher = as_progress(progress), job_to_join(options.ranks)
    if launcher is not None and (reason := launcher.contradiction(options.ranks, launcher.size)):
        raise UsageError(reason)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    require_torch()
    import_module("torch._dynamo")  # Every optimizer imports it, which takes as long as torch itself.
    with catch_interrupts() as interrupts, Supervisor() as job:
        check = _ScriptCheck(options, progress, job, interrupts)
        progress.update(f"running {options.script}", 0, 1)
        return check.run_locally() if launcher is None else check.run_joined(launcher)


class _ScriptCheck:
    """One run of `grad`. What needs torch is imported late, so that `Options` can be checked without it."""

    def __init__(self, options: Options, progress: Progress, job: Supervisor, interrupts: Callable[[], int]) -> None:
        self._options, self._progress, self._job, self._interrupts = options, progress, job, interrupts

    def run_locally(self) -> int:
        runs = self._script_runs(self._options.ranks or 2)
        return self._finish(self._judge(runs, *runs.run_locally()))

    def run_joined(self, launcher: Launcher) -> int:
        from rankproof.gradients.job.joined import JoinedJob

        if launcher.size is None:
            raise UsageError(f"{launcher.name} does not say how many ranks there are: start the job with torchrun")
        try:
            with raise_on_interrupt():
                joined = JoinedJob(launcher.rank, launcher.size, self._options.timeout, self._job)
        except KeyboardInterrupt:
            return self._finish(self._interrupted(launcher.size, 0), shows=launcher.rank == 0)
        except JoinError as error:
            report = report_without_checks(
                self._options, error.size, "the job did not start", str(error), error.details
            )
            return self._finish(report, shows=launcher.rank == error.reporting_rank)
        runs, is_one_host = self._script_runs(launcher.size), launcher.local_size == launcher.size
        if launcher.rank != 0:
            return runs.serve(joined, launcher.rank, is_one_host)
        status = self._finish(self._judge(runs, *runs.lead(joined, is_one_host)))
        joined.announce(status)
        return status

    def _script_runs(self, ranks: int) -> "ScriptRuns":
        from rankproof.gradients.job.runs import ScriptRuns

        return ScriptRuns(self._options, ranks, self._job, self._progress, self._interrupts)

    def _finish(self, report: GradReport, *, shows: bool = True) -> int:
        if shows:
            self._progress.finish(report)
        else:
            time.sleep(SECONDS_TO_REPORT)
        return report.exit_status

    def _judge(self, runs: "ScriptRuns", traces: list[Trace], halt: StopReason) -> GradReport:
        """An interrupt leaves no verdict: it breaks the script, and a further run may yet have cleared a finding."""
        steps = min(trace.steps for trace in traces)
        if runs.was_interrupted:
            return self._interrupted(len(traces), steps)
        try:
            report = conclude(self._options, traces, halt, runs)
        except Exception as error:
            # Under a launcher the other ranks wait for a status, so this cannot be left to the command line.
            report = unjudged_report(self._options, len(traces), [WatcherFault.of(None, error)])
        if runs.was_interrupted or self._interrupts():
            return self._interrupted(len(traces), steps)
        is_made_up_for = any(check.name == "derivative" and check.status == "passed" for check in report.checks)
        if runs.mishap and report.verdict == "pass" and not is_made_up_for:
            return replace(report, verdict="inconclusive", summary=f"{runs.mishap}; --no-replay judges without it")
        return report

    def _interrupted(self, ranks: int, steps: int) -> GradReport:
        summary = f"interrupted after {plural(steps, 'step')}"
        return report_without_checks(self._options, ranks, "the run was interrupted", summary, ())
