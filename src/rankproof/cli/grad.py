"""`rankproof grad`."""

from typing import Annotated

import typer

from rankproof.cli.inputs import protect_script
from rankproof.cli.output import JsonOption, Output
from rankproof.jobs.launchers import find_launcher
from rankproof.units import parse_duration

CONTEXT_SETTINGS = {"allow_interspersed_args": False}
# A model has a row for each parameter. The file gets them all, and the terminal this many.
_ROWS_PRINTED = 10


def grad(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="The training script, or with -m its module.")],
    args: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="The script's own arguments.")] = None,
    ranks: Annotated[
        int | None, typer.Option("-n", "--ranks", metavar="RANKS", help="Ranks to launch here (2 by default).")
    ] = None,
    steps: Annotated[int, typer.Option("--steps", metavar="K", help="Optimizer steps to watch.")] = 5,
    module: Annotated[bool, typer.Option("-m", "--module", help="Run SCRIPT as `python -m` would.")] = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail on padding, a fixed order and other doubts about the data.")
    ] = False,
    no_replay: Annotated[bool, typer.Option("--no-replay", help="Run the script only once.")] = False,
    cpu: Annotated[bool, typer.Option("--cpu", help="Run a GPU script on gloo and the CPU, even with a GPU.")] = False,
    loss_scale: Annotated[
        float | None, typer.Option("--loss-scale", metavar="X", help="The loss is meant to be X times a mean.")
    ] = None,
    private: Annotated[
        list[str] | None,
        typer.Option("--private", metavar="PATTERN", help="Parameters that each rank is meant to have its own of."),
    ] = None,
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
    protect_script(output, script, args or (), is_module=module)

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
            cpu=cpu,
            loss_scale=loss_scale,
            private=tuple(private or ()),
        )
        return check_script(options, output)

    output.run(work)
