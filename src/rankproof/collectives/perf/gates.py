"""When a table is too slow: below a figure, or behind an earlier run by more than the noise of both."""

import math
from collections.abc import Collection, Iterable, Iterator
from statistics import median_low
from typing import NamedTuple

from rankproof.collectives.options import Options
from rankproof.collectives.roster import Roster
from rankproof.model.perf import Breach, PerfRow, PerfSeries, RowKey, Timing


class Margin(NamedTuple):
    """How much slower than its baseline a healthy run may be, beyond the noise that the two measured.

    Each run has its buffers and processes in other places, and its own calls cannot show what that changes.
    """

    factor: float
    microseconds: float


_MARGIN = Margin(1.25, 10.0)
# Between the CPUs of one host a call is a copy, so caches and pages are all that counts, and the scheduler.
_MARGIN_IN_MEMORY = Margin(2.0, 50.0)
# Of a baseline's cycles. With the very slowest, one stall in a long baseline would excuse any later run.
_SLOW_CYCLE_PERCENTILE = 90
# How many times over a run's own noise may stretch its limit, before the comparison says nothing.
_MOST_OWN_NOISE = 2


class TopBusbw(NamedTuple):
    series: PerfSeries
    size: int
    busbw: float


def top_busbw(rows: Iterable[PerfRow]) -> Iterator[TopBusbw]:
    """Each series' largest size, which shows the bandwidth and not the latency, and its middle cycle's busbw."""
    figures: dict[PerfSeries, dict[int, list[float]]] = {}
    for row in rows:
        figures.setdefault(row.series, {}).setdefault(row.size, []).append(row.out_of_place.busbw)
    for series, by_size in figures.items():
        yield TopBusbw(series, max(by_size), median_low(by_size[max(by_size)]))


def below_min_busbw(rows: Iterable[PerfRow], least: float) -> Iterator[Breach]:
    for series, size, busbw in top_busbw(rows):
        if busbw < least:
            yield Breach("min-busbw", series, size, False, busbw, least)


def shared_keys(now: Iterable[RowKey], before: Collection[RowKey]) -> list[RowKey]:
    """The measurements that can be compared: those that both runs have, and that moved any bytes."""
    return [key for key in now if key.size and key in before]


def shares_largest_size(now: Collection[RowKey], before: Collection[RowKey]) -> bool:
    """Whether the baseline has this run's largest size. The smaller ones say little of the bandwidth."""
    largest = max((key.size for key in now), default=0)
    return any(key.size == largest for key in shared_keys(now, before))


def margin_for(options: Options, roster: Roster | None) -> Margin:
    is_one_host = roster is None or len(roster.holders("host")) == 1
    return _MARGIN_IN_MEMORY if is_one_host and not options.is_on_gpu else _MARGIN


def time_limit(now: Iterable[Timing], before: Iterable[Timing], margin: Margin) -> float:
    """The longest median, in microseconds, that the noise of the two runs can account for.

    The fast calls of this run must all be well behind the slow calls of the baseline.
    """
    best = min(now, key=lambda timing: timing.median_us)
    return _limit_when_quiet(before, margin) + best.median_us - best.p10_us


def _limit_when_quiet(before: Iterable[Timing], margin: Margin) -> float:
    cycles = sorted(timing.p90_us for timing in before)
    slow_before = cycles[math.ceil(len(cycles) * _SLOW_CYCLE_PERCENTILE / 100) - 1]
    return margin.factor * slow_before + margin.microseconds


def is_too_uneven(now: list[Timing], before: list[Timing], margin: Margin) -> bool:
    """Whether most calls are far behind, and only a few fast ones keep the run within the limit.

    A link that flaps looks so, and so does a busy machine.
    """
    measured = min(timing.median_us for timing in now)
    return _MOST_OWN_NOISE * _limit_when_quiet(before, margin) < measured <= time_limit(now, before, margin)


def usual_time(before: Iterable[Timing]) -> float:
    """A baseline's time for one size, in microseconds: the median call of its middle cycle."""
    return median_low(timing.median_us for timing in before)


def behind_baseline(key: RowKey, now: list[Timing], before: list[Timing], margin: Margin) -> Breach | None:
    """The breach, if even the best of this run's timings is beyond the limit."""
    measured, limit = min(timing.median_us for timing in now), time_limit(now, before, margin)
    if measured <= limit:
        return None
    return Breach("baseline", *key, measured, limit, usual_time(before))
