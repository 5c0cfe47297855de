"""A rank of a sweep that nobody supervises: what its watchdog sees of it, and what a roll call's answers mean."""

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from rankproof.backends.protocol import Backend, LibraryError
from rankproof.collectives.evidence import Failure, Halt, Trial
from rankproof.collectives.job.halts import (
    INTERRUPTED,
    explain_departure,
    explain_exception,
    explain_stall,
    explain_start_failure,
    halt_in,
)
from rankproof.collectives.job.participate import SharedUsageError, participate
from rankproof.collectives.job.reporter import Reporter
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.run.rank import Monitor
from rankproof.collectives.verdict.conclude import conclude
from rankproof.comm.exchange import Exchange
from rankproof.comm.framing import ExchangeError
from rankproof.errors import first_line
from rankproof.jobs.heartbeat import OWN_WORK_SECONDS, Heartbeat, Phase, RankState
from rankproof.jobs.joining import JoinError, host_name
from rankproof.jobs.launchers import local_size
from rankproof.jobs.quirks import is_under_gforker, running_siblings
from rankproof.jobs.signals import SECONDS_TO_STOP, interrupt_follows
from rankproof.jobs.watchdog import Exit, RollCall
from rankproof.jobs.watchdog_thread import WatchdogThread
from rankproof.model.report import EXIT_USAGE
from rankproof.model.sweep import SweepReport
from rankproof.progress import Progress
from rankproof.units import members, name_ranks

# After this long, the other ranks are taken to be stuck in their own import of a user's module, waiting for this one.
_SECONDS_TO_SHARE_USAGE_ERROR = 5.0


@dataclass(frozen=True)
class RankStatus:
    """A rank's answer to the roll call."""

    state: RankState[Trial]
    halt: Halt | None
    """Why it has given up, if it has."""
    pending: list[Failure]
    usage_error: str | None = None


