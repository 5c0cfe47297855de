"""The command line: arguments in, exit status out. One file a command."""

import io
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Annotated

import typer

from rankproof.errors import UsageError
from rankproof.findings import EXIT_STATUS, EXIT_USAGE
from rankproof.report.terminal import printable
from rankproof.version import __version__

__all__ = ["main"]

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _name in ("sweep", "replay", "report", "contract", "audit", "merge", "seal", "grad"):
    if find_spec(f"rankproof.cli.{_name}"):
        _module = import_module(f"rankproof.cli.{_name}")
        app.command(context_settings=getattr(_module, "CONTEXT_SETTINGS", None))(getattr(_module, _name))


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
        sys.exit(EXIT_USAGE)
    except SystemExit as ending:
        # Typer's status for Ctrl-C. Work that was cut short has checked too little to pass or fail.
        sys.exit(EXIT_STATUS["inconclusive"] if ending.code == 130 else ending.code)
