"""replica-mean: every replica counts once."""

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np

from rankproof.aggregate.exact import Weight, mean_numbers
from rankproof.aggregate.exact_means import mean_columns
from rankproof.aggregate.values import PLAIN, as_list, as_numeric, as_value, stack
from rankproof.errors import UsageError
from rankproof.typechecks import brief


def replica_mean(values: Iterable[Any], weights: Iterable[Any] | None = None) -> Any:
    """The mean of numbers, or of arrays of one shape, worked out exactly and rounded once. None if there are none.

    `weights` gives each replica's share, such as its count of tokens. A replica of weight 0 took no part, so its
    value is left out even if it is NaN.
    """
    replicas = _read(values, "value")
    shares = None
    if weights is not None:
        shares = [as_weight(weight, f"weight {place}") for place, weight in enumerate(_read(weights, "weight"))]
        if len(shares) != len(replicas):
            raise UsageError(f"there are {len(replicas)} values but {len(shares)} weights: each value needs one")
        replicas = [replica for replica, share in zip(replicas, shares, strict=True) if share]
        shares = [share for share in shares if share]
    if not replicas:
        return None
    if set(map(type, replicas)) <= PLAIN:
        return mean_numbers(replicas, shares)
    return mean_columns(stack([np.asarray(replica) for replica in replicas], "the replicas' values"), shares)


def as_weight(weight: Any, what: str) -> Weight:
    """A replica's weight, checked to be one finite number that is not negative."""
    number = as_value(weight, what)
    if not isinstance(number, int | float | Fraction) or not 0 <= number < math.inf:
        raise UsageError(f"{what} must be one finite number, zero or more, not {brief(weight)}")
    return number


def _read(items: Any, noun: str) -> list[Any]:
    """An iterable's items as Python numbers or numeric arrays. `noun` names an item in errors."""
    if isinstance(items, np.ndarray) and items.ndim == 1 and items.dtype != object:
        numbers: list[Any] = as_numeric(items, f"each {noun}").tolist()
        return numbers
    listed = as_list(items, f"the {noun}s")
    if set(map(type, listed)) <= PLAIN:
        return listed
    return [as_value(item, f"{noun} {place}") for place, item in enumerate(listed)]
