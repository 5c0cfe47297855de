"""`rankproof guard`."""

import os
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from rankproof.cli.inputs import protect_script
from rankproof.cli.output import Output
from rankproof.errors import UsageError
from rankproof.jobs.launchers import job_to_join
from rankproof.model.report import Report
from rankproof.traffic.options import DEFAULT_REPORT, GuardOptions
from rankproof.units import parse_duration

if TYPE_CHECKING:
    from rankproof.guarding import GuardSetup

# -P keeps the working folder off the path, where a file of the user's could hide a module that we need.
_RANK_PROGRAM = (sys.executable, "-P", "-c", "from rankproof.guarding import run_rank; run_rank()")


def guard(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="The script, or with -m its module.")],
    args: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="The script's own arguments.")] = None,
    ranks: Annotated[
        int | None, typer.Option("-n", "--ranks", metavar="RANKS", help="Ranks to launch here, if no launcher does.")
    ] = None,
    module: Annotated[bool, typer.Option("-m", "--module", help="Run SCRIPT as `python -m` would.")] = False,
    every: Annotated[int, typer.Option("--every", metavar="K", help="Check a seeded sample of one call in K.")] = 1,
    seed: Annotated[int, typer.Option("--seed", metavar="S", help="Chooses that sample.")] = 0,
    report_only: Annotated[bool, typer.Option("--report-only", help="Let the job go on after a finding.")] = False,
    timeout: Annotated[
        str | None, typer.Option("--timeout", metavar="TIME", help="Take a wait of this length for a hang: 10m.")
    ] = None,
    private: Annotated[
        list[str] | None,
        typer.Option("--private", metavar="PATTERN", help="Parameters that each rank is meant to have its own of."),
    ] = None,
    json: Annotated[
        str, typer.Option("--json", metavar="FILE", help="Keeps the report so far; - is standard output.")
    ] = DEFAULT_REPORT,
) -> None:
    """Run an unchanged PyTorch or MLX script to its end, and check its real traffic and its replicas.

    A finding stops the job. Otherwise the exit status is the script's. Everything after SCRIPT goes to the script.

    \b
    rankproof guard -n 4 train.py --lr 3e-4
    torchrun --nproc-per-node 8 -m rankproof guard train.py
    """
    launcher = job_to_join(ranks)
    output = Output("guard", json=json, writes=launcher is None or launcher.rank == 0)
    protect_script(output, script, args or (), is_module=module)

    def work() -> Report:
        from rankproof.comm.framing import to_word
        from rankproof.guarding import GuardSetup
        from rankproof.interception.script import require_script
        from rankproof.jobs.supervisor import MAX_LOCAL_RANKS, Supervisor
        from rankproof.traffic.job.launch import LocalJob

        seconds = None if timeout is None else parse_duration(timeout, "--timeout")
        options = GuardOptions(
            every=every, seed=seed, stop=not report_only, timeout=seconds, private=tuple(private or ())
        )
        if launcher is not None and (reason := launcher.contradiction(ranks, launcher.size)):
            raise UsageError(reason)
        if launcher is None and ranks is not None and not 1 <= ranks <= MAX_LOCAL_RANKS:
            raise UsageError(f"-n is {ranks}: give from 1 to {MAX_LOCAL_RANKS} ranks")
        if not module and not os.path.exists(script) and shutil.which(script):
            raise UsageError(
                f"{script} is a program, and guard takes a script: `rankproof guard -n 2 train.py`, or with a launcher "
                "`torchrun --nproc-per-node 2 -m rankproof guard train.py`"
            )
        require_script(script, is_module=module)
        output.withdraw_older_report()

        def argv(setup: GuardSetup) -> list[str]:
            return [*_RANK_PROGRAM, to_word(setup), script, *(args or ())]

        if launcher is not None:
            _replace_process(argv(_setup_under_launcher(output, options, module)))
        with Supervisor() as job:
            local = LocalJob(job, output)
            setup = GuardSetup(options=options, file=os.fsencode(local.folder), shown_on="", is_module=module)
            return local.run(argv(setup), ranks)

    output.run(work)


def _setup_under_launcher(output: Output, options: GuardOptions, is_module: bool) -> "GuardSetup":
    from rankproof.guarding import GuardSetup
    from rankproof.model.provenance import current_command_line

    (destination,), copy = output.destinations, None
    if not destination.is_file:
        descriptor = output.real_stdout if destination.is_stdout else destination.descriptor
        if descriptor is not None:
            os.set_inheritable(descriptor, True)
        copy = os.fsencode(destination.path.absolute() if descriptor is None else f"/dev/fd/{descriptor}")
    return GuardSetup(
        options=options,
        file=os.fsencode((output.json_file or Path(DEFAULT_REPORT)).absolute()),
        copy=copy,
        shown_on="stdout",
        command_line=current_command_line(),
        is_module=is_module,
    )


def _replace_process(argv: list[str]) -> NoReturn:
    """Keep the process that the launcher knows, and leave behind this command's handlers, streams and imports."""
    sys.stdout.flush()
    os.execv(argv[0], argv)
