"""A sweep as one rank of a job that another launcher started."""

import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

from rankproof.backends.catalog import CATALOG, load_backend, open_backend
from rankproof.backends.protocol import Backend, Mailbox
from rankproof.collectives.evidence import Halt
from rankproof.collectives.job.halts import OWN_WORK_SECONDS, Timeouts, explain_exception, explain_start_failure
from rankproof.collectives.job.member import ObjectionError, check_device, check_world, take_part
from rankproof.collectives.job.reporter import Reporter
from rankproof.collectives.job.watchdog import Watchdog
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.plan.footprint import check_fits
from rankproof.collectives.run.heartbeat import PULSE_BYTES, Heartbeat, Phase
from rankproof.collectives.verdict.conclude import conclude, lone_rank
from rankproof.comm.exchange import Exchange, ExchangeError, open_exchange
from rankproof.comm.hub import mlx_address, open_hub
from rankproof.errors import UsageError, first_line
from rankproof.jobs.joining import SECONDS_TO_REPORT, JoinError, host_name
from rankproof.jobs.launchers import Launcher, share_rank_with_torch
from rankproof.jobs.memory import available_memory
from rankproof.jobs.quirks import drain_output, is_under_gforker, print_only_ascii
from rankproof.jobs.signals import catch_interrupts
from rankproof.model.sweep import SweepReport
from rankproof.progress import Progress
from rankproof.units import spans_of

# A rank waits in turn for the store, for rank 0 and for the rest.
_WAITS_TO_JOIN = 3


@dataclass(frozen=True)
class _Reported:
    """Exchanged last, so that no rank exits before rank 0 has written the report."""


@dataclass(frozen=True)
class Post:
    """One rank's place in a job that it does not supervise."""

    heartbeat: Heartbeat
    reporter: Reporter
    watchdog: Watchdog


def join(launcher: Launcher, options: Options, progress: Progress) -> SweepReport:
    """Every rank returns the same report, and rank 0 gives it to `progress`. A hang ends the process."""
    check_device(options)
    # An MPI rank that left now would keep the others in MPI_Init, so it shares its objection with them instead.
    if not options.backend.endswith("mpi") and (reason := launcher.contradiction(options.ranks, launcher.size)):
        raise UsageError(reason)
    if is_under_gforker():
        print_only_ascii()
    rank, size = launcher.rank, launcher.size or launcher.rank + 1
    heartbeat, reporter = Heartbeat(bytearray(PULSE_BYTES)), Reporter(Ledger(), options, progress, rank, size)
    if rank == 0:
        reporter.keep_up()
    post = Post(heartbeat, reporter, Watchdog(heartbeat, rank, size, Timeouts.of(options), reporter))
    try:
        with ExitStack() as stack:
            with post.watchdog:
                backend = _enter(launcher, options, post)
                report = _sweep_and_report(launcher, post, backend, options, progress, stack)
            backend.close()
    except JoinError as error:
        return _report_absence(error, launcher, options, reporter)
    return report


def _sweep_and_report(
    launcher: Launcher, post: Post, backend: Backend, options: Options, progress: Progress, stack: ExitStack
) -> SweepReport:
    """`stack` takes what must outlast the watchdog."""
    if backend.size == 1:
        post.reporter.finish(report := lone_rank(options))
        return report
    try:
        mailbox = _side_channel(backend, options, stack)
        # Only now: while a library starts it may hold the GIL, and a signal must still end the process.
        post.watchdog.interrupts = stack.enter_context(catch_interrupts(and_quit=True))
        post.watchdog.timeouts = Timeouts.of(options)
        post.heartbeat.mark(0, Phase.EXCHANGING)
        exchange = open_exchange(backend, mailbox)
        post.watchdog.connect(mailbox)
        report = sweep_at(post, backend, exchange, options, progress, _objection(launcher, options, backend.size))
    except (UsageError, JoinError):
        raise
    except Exception as error:
        # Leaving by an exception would look like a crash to the other ranks.
        post.watchdog.give_up(explain_exception(backend.rank, error))
    try:
        if backend.rank == 0:
            post.reporter.finish(report)
            drain_output()
    finally:
        take_leave(post, exchange)
    return report


