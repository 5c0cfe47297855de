import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankproof import UsageError, assemble_shards
from rankproof.aggregate import CoverError


@st.composite
def nearly_whole(draw):
    shards, total = [], 0
    for values in draw(st.lists(st.lists(st.integers(), max_size=3), max_size=5)):
        shards.append([total + draw(st.sampled_from([0] * 8 + [-1, 1])), values])
        total += len(values)
    return draw(st.permutations(shards)), total + draw(st.sampled_from([0, 0, 0, 1]))


@given(nearly_whole())
def test_shards_join_exactly_when_each_position_is_filled_once(example):
    shards, total = example
    placed = sorted((start + offset, value) for start, values in shards for offset, value in enumerate(values))
    whole = [position for position, _ in placed] == list(range(total)) and all(0 <= at <= total for at, _ in shards)
    assert assemble_shards(shards, total) == ([value for _, value in placed] if whole else None)


def test_the_strict_form_names_each_gap_overlap_and_overrun():
    with pytest.raises(CoverError) as caught:
        assemble_shards([[-1, [0, 0]], [2, [0, 0]], [3, [0]], [5, [0, 0]]], 6, strict=True)
    assert str(caught.value) == (
        "the shards do not cover [0:6] exactly once: gap at [1:2]; gap at [4:5]; "
        "overlap at [3:4] between shards 1 and 2; overrun by shard 0 at [-1:1]; overrun by shard 3 at [5:7]"
    )


def test_the_strict_form_names_hundreds_of_gaps():
    with pytest.raises(CoverError) as caught:
        assemble_shards([[2 * place, [0]] for place in range(200)], 400, strict=True)
    assert [gap.offsets for gap in caught.value.cover.gaps] == [(2 * place + 1,) for place in range(200)]


def test_a_huge_total_is_never_allocated():
    assert assemble_shards([[0, [1]]], 10**30) is None


def test_arrays_join_along_their_first_axis_and_keep_their_dtype_and_bits():
    whole = np.array([[0, -0.0], [np.nan, np.inf], [4, 5]], np.float16)
    joined = assemble_shards([(np.int64(1), whole[1:]), (3, []), (0, whole[:1]), (1, np.zeros(0))], 3)
    assert (joined.dtype, joined.shape, joined.tobytes()) == (whole.dtype, whole.shape, whole.tobytes())


def test_the_result_is_a_copy():
    for values in ([1], np.ones(1)):
        assemble_shards([[0, values]], 1)[0] = 7
        assert values[0] == 1


@pytest.mark.parametrize(
    ("shards", "total", "message"),
    [
        ([], -1, "total must not be negative"),
        ([], "4", "total must be a whole number"),
        ([[0.5, [1]]], 1, "start of shard 0"),
        ([[0, 1]], 1, "must be a list or an array"),
        ([0, [1]], 1, r"shard 0 must be \[start, values\]"),
        ([[0, np.ones((1, 2))], [1, np.ones((1, 3))]], 2, "different shapes"),
        ([[0, np.array([2**60 + 1])], [1, np.ones(1)]], 2, "no one dtype"),
        ([[0, np.array(["a"])], [1, np.ones(1)]], 2, "no one dtype"),
    ],
)
def test_bad_input_gets_an_error_that_names_it(shards, total, message):
    with pytest.raises(UsageError, match=message):
        assemble_shards(shards, total)
