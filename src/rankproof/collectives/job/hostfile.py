"""`--hostfile`: a sweep of MLX's hosts through mlx.launch, with the exit status that mlx.launch does not give."""

import os
import re
import signal
import sys
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from rankproof.backends.mlx.hostfile import HostFile, choose_transports, mlx_launch_command, read_hostfile
from rankproof.collectives.evidence import Halt
from rankproof.collectives.job.halts import INTERRUPTED, quote_output
from rankproof.collectives.job.hostfile_rank import ALIVE, MARK, STOP, StatusMessage
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.verdict.conclude import conclude, lone_rank
from rankproof.collectives.verdict.merging import combine_transports
from rankproof.comm.framing import from_word, to_word
from rankproof.errors import UsageError
from rankproof.jobs.heartbeat import OWN_WORK_SECONDS
from rankproof.jobs.joining import name_hosts
from rankproof.jobs.process import Child
from rankproof.jobs.signals import catch_interrupts
from rankproof.jobs.supervisor import Command, Printed, Supervisor
from rankproof.model.sweep import SweepReport
from rankproof.progress import Progress
from rankproof.units import name_ranks, plural, spans_of

PYTHON_VARIABLE = "RANKPROOF_REMOTE_PYTHON"
_SECONDS_TO_END = 15.0
_SECONDS_BETWEEN_INPUTS = 0.5
_LINES_QUOTED = 6
# More silence than any rank's watchdog allows, so that one of those reports first if it can.
_BEYOND_WATCHDOGS = 3 * OWN_WORK_SECONDS
# mlx.launch's own words, which are all that it tells of a rank's exit.
_EXIT = re.compile(r"Node with rank (\d+) exited with code (-?\d+)")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def sweep_hosts(options: Options, progress: Progress) -> SweepReport:
    """Sweep each transport that the host file allows, and merge the reports."""
    assert options.hostfile is not None
    file = read_hostfile(Path(options.hostfile), options.ranks)
    if len(file.hosts) == 1:
        return lone_rank(options)
    backends = choose_transports(file, options.backend)
    if options.perf and len(backends) > 1:
        # A parser reads one table.
        progress.say(f"timing {backends[0]}: these hosts have {backends[1]} too, which --backend chooses")
        backends = backends[:1]
    share = options.duration and options.duration / len(backends)
    reports: list[SweepReport] = []
    with catch_interrupts() as interrupts:
        for backend in backends:
            own = replace(options, backend=backend, hostfile=None, duration=share)
            if interrupts():
                reports.append(_without_report(own, file, INTERRUPTED))
                continue
            progress.say(f"launching {plural(len(file.hosts), 'rank')} through mlx.launch with the {backend} back end")
            reports.append(_HostfileSweep(own, file, progress, reports).run(interrupts))
    return combine_transports(reports)


def _without_report(options: Options, file: HostFile, halt: Halt) -> SweepReport:
    return conclude(Ledger(halts=[halt]), options, len(file.hosts))


