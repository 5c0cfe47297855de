"""Against plain definitions in exact fractions."""

import itertools
import math
import pickle
import struct
import subprocess
import sys
from decimal import Decimal
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankproof import UsageError, reduce_slots, replica_mean
from rankproof.aggregate import WorkerError, reduce_slot_arrays

INF, NAN = math.inf, math.nan
floats = st.floats(allow_nan=False, allow_infinity=False) | st.sampled_from([1e16, -1e16, 0.1, 1e308, -1e308, 5e-324])
numbers = floats | st.integers(-(10**40), 10**40)


def rounded(exact):
    try:
        return float(exact) + 0.0
    except OverflowError:
        return INF if exact > 0 else -INF


def plain_sum(values):
    exact = sum(map(Fraction, values))
    return rounded(exact) if any(isinstance(value, float) for value in values) else int(exact)


def plain_mean(values, weights=None):
    weights = [Fraction(weight) for weight in weights or [1] * len(values)]
    pairs = zip(values, weights, strict=True)
    return rounded(sum(Fraction(value) * weight for value, weight in pairs) / sum(weights)) if any(weights) else None


def plain_slots(rows):
    return [[slot, plain_sum([row[2] for row in rows if row[0] == slot])] for slot in sorted({row[0] for row in rows})]


def hard_table(kind, rows, columns):
    rng = np.random.default_rng(rows)
    shape = (rows, columns)
    signs = rng.choice([-1.0, 1.0], shape)
    return {
        "normal": lambda: rng.normal(size=shape),
        "any exponent": lambda: signs * np.ldexp(rng.random(shape), rng.integers(-1074, 1025, shape)),
        "ties": lambda: signs * np.ldexp(1.0, rng.choice([0, 1, -52, -53, -54, -105, -106, -107, -160, -300], shape)),
        "neighbours": lambda: 1 + rng.integers(-4, 5, shape) * 2.0**-53,
        "cancelling": lambda: signs * rng.choice([1e16, 0.1, 1e100, 1e-100, 0.0], shape),
        "subnormal": lambda: signs * np.ldexp(rng.random(shape), rng.integers(-1074, -1010, shape)),
        "huge": lambda: signs * rng.choice([1e308, sys.float_info.max, 2.0**1019, 2.0**970, 1.0], shape),
    }[kind]()


HARD = ["normal", "any exponent", "ties", "neighbours", "cancelling", "subnormal", "huge"]


@given(st.lists(st.tuples(st.sampled_from([-3, 0, 2, 10, 10**30]), st.text(max_size=1), numbers)), st.randoms())
def test_slot_sums_are_the_exact_sums_rounded_once_in_any_order(rows, rng):
    assert repr(reduce_slots(rows)) == repr(reduce_slots(rng.sample(rows, len(rows)))) == repr(plain_slots(rows))


@given(st.lists(st.tuples(st.integers(-2, 2) | st.integers(-(2**63), 2**63 - 1), st.integers(0, 3), floats)))
def test_rows_in_a_structured_array_give_what_a_list_gives(rows):
    assert repr(reduce_slots(np.array(rows, "i8,i4,f8"))) == repr(plain_slots(rows))


@given(st.sampled_from(["int8", "int64", "uint8", "uint64"]), st.data())
def test_integer_arrays_never_wrap(dtype, data):
    whole = st.integers(np.iinfo(dtype).min, np.iinfo(dtype).max) | st.just(int(np.iinfo(dtype).max))
    rows = data.draw(st.lists(st.tuples(whole, st.just(0), whole), min_size=1))
    assert repr(reduce_slots(np.array(rows, dtype))) == repr(plain_slots(rows))


