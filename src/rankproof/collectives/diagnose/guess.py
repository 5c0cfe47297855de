"""A guess at what a stretch of a wrong buffer holds, and the test of it: how far it reproduces the observed bytes."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from rankproof.collectives.diagnose.damage import Damage, by_element
from rankproof.collectives.evidence import Trial
from rankproof.model.cases import DTYPES, Array
from rankproof.model.sweep import Particulars
from rankproof.units import Spans

_RUNS_KEPT = 12
# What it costs a guess, in bits, to hold here and not there, and to hold for only some bytes of an element.
_SWITCH_COST, _SPLIT_COST = 3.0, 7.0


@dataclass(frozen=True)
class Guess:
    kind: str
    predict: Callable[[int, int], Array]
    """The bytes that the output would hold from one offset to another, both multiples of the element size."""
    say: str | Callable[[int, int], str]
    """What those bytes hold, in words."""
    cost: float
    """The bits that it takes to pick this guess out of all that are tried."""
    rate: float = 8.0
    """The bits that each wrong byte it predicts is worth."""
    by_byte: bool = False
    """Whether it may start and end inside an element."""
    scattered: bool = False
    """Whether it is expected to strike here and there."""
    rounds_from: float | None = None
    """From this magnitude its float arithmetic is inexact, so the last bits depend on an order that we cannot know."""
    valid: tuple[int, int] = (0, 1 << 62)
    signature: str = ""
    particulars: Particulars = field(default_factory=dict)
    source: Callable[[int], tuple[int | None, int]] | None = None
    """For a copy, the world rank (None for a reduction's result) and the byte that an output byte came from."""
    calls_ago: int | None = None
    earlier: Trial | None = None

    def words(self, start: int, stop: int) -> str:
        return self.say if isinstance(self.say, str) else self.say(start, stop)


@dataclass(frozen=True)
class Fit:
    guess: Guess
    runs: Spans
    """The bytes that it accounts for. If there are many runs, the last stands for all the rest."""
    is_patchy: bool
    """Whether the last run does."""
    wrong_bytes: int
    score: float
    resume: int | None
    """The first wrong byte that it does not reproduce."""


def try_guess(damage: Damage, guess: Guess, start: int) -> Fit | None:
    """How far the guess goes from the wrong byte at `start`. It passes over bytes that are right."""
    item = damage.dtype.size
    unit = 1 if guess.by_byte else item
    runs = _Runs()
    wrong_bytes = splits = 0
    resume, previous = None, start - start % item
    for low, high in damage.wrong_spans(previous):
        observed, expected = damage.observed[low:high], damage.expected(low, high)
        wrong, missed = observed != expected, _misses(damage, guess, observed, expected, low)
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
    penalty = (0 if guess.scattered else _SWITCH_COST * 2 * (runs.count - 1)) + _SPLIT_COST * max(0, splits - 1)
    score = guess.rate * wrong_bytes - guess.cost - min(penalty, 0.8 * guess.rate * wrong_bytes)
    spans = _widen(damage, guess, runs.spans) if unit < item else tuple(runs.spans)
    return Fit(guess, spans, runs.count > len(runs.spans), wrong_bytes, score, resume)


def _misses(damage: Damage, guess: Guess, observed: Array, expected: Array, low: int) -> Array:
    predicted = guess.predict(low, low + len(observed))
    missed: Array = observed != predicted
    if guess.rounds_from is not None and missed.any():
        dtype = DTYPES[f"float{4 * damage.dtype.size}"] if damage.dtype.family == "complex" else damage.dtype
        with np.errstate(all="ignore"):
            seen, mine, right = (each.view(dtype.numpy).astype(np.float64) for each in (observed, predicted, expected))
            error = abs(seen - mine)
            rounded = (abs(mine) >= guess.rounds_from) & (error <= abs(mine) * 2.0 ** (2 - dtype.digits))
            missed &= ~np.repeat(rounded & (4 * error < abs(seen - right)), dtype.size)
    missed[: max(0, guess.valid[0] - low)] = True
    missed[max(0, guess.valid[1] - low) :] = True
    return missed


def _widen(damage: Damage, guess: Guess, spans: list[tuple[int, int]]) -> Spans:
    """Out to whole elements, where the bytes at a run's ends are right only by chance."""
    item = damage.dtype.size

    def fits(low: int) -> bool:
        inside = guess.valid[0] <= low and low + item <= guess.valid[1]
        return inside and bool((guess.predict(low, low + item) == damage.observed[low : low + item]).all())

    widened: list[tuple[int, int]] = []
    for start, stop in spans:
        start -= start % item if start % item and fits(start - start % item) else 0
        stop += -stop % item if stop % item and fits(stop - stop % item) else 0
        widened.append((max(start, widened[-1][1]) if widened else start, stop))
    return tuple(widened)


class _Runs:
    """Stretches in which a guess holds, parted by bytes that are right although it says otherwise."""

    def __init__(self) -> None:
        self.spans: list[tuple[int, int]] = []
        self.count = 0
        self._is_open = False

    def extend(self, low: int, unit: int, hit: Array, declined: Array, *, after_gap: bool) -> None:
        self._is_open &= not after_gap
        if not hit.any():
            self._is_open &= not declined.any()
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
        self.count += len(starts) - bool(joins)
        self.spans += found[: _RUNS_KEPT - len(self.spans)]
        self.spans[-1] = (self.spans[-1][0], low + last * unit)
