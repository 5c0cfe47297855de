"""The program of a rank that `local.py` launched, and the messages between the two."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rankproof.backends.catalog import load_backend, open_backend
from rankproof.collectives.evidence import Failure, Halt, Trial
from rankproof.collectives.job.halts import INTERRUPTED, explain_exception, explain_start_failure
from rankproof.collectives.job.participate import check_world, participate
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.run.rank import Monitor
from rankproof.comm.exchange import TreeExchange
from rankproof.comm.mailbox import FolderMailbox
from rankproof.errors import UsageError
from rankproof.jobs.heartbeat import Heartbeat, Phase
from rankproof.jobs.lifeline import Lifeline, hold_lifeline
from rankproof.jobs.signals import catch_interrupts

_PUBLISH_SECONDS = 0.2


@dataclass(frozen=True)
class Assignment:
    """The supervisor's first message to a rank. Any later one asks it to stop."""

    rank: int
    options: Options
    ledger: Ledger
    """Where to resume, after a halt."""
    folder: Path


@dataclass(frozen=True)
class LedgerUpdate:
    """Rank 0's ledger as it stands."""

    ledger: Ledger
    is_final: bool = False


@dataclass(frozen=True)
class Pending:
    """The failures that one rank has seen, and the ranks have not merged yet."""

    failures: list[Failure]


def open_heartbeat(folder: Path, rank: int) -> Heartbeat[Trial]:
    return Heartbeat(Trial, folder / f"heartbeat-{rank}")


class _SupervisedMonitor(Monitor):
    def __init__(self, lifeline: Lifeline, assignment: Assignment, interrupts: Callable[[], int]) -> None:
        super().__init__(open_heartbeat(assignment.folder, assignment.rank))
        self._lifeline, self._assignment, self._interrupts = lifeline, assignment, interrupts
        self._due, self._activity = 0.0, ""

    def publish(self) -> None:
        ledger = self._assignment.ledger
        has_news = time.monotonic() >= self._due or ledger.complete or ledger.activity != self._activity
        if self._assignment.rank == 0 and has_news:
            self._lifeline.send(LedgerUpdate(ledger))
            self._due, self._activity = time.monotonic() + _PUBLISH_SECONDS, ledger.activity

    def interrupted(self) -> bool:
        return self._lifeline.has_message or self._interrupts() > 0

    def cannot_run(self, reason: str) -> None:
        raise UsageError(reason)

    def keep_pending(self, failures: list[Failure]) -> None:
        self._lifeline.send(Pending(failures))


def main() -> None:
    # A signal that reaches the ranks stops the sweep in order, as one that reaches the supervisor does.
    with catch_interrupts() as interrupts:
        lifeline = hold_lifeline()
        assignment: Assignment = lifeline.receive()
        monitor = _SupervisedMonitor(lifeline, assignment, interrupts)
        trouble: Halt | UsageError | None
        try:
            trouble = _sweep(lifeline, assignment, monitor)
        except UsageError as error:
            # Once cases have run, what they found must not be lost to exit status 2.
            has_begun = monitor.heartbeat.read().task is not None
            trouble = explain_exception(assignment.rank, error) if has_begun else UsageError(str(error))
        except Exception as error:
            trouble = explain_exception(assignment.rank, error)
        if trouble is not None:
            lifeline.send(INTERRUPTED if interrupts() else trouble)
            # The supervisor ends this process. Leaving now would break the others' calls, and look like a fault.
            threading.Event().wait()


def _sweep(lifeline: Lifeline, assignment: Assignment, monitor: Monitor) -> Halt | None:
    """Run the sweep, or return why the library did not start."""
    rank, options, heartbeat = assignment.rank, assignment.options, monitor.heartbeat
    heartbeat.mark(0, Phase.WORKING)  # Importing is our own work, and no part of the time to join.
    load_backend(options.backend)
    heartbeat.mark(0, Phase.CONNECTING)
    try:
        backend = open_backend(options.backend, options.timeouts.library, options.device)
    except (RuntimeError, OSError) as error:
        return explain_start_failure(rank, error, options.traits)
    check_world(backend, options.backend, options.ranks)
    exchange = TreeExchange(FolderMailbox(assignment.folder, rank), rank, backend.size, backend.make_progress)
    participate(backend, exchange, monitor, options, assignment.ledger)
    if rank == 0:
        lifeline.send(LedgerUpdate(assignment.ledger, is_final=True))
    heartbeat.mark(0, Phase.DONE)
    backend.close()
    return None
