"""The command line: arguments in, exit status out. One file a command."""

import io
import sys
from contextlib import suppress
from typing import Annotated, NoReturn

import typer

from rankproof.cli import audit, contract, grad, merge, replay, report, seal, sweep
from rankproof.cli.output import report_internal_error
from rankproof.errors import UsageError
from rankproof.jobs.quirks import abandon_job
from rankproof.model.report import EXIT_STATUS, EXIT_USAGE
from rankproof.text import printable
from rankproof.version import __version__

__all__ = ["main"]

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (sweep.sweep, replay.replay, report.report, contract.contract, audit.audit, merge.merge, seal.seal):
    app.command()(_command)
app.command(context_settings=grad.CONTEXT_SETTINGS)(grad.grad)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"rankproof {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Checks that every contribution is counted exactly once, in its declared place.

    Exit status: 0 checked and right, 1 found something wrong, 2 bad usage or unreadable input, 3 inconclusive.
    """


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="rankproof")
    except UsageError as error:
        print(f"rankproof: {printable(str(error))}", file=sys.stderr)
        _exit(EXIT_USAGE)
    except SystemExit as ending:
        # Typer's status for Ctrl-C. Work that was cut short has checked too little to pass or fail.
        _exit(EXIT_STATUS["inconclusive"] if ending.code == 130 else ending.code)
    except Exception as error:
        # Not through the terminal's report, which may be what failed.
        report = report_internal_error(error)
        lines = (*(f"note: {note}" for note in report.notes), f"{report.heading}: {report.summary}")
        with suppress(OSError):
            print(printable("\n".join(lines)), flush=True)
        abandon_job()
        sys.exit(report.exit_status)


def _exit(status: str | int | None) -> NoReturn:
    if status == EXIT_USAGE:
        abandon_job()  # Under mpiexec, the other ranks would wait for this one.
    sys.exit(status)
