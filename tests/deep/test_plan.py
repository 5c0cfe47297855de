"""The deep profile's plan, against a back end that only says what it offers."""

from collections import defaultdict
from dataclasses import replace
from functools import cache
from itertools import combinations

import pytest

from rankproof.backends.protocol import why_malformed
from rankproof.collectives.options import Options
from rankproof.collectives.plan.algorithms import check_forced
from rankproof.collectives.plan.axes import explore, join
from rankproof.collectives.plan.choice import plan_sweep
from rankproof.collectives.plan.halted import likely_to_halt
from rankproof.errors import UsageError
from rankproof.model.cases import LAYOUTS, Case

AXES = "dtype reduce values input_layout output_layout api mode in_place uneven group root".split()


class Capabilities:
    size = 3

    def apis(self, op):
        return ("plain", "v")

    def modes(self, op):
        return ("blocking", "in-flight", "persistent")

    def why_unsupported(self, case):
        if case.uneven and case.api == "plain":
            return "uneven pieces need the v form"
        return why_malformed(case, self, has_output=not case.in_place)


@cache
def plan(backend="gloo", **options):
    return [trial.case for trial in plan_sweep(Options(backend=backend, profile="deep", **options), Capabilities())]


def pairs(case):
    return combinations([(axis, getattr(case, axis)) for axis in AXES], 2)


@pytest.mark.parametrize("op", ["reduce_scatter", "gather"])
def test_every_pair_of_settings_that_can_meet_does_so_at_a_small_and_a_large_size(op):
    # One repeat is so dear here that nothing is left for the fuller combinations.
    options = {"ops": (op,), "dtypes": ("int32", "float16", "uint16"), "repeat": 1_000_000}
    space = explore(op, Options(**options), Capabilities(), lambda case: Capabilities().why_unsupported(case) is None)
    data, forms, places, _ = space.factors
    rows = [(d, f, places[0]) for d in data for f in forms[::7]] + [(data[0], f, p) for f in forms for p in places]
    possible = {pair for row in rows for pair in pairs(space.case(join(row)))}
    sizes = defaultdict(set)
    for case in plan(**options):
        for pair in pairs(case) if case.count and Capabilities().why_unsupported(case) is None else ():
            sizes[pair].add("small" if case.size < 1024 else "large" if case.size > 65536 else "between")
    assert len(possible) > 400
    assert [pair for pair in possible if not sizes[pair] >= {"small", "large"}] == []


def test_two_forms_also_meet_in_a_dtype_that_no_library_refuses():
    cases = plan(ops=("gather",), dtypes=("int32", "uint16", "float8_e5m2"), repeat=1_000_000)
    met = {(case.input_layout, case.output_layout) for case in cases if case.dtype == "int32" and case.count}
    assert len(met) == len(LAYOUTS) ** 2


def test_every_layout_and_mode_is_also_tried_empty():
    empty = [case for case in plan(ops=("gather",), dtypes=("int32",), max_size=65536) if not case.count]
    assert {case.output_layout for case in empty} == set(LAYOUTS)
    assert {case.mode for case in empty} == set(Capabilities().modes("gather"))


def test_a_narrow_sweep_spends_its_budget_on_fuller_combinations():
    def forms(cases):
        chosen = (case for case in cases if (case.op, case.dtype) == ("gather", "int32"))
        return {(case.input_layout, case.output_layout, case.api, case.mode, case.uneven) for case in chosen}

    narrow = forms(plan(ops=("gather",), dtypes=("int32",), max_size=65536))
    assert len(narrow) == 7 * 7 * 2 * 3 + 5 * 5 * 3
    assert len(forms(plan(ops=("gather", "scatter"), max_size=65536))) < len(narrow)


def test_the_plan_depends_on_nothing_but_the_options():
    options = {"ops": ("all_reduce",), "dtypes": ("uint8",), "max_size": 64}
    assert plan.__wrapped__(**options) == plan(**options) != plan(**options, seed=1)


def test_sizes_are_exactly_those_asked_for():
    assert {case.size for case in plan(ops=("all_reduce",), dtypes=("int32",), sizes=(24, 600))} == {24, 600}


def test_a_forced_algorithm_gets_only_the_calls_that_reach_it():
    cases = plan(backend="mpi", dtypes=("int32",), forced=(("MPIR_CVAR_IGATHERV_INTRA_ALGORITHM", "sched_linear"),))
    assert {(case.op, case.api) for case in cases} == {("gather", "v")}
    assert {case.mode for case in cases} == {"in-flight", "persistent"}


@pytest.mark.parametrize(
    "variable", [("LD_PRELOAD", "x"), ("OMPI_MCA_coll", "/tmp/x"), ("NCCL_ALGO", "a b"), ("MPIR_CVAR_X", "ring")]
)
def test_a_token_can_set_no_variable_but_an_algorithms(variable):
    with pytest.raises(UsageError, match="forces no algorithm"):
        check_forced(Options(backend="mpi", forced=(variable,)))


def test_a_form_that_hung_is_left_out_and_nothing_else():
    hung = Case("send_recv", "int32", 35, mode="waited-twice")
    skips = likely_to_halt({hung})
    assert skips(replace(hung, dtype="uint8", count=9, input_layout="offset"))
    assert not skips(replace(hung, mode="in-flight"))
    assert not skips(replace(hung, op="gather"))


def test_after_two_plain_hangs_the_smaller_sizes_still_run():
    hung = Case("all_gather", "int32", 1000)
    assert not likely_to_halt({hung})(replace(hung, count=2000))
    skips = likely_to_halt({hung, replace(hung, count=1001)})
    assert skips(replace(hung, count=2000))
    assert not skips(replace(hung, count=999))
