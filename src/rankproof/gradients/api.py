"""Runs a script under watch, and judges it."""

import os
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import import_module

from rankproof.errors import UsageError
from rankproof.gradients.checks.conclude import Replayer, conclude
from rankproof.gradients.checks.faults import report_without_checks, unjudged_report
from rankproof.gradients.job.follow import follow
from rankproof.gradients.options import Options
from rankproof.gradients.records import StopReason, Trace, WatcherFault
from rankproof.gradients.releases import require_torch
from rankproof.jobs.joining import JoinError
from rankproof.jobs.launchers import Launcher, job_to_join
from rankproof.jobs.memory import available_memory
from rankproof.jobs.process import name_signal
from rankproof.jobs.signals import catch_interrupts, raise_on_interrupt
from rankproof.jobs.supervisor import Supervisor
from rankproof.jobs.watchdog import SECONDS_TO_REPORT
from rankproof.model.grad import GradReport
from rankproof.progress import Progress
from rankproof.typechecks import as_progress
from rankproof.units import plural, rough_size

__all__ = ["Options", "check_script"]

# One process must hold the weights, the gradients, Adam's two moments and the joined batch's activations.
_MODEL_COPIES = 8
_REPLAY_START_SECONDS = 30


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
        self._room_in_memory = available_memory() // _MODEL_COPIES
        self._room = min(self._room_in_memory, shutil.disk_usage(job.folder).free // _MODEL_COPIES)
        self._no_replay = "" if options.replay else "--no-replay was given"
        self._replay_interrupted = False
        self._replay_lost = ""
        """What mishap cost the replay, without which a wrong script may pass."""
        self._started = time.monotonic()

    def run_locally(self) -> int:
        from rankproof.gradients.job.ranks import start_local_ranks

        ranks = self._options.ranks or 2
        forks = start_local_ranks(self._job, self._options, ranks, 0 if self._no_replay else self._room)
        traces, halt = follow(forks, ranks, self._options.timeout, self._interrupts)
        forks.stop()
        return self._finish(self._judge(traces, halt))

    def run_joined(self, launcher: Launcher) -> int:
        from rankproof.gradients.job.joined import JoinedJob
        from rankproof.gradients.job.ranks import ForkedRanks, first_run

        if launcher.size is None:
            raise UsageError(f"{launcher.name} does not say how many ranks there are: start the job with torchrun")
        if launcher.local_size != launcher.size:
            self._no_replay = self._no_replay or "the ranks are on several hosts, and their weights are not gathered"
        fork = ForkedRanks(self._job)
        try:
            with raise_on_interrupt():
                joined = JoinedJob(launcher.rank, launcher.size, self._options.timeout, fork)
        except KeyboardInterrupt:
            return self._finish(self._interrupted(launcher.size, 0), shows=launcher.rank == 0)
        except JoinError as error:
            report = report_without_checks(
                self._options, error.size, "the job did not start", str(error), error.details
            )
            return self._finish(report, shows=launcher.rank == error.reporting_rank)
        folder, room = joined.share_folder(self._job.folder), 0 if self._no_replay else self._room
        fork.start(joined.script_variables, first_run(self._options, folder, launcher.rank, room))
        if launcher.rank != 0:
            return joined.serve(self._interrupts)
        traces, halt = follow(joined, launcher.size, self._options.timeout, self._interrupts)
        joined.stop()
        status = self._finish(self._judge(traces, halt))
        joined.announce(status)
        return status

    def _finish(self, report: GradReport, *, shows: bool = True) -> int:
        if shows:
            self._progress.finish(report)
        else:
            time.sleep(SECONDS_TO_REPORT)
        return report.exit_status

    def _judge(self, traces: list[Trace], halt: StopReason) -> GradReport:
        """An interrupt leaves no verdict: it breaks the script, and the replay may yet have cleared a finding."""
        steps = min(len({update.round for update in trace.updates}) for trace in traces)
        if halt == "interrupted":
            return self._interrupted(len(traces), steps)
        size = max(trace.end.model_bytes if trace.end else 0 for trace in traces)
        if not self._no_replay and size > self._room_in_memory:
            self._no_replay = f"a model of {rough_size(size)} is too large to train in one process here"
        elif not self._no_replay and size > self._room:
            needed = rough_size(size * _MODEL_COPIES)
            self._no_replay = self._replay_lost = f"the replay needs {needed} free in the temporary folder (TMPDIR)"
        replayer: Replayer | str = self._no_replay or (lambda batch_ranks: self._replay(len(traces), batch_ranks))
        try:
            report = conclude(self._options, traces, halt, replayer)
        except Exception as error:
            # Under a launcher the other ranks wait for a status, so this cannot be left to the command line.
            report = unjudged_report(self._options, len(traces), [WatcherFault.of(None, error)])
        if self._replay_interrupted or self._interrupts():
            return self._interrupted(len(traces), steps)
        if self._replay_lost and report.verdict == "pass":
            return replace(
                report, verdict="inconclusive", summary=f"{self._replay_lost}; --no-replay judges without it"
            )
        return report

    def _interrupted(self, ranks: int, steps: int) -> GradReport:
        summary = f"interrupted after {plural(steps, 'step')}"
        return report_without_checks(self._options, ranks, "the run was interrupted", summary, ())

    def _replay(self, ranks: int, batch_ranks: Sequence[int]) -> Trace:
        from rankproof.gradients.job.ranks import start_replay

        self._progress.say(
            f"rankproof: running {self._options.script} a second time, on one rank, up to its first optimizer step. "
            "What it writes is set aside; --no-replay skips this."
        )
        # One rank does the work of all, and may be twice as slow at it.
        patience = min(self._options.timeout, _REPLAY_START_SECONDS + 2 * ranks * (time.monotonic() - self._started))
        fork = start_replay(self._job, self._options, ranks, batch_ranks)
        (trace,), halt = follow(fork, 1, patience, self._interrupts)
        if fork.fatal_signal is not None:
            self._replay_lost = f"the replay was killed by {name_signal(fork.fatal_signal)}"
        fork.stop()
        self._replay_interrupted = halt == "interrupted"
        return trace
