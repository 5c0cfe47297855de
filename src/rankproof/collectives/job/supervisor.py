"""Launches a sweep's ranks on this machine and watches them from outside, where no hang or crash can reach."""

import sys
import time
from collections import deque
from collections.abc import Callable, Mapping

from rankproof.collectives.evidence import Failure, Halt
from rankproof.collectives.job.folder import SUPERVISOR, JobFolder
from rankproof.collectives.job.halts import INTERRUPTED, Timeouts, explain_crash, explain_stall, patience
from rankproof.collectives.job.member import check_device
from rankproof.collectives.job.reporter import Reporter
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.run.heartbeat import Phase
from rankproof.errors import UsageError
from rankproof.jobs.commands import exposure
from rankproof.jobs.local import LocalJob
from rankproof.jobs.signals import catch_interrupts
from rankproof.progress import Progress

_WORKER = (sys.executable, "-P", "-m", "rankproof.collectives.job.worker")
_TICK = 0.05
_SECONDS_TO_STOP = 3.0
_SECONDS_TO_EXIT = 3.0
_MOST_LAUNCHES = 25


def supervise(options: Options, progress: Progress, environ: Mapping[str, str] | None = None) -> Ledger:
    """`deep` launches anew after a hang, a crash or an error, and goes on with the remaining cases."""
    assert options.ranks is not None
    check_device(options)
    if warning := exposure(options.backend):
        progress.say(f"note: {warning}")
    ledger = Ledger()
    with catch_interrupts() as interrupts:
        for _ in range(_MOST_LAUNCHES):
            halts = len(ledger.halts)
            with LocalJob(options.backend, options.ranks, _WORKER, environ) as job:
                ledger = _Watch(job, options, ledger, progress, interrupts).until_the_end()
            resumable = len(ledger.halts) > halts and ledger.halts[-1].trial is not None and not ledger.complete
            if options.profile != "deep" or options.replay or not resumable or interrupts():
                break
            progress.say(f"{ledger.halts[-1].kind}: launching the ranks anew for the remaining cases")
    return ledger


class _Watch:
    def __init__(
        self, job: LocalJob, options: Options, ledger: Ledger, progress: Progress, interrupts: Callable[[], int]
    ) -> None:
        self._job, self._options, self._ledger = job, options, ledger
        self._progress, self._interrupts = progress, interrupts
        self._folder = JobFolder(job.folder, SUPERVISOR)
        self._pulses = [self._folder.open_pulse(rank) for rank in range(job.ranks)]
        self._output: deque[str] = deque(maxlen=5)
        self._reporter = Reporter(ledger, options, progress, 0, job.ranks)
        self._timeouts = Timeouts.of(options)
        self._beats: list[int] = []
        self._idle = 0.0
        self._asked_at: float | None = None
        for rank in range(job.ranks):
            self._folder.send(rank, "order", (options, ledger))

    def until_the_end(self) -> Ledger:
        halt = None
        while halt is None:
            before = time.monotonic()
            self._job.watch(_TICK)
            if (result := self._folder.receive("result")) is not None:
                return self._see_out(result)
            self._take_news()
            # Time in which this process itself was suspended says nothing about the ranks.
            elapsed = min(time.monotonic() - before, 1)
            halt = self._find_trouble() or self._find_death() or self._find_interrupt() or self._find_stall(elapsed)
        self._job.stop()
        if (result := self._folder.receive("result")) is not None:
            return self._see_out(result)
        self._ledger = self._folder.receive("ledger") or self._ledger
        self._ledger.add_pending(each for rank in range(self._job.ranks) for each in self._pending(rank))
        self._ledger.add_halt(halt)
        return self._ledger

    def _pending(self, rank: int) -> list[Failure]:
        return self._folder.receive(f"pending-{rank}") or []

    def _see_out(self, ledger: Ledger) -> Ledger:
        deadline = time.monotonic() + _SECONDS_TO_EXIT
        while not self._job.finished and time.monotonic() < deadline:
            self._job.watch(0.01)
        self._relay_output()
        return ledger

    def _take_news(self) -> None:
        if not self._job.ended:
            self._relay_output()
        self._ledger = ledger = self._folder.receive("ledger") or self._ledger
        self._progress.update(ledger.status, ledger.fraction, 1)
        self._reporter.ledger = ledger
        self._reporter.keep_up()

    def _relay_output(self) -> None:
        for line in self._job.new_output():
            self._progress.say(line)
            self._output.append(line)

    def _find_trouble(self) -> Halt | None:
        """What a rank that has given up says of itself."""
        trouble: Halt | UsageError | None = self._folder.receive("trouble")
        if isinstance(trouble, UsageError):
            raise trouble
        return trouble

    def _find_death(self) -> Halt | None:
        job = self._job
        dead = [rank for rank in job.ended if self._pulses[rank].phase != Phase.DONE]
        if not dead:
            # A rank may fail before it reaches its lifeline, and a launcher before it starts any.
            gone = [rank for rank in range(job.ranks) if job.exit_status(rank) is not None]
            job.watch(0)
            dead = [rank for rank in job.ended + gone if self._pulses[rank].phase != Phase.DONE]
        if not dead:
            return None
        how = job.how_it_ended(dead[0])
        self._output.extend(line for line in job.new_output() if line.strip("= "))
        output = tuple(f"| {line[:200]}" for line in self._output)
        return explain_crash(dead[0], how, self._pulses[dead[0]].read(), output)

    def _find_interrupt(self) -> Halt | None:
        if not (count := self._interrupts()):
            return None
        if self._asked_at is None:
            self._asked_at = time.monotonic()
            self._folder.ask_to_stop()
        starting = any(heartbeat.beat >> 3 == 0 or heartbeat.phase == Phase.CONNECTING for heartbeat in self._pulses)
        if count > 1 or starting or time.monotonic() - self._asked_at > _SECONDS_TO_STOP:
            return INTERRUPTED
        return None

    def _find_stall(self, elapsed: float) -> Halt | None:
        pulses = self._pulses
        beats = [heartbeat.beat for heartbeat in pulses]
        self._idle = self._idle + elapsed if beats == self._beats else 0.0
        self._beats = beats
        if self._idle < min(self._timeouts.call, self._timeouts.join, 1):
            return None
        heard = {rank: heartbeat.read() for rank, heartbeat in enumerate(pulses) if not self._job.is_stopped(rank)}
        if self._idle < (limit := patience(self._timeouts, heard.values())):
            return None
        return explain_stall(range(len(pulses)), heard, limit, silent="is stopped, as by SIGSTOP or a debugger")
