"""A sweep whose ranks we launch on this machine, and watch from outside."""

import sys
from collections import deque
from collections.abc import Callable

from rankproof.backends.launch import launch_ranks
from rankproof.collectives.evidence import Failure, Halt
from rankproof.collectives.job.halts import INTERRUPTED, explain_crash, explain_stall, quote_output
from rankproof.collectives.job.local_rank import Assignment, LedgerUpdate, Pending, open_heartbeat
from rankproof.collectives.job.reporter import Reporter
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.errors import UsageError
from rankproof.jobs.heartbeat import Phase
from rankproof.jobs.signals import SECONDS_TO_STOP, interrupt_follows, was_interrupted
from rankproof.jobs.supervisor import Ended, Event, Message, Printed, Supervisor
from rankproof.progress import Progress

# Not by -m, under which the messages' classes would be pickled as those of __main__.
_RANK_PROGRAM = (sys.executable, "-P", "-c", "from rankproof.collectives.job.local_rank import main; main()")
_SECONDS_TO_EXIT = 3.0
_MOST_LAUNCHES = 25
_LINES_QUOTED = 5
# Reading every heartbeat in full costs time, so it waits until the ranks have been still this long.
_SECONDS_BEFORE_READING = 1.0


def sweep_locally(options: Options, progress: Progress, interrupts: Callable[[], int]) -> Ledger:
    """Launch the ranks and wait for their ledger. `deep` launches anew after a hang, a crash or an error."""
    if warning := options.traits.exposure():
        progress.say(f"note: {warning}")
    ledger = Ledger()
    for _ in range(_MOST_LAUNCHES):
        halts = len(ledger.halts)
        with Supervisor() as job:
            ledger = _LocalSweep(job, options, ledger, progress, interrupts).run()
        resumable = len(ledger.halts) > halts and ledger.halts[-1].trial is not None and not ledger.complete
        if options.profile != "deep" or options.replay or not resumable or interrupts():
            break
        progress.say(f"{ledger.halts[-1].kind}: launching the ranks anew for the remaining cases")
    return ledger


class _LocalSweep:
    """One launch."""

    def __init__(
        self, job: Supervisor, options: Options, ledger: Ledger, progress: Progress, interrupts: Callable[[], int]
    ) -> None:
        assert options.ranks is not None
        self._job, self._options, self._progress, self._interrupts = job, options, progress, interrupts
        self._ranks = range(options.ranks)
        folder = job.folder
        with job.writing():
            self._heartbeats = [open_heartbeat(folder, rank) for rank in self._ranks]
        self._reporter = Reporter(ledger, options, progress, 0, options.ranks)
        self._is_final = False
        self._pending: dict[int, list[Failure]] = {}
        self._troubles: list[Halt | UsageError] = []
        self._dead: list[int] = []
        self._output: deque[str] = deque(maxlen=_LINES_QUOTED)
        self._beats: list[int] = []
        self._moved_at = 0.0
        self._interrupted_at: float | None = None

    def run(self) -> Ledger:
        job, options, reporter = self._job, self._options, self._reporter
        launch_ranks(job, options.backend, len(self._ranks), _RANK_PROGRAM, dict(options.forced))
        for rank in self._ranks:
            job.send(rank, Assignment(rank, options, reporter.ledger, job.folder))
        halt = None
        while halt is None and not self._is_final:
            self._take(job.poll())
            self._progress.update(reporter.ledger.status, reporter.ledger.fraction, 1)
            reporter.keep_if_due()
            if not self._is_final:
                halt = self._find_trouble() or self._find_death() or self._find_interrupt() or self._find_stall()
        if halt is None:
            self._take(job.wind_down(_SECONDS_TO_EXIT))
            return reporter.ledger
        job.stop()
        self._take([event for event in job.poll(0) if isinstance(event, Message)])
        if not self._is_final:
            reporter.ledger.add_pending(failure for rank in sorted(self._pending) for failure in self._pending[rank])
            reporter.ledger.add_halt(halt)
        return reporter.ledger

    def _take(self, events: list[Event]) -> None:
        self._dead += [
            event.rank
            for event in events
            if isinstance(event, Ended) and self._heartbeats[event.rank].phase != Phase.DONE
        ]
        for event in events:
            match event:
                case Printed():
                    # What is printed around a death goes into its finding.
                    if not self._dead:
                        self._progress.say(event.text)
                    if event.text.strip("= "):
                        self._output.append(event.text)
                case Message(_, LedgerUpdate(ledger, is_final)):
                    self._reporter.ledger, self._is_final = ledger, is_final
                case Message(rank, Pending(failures)):
                    self._pending[rank] = failures
                case Message(_, trouble):
                    self._troubles.append(trouble)

    def _find_trouble(self) -> Halt | None:
        """What the first rank to give up says of itself."""
        trouble = next(iter(self._troubles), None)
        if isinstance(trouble, UsageError):
            raise trouble
        # When a rank dies, a launcher signals the others.
        return None if trouble == INTERRUPTED and self._dead else trouble

    def _find_death(self) -> Halt | None:
        if not self._dead:
            return None
        rank = self._dead[0]
        if was_interrupted(self._job.exit_status(rank)) or interrupt_follows(self._interrupts):
            return INTERRUPTED
        how = self._job.how_it_ended(rank)
        self._take(self._job.poll(0))
        return explain_crash(rank, how, self._heartbeats[rank].read(), quote_output(self._output))

    def _find_interrupt(self) -> Halt | None:
        """Ask the ranks to stop after their batch, and wait a little for that unless they are still starting."""
        if not (count := self._interrupts()):
            return None
        now = self._job.clock.now
        if self._interrupted_at is None:
            self._interrupted_at = now
            for rank in self._ranks:
                self._job.send(rank, INTERRUPTED)
        starting = any(heartbeat.step == 0 or heartbeat.phase == Phase.CONNECTING for heartbeat in self._heartbeats)
        return INTERRUPTED if count > 1 or starting or now - self._interrupted_at > SECONDS_TO_STOP else None

    def _find_stall(self) -> Halt | None:
        timeouts, beats = self._options.timeouts, [heartbeat.beat for heartbeat in self._heartbeats]
        if beats != self._beats:
            self._beats, self._moved_at = beats, self._job.clock.now
        idle = self._job.clock.now - self._moved_at
        if self._interrupted_at is not None or idle < min(timeouts.call, timeouts.join, _SECONDS_BEFORE_READING):
            return None
        states = {rank: self._heartbeats[rank].read() for rank in self._ranks if not self._job.is_stopped(rank)}
        if idle < (limit := timeouts.patience(states.values())):
            return None
        advice = self._options.traits.connect_advice
        return explain_stall(self._ranks, states, limit, advice, silent="is stopped, as by SIGSTOP or a debugger")
