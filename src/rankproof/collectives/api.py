"""`rankproof.sweep`: checks the options, and runs the ranks in the way that this process was started."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from numbers import Integral
from os import PathLike
from typing import Any

from rankproof.backends.catalog import backend_under, local_backend
from rankproof.collectives import options as checks
from rankproof.collectives.job.algorithms import sweep_algorithms
from rankproof.collectives.job.joined import join
from rankproof.collectives.job.local import sweep_locally
from rankproof.collectives.options import MAX_REPEAT, PROFILES, Calls, Names, Options, Size
from rankproof.collectives.perf.flags import check_for_ranks
from rankproof.collectives.plan.algorithms import check_forced
from rankproof.collectives.plan.footprint import check_fits
from rankproof.collectives.tokens import decode
from rankproof.collectives.user.loading import refuse_sweep_in_import
from rankproof.collectives.verdict.conclude import conclude, lone_rank
from rankproof.errors import UsageError, choose
from rankproof.jobs.launchers import Launcher, find_launcher, job_to_join
from rankproof.jobs.memory import available_memory
from rankproof.jobs.signals import catch_interrupts
from rankproof.jobs.supervisor import MAX_LOCAL_RANKS
from rankproof.model.report import finding_lines
from rankproof.model.sweep import SweepReport
from rankproof.progress import Progress
from rankproof.text import printable
from rankproof.typechecks import as_flag, as_path, as_progress
from rankproof.units import parse_duration, parse_size, plural

_REPLAY_EXPLAIN_TIME = 10.0


def sweep(
    *,
    backend: str = "auto",
    ranks: int | None = None,
    profile: str = "standard",
    ops: Names = None,
    dtypes: Names = None,
    reduce: Names = None,
    sizes: Size | Iterable[Size] | None = None,
    max_size: Size | None = None,
    pace: Names = None,
    call: Calls = None,
    repeat: int | None = None,
    timeout: str | float | None = None,
    start_timeout: str | float | None = None,
    duration: str | float | None = None,
    seed: int = 0,
    explain_time: str | float | None = None,
    device: str | None = None,
    fault: str | Iterable[str] = (),
    algorithms: str | None = None,
    allow_known: bool = False,
    hostfile: str | PathLike[str] | None = None,
    dry_run: bool = False,
    local: bool = False,
    progress: Progress | None = None,
) -> SweepReport:
    """Check that collectives return the right bytes. The arguments are the flags of `rankproof sweep`.

    Alone, it launches `ranks` processes on loopback. Under a launcher it joins the job, and every rank must call it.
    `call={"all_reduce": function}` checks a function of your own in that op's place.
    Raises `UsageError` for a bad argument; whatever the sweep finds is in the report.
    """
    refuse_sweep_in_import()
    calls = checks.check_calls(call)
    options = Options(
        backend=checks.check_backend(backend),
        ranks=_check_ranks(ranks),
        profile=choose("profile", checks.check_text("profile", profile), PROFILES),
        ops=checks.ops_to_run(checks.check_ops(ops), calls),
        dtypes=checks.check_dtypes(dtypes),
        reductions=checks.check_reductions(reduce),
        sizes=checks.check_sizes(sizes),
        max_size=None if max_size is None else parse_size(max_size, "--max-size"),
        paces=checks.check_paces(pace),
        calls=calls,
        repeat=None if repeat is None else checks.check_number("--repeat", repeat, 1, MAX_REPEAT),
        timeout=checks.check_timeout(timeout),
        start_timeout=checks.check_start_timeout(start_timeout),
        duration=None if duration is None else parse_duration(duration, "--duration"),
        seed=checks.check_number("--seed", seed, 0, 2**64 - 1),
        explain_time=Options.explain_time if explain_time is None else parse_duration(explain_time, "--explain-time"),
        device=checks.check_device(device),
        faults=checks.check_texts("fault", fault),
        algorithms=algorithms,
        allow_known=as_flag(allow_known, "allow_known"),
        hostfile=None if hostfile is None else str(as_path(hostfile, "hostfile")),
        local=as_flag(local, "local"),
    )
    run = _plan if as_flag(dry_run, "dry_run") else execute
    return run(checks.check_together(options), as_progress(progress))


def assert_collective(op: str, function: Callable[..., Any] | str, **options: Any) -> None:
    """`sweep(call={op: function}, **options)` for a test. Anything but a pass raises AssertionError, with why."""
    __tracebackhide__ = True
    report = sweep(call={op: function}, **options)
    if report.verdict != "pass":
        lines = [line for finding in report.findings for line in (printable(finding.title), *finding_lines(finding))]
        raise AssertionError("\n  ".join((printable(report.summary), *(lines or map(printable, report.notes)))))


def replay(
    token: str,
    *,
    backend: str | None = None,
    ranks: int | None = None,
    timeout: str | float | None = None,
    start_timeout: str | float | None = None,
    device: str | None = None,
    fault: Iterable[str] | None = None,
    call: Calls = None,
    progress: Progress | None = None,
) -> SweepReport:
    """Repeat a finding's calls, on its own back end, ranks and functions unless others are given."""
    recorded = decode(checks.check_text("token", token))
    name = recorded.backend if backend is None else checks.check_backend(backend)
    # What belongs to the finding's back end means nothing on another.
    settings = dict(recorded.library_settings) if name == recorded.backend else {}
    calls = {own.op: own for own in (*checks.check_calls(recorded.calls), *checks.check_calls(call))}
    replayed = {case.op for trial in recorded.trials for case in (trial.case, trial.case.swapped())}
    if unused := [own.op for own in checks.check_calls(call) if own.op not in replayed]:
        raise UsageError(f"--call names {unused[0]}, but this token calls only {' and '.join(sorted(replayed))}")
    faults = [settings.pop(key) for key in sorted(settings) if key.startswith("fault")]
    recorded_device = settings.pop("device", None)
    launcher = None if name == "sim" else find_launcher()
    options = Options(
        backend=checks.check_backend(name),
        ranks=recorded.ranks if ranks is None and launcher is None else _check_ranks(ranks),
        timeout=checks.check_timeout(timeout),
        start_timeout=checks.check_start_timeout(start_timeout),
        seed=recorded.trials[-1].seed,
        explain_time=_REPLAY_EXPLAIN_TIME,
        device=checks.check_device(device or recorded_device),
        faults=tuple(
            spec for spec in checks.check_texts("fault", faults if fault is None else fault) if spec != "none"
        ),
        calls=tuple(calls.values()),
        forced=tuple(settings.items()),
        replay=recorded.trials,
    )
    check_forced(options)
    progress = as_progress(progress)
    for own in options.calls:
        progress.say(f"{own.op} is {own.target}, which each rank imports")
    return execute(checks.check_together(options), progress)


