"""Special values: they are really there, and their sums are still exact."""

from itertools import groupby, permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankproof.collectives.payload.markers import POISON
from rankproof.collectives.payload.messages import Payload
from rankproof.collectives.payload.stream import read_joined
from rankproof.model.cases import DTYPES, PATTERN_VALUES, Case

SEEDS = st.integers(0, 2**64 - 1)
SUMMED = [name for name, dtype in DTYPES.items() if "special" in dtype.value_sets("sum") and "sum" in dtype.reductions]
# All ones, the sign bit, and float32's infinity, quiet NaN, signalling NaN and largest subnormal.
WORDS = (0xFFFFFFFF, 0x80000000, 0x7F800000, 0x7FC00000, 0x7F800001, 0x007FFFFF)


def moved(dtype, values, seed=0, size=1 << 18, serial=0):
    case = Case("broadcast", dtype, size // DTYPES[dtype].size, values=values)
    return Payload(case, seed, 2).input(serial, 0).read()


@pytest.mark.parametrize("dtype", [name for name in DTYPES if name != "bool"])
def test_moved_data_of_any_dtype_holds_each_word_on_and_off_its_alignment(dtype):
    data = moved(dtype, "special")
    for offset in (0, 1):
        assert np.isin(WORDS, data[offset:][: len(data) - 4].view(np.uint32)).all()


@pytest.mark.parametrize("byte", [0, 0xFF])
def test_runs_are_longer_than_a_page(byte):
    data = moved("float32", "runs", size=1 << 20).tobytes()
    assert max(len(list(run)) for value, run in groupby(data) if value == byte) >= 16384


@given(SEEDS, st.sampled_from(["uint8", "int32", "bfloat16", "float64"]), st.sampled_from(PATTERN_VALUES))
def test_across_two_calls_almost_no_word_could_stay_poison_unnoticed(seed, dtype, values):
    first, second = (moved(dtype, values, seed, 4096, serial) for serial in range(2))
    assert not ((first == POISON) & (second == POISON)).reshape(-1, 2).all(axis=1).any()


@given(SEEDS, st.sampled_from(SUMMED), st.sampled_from(PATTERN_VALUES), st.integers(2, 4), st.integers(0, 10**6))
def test_sums_of_special_values_are_the_same_in_any_order(seed, dtype, values, ranks, serial):
    payload, kind = Payload(Case("all_reduce", dtype, 600, "sum", values=values), seed, ranks), DTYPES[dtype]
    inputs = [payload.input(serial, rank).read().view(kind.real.numpy) for rank in range(ranks)]
    expected = read_joined(payload.output(serial, 0)).view(kind.real.numpy)
    for first, *others in permutations(inputs):
        total = sum(others, first)
        is_nan = total != total
        assert (is_nan == (expected != expected)).all() and total[~is_nan].tobytes() == expected[~is_nan].tobytes()
