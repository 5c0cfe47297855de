from fractions import Fraction
from functools import reduce

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rankproof.collectives.payload.values import Recipe, why_inexact
from rankproof.model.cases import DTYPES, OPEN_VALUES
from rankproof.model.meaning import fold

POSITIONS = np.arange(300)
DATA = [
    (dtype.name, reduction, values)
    for dtype in DTYPES.values()
    for reduction in dtype.reductions
    for values in dtype.value_sets(reduction)
    if values not in OPEN_VALUES
]


def inputs(dtype, reduction, values, size, positions=POSITIONS):
    return [Recipe(0, dtype, reduction, values, size).contribution(rank, positions) for rank in range(size)]


@given(st.sampled_from(DATA), st.integers(2, 9).flatmap(lambda size: st.permutations(range(size))))
def test_every_kind_of_value_reduces_to_the_same_bytes_in_any_order(data, order):
    size, reduction = len(order), data[1]
    if why_inexact(data[0], reduction, size) is None:
        given_ = inputs(*data, size)
        result = fold(reduction, (given_[rank] for rank in order), size)
        assert result.tobytes() == Recipe(0, *data, size).result(POSITIONS).tobytes()


@given(
    st.sampled_from([each for each in DATA if each[1] == "sum" and each[2] in ("full", "subnormal")]), st.integers(2, 9)
)
def test_only_unsigned_sums_differ_from_the_true_sum_and_they_wrap(data, size):
    dtype = DTYPES[data[0]]
    exactly = int if dtype.is_integer else lambda value: Fraction(complex(value).real)
    true = reduce(np.add, (np.array([exactly(value) for value in each], object) for each in inputs(*data, size)))
    result = [exactly(value) for value in Recipe(0, *data, size).result(POSITIONS)]
    if dtype.family == "unsigned":
        assert max(true) >= 2**dtype.digits
        true %= 2**dtype.digits
    assert result == list(true)


def test_the_values_reach_the_ends_of_their_types():
    assert inputs("uint64", "max", "full", 2)[0].max() > 2**63 > inputs("uint64", "max", "whole", 2)[0].max()
    assert Recipe(0, "float16", "sum", "full", 2).result(POSITIONS).max() > 50_000
    assert 0 < np.abs(inputs("float32", "sum", "subnormal", 2)[0]).min() < np.finfo("float32").smallest_normal
    assert np.isinf(inputs("float64", "min", "infinite", 2)[0]).any()
