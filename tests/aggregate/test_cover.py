import itertools
import random
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankproof import UsageError
from rankproof.aggregate import cover_search
from rankproof.aggregate.cover import Box, Overlap, Overrun, check_cover


def tiling(shape, count, rng):
    """Cuts a random box in two until there are `count`, which makes no grid."""
    boxes = [([0] * len(shape), list(shape))]
    for _ in range(count * 2 if shape else 0):
        (start, size), axis = rng.choice(boxes), rng.randrange(len(shape))
        if size[axis] > 1 and len(boxes) < count:
            cut = rng.randrange(1, size[axis])
            boxes.append((start.copy(), size.copy()))
            boxes[-1][0][axis] += cut
            boxes[-1][1][axis] -= cut
            size[axis] = cut
    return boxes


def check(shape, boxes, **options):
    return check_cover(shape, [start for start, _ in boxes], [size for _, size in boxes], **options)


def points(start, size):
    return set(itertools.product(*(range(at, at + n) for at, n in zip(start, size, strict=True))))


@st.composite
def damaged_tilings(draw):
    rng = random.Random(draw(st.integers(0, 2**32)))
    shape = [rng.choice([0, *[1, 2, 4, 5, 6] * 4]) for _ in range(rng.choice([0, 1, 2, 2, 2, 3, 3, 4]))]
    boxes = tiling(shape, rng.randint(1, 25), rng)
    for _ in range(rng.choice([0, 1, 1, 2, 8])):
        damage = rng.choice(["drop", "move", "add"]) if boxes else "add"
        if damage == "drop":
            boxes.pop(rng.randrange(len(boxes)))
        elif damage == "move" and shape:
            rng.choice(rng.choice(boxes))[rng.randrange(len(shape))] += rng.choice([-1, 1])
        else:
            boxes.append(([rng.randint(0, n) for n in shape], [rng.randint(0, 3) for _ in shape]))
    rng.shuffle(boxes)
    return shape, boxes


@pytest.mark.parametrize("small_grid", [1, 6, 1 << 15])
@settings(max_examples=100)
@given(damaged_tilings())
def test_the_faults_are_those_that_counting_every_point_finds(small_grid, example):
    shape, boxes = example
    halving = mock.patch.multiple(cover_search, _SMALL_GRID=small_grid, _CELLS_PER_BOX=0)
    with halving, mock.patch("rankproof.aggregate.cover._FEW", small_grid):
        cover, cut_short = check(shape, boxes, limit=1000), check(shape, boxes, limit=1)
    whole = points([0] * len(shape), shape)
    held = [points(*box) for box in boxes]
    in_gaps = [point for gap in cover.gaps for point in points(gap.offsets, gap.sizes)]
    assert sorted(in_gaps) == sorted(whole.difference(*held))
    shared = {(a, b): held[a] & held[b] & whole for a, b in itertools.combinations(range(len(boxes)), 2)}
    found = {(each.first, each.second): points(each.box.offsets, each.box.sizes) for each in cover.overlaps}
    assert found == {pair: common for pair, common in shared.items() if common}
    assert [each.index for each in cover.overruns] == [
        number
        for number, (start, size) in enumerate(boxes)
        if held[number] - whole
        or any(n < 0 or not 0 <= at <= end for at, n, end in zip(start, size, shape, strict=True))
    ]
    lists = [len(cover.gaps), len(cover.overlaps), len(cover.overruns)]
    assert [len(cut_short.gaps), len(cut_short.overlaps), len(cut_short.overruns)] == [min(n, 1) for n in lists]
    assert cut_short.truncated == (max(lists) > 1)
    assert cover.exact == cut_short.exact == (not any(lists))


def test_a_gap_with_an_equal_overlap_is_found():
    cover = check_cover([4, 4], [[0, 0], [1, 0]], [[2, 4], [2, 4]])
    assert cover.gaps == (Box((3, 0), (1, 4)),)
    assert cover.overlaps == (Overlap(Box((1, 0), (1, 4)), 0, 1),)


def test_a_pinwheel_is_exact_although_no_straight_cut_divides_it():
    assert check_cover([3, 3], [[0, 0], [0, 2], [2, 1], [1, 0], [1, 1]], [[1, 2], [2, 1], [1, 2], [2, 1], [1, 1]]).exact


@pytest.mark.parametrize("half", [2**31, 2**62, 2**63, 10**30])
def test_huge_shapes_neither_overflow_nor_allocate(half):
    shape, sizes = [2 * half] * 3, [[half, 2 * half, 2 * half]] * 2
    assert check_cover(shape, [[0, 0, 0], [half, 0, 0]], sizes).exact
    cover = check_cover(shape, [[0, 0, 0], [half + 1, 0, 0]], sizes)
    assert cover.gaps == (Box((half, 0, 0), (1, 2 * half, 2 * half)),)
    assert cover.overruns == (Overrun(1, Box((half + 1, 0, 0), tuple(sizes[1]))),)


def test_a_scalar_needs_exactly_one_box():
    assert check_cover((), np.zeros((1, 0), int), np.zeros((1, 0), int)).exact
    assert check_cover((), [], []).gaps == (Box((), ()),)
    assert check_cover((), [(), ()], [(), ()]).overlaps == (Overlap(Box((), ()), 0, 1),)


def test_an_empty_box_may_start_at_the_end_but_not_past_it():
    assert check_cover([4], [[0], [4], [2]], [[4], [0], [0]]).exact
    assert check_cover([4], [[0], [5]], [[4], [0]]).overruns == (Overrun(1, Box((5,), (0,))),)


@pytest.mark.parametrize("ndim", [2, 3, 8])
def test_one_box_missing_among_thousands_is_the_one_gap(ndim):
    shape = [10**6] * ndim
    boxes = tiling(shape, 2000, random.Random(ndim))
    assert check(shape, boxes).exact
    start, size = boxes.pop(777)
    assert check(shape, boxes).gaps == (Box(tuple(start), tuple(size)),)


def test_many_overlaps_do_not_hide_a_gap():
    starts = np.tile(np.arange(5000), 2)[:, None]
    cover = check_cover([5001], starts, np.ones_like(starts))
    assert (cover.gaps, len(cover.overlaps), cover.truncated) == ((Box((5000,), (1,)),), 20, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([-1], [], []), "negative"),
        (([4], [[0.5]], [[4]]), "offsets must hold whole numbers"),
        (([4], [[0]], [[4, 1]]), "dimensions"),
        (([4], [[0], [2]], [[4]]), "2 offsets but 1 sizes"),
    ],
)
def test_malformed_boxes_are_refused(arguments, message):
    with pytest.raises(UsageError, match=message):
        check_cover(*arguments)


def test_rows_and_columns_that_each_cover_the_shape_are_not_compared_cell_by_cell():
    count = 20_000
    boxes = [([at, 0], [1, count]) for at in range(count)] + [([0, at], [count, 1]) for at in range(count)]
    cover = check([count, count], boxes)
    assert (cover.gaps, len(cover.overlaps)) == ((), 20)


def test_nested_boxes_are_not_peeled_off_one_by_one():
    sizes = np.arange(1, 50_000).repeat(2).reshape(-1, 2)
    cover = check_cover([49_999, 50_000], np.zeros_like(sizes), sizes)
    assert (cover.gaps, len(cover.overlaps)) == ((Box((0, 49_999), (49_999, 1)),), 20)