class _HostfileSweep:
    """One run of mlx.launch. `before` has the reports of the transports that have run already."""

    def __init__(self, options: Options, file: HostFile, progress: Progress, before: list[SweepReport]) -> None:
        self._options, self._file, self._progress, self._before = options, file, progress, before
        self._final: SweepReport | None = None
        self._interim = _without_report(options, file, Halt("inconclusive", "no rank reported"))
        self._halt: Halt | None = None
        self._usage_errors: list[str] = []
        self._started: set[int] = set()
        self._exits: dict[int, int] = {}
        """The statuses that mlx.launch has told of, by rank, in the order that it did."""
        self._output: deque[str] = deque(maxlen=_LINES_QUOTED)

    def run(self, interrupts: Callable[[], int]) -> SweepReport:
        python = os.environ.get(PYTHON_VARIABLE, sys.executable)
        argv = [python, "-P", "-m", "rankproof.collectives.job.hostfile_rank", to_word(self._options)]
        self._progress.keep(combine_transports([*self._before, self._interim]))
        with Supervisor() as job:
            folder = job.folder
            with job.writing():
                command = mlx_launch_command(self._file, self._options.backend, folder, argv)
            # When it is killed its ssh sessions go with it, and the ranks with them.
            launcher = job.start(Command(tuple(command), os.environ, (), is_launcher=True), takes_input=True)
            self._follow(job, launcher, interrupts)
        if interrupts() and (self._final is None or self._final.only_rank is not None):
            # The signal may have reached mlx.launch too, and then one rank alone takes the others for dead.
            if not self._interim.libraries:
                return _without_report(self._options, self._file, INTERRUPTED)
            return replace(self._interim, notes=(*self._interim.notes, INTERRUPTED.text))
        if self._final is not None and self._final.never_joined:
            return replace(self._final, notes=(f"look at {self._name(self._final.never_joined)}", *self._final.notes))
        if self._final is not None:
            return self._final
        if self._halt is not None and self._interim.findings:
            return replace(self._interim, notes=(*self._interim.notes, self._halt.text, *self._halt.details))
        if self._halt is not None:
            return _without_report(self._options, self._file, self._halt)
        if self._usage_errors:
            # One host's failure breaks the others' start too, and all give the same advice, which goes last and once.
            lines = [line for error in self._usage_errors for line in error.splitlines()]
            raise UsageError("\n".join(reversed(dict.fromkeys(reversed(lines)))))
        output = quote_output(self._output)
        if self._interim.libraries:
            return replace(self._interim, notes=(*self._interim.notes, *output))
        return _without_report(self._options, self._file, self._explain_failed_start(python, output))

    def _explain_failed_start(self, python: str, output: tuple[str, ...]) -> Halt:
        """Name the host to look at: mlx.launch kills the rest when one rank exits, so it is the first to exit."""
        ranks = list(self._exits)[:1] or [rank for rank in range(len(self._file.hosts)) if rank not in self._started]
        if self._exits:
            text = f"{self._name(ranks)} exited with status {self._exits[ranks[0]]} before the first case"
        else:
            text = f"{self._name(ranks)} did not start" if ranks else "the ranks started, but none reported"
        if started := self._started.difference(ranks):
            text += f"; {self._name(started)} had started"
        advice: tuple[str, ...]
        if not self._started.issuperset(ranks):
            advice = (
                "check that ssh reaches every host without asking for anything",
                f"every host needs rankproof and mlx in {python}; {PYTHON_VARIABLE} names another interpreter",
            )
        else:
            advice = self._options.traits.start_advice
        return Halt("inconclusive", text, missing=spans_of(ranks), details=(*output, *advice))

    def _name(self, ranks: Collection[int]) -> str:
        return f"{name_ranks(ranks)} ({name_hosts([self._file.hosts[rank].ssh for rank in ranks])})"

    def _follow(self, job: Supervisor, launcher: Child, interrupts: Callable[[], int]) -> None:
        """Read the ranks' messages, and keep telling them that we are here, until mlx.launch exits or time is up."""
        timeouts = self._options.timeouts
        patience = max(timeouts.call, timeouts.join) + _BEYOND_WATCHDOGS
        deadline, is_ending, written_at = timeouts.join, False, 0.0
        while interrupts() < 2 and job.clock.now < deadline:
            has_exited = job.finished
            lines = [event.text.strip() for event in job.poll() if isinstance(event, Printed)]
            if has_exited and not lines:
                break
            for line in lines:
                self._take(line)
            if not is_ending and (interrupts() or self._final or self._halt or self._usage_errors):
                deadline, is_ending = job.clock.now + _SECONDS_TO_END, True
                if interrupts() and self._options.traits.must_all_connect:
                    launcher.signal_group(signal.SIGINT)  # mpirun passes on signals, and not its input.
            elif not is_ending and lines and self._started:
                deadline = job.clock.now + patience
            if job.clock.now - written_at > _SECONDS_BETWEEN_INPUTS:
                written_at = job.clock.now
                job.write_input(STOP if interrupts() else ALIVE)

    def _take(self, line: str) -> None:
        if MARK in line:
            self._take_message(from_word(line.partition(MARK)[2], StatusMessage) or StatusMessage())
        elif (line := _COLOUR.sub("", line).strip(". ")) and self._final is None:
            self._output.append(line)
            if (ended := _EXIT.search(line)) and int(ended[1]) < len(self._file.hosts):
                self._exits.setdefault(int(ended[1]), int(ended[2]))

    def _take_message(self, message: StatusMessage) -> None:
        if message.started is not None:
            self._started.add(message.started)
        if message.usage_error is not None:
            self._usage_errors.append(message.usage_error)
        self._halt = self._halt or message.halt
        if message.label is not None:
            self._progress.update(f"{self._options.backend}: {message.label}", message.fraction, 1)
        report = message.report or message.perf_report
        if report is not None and not message.final:
            self._interim = report
            self._progress.keep(combine_transports([*self._before, report]))
        elif report is not None and (self._final is None or self._final.only_rank is not None):
            self._final = report
