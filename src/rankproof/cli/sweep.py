"""`rankproof sweep`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from rankproof.cli.inputs import files_of_function
from rankproof.cli.output import JsonOption, Output
from rankproof.jobs.launchers import find_launcher


def _option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


BackendOption = Annotated[
    str | None,
    _option("NAME", "auto, mpi, gloo, nccl, mlx-ring, mlx-mpi, mlx-jaccl, mlx-jaccl-ring, jax or sim.", "--backend"),
]
RanksOption = Annotated[
    int | None, _option("RANKS", "Ranks to launch on this machine (2 by default).", "-n", "--ranks")
]
TimeoutOption = Annotated[str | None, _option("SECONDS", "How long a call may take (30 by default).", "--timeout")]
StartTimeoutOption = Annotated[
    str | None,
    _option("TIME", "How long ranks may take to join (2m by default), and NCCL to connect (5m).", "--start-timeout"),
]
DeviceOption = Annotated[str | None, _option("KIND", "With gloo, keep the buffers on cuda or cpu tensors.", "--device")]
FaultOption = Annotated[
    list[str] | None, _option("NAME", "With --backend sim, plant this fault. `list` names them.", "--fault")
]
CallOption = Annotated[
    list[str] | None, _option("OP=MODULE:FUNCTION", "Check a function of your own in this op's place.", "--call")
]
ScriptsOption = Annotated[
    Path | None, _option("FOLDER", "Write each finding's stand-alone script into this folder.", "--scripts")
]


def open_output(command: str, json: str | None, scripts: Path | None) -> Output:
    """Open the output of a sweep or a replay. In a launcher's job, only rank 0 writes."""
    launcher = find_launcher()
    return Output(command, json=json, scripts=scripts, writes=launcher is None or launcher.rank == 0)


def protect_functions(output: Output, calls: Iterable[str]) -> None:
    """Refuse an output that would overwrite the module of one of these values of --call."""
    for call in calls:
        output.protect(files_of_function(call.partition("=")[2]), "the function's module")


def sweep(
    backend: BackendOption = None,
    ranks: RanksOption = None,
    profile: Annotated[str, _option("NAME", "quick, standard (the default) or deep.", "--profile")] = "standard",
    ops: Annotated[str | None, _option("LIST", "Only these ops, such as all_reduce,all_gather.", "--ops")] = None,
    dtypes: Annotated[str | None, _option("LIST", "Only these dtypes, such as int32,bfloat16.", "--dtypes")] = None,
    reduce: Annotated[str | None, _option("LIST", "Only these reductions, such as sum,max.", "--reduce")] = None,
    sizes: Annotated[str | None, _option("LIST", "Exactly these sizes, such as 4,32KiB,32MiB.", "--sizes")] = None,
    max_size: Annotated[str | None, _option("SIZE", "The largest size, such as 8MiB.", "--max-size")] = None,
    pace: Annotated[str | None, _option("LIST", "Only these paces, of steady,burst,skewed.", "--pace")] = None,
    call: CallOption = None,
    repeat: Annotated[int | None, _option("K", "Calls of each case, each with fresh data.", "--repeat")] = None,
    timeout: TimeoutOption = None,
    start_timeout: StartTimeoutOption = None,
    duration: Annotated[str | None, _option("TIME", "Cycle through the cases this long: 10m.", "--duration")] = None,
    seed: Annotated[int, _option("S", "Chooses the data (0 by default).", "--seed")] = 0,
    explain_time: Annotated[
        str | None, _option("TIME", "The most to spend explaining failures (30s by default).", "--explain-time")
    ] = None,
    device: DeviceOption = None,
    fault: FaultOption = None,
    algorithms: Annotated[
        str | None, _option("all", "Force each algorithm that the library offers, one launch each.", "--algorithms")
    ] = None,
    allow_known: Annotated[bool, typer.Option("--allow-known", help="Let known library bugs pass.")] = False,
    hostfile: Annotated[Path | None, _option("FILE", "Run on the hosts of MLX's host file.", "--hostfile")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the plan, with no hardware and no launch.")] = False,
    scripts: ScriptsOption = None,
    json: JsonOption = None,
) -> None:
    """Check that this cluster's collectives return the right bytes."""
    if fault == ["list"]:
        from rankproof.collectives.sim.run import list_faults

        print(list_faults())
        return
    output = open_output("sweep", json, scripts)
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
            progress=output,
        )
        return report.exit_status

    output.run(work)
