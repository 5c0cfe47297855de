"""`--hostfile`: a sweep of MLX's hosts through mlx.launch, with the exit status that mlx.launch does not give."""

import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rankproof.backends.mlx.hostfile import HostFile, choose_transports, mlx_launch_command, read_hostfile
from rankproof.backends.mlx.rendezvous import JACCL_CHECKS
from rankproof.collectives.evidence import Halt
from rankproof.collectives.job.halts import INTERRUPTED, OWN_WORK_SECONDS, Timeouts
from rankproof.collectives.job.hosted import ALIVE, MARK, STOP, News, pack, unpack
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.verdict.conclude import conclude, lone_rank
from rankproof.collectives.verdict.merging import combine_transports
from rankproof.errors import UsageError
from rankproof.jobs.joining import name_hosts
from rankproof.jobs.signals import catch_interrupts
from rankproof.model.sweep import SweepReport
from rankproof.progress import Progress
from rankproof.units import name_ranks, plural, spans_of

PYTHON_VARIABLE = "RANKPROOF_REMOTE_PYTHON"
_SECONDS_TO_END = 15.0
_EXIT = re.compile(r"Node with rank (\d+) exited with code (-?\d+)")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def sweep_hosts(options: Options, progress: Progress) -> SweepReport:
    assert options.hostfile is not None
    file = read_hostfile(Path(options.hostfile), options.ranks)
    if len(file.hosts) == 1:
        return lone_rank(options)
    backends = choose_transports(file, options.backend)
    share = options.duration and options.duration / len(backends)
    reports: list[SweepReport] = []
    with catch_interrupts() as interrupts:
        for backend in backends:
            own = replace(options, backend=backend, hostfile=None, duration=share)
            if interrupts():
                reports.append(_without_report(own, file, INTERRUPTED))
                continue
            progress.say(f"launching {plural(len(file.hosts), 'rank')} through mlx.launch with the {backend} back end")
            reports.append(_Launch(own, file, progress, reports).run(interrupts))
    return combine_transports(reports)


def _without_report(options: Options, file: HostFile, halt: Halt) -> SweepReport:
    return conclude(Ledger(halts=[halt]), options, len(file.hosts))


