from dataclasses import dataclass

import pytest

from rankproof.collectives.options import Options
from rankproof.collectives.plan.choice import plan_sweep
from rankproof.collectives.plan.footprint import check_fits
from rankproof.collectives.plan.switches import switches
from rankproof.errors import UsageError
from rankproof.model.cases import DTYPES, OPS
from rankproof.units import GIB, KIB, MIB


@dataclass
class Everything:
    size: int

    def apis(self, op):
        return ("plain",)

    def why_unsupported(self, case):
        return None


def plan(ranks=2, **options):
    """The steady ladder of plain values. `tests/races` has the rest of the plan."""
    trials = plan_sweep(Options(**options, paces=("steady",)), Everything(ranks))
    return [trial for trial in trials if trial.case.values == "whole"]


def sizes_of(trials, op, dtype):
    return {trial.case.size for trial in trials if (trial.case.op, trial.case.dtype) == (op, dtype)}


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_standard_runs_every_op_beside_every_switch_and_power_of_two(ranks):
    trials = plan(ranks)
    mesh = [32 * KIB * wires for wires in (1, 2, 3, 4)]
    others = [12288, 1920, 81920 // ranks // 4 * 4, 2 * ranks * MIB, 3 * ranks * 256 * KIB]
    wanted = {size + step for size in [*mesh, *others, *(1 << k for k in range(3, 26))] for step in (-4, 0, 4)}
    for op in OPS:
        assert wanted <= sizes_of(trials, op, "int32")
    assert min(trial.calls for trial in trials) >= 2
    assert len({trial.case for trial in trials}) == len(trials)


def test_gathers_of_bytes_leave_every_remainder_for_one_to_four_wires_small_and_large():
    for profile, floors in (("quick", [0]), ("standard", [0, 64 * KIB, MIB])):
        sizes = sizes_of(plan(3, profile=profile), "all_gather", "uint8")
        for wires in (1, 2, 3, 4):
            for floor in floors:
                assert {size % (2 * wires) for size in sizes if size > floor} == set(range(2 * wires))


def test_every_dtype_and_reduction_is_run_with_int32_first():
    cases = [trial.case for trial in plan(profile="quick")]
    assert (cases[0].op, cases[0].dtype, cases[0].reduce) == ("all_reduce", "int32", "sum")
    pairs = {(case.dtype, case.reduce) for case in cases if case.op == "reduce_scatter"}
    assert pairs == {(name, reduction) for name, dtype in DTYPES.items() for reduction in dtype.reductions}


def test_a_named_dtype_gets_the_whole_ladder_up_to_the_largest_size():
    sizes = sizes_of(plan(dtypes=("int16", "float64"), max_size=8 * MIB), "scatter", "float64")
    assert {8 * MIB - 8, 8 * MIB, 8 * MIB + 8} <= sizes
    assert max(sizes) == 8 * MIB + 8


def test_sizes_and_repeat_are_taken_exactly():
    trials = plan(3, ops=("all_reduce",), dtypes=("int32",), reductions=("sum",), sizes=(4, 32 * KIB), repeat=7)
    assert [(trial.case.count, trial.calls) for trial in trials] == [(1, 7), (8192, 7)]


def test_every_rank_gets_to_be_the_root():
    for options in ({"profile": "quick"}, {"sizes": (64,), "dtypes": ("int32",), "ops": ("gather",)}):
        assert {trial.case.root for trial in plan(4, **options) if trial.case.op == "gather"} == {0, 1, 2, 3}


def test_pieces_shrink_by_default_so_that_thousands_of_ranks_fit():
    trials = plan(4096, ops=("all_to_all", "all_reduce"), dtypes=("int32",), reductions=("sum",))
    assert max(sizes_of(trials, "all_to_all", "int32")) == 32 * KIB + 4
    assert max(sizes_of(trials, "all_reduce", "int32")) == 32 * MIB + 4


def test_a_plan_that_cannot_fit_is_refused_with_the_op_that_needs_most():
    check_fits(Options(sizes=(GIB,), ops=("all_reduce",)), 4, 4, 10 * GIB)
    with pytest.raises(UsageError, match=r"all_to_all of 1 GiB needs 32\.6 GiB"):
        check_fits(Options(sizes=(GIB,)), 4, 4, 10 * GIB)


def test_every_switch_cites_its_source_and_names_real_ops():
    assert all(switch.source and set(switch.ops) <= set(OPS) and switch.counts(3, 4) for switch in switches())
