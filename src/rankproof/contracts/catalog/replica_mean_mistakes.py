"""Ways to get replica-mean wrong, and the repair."""

# A case record prints these functions, so each that it shows runs as it stands, with no import.
# mypy: disable-error-code="type-arg"

import statistics
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any

from rankproof.contracts.contract import Mistake


def divide_by_replica_count(values: list) -> float | None:
    if not values:
        return None
    return sum(values) / len(values)


def divide_by_one_less(values: list) -> float | None:
    if not values:
        return None
    return sum(values) / max(1, len(values) - 1)


def leave_out_zeros(values: list) -> float | None:
    counted = [value for value in values if value != 0]
    if not counted:
        return None
    return sum(counted) / len(counted)


def _guarded(*means: Callable[[list], Any]) -> tuple[Callable[[list], Any], ...]:
    """Each of the means, returning None when there are no values."""
    return tuple(partial(lambda mean, values: mean(values) if values else None, mean) for mean in means)


def _mean_of(keep: Callable[[list], Iterable]) -> tuple[Callable[[list], Any], ...]:
    """The mean of the values that `keep` leaves, in each way that people handle it leaving none."""

    def mean(values: list) -> Any:
        return divide_by_replica_count(list(keep(values)))

    return mean, *_guarded(lambda values: mean(values) or 0, lambda values: sum(keep(values)) / len(list(keep(values))))


def _mean_of_means(groups: Iterable[list]) -> float:
    return statistics.fmean(map(statistics.fmean, filter(None, groups)))


def _halving_tree(values: list) -> Any:
    half = len(values) // 2
    return (_halving_tree(values[:half]) + _halving_tree(values[half:])) / 2 if half else values[0]


def _pairing_tree(values: list) -> Any:
    while len(values) > 1:
        values = [statistics.fmean(values[at : at + 2]) for at in range(0, len(values), 2)]
    return values[0]


MISTAKES = (
    Mistake(
        "divisor-one-less",
        "The divisor is one less than the number of replicas, and at least 1.",
        (divide_by_one_less,),
    ),
    Mistake(
        "zeros-left-out",
        "Replicas whose value is zero are left out.",
        (leave_out_zeros, *_mean_of(lambda values: filter(None, values))),
    ),
    Mistake(
        "divisor-one-more",
        "The divisor is one more than the number of replicas.",
        _guarded(lambda values: sum(values) / (len(values) + 1)),
    ),
    Mistake("never-divided", "The values are added, and never divided.", _guarded(sum)),
    Mistake(
        "divided-twice",
        "The sum is divided by the number of replicas twice.",
        _guarded(lambda values: sum(values) / len(values) ** 2),
    ),
    Mistake(
        "fixed-divisor",
        "The divisor is a fixed world size, not the number of replicas that took part.",
        _guarded(*(partial(lambda size, values: sum(values) / size, size) for size in (2, 3, 4, 8, 16))),
    ),
    Mistake(
        "integer-division",
        "The mean is cut to a whole number.",
        _guarded(lambda values: sum(values) // len(values), lambda values: int(sum(values) / len(values))),
    ),
    Mistake(
        "rounded-for-display",
        "The mean is rounded to a few decimal places.",
        _guarded(
            *(partial(lambda places, values: round(sum(values) / len(values), places), places) for places in range(9))
        ),
    ),
    Mistake(
        "padded-divisor",
        "A small number is added to the divisor.",
        _guarded(
            *(partial(lambda pad, values: sum(values) / (len(values) + pad), 10.0**-power) for power in range(3, 9))
        ),
    ),
    Mistake("equal-values-merged", "Replicas with equal values count once.", _mean_of(set)),
    Mistake(
        "positive-values-only",
        "Replicas whose value is zero or less are left out.",
        _mean_of(lambda values: (value for value in values if value > 0)),
    ),
    Mistake(
        "first-left-out",
        "The first replica is left out of the sum.",
        (*_mean_of(lambda values: values[1:]), *_guarded(lambda values: sum(values[1:]) / len(values))),
    ),
    Mistake(
        "last-left-out",
        "The last replica is left out of the sum.",
        (*_mean_of(lambda values: values[:-1]), *_guarded(lambda values: sum(values[:-1]) / len(values))),
    ),
    Mistake(
        "one-replica-only",
        "One replica's value stands for all.",
        _guarded(lambda values: values[0], lambda values: values[-1]),
    ),
    Mistake(
        "running-halves",
        "Each value is averaged with the mean so far, so later replicas weigh more.",
        _guarded(partial(reduce, lambda mean, value: (mean + value) / 2)),
    ),
    Mistake(
        "mean-of-means",
        "Groups of unequal size are averaged as if they were equal.",
        _guarded(
            _halving_tree,
            _pairing_tree,
            lambda values: _mean_of_means([values[: len(values) // 2], values[len(values) // 2 :]]),
            lambda values: _mean_of_means(values[at : at + 2] for at in range(0, len(values), 2)),
        ),
    ),
    Mistake("median", "The result is the median, not the mean.", _guarded(statistics.median, statistics.median_high)),
    Mistake("signs-dropped", "The values lose their signs.", _mean_of(lambda values: map(abs, values))),
    Mistake(
        "number-for-no-replicas",
        "No replicas give 0 or NaN, not None.",
        (
            lambda values: sum(values) / max(len(values), 1),
            lambda values: sum(values) / len(values) if values else float("nan"),
        ),
    ),
    Mistake(
        "no-guard",
        "Nothing guards against there being no replicas.",
        (lambda values: sum(values) / len(values), statistics.mean),
    ),
    Mistake(
        "zero-mean-as-none",
        "A mean of zero is taken for no result.",
        (lambda values: divide_by_replica_count(values) or None,),
    ),
)
