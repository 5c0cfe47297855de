"""`rankproof.preflight`: a short sweep of the process group that a program already has."""

import io
import sys
from dataclasses import replace
from typing import Any

from rankproof.backends.adopt import adopt_group
from rankproof.backends.protocol import Backend
from rankproof.collectives.evidence import Halt
from rankproof.collectives.job.halts import Timeouts, explain_start_failure
from rankproof.collectives.job.joined import Post, sweep_at
from rankproof.collectives.job.member import check_device
from rankproof.collectives.job.reporter import Reporter
from rankproof.collectives.job.watchdog import Watchdog
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options, check_number, check_start_timeout, check_timeout
from rankproof.collectives.run.heartbeat import PULSE_BYTES, Heartbeat
from rankproof.collectives.verdict.conclude import conclude, lone_rank
from rankproof.comm.exchange import open_exchange
from rankproof.errors import RankproofError, UsageError, choose
from rankproof.jobs.joining import JoinError
from rankproof.model.report import Report
from rankproof.model.sweep import SweepReport
from rankproof.progress import Progress
from rankproof.units import KIB, MIB, spans_of

__all__ = ["PreflightError", "preflight"]

# NCCL opens, and keeps, a connection to every peer for these, which a job that does not use them should not pay for.
_POINT_TO_POINT = ("all_to_all", "send_recv")
_OPS = ("all_reduce", "all_gather", "reduce_scatter", "broadcast")
# One element past the commonest switches, so that each algorithm runs with a tail.
_SIZES = (140, 32 * KIB + 4, 64 * KIB + 4, MIB + 4)
_LARGEST_BUFFER = 32 * MIB
_EXPLAIN_SECONDS = 3.0
# Ranks reach the call at different times, as when one is still loading data.
_SECONDS_TO_ARRIVE = 1800.0


class PreflightError(RankproofError):
    """The process group returned wrong bytes, or could not be checked. `report` has the findings."""

    def __init__(self, report: SweepReport) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return _spell(self.report)


class _ToStandardError(Progress):
    def finish(self, report: Report) -> None:
        print(_spell(report).encode("ascii", "backslashreplace").decode(), file=sys.stderr, flush=True)

    def finish_alone(self, report: Report, rank: int) -> None:
        self.finish(report)


def preflight(
    group: Any = None,
    *,
    timeout: str | float | None = None,
    start_timeout: str | float | None = None,
    seed: int = 0,
    device: str | None = None,
) -> SweepReport:
    """Check the process group of this torch, mpi4py or MLX program. Every rank must call it.

    `group` is an mpi4py communicator or an MLX group; by default, all ranks. A fault raises `PreflightError` on every
    rank. No exception can leave a call that hangs, so after `timeout` seconds (30 by default) a hang prints its
    finding and ends the process with status 1. `start_timeout` is how long the other ranks may take to arrive, and
    NCCL to connect. A group of one rank gives an inconclusive report.
    """
    options = Options(
        profile="quick",
        dtypes=("int32", "float32", "bfloat16"),
        reductions=("sum",),
        timeout=check_timeout(timeout),
        start_timeout=check_start_timeout(start_timeout),
        seed=check_number("seed", seed, 0, 2**64 - 1),
        explain_time=_EXPLAIN_SECONDS,
        device=None if device is None else choose("device", device, ("cpu", "cuda")),
    )
    arrival = options.start_timeout or (_SECONDS_TO_ARRIVE if timeout is None else options.timeout)
    timeouts = replace(Timeouts.of(options), join=arrival)
    rank, size = 0, 1
    try:
        with adopt_group(group, timeouts.library, options.device, arrival) as (name, backend):
            rank, size = backend.rank, backend.size
            options = _fit(options, name, backend.size)
            check_device(options)
            if backend.size == 1:
                return lone_rank(options)
            report = _sweep(backend, options, timeouts)
    except JoinError as error:
        halt = Halt("silence", str(error), missing=spans_of(error.missing), details=error.details)
        report = conclude(Ledger(halts=[halt]), options, error.size)
    except UsageError:
        raise
    except Exception as error:
        report = conclude(Ledger(halts=[explain_start_failure(rank, error)]), options, size)
    if report.verdict != "pass":
        raise PreflightError(report)
    return report


def _sweep(backend: Backend, options: Options, timeouts: Timeouts) -> SweepReport:
    heartbeat, mailbox = Heartbeat(bytearray(PULSE_BYTES)), backend.mailbox()
    reporter = Reporter(Ledger(), options, _ToStandardError(), backend.rank, backend.size)
    with Watchdog(heartbeat, backend.rank, backend.size, timeouts, reporter, owns_process=False) as watchdog:
        watchdog.abort_with(backend)
        watchdog.connect(mailbox)
        return sweep_at(
            Post(heartbeat, reporter, watchdog), backend, open_exchange(backend, mailbox), options, Progress()
        )


def _fit(options: Options, name: str, ranks: int) -> Options:
    return replace(
        options,
        backend=name,
        ops=_OPS if name == "nccl" else (*_OPS, *_POINT_TO_POINT),
        sizes=tuple(size for size in _SIZES if size == _SIZES[0] or size * ranks <= _LARGEST_BUFFER),
    )


def _spell(report: Report) -> str:
    text = io.StringIO()
    print(f"rankproof's preflight: {report.verdict}: {report.summary}", file=text, end="")
    for finding in report.findings[:4]:
        lines = (f"{finding.kind}: {finding.summary}", *finding.details)
        print(f"\n{finding.title}", *lines, sep="\n  ", file=text, end="")
    if report.verdict == "inconclusive":
        print("", *report.notes, sep="\n  ", file=text, end="")
    return text.getvalue()
