"""The table of commands, and the exit of a command that ends without a report."""

import re
import sys
from typing import Annotated, NoReturn

import typer

from rankproof.cli.checkpoints import audit, merge, seal
from rankproof.cli.contract import contract
from rankproof.cli.diff import diff
from rankproof.cli.export import export
from rankproof.cli.grad import CONTEXT_SETTINGS, grad
from rankproof.cli.guard import guard
from rankproof.cli.output import print_plainly, report_internal_error
from rankproof.cli.perf import PERF_PARSING, perf
from rankproof.cli.replay import replay
from rankproof.cli.report import report
from rankproof.cli.streams import tolerant_streams
from rankproof.cli.sweep import sweep
from rankproof.errors import UsageError
from rankproof.jobs.quirks import abandon_job
from rankproof.model.report import EXIT_STATUS, EXIT_USAGE
from rankproof.text import printable
from rankproof.version import __version__

_TYPERS_STATUS_FOR_CTRL_C = 130

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (sweep, replay, report, contract, audit, merge, seal, diff, export):
    app.command()(_command)
app.command(context_settings=CONTEXT_SETTINGS)(grad)
app.command(context_settings=CONTEXT_SETTINGS)(guard)
app.command(context_settings=PERF_PARSING)(perf)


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


def run_command() -> None:
    with tolerant_streams():
        try:
            app(prog_name="rankproof")
        except UsageError as error:
            _print_usage_error(error)
            _exit(EXIT_USAGE)
        except SystemExit as ending:
            _exit(EXIT_STATUS["inconclusive"] if ending.code == _TYPERS_STATUS_FOR_CTRL_C else ending.code)
        except Exception as error:
            bug = report_internal_error("", error)
            print_plainly(bug, sys.stdout)
            abandon_job()
            sys.exit(bug.exit_status)


def _print_usage_error(error: UsageError) -> None:
    """Print an error so that no name in it can start a line.

    Advice follows on lines of its own, so not every line break can be spelled out. Those in the command's arguments
    are, and each later line is marked as the message's.
    """
    message = str(error)
    for argument in sys.argv[1:]:
        for name in (argument, *re.split("[=/:,]", argument)):
            if name.strip():
                message = message.replace(name, printable(name))
    first, *more = message.split("\n")
    lines = [f"rankproof: {first}", *(f"  | {line.strip()}" for line in more)]
    print(*map(printable, lines), sep="\n", file=sys.stderr)


def _exit(status: str | int | None) -> NoReturn:
    if status == EXIT_USAGE:
        abandon_job()  # Under mpiexec, the other ranks would wait for this one.
    sys.exit(status)
