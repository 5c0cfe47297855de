"""A sweep as one rank of a job that another launcher started."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass

from rankproof.backends.catalog import open_backend
from rankproof.backends.protocol import Backend, Mailbox
from rankproof.collectives.evidence import Halt
from rankproof.collectives.job.member import check_device, check_world, library_timeout, take_part
from rankproof.collectives.job.reporter import Reporter
from rankproof.collectives.job.watchdog import Watchdog
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.plan.footprint import check_fits
from rankproof.collectives.results import SweepReport
from rankproof.collectives.run.pulse import PULSE_BYTES, Phase, Pulse
from rankproof.collectives.verdict.conclude import conclude, lone_rank
from rankproof.errors import UsageError
from rankproof.launch.exchange import Exchange, ExchangeError, open_exchange
from rankproof.launch.gforker import is_under_gforker, print_only_ascii
from rankproof.launch.hub import mlx_address, open_hub
from rankproof.launch.launchers import Launcher, share_rank_with_torch
from rankproof.launch.memory import available_memory
from rankproof.launch.signals import catch_interrupts
from rankproof.launch.streams import drain_output
from rankproof.progress import Progress
from rankproof.units import spans_of


@dataclass(frozen=True)
class _Reported:
    """Exchanged last, so that no rank exits before rank 0 has written the report."""


@dataclass(frozen=True)
class Post:
    """One rank's place in a job that it does not supervise."""

    pulse: Pulse
    reporter: Reporter
    watchdog: Watchdog


def join(launcher: Launcher, options: Options, progress: Progress) -> SweepReport:
    """Every rank returns the same report, and rank 0 gives it to `progress`. A hang ends the process."""
    check_device(options)
    if is_under_gforker():
        print_only_ascii()
    rank, size = launcher.rank, launcher.size or launcher.rank + 1
    pulse, reporter = Pulse(bytearray(PULSE_BYTES)), Reporter(Ledger(), options, progress, rank, size)
    if rank == 0:
        reporter.keep_up()
    with ExitStack() as stack:
        post = Post(pulse, reporter, Watchdog(pulse, rank, size, options.timeout, reporter))
        with post.watchdog as watchdog:
            backend = _enter(launcher, options, watchdog)
            if backend.size == 1:
                reporter.finish(report := lone_rank(options))
                return report
            # Only now: while a library starts it may hold the GIL, and a signal must still end the process.
            watchdog.interrupts = stack.enter_context(catch_interrupts(and_quit=True))
            mailbox = _side_channel(backend, options, stack)
            exchange = open_exchange(backend, mailbox)
            watchdog.connect(mailbox)
            objection = _objection(launcher, options, backend.size)
            report = sweep_at(post, backend, exchange, options, progress, objection)
            try:
                if rank == 0:
                    reporter.finish(report)
                    drain_output()
            finally:
                take_leave(post, exchange)
        backend.close()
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
            post.pulse,
            options,
            ledger,
            objection=objection,
            publish=publish,
            interrupted=lambda: watchdog.interrupts() > 0,
            keep_pending=lambda failures: setattr(watchdog, "pending", failures),
        )
    except UsageError:
        raise
    except Exception as error:
        watchdog.give_up(_explain_breakdown(rank, error, post.pulse))
    report = conclude(ledger, options, backend.size)
    watchdog.reported(report.exit_status)
    return report


def take_leave(post: Post, exchange: Exchange) -> None:
    post.pulse.mark(post.pulse.beat >> 3, Phase.DONE)
    with suppress(Exception):
        exchange.combine(_Reported(), lambda mine, theirs: mine)


def _explain_breakdown(rank: int, error: Exception, pulse: Pulse) -> Halt:
    """Damage to our own messages, or an error in passing them, is a fault of the transport like any other."""
    where, me = pulse.read(), spans_of([rank])
    what = f"{type(error).__name__}: {error}".partition("\n")[0][:300]
    if isinstance(error, ExchangeError):
        text = f"on rank {rank}, {error}: the transport damaged the results that the ranks exchange"
        return Halt("unexplained", text, me, trial=where.trial, serial=where.serial)
    if where.phase == Phase.EXCHANGING:
        text = f"rank {rank} could not exchange results with the others: {what}"
        return Halt("error", text, me, trial=where.trial, serial=where.serial)
    return Halt("silence", f"rank {rank} could not go on: {what}", missing=me)


def _enter(launcher: Launcher, options: Options, watchdog: Watchdog) -> Backend:
    if options.backend in ("gloo", "nccl", "jax"):
        share_rank_with_torch(launcher)
    try:
        backend = open_backend(options.backend, library_timeout(options), options.device)
    except UsageError:
        raise
    except Exception as error:
        watchdog.give_up(Halt("silence", f"rank {launcher.rank} could not join the job: {error}".partition("\n")[0]))
    watchdog.size = backend.size
    watchdog.abort_with(backend)
    check_world(backend, options.backend, launcher.size)
    return backend


def _side_channel(backend: Backend, options: Options, stack: ExitStack) -> Mailbox | None:
    if (address := mlx_address(options.backend)) is None:
        return backend.mailbox()
    if (hub := open_hub(address, backend.rank, backend.size)) is not None:
        stack.callback(hub.close)
    return hub


def _objection(launcher: Launcher, options: Options, size: int) -> str | None:
    """Why this rank cannot run the sweep. It is shared and not raised, or the others would wait for this one."""
    if options.ranks not in (None, size):
        return f"-n is {options.ranks}, but {launcher.name} started {size} ranks: leave -n out"
    try:
        check_fits(options, size, launcher.local_size, available_memory())
    except UsageError as error:
        return str(error)
    return None