def perf(options: Options, progress: Progress) -> SweepReport:
    """Time one op. As in nccl-tests, `options.ranks` counts the ranks of this process, and in a job that is one."""
    if options.hostfile or _job_to_join(options):
        if options.ranks not in (None, 1):
            raise UsageError(
                f"-g is {options.ranks}, but in a job each process is one rank: start one for each with -g 1, "
                "or test this machine alone with --local"
            )
        options = replace(options, ranks=None)
    return execute(checks.check_together(options), progress)


def execute(options: Options, progress: Progress) -> SweepReport:
    """Run the sweep, and give the report to `progress` once, in the one process that should show it."""
    if (launcher := _job_to_join(options)) is None:
        progress.finish(report := _run_alone(options, progress))
        return report
    if options.algorithms:
        raise UsageError(
            "--algorithms launches the ranks once for each algorithm, so it cannot join a job: run it without a "
            "launcher, or set one algorithm's variable yourself and leave the flag out"
        )
    options = _with_backend(options, launcher)
    if launcher.rank == 0:
        progress.say(f"joining the job that {launcher.name} started, with the {options.backend} back end")
    return join(launcher, options, progress)


def _plan(options: Options, progress: Progress) -> SweepReport:
    """Make the report of `--dry-run`. Under a launcher it is for that job, unless -n or --backend name another."""
    from rankproof.collectives.dry_run import plan_only

    launcher = _job_to_join(options)
    if launcher is not None and options.ranks is None:
        options = replace(options, ranks=launcher.size)
    report = plan_only(options if options.hostfile else _with_backend(options, launcher))
    if launcher is None or launcher.rank == 0:
        progress.finish(report)
    else:
        progress.say(f"only rank 0 shows the plan, and this process has {' and '.join(launcher.variables)}")
    return report


def _run_alone(options: Options, progress: Progress) -> SweepReport:
    options = replace(options, calls=tuple(call.for_launch() for call in options.calls))
    # Deferred, since few sweeps need either, and every rank of a launcher's job would pay for them.
    if options.hostfile:
        from rankproof.collectives.job.hostfile import sweep_hosts

        return sweep_hosts(options, progress)
    if options.simulated:
        from rankproof.collectives.sim.run import simulate

        return simulate(options, progress)
    ranks = checks.check_number(options.ranks_flag, 2 if options.ranks is None else options.ranks, 1, MAX_LOCAL_RANKS)
    options = checks.check_together(replace(options, ranks=ranks, backend=local_backend(options.backend)))
    if ranks == 1:
        return lone_rank(options)
    check_for_ranks(options, ranks)
    check_fits(options, ranks, ranks, available_memory())
    progress.say(f"launching {plural(ranks, 'rank')} on this machine with the {options.backend} back end")
    with catch_interrupts() as interrupts:
        if options.algorithms or options.forced:
            return sweep_algorithms(options, progress, interrupts)
        return conclude(sweep_locally(options, progress, interrupts), options, ranks)


def _job_to_join(options: Options) -> Launcher | None:
    return None if options.simulated or options.hostfile or options.local else job_to_join(options.ranks)


def _with_backend(options: Options, launcher: Launcher | None) -> Options:
    """The options with "auto" replaced by what it means in this job, or on this machine."""
    if options.backend != "auto":
        return options
    return checks.check_together(
        replace(options, backend=backend_under(launcher) if launcher else local_backend("auto"))
    )


def _check_ranks(ranks: int | None) -> int | None:
    """Check the type of -n. Its range depends on how the ranks start, and is checked there."""
    if ranks is not None and (isinstance(ranks, bool) or not isinstance(ranks, Integral)):
        raise UsageError(f"-n must be a whole number, not {ranks!r}")
    return None if ranks is None else int(ranks)
