"""`rankproof.preflight`: a short sweep of the process group that a program already has."""

import sys
from dataclasses import replace
from typing import Any

from rankproof.backends.adopt import adopt_group
from rankproof.backends.gathering import open_exchange
from rankproof.backends.protocol import Backend
from rankproof.collectives.job.halts import explain_start_failure
from rankproof.collectives.job.watched import WatchedRank
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import (
    Options,
    check_device,
    check_number,
    check_start_timeout,
    check_timeout,
    check_together,
)
from rankproof.collectives.verdict.conclude import conclude, lone_rank
from rankproof.errors import RankproofError, UsageError
from rankproof.jobs.joining import JoinError
from rankproof.model.report import Report, finding_lines
from rankproof.model.sweep import SweepReport
from rankproof.progress import Progress
from rankproof.text import printable
from rankproof.units import KIB, MIB

__all__ = ["PreflightError", "preflight"]

# These reach every peer. Where those connections stay open, a job that does not use them should not pay for them.
_POINT_TO_POINT = ("all_to_all", "send_recv")
_OPS = ("all_reduce", "all_gather", "reduce_scatter", "broadcast")
# One element past the commonest switches, so that each algorithm runs with a tail.
_SIZES = (140, 32 * KIB + 4, 64 * KIB + 4, MIB + 4)
_LARGEST_BUFFER = 32 * MIB
_EXPLAIN_SECONDS = 3.0
_FINDINGS_SHOWN = 4
# Ranks reach the call at different times, as when one is still loading data.
_SECONDS_TO_ARRIVE = 1800.0


class PreflightError(RankproofError):
    """The process group returned wrong bytes, or could not be checked. `report` has the findings."""

    def __init__(self, report: SweepReport) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return _as_text(self.report)


class _ToStandardError(Progress):
    def finish(self, report: Report) -> None:
        print(_as_text(report).encode("ascii", "backslashreplace").decode(), file=sys.stderr, flush=True)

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
        device=check_device(device),
    )
    arrival = options.start_timeout or (_SECONDS_TO_ARRIVE if timeout is None else options.timeout)
    rank, size = 0, 1
    try:
        with adopt_group(group, options.timeouts.library, options.device, arrival) as (name, backend):
            rank, size = backend.rank, backend.size
            options = check_together(_fit(replace(options, backend=name), backend.size))
            if backend.size == 1:
                return lone_rank(options)
            report = _sweep(backend, options, arrival)
    except UsageError:
        raise
    except Exception as error:
        halt = explain_start_failure(rank, error, options.traits)
        report = conclude(Ledger(halts=[halt]), options, error.size if isinstance(error, JoinError) else size)
    if report.verdict != "pass":
        raise PreflightError(report)
    return report


def _sweep(backend: Backend, options: Options, arrival: float) -> SweepReport:
    mailbox = backend.mailbox()
    rank = WatchedRank(options, _ToStandardError(), backend.rank, backend.size, owns_process=False)
    rank.timeouts = replace(options.timeouts, join=arrival)
    with rank.thread:
        rank.attach(backend)
        rank.thread.connect(mailbox)
        return rank.sweep(backend, open_exchange(backend, mailbox))


def _fit(options: Options, ranks: int) -> Options:
    """The options with the ops and sizes that cost this job little."""
    return replace(
        options,
        ops=_OPS if options.traits.keeps_peer_connections else (*_OPS, *_POINT_TO_POINT),
        sizes=tuple(size for size in _SIZES if size == _SIZES[0] or size * ranks <= _LARGEST_BUFFER),
    )


def _as_text(report: Report) -> str:
    lines = [printable(f"rankproof's preflight: {report.verdict}: {report.summary}")]
    for finding in report.findings[:_FINDINGS_SHOWN]:
        lines += [printable(finding.title), *(f"  {line}" for line in finding_lines(finding))]
    if report.verdict == "inconclusive":
        lines += [f"  {printable(note)}" for note in report.notes]
    return "\n".join(lines)