class _Launch:
    def __init__(self, options: Options, file: HostFile, progress: Progress, before: list[SweepReport]) -> None:
        self._options, self._file, self._progress, self._before = options, file, progress, before
        self._final: SweepReport | None = None
        self._interim = _without_report(options, file, Halt("silence", "no rank reported"))
        self._halt: Halt | None = None
        self._refusals: list[str] = []
        self._started: set[int] = set()
        self._exits: dict[int, int] = {}
        """The statuses that mlx.launch has told of, by rank, in the order that it did."""
        self._output: deque[str] = deque(maxlen=6)

    def run(self, interrupts: Callable[[], int]) -> SweepReport:
        python = os.environ.get(PYTHON_VARIABLE, sys.executable)
        argv = [python, "-P", "-m", "rankproof.collectives.job.hosted", pack(self._options)]
        self._progress.keep(combine_transports([*self._before, self._interim]))
        with tempfile.TemporaryDirectory(prefix="rankproof-") as folder:
            command = mlx_launch_command(self._file, self._options.backend, Path(folder), argv)
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            process = subprocess.Popen(command, bufsize=0, start_new_session=True, **pipes)  # type: ignore[call-overload]
            with process:
                try:
                    self._follow(process, interrupts)
                finally:
                    # Its ssh sessions go with it, and the ranks with them.
                    with suppress(ProcessLookupError, PermissionError):
                        os.killpg(process.pid, signal.SIGKILL)
        if self._final is not None and self._final.never_joined:
            return replace(self._final, notes=(f"look at {self._name(self._final.never_joined)}", *self._final.notes))
        if self._final is not None:
            return self._final
        if self._halt is not None and self._interim.findings:
            return replace(self._interim, notes=(*self._interim.notes, self._halt.text, *self._halt.details))
        if self._halt is not None:
            return _without_report(self._options, self._file, self._halt)
        if self._refusals:
            # One host's failure breaks the others' start too, so each is heard, and the advice that they share once.
            lines = dict.fromkeys(line for refusal in self._refusals for line in refusal.splitlines())
            raise UsageError("\n".join(sorted(lines, key=lambda line: line.startswith(" "))))
        output = tuple(f"| {line[:200]}" for line in self._output)
        if self._interim.libraries or interrupts():
            return replace(self._interim, notes=(*self._interim.notes, *output))
        return _without_report(self._options, self._file, self._explain_failed_start(python, output))

    def _explain_failed_start(self, python: str, output: tuple[str, ...]) -> Halt:
        """mlx.launch kills the rest when one rank exits, so the first to do so is the one to look at."""
        ranks = list(self._exits)[:1] or [rank for rank in range(len(self._file.hosts)) if rank not in self._started]
        if self._exits:
            text = f"{self._name(ranks)} exited with status {self._exits[ranks[0]]} before the first case"
        else:
            text = f"{self._name(ranks)} did not start" if ranks else "the ranks started, but none reported"
        if started := self._started.difference(ranks):
            text += f"; {self._name(started)} had started"
        advice: tuple[str, ...] = ()
        if not self._started.issuperset(ranks):
            advice = (
                "check that ssh reaches every host without asking for anything",
                f"every host needs rankproof and mlx in {python}; {PYTHON_VARIABLE} names another interpreter",
            )
        elif "jaccl" in self._options.backend:
            advice = JACCL_CHECKS
        return Halt("silence", text, missing=spans_of(ranks), details=(*output, *advice))

    def _name(self, ranks: Collection[int]) -> str:
        return f"{name_ranks(ranks)} ({name_hosts([self._file.hosts[rank].ssh for rank in ranks])})"

    def _follow(self, process: "subprocess.Popen[bytes]", interrupts: Callable[[], int]) -> None:
        assert process.stdin and process.stdout and process.stderr
        os.set_blocking(process.stdin.fileno(), False)
        streams = {process.stdout.fileno(): b"", process.stderr.fileno(): b""}
        # The ranks' own watchdogs fire long before this.
        timeouts = Timeouts.of(self._options)
        patience = max(timeouts.call, timeouts.join) + 3 * OWN_WORK_SECONDS
        heard = told = time.monotonic()
        ending: float | None = None
        first_start = heard + timeouts.join
        while streams and interrupts() < 2:
            if time.monotonic() > (ending or (heard + patience if self._started else first_start)):
                break
            for stream in select.select(list(streams), [], [], 0.2)[0]:
                heard = time.monotonic()
                data = os.read(stream, 1 << 16)
                *lines, streams[stream] = (streams[stream] + (data or b"\n")).split(b"\n")
                for line in lines:
                    self._hear(line.decode(errors="replace").strip())
                if not data:
                    del streams[stream]
            if ending is None and (interrupts() or self._final or self._halt or self._refusals):
                ending = time.monotonic() + _SECONDS_TO_END
                if interrupts() and self._options.backend == "mlx-mpi":
                    os.killpg(process.pid, signal.SIGINT)
            if time.monotonic() - told > 0.5:
                told = time.monotonic()
                with suppress(OSError):
                    process.stdin.write(STOP if interrupts() else ALIVE)

    def _hear(self, line: str) -> None:
        if MARK not in line:
            if (line := _COLOUR.sub("", line).strip(". ")) and self._final is None:
                self._output.append(line)
                if (ended := _EXIT.search(line)) and int(ended[1]) < len(self._file.hosts):
                    self._exits.setdefault(int(ended[1]), int(ended[2]))
            return
        news = unpack(line.partition(MARK)[2], News) or News()
        if news.started is not None:
            self._started.add(news.started)
        if news.refusal is not None and news.refusal not in self._refusals:
            self._refusals.append(news.refusal)
        self._halt = self._halt or news.halt
        if news.label is not None:
            self._progress.update(f"{self._options.backend}: {news.label}", news.fraction, 1)
        if news.report is not None and not news.final:
            self._interim = news.report
            self._progress.keep(combine_transports([*self._before, news.report]))
        elif news.report is not None and (self._final is None or self._final.only_rank is not None):
            self._final = news.report
