"""`rankproof perf`, whose flags are those of nccl-tests."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rankproof.cli.sweep import (
    CallOption,
    DeviceOption,
    ExplainTimeOption,
    HostfileOption,
    LocalOption,
    ScriptsOption,
    SeedOption,
    StartTimeoutOption,
    open_output,
    option,
    protect_functions,
)
from rankproof.errors import UsageError
from rankproof.jobs.launchers import find_launcher

if TYPE_CHECKING:
    from rankproof.collectives.options import Options
    from rankproof.model.perf import Baseline, PerfSettings

# The flags that we lack are read by `_take_op`, so that each is refused by its name.
PERF_PARSING = {"ignore_unknown_options": True}

# Each with its long name, its default, and what another value asks for. A script may spell a default out.
_LACKED = {
    "-t": ("--nthreads", "1", "several threads in a process"),
    "-m": ("--agg_iters", "1", "calls aggregated in groups"),
    "-p": ("--parallel_init", "0", "threads that start NCCL"),
    "-z": ("--blocking", "0", "a wait after each call"),
    "-y": ("--stream_null", "0", "CUDA's null stream"),
    "-G": ("--cudagraph", "0", "CUDA graphs"),
    "-C": ("--report_cputime", "0", "CPU time in place of latency"),
    "-S": ("--report_timestamps", "0", "a timestamp in each row"),
    "-R": ("--local_register", "0", "registered buffers"),
    "-x": ("--cta_policy", None, "a CTA policy"),
    "-D": ("--device_implementation", "0", "its own device kernels"),
    "-V": ("--device_cta_count", "16", "CTAs for its own device kernels"),
    "-M": ("--memory", "0", "a report of GPU memory"),
    "-u": ("--unalign", "0", "misaligned buffers"),
    "-I": ("--per_iter_timing", "0", "more columns; --json has the percentiles"),
    "-K": ("--per_iter_skip", "0", "percentiles without the first calls"),
}
_NO_TIMEOUT = "7d"


def perf(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="OP",
            help="all_reduce, all_gather, reduce_scatter, broadcast, reduce, gather, scatter, all_to_all or "
            "send_recv; or its name in nccl-tests, such as alltoall_perf.",
        ),
    ],
    minbytes: Annotated[str, option("SIZE", "The first size (32M by default).", "-b", "--minbytes")] = "32M",
    maxbytes: Annotated[str, option("SIZE", "The last size (32M by default).", "-e", "--maxbytes")] = "32M",
    stepbytes: Annotated[str, option("SIZE", "Added to each size (1M by default).", "-i", "--stepbytes")] = "1M",
    stepfactor: Annotated[int, option("K", "Multiplies each size, in place of -i.", "-f", "--stepfactor")] = 1,
    ranks: Annotated[
        int | None, option("RANKS", "Ranks to launch here (2 by default). In a job, 1.", "-g", "--ngpus")
    ] = None,
    iters: Annotated[int, option("K", "Timed calls (20 by default).", "-n", "--iters")] = 20,
    warmup_iters: Annotated[int, option("K", "Warm-up calls (1 by default).", "-w", "--warmup_iters")] = 1,
    check: Annotated[int, option("K", "Checked calls (1 by default).", "-c", "--check")] = 1,
    datatype: Annotated[
        str, option("TYPE", "float (the default), half, bfloat16, int32, ... or all.", "-d", "--datatype")
    ] = "float",
    reduction: Annotated[str, option("NAME", "sum (the default), prod, max, min, avg or all.", "-o", "--op")] = "sum",
    root: Annotated[str, option("RANK", "The root (0 by default), or all.", "-r", "--root")] = "0",
    average: Annotated[
        int, option("0..3", "Rank 0's time, or the mean (the default), least or most.", "-a", "--average")
    ] = 1,
    run_cycles: Annotated[int, option("K", "Times through the table; 0 has no end.", "-N", "--run_cycles")] = 1,
    timeout: Annotated[
        str | None, option("SECONDS", "How long a call may take (30 by default).", "-T", "--timeout")
    ] = None,
    min_busbw: Annotated[
        float | None, option("GB_PER_S", "Fail if the largest size's busbw is below this.", "--min-busbw")
    ] = None,
    baseline: Annotated[
        Path | None, option("REPORT.json", "Fail if slower than this report, beyond noise.", "--baseline")
    ] = None,
    find_slow: Annotated[
        bool, typer.Option("--find-slow", help="Time each link, and fail if a rank, host or link is slow.")
    ] = False,
    backend: Annotated[
        str, option("NAME", "auto, mpi, gloo, nccl, mlx-ring, mlx-mpi, mlx-jaccl, mlx-jaccl-ring or jax.", "--backend")
    ] = "auto",
    device: DeviceOption = None,
    call: CallOption = None,
    hostfile: HostfileOption = None,
    local: LocalOption = False,
    start_timeout: StartTimeoutOption = None,
    explain_time: ExplainTimeOption = None,
    seed: SeedOption = 0,
    scripts: ScriptsOption = None,
    json: Annotated[
        str | None,
        option("FILE", "Also write the report as JSON; - is standard output.", "--json", "-J", "--output_file"),
    ] = None,
) -> None:
    """Time a collective as nccl-tests does, check its bytes, and name what is slow.

    \b
    Examples:
      rankproof perf all_reduce -b 8 -e 128M -f 2 -g 4
      mpiexec -n 16 rankproof perf alltoall -b 1M -e 1G -f 2 --find-slow
      torchrun --nproc-per-node 8 -m rankproof perf all_gather --backend nccl
      srun rankproof perf all_reduce -b 1G -e 1G --backend nccl --min-busbw 300
      rankproof perf all_reduce --local -g 8 --backend nccl --baseline good.json
    """
    output = open_output("perf", json, scripts, local=local)
    protect_functions(output, call or ())
    output.protect([hostfile] if hostfile else [], "the host file")
    output.protect([baseline] if baseline else [], "the baseline")

    def work() -> int:
        from rankproof.collectives import api
        from rankproof.collectives import options as checks
        from rankproof.collectives.perf import flags
        from rankproof.model.perf import PerfSettings
        from rankproof.units import parse_duration

        settings = PerfSettings(
            op=flags.check_op(_take_op(words)),
            minbytes=flags.parse_bytes(minbytes, "-b"),
            maxbytes=flags.parse_bytes(maxbytes, "-e"),
            stepbytes=flags.parse_bytes(stepbytes, "-i"),
            stepfactor=stepfactor,
            root=flags.check_root(root),
            iters=iters,
            warmup_iters=warmup_iters,
            check=check,
            average=average,
            run_cycles=run_cycles,
            min_busbw=min_busbw,
            baseline=None if baseline is None else str(baseline).encode(errors="replace").decode(),
            find_slow=find_slow,
        )
        calls = checks.check_calls(call)
        options = checks.Options(
            perf=flags.check_settings(settings, [user_call.op for user_call in calls]),
            profile="perf",
            ops=(settings.op,),
            dtypes=flags.check_datatype(datatype),
            reductions=flags.check_reduction(reduction),
            paces=("steady",),
            backend=checks.check_backend(backend),
            ranks=ranks,
            calls=calls,
            timeout=checks.check_timeout(_NO_TIMEOUT if timeout == "0" else timeout),
            start_timeout=checks.check_start_timeout(start_timeout),
            explain_time=parse_duration(explain_time or checks.Options.explain_time, "--explain-time"),
            seed=checks.check_number("--seed", seed, 0, 2**64 - 1),
            device=checks.check_device(device),
            hostfile=None if hostfile is None else str(hostfile),
            local=local,
        )
        return api.perf(_with_baseline(options, baseline) if baseline else options, output).exit_status

    output.run(work)


def _take_op(words: Sequence[str]) -> str:
    """Find the op among the words that no option took, and refuse any flag in them that would change the run."""
    rest, ops = list(words), []
    while rest:
        word = rest.pop(0)
        if not word.startswith("-"):
            ops.append(word)
            continue
        name, value = word.partition("=")[::2] if word.startswith("--") else (word[:2], word[2:])
        short = next((short for short, (long, _, _) in _LACKED.items() if name in (short, long)), None)
        if short is None:
            raise UsageError(f"perf has no flag {name}: `rankproof perf --help` lists those that it has")
        long, default, what = _LACKED[short]
        if (value or (rest.pop(0) if rest else "")) != default:
            raise UsageError(f"perf lacks nccl-tests' {short} ({long}), which asks for {what}: leave it out")
    if len(ops) != 1:
        raise UsageError(f"perf times one op, such as all_reduce, and was given {' and '.join(ops) or 'none'}")
    return ops[0]


def _with_baseline(options: "Options", path: Path) -> "Options":
    """Read the baseline in the process that launches the ranks, or on rank 0: other hosts need not have the file."""
    launcher = None if options.hostfile else find_launcher()
    if launcher is not None and launcher.rank != 0:
        return options
    assert options.perf is not None
    try:
        return replace(options, baseline=_read_baseline(path, options.perf))
    except UsageError as error:
        if launcher is None or launcher.size == 1:
            raise
        return replace(options, baseline_error=str(error))


def _read_baseline(path: Path, settings: "PerfSettings") -> "Baseline":
    from rankproof.collectives.perf.baseline import as_baseline
    from rankproof.report.reading import read_reports

    first, *others = read_reports(path)
    if others:
        raise UsageError(f"--baseline {path} is a merge of several runs: give the report of one")
    return as_baseline(first.report, settings)
