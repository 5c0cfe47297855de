"""`rankproof sweep`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from rankproof.cli.inputs import files_of_function
from rankproof.cli.output import JsonOption, Output
from rankproof.jobs.environment import leave_job
from rankproof.jobs.launchers import find_launcher


def option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


BackendOption = Annotated[
    str | None,
    option("NAME", "auto, mpi, gloo, nccl, mlx-ring, mlx-mpi, mlx-jaccl, mlx-jaccl-ring, jax or sim.", "--backend"),
]
RanksOption = Annotated[int | None, option("RANKS", "Ranks to launch on this machine (2 by default).", "-n", "--ranks")]
TimeoutOption = Annotated[str | None, option("SECONDS", "How long a call may take (30 by default).", "--timeout")]
StartTimeoutOption = Annotated[
    str | None,
    option("TIME", "How long ranks may take to join (2m by default), and NCCL to connect (5m).", "--start-timeout"),
]
DeviceOption = Annotated[str | None, option("KIND", "With gloo, keep the buffers on cuda or cpu tensors.", "--device")]
FaultOption = Annotated[
    list[str] | None, option("NAME", "With --backend sim, plant this fault. `list` names them.", "--fault")
]
CallOption = Annotated[
    list[str] | None, option("OP=MODULE:FUNCTION", "Check a function of your own in this op's place.", "--call")
]
ScriptsOption = Annotated[
    Path | None, option("FOLDER", "Write each finding's stand-alone script into this folder.", "--scripts")
]
LocalOption = Annotated[bool, typer.Option("--local", help="Test this machine alone, whatever job surrounds it.")]
HostfileOption = Annotated[Path | None, option("FILE", "Run on the hosts of MLX's host file.", "--hostfile")]
SeedOption = Annotated[int, option("S", "Chooses the data (0 by default).", "--seed")]
ExplainTimeOption = Annotated[
    str | None, option("TIME", "The most to spend explaining failures (30s by default).", "--explain-time")
]


def open_output(command: str, json: str | None, scripts: Path | None, *, local: bool = False) -> Output:
    """Open the output of a sweep, a replay or perf. In a launcher's job, only rank 0 writes."""
    if local:
        leave_job()
    launcher = find_launcher()
    return Output(command, json=json, scripts=scripts, writes=launcher is None or launcher.rank == 0)


def protect_functions(output: Output, calls: Iterable[str]) -> None:
    """Refuse an output that would overwrite the module of one of these values of --call."""
    for call in calls:
        output.protect(files_of_function(call.partition("=")[2]), "the function's module")


def sweep(
    backend: BackendOption = None,
    ranks: RanksOption = None,
    profile: Annotated[str, option("NAME", "quick, standard (the default) or deep.", "--profile")] = "standard",
    ops: Annotated[str | None, option("LIST", "Only these ops, such as all_reduce,all_gather.", "--ops")] = None,
    dtypes: Annotated[str | None, option("LIST", "Only these dtypes, such as int32,bfloat16.", "--dtypes")] = None,
    reduce: Annotated[str | None, option("LIST", "Only these reductions, such as sum,max.", "--reduce")] = None,
    sizes: Annotated[str | None, option("LIST", "Exactly these sizes, such as 4,32KiB,32MiB.", "--sizes")] = None,
    max_size: Annotated[str | None, option("SIZE", "The largest size, such as 8MiB.", "--max-size")] = None,
    pace: Annotated[str | None, option("LIST", "Only these paces, of steady,burst,skewed.", "--pace")] = None,
    call: CallOption = None,
    repeat: Annotated[int | None, option("K", "Calls of each case, each with fresh data.", "--repeat")] = None,
    timeout: TimeoutOption = None,
    start_timeout: StartTimeoutOption = None,
    duration: Annotated[str | None, option("TIME", "Cycle through the cases this long: 10m.", "--duration")] = None,
    seed: SeedOption = 0,
    explain_time: ExplainTimeOption = None,
    device: DeviceOption = None,
    fault: FaultOption = None,
    algorithms: Annotated[
        str | None, option("all", "Force each algorithm that the library offers, one launch each.", "--algorithms")
    ] = None,
    allow_known: Annotated[bool, typer.Option("--allow-known", help="Let known library bugs pass.")] = False,
    hostfile: HostfileOption = None,
    local: LocalOption = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the plan, with no hardware and no launch.")] = False,
    scripts: ScriptsOption = None,
    json: JsonOption = None,
) -> None:
    """Check that this cluster's collectives return the right bytes."""
    if fault == ["list"]:
        from rankproof.collectives.sim.run import list_faults

        print(list_faults())
        return
    output = open_output("sweep", json, scripts, local=local)
    protect_functions(output, call or ())
    if hostfile is not None:
        output.protect([hostfile], "the host file")

    def work() -> int:
        from rankproof.collectives import api

        report = api.sweep(
            backend="auto" if backend is None else backend,
            ranks=ranks,
            profile=profile,
            ops=ops,
            dtypes=dtypes,
            reduce=reduce,
            sizes=sizes,
            max_size=max_size,
            pace=pace,
            call=call,
            repeat=repeat,
            timeout=timeout,
            start_timeout=start_timeout,
            duration=duration,
            seed=seed,
            explain_time=explain_time,
            device=device,
            fault=fault or (),
            algorithms=algorithms,
            allow_known=allow_known,
            hostfile=hostfile,
            dry_run=dry_run,
            local=local,
            progress=output,
        )
        return report.exit_status

    output.run(work)