def sweep_at(
    post: Post,
    backend: Backend,
    exchange: Exchange,
    options: Options,
    progress: Progress,
    objection: str | None = None,
) -> SweepReport:
    watchdog, ledger, rank = post.watchdog, post.reporter.ledger, backend.rank
    watchdog.size = post.reporter.size = backend.size

    def publish() -> None:
        watchdog.pending = []
        if rank == 0:
            progress.update(ledger.status, ledger.fraction, 1)
            post.reporter.keep_up()

    try:
        take_part(
            backend,
            exchange,
            post.heartbeat,
            options,
            ledger,
            objection=objection,
            publish=publish,
            interrupted=lambda: watchdog.interrupts() > 0,
            keep_pending=lambda failures: setattr(watchdog, "pending", failures),
        )
    except ObjectionError:
        raise
    except Exception as error:
        watchdog.give_up(_explain_breakdown(backend, error, post.heartbeat))
    report = conclude(ledger, options, backend.size)
    watchdog.reported(report.exit_status)
    return report


def take_leave(post: Post, exchange: Exchange) -> None:
    post.heartbeat.mark(post.heartbeat.beat >> 3, Phase.DONE)
    with suppress(Exception):
        exchange.combine(_Reported(), lambda mine, theirs: mine)


def _explain_breakdown(backend: Backend, error: Exception, heartbeat: Heartbeat) -> Halt:
    """Damage to our own messages, or the library's error in passing them, is a fault of the transport."""
    where, rank, me = heartbeat.read(), backend.rank, spans_of([backend.rank])
    if isinstance(error, ExchangeError):
        text = f"on rank {rank}, {error}: the transport damaged the results that the ranks exchange"
        return Halt("unexplained", text, me, trial=where.trial, serial=where.serial)
    if where.phase == Phase.EXCHANGING and isinstance(error, backend.errors):
        text = f"rank {rank} could not exchange results with the others: {type(error).__name__}: {first_line(error)}"
        return Halt("error", text, me, trial=where.trial, serial=where.serial)
    return explain_exception(rank, error)


def _enter(launcher: Launcher, options: Options, post: Post) -> Backend:
    watchdog, timeouts = post.watchdog, Timeouts.of(options)
    if options.backend in ("gloo", "nccl", "jax"):
        share_rank_with_torch(launcher)
    try:
        watchdog.timeouts = replace(timeouts, join=max(timeouts.join, OWN_WORK_SECONDS))
        load_backend(options.backend)
        post.heartbeat.mark(0, Phase.CONNECTING)
        # A back end that counts the ranks can say more than the watchdog.
        patient = replace(timeouts, join=_WAITS_TO_JOIN * timeouts.join + OWN_WORK_SECONDS)
        watchdog.timeouts = patient if CATALOG[options.backend].counts_arrivals else timeouts
        backend = open_backend(options.backend, timeouts.library, options.device, arrival=timeouts.join)
        watchdog.size = backend.size
        watchdog.abort_with(backend)
        check_world(backend, options.backend, launcher.size)
    except UsageError as error:
        hint = "" if options.ranks is None else f"\n  {launcher.how_to_leave}"
        raise UsageError(f"on rank {launcher.rank} ({host_name()}): {error}{hint}") from error
    except JoinError:
        raise
    except Exception as error:
        watchdog.give_up(explain_start_failure(launcher.rank, error))
    return backend


def _report_absence(error: JoinError, launcher: Launcher, options: Options, reporter: Reporter) -> SweepReport:
    rank, halt = launcher.rank, explain_start_failure(launcher.rank, error)
    if options.ranks is not None:
        halt = replace(halt, details=(*halt.details, launcher.how_to_leave))
    reporter.size = error.size
    if rank == error.reporting_rank:
        reporter.report(halt, [], alone=not error.speaks_for_the_job)
        drain_output()
    else:
        time.sleep(SECONDS_TO_REPORT)
    return conclude(Ledger(halts=[halt]), options, error.size)


def _side_channel(backend: Backend, options: Options, stack: ExitStack) -> Mailbox | None:
    if (address := mlx_address(options.backend)) is None:
        return backend.mailbox()
    if (hub := open_hub(address, backend.rank, backend.size)) is not None:
        stack.callback(hub.close)
    return hub


def _objection(launcher: Launcher, options: Options, size: int) -> str | None:
    """Why this rank cannot run the sweep. It is shared and not raised, or the others would wait for this one."""
    if reason := launcher.contradiction(options.ranks, size):
        return reason
    try:
        check_fits(options, size, launcher.local_size, available_memory())
    except UsageError as error:
        return str(error)
    return None
