"""Runs `rankproof perf`, and reads its text as a health check would."""

from pathlib import Path

from rankproof.model.perf import PerfReport, PerfRow, PerfSettings, Timing
from rankproof.model.report import Counts
from support.command import rankproof
from support.launchers import QUIET_MPI

FUNCTIONS = Path(__file__).parents[1] / "perf"
"""The folder in which `--call` finds the module `slow_kernels`."""


def perf(*args, env=None, **options):
    return rankproof("perf", *args, env=QUIET_MPI | (env or {}), **options)


def table(result):
    """The rows, as lists of words. Any other line must be a comment."""
    rows = [line.split() for line in result.stdout.splitlines() if not line.startswith("#")]
    assert all(len(row) == 13 and row[0].isdigit() for row in rows), result
    return rows


def last_line(result):
    return result.stdout.splitlines()[-1]


def timing(median, spread=0.02, size=1 << 20, wrong=0):
    """A timing of `median` microseconds, whose slow and fast calls lie that share of it away."""
    rate, low, high = size / median / 1000, median * (1 - spread), median * (1 + spread)
    return Timing(median, rate, rate, wrong, median, low, high, high, 0)


def row(size, median, dtype="float32", **timing_fields):
    return PerfRow(size, size // 4, dtype, "sum", None, timing(median, size=size, **timing_fields), None)


def settings(**fields):
    sizes = {"minbytes": 8, "maxbytes": 1 << 20, "stepbytes": 1 << 20, "stepfactor": 2}
    counts = {"iters": 20, "warmup_iters": 1, "check": 1, "average": 1, "run_cycles": 1}
    return PerfSettings(**{"op": "all_reduce", "root": 0, **sizes, **counts, **fields})


def perf_report(*rows, **fields):
    run = {"backend": "mpi", "ranks": 2, "profile": "perf", "seed": 0, "settings": settings()}
    return PerfReport(rows=rows, **{"verdict": "pass", "summary": "right", "counts": Counts(1), **run, **fields})
