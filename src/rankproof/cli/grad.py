"""`rankproof grad`."""

from pathlib import Path
from typing import Annotated

import typer

from rankproof.cli.output import JsonOption, Output
from rankproof.errors import UsageError
from rankproof.units import parse_duration

CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def grad(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="The training script, or with -m its module.")],
    args: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="The script's own arguments.")] = None,
    ranks: Annotated[
        int | None, typer.Option("-n", "--ranks", metavar="RANKS", help="Ranks to launch here (2 by default).")
    ] = None,
    steps: Annotated[int, typer.Option("--steps", metavar="K", help="Optimizer steps to watch.")] = 5,
    module: Annotated[bool, typer.Option("-m", "--module", help="Run SCRIPT as `python -m` would.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings, such as sampler padding.")] = False,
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
    from rankproof.launch.launchers import find_launcher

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
    with Output(json, check_path=launcher is None or launcher.rank == 0) as output:
        status = check_script(options, output)
    raise typer.Exit(status)
