"""Hypotheses about a wrong reduction: some ranks were miscounted, or it was another reduction altogether."""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from math import log2

import numpy as np

from rankproof.collectives.diagnose.context import DiagnosisContext
from rankproof.collectives.diagnose.formulas import Formula, Operands, Sample, unbound
from rankproof.collectives.diagnose.hypothesis import Hypothesis
from rankproof.collectives.payload.markers import POISON
from rankproof.model.cases import DTYPES, Array
from rankproof.model.meaning import fold
from rankproof.units import name_ranks

_MOST_RANKS_TO_SOLVE = 1024
_MOST_RANKS_TO_PAIR = 32
# The larger values of a sample may have wrapped or rounded in a miscounted sum, so only this share is used.
_SHARE_OF_SMALL_VALUES = 0.7
# A solution with larger weights is noise.
_LARGEST_WEIGHT = 4096
_MOST_GROUPS_NAMED = 4
_TIMES = {0: "not counted", 1: "counted once", 2: "counted twice", -1: "subtracted"}
_NOUNS = {"sum": "sum", "max": "maximum", "min": "minimum", "prod": "product", "avg": "average"}
_NOUNS |= {
    f"{letter}{op}": f"{word} {op}"
    for letter, word in (("b", "bitwise"), ("l", "logical"))
    for op in ("and", "or", "xor")
}


def weight_hypotheses(sample: Sample, start: int) -> list[Hypothesis]:
    """That some ranks were not counted exactly once, or that the output's old content was."""
    context = sample.context
    if context.case.reduce not in ("sum", "avg") or context.dtype.family == "bool":
        return sample.best(_candidate(context, weights) for weights in _for_any_reduction(context.payload.group_size))
    candidates = [_candidate(context, weights) for weights in _simple_weights(sample)]
    if not any(sample.agreement(formula(sample))[0] == len(sample.right) for formula, _ in candidates):
        candidates += [_candidate(context, weights) for weights in _solved_weights(context, start)]
    if context.case.reduce == "avg":
        # Every rank counted as often as there are ranks is the sum, and so a wrong op.
        as_sum = [context.payload.group_size] * context.payload.group_size
        candidates = [
            (formula, hypothesis) for formula, hypothesis in candidates if hypothesis.particulars["weights"] != as_sum
        ]
    words = "the output's old content was added to the sum"
    return sample.best(
        [*candidates, (_with_poison, Hypothesis("miscounted", unbound, words, cost=5, rate=context.rate))]
    )


def _with_poison(operands: Operands) -> Array:
    poison = np.full(operands.right.nbytes, POISON, np.uint8).view(operands.right.dtype)
    return fold("sum", (operands.right, poison), 2)


def _for_any_reduction(group_size: int) -> Iterator[Array]:
    """Weights that need no subtraction: each rank left out, alone, or counted twice."""
    for alone in np.eye(group_size, dtype=np.int64) if group_size <= _MOST_RANKS_TO_PAIR else ():
        yield from (1 - alone, alone, 1 + alone)


def _simple_weights(sample: Sample) -> Iterator[Array]:
    """Weights for one rank miscounted, one alone counted, one in another's place, or all scaled."""
    context = sample.context
    group_size = context.payload.group_size
    inputs, right = _wide(context, sample.matrix), _wide(context, sample.right, result=True)

    def best_ranks(sums: Array) -> list[int]:
        lengths = sample.agreement(_narrow(context, sums), roughly=not context.dtype.is_integer)
        return [int(rank) for rank in np.flatnonzero(lengths == max(1, lengths.max()))[:2]]

    ranks = np.arange(group_size)
    for times in dict.fromkeys((0, 2, 3, 4, -1, group_size)):
        yield from (np.where(ranks == rank, times, 1) for rank in best_ranks(right + (times - 1) * inputs))
    for times in dict.fromkeys((1, 2, group_size)):
        yield from (np.where(ranks == rank, times, 0) for rank in best_ranks(times * inputs))
    yield from (np.full(group_size, times) for times in dict.fromkeys((2, group_size)))
    for lost in range(group_size if group_size <= _MOST_RANKS_TO_PAIR else 0):
        for rank in best_ranks(right - inputs[lost] + inputs):
            weights = np.where(ranks == lost, 0, 1)
            weights[rank] += 1
            yield weights


def _solved_weights(context: DiagnosisContext, start: int) -> Iterator[Array]:
    """Any weights, by least squares of the error against each rank's contribution."""
    group_size = context.payload.group_size
    if group_size > _MOST_RANKS_TO_SOLVE:
        return
    # A short sample first, since a long one may run on into a stretch with other weights.
    for length in (2 * group_size + 8, 6 * group_size + 64) if group_size <= 256 else (3 * group_size,):
        sample = Sample(context, start, length)
        inputs = sample.matrix.real.astype(np.float64)
        error = sample.observed.real.astype(np.float64) - sample.right.real.astype(np.float64)
        error *= group_size if context.case.reduce == "avg" else 1
        magnitude = abs(inputs).sum(axis=0)
        usable = np.isfinite(error) & (magnitude <= np.quantile(magnitude, _SHARE_OF_SMALL_VALUES))
        if usable.sum() >= 3 and np.isfinite(inputs).all():
            change = np.linalg.lstsq(inputs[:, usable].T, error[usable], rcond=None)[0]
            if abs(change).max() < _LARGEST_WEIGHT and np.rint(change).any():
                yield 1 + np.rint(change).astype(np.int64)


