import math
import statistics
import sys
import threading
from collections import Counter
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

from rankproof import UsageError
from rankproof.contracts import assert_contract, check_contract


def check(name, function, **options):
    return check_contract(name, function, **{"timeout": 60, **options})


def mean(values):
    return sum(values) / len(values) if values else None


def running_mean(values, number=float):
    so_far = number(0)
    for count, value in enumerate(values, start=1):
        so_far += (number(value) - so_far) / number(count)
    return so_far if values else None


def sums(rows, add=sum):
    return [[slot, add([row[2] for row in rows if row[0] == slot])] for slot in sorted({row[0] for row in rows})]


def dense_sums(rows):
    slots = np.array([row[0] for row in rows], int)
    totals = np.bincount(slots, [row[2] for row in rows])
    return np.column_stack([np.unique(slots), totals[np.unique(slots)]])


def walk(shards, total):
    joined = []
    for start, values in sorted(shards, key=lambda shard: shard[0]):
        if start != len(joined):
            return None
        joined += values
    return joined if len(joined) == total else None


def paint(shards, total):
    buffer, hits = np.zeros(total, np.float32), np.zeros(total, int)
    for start, values in shards:
        if start < 0 or start + len(values) > total:
            return None
        buffer[start : start + len(values)] = values
        hits[start : start + len(values)] += 1
    return buffer if (hits == 1).all() else None


def guarded(function):
    return lambda values: function(values) if values else None


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("replica-mean", mean),
        ("replica-mean", running_mean),
        ("replica-mean", lambda values: running_mean(values, np.float32)),
        ("replica-mean", guarded(statistics.mean)),
        ("replica-mean", guarded(np.mean)),
        ("replica-mean", guarded(lambda values: np.mean(values, dtype=np.float32))),
        ("replica-mean", guarded(lambda values: float(np.sum(values, dtype=np.float32)) / len(values))),
        ("replica-mean", guarded(lambda values: sum(value / len(values) for value in values))),
        ("replica-mean", guarded(lambda values: round(mean(values), 12))),
        ("replica-mean", guarded(lambda values: sum(map(Fraction, values)) / len(values))),
        ("replica-mean", guarded(lambda values: sum(map(Decimal, values)) / len(values))),
        ("reduce-slots", lambda rows: map(tuple, sums(rows, math.fsum))),
        ("reduce-slots", lambda rows: sums(rows, lambda values: np.sum(values, dtype=np.float32))),
        ("reduce-slots", lambda rows: dict(sums(rows)).items()),
        ("reduce-slots", dense_sums),
        ("assemble-shards", paint),
        ("assemble-shards", walk),
    ],
)
def test_a_right_function_passes_however_it_rounds_and_whatever_types_it_returns(name, function):
    assert check(name, function).findings == ()


def counter_sums(rows):
    return sorted(sum((Counter({slot: value}) for slot, _, value in rows), Counter()).items())


def by_length(shards, total):
    joined = [value for _, values in sorted(shards) for value in values]
    return joined if len(joined) == total else None


def both_ends_and_length(shards, total):
    ordered = sorted(shards)
    ends = not shards or (ordered[0][0] == 0 and ordered[-1][0] + len(ordered[-1][1]) == total)
    return by_length(shards, total) if ends else None


@pytest.mark.parametrize(
    ("name", "function", "smallest", "mistake"),
    [
        ("replica-mean", lambda values: mean(list(set(values))), [[0, 0, 1]], "equal-values-merged"),
        ("replica-mean", lambda values: sum(values) / len(values), [[]], "no-guard"),
        ("replica-mean", lambda values: mean(values[:12]), [[0] * 12 + [1]], None),
        ("replica-mean", lambda values: mean([min(value, 500) for value in values]), [[501]], None),
        ("replica-mean", guarded(lambda values: mean(values) * (1 + 1e-6)), [[1]], None),
        (
            "reduce-slots",
            lambda rows: sorted(sums(rows), key=lambda pair: str(pair[0])),
            [[[2, "a", 0], [10, "a", 0]]],
            "text-order",
        ),
        ("reduce-slots", lambda rows: sums([[slot % 256, *rest] for slot, *rest in rows]), [[[256, "a", 0]]], None),
        ("reduce-slots", counter_sums, [[[0, "a", 0]]], "positive-sums-only"),
        ("assemble-shards", by_length, [[[1, [0]]], 1], "length-only"),
        ("assemble-shards", both_ends_and_length, [[[0, [0]], [0, [0]], [2, [0]]], 3], None),
    ],
)
def test_a_failure_is_shrunk_and_named_only_if_a_known_mistake_matches(name, function, smallest, mistake):
    (finding,) = check(name, function).findings
    assert (finding.args, finding.mistake) == (smallest, mistake)


