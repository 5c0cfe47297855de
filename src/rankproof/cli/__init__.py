"""The command line: arguments in, exit status out.

This module loads next to nothing, so that signals are caught from the moment that the command starts.
"""

from typing import Any

from rankproof.cli.interrupts import INTERRUPTS

__all__ = ["main"]


def main() -> None:
    """Run the command that `sys.argv` names, and exit with its status."""
    with INTERRUPTS.caught():
        from rankproof.cli.commands import run_command

        run_command()


def __getattr__(name: str) -> Any:
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from rankproof.cli.commands import app

    return app
