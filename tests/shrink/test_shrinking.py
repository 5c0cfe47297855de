from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from rankproof.collectives.shrink.axes import simplify
from rankproof.collectives.shrink.sizes import Pattern, find_end, find_pattern, find_smallest
from rankproof.model.cases import Case


def trying(is_wrong):
    return lambda items: {item: is_wrong(item) for item in items}


@given(st.integers(1, 10**7), st.integers(1, 32), st.data())
def test_the_exact_boundary_and_pattern_are_found(onset, modulus, data):
    remainders = data.draw(st.sets(st.integers(0, modulus - 1), min_size=1))

    def is_wrong(count):
        return count >= onset and count % modulus in remainders

    smallest = next(count for count in range(onset, onset + modulus) if is_wrong(count))
    seen = smallest + modulus * data.draw(st.integers(0, 10**5))
    pattern = find_pattern(trying(is_wrong), seen, 64, [])
    assert all((count % pattern.modulus in pattern.remainders) == is_wrong(count) for count in range(seen, seen + 99))
    assert find_smallest(trying(is_wrong), seen, pattern) == smallest


@given(st.integers(1, 10**6), st.integers(0, 10**6))
def test_the_end_of_a_band_is_found(first, width):
    fails = trying(lambda count: first <= count <= first + width)
    assert find_end(fails, first, 10**7, Pattern()) == first + width
    assert find_end(fails, first, first + width, Pattern()) is None


def test_patterns_read_plainly():
    assert Pattern(2, frozenset({1})).words(4, 3) == "only when the count is odd"
    assert Pattern(3, frozenset({1, 2})).words(4, 3) == "only when the count is no multiple of the 3 ranks"
    assert Pattern(32, frozenset(range(1, 32))).words(4, 3) == "only when the count is no multiple of 32 (128 bytes)"
    assert find_pattern(trying(lambda count: count % 1024 == 0), 2048, 64, [4096, 3072]) == Pattern(1024)


def test_only_the_axes_that_matter_are_kept():
    case = Case("gather", "int32", 12, output_layout="column", input_layout="offset", mode="async", group=(1, 0))
    fails = trying(lambda tried: tried.output_layout in ("strided", "column") and tried.mode == "async")
    simplest, conditions = simplify(fails, case, [case])
    assert simplest == replace(case, input_layout="contiguous", group=None)
    assert [condition.words() for condition in conditions] == [
        "when the output is not contiguous (strided or column)",
        "when the call is async",
    ]
