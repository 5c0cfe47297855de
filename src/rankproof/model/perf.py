"""What `rankproof perf` is asked, and its report. Names, units and formulas are those of NVIDIA's nccl-tests."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal, NamedTuple

from rankproof.model.cases import PIECED_OPS
from rankproof.model.sweep import SweepReport
from rankproof.units import plural

TYPE_NAMES = {
    **{name: name for name in ("int8", "uint8", "int32", "uint32", "int64", "uint64")},
    "float16": "half",
    "float32": "float",
    "float64": "double",
    "bfloat16": "bfloat16",
    "float8_e4m3fn": "f8e4m3",
    "float8_e5m2": "f8e5m2",
}
"""The dtypes that nccl-tests has, in its order, with its names for them."""


def bus_factor(op: str, ranks: int) -> float:
    """busbw / algbw: the share of the size that the best algorithm sends over each link, at any number of ranks."""
    others = (ranks - 1) / ranks
    return 2 * others if op == "all_reduce" else others if op in PIECED_OPS else 1.0


@dataclass(frozen=True, kw_only=True)
class PerfSettings:
    """The flags that `perf` has beyond a sweep's. Each field is named after its long flag."""

    op: str
    minbytes: int
    maxbytes: int
    stepbytes: int
    stepfactor: int
    root: int | None
    """None for each in turn."""
    iters: int
    warmup_iters: int
    check: int
    average: int
    run_cycles: int
    """0 for no end."""
    min_busbw: float | None = None
    baseline: str | None = None
    find_slow: bool = False


@dataclass(frozen=True)
class Timing:
    """One half of a row. Bandwidths are in 10^9 bytes a second."""

    time_us: float
    """A call's share of the timed stretch, over the ranks as `average` says."""
    algbw: float
    busbw: float
    wrong: int | None
    """Elements, on all ranks together. None if nothing was checked."""
    median_us: float
    """This and the percentiles are of single calls, each on the rank where it took longest."""
    p10_us: float
    p90_us: float
    p99_us: float
    slowest_rank: int
    """The one on which the timed stretch took longest."""


class PerfSeries(NamedTuple):
    """What the rows of one curve share."""

    dtype: str
    reduce: str | None
    root: int | None

    def describe(self) -> str:
        root = None if self.root is None else f"root {self.root}"
        return " ".join(filter(None, (TYPE_NAMES.get(self.dtype, self.dtype), self.reduce, root)))


@dataclass(frozen=True)
class PerfRow:
    """One line of the table. Where an op's buffer has a piece for each rank, `size` is the whole, `count` a piece."""

    size: int
    count: int
    dtype: str
    reduce: str | None
    root: int | None
    out_of_place: Timing
    """The library's plain call."""
    in_place: Timing | None
    """None if the library has no such call."""
    has_one_buffer: bool = False
    """Whether the plain call works in place anyway, so that `in_place` only repeats its figures."""

    @property
    def series(self) -> PerfSeries:
        return PerfSeries(self.dtype, self.reduce, self.root)

    @property
    def timings(self) -> dict[bool, Timing]:
        """Each distinct measurement, by whether it is in the in-place columns."""
        if self.in_place is None or self.has_one_buffer:
            return {False: self.out_of_place}
        return {False: self.out_of_place, True: self.in_place}


class RowKey(NamedTuple):
    """Names one half of a row, in any cycle of any run."""

    series: PerfSeries
    size: int
    in_place: bool


def timings_by_key(rows: Iterable[PerfRow]) -> dict[RowKey, list[Timing]]:
    """Gather each distinct measurement of the rows, once for each cycle."""
    timings: dict[RowKey, list[Timing]] = {}
    for row in rows:
        for in_place, timing in row.timings.items():
            timings.setdefault(RowKey(row.series, row.size, in_place), []).append(timing)
    return timings


@dataclass(frozen=True)
class Baseline:
    """What is kept of the report that `--baseline` names."""

    backend: str = ""
    ranks: int = 0
    date: str = ""
    rows: tuple[PerfRow, ...] = ()
    functions: dict[str, str] = field(default_factory=dict)
    hosts: int = 0
    """How many, or 0 if the report does not say."""
    devices: tuple[str, ...] = ()
    """The kinds of device that the buffers lay on."""


class Allowance(NamedTuple):
    """How many times the baseline's time a call could take and pass, at the largest size that both runs have."""

    size: int
    factor: float


@dataclass(frozen=True)
class Breach:
    """A figure on the wrong side of a gate: a busbw for `--min-busbw`, a median time for `--baseline`."""

    gate: Literal["min-busbw", "baseline"]
    series: PerfSeries
    size: int
    in_place: bool
    measured: float
    limit: float
    before: float | None = None
    """The baseline's figure, if that is the gate."""

    @property
    def excess(self) -> float:
        """How far beyond its limit the figure is, as a share of that."""
        return abs(self.measured - self.limit) / self.limit


@dataclass(frozen=True, kw_only=True)
class PerfReport(SweepReport):
    """The report of `perf`. Its checked calls are a sweep's cases, and have a sweep's findings."""

    command: str = "perf"
    settings: PerfSettings
    rows: tuple[PerfRow, ...] = ()
    dropped_rows: int = 0
    """The rows before those, which an endless run no longer keeps."""
    breaches: tuple[Breach, ...] = ()
    baseline: Baseline | None = None
    switches: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The library's documented switches within the table, each with its sizes, for the first row's dtype."""
    switches_by_dtype: dict[str, dict[str, tuple[int, ...]]] = field(default_factory=dict)
    timed_only: bool = False
    """Whether it ran to its end and was asked to check nothing. As after a dry run, that is no pass and no error."""

    @property
    def exit_status(self) -> int:
        return 0 if self._is_only_timed else super().exit_status

    @property
    def heading(self) -> str:
        return "TIMED" if self._is_only_timed else super().heading

    @property
    def _is_only_timed(self) -> bool:
        return self.timed_only and self.verdict == "inconclusive"

    @property
    def average_busbw(self) -> float:
        """Over both halves of every row."""
        halves = [timing for row in self.rows for timing in (row.out_of_place, row.in_place) if timing]
        return fmean(timing.busbw for timing in halves) if halves else 0.0

    def switches_of(self, dtype: str) -> dict[str, tuple[int, ...]]:
        """The switches of one dtype. An older report has only those of its first."""
        if self.rows and dtype == self.rows[0].dtype:
            return self.switches
        return self.switches_by_dtype.get(dtype, {})

    def describe_run(self) -> str:
        return f"{self.settings.op} perf of {self.describe_subject()}, {plural(self.ranks, 'rank')}{self._whose_view()}"
