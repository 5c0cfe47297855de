"""How many times each rank was counted."""

from collections.abc import Iterator
from functools import partial
from math import log2

import numpy as np

from rankproof.collectives.diagnose.formulas import Formula, Operands, Sample, unbound
from rankproof.collectives.diagnose.guess import Guess
from rankproof.collectives.diagnose.inquiry import Inquiry
from rankproof.collectives.payload.markers import POISON
from rankproof.model.cases import Array
from rankproof.model.meaning import fold
from rankproof.units import name_ranks

_MOST_RANKS_TO_SOLVE = 1024
_MOST_RANKS_TO_PAIR = 32
_TIMES = {0: "not counted", 1: "counted once", 2: "counted twice", -1: "subtracted"}


def weight_guesses(sample: Sample, start: int) -> list[Guess]:
    inquiry = sample.inquiry
    if inquiry.case.reduce not in ("sum", "avg") or inquiry.dtype.family == "bool":
        return sample.best(_candidate(inquiry, weights) for weights in _for_any_reduction(inquiry.payload.size))
    candidates = [_candidate(inquiry, weights) for weights in _simple_weights(sample)]
    if not any(sample.agreement(formula(sample))[0] == len(sample.right) for formula, _ in candidates):
        candidates += [_candidate(inquiry, weights) for weights in _solved_weights(inquiry, start)]
    if inquiry.case.reduce == "avg":
        # Every rank counted as often as there are ranks is the sum, and so a wrong op.
        as_sum = [inquiry.payload.size] * inquiry.payload.size
        candidates = [each for each in candidates if each[1].particulars["weights"] != as_sum]
    words = "the output's old content was added to the sum"
    return sample.best([*candidates, (_with_poison, Guess("miscounted", unbound, words, 5, inquiry.rate))])


def _with_poison(operands: Operands) -> Array:
    poison = np.full(operands.right.nbytes, POISON, np.uint8).view(operands.right.dtype)
    return fold("sum", (operands.right, poison), 2)


def _for_any_reduction(size: int) -> Iterator[Array]:
    for alone in np.eye(size, dtype=np.int64) if size <= _MOST_RANKS_TO_PAIR else ():
        yield from (1 - alone, alone, 1 + alone)


def _simple_weights(sample: Sample) -> Iterator[Array]:
    """One rank miscounted, one alone counted, one in another's place, or all scaled."""
    inquiry = sample.inquiry
    size = inquiry.payload.size
    inputs, right = _wide(inquiry, sample.matrix), _wide(inquiry, sample.right, result=True)

    def best_ranks(sums: Array) -> list[int]:
        lengths = sample.agreement(_narrow(inquiry, sums), roughly=not inquiry.dtype.is_integer)
        return [int(rank) for rank in np.flatnonzero(lengths == max(1, lengths.max()))[:2]]

    ranks = np.arange(size)
    for times in dict.fromkeys((0, 2, 3, 4, -1, size)):
        yield from (np.where(ranks == rank, times, 1) for rank in best_ranks(right + (times - 1) * inputs))
    for times in dict.fromkeys((1, 2, size)):
        yield from (np.where(ranks == rank, times, 0) for rank in best_ranks(times * inputs))
    yield from (np.full(size, times) for times in dict.fromkeys((2, size)))
    for lost in range(size if size <= _MOST_RANKS_TO_PAIR else 0):
        for rank in best_ranks(right - inputs[lost] + inputs):
            yield 1 - (ranks == lost) + (ranks == rank)


def _solved_weights(inquiry: Inquiry, start: int) -> Iterator[Array]:
    """Least squares of the error against each rank's contribution, where no value is so large that a sum may wrap."""
    size = inquiry.payload.size
    if size > _MOST_RANKS_TO_SOLVE:
        return
    # A short sample first, since a long one may run on into a stretch with other weights.
    for length in (2 * size + 8, 6 * size + 64) if size <= 256 else (3 * size,):
        sample = Sample(inquiry, start, length)
        inputs = sample.matrix.real.astype(np.float64)
        error = sample.observed.real.astype(np.float64) - sample.right.real.astype(np.float64)
        error *= size if inquiry.case.reduce == "avg" else 1
        magnitude = abs(inputs).sum(axis=0)
        usable = np.isfinite(error) & (magnitude <= np.quantile(magnitude, 0.7))
        if usable.sum() >= 3 and np.isfinite(inputs).all():
            change = np.linalg.lstsq(inputs[:, usable].T, error[usable], rcond=None)[0]
            if abs(change).max() < 4096 and np.rint(change).any():
                yield 1 + np.rint(change).astype(np.int64)


def _wide(inquiry: Inquiry, values: Array, *, result: bool = False) -> Array:
    """In a type in which sums do not round. Integers wrap in it as they do in their own."""
    wide: Array = values.astype({"float": np.float64, "complex": np.complex128}.get(inquiry.dtype.family, np.int64))
    return wide * inquiry.payload.size if result and inquiry.case.reduce == "avg" else wide


def _narrow(inquiry: Inquiry, sums: Array) -> Array:
    return (sums / inquiry.payload.size if inquiry.case.reduce == "avg" else sums).astype(inquiry.dtype.numpy)


def _weigh(inquiry: Inquiry, weights: Array, operands: Operands) -> Array:
    reduction = inquiry.case.reduce or ""
    if reduction not in ("sum", "avg") or inquiry.dtype.family == "bool":
        counted = (operands.of(rank) for rank, times in enumerate(weights) for _ in range(times))
        return fold(reduction, counted, len(weights))
    # Whichever of the right sum and zero is nearer, so that few ranks' values are needed.
    base = int(np.count_nonzero(weights != 1) <= np.count_nonzero(weights))
    total = _wide(inquiry, operands.right, result=True) * base
    for rank in np.flatnonzero(weights != base):
        total += int(weights[rank] - base) * _wide(inquiry, operands.of(int(rank)))
    return _narrow(inquiry, total + 0)


def _candidate(inquiry: Inquiry, weights: Array) -> tuple[Formula, Guess]:
    case, size, dtype = inquiry.case, len(weights), inquiry.dtype
    odd = min(np.count_nonzero(weights != usual) for usual in (0, 1, weights[0]))
    cost = 2 + min(odd * (log2(size) + 1.5), 2.5 * size)
    groups = {
        int(times): [case.world_rank(int(rank)) for rank in np.flatnonzero(weights == times)]
        for times in np.unique(weights)
    }
    said = [
        f"{name_ranks(ranks)} {'was' if len(ranks) == 1 else 'were'} {_TIMES.get(times, f'counted {times} times')}"
        for times, ranks in groups.items()
        if times != 1
    ]
    words = " and ".join(said[:4])
    rounds_from = {"prod": 0.0, "avg": 0.0}.get(case.reduce or "", 2.0 ** (dtype.digits - 1) * (case.values == "whole"))
    guess = Guess(
        "miscounted",
        unbound,
        words,
        cost,
        inquiry.rate,
        rounds_from=rounds_from if dtype.family in ("float", "complex") else None,
        signature=words,
        particulars={"weights": weights.tolist()},
    )
    return partial(_weigh, inquiry, weights), guess
