from fractions import Fraction
from functools import reduce
from math import prod
from operator import and_, or_, xor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankproof.collectives.payload.markers import POISON
from rankproof.collectives.payload.messages import Payload
from rankproof.collectives.payload.stream import Segment, Windows, read_joined
from rankproof.collectives.payload.values import Recipe, why_inexact
from rankproof.model.cases import DTYPES, OPS, REDUCING_OPS, Case
from rankproof.model.meaning import fold, has_input

PAIRS = [(name, reduction) for name, dtype in DTYPES.items() for reduction in dtype.reductions]
EXACT = {
    "sum": sum,
    "avg": lambda values: sum(values) / len(values),
    "prod": prod,
    "max": max,
    "min": min,
    "band": lambda values: reduce(and_, values),
    "bor": lambda values: reduce(or_, values),
    "bxor": lambda values: reduce(xor, values),
    "land": all,
    "lor": any,
    "lxor": lambda values: sum(map(bool, values)) % 2,
}


def exactly(array):
    return array.tolist() if array.dtype.kind in "iub" else [Fraction(x) for x in array.astype(np.float64).tolist()]


@pytest.mark.parametrize("ranks", [2, 3, 4, 19])
def test_every_reduction_is_exact_in_any_order_and_never_overflows(ranks):
    positions, random = np.arange(1000, 1120), np.random.default_rng(ranks)
    for dtype, reduction in PAIRS:
        if why_inexact(dtype, reduction, ranks):
            continue
        recipe = Recipe(7, dtype, reduction, "whole", ranks)
        inputs, result = [recipe.contribution(rank, positions) for rank in range(ranks)], recipe.result(positions)
        for _ in range(3):
            shuffled = [inputs[rank] for rank in random.permutation(ranks)]
            assert fold(reduction, shuffled, ranks).tobytes() == result.tobytes(), (dtype, reduction)
        if DTYPES[dtype].family != "complex":
            by_hand = [EXACT[reduction](column) for column in zip(*map(exactly, inputs), strict=True)]
            assert exactly(result) == by_hand, (dtype, reduction)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64"])
def test_an_average_is_checked_only_where_a_rounded_reciprocal_gives_the_same(dtype):
    kind = DTYPES[dtype].numpy
    checked = [ranks for ranks in range(2, 50) if why_inexact(dtype, "avg", ranks) is None]
    assert {2, 3, 4, 8} <= set(checked)
    for ranks in checked:
        recipe, positions = Recipe(0, dtype, "avg", "whole", ranks), np.arange(500)
        scaled = [recipe.contribution(rank, positions) * np.array(1 / ranks).astype(kind) for rank in range(ranks)]
        assert (fold("sum", scaled, ranks) == recipe.result(positions)).all()
    assert 49 not in checked or dtype != "float64"


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64"])
def test_inputs_and_sums_use_the_last_bit_of_the_mantissa(dtype):
    recipe, positions = Recipe(0, dtype, "sum", "whole", 3), np.arange(400)
    for values in (recipe.contribution(1, positions), recipe.result(positions)):
        assert (values.view(f"u{values.itemsize}") & 1).any()


def test_a_few_one_element_calls_see_every_one_of_1024_ranks_in_bfloat16():
    payload = Payload(Case("all_reduce", "bfloat16", 1, "sum"), 0, 1024)
    recipe = payload.tables.recipe
    positions = np.array([payload.windows(serial).first // 2 for serial in range(recipe.positions_to_see_all)])
    assert len(positions) < 100
    assert all(recipe.contribution(rank, positions).astype(float).any() for rank in range(1024))


def by_definition(op, inputs, rank, root, count):
    size, mine = len(inputs), slice(rank * count, (rank + 1) * count)
    return {
        "all_reduce": lambda: sum(inputs),
        "reduce": lambda: sum(inputs) if rank == root else [],
        "reduce_scatter": lambda: sum(inputs)[mine],
        "all_gather": lambda: np.concatenate(inputs),
        "gather": lambda: np.concatenate(inputs) if rank == root else [],
        "broadcast": lambda: inputs[root] if rank != root else [],
        "scatter": lambda: inputs[root][mine],
        "all_to_all": lambda: np.concatenate([data[mine] for data in inputs]),
        "send_recv": lambda: inputs[(rank - root - 1) % size],
    }[op]()


@given(st.sampled_from(OPS), st.integers(0, 40_000), st.integers(2, 5), st.integers(0, 9), st.integers(0, 10**6))
def test_the_expected_output_is_the_op_applied_to_the_inputs(op, count, ranks, root, serial):
    root %= ranks - (op == "send_recv")
    case = Case(op, "int32", count, "sum" if op in REDUCING_OPS else None, root)
    payload = Payload(case, 3, ranks)
    inputs = [payload.input(serial, rank).read().view(np.int32) for rank in range(ranks)]
    assert all(len(each) == 0 for rank, each in enumerate(inputs) if not has_input(case, rank))
    for rank in range(ranks):
        expected = read_joined(payload.output(serial, rank)).view(np.int32)
        assert np.array_equal(expected, by_definition(op, inputs, rank, root, count))


@pytest.mark.parametrize("case", [Case("all_gather", "int32", 1 << 20), Case("all_reduce", "float32", 1 << 20, "sum")])
def test_no_frame_repeats_across_positions_ranks_calls_or_seeds(case):
    frames = [
        frame[:16].tobytes()
        for seed, serial, rank in [(0, 0, 0), (0, 0, 1), (0, 0, 2), (1, 0, 0)]
        for frame in Payload(case, seed, 3).input(serial, rank).read().reshape(-1, 65536)
    ]
    assert len(set(frames)) == len(frames)
    payload = Payload(case, 0, 3)
    calls = [payload.input(serial, 0).read(0, 1 << 18).view(np.uint32) for serial in range(8)]
    assert all((a == b).mean() < 0.001 for i, a in enumerate(calls) for b in calls[:i])


def test_moved_bytes_are_never_zero_or_poison_and_read_as_finite_floats():
    data = Payload(Case("broadcast", "uint8", 1 << 19), 0, 2).input(0, 0).read()
    assert not np.isin(data, [0, POISON]).any()
    for name in ("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"):
        assert np.isfinite(data.view(DTYPES[name].numpy).astype(np.float64)).all()


@given(st.integers(0, 500), st.integers(1, 500), st.data())
def test_a_segment_recognises_itself_and_no_buffer_with_one_bit_changed(start, length, data):
    table = np.random.default_rng(0).bytes(97 + 16)
    windows = Windows(first=5, step=21, block=16, period=97)
    segment = Segment(table, windows, start, length)
    written = segment.read()
    assert written.tobytes() == bytes(table[at] for at in windows.locate(np.arange(start, start + length)))
    assert segment.is_at(written.data, 0)
    written[data.draw(st.integers(0, length - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert not segment.is_at(written.data, 0)
