"""Stored reports for the tests of `rankproof report`, built from the types that the commands write."""

import contextlib
import io
import json
from pathlib import Path
from unittest import mock

import msgspec
import pytest

from rankproof.cli import main
from rankproof.model.report import Counts
from rankproof.model.sweep import Cell, Picture, Piece, SweepFinding, SweepReport
from support.command import Result

MINIMAL = {"schema": 1, "verdict": "pass", "counts": {"passed": 3, "failed": 0, "unsupported": 1}, "findings": []}


def run_report(*args):
    return run_here("report", *args)


def run_here(*args):
    """A command through its real entry point, but in this process, which is many times faster."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with (
        mock.patch("sys.argv", ["rankproof", *map(str, args)]),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
        pytest.raises(SystemExit) as ending,
    ):
        main()
    return Result(ending.value.code, stdout.getvalue(), stderr.getvalue(), None)


def store(path, report):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(msgspec.to_builtins(report), indent=1), encoding="utf-8")
    return path


def sweep(*findings, **fields):
    failed = len(findings)
    defaults = {
        "verdict": "fail" if findings else "pass",
        "summary": f"{10 - failed} cases passed, {failed} failed",
        "title": "quick sweep of mpi, 3 ranks, seed 0",
        "counts": Counts(10 - failed, failed, 0),
        "grid": (Cell("all_gather", 32768, 10 - failed, failed, 0, ("32 KiB: one wire",)),),
        "backend": "mpi",
        "ranks": 3,
        "profile": "quick",
        "seed": 0,
    }
    return SweepReport(findings=findings, **defaults | fields)


def gathered(rank, wrong=None):
    """One rank's output of an all_gather of 400 bytes from each of 3 ranks. `wrong` lies in rank 0's region."""
    pieces = [Piece(400 * source, 400 * source + 400, "right", "right", source, 0) for source in range(3)]
    if wrong:
        around = Piece(0, wrong.start, "right", "right", 0, 0), Piece(wrong.stop, 400, "right", "right", 0, wrong.stop)
        pieces[:1] = [piece for piece in (around[0], wrong, around[1]) if piece.start < piece.stop]
    return Picture(rank, "output", 1200, tuple(pieces))


def misplaced(seen_by=2, **fields):
    wrong = Piece(200, 400, "misplaced", "rank 1's elements 0..49", 1, 0)
    defaults = {
        "kind": "misplaced",
        "title": "all_gather  int32 x 100 (400 B)  3 ranks",
        "summary": f"rank {seen_by}, elements 50..99 hold rank 1's elements 0..49",
        "details": ("right up to 396 bytes, wrong from 400", "replay: rankproof replay TOKEN"),
        "op": "all_gather",
        "dtype": "int32",
        "count": 100,
        "ranks": (seen_by,),
        "replay": "TOKEN",
        "cases": 1,
        "pictures": tuple(gathered(rank, wrong if rank == seen_by else None) for rank in range(3)),
    }
    return SweepFinding(**defaults | fields)
