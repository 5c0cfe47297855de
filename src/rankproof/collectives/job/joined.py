"""A sweep as one rank of a job that another launcher started."""

from contextlib import suppress
from dataclasses import dataclass

from rankproof.backends.catalog import open_backend
from rankproof.backends.protocol import Backend
from rankproof.collectives.evidence import Failure, Halt
from rankproof.collectives.job.member import check_world, library_timeout, take_part
from rankproof.collectives.job.watchdog import Watchdog
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.plan.footprint import check_fits
from rankproof.collectives.results import SweepReport
from rankproof.collectives.run.pulse import PULSE_BYTES, Phase, Pulse
from rankproof.collectives.verdict.conclude import conclude, lone_rank
from rankproof.errors import UsageError
from rankproof.launch.exchange import open_exchange
from rankproof.launch.launchers import Launcher, share_rank_with_torch
from rankproof.launch.memory import available_memory
from rankproof.launch.signals import catch_interrupts
from rankproof.progress import Progress


@dataclass(frozen=True)
class _Reported:
    """Exchanged last, so that no rank exits before rank 0 has written the report."""


def join(launcher: Launcher, options: Options, progress: Progress) -> SweepReport:
    """Every rank returns the same report, and rank 0 gives it to `progress`. A hang ends the process."""
    ledger, pulse = Ledger(), Pulse(bytearray(PULSE_BYTES))

    def report_halt(halt: Halt, pending: list[Failure], alone: bool) -> int:
        ledger.add_pending(pending)
        ledger.add_halt(halt)
        report = conclude(ledger, options, watchdog.size, only_rank=launcher.rank if alone else None)
        progress.finish_alone(report, launcher.rank) if alone else progress.finish(report)
        return report.exit_status

    def publish() -> None:
        watchdog.pending = []
        if launcher.rank == 0:
            progress.update(ledger.status, ledger.fraction, 1)

    with (
        catch_interrupts() as interrupts,
        Watchdog(pulse, launcher.rank, options.timeout, interrupts, report_halt) as watchdog,
    ):
        watchdog.size = launcher.size or watchdog.size
        backend = _enter(launcher, options, watchdog)
        if backend.size == 1:
            report = lone_rank(options)
            progress.finish(report)
            return report
        try:
            watchdog.mailbox = backend.mailbox()
            exchange = open_exchange(backend, watchdog.mailbox)
            take_part(
                backend,
                exchange,
                pulse,
                options,
                ledger,
                publish=publish,
                interrupted=lambda: interrupts() > 0,
                keep_pending=lambda failures: setattr(watchdog, "pending", failures),
            )
        except Exception as error:
            text = f"rank {launcher.rank} could not exchange results with the others: {type(error).__name__}: {error}"
            watchdog.give_up(Halt("silence", text.partition("\n")[0]))
        report = conclude(ledger, options, backend.size)
        watchdog.reported(report.exit_status)
        try:
            if launcher.rank == 0:
                progress.finish(report)
        finally:
            pulse.mark(pulse.beat >> 3, Phase.DONE)
            with suppress(Exception):
                exchange.combine(_Reported(), lambda mine, theirs: mine)
    backend.close()
    return report


def _enter(launcher: Launcher, options: Options, watchdog: Watchdog) -> Backend:
    if options.backend in ("gloo", "nccl", "jax"):
        share_rank_with_torch(launcher)
    try:
        backend = open_backend(options.backend, library_timeout(options), options.device)
    except UsageError:
        raise
    except Exception as error:
        watchdog.give_up(Halt("silence", f"rank {launcher.rank} could not join the job: {error}".partition("\n")[0]))
    watchdog.size, watchdog.abort = backend.size, backend.abort
    check_world(backend, options.backend, launcher.size)
    if options.ranks not in (None, backend.size):
        raise UsageError(f"-n is {options.ranks}, but {launcher.name} started {backend.size} ranks: leave -n out")
    check_fits(options, backend.size, launcher.local_size, available_memory())
    return backend
