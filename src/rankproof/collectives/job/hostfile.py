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
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rankproof.collectives.evidence import Halt
from rankproof.collectives.job.halts import INTERRUPTED, OWN_WORK_SECONDS
from rankproof.collectives.job.hosted import ALIVE, MARK, STOP, News, pack, unpack
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.results import SweepReport
from rankproof.collectives.verdict.conclude import conclude, lone_rank
from rankproof.errors import UsageError
from rankproof.findings import Counts, Verdict
from rankproof.launch.mlx_hosts import HostFile, choose_transports, mlx_launch_command, read_hostfile
from rankproof.launch.signals import catch_interrupts
from rankproof.progress import Progress
from rankproof.units import plural

PYTHON_VARIABLE = "RANKPROOF_REMOTE_PYTHON"
_SECONDS_TO_END = 15.0
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def sweep_hosts(options: Options, progress: Progress) -> SweepReport:
    assert options.hostfile is not None
    file = read_hostfile(Path(options.hostfile))
    if options.ranks not in (None, len(file.hosts)):
        raise UsageError(
            f"-n is {options.ranks}, but the host file has {plural(len(file.hosts), 'host')}: leave -n out"
        )
    if options.algorithms or options.device:
        raise UsageError("--hostfile runs MLX's transports, which take neither --algorithms nor --device")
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


def combine_transports(reports: list[SweepReport]) -> SweepReport:
    """One report of launches on the same hosts. Its grid and links are those of the worst."""
    if len(reports) == 1:
        return reports[0]
    order: tuple[Verdict, ...] = ("fail", "inconclusive", "pass")
    counts = [each.counts for each in reports]
    return replace(
        min(reports, key=lambda each: order.index(each.verdict)),
        title="; ".join(each.title for each in reports),
        summary="; ".join(f"{each.backend}: {each.summary}" for each in reports),
        backend=",".join(each.backend for each in reports),
        counts=Counts(*(sum(getattr(each, name) for each in counts) for name in ("passed", "failed", "unsupported"))),
        findings=tuple(replace(f, title=f"{f.title}  on {each.backend}") for each in reports for f in each.findings),
        warnings=tuple(dict.fromkeys(warning for each in reports for warning in each.warnings)),
        notes=tuple(f"{each.backend}: {note}" for each in reports for note in each.notes),
        tables=tuple(replace(table, title=each.backend) for each in reports for table in each.tables),
        skipped=sum(each.skipped for each in reports),
        calls=sum(each.calls for each in reports),
        bytes_checked=sum(each.bytes_checked for each in reports),
        seconds=sum(each.seconds for each in reports),
    )


def _without_report(options: Options, file: HostFile, halt: Halt) -> SweepReport:
    return conclude(Ledger(halts=[halt]), options, len(file.hosts))


class _Launch:
    def __init__(self, options: Options, file: HostFile, progress: Progress, before: list[SweepReport]) -> None:
        self._options, self._file, self._progress, self._before = options, file, progress, before
        self._final: SweepReport | None = None
        self._interim = _without_report(options, file, Halt("silence", "no rank reported"))
        self._refusal: str | None = None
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
        if self._final is not None:
            return self._final
        if self._refusal is not None:
            raise UsageError(self._refusal)
        hint = f"every host needs rankproof and mlx in {python}; {PYTHON_VARIABLE} names another interpreter"
        notes = [*(f"| {line[:200]}" for line in self._output), *[hint] * (not self._interim.libraries)]
        return replace(self._interim, notes=(*self._interim.notes, *notes))

    def _follow(self, process: "subprocess.Popen[bytes]", interrupts: Callable[[], int]) -> None:
        assert process.stdin and process.stdout and process.stderr
        os.set_blocking(process.stdin.fileno(), False)
        streams = {process.stdout.fileno(): b"", process.stderr.fileno(): b""}
        # The ranks' own watchdogs fire long before this.
        patience = self._options.timeout + 3 * OWN_WORK_SECONDS
        heard = told = time.monotonic()
        ending: float | None = None
        while streams and interrupts() < 2 and time.monotonic() < (ending or heard + patience):
            for stream in select.select(list(streams), [], [], 0.2)[0]:
                heard = time.monotonic()
                data = os.read(stream, 1 << 16)
                *lines, streams[stream] = (streams[stream] + (data or b"\n")).split(b"\n")
                for line in lines:
                    self._hear(line.decode(errors="replace").strip())
                if not data:
                    del streams[stream]
            if ending is None and (interrupts() or self._final or self._refusal):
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
            return
        news = unpack(line.partition(MARK)[2], News) or News()
        self._refusal = self._refusal or news.refusal
        if news.label is not None:
            self._progress.update(f"{self._options.backend}: {news.label}", news.fraction, 1)
        if news.report is not None and not news.final:
            self._interim = news.report
            self._progress.keep(combine_transports([*self._before, news.report]))
        elif news.report is not None and (self._final is None or self._final.only_rank is not None):
            self._final = news.report
