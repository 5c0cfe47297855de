"""The one route by which a report leaves a command: into its files, onto the terminal, and as the exit status."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn, TextIO

import typer

from rankproof.cli.interrupts import INTERRUPTS
from rankproof.cli.streams import STDERR, STDOUT, Destination, write_all
from rankproof.errors import UsageError, describe_internal_error
from rankproof.files import cannot_write, check_writable, is_same_file, save
from rankproof.jobs.quirks import abandon_job
from rankproof.model.perf import PerfReport
from rankproof.model.report import Counts, Report
from rankproof.progress import Progress
from rankproof.report.perf_table import PerfPrinter
from rankproof.report.progress import ProgressDisplay
from rankproof.report.saving import rank_file, render_json
from rankproof.report.terminal import print_report
from rankproof.text import printable

if TYPE_CHECKING:
    from rankproof.report.stored import StoredReport

JsonOption = Annotated[
    str | None, typer.Option("--json", metavar="FILE", help="Also write the report as JSON; - is standard output.")
]

_SCRIPT_NAME = re.compile(r"[0-9]+-\w+-[a-z-]+\.py")


class Output(Progress):
    """A command's outputs. It checks them before any work, and then takes the report to them whatever happens.

    A command makes one, calls `protect` with the files that it reads, and ends in `run`.
    """

    def __init__(
        self,
        command: str,
        *,
        json: str | None = None,
        html: str | None = None,
        junit: str | None = None,
        prometheus: str | None = None,
        scripts: Path | None = None,
        writes: bool = True,
        most_rows: int | None = None,
        answer: Callable[[Report], str | None] | None = None,
    ) -> None:
        """Raise `UsageError` for an output that cannot be written, or that would overwrite another.

        `writes` is false on the ranks of a job other than 0, whose hosts need not have the folders.
        `most_rows` limits the tables on the terminal.
        `answer` takes from the report the one line, if any, that standard output is kept for.
        """
        flags = {"--html": html, "--junit": junit, "--prometheus": prometheus, "--json": json}
        self.destinations = [Destination.of(flag, name) for flag, name in flags.items() if name is not None]
        self._json = self.destinations[-1] if json is not None else None
        self._command, self._scripts, self._most_rows = command, scripts, most_rows
        self._writes = writes
        self._display, self._perf_printer = ProgressDisplay(), PerfPrinter()
        self._takes_stdout = any(destination.is_stdout for destination in self.destinations)
        if answer and self._takes_stdout:
            raise UsageError("standard output is kept for the answer, so --json needs a file")
        self._answer = answer
        self._real_stdout: int | None = None
        self._carried_over: Sequence[StoredReport] = ()
        self._latest: Report | None = None
        self._final: Report | None = None
        if writes:
            self._check_destinations()
            self._check_scripts_folder()

    @property
    def json_file(self) -> Path | None:
        """The file of `--json`, unless that is a stream, a pipe or a device."""
        return self._json.path if self._json and self._json.is_file else None

    @property
    def real_stdout(self) -> int | None:
        """While descriptor 1 is diverted to standard error, the descriptor that standard output has."""
        return self._real_stdout

    def protect(self, paths: Iterable[Path], role: str) -> None:
        """Raise `UsageError` if an output would overwrite one of these files. `role` says what they are."""
        for path in paths:
            for destination in self.destinations:
                if destination.overwrites(path):
                    raise UsageError(f"{destination} would overwrite {role}: choose another name")
            if self._may_become_script(path):
                raise UsageError(f"--scripts {self._scripts} could overwrite {role}: choose another folder")

    def carry_over(self, runs: Sequence["StoredReport"]) -> None:
        """Name the runs that `--json` holds already, which must stay in it even if the command is cut short."""
        self._carried_over = runs

    def run(self, work: Callable[[], "Report | list[StoredReport] | int"]) -> NoReturn:
        """Do the work, and exit with its verdict. If it is interrupted, or meets a bug of ours, report that.

        `work` returns its report, or the runs that it merged. If it has given the report to `finish` itself, or is a
        rank that shows none, it returns the exit status.
        """
        try:
            if self._takes_stdout:
                self._divert_stdout()
            with INTERRUPTS.raising():
                status = self._conclude(work())
        except KeyboardInterrupt:
            status = self._end_interrupted()
        except Exception as error:
            # A library may turn the interrupt into an error of its own, as numpy does while it loads.
            if INTERRUPTS.received and self._final is None:
                status = self._end_interrupted()
            elif isinstance(error, UsageError):
                raise
            else:
                status = self._end_with_bug(error)
        finally:
            self._display.close()
            self._restore_stdout()
        raise typer.Exit(status)

    def say(self, text: str) -> None:
        self._display.say(text)

    def update(self, label: str, done: float, total: float) -> None:
        INTERRUPTS.raise_if_received()
        if self._latest is None:
            self.withdraw_older_report()
        self._display.update(label, done, total)

    def keep(self, report: Report) -> None:
        self._latest = report
        if (path := self.json_file) is not None:
            with suppress(UsageError):
                save(path, render_json(report))
        if isinstance(report, PerfReport) and self._perf_printer.has_news(report):
            self._display.close()
            self._perf_printer.print_rows(report, self._terminal)

    def finish(self, report: Report) -> None:
        # The work may have taken the interrupt for a failure of what it was checking.
        if INTERRUPTS.received and report.verdict != "inconclusive" and not _is_sweep_failure(report):
            report = self._report_interrupt()
        self._latest = report
        try:
            report = self._write_scripts(report)
        except UsageError:
            self._deliver(report, self.destinations)
            raise
        self._deliver(report, self.destinations)

    def finish_alone(self, report: Report, rank: int) -> None:
        shared = self.json_file
        if shared is None:
            self._deliver(report, self.destinations)
        elif os.path.isdir(shared.parent):
            own = rank_file(shared, rank)
            self.say(
                f"rank {rank} could not reach rank 0, so it writes {own} in place of {shared}; "
                f"`rankproof report {shared}` merges the ranks' files"
            )
            self._deliver(report, [Destination("--json", str(own))])
        else:
            self.say(
                f"rank {rank} could not reach rank 0, and writes no report: its host has no folder {shared.parent}"
            )
            self._deliver(report, [])

    def withdraw_older_report(self) -> None:
        """Once the work has begun, no earlier verdict may stand in `--json`, in case this process is killed."""
        summary = f"{self._command} has not ended: it is still running, or it was killed"
        self._latest = Report(command=self._command, verdict="inconclusive", summary=summary, counts=Counts())
        if self._writes and not self._carried_over and self.json_file is not None and self.json_file.exists():
            self.keep(self._latest)

    def _check_destinations(self) -> None:
        for index, destination in enumerate(self.destinations):
            destination.check()
            for other in self.destinations[:index]:
                same_stream = destination.descriptor is not None and destination.descriptor == other.descriptor
                if same_stream or destination.overwrites(other.path):
                    raise UsageError(f"{destination} would overwrite the file of {other.flag}: choose another name")

    def _check_scripts_folder(self) -> None:
        if (folder := self._scripts) is None:
            return
        if os.path.lexists(folder) and not os.path.isdir(folder):
            raise UsageError(f"--scripts takes a folder, and {folder} is a file")
        check_writable(folder / "script.py" if os.path.isdir(folder) else folder)
        for destination in self.destinations:
            if destination.overwrites(folder) or self._may_become_script(destination.path):
                raise UsageError(f"{destination} would overwrite the output of --scripts: choose another name")

    def _may_become_script(self, path: Path) -> bool:
        """Whether `--scripts` could write to this file, under its own name or through a link."""
        if self._scripts is None:
            return False
        names = [os.path.basename(os.path.realpath(path))]
        with suppress(OSError):
            names += os.listdir(self._scripts)
        return any(_SCRIPT_NAME.fullmatch(name) and is_same_file(self._scripts / name, path) for name in names)

    def _divert_stdout(self) -> None:
        """Send to standard error what a script or a library prints, so that it cannot get into the document."""
        sys.stdout.flush()
        self._real_stdout = os.dup(STDOUT)
        os.dup2(STDERR, STDOUT)

    def _restore_stdout(self) -> None:
        real, self._real_stdout = self._real_stdout, None
        if real is not None:
            sys.stdout.flush()
            os.dup2(real, STDOUT)
            os.close(real)

    @property
    def _terminal(self) -> TextIO:
        return sys.stderr if self._takes_stdout or self._answer else sys.stdout

    def _conclude(self, result: "Report | list[StoredReport] | int") -> int:
        if isinstance(result, Report):
            self.finish(result)
        elif isinstance(result, list):
            from rankproof.report.merging import overview

            INTERRUPTS.raise_if_received()
            self._deliver(overview(result), self.destinations, result)
        elif self._final is None:
            return result
        assert self._final is not None
        return self._final.exit_status if isinstance(result, list) else self._final.job_status

    def _report_interrupt(self) -> Report:
        cause = f" by {INTERRUPTS.received.name}" if INTERRUPTS.received else ""
        summary = f"{self._command} was interrupted{cause} before it had a verdict"
        return Report(command=self._command, verdict="inconclusive", summary=summary, counts=Counts())

    def _end_interrupted(self) -> int:
        if self._final is not None:
            return self._final.exit_status
        report = self._report_interrupt()
        if self._latest is not None and _is_sweep_failure(self._latest):
            report = replace(self._latest, notes=(*self._latest.notes, "the run was interrupted"))
        self._deliver(report, self.destinations if self._writes else [])
        abandon_job()
        return report.exit_status

    def _end_with_bug(self, error: Exception) -> int:
        """Report our own exception. What has been found stays found, but no older report may stand in the files."""
        bug, latest = report_internal_error(self._command, error), self._latest
        if latest is not None and latest.findings:
            if self._final is None:
                with suppress(Exception):
                    self._deliver(replace(latest, notes=(*latest.notes, bug.summary, *bug.notes)), self.destinations)
            return latest.exit_status
        self._display.close()
        for destination in self.destinations if self._writes else ():
            if destination.is_file or self._final is None:
                with suppress(Exception):
                    self._write(destination, self._render(destination, bug, None))
        print_plainly(bug, self._terminal)
        abandon_job()
        return bug.exit_status

    def _deliver(
        self, report: Report, destinations: Sequence[Destination], runs: Sequence["StoredReport"] | None = None
    ) -> None:
        """Write and print the final report. Each output is tried even if another fails, and the verdict is printed."""
        contents = [self._render(destination, report, runs) for destination in destinations]
        INTERRUPTS.settle(report.exit_status)
        self._latest = self._final = report
        self._display.close()
        failures: list[UsageError] = []
        for destination, content in zip(destinations, contents, strict=True):
            try:
                self._write(destination, content)
            except UsageError as error:
                failures.append(error)
        if self._command == "perf" or isinstance(report, PerfReport):
            self._perf_printer.print_report(report, self._terminal)
        else:
            print_report(report, self._terminal, most_rows=self._most_rows)
        if failures:
            raise failures[0]
        if self._answer and (line := self._answer(report)) is not None:
            self._write(Destination("the answer", "-", STDOUT), os.fsencode(line) + b"\n")

    def _render(self, destination: Destination, report: Report, runs: Sequence["StoredReport"] | None) -> bytes:
        if runs is None and destination.flag == "--json" and not self._carried_over:
            return render_json(report)
        # Only `report` gets here, so no other command pays for loading these.
        from rankproof.report.html.page import render_html
        from rankproof.report.junit import render_junit
        from rankproof.report.merging import merge_runs, merged_document
        from rankproof.report.prometheus import render_prometheus
        from rankproof.report.stored import as_stored

        runs = runs or merge_runs([*self._carried_over, as_stored(report, f"rankproof {self._command}")])
        if destination.flag == "--html":
            return render_html(runs)
        if destination.flag == "--junit":
            return render_junit(runs)
        if destination.flag == "--prometheus":
            return render_prometheus(runs)
        return render_json(merged_document(runs))

    def _write(self, destination: Destination, content: bytes) -> None:
        if destination.descriptor is None:
            save(destination.path, content)
            return
        self._restore_stdout()
        with suppress(OSError):
            os.lseek(destination.descriptor, 0, os.SEEK_END)
        try:
            write_all(destination.descriptor, content)
        except BrokenPipeError:
            pass
        except OSError as error:
            # As with the text, a stream that is full changes no verdict.
            self.say(f"rankproof: {cannot_write(destination, error)}")

    def _write_scripts(self, report: Report) -> Report:
        """Write the findings' stand-alone scripts, and return the report with their paths or with the hint."""
        if not _is_sweep_failure(report):
            return report
        from rankproof.model.sweep import SweepFinding

        findings = list(report.findings)
        for index, finding in enumerate(findings):
            if not isinstance(finding, SweepFinding) or not finding.script:
                continue
            if self._scripts is None:
                hint = "--scripts FOLDER writes each finding as a stand-alone script, for a bug report"
                return replace(report, notes=(*report.notes, hint))
            try:
                self._scripts.mkdir(exist_ok=True)
            except OSError as error:
                raise cannot_write(self._scripts, error) from error
            path = self._scripts / f"{index + 1}-{finding.op}-{finding.kind}.py"
            save(path, finding.script.encode())
            findings[index] = replace(finding, details=(*finding.details, f"script: {path}"))
        return replace(report, findings=tuple(findings))


def _is_sweep_failure(report: Report) -> bool:
    """Whether a sweep has seen wrong bytes or a halt. Unlike another command's findings, these outlast an interrupt."""
    return report.command in ("sweep", "replay", "perf") and bool(report.findings)


def report_internal_error(command: str, error: Exception) -> Report:
    bug = describe_internal_error(error)
    return Report(command=command, verdict="inconclusive", summary=bug.summary, counts=Counts(), notes=bug.details)


def print_plainly(report: Report, file: TextIO) -> None:
    """Print a report's notes and verdict without the terminal's view, which may be what failed."""
    lines = (*(f"note: {note}" for note in report.notes), f"{report.heading}: {report.summary}")
    if report.command == "perf":
        lines = tuple(f"# {line}" for line in lines)
    with suppress(OSError):
        print(*map(printable, lines), sep="\n", file=file, flush=True)