def _wide(context: DiagnosisContext, values: Array, *, result: bool = False) -> Array:
    """The values in a type in which sums do not round. Integers wrap in it as they do in their own."""
    wide: Array = values.astype({"float": np.float64, "complex": np.complex128}.get(context.dtype.family, np.int64))
    return wide * context.payload.group_size if result and context.case.reduce == "avg" else wide


def _narrow(context: DiagnosisContext, sums: Array) -> Array:
    return (sums / context.payload.group_size if context.case.reduce == "avg" else sums).astype(context.dtype.numpy)


def _weigh(context: DiagnosisContext, weights: Array, operands: Operands) -> Array:
    """The reduction in which each rank is counted as often as its weight says."""
    reduction = context.case.reduce or ""
    if reduction not in ("sum", "avg") or context.dtype.family == "bool":
        counted = (operands.of(rank) for rank, times in enumerate(weights) for _ in range(times))
        return fold(reduction, counted, len(weights))
    # Whichever of the right sum and zero is nearer, so that few ranks' values are needed.
    base = 1 if np.count_nonzero(weights != 1) <= np.count_nonzero(weights) else 0
    total = _wide(context, operands.right, result=True) * base
    for rank in np.flatnonzero(weights != base):
        total += int(weights[rank] - base) * _wide(context, operands.of(int(rank)))
    return _narrow(context, total + 0)


def _candidate(context: DiagnosisContext, weights: Array) -> tuple[Formula, Hypothesis]:
    """The formula and the hypothesis for these weights. The fewer ranks stand out, the cheaper it is."""
    case, group_size, dtype = context.case, len(weights), context.dtype
    odd = min(np.count_nonzero(weights != usual) for usual in (0, 1, weights[0]))
    cost = 2 + min(odd * (log2(group_size) + 1.5), 2.5 * group_size)
    groups = {
        int(times): [case.world_rank(int(rank)) for rank in np.flatnonzero(weights == times)]
        for times in np.unique(weights)
    }
    said = [
        f"{name_ranks(ranks)} {'was' if len(ranks) == 1 else 'were'} {_TIMES.get(times, f'counted {times} times')}"
        for times, ranks in groups.items()
        if times != 1
    ]
    words = " and ".join(said[:_MOST_GROUPS_NAMED])
    can_be_exact = case.reduce not in ("prod", "avg") and case.values == "whole"
    rounds_from = 2.0 ** (dtype.digits - 1) if can_be_exact else 0.0
    hypothesis = Hypothesis(
        "miscounted",
        unbound,
        words,
        cost,
        context.rate,
        rounds_from=rounds_from if dtype.family in ("float", "complex") else None,
        signature=words,
        particulars={"weights": weights.tolist()},
    )
    return partial(_weigh, context, weights), hypothesis


def wrong_op_hypotheses(sample: Sample) -> list[Hypothesis]:
    """That the library made another reduction, or the right one on the wrong type."""
    return sample.best(_other_reductions(sample.context), keep=1)


def _other_reductions(context: DiagnosisContext) -> Iterator[tuple[Formula, Hypothesis]]:
    asked, dtype, group_size = context.case.reduce or "", context.dtype, context.payload.group_size

    def hypothesis(name: str, words: str, cost: float, *, rounds: bool = False) -> Hypothesis:
        rounds_from = 0.0 if rounds and dtype.family == "float" else None
        return Hypothesis(
            "wrong-op",
            unbound,
            words,
            cost,
            context.rate,
            rounds_from=rounds_from,
            signature=name,
            particulars={"actual_op": name},
        )

    for name in dtype.reductions:
        if name != asked:
            words = f"the {_NOUNS[name]}, not the {_NOUNS[asked]}"
            yield (
                partial(_fold_as, name, dtype.name, group_size),
                hypothesis(name, words, cost=3, rounds=name not in ("max", "min")),
            )
    if asked == "sum" and dtype.is_integer:
        for rounding in (np.floor_divide, lambda a, b: (a - np.fmod(a, b)) // b):
            yield partial(_divided, rounding, group_size), hypothesis("avg", "the average, not the sum", cost=4)
        if dtype.size <= 4:
            words = f"a sum that sticks at {dtype.name}'s limit instead of wrapping"
            yield _saturating_sum, hypothesis("saturating sum", words, cost=4)
    for other in DTYPES.values():
        comparable = other.size == dtype.size and other != dtype and asked in other.reductions
        if comparable and "bool" not in (other.name, dtype.name):
            words = f"the {_NOUNS[asked]} of these bytes read as {other.name}"
            yield (
                partial(_fold_as, asked, other.name, group_size),
                hypothesis(f"{asked} as {other.name}", words, cost=6),
            )


def _fold_as(reduction: str, dtype: str, group_size: int, operands: Operands) -> Array:
    return fold(reduction, (data.view(DTYPES[dtype].numpy) for data in operands.inputs()), group_size).view(
        operands.right.dtype
    )


def _divided(divide: Callable[[Array, int], Array], group_size: int, operands: Operands) -> Array:
    wide = np.uint64 if operands.right.dtype.kind == "u" else np.int64
    return divide(operands.right.astype(wide), group_size).astype(operands.right.dtype)


def _saturating_sum(operands: Operands) -> Array:
    limits = np.iinfo(operands.right.dtype)
    inputs = (data.astype(np.int64) for data in operands.inputs())
    total: Array = reduce(lambda a, b: np.clip(a + b, limits.min, limits.max), inputs)
    return total.astype(operands.right.dtype)
