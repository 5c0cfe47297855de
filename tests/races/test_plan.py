"""Which paces and values are planned, and when a rank is late."""

from dataclasses import dataclass
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankproof.backends.mpi.capabilities import MpiCapabilities
from rankproof.backends.protocol import Capabilities
from rankproof.collectives.evidence import Failure, Trial
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.plan.choice import plan_sweep
from rankproof.collectives.plan.skew import DELAYS, lateness, skew_cycle
from rankproof.model.cases import OPS, PACES, PATTERN_VALUES, Case, Partner
from rankproof.model.meaning import round_bytes
from rankproof.units import KIB, MIB


@dataclass
class Everything(Capabilities):
    size: int


def cases(**options):
    return [trial.case for trial in plan_sweep(Options(**options), Everything(3))]


@pytest.mark.parametrize(
    "narrowing", [{}, {"ops": ("scatter",)}, {"dtypes": ("float64",)}, {"max_size": 64}, {"sizes": (40, 4000)}], ids=str
)
def test_standard_has_every_pace_and_kind_of_value_for_each_op_however_it_is_narrowed(narrowing):
    plan = cases(**narrowing)
    for op in narrowing.get("ops", OPS):
        own = [case for case in plan if case.op == op]
        assert {case.pace for case in own} == set(PACES)
        assert {case.values for case in own} >= set(PATTERN_VALUES)
        assert any(case.partner for case in own)
    assert max(max(case.size, case.swapped().size) for case in plan) <= narrowing.get("max_size", 32 * MIB) + 16


def test_bursts_are_small_and_large_and_mix_every_two_ops():
    bursts = [case for case in cases() if case.is_burst]
    assert min(case.size for case in bursts) <= 16 and max(case.size for case in bursts) >= 4 * MIB
    assert {(case.op, case.partner.op) for case in bursts if case.partner} == {(a, b) for a in OPS for b in OPS}


@pytest.mark.parametrize("pace", ["steady", "burst", "skewed"])
def test_a_named_pace_is_the_only_one(pace):
    assert {name for case in cases(paces=(pace,)) for name in PACES[case.pace]} == {pace}


def test_the_first_cases_of_a_soak_have_every_pace_and_kind_of_value():
    first = cases(duration=60.0)[:12]
    assert {case.pace for case in first} == set(PACES) and {case.values for case in first} >= set(PATTERN_VALUES)


@given(st.sampled_from([KIB, 4 * MIB]), st.integers(0, 10**6))
def test_a_mixed_burst_has_each_size_after_each(large, serial):
    case = Case("all_gather", "uint8", 16, pace="burst", partner=Partner("all_gather", large))
    counts = [case.call_at(serial + offset).count for offset in range(case.depth + 1)]
    assert set(pairwise(counts)) == {(a, b) for a in (16, large) for b in (16, large)}


@given(st.integers(0, 2**64 - 1), st.integers(0, 10**6), st.integers(2, 8))
def test_each_rank_in_turn_is_late_by_microseconds_up_to_tens_of_milliseconds(seed, first, ranks):
    calls = range(first, first + skew_cycle(ranks))
    waits = [[lateness(seed, serial, place, ranks) for place in range(ranks)] for serial in calls]
    assert all(sum(map(bool, call)) <= 1 for call in waits)
    for own in zip(*waits, strict=True):
        late = sorted(filter(None, own))
        assert len(late) == len(DELAYS) - 1 and late[0] <= 10e-6 and 20e-3 <= late[-1] <= 40e-3


def test_with_many_ranks_the_large_bursts_shrink_to_fit():
    bursts = [trial.case for trial in plan_sweep(Options(profile="quick"), Everything(64)) if trial.case.is_burst]
    assert max(round_bytes(case, 64) for case in bursts) <= 64 * MIB
    assert max(case.size for case in bursts if case.op == "all_gather" and not case.partner) == 64 * KIB


def test_where_the_library_lacks_the_sum_another_reduction_gets_the_paces():
    plan = plan_sweep(Options(ops=("all_reduce",), dtypes=("bool",)), MpiCapabilities(2))
    assert {trial.case.pace for trial in plan if trial.case.reduce == "land"} == set(PACES)


def test_a_mixed_burst_whose_other_call_fails_later_in_a_soak_counts_once():
    case, ledger = Case("all_gather", "int32", 4, pace="burst", partner=Partner("all_to_all", 4096)), Ledger()
    ledger.add_run(Trial(case, 1), None, again=False)
    ledger.add_run(Trial(case, 1), Failure(case.swapped(), 0, 16, 1, 1, ((0, 1),)), again=True)
    ledger.add_run(Trial(case, 1), None, again=True)
    assert [(ledger.tally(call).passed, ledger.tally(call).failed) for call in (case, case.swapped())] == [
        (0, 0),
        (0, 1),
    ]
    assert ledger.failures[case.swapped()].calls == 2
