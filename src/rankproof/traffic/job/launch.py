"""Starts a guarded script's ranks on this machine, and passes on their output, their signals and their report."""

import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rankproof.backends.mlx.traits import ring_variables
from rankproof.jobs.environment import free_ports, inherited_variables, torchrun_variables
from rankproof.jobs.process import Child, describe_exit
from rankproof.jobs.signals import STOP_SIGNALS, collect_signals
from rankproof.jobs.supervisor import Command, Event, Printed, Supervisor
from rankproof.model.guard import GuardReport
from rankproof.model.report import EXIT_STATUS
from rankproof.progress import Progress
from rankproof.traffic.unguarded import report_without_job
from rankproof.traffic.verdict import best_of_each_job, combine_jobs, ended_by, read_report

# Schedulers warn of a time limit with these.
_PASSED_ON = (*STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2)
# Long enough for the other ranks to find out who they were waiting for.
_SECONDS_AFTER_A_FAILURE = 10.0
_SECONDS_AFTER_THE_REPORT = 2.0
# A script may save when it is asked to stop. But one that is blocked in a call cannot take a Ctrl-C at all.
_SECONDS_AFTER_A_SIGNAL = {signal.SIGINT: 5.0, signal.SIGTERM: 30.0, signal.SIGHUP: 30.0}
_KILLED_BY = 128


class LocalJob:
    """A job under our own supervisor. Its ranks write their reports into `folder`, and print none."""

    def __init__(self, job: Supervisor, progress: Progress) -> None:
        self.folder = job.folder / "reports"
        with job.writing():
            self.folder.mkdir()
        self._job, self._progress = job, progress
        self._report: GuardReport | None = None
        self._reports: dict[Path, GuardReport] = {}
        """The last that each process wrote, oldest first."""
        self._written: dict[Path, int] = {}

    def run(self, argv: Sequence[str], ranks: int | None) -> GuardReport:
        """With no number of ranks the script runs once, as under plain Python, and may start its own."""
        with collect_signals(_PASSED_ON) as signals:
            children = [
                self._job.start(Command(tuple(argv), environ | {"PYTHONUNBUFFERED": "1"}, (rank,), shares_input=True))
                for rank, environ in enumerate(self._environments(ranks))
            ]
            failure, interrupt = self._follow(children, signals)
            self._job.stop()
        self._pass_on(self._job.poll(0))
        report = self._report or report_without_job(was_launched=ranks is not None)
        if ranks is None:  # The script may have caught the failure of a rank that it started.
            report = replace(report, script_status=0)
        if report.was_stopped or (failure is None and interrupt is None and report.is_final):
            return report
        if interrupt is not None:
            # A script that handles the signal has its own say.
            status = max(child.exit_status() or 0 for child in children)
            by_script = status and all((child.exit_status() or 0) >= 0 for child in children)
            verdict = EXIT_STATUS["fail" if report.findings else "inconclusive"]
            return ended_by(report, f"interrupted by {interrupt.name}", status if by_script else verdict)
        if failure is None:
            return ended_by(report, "the ranks left before their last calls were judged", 0)
        rank, status = failure
        status_for_shell = status if status > 0 else _KILLED_BY - status
        # The rank that failed first may be the last to exit, since it waits for the report.
        is_known = report.is_final and report.script_status and status > 0
        return ended_by(
            report, f"rank {rank} {describe_exit(status)}", report.script_status if is_known else status_for_shell
        )

    def _environments(self, ranks: int | None) -> list[dict[str, str]]:
        """With the variables of both torchrun and mlx.launch, so that either framework finds its job."""
        if ranks is None:
            return [dict(os.environ)]
        port, *ring_ports = free_ports(ranks + 1)
        with self._job.writing():
            rings = ring_variables(ring_ports, self._job.folder)
        return [inherited_variables() | torchrun_variables(rank, ranks, port) | rings[rank] for rank in range(ranks)]

    def _follow(
        self, children: list[Child], signals: list[signal.Signals]
    ) -> tuple[tuple[int, int] | None, signal.Signals | None]:
        """Returns the first rank that failed, with its status, and the signal that asked the job to stop."""
        failure, interrupt, deadline = None, None, float("inf")
        while True:
            is_over = self._job.finished
            self._pass_on(self._job.poll(0) if is_over else self._job.poll())
            while signals:
                number = signals.pop(0)
                for rank in range(len(children)):
                    self._job.signal(rank, number)
                if number in _SECONDS_AFTER_A_SIGNAL:
                    deadline = 0 if interrupt else self._job.clock.now + _SECONDS_AFTER_A_SIGNAL[number]
                    interrupt = interrupt or number
            statuses = ((rank, child.exit_status()) for rank, child in enumerate(children))
            failed = [(rank, status) for rank, status in statuses if status]
            if failed and failure is None:
                failure = min(failed, key=lambda pair: pair[1])  # A killed rank makes the others fail.
            if failure is not None and interrupt is None:
                has_report = self._report is not None and self._report.is_final
                grace = _SECONDS_AFTER_THE_REPORT if has_report else _SECONDS_AFTER_A_FAILURE
                deadline = min(deadline, self._job.clock.now + grace)
            if is_over or self._job.clock.now > deadline:
                return failure, interrupt

    def _pass_on(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, Printed):
                with suppress(OSError), open(event.stream, "wb", closefd=False) as stream:
                    stream.write(event.line)
        files = sorted((path.stat().st_mtime_ns, path) for path in self.folder.glob("[0-9]*.json"))
        if news := [(written, path) for written, path in files if self._written.get(path) != written]:
            for written, path in news:
                self._reports.pop(path, None)
                self._written[path], self._reports[path] = written, read_report(path)
            self._report = combine_jobs(best_of_each_job(self._reports.values()))
            self._progress.keep(self._report)
