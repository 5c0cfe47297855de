"""What every command does with its report: show progress, write `--json`, print, and exit with the verdict."""

import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NoReturn, Self

import typer

from rankproof.errors import UsageError, describe_internal_error
from rankproof.files import check_writable
from rankproof.model.report import Counts, Report
from rankproof.report.progress import TerminalProgress
from rankproof.report.saving import save_report
from rankproof.report.terminal import print_report

JsonOption = Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Also write the report as JSON.")]


def report_internal_error(error: Exception) -> Report:
    bug = describe_internal_error(error)
    command = next((word for word in sys.argv[1:] if not word.startswith("-")), "")
    return Report(command=command, verdict="inconclusive", summary=bug.summary, counts=Counts(), notes=bug.details)


class Output(TerminalProgress):
    """`with Output(json) as output: output.deliver(work(progress=output))`."""

    def __init__(self, json: Path | None, *, check_path: bool = True) -> None:
        super().__init__()
        self._json, self._writes = json, check_path
        self._latest: Report | None = None
        self._finished = False
        if json is not None and check_path:
            check_writable(json)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """An exception that we did not expect goes on to `main`, but no older report may stand in `--json`."""
        self.close()
        if not isinstance(error, Exception) or isinstance(error, UsageError | typer.Exit):
            return
        bug, latest = report_internal_error(error), self._latest
        if latest is not None and latest.findings:
            # What has been found stays found.
            with suppress(Exception):
                if not self._finished:
                    self.finish(replace(latest, notes=(*latest.notes, bug.summary, *bug.notes)))
            raise typer.Exit(latest.exit_status)
        if self._writes:
            with suppress(Exception):
                self.keep(bug)

    def keep(self, report: Report) -> None:
        self._latest = report
        # A pipe or device would get every interim report, one after another.
        path = self._json
        if path is not None and not path.is_relative_to("/dev") and (path.is_file() or not path.exists()):
            with suppress(UsageError):
                save_report(path, report)

    def finish(self, report: Report) -> None:
        self._show(report, self._json)

    def finish_alone(self, report: Report, rank: int) -> None:
        beside = self._json is not None and self._json.parent.is_dir() and not self._json.is_char_device()
        self._show(report, self._json.with_suffix(f".rank{rank}.json") if self._json and beside else None)

    def deliver(self, report: Report) -> NoReturn:
        self.finish(report)
        raise typer.Exit(report.exit_status)

    def _show(self, report: Report, json: Path | None) -> None:
        self._latest, self._finished = report, True
        self.close()
        # Each is tried even if the other fails: a closed pipe must not cost the file, nor a full disk the verdict.
        try:
            if json is not None:
                save_report(json, report)
        finally:
            print_report(report)
