"""Hypotheses that bits were lost or flipped on the way: in the result, in the inputs or in every partial result."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from math import log2
from typing import Any

import numpy as np

from rankproof.collectives.diagnose.context import DiagnosisContext
from rankproof.collectives.diagnose.fills import lone_flip_bonus
from rankproof.collectives.diagnose.formulas import Formula, Operands, Sample, unbound
from rankproof.collectives.diagnose.hypothesis import Hypothesis
from rankproof.model.cases import DTYPES, Array, DType
from rankproof.model.meaning import fold
from rankproof.model.sweep import Particulars

Change = Callable[[Array], Array]
_MOST_RANKS_TO_SINGLE_OUT = 16
_MOST_RANKS_TO_REFOLD = 256
# Up to this many ranks, the ring is tried from each of them.
_MOST_RINGS = 8
# Each way to drop bits, with its name in a finding and its cost.
_MODES = {"truncation": ("truncation", 4), "rounding": ("rounding", 4), "rounding half up": ("rounding", 6)}
# No real format keeps so few bits, whereas many other faults look like that.
_IMPLAUSIBLY_FEW_BITS, _IMPLAUSIBLE_COST = 4, 4
# It takes more wrong elements than this to say whose input a flip was in.
_ENOUGH_TO_NAME_A_RANK = 8
_NARROWER = ("float64", "float32", "float16", "bfloat16", "int32", "uint32", "int16", "int8")


@dataclass(frozen=True)
class _ReductionStage:
    """Where in a reduction a change is made."""

    words: str
    cost: float
    apply: Callable[[Change, Operands], Array]
    rank: int | None = None


def precision_hypotheses(sample: Sample) -> list[Hypothesis]:
    """That values were truncated, rounded or passed through a narrower type, at some stage."""
    context, dtype = sample.context, sample.context.dtype
    if dtype.family == "bool":
        return []
    candidates: list[tuple[Formula, Hypothesis]] = []
    # A float's own sign and exponent are never cut. Every number of cut bits is screened in one call.
    cuts = np.arange(1, dtype.digits + 1 if dtype.is_integer else dtype.digits)
    narrowed = not (_bits(dtype, sample.observed[:4]) & 7).any() and bool(_bits(dtype, sample.observed[:4]).any())
    for stage in _stages(context, narrowed=narrowed):
        for mode, (noun, cost) in _MODES.items():
            lengths = sample.agreement(stage.apply(partial(_cut, dtype, mode, cuts[:, None]), sample))
            for cut in map(int, cuts[lengths == max(1, lengths.max())][-3:]):
                kept = dtype.digits - cut
                hypothesis = _lost(context, stage, kept, noun, cost, remark=_like(dtype, kept))
                candidates.append((partial(stage.apply, partial(_cut, dtype, mode, cut)), hypothesis))
        for other in (DTYPES[name] for name in _NARROWER):
            if (
                other.digits < dtype.digits
                and dtype.family != "complex"
                and (other.family == "float" or stage.cost == 0)
            ):
                hypothesis = _lost(context, stage, other.digits, f"passing through {other.name}", cost=3)
                candidates.append((partial(stage.apply, partial(_through, other)), hypothesis))
    return sample.best(candidates, keep=4)


def input_flip_hypotheses(sample: Sample) -> list[Hypothesis]:
    """A bit flipped in one rank's contribution, which carries may spread over several bits of the sum."""
    context, dtype = sample.context, sample.context.dtype
    if context.case.reduce not in ("sum", "avg") or dtype.family in ("bool", "complex"):
        return []
    bits, found = np.arange(8 * dtype.size), []
    for stage in (stage for stage in _stages(context) if stage.rank is not None):
        lengths = sample.agreement(stage.apply(partial(_flip, dtype, bits[:, None]), sample))
        # A flipped exponent can make an input vanish in the sum, which is no different from not counting it.
        dropped = sample.agreement(stage.apply(np.zeros_like, sample))
        found += [(int(lengths[bit]), stage, int(bit)) for bit in np.flatnonzero(lengths > dropped)]
    longest = [(stage, bit) for length, stage, bit in found if length == max(other[0] for other in found)]
    candidates = []
    for stage, bit in longest[:1]:
        # A lone element cannot say whose it was, since several ranks' values may have that bit alike.
        sure = len(longest) == 1 and len(sample.right) > _ENOUGH_TO_NAME_A_RANK
        which = f"bit {bit}" if len({bit for _, bit in longest}) == 1 else "one bit"
        words = f"{which} is flipped in {stage.words if sure else 'an input, or in a partial sum'}"
        cost = 5 - lone_flip_bonus(context.diff)
        hypothesis = Hypothesis(
            "bit-flip", unbound, words, cost, rate=5, scattered=True, signature=str(bit), particulars={"bit": bit}
        )
        candidates.append((partial(stage.apply, partial(_flip, dtype, bit)), hypothesis))
    return sample.best(candidates)


