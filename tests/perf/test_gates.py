import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.perf import row, timing
from support.timing import TimedModel, perf_on

from rankproof.collectives.evidence import CallTimes
from rankproof.collectives.perf.gates import Margin, behind_baseline, below_min_busbw
from rankproof.model.perf import Baseline, RowKey

KEY = RowKey(row(8, 1).series, 1 << 20, False)


def is_behind(now, before):
    return behind_baseline(KEY, now, before, Margin(1.25, 10)) is not None


def test_min_busbw_judges_the_largest_size_of_each_series():
    rows = [row(8, 5), row(1 << 20, 100), row(8, 5, "int32"), row(1 << 20, 200, "int32")]
    assert [(breach.series.dtype, breach.size) for breach in below_min_busbw(rows, 10)] == [("int32", 1 << 20)]
    assert not [*below_min_busbw(rows, 5)]


@pytest.mark.parametrize("least", [0.001, 0.5], ids=["the smaller size is above it", "it is below"])
def test_min_busbw_judges_no_smaller_size_in_place_of_an_unsupported_one(least):
    class OnlySmall(TimedModel):
        def why_unsupported(self, case):
            return "too large" if case.op == "all_reduce" and case.size > 1024 else None

    report = perf_on(OnlySmall(2), maxbytes=1 << 20, stepfactor=1024, min_busbw=least)
    assert (report.exit_status, len(report.rows)) == (3, 1)
    assert report.summary == "--min-busbw judges 1 MiB (float sum), which is unsupported: lower -e"


def test_min_busbw_does_not_judge_a_size_that_rounds_down_to_nothing():
    report = perf_on(TimedModel(2), op="all_gather", minbytes=8, maxbytes=8, min_busbw=0.001)
    assert (report.exit_status, report.breaches) == (3, ()) and report.summary.endswith("raise -e")


def test_the_noise_of_either_run_excuses_what_quiet_runs_would_fail():
    assert is_behind([timing(1500)], [timing(1000)])
    assert not is_behind([timing(1500, spread=0.3)], [timing(1000)])
    assert not is_behind([timing(1500)], [timing(1000, spread=0.3)])


def test_one_stall_in_a_long_baseline_excuses_nothing():
    assert is_behind([timing(5000)], [timing(1000)] * 19 + [timing(30_000)])
    assert not is_behind([timing(5000)], [timing(1000)] * 2 + [timing(5000)])


def test_a_pass_says_in_its_last_line_what_the_noise_hides():
    report = perf_on(TimedModel(2), baseline=Baseline("mpi", 2, "", (row(1024, 1000),)))
    assert report.summary.endswith("within the baseline's noise, which hides up to 1.3 times its time")


def test_one_good_retiming_clears_a_size_and_a_few_microseconds_never_count():
    assert not is_behind([timing(5000), timing(5000), timing(1000)], [timing(1000)])
    assert not is_behind([timing(6)], [timing(1)])


@given(st.floats(0.1, 1e8), st.floats(0, 0.9), st.floats(0, 0.9), st.floats(0.01, 1.2))
def test_a_run_as_fast_as_its_baseline_never_fails(time, spread, old_spread, factor):
    assert not is_behind([timing(time * factor, spread)], [timing(time, old_spread)])


@given(st.permutations(range(4)))
def test_the_ranks_times_merge_alike_in_any_order(order):
    calls = [(1.0, 2.0, 3.0), (4.0, 1.0, 1.0), (1.0, 1.0, 10.0), (1.0, 1.0, 1.0)]
    merged, *others = (CallTimes.of_rank(rank, sum(calls[rank]) / 3, calls[rank]) for rank in order)
    for other in others:
        merged = merged.merge(other)
    assert (merged.of_rank_0, merged.total / merged.ranks, merged.least, merged.most) == (2, 2.25, 1, 4)
    assert (merged.slowest_rank, merged.median, merged.percentile(99)) == (2, 4, 10)


def test_the_note_and_the_breach_give_one_allowance(monkeypatch):
    monkeypatch.setattr("rankproof.collectives.perf.measure._PAUSE_SECONDS", 0)

    class NoisyAtFirst(TimedModel):
        def run(self, trials):
            result = super().run(trials)
            if len(self.trials) == 1:
                result.times[0] = CallTimes.of_rank(0, 0.02, (0.011, 0.02, 0.02))
            return result

    before = Baseline("mpi", 2, "", (row(1024, 1000),))
    report = perf_on(NoisyAtFirst(2, delays={0: 0.01, 1: 0.01}), baseline=before)
    (breach,) = report.breaches
    assert breach.limit == pytest.approx(1.25 * 1020 + 10)
    assert any(f"hides up to {breach.limit / breach.before:.2f} times" in note for note in report.notes)


def test_a_reduction_that_cannot_be_checked_is_not_said_to_be_the_librarys_lack():
    report = perf_on(TimedModel(2), dtypes=("float8_e4m3fn",))
    assert report.summary == "nothing was timed, since the call is unsupported: float8_e4m3fn has no exact sum"


def test_a_baseline_without_the_largest_size_that_ran_is_no_pass():
    report = perf_on(TimedModel(2), baseline=Baseline("mpi", 2, "", (row(1024, 1000),)), maxbytes=2048)
    assert (report.exit_status, report.summary) == (3, "the largest size that ran is not in the baseline")


@pytest.mark.parametrize(("stalling_trials", "status"), [(1, 0), (99, 3)])
def test_a_run_whose_calls_mostly_stall_is_no_pass_unless_that_ends(stalling_trials, status, monkeypatch):
    monkeypatch.setattr("rankproof.collectives.perf.measure._PAUSE_SECONDS", 0)

    class Flapping(TimedModel):
        def run(self, trials):
            result = super().run(trials)
            if result.times and len(self.trials) <= stalling_trials:
                result.times[0] = CallTimes.of_rank(0, 0.0375, (0.001, 0.05, 0.05, 0.05))
            return result

    report = perf_on(Flapping(2), baseline=Baseline("mpi", 2, "", (row(1024, 1000),)))
    assert (report.exit_status, report.summary.startswith("at 1 KiB, most calls are far behind")) == (
        status,
        status == 3,
    )


@pytest.mark.parametrize("least", [1e-9, 100])
def test_the_last_line_gives_the_slowest_of_several_series(least):
    class SlowIntegers(TimedModel):
        def seconds(self, case, ranks):
            return super().seconds(case, ranks) * (2 if case.dtype == "int32" and not case.group else 1)

    assert "(int32 sum)" in perf_on(SlowIntegers(2), dtypes=("float32", "int32"), min_busbw=least).summary
