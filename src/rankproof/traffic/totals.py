"""What has been checked so far: on one rank, on a part of the job, or on all of it."""

from dataclasses import replace

import msgspec

from rankproof.model.guard import CallCoverage, Strength
from rankproof.traffic.checks.tallies import Judgement
from rankproof.units import Spans, merge_spans

_MOST_NOTES = 12


class JobTotals(msgspec.Struct, frozen=True):
    ranks: int = 1
    """How many ranks these cover."""
    steps: int = 0
    trains: bool = False
    """Whether any has made an optimizer."""
    coverage: tuple[CallCoverage, ...] = ()
    failed: int = 0
    lost: int = 0
    """Calls for which some rank's tally never came."""
    ended: Spans = ()
    """The ranks whose scripts have ended well."""
    notes: tuple[str, ...] = ()

    def __add__(self, other: "JobTotals") -> "JobTotals":
        rows: dict[tuple[str, Strength, str], CallCoverage] = {}
        for row in (*self.coverage, *other.coverage):
            if (old := rows.get(key := (row.op, row.strength, row.detail))) is not None:
                resolution = max(old.resolution, row.resolution)
                row = replace(row, calls=old.calls + row.calls, bytes=old.bytes + row.bytes, resolution=resolution)
            rows[key] = row
        return JobTotals(
            ranks=self.ranks + other.ranks,
            steps=max(self.steps, other.steps),
            trains=self.trains or other.trains,
            coverage=tuple(rows.values()),
            failed=self.failed + other.failed,
            lost=self.lost + other.lost,
            ended=merge_spans((*self.ended, *other.ended)),
            notes=tuple(dict.fromkeys((*self.notes, *other.notes)))[:_MOST_NOTES],
        )


class CoverageCounter:
    """Counts the calls that this rank has judged."""

    def __init__(self) -> None:
        self.failed = self.lost = 0
        self._rows: dict[tuple[str, Strength, str], tuple[int, int, float]] = {}

    def count(self, op: str, judgement: Judgement, size: int = 0) -> None:
        key = (op, judgement.strength, judgement.detail)
        calls, total, resolution = self._rows.get(key, (0, 0, 0.0))
        self._rows[key] = (calls + 1, total + size, max(resolution, judgement.resolution))

    def rows(self) -> tuple[CallCoverage, ...]:
        return tuple(CallCoverage(*key, *figures) for key, figures in self._rows.items())