def _lost(
    context: DiagnosisContext, stage: _ReductionStage, kept: int, how: str, cost: float, remark: str = ""
) -> Hypothesis:
    words = f"only {kept} of {context.dtype.digits} bits survive in {stage.words}, by {how}{remark}"
    particulars: Particulars = {"bits": kept, "stage": stage.words, "how": how}
    if kept < _IMPLAUSIBLY_FEW_BITS:
        cost += _IMPLAUSIBLE_COST
    return Hypothesis(
        "precision",
        unbound,
        words,
        cost + stage.cost,
        context.rate,
        signature=str(kept),
        particulars=particulars,
    )


def _like(dtype: DType, kept: int) -> str:
    names = {8: "bfloat16", 11: "float16 and TF32", 24: "float32"}
    return f", as many as in {names[kept]}" if kept in names and not dtype.is_integer else ""


def _stages(context: DiagnosisContext, *, narrowed: bool = False) -> Iterator[_ReductionStage]:
    """The places where bits may be changed. `narrowed` says that the results themselves end in zeros."""
    case, group_size = context.case, context.payload.group_size
    yield _ReductionStage(
        "the result" if case.reduce else "each value", 0, lambda change, operands: change(operands.right)
    )
    if case.reduce is None or group_size > _MOST_RANKS_TO_REFOLD:
        return
    reduction = case.reduce

    def on_inputs(only: int | None, change: Change, operands: Operands) -> Array:
        inputs = (change(data) if only in (None, rank) else data for rank, data in enumerate(operands.inputs()))
        return fold(reduction, inputs, group_size)

    def on_every_step(order: list[int], inputs_too: bool, change: Change, operands: Operands) -> Array:
        step = "sum" if reduction == "avg" else reduction
        inputs = (change(operands.of(rank)) if inputs_too or rank == order[0] else operands.of(rank) for rank in order)
        return fold(reduction, [reduce(lambda a, b: change(fold(step, (a, b), 2)), inputs)], group_size)

    yield _ReductionStage("the inputs", 1, partial(on_inputs, None))
    yield _ReductionStage(
        "the inputs and the result", 2, lambda change, operands: change(on_inputs(None, change, operands))
    )
    # Rounded partial sums depend on their order: round a ring, from any rank and in either direction.
    rings = [
        [(first + way * step) % group_size for step in range(group_size)]
        for way in (1, -1)
        for first in range(min(group_size, _MOST_RINGS))
    ]
    for order in rings[: None if group_size <= _MOST_RINGS else 1] if narrowed else ():
        yield _ReductionStage("the inputs and each partial result", 4, partial(on_every_step, order, True))
        yield _ReductionStage("each partial result", 4, partial(on_every_step, order, False))
    for rank in range(group_size if group_size <= _MOST_RANKS_TO_SINGLE_OUT else 0):
        yield _ReductionStage(
            f"rank {case.world_rank(rank)}'s input", 2 + log2(group_size), partial(on_inputs, rank), rank
        )


def _bits(dtype: DType, values: Array) -> Array:
    """The values as unsigned integers, two for a complex one."""
    width = dtype.size // 2 if dtype.family == "complex" else dtype.size
    return np.ascontiguousarray(values).view(f"u{width}")


def _cut(dtype: DType, mode: str, cut: Any, values: Array) -> Array:
    """The values without their lowest `cut` bits. An array of cuts gives a row for each."""
    bits = _bits(dtype, values)
    cut, one = np.asarray(cut).astype(bits.dtype), bits.dtype.type(1)
    half = one << (cut - one)
    if mode != "truncation":
        bits = bits + (half - one + ((bits >> cut) & one) if mode == "rounding" else half)
    kept: Array = bits >> cut << cut
    return kept.view(values.dtype)


def _flip(dtype: DType, bit: Any, values: Array) -> Array:
    bits = _bits(dtype, values)
    flipped: Array = bits ^ (bits.dtype.type(1) << np.asarray(bit).astype(bits.dtype))
    return flipped.view(values.dtype)


def _through(narrow: DType, values: Array) -> Array:
    """The values after a trip through a narrower type."""
    if narrow.name == "bfloat16":  # Spares the import of ml_dtypes.
        return _cut(DTYPES["float32"], "rounding", 16, values.astype(np.float32)).astype(values.dtype)
    return values.astype(narrow.numpy).astype(values.dtype)
