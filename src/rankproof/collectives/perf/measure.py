"""Times and checks each row, and applies the gates. Every rank does so alike, from the merged results."""

import time
from dataclasses import replace
from itertools import count

from rankproof.backends.protocol import Backend
from rankproof.collectives.evidence import CallTimes, TimingPlan
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.perf.gates import (
    behind_baseline,
    below_min_busbw,
    is_too_uneven,
    margin_for,
    shared_keys,
    time_limit,
    usual_time,
)
from rankproof.collectives.plan.table import PIECE_ALIGNMENT, count_for, largest_sizes, plan_rows, row_size, series_of
from rankproof.collectives.probe import Prober
from rankproof.model.cases import Case
from rankproof.model.perf import Allowance, Baseline, Breach, PerfRow, RowKey, Timing, bus_factor, timings_by_key
from rankproof.units import KIB, exact_size

MOST_ROWS_KEPT = 10_000
"""With `-N 0`. Every interim report holds them all."""

# How often a size that is behind the baseline is timed again.
_RETIMINGS = 5
# Before each of those, to outlast a busy moment.
_PAUSE_SECONDS = 0.3
_SMALL_CALL = KIB
_DIGITS = 6


class PerfRun:
    """One run of `perf`."""

    def __init__(self, prober: Prober, options: Options, ledger: Ledger) -> None:
        backend = prober.runner.capabilities
        assert options.perf is not None and isinstance(backend, Backend)
        self._prober, self._backend, self._ledger = prober, backend, ledger
        self._options, self._settings = options, options.perf
        self._timed: dict[RowKey, Case] = {}
        self._seen: set[Case] = set()
        self._refusals: dict[Case, str] = {}

    def run(self) -> None:
        ledger, cycles = self._ledger, self._settings.run_cycles
        plan = [self._backend.fastest_form(case) for case in plan_rows(self._options, self._prober.ranks)]
        ledger.planned = len(plan) * cycles
        for _ in range(cycles) if cycles else count():
            for case in plan:
                ledger.activity = f"{case.op} {case.dtype} {exact_size(row_size(case, self._prober.ranks))}"
                self._add_row(case)
                ledger.position += 1
                ledger.fraction = (ledger.position - 1) % len(plan) / len(plan)
                self._prober.publish()
                if self._prober.interrupted:
                    return
            # Failures are explained at the end, so an endless run must end at its first.
            if not ledger.rows or (ledger.failures and not cycles):
                break
            if not cycles:
                self._drop_old_rows(len(plan))
        if self._settings.min_busbw is not None:
            # A series that stops short is not judged: a smaller size has less bandwidth even on a healthy cluster.
            largest = largest_sizes(self._options, self._prober.ranks)
            judged = [row for row in ledger.rows if 0 < row.size == largest[row.series]]
            ledger.breaches += below_min_busbw(judged, self._settings.min_busbw)
        if ledger.baseline is not None:
            self._compare(ledger.baseline)
        ledger.complete = not self._prober.interrupted

    def small_case(self) -> Case | None:
        """The first call that was timed, at a size that takes no time to move."""
        if not self._timed:
            return None
        case, ranks = next(iter(self._timed.values())), self._prober.ranks
        size = max(_SMALL_CALL, PIECE_ALIGNMENT * ranks)  # With less, a rank's piece would round down to nothing.
        return replace(case, count=min(case.count, count_for(case.op, case.dtype, size, ranks)))

    def _drop_old_rows(self, cycle: int) -> None:
        """Bound the rows of an endless run, and keep at least the `cycle` rows of its last cycle."""
        ledger = self._ledger
        if (excess := len(ledger.rows) - max(MOST_ROWS_KEPT, cycle)) > 0:
            ledger.rows, ledger.dropped_rows = ledger.rows[excess:], ledger.dropped_rows + excess

    def _add_row(self, case: Case) -> None:
        if (plain := self._measure(case, in_place=False)) is None:
            return
        in_place: Timing | None = None
        if has_one_buffer := self._backend.has_one_buffer(case):
            in_place = plain
        elif self._prober.can_run(replace(case, in_place=True)):
            in_place = self._measure(replace(case, in_place=True), in_place=True)
        size = row_size(case, self._prober.ranks)
        self._ledger.rows.append(PerfRow(size, case.count, *series_of(case), plain, in_place, has_one_buffer))

    def _measure(self, case: Case, *, in_place: bool) -> Timing | None:
        """Time a case and then check it. None if the library lacks it, or a call raised."""
        prober, ledger, settings = self._prober, self._ledger, self._settings
        again = case in self._seen
        self._seen.add(case)
        reason, times, wrong = self._refusals.get(case) or prober.why_unsupported(case), None, None
        if reason is None:
            timed = prober.trial(case, settings.iters, timing=TimingPlan(settings.warmup_iters))
            result = prober.run([timed])
            times = result.times.get(0)
            if result.refusals:
                reason = f"refused: {result.refusals[0]}"
            if result.errors:
                ledger.add_run(replace(timed, calls=1), result.failures[0], again=again)
                return None
        if reason or times is None:
            self._refusals[case] = reason or "no rank timed it"
            ledger.add_unsupported(case, self._refusals[case])
            return None
        if settings.check:
            checked = replace(prober.trial(case, settings.check), counts_elements=True)
            result = prober.run([checked])
            if result.refusals:
                ledger.add_unsupported(case, f"refused: {result.refusals[0]}")
                return None
            ledger.add_run(checked, result.failure_in(0), again=again)
            if result.errors:
                return None
            wrong = result.wrong_elements.get(0, 0)
        if case.count:
            self._timed[RowKey(series_of(case), row_size(case, prober.ranks), in_place)] = case
        return self._timing(case, times, wrong)

    def _timing(self, case: Case, times: CallTimes, wrong: int | None) -> Timing:
        ranks, seconds = self._prober.ranks, _over_ranks(times, self._settings.average)
        algbw = row_size(case, ranks) / seconds / 1e9
        median, p10, p90, p99 = (_rounded(times.percentile(percent) * 1e6) for percent in (50, 10, 90, 99))
        figures = _rounded(seconds * 1e6), _rounded(algbw), _rounded(algbw * bus_factor(case.op, ranks))
        return Timing(*figures, wrong, median, p10, p90, p99, times.slowest_rank)

    def _compare(self, baseline: Baseline) -> None:
        """Apply the baseline's gate. A size that is behind is timed again before it counts."""
        prober, ledger, margin = self._prober, self._ledger, margin_for(self._options, self._ledger.roster)
        now, before = timings_by_key(ledger.rows), timings_by_key(baseline.rows)
        shared = shared_keys(now, before)

        def breaches() -> dict[RowKey, Breach]:
            found = {key: behind_baseline(key, now[key], before[key], margin) for key in shared}
            return {key: breach for key, breach in found.items() if breach}

        def uneven() -> list[RowKey]:
            return [key for key in shared if is_too_uneven(now[key], before[key], margin)]

        ledger.activity = "timing again the sizes that are behind the baseline"
        prober.seconds_left = self._options.explain_time
        plan = TimingPlan(self._settings.warmup_iters, new_buffers=True)
        for _ in range(_RETIMINGS):
            if not (suspects := [*breaches(), *uneven()]) or not prober.has_time:
                break
            time.sleep(_PAUSE_SECONDS)
            for key in (key for key in suspects if prober.has_time):
                probes = prober.probe([prober.trial(self._timed[key], self._settings.iters, timing=plan)])
                now[key] += [self._timing(probe.case, probe.times, None) for probe in probes if probe.times]
        ledger.explain_seconds = 0.0  # Wrong bytes need that time to themselves.
        if shared and not prober.interrupted:
            ledger.breaches += breaches().values()
            ledger.uneven_sizes = [key.size for key in uneven()]
            top = max(shared, key=lambda key: (key.size, not key.in_place))
            ledger.allowance = Allowance(top.size, time_limit(now[top], before[top], margin) / usual_time(before[top]))


def _over_ranks(times: CallTimes, average: int) -> float:
    """A call's seconds, as nccl-tests' -a chooses them."""
    match average:
        case 0:
            return times.of_rank_0
        case 1:
            return times.total / times.ranks
        case 2:
            return times.least
        case _:
            return times.most


def _rounded(figure: float) -> float:
    return float(f"{figure:.{_DIGITS}g}")
