"""`rankproof grad`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from rankproof.cli.output import JsonOption, Output
from rankproof.errors import UsageError
from rankproof.model.report import Report, Table
from rankproof.report.saving import save_report
from rankproof.units import parse_duration

CONTEXT_SETTINGS = {"allow_interspersed_args": False}
_ROWS = 8


class _ShortOutput(Output):
    """The file gets every row, and the terminal the first few of each table."""

    def finish(self, report: Report) -> None:
        try:
            if self._json is not None:
                save_report(self._json, report)
        finally:
            self._show(replace(report, tables=tuple(map(_shorten, report.tables))), None)


def _shorten(table: Table) -> Table:
    if len(table.rows) <= _ROWS:
        return table
    return Table(
        f"{table.title}: {_ROWS} of {len(table.rows):,} rows; --json has all", table.columns, table.rows[:_ROWS]
    )


def grad(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="The training script, or with -m its module.")],
    args: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="The script's own arguments.")] = None,
    ranks: Annotated[
        int | None, typer.Option("-n", "--ranks", metavar="RANKS", help="Ranks to launch here (2 by default).")
    ] = None,
    steps: Annotated[int, typer.Option("--steps", metavar="K", help="Optimizer steps to watch.")] = 5,
    module: Annotated[bool, typer.Option("-m", "--module", help="Run SCRIPT as `python -m` would.")] = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail on sampler padding and other faults of an epoch.")
    ] = False,
    no_replay: Annotated[bool, typer.Option("--no-replay", help="Never run the script a second time.")] = False,
    seed: Annotated[int, typer.Option("--seed", metavar="S", help="Seeds what the script leaves unseeded.")] = 0,
    timeout: Annotated[
        str, typer.Option("--timeout", metavar="TIME", help="How long the ranks may go without any progress.")
    ] = "5m",
    json: JsonOption = None,
) -> None:
    """Check that an unchanged PyTorch script gives its optimizer the gradient of the whole batch.

    Everything after SCRIPT goes to the script.
    """
    from rankproof.gradients.api import Options, check_script
    from rankproof.jobs.launchers import find_launcher

    options = Options(
        script=script,
        args=tuple(args or ()),
        module=module,
        ranks=ranks,
        steps=steps,
        strict=strict,
        replay=not no_replay,
        seed=seed,
        timeout=parse_duration(timeout),
    )
    if json is not None and json.resolve() == Path(script).resolve():
        raise UsageError(f"--json {json} would overwrite the script")
    launcher = find_launcher()
    with _ShortOutput(json, check_path=launcher is None or launcher.rank == 0) as output:
        status = check_script(options, output)
    raise typer.Exit(status)