@pytest.mark.parametrize("kind", HARD)
@pytest.mark.parametrize("count", [1, 2, 3, 6, 33])
def test_array_sums_and_means_are_exact_on_hard_values(kind, count):
    table = hard_table(kind, count, 600 // count)
    columns = table.T.tolist()
    sums = np.array([plain_sum(column) for column in columns]).tobytes()
    assert reduce_slots([[0, "a", row] for row in table])[0][1].tobytes() == sums
    slots = np.tile(np.arange(len(columns)) * 1000, count)
    assert reduce_slot_arrays(slots, None, table.ravel())[1].tobytes() == sums
    for weights in (None, [3 + 1000 * n for n in range(count)], [0.1 * (n + 1) for n in range(count)]):
        means = np.array([plain_mean(column, weights) for column in columns])
        assert replica_mean(table, weights).tobytes() == means.tobytes()


def test_many_rows_in_slots_of_very_different_lengths_match_fsum():
    rng = np.random.default_rng(0)
    slots = np.concatenate([rng.integers(0, 3000, 60_000), np.full(70_000, 1500), np.full(70_000, 4000)])
    values = rng.normal(size=(len(slots), 2)) * 10.0 ** rng.integers(-20, 20, (len(slots), 2))
    found, sums = reduce_slot_arrays(slots, None, values)
    for lane in range(2):
        groups = {}
        for slot, value in zip(slots.tolist(), values[:, lane].tolist(), strict=True):
            groups.setdefault(slot, []).append(value)
        assert found.tolist() == sorted(groups)
        assert sums[:, lane].tolist() == [math.fsum(groups[slot]) for slot in sorted(groups)]


def test_a_small_value_survives_between_two_that_cancel():
    for order in itertools.permutations([1e16, -1e16, 0.1]):
        assert reduce_slots([[7, "a", value] for value in order]) == [[7, 0.1]]


@given(st.lists(st.tuples(numbers, st.integers(0, 10**6) | st.floats(0, 1e300))))
def test_the_mean_is_the_exact_mean_rounded_once(pairs):
    values, weights = [value for value, _ in pairs], [weight for _, weight in pairs]
    assert replica_mean(values) == plain_mean(values)
    assert replica_mean(values, weights) == plain_mean(values, weights)


def test_the_mean_does_not_overflow():
    assert replica_mean([1e308, 1e308]) == replica_mean([1e308, 1e308], [1e308, 1e308]) == 1e308
    assert replica_mean([10**400, 10**400 + 2]) == 10**400 + 1
    assert replica_mean(np.full((2, 1), 2**63 - 1)).tolist() == [2.0**63]
    assert replica_mean(np.full((2, 1), 60000, np.float16)).tolist() == [60000]


def test_a_replica_with_no_tokens_is_left_out_even_if_its_loss_is_nan():
    assert replica_mean([2.0, NAN, 5.0], weights=[2, 0, 1]) == 3
    assert replica_mean([NAN], weights=[0]) is None


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1.0, -NAN], NAN),
        ([INF, -INF, 1.0], NAN),
        ([INF, 1.0], INF),
        ([-INF, 1e308, 1e308], -INF),
        ([-0.0, -0.0], 0.0),
    ],
)
def test_nans_infinities_and_zeros_have_one_result_in_every_form(values, expected):
    for order in itertools.permutations(values):
        results = [
            reduce_slots([[0, 0, value] for value in order])[0][1],
            reduce_slots(np.array([[0, 0, value] for value in order]))[0][1],
            reduce_slots([[0, 0, [value]] for value in order])[0][1][0],
            replica_mean(order),
            replica_mean([[value] for value in order], [2] * len(order))[0],
        ]
        assert {struct.pack("d", result) for result in results} == {struct.pack("d", expected)}


@pytest.mark.parametrize(
    ("values", "total"),
    [
        ([np.int8(100), np.int8(100), True], 201),
        ([np.float32(0.5), 1], 1.5),
        ([Fraction(1, 3), Decimal("0.1")], Fraction(13, 30)),
        ([1e16 + 1j, 0.1, -1e16], 0.1 + 1j),
        ([np.array([complex(1, INF)]), np.array([1.0])], [complex(2, INF)]),
        ([np.array([256], ml_dtypes.bfloat16), np.array([1], ml_dtypes.bfloat16)], [257.0]),
        ([np.array([2**62 + 1]), np.array([-(2.0**62)])], [1.0]),
        ([np.array([2], np.uint64), np.array([-1])], [1]),
        ([[2**63 + 1, -1], [10**30, 1]], [10**30 + 2**63 + 1, 0]),
        ([np.zeros((0, 2)), np.zeros((0, 2))], []),
    ],
)
def test_values_of_any_numeric_type_lose_nothing(values, total):
    ((_, found),) = reduce_slots([0, "a", value] for value in values)
    assert repr(found.tolist() if isinstance(found, np.ndarray) else found) == repr(total)
    assert np.allclose(np.array(replica_mean(values), complex).real * len(values), np.array(found, complex).real)


