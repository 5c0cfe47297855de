"""`rankproof.sweep`: checks the options, and runs the ranks in the way that this process was started."""

from collections.abc import Iterable
from dataclasses import replace
from os import PathLike, fspath

from rankproof.backends.catalog import installed_backends, require
from rankproof.collectives import options as checks
from rankproof.collectives.job.joined import join
from rankproof.collectives.job.member import check_device
from rankproof.collectives.job.supervisor import supervise
from rankproof.collectives.options import MAX_REPEAT, PROFILES, Names, Options, Size
from rankproof.collectives.plan.footprint import check_fits
from rankproof.collectives.plan.launches import check_algorithms
from rankproof.collectives.tokens import decode
from rankproof.collectives.verdict.conclude import conclude, lone_rank
from rankproof.errors import UsageError, choose
from rankproof.jobs.commands import find_mpiexec
from rankproof.jobs.launchers import Launcher, find_launcher
from rankproof.jobs.local import MAX_LOCAL_RANKS
from rankproof.jobs.memory import available_memory
from rankproof.model.sweep import SweepReport
from rankproof.progress import Progress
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
    progress: Progress | None = None,
) -> SweepReport:
    """Check that collectives return the right bytes. The arguments are the flags of `rankproof sweep`.

    Alone, it launches `ranks` processes on loopback. Under a launcher it joins the job, and every rank must call it.
    Raises `UsageError` for a bad argument; whatever the sweep finds is in the report.
    """
    options = Options(
        backend=checks.check_backend(backend),
        ranks=ranks,
        profile=choose("profile", profile, PROFILES),
        ops=checks.check_ops(ops),
        dtypes=checks.check_dtypes(dtypes),
        reductions=checks.check_reductions(reduce),
        sizes=checks.check_sizes(sizes),
        max_size=None if max_size is None else parse_size(max_size),
        repeat=None if repeat is None else checks.check_number("--repeat", repeat, 1, MAX_REPEAT),
        timeout=checks.check_timeout(timeout),
        start_timeout=checks.check_start_timeout(start_timeout),
        duration=None if duration is None else parse_duration(duration),
        seed=checks.check_number("--seed", seed, 0, 2**64 - 1),
        explain_time=Options.explain_time if explain_time is None else parse_duration(explain_time),
        device=checks.check_device(device),
        faults=(fault,) if isinstance(fault, str) else tuple(fault),
        algorithms=algorithms,
        allow_known=allow_known,
        hostfile=None if hostfile is None else fspath(hostfile),
    )
    return (_plan if dry_run else execute)(checks.check_together(options), progress or Progress())


def replay(
    token: str,
    *,
    backend: str | None = None,
    ranks: int | None = None,
    timeout: str | float | None = None,
    start_timeout: str | float | None = None,
    device: str | None = None,
    fault: Iterable[str] | None = None,
    progress: Progress | None = None,
) -> SweepReport:
    """Repeat a finding's calls, on its own back end and number of ranks unless others are given."""
    recorded = decode(token)
    name = recorded.backend if backend is None else checks.check_backend(backend)
    # What belongs to the finding's back end means nothing on another.
    settings = dict(recorded.settings) if name == recorded.backend else {}
    faults = [settings.pop(key) for key in sorted(settings) if key.startswith("fault")]
    recorded_device = settings.pop("device", None)
    launcher = None if name == "sim" else find_launcher()
    options = Options(
        backend=checks.check_backend(name),
        ranks=recorded.ranks if ranks is None and launcher is None else ranks,
        timeout=checks.check_timeout(timeout),
        start_timeout=checks.check_start_timeout(start_timeout),
        seed=recorded.trials[-1].seed,
        explain_time=_REPLAY_EXPLAIN_TIME,
        device=checks.check_device(device or recorded_device),
        faults=tuple(each for each in (faults if fault is None else fault) if each != "none"),
        forced=tuple(settings.items()),
        replay=recorded.trials,
    )
    return execute(checks.check_together(options), progress or Progress())


def execute(options: Options, progress: Progress) -> SweepReport:
    """Gives the report to `progress` once, in the one process that should show it."""
    if (launcher := _job_to_join(options)) is not None:
        if options.algorithms or options.forced:
            from rankproof.collectives.job.algorithms import prepare_joined

            prepare_joined(options)
        options = replace(options, backend=launcher.backend) if options.backend == "auto" else options
        if launcher.rank == 0:
            progress.say(f"joining the job that {launcher.name} started, with the {options.backend} back end")
        return join(launcher, options, progress)
    report = _run_alone(options, progress)
    progress.finish(report)
    return report


def _job_to_join(options: Options) -> Launcher | None:
    launcher = None if options.backend == "sim" or options.hostfile else find_launcher()
    # A shell from `srun --pty` is a job of one task, in which -n still means "launch them here".
    return None if launcher is not None and launcher.size == 1 and (options.ranks or 1) > 1 else launcher


def _plan(options: Options, progress: Progress) -> SweepReport:
    """Under a launcher, the plan for its job, unless -n or --backend name another."""
    from rankproof.collectives.dry_run import plan_only

    if (launcher := _job_to_join(options)) is not None:
        options = replace(options, ranks=launcher.size if options.ranks is None else options.ranks)
    if options.backend == "auto" and not options.hostfile:
        options = replace(options, backend=launcher.backend if launcher else _local_backend("auto"))
    check_device(options)
    if options.algorithms:
        check_algorithms(options)
    report = plan_only(options)
    if launcher is None or launcher.rank == 0:
        progress.finish(report)
    else:
        progress.say(f"only rank 0 shows the plan, and this process has {' and '.join(launcher.variables)}")
    return report


def _run_alone(options: Options, progress: Progress) -> SweepReport:
    if options.hostfile:
        from rankproof.collectives.job.hostfile import sweep_hosts

        return sweep_hosts(options, progress)
    if options.backend == "sim":
        from rankproof.collectives.sim.run import simulate

        return simulate(options, progress)
    ranks = checks.check_number("-n", 2 if options.ranks is None else options.ranks, 1, MAX_LOCAL_RANKS)
    options = replace(options, ranks=ranks, backend=_local_backend(options.backend))
    if ranks == 1:
        return lone_rank(options)
    check_fits(options, ranks, ranks, available_memory())
    progress.say(f"launching {plural(ranks, 'rank')} on this machine with the {options.backend} back end")
    if options.algorithms or options.forced:
        from rankproof.collectives.job.algorithms import sweep_algorithms

        return sweep_algorithms(options, progress)
    return conclude(supervise(options, progress), options, ranks)


def _local_backend(name: str) -> str:
    if name != "auto":
        require(name)
        return name
    first, *others = installed_backends()
    if first == "mpi" and others:
        try:
            find_mpiexec(first)
        except UsageError:
            return others[0]  # mpi4py is there, but no MPI beneath it.
    return first