class WatchedRank(Monitor):
    """`with rank.thread:` runs its watchdog, which ends the process with a report if the job gets stuck."""

    status_type = RankStatus

    def __init__(self, options: Options, progress: Progress, rank: int, size: int, *, owns_process: bool) -> None:
        super().__init__(Heartbeat(Trial))
        self.reporter = Reporter(Ledger(), options, progress, rank, size)
        self.timeouts = options.timeouts
        self.signal_counts: list[Callable[[], int]] = []
        self._options, self._progress, self._rank = options, progress, rank
        self._halt: Halt | None = None
        self._usage_error: str | None = None
        self._pending: list[Failure] = []
        self.thread = WatchdogThread(self, rank, size, self._report_bug, owns_process=owns_process)

    def attach(self, backend: Backend) -> None:
        """Learn the job's true size, and how to end it, from a back end that has connected."""
        self.thread.watchdog.size = self.reporter.size = backend.size
        self.thread.abort_with(backend.abort, ends_all=backend.abort_ends_all)

    def sweep(self, backend: Backend, exchange: Exchange, usage_error: str | None = None) -> SweepReport:
        """Run the sweep. Every rank returns the same report, or none returns."""
        ledger = self.reporter.ledger
        try:
            participate(backend, exchange, self, self._options, ledger, usage_error)
        except SharedUsageError:
            raise
        except Exception as error:
            self.give_up(self._explain_breakdown(backend, error))
        report = conclude(ledger, self._options, backend.size)
        self.thread.watchdog.reported(report.exit_status, self.timeouts.call + OWN_WORK_SECONDS)
        return report

    def give_up(self, halt: Halt) -> NoReturn:
        """Leave the rest to the watchdog. Leaving by an exception would look like a crash to the other ranks."""
        self._halt = halt
        self.thread.wait_for_exit()

    # For the runner.

    def publish(self) -> None:
        self._pending = []
        if self._rank == 0:
            self._progress.update(self.reporter.ledger.status, self.reporter.ledger.fraction, 1)
            self.reporter.keep_if_due()

    def interrupted(self) -> bool:
        return any(count() for count in self.signal_counts)

    def cannot_run(self, reason: str) -> None:
        self._usage_error = f"on rank {self._rank} ({host_name()}): {reason}"

    def keep_pending(self, failures: list[Failure]) -> None:
        self._pending = failures

    # For the watchdog.

    def beat(self) -> int:
        return self.heartbeat.beat

    def patience(self) -> float:
        if self._usage_error:
            return _SECONDS_TO_SHARE_USAGE_ERROR
        return 0.0 if self._halt else self.timeouts.patience([self.heartbeat.read()])

    def status(self) -> RankStatus:
        return RankStatus(self.heartbeat.read(), self._halt, self._pending, self._usage_error)

    def keep(self, roll_call: RollCall[RankStatus]) -> None:
        halt = INTERRUPTED
        if roll_call.silent:
            halt = Halt("inconclusive", f"a signal ended the job, and {name_ranks(roll_call.silent)} did not answer")
        self.reporter.keep(halt, _all_pending(roll_call))

    def judge(self, roll_call: RollCall[RankStatus]) -> Exit | None:
        if reasons := [answer.status.usage_error for answer in roll_call.answers.values() if answer.status.usage_error]:
            self._progress.say(f"rankproof: {reasons[0]}")
            return Exit(EXIT_USAGE)
        if (halt := self._explain(roll_call)) is None:
            return None
        return Exit(self.reporter.report(halt, _all_pending(roll_call), alone=roll_call.alone), members(halt.missing))

    def _explain(self, roll_call: RollCall[RankStatus]) -> Halt | None:
        """Why the job cannot go on, or None if it is only slow."""
        answers = roll_call.answers.values()
        states = {rank: answer.status.state for rank, answer in roll_call.answers.items()}
        given = next((answer.status.halt for answer in answers if answer.status.halt), None)
        erred = any(state.error for state in states.values())
        has_begun = any(state.task for state in states.values())
        signalled = max((answer.signalled for answer in answers if answer.signalled is not None), default=None)
        idle, limit = min(answer.idle for answer in answers), self.timeouts.patience(states.values())
        if given and (given.kind == "unexplained" or (given.kind == "interrupt" and not erred)):
            return given  # The side channel damages messages, or has been ended, so a silent rank may well be alive.
        # A launcher signals the other ranks when one has died.
        deserted = signalled is not None and idle > roll_call.window / 2 and has_begun
        if roll_call.silent and (given or erred or deserted):
            return given if given and not has_begun else explain_departure(roll_call.silent, states)
        if given and not erred:
            return given
        if signalled is not None and not erred and idle - signalled <= limit:
            return INTERRUPTED if signalled > SECONDS_TO_STOP else None  # It was not stuck when the signal came.
        if idle > limit and not has_begun and self.heartbeat.phase == Phase.CONNECTING:
            return self._explain_slow_start(limit)
        if given or idle > limit:
            return explain_stall(roll_call.asked, states, limit, self._options.traits.connect_advice)
        return None

    def _explain_slow_start(self, waited: float) -> Halt:
        """Until the library has started there is no side channel, and only this host's processes can be counted."""
        here, size = running_siblings() | {self._rank}, self.reporter.size
        missing = set(range(size)) - here if local_size() == size or is_under_gforker() else set()
        error = JoinError(dict.fromkeys(here, host_name()), missing, size, waited)
        return explain_start_failure(self._rank, error, self._options.traits)

    def _explain_breakdown(self, backend: Backend, error: Exception) -> Halt:
        """Damage to our own messages, or the library's error in passing them, is a fault of the transport."""
        state, rank = self.heartbeat.read(), backend.rank
        if isinstance(error, ExchangeError):
            text = f"on rank {rank}, {error}: the transport damaged the results that the ranks exchange"
            return halt_in(state, "unexplained", text, [rank])
        cause = error.cause if isinstance(error, LibraryError) else error
        # An OSError here is this host's, as when it has no descriptor left.
        if state.phase == Phase.EXCHANGING and isinstance(cause, backend.errors) and not isinstance(cause, OSError):
            if not isinstance(error, LibraryError) and interrupt_follows(self.interrupted):
                return INTERRUPTED  # The same signal has ended the process that hosts the side channel.
            text = (
                f"rank {rank} could not exchange results with the others: {type(cause).__name__}: {first_line(cause)}"
            )
            return halt_in(state, "error", text, [rank])
        return explain_exception(rank, error)

    def _report_bug(self, error: Exception) -> None:
        halt = explain_exception(self._rank, error)
        try:
            self.reporter.report(halt, [], alone=self._rank != 0)
        except Exception:
            # The report itself may be what failed.
            with suppress(OSError):
                print(f"INCONCLUSIVE: {halt.text}", *halt.details, sep="\n", file=sys.stderr)


def _all_pending(roll_call: RollCall[RankStatus]) -> list[Failure]:
    return [failure for answer in roll_call.answers.values() for failure in answer.status.pending]