def test_slots_may_be_names_and_hold_different_shapes():
    result = reduce_slots([["w", 0, np.ones((2, 2))], ["b", 0, 1], ["w", 1, np.ones((2, 2))]])
    assert [[slot, np.asarray(total).tolist()] for slot, total in result] == [["b", 1], ["w", [[2, 2], [2, 2]]]]


@pytest.mark.parametrize("form", [list, lambda rows: np.array(rows, "i8,U1,i8")])
def test_a_repeated_worker_does_not_stand_in_for_a_missing_one(form):
    rows = form([(0, "a", 1), (0, "b", 1), (1, "a", 1), (1, "a", 1), (1, "z", 1)])
    with pytest.raises(WorkerError) as caught:
        reduce_slots(rows, workers=["a", "b"])
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.missing, error.repeated, error.unexpected) == (((1, "b"),), ((1, "a"),), ((1, "z"),))
    assert str(error).startswith("worker 'b' is missing from slot 1; worker 'a' is repeated in slot 1")
    assert reduce_slots(rows[:2], workers={"a", "b"}) == [[0, 2]]


def test_workers_may_be_expected_slot_by_slot_and_are_missed_when_there_are_no_rows():
    assert reduce_slots([[5, "a", 2], [2, "b", 4]], workers={5: ["a"], 2: ["b"]}) == [[2, 4], [5, 2]]
    with pytest.raises(WorkerError, match="'b' is missing from slot 2"):
        reduce_slots([[5, "a", 2]], workers={5: ["a"], 2: ["b"]})
    with pytest.raises(WorkerError, match="0 is missing from every slot"):
        reduce_slots([], workers=range(2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: reduce_slots(None), "the rows must be a list"),
        (lambda: reduce_slots([[0, 1]]), r"row 0 must be \[slot, worker, value\]"),
        (lambda: reduce_slots([[0.5, "a", 1]]), "slot of row 0 must be a whole number"),
        (lambda: reduce_slots(np.array([[0, 0, 1], [NAN, 0, 1]])), "slot of row 1 must be a whole number"),
        (lambda: reduce_slots([[0, "a", 1], ["0", "a", 1]]), "mix numbers and strings"),
        (lambda: reduce_slots([[0, "a", "1"]]), "value of row 0 must be a number"),
        (lambda: reduce_slots([[3, "a", [1, 2]], [3, "b", 1]]), r"slot 3 have different shapes, \(\) and \(2,\)"),
        (lambda: reduce_slots([], workers="ab"), "expected workers must be a list"),
        (lambda: reduce_slots([], workers=["a", "a"]), "'a' twice"),
        (lambda: reduce_slot_arrays([0, 1], None, [1]), "2 slots but"),
        (lambda: replica_mean([1, None]), "value 1 must be a number"),
        (lambda: replica_mean({0: 1.5}), "the values must be a list"),
        (lambda: replica_mean([[1, 2], [1]]), "different shapes"),
        (lambda: replica_mean([[1, [2]]]), "does not convert to an array"),
        (lambda: replica_mean(np.ma.array([1, 2], mask=[0, 1])), "masked"),
        (lambda: replica_mean([1, 2], [1]), "2 values but 1 weights"),
        (lambda: replica_mean([1, 2], [1, -1]), "weight 1 must be"),
        (lambda: replica_mean([1], [NAN]), "weight 0 must be"),
    ],
)
def test_bad_input_gets_an_error_that_names_it(call, message):
    with pytest.raises(UsageError, match=message):
        call()


def test_the_library_imports_no_framework():
    code = "import sys, rankproof.distributed; rankproof.replica_mean([1]); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "rankproof.aggregate" in loaded
    assert not {"torch", "mpi4py", "mlx", "jax"} & set(loaded)
