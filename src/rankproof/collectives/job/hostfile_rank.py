"""The program of a rank that `hostfile.py` started. The hosts share no files, so it reports by standard output."""

import os
import select
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from rankproof.collectives.evidence import Halt
from rankproof.collectives.job.halts import explain_exception
from rankproof.collectives.job.joined import join
from rankproof.collectives.options import Options
from rankproof.comm.framing import from_word, to_word
from rankproof.errors import UsageError
from rankproof.jobs.launchers import find_launcher
from rankproof.model.perf import PerfReport
from rankproof.model.report import EXIT_STATUS, EXIT_USAGE, Report
from rankproof.model.sweep import SweepReport
from rankproof.progress import Progress

MARK = "rankproof-status:"
ALIVE, STOP = b".\n", b"stop\n"
_SECONDS_ORPHANED = 20.0
_SECONDS_BETWEEN_UPDATES = 0.5


@dataclass(frozen=True)
class StatusMessage:
    """One line from a rank to the process that ran mlx.launch. Only what is new is set."""

    started: int | None = None
    """The rank that sends this, as soon as it runs."""
    label: str | None = None
    fraction: float = 0.0
    report: SweepReport | None = None
    perf_report: PerfReport | None = None
    """In place of `report`, whose type would drop its fields."""
    final: bool = False
    usage_error: str | None = None
    halt: Halt | None = None
    """Why a rank stopped, if it could not make a report."""


class _ToStandardOutput(Progress):
    def __init__(self) -> None:
        self._due = 0.0

    def update(self, label: str, done: float, total: float) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _SECONDS_BETWEEN_UPDATES
            _send(StatusMessage(label=label, fraction=done / total))

    def keep(self, report: Report) -> None:
        _send_report(report, final=False)

    def finish(self, report: Report) -> None:
        _send_report(report, final=True)

    def finish_alone(self, report: Report, rank: int) -> None:
        self.finish(report)


def _send_report(report: Report, *, final: bool) -> None:
    assert isinstance(report, SweepReport)
    if isinstance(report, PerfReport):
        _send(StatusMessage(perf_report=report, final=final))
    else:
        _send(StatusMessage(report=report, final=final))


def _send(message: StatusMessage) -> None:
    with suppress(OSError):
        sys.stdout.write(f"\n{MARK}{to_word(message)}\n")
        sys.stdout.flush()


def _stop_when_input_does() -> None:
    """Stop when told to, or when nothing is told. mlx.launch passes on its input, but not Ctrl-C or its own end."""
    with suppress(OSError):
        while select.select([0], [], [], _SECONDS_ORPHANED)[0]:
            if not (heard := os.read(0, 4096)) or STOP[:1] in heard:
                break
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> int:
    options, launcher = from_word(sys.argv[1], Options), find_launcher()
    try:
        if options is None or launcher is None:
            raise UsageError("a host could not read its options: install the same release of rankproof on every host")
        _send(StatusMessage(started=launcher.rank))
        # mpirun gives its input to rank 0 alone, and passes signals on by itself.
        if launcher.name == "mlx.launch":
            threading.Thread(target=_stop_when_input_does, name="input", daemon=True).start()
        return join(launcher, options, _ToStandardOutput()).exit_status
    except UsageError as error:
        _send(StatusMessage(usage_error=str(error)))
        return EXIT_USAGE
    except Exception as error:
        _send(StatusMessage(halt=explain_exception(launcher.rank if launcher else 0, error)))
        return EXIT_STATUS["inconclusive"]


if __name__ == "__main__":
    sys.exit(main())
