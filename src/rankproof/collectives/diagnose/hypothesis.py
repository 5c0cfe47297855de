"""A hypothesis about what a stretch of a wrong buffer holds, and its test against the observed bytes.

A match is scored in bits: the wrong data that the hypothesis predicts, less what it takes to state the hypothesis and
where it holds. So matches of different kinds can be compared, and one that fits by chance scores about 0.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from rankproof.collectives.diagnose.diff import BufferDiff, by_element
from rankproof.collectives.evidence import Trial
from rankproof.model.cases import DTYPES, Array
from rankproof.model.sweep import Particulars
from rankproof.units import Spans

_RUNS_KEPT = 12
# However patchy a match is, it keeps some of its worth.
_MOST_PENALTY = 0.8
# What it costs a hypothesis, in bits, to hold here and not there, and to hold for only some bytes of an element.
_SWITCH_COST, _SPLIT_COST = 3.0, 7.0


@dataclass(frozen=True)
class Hypothesis:
    """A prediction of the observed bytes, with its price and its words."""

    kind: str
    predict: Callable[[int, int], Array]
    """The bytes that the output would hold from one offset to another, both multiples of the element size."""
    describe: str | Callable[[int, int], str]
    """What those bytes hold, in words."""
    cost: float
    """The bits that it takes to pick this hypothesis out of all that are tried."""
    rate: float = 8.0
    """The bits that each wrong byte it predicts is worth."""
    by_byte: bool = False
    """Whether it may start and end inside an element."""
    scattered: bool = False
    """Whether it is expected to strike here and there."""
    rounds_from: float | None = None
    """From this magnitude its float arithmetic is inexact, so the last bits depend on an order that we cannot know."""
    valid: tuple[int, int] = (0, 1 << 62)
    """The bytes of the output about which it says anything."""
    signature: str = ""
    particulars: Particulars = field(default_factory=dict)
    source: Callable[[int], tuple[int | None, int]] | None = None
    """For a copy, the world rank (None for a reduction's result) and the byte that an output byte came from."""
    calls_ago: int | None = None
    earlier: Trial | None = None

    def words(self, start: int, stop: int) -> str:
        return self.describe if isinstance(self.describe, str) else self.describe(start, stop)


@dataclass(frozen=True)
class Match:
    """How much of a buffer one hypothesis reproduces."""

    hypothesis: Hypothesis
    runs: Spans
    """The bytes that it accounts for. If there are many runs, the last stands for all the rest."""
    is_patchy: bool
    """Whether the last run stands for many."""
    wrong_bytes: int
    score: float
    resume: int | None
    """The first wrong byte that it does not reproduce."""


def try_hypothesis(diff: BufferDiff, hypothesis: Hypothesis, start: int) -> Match | None:
    """Test a hypothesis from the wrong byte at `start`, up to the first wrong byte that it fails to predict."""
    item = diff.dtype.size
    unit = 1 if hypothesis.by_byte else item
    runs = _RunTracker()
    wrong_bytes = splits = 0
    resume, previous = None, start - start % item
    for low, high in diff.wrong_spans(previous):
        observed, expected = diff.observed[low:high], diff.expected(low, high)
        wrong, missed = observed != expected, _misses(diff, hypothesis, observed, expected, low)
        wrong[: max(0, start - low)] = False
        hit, declined = (wrong, missed) if unit == 1 else (by_element(wrong, item), by_element(missed, item))
        if (failed := hit & declined).any():
            end = int(failed.argmax())
            resume = low + end * unit + int(wrong[end * unit :].argmax())
            wrong[end * unit :] = False
            hit, declined = hit[:end], declined[:end]
        wrong_bytes += int(np.count_nonzero(wrong))
        if unit < item and missed.any():
            splits += int(np.count_nonzero(by_element(wrong, item) & by_element(missed, item)))
        runs.extend(low, unit, hit, declined, after_gap=low > previous)
        previous = high
        if resume is not None:
            break
    if not wrong_bytes:
        return None
    penalty = _SPLIT_COST * max(0, splits - 1)
    if not hypothesis.scattered:
        penalty += _SWITCH_COST * 2 * (runs.count - 1)
    score = (
        hypothesis.rate * wrong_bytes - hypothesis.cost - min(penalty, _MOST_PENALTY * hypothesis.rate * wrong_bytes)
    )
    spans = _widen(diff, hypothesis, runs.spans) if unit < item else tuple(runs.spans)
    return Match(hypothesis, spans, runs.count > len(runs.spans), wrong_bytes, score, resume)


def _misses(diff: BufferDiff, hypothesis: Hypothesis, observed: Array, expected: Array, low: int) -> Array:
    """For each observed byte from `low`, whether the hypothesis predicts something else."""
    predicted = hypothesis.predict(low, low + len(observed))
    missed: Array = observed != predicted
    if hypothesis.rounds_from is not None and missed.any():
        dtype = DTYPES[f"float{4 * diff.dtype.size}"] if diff.dtype.family == "complex" else diff.dtype
        with np.errstate(all="ignore"):
            seen, mine, right = (data.view(dtype.numpy).astype(np.float64) for data in (observed, predicted, expected))
            error = abs(seen - mine)
            rounded = (abs(mine) >= hypothesis.rounds_from) & (error <= abs(mine) * 2.0 ** (2 - dtype.digits))
            missed &= ~np.repeat(rounded & (4 * error < abs(seen - right)), dtype.size)
    missed[: max(0, hypothesis.valid[0] - low)] = True
    missed[max(0, hypothesis.valid[1] - low) :] = True
    return missed


def _widen(diff: BufferDiff, hypothesis: Hypothesis, spans: list[tuple[int, int]]) -> Spans:
    """Widen runs to whole elements, where the bytes at their ends are right only by chance."""
    item = diff.dtype.size

    def holds(low: int) -> bool:
        inside = hypothesis.valid[0] <= low and low + item <= hypothesis.valid[1]
        return inside and bool((hypothesis.predict(low, low + item) == diff.observed[low : low + item]).all())

    widened: list[tuple[int, int]] = []
    for start, stop in spans:
        if start % item and holds(start - start % item):
            start -= start % item
        if stop % item and holds(stop - stop % item):
            stop += -stop % item
        widened.append((max(start, widened[-1][1]) if widened else start, stop))
    return tuple(widened)


class _RunTracker:
    """Collects the runs in which a hypothesis holds. A byte that is right, where it predicts otherwise, ends one."""

    def __init__(self) -> None:
        self.spans: list[tuple[int, int]] = []
        self.count = 0
        self._is_open = False

    def extend(self, low: int, unit: int, hit: Array, declined: Array, *, after_gap: bool) -> None:
        """Add the next units from the byte `low`: `hit` are wrong and predicted, and `declined` are mispredicted."""
        if after_gap:
            self._is_open = False
        if not hit.any():
            if declined.any():
                self._is_open = False
            return
        last = len(hit) - int(hit[::-1].argmax())
        if declined.any():
            telling = np.flatnonzero(hit | declined)
            edges = np.flatnonzero(np.diff(hit[telling], prepend=False, append=False))
            starts, stops = telling[edges[::2]], telling[edges[1::2] - 1] + 1
            joins, self._is_open = self._is_open and edges[0] == 0, bool(edges[-1] == len(telling))
        else:
            starts, stops = np.array([hit.argmax()]), np.array([last])
            joins, self._is_open = self._is_open, True
        found = [(low + int(a) * unit, low + int(b) * unit) for a, b in zip(starts[:_RUNS_KEPT], stops, strict=False)]
        if joins:
            self.spans[-1] = (self.spans[-1][0], found.pop(0)[1])
        self.count += len(starts) - 1 if joins else len(starts)
        self.spans += found[: _RUNS_KEPT - len(self.spans)]
        self.spans[-1] = (self.spans[-1][0], low + last * unit)