def test_a_function_that_matches_a_mistake_on_the_named_cases_alone_is_not_named():
    (finding,) = check("replica-mean", guarded(lambda values: sum(values) / max(1, min(len(values) - 1, 5)))).findings
    assert finding.mechanism is None


@pytest.mark.parametrize("result", [None, "2", True, math.nan, [2], {2}, object(), 10**5000], ids=lambda _: "")
def test_any_strange_result_is_a_finding(result):
    for name in ("reduce-slots", "assemble-shards", "replica-mean"):
        assert [each.kind for each in check(name, lambda *args: result).findings] == ["wrong-result"]


def test_overflow_and_order_bind_only_a_strict_check():
    assert [each.kind for each in check("replica-mean", mean, strict=True).findings] == [
        "wrong-result",
        "order-dependent",
    ]
    assert [each.kind for each in check("reduce-slots", sums, strict=True).findings] == ["order-dependent"]
    (finding,) = check(
        "reduce-slots",
        lambda rows: sums(
            rows, lambda values: float(sum(map(Fraction, values))) if max(map(abs, values)) < 1e300 else 0
        ),
        strict=True,
    ).findings
    assert finding.args == [[[0, "a", 2**53 + 1]]]
    assert (
        check("reduce-slots", lambda rows: sums(rows, lambda values: sum(sorted(values))), strict=True).findings == ()
    )


def test_an_empty_shard_between_others_warns_and_fails_only_a_strict_check():
    with pytest.warns(UserWarning, match=r"walk\(\[\[0, \[0\]\], \[0, \[\]\]\], 1\) returned None"):
        assert_contract("assemble-shards", walk, timeout=60)
    assert check("assemble-shards", walk, strict=True).verdict == "fail"


def test_sorting_the_input_in_place_is_a_finding_although_the_result_is_right():
    (finding,) = check("replica-mean", lambda values: values.sort() or mean(values)).findings
    assert (finding.kind, finding.args) == ("input-changed", [[1, 0]])


def test_state_kept_between_calls_is_a_finding():
    seen = []
    (finding,) = check("replica-mean", lambda values: seen.extend(values) or mean(seen)).findings
    assert finding.kind == "unstable"
    assert "returned 2.0 at first" in finding.summary


def test_an_exit_is_the_functions_error_and_not_ours():
    (finding,) = check("replica-mean", lambda values: sys.exit(0)).findings
    assert (finding.kind, finding.actual) == ("error", "raised SystemExit: 0")


def test_a_loop_that_never_ends_is_a_finding_and_is_stopped():
    def spin(values):
        while not values:
            pass
        return mean(values)

    report = check("replica-mean", spin, timeout=1)
    assert ([(each.kind, each.args) for each in report.findings], report.counts.unsupported) == ([("hang", [[]])], 178)
    for thread in threading.enumerate():
        if thread.name == "rankproof contract":
            thread.join(30)
            assert not thread.is_alive()


def test_a_seed_chooses_the_generated_cases():
    first, again, other = (check("replica-mean", mean, seed=seed).observations for seed in (1, 1, 2))
    assert first == again != other


def test_one_line_in_a_test_does_the_check():
    assert_contract("replica-mean", mean, timeout=60)
    with pytest.raises(AssertionError, match=r"(?s)returned None; expected 0.0.*zeros-left-out"):
        assert_contract("replica-mean", lambda values: mean([value for value in values if value]), timeout=60)
    with pytest.raises(UsageError, match="must be a callable"):
        assert_contract("replica-mean", None)
