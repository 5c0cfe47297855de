"""`rankproof.guard()`, and the program that `rankproof guard` runs on each rank. Both show the guard's reports.

It loads little, and no numpy: a script may set the variables that libraries read when they are imported.
"""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from rankproof.comm.framing import from_word
from rankproof.errors import UsageError
from rankproof.files import check_writable, save
from rankproof.interception.script import flush_files, run_script
from rankproof.jobs import lifeline
from rankproof.jobs.launchers import find_launcher
from rankproof.model.report import Report
from rankproof.progress import Progress
from rankproof.report.saving import rank_file, render_json
from rankproof.text import printable
from rankproof.traffic.api import watch_process
from rankproof.traffic.job.process import GuardedProcess
from rankproof.traffic.options import DEFAULT_REPORT, GuardOptions
from rankproof.units import parse_duration

if TYPE_CHECKING:
    from rankproof.model.guard import GuardFinding, GuardReport

__all__ = ["guard"]

_process: GuardedProcess | None = None


@dataclass(frozen=True, kw_only=True)
class GuardSetup:
    """All that a rank is told. Paths are bytes, since a file's name need not be text."""

    options: GuardOptions
    file: bytes
    """Always holds the report so far. Under a supervisor it is a folder, with a file for each process that reports."""
    copy: bytes | None = None
    """A stream or pipe that gets the final report too."""
    shown_on: str = "stderr"
    """The stream for the final report's text. Empty if a supervisor reads the file and shows it."""
    command_line: str | None = None
    is_module: bool = False


def guard(
    *,
    every: int = 1,
    stop: bool = True,
    on_finding: "Callable[[GuardFinding], object] | None" = None,
    json: str | os.PathLike[str] = DEFAULT_REPORT,
    timeout: str | float | None = None,
    private: Sequence[str] = (),
    seed: int = 0,
) -> None:
    """Check this job's collectives and replicas, from here to its end. Call it at the same place on every rank.

    A finding ends the job with status 1, unless `stop` is false. First each rank calls `on_finding` with it, on the
    guard's own thread. Rank 0 keeps the report so far in `json`, and prints it at the end. `every` checks a seeded
    sample of one call in so many. A wait of `timeout`, such as "10m", is a hang. `private` has patterns for the
    parameters that each rank is meant to have its own of.

    In a process that is guarded already, it only adds the callback.
    """
    if on_finding is not None and not callable(on_finding):
        raise UsageError(f"on_finding must be a function that takes a finding, not {on_finding!r}")
    if stop not in (True, False):
        raise UsageError(f"stop must be True or False, not {stop!r}")
    if not isinstance(json, str | os.PathLike):
        raise UsageError(f"json must be the path of a file, not {json!r}")
    if isinstance(private, str) or not isinstance(private, Sequence):
        raise UsageError(f"private must be a list of patterns, not {private!r}")
    seconds = None if timeout is None else parse_duration(timeout, "timeout")
    options = GuardOptions(every=every, seed=seed, stop=bool(stop), timeout=seconds, private=tuple(private))
    if _process is None and not ((launcher := find_launcher()) and launcher.rank):
        check_writable(Path(json))

    def exit_with_finding(report: "GuardReport") -> None:
        if stop and report.findings:  # Some become findings only at the end.
            _exit_with_verdict(process, report)

    process = _start(GuardSetup(options=options, file=os.fsencode(os.path.abspath(json))), exit_with_finding)
    if on_finding is not None:
        process.callbacks.append(on_finding)


def _start(setup: GuardSetup, on_exit: Callable[["GuardReport"], None] = lambda report: None) -> GuardedProcess:
    global _process
    if _process is None:
        others_report = partial(_read_newer_report, setup.file, _written_at(setup.file))
        _process = GuardedProcess(setup.options, partial(_ReportWriter, setup), others_report, on_exit)
        watch_process(_process, _StartInChild(setup))
    return _process


def _written_at(file: bytes) -> int | None:
    return os.stat(file).st_mtime_ns if os.path.isfile(file) else None


def _read_newer_report(file: bytes, written_at: int | None) -> "GuardReport | None":
    from rankproof.traffic.verdict import read_report

    return None if _written_at(file) in (None, written_at) else read_report(Path(os.fsdecode(file)))


def _exit_with_verdict(process: GuardedProcess, report: "GuardReport") -> None:
    """Call as the process exits. A failure of the script's own keeps its status."""
    if report.job_status and not report.script_status and not process.has_failed:
        flush_files()
        os._exit(report.job_status)


def _start_in_child(setup: GuardSetup) -> None:
    _start(setup)


@dataclass(frozen=True)
class _StartInChild:
    setup: GuardSetup

    def __reduce__(self) -> tuple[Any, ...]:
        return _start_in_child, (self.setup,)


class _ReportWriter(Progress):
    """Saves and prints one rank's reports. No trouble with a file or a stream may reach the job."""

    def __init__(self, setup: GuardSetup, rank: int) -> None:
        self._setup, self._path = setup, Path(os.fsdecode(setup.file))
        if not setup.shown_on:
            self._path /= f"{os.getpid()}.json"
        elif rank:
            self._path = rank_file(self._path, rank)
        self._has_complained = False

    def say(self, text: str) -> None:
        with suppress(OSError):
            os.write(2, f"{text}\n".encode(errors="backslashreplace"))

    def keep(self, report: Report) -> None:
        self._save(self._path, report)

    def finish(self, report: Report) -> None:
        self.keep(report)
        if self._setup.copy is not None:
            with suppress(OSError), open(self._setup.copy, "ab") as copy:
                copy.write(self._render(report))
        if self._setup.shown_on:
            from rankproof.report.terminal import print_report

            stream: TextIO = getattr(sys, f"__{self._setup.shown_on}__")
            with suppress(OSError, ValueError, SystemExit):
                print_report(report, stream)

    def _render(self, report: Report) -> bytes:
        return render_json(replace(report, command_line=self._setup.command_line or report.command_line))

    def _save(self, path: Path, report: Report) -> None:
        try:
            save(path, self._render(report))
        except UsageError as error:
            if not self._has_complained:
                self.say(f"rankproof guard: {printable(str(error))}")
            self._has_complained = True


def run_rank() -> None:
    """Run a script under guard. The arguments are a `GuardSetup` as a word, the script, and the script's own."""
    word, script, *args = sys.argv[1:]
    setup = from_word(word, GuardSetup)
    assert setup is not None
    if not setup.shown_on:
        lifeline.hold_lifeline()

    def exit_with_verdict(report: "GuardReport") -> None:
        if setup.shown_on:
            _exit_with_verdict(process, report)

    process = _start(setup, exit_with_verdict)
    try:
        run_script(script, args, is_module=setup.is_module)
    except SystemExit as ending:
        process.note_exit(ending)
        raise
