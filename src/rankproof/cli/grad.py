"""`rankproof grad`."""

from pathlib import Path
from typing import Annotated

import typer

from rankproof.cli.inputs import files_in_arguments, module_files, protect_source_files
from rankproof.cli.output import JsonOption, Output
from rankproof.jobs.launchers import find_launcher
from rankproof.units import parse_duration

CONTEXT_SETTINGS = {"allow_interspersed_args": False}
# A model has a row for each parameter. The file gets them all, and the terminal this many.
_ROWS_PRINTED = 8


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
    launcher = find_launcher()
    output = Output("grad", json=json, writes=launcher is None or launcher.rank == 0, most_rows=_ROWS_PRINTED)
    output.protect(module_files(script) if module else [Path(script)], "the script")
    output.protect(files_in_arguments(args or ()), "a file in the script's arguments")
    protect_source_files(output)

    def work() -> int:
        from rankproof.gradients.api import Options, check_script

        options = Options(
            script=script,
            args=tuple(args or ()),
            module=module,
            ranks=ranks,
            steps=steps,
            strict=strict,
            replay=not no_replay,
            seed=seed,
            timeout=parse_duration(timeout, "--timeout"),
        )
        return check_script(options, output)

    output.run(work)
