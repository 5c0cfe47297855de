"""A sweep as one rank of a job that another launcher started."""

import os
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

from rankproof.backends.catalog import load_backend, open_backend
from rankproof.backends.gathering import open_exchange
from rankproof.backends.protocol import Backend
from rankproof.collectives.job.halts import INTERRUPTED, explain_exception, explain_start_failure
from rankproof.collectives.job.participate import check_world
from rankproof.collectives.job.reporter import Reporter
from rankproof.collectives.job.watched import WatchedRank
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.perf.flags import check_for_ranks
from rankproof.collectives.plan.footprint import check_fits
from rankproof.collectives.verdict.conclude import conclude, lone_rank
from rankproof.errors import UsageError
from rankproof.jobs.heartbeat import OWN_WORK_SECONDS, Phase
from rankproof.jobs.joining import JoinError, host_name
from rankproof.jobs.launchers import Launcher
from rankproof.jobs.memory import available_memory
from rankproof.jobs.quirks import drain_output, is_under_gforker, print_only_ascii
from rankproof.jobs.signals import catch_interrupts
from rankproof.jobs.watchdog import SECONDS_TO_REPORT
from rankproof.model.sweep import SweepReport
from rankproof.progress import Progress

# A rank waits in turn for the store, for rank 0 and for the rest.
_WAITS_TO_JOIN = 3


@dataclass(frozen=True)
class _Reported:
    """Exchanged last, so that no rank exits before rank 0 has written the report."""


def join(launcher: Launcher, options: Options, progress: Progress) -> SweepReport:
    """Every rank returns the same report, and rank 0 gives it to `progress`. A hang ends the process."""
    # A rank that must connect shares its usage error with the others, once it has.
    if not options.traits.must_all_connect and (
        reason := launcher.contradiction(options.ranks, launcher.size, options.ranks_flag)
    ):
        raise UsageError(reason)
    for name, value in options.forced:
        os.environ.setdefault(name, value)
    if is_under_gforker():
        print_only_ascii()
    rank = WatchedRank(options, progress, launcher.rank, launcher.size or launcher.rank + 1, owns_process=True)
    if launcher.rank == 0:
        rank.reporter.keep_if_due()
    try:
        with ExitStack() as signals:
            with rank.thread:
                rank.signal_counts.append(signals.enter_context(catch_interrupts(and_quit=True)))
                backend = _connect(launcher, options, rank)
                # Again, since a library may have put its own handlers in place of ours, as JAX does.
                rank.signal_counts.append(signals.enter_context(catch_interrupts(and_quit=True)))
                report = _sweep_and_report(launcher, options, rank, backend)
            backend.close()
    except JoinError as error:
        return _report_absence(error, launcher, options, rank.reporter)
    return report


def _connect(launcher: Launcher, options: Options, rank: WatchedRank) -> Backend:
    timeouts = options.timeouts
    try:
        rank.heartbeat.mark(0, Phase.WORKING)
        load_backend(options.backend)
        if options.traits.counts_arrivals:
            # It can say more than the watchdog, so it must give up first.
            rank.timeouts = replace(timeouts, join=_WAITS_TO_JOIN * timeouts.join + OWN_WORK_SECONDS)
        rank.heartbeat.mark(0, Phase.CONNECTING)
        backend = open_backend(options.backend, timeouts.library, options.device, arrival=timeouts.join)
        rank.attach(backend)
        check_world(backend, options.backend, launcher.size)
    except UsageError as error:
        hint = "" if options.ranks is None else f"\n  {launcher.how_to_leave}"
        raise UsageError(f"on rank {launcher.rank} ({host_name()}): {error}{hint}") from error
    except Exception as error:
        if rank.interrupted():
            rank.give_up(INTERRUPTED)  # The same signal has ended the rank or the store that it was waiting for.
        if isinstance(error, JoinError):
            raise
        rank.give_up(explain_start_failure(launcher.rank, error, options.traits))
    return backend


def _sweep_and_report(launcher: Launcher, options: Options, rank: WatchedRank, backend: Backend) -> SweepReport:
    if backend.size == 1:
        rank.reporter.finish(report := lone_rank(options))
        return report
    try:
        mailbox = backend.mailbox()
        rank.heartbeat.mark(0, Phase.EXCHANGING)
        rank.timeouts = options.timeouts
        exchange = open_exchange(backend, mailbox)
        rank.thread.connect(mailbox)
        report = rank.sweep(backend, exchange, _usage_error(launcher, options, backend.size))
    except (UsageError, JoinError):
        raise
    except Exception as error:
        rank.give_up(explain_exception(backend.rank, error))
    try:
        if backend.rank == 0:
            rank.reporter.finish(report)
            drain_output()
    finally:
        rank.heartbeat.mark(rank.heartbeat.step, Phase.DONE)
        if backend.rank == 0:
            rank.thread.watchdog.reported(report.exit_status, options.timeout + SECONDS_TO_REPORT)
        with suppress(Exception):
            exchange.combine(_Reported(), lambda mine, theirs: mine)
    return report


def _report_absence(error: JoinError, launcher: Launcher, options: Options, reporter: Reporter) -> SweepReport:
    halt = explain_start_failure(launcher.rank, error, options.traits)
    if options.ranks is not None:
        halt = replace(halt, details=(*halt.details, launcher.how_to_leave))
    reporter.size = error.size
    if launcher.rank == error.reporting_rank:
        reporter.report(halt, [], alone=not error.speaks_for_the_job)
        drain_output()
    else:
        time.sleep(SECONDS_TO_REPORT)
    return conclude(Ledger(halts=[halt]), options, error.size)


def _usage_error(launcher: Launcher, options: Options, size: int) -> str | None:
    """Why this rank cannot run the sweep. It is shared and not raised, or the others would wait for this one."""
    if reason := launcher.contradiction(options.ranks, size, options.ranks_flag):
        return reason
    try:
        check_for_ranks(options, size)
        check_fits(options, size, launcher.local_size, available_memory())
    except UsageError as error:
        return str(error)
    return None
