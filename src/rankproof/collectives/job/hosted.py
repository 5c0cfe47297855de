"""The program of a rank that `hostfile.py` started. The hosts share no files, so news goes by standard output."""

import base64
import os
import select
import signal
import sys
import threading
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from rankproof.collectives.evidence import Halt
from rankproof.collectives.job.halts import explain_exception
from rankproof.collectives.job.joined import join
from rankproof.collectives.options import Options
from rankproof.errors import UsageError
from rankproof.jobs.launchers import find_launcher
from rankproof.model.report import EXIT_STATUS, EXIT_USAGE, Report
from rankproof.model.sweep import SweepReport
from rankproof.progress import Progress

T = TypeVar("T")

MARK = "rankproof-news:"
ALIVE, STOP = b".\n", b"stop\n"
_SECONDS_ORPHANED = 20.0
_SECONDS_BETWEEN_UPDATES = 0.5


@dataclass(frozen=True)
class News:
    label: str | None = None
    fraction: float = 0.0
    report: SweepReport | None = None
    final: bool = False
    refusal: str | None = None
    halt: Halt | None = None
    """Why a rank stopped, if it could not make a report."""
    started: int | None = None
    """The rank that sends this, as soon as it runs."""


def pack(value: object) -> str:
    """One word that passes through shells, ssh and terminals unchanged. zlib adds a checksum."""
    return base64.b64encode(zlib.compress(msgspec.json.encode(value))).decode()


def unpack(word: str, kind: type[T]) -> T | None:
    with suppress(ValueError, zlib.error, msgspec.DecodeError):
        return msgspec.json.decode(zlib.decompress(base64.b64decode(word)), type=kind)
    return None


class _Telling(Progress):
    def __init__(self) -> None:
        self._due = 0.0

    def update(self, label: str, done: float, total: float) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _SECONDS_BETWEEN_UPDATES
            _tell(News(label, done / total))

    def keep(self, report: Report) -> None:
        assert isinstance(report, SweepReport)
        _tell(News(report=report))

    def finish(self, report: Report) -> None:
        assert isinstance(report, SweepReport)
        _tell(News(report=report, final=True))

    def finish_alone(self, report: Report, rank: int) -> None:
        self.finish(report)


def _tell(news: News) -> None:
    with suppress(OSError):
        sys.stdout.write(f"\n{MARK}{pack(news)}\n")
        sys.stdout.flush()


def _obey_input() -> None:
    """mlx.launch passes its input to every rank, and nothing else: neither Ctrl-C nor its own end."""
    with suppress(OSError):
        while select.select([0], [], [], _SECONDS_ORPHANED)[0]:
            if not (heard := os.read(0, 4096)) or STOP[:1] in heard:
                break
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> int:
    options, launcher = unpack(sys.argv[1], Options), find_launcher()
    try:
        if options is None or launcher is None:
            raise UsageError("a host could not read its orders: install the same release of rankproof on every host")
        _tell(News(started=launcher.rank))
        # mpirun gives its input to rank 0 alone, and passes signals on by itself.
        if launcher.name == "mlx.launch":
            threading.Thread(target=_obey_input, name="input", daemon=True).start()
        return join(launcher, options, _Telling()).exit_status
    except UsageError as error:
        _tell(News(refusal=str(error)))
        return EXIT_USAGE
    except Exception as error:
        _tell(News(halt=explain_exception(launcher.rank if launcher else 0, error)))
        return EXIT_STATUS["inconclusive"]


if __name__ == "__main__":
    sys.exit(main())
