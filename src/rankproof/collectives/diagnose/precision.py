"""Bits lost or flipped on the way: in the result, in the inputs or in every partial result."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from math import log2
from typing import Any

import numpy as np

from rankproof.collectives.diagnose.formulas import Formula, Operands, Sample, unbound
from rankproof.collectives.diagnose.guess import Guess
from rankproof.collectives.diagnose.inquiry import Inquiry
from rankproof.model.cases import DTYPES, Array, DType
from rankproof.model.meaning import fold
from rankproof.model.sweep import Particulars

Change = Callable[[Array], Array]
_MOST_RANKS_TO_SINGLE_OUT = 16
_MOST_RANKS_TO_REFOLD = 256
_NARROWER = ("float64", "float32", "float16", "bfloat16", "int32", "uint32", "int16", "int8")


@dataclass(frozen=True)
class _Stage:
    """Where in a reduction a change is made."""

    words: str
    cost: float
    apply: Callable[[Change, Operands], Array]
    rank: int | None = None


def precision_guesses(sample: Sample) -> list[Guess]:
    inquiry, dtype = sample.inquiry, sample.inquiry.dtype
    if dtype.family == "bool":
        return []
    candidates: list[tuple[Formula, Guess]] = []
    # A float's own sign and exponent are never cut. Every number of cut bits is screened in one call.
    cuts = np.arange(1, dtype.digits + dtype.is_integer)
    narrowed = not (_bits(dtype, sample.observed[:4]) & 7).any() and bool(_bits(dtype, sample.observed[:4]).any())
    for stage in _stages(inquiry, narrowed=narrowed):
        for mode in ("truncation", "rounding", "rounding half up"):
            lengths = sample.agreement(stage.apply(partial(_cut, dtype, mode, cuts[:, None]), sample))
            for cut in map(int, cuts[lengths == max(1, lengths.max())][-3:]):
                how = f"by {mode.split()[0]}{_like(dtype, dtype.digits - cut)}"
                guess = _lost(inquiry, stage, dtype.digits - cut, how, 4 + 2 * (mode == "rounding half up"))
                candidates.append((partial(stage.apply, partial(_cut, dtype, mode, cut)), guess))
        for other in (DTYPES[name] for name in _NARROWER):
            if (
                other.digits < dtype.digits
                and dtype.family != "complex"
                and (other.family == "float" or stage.cost == 0)
            ):
                guess = _lost(inquiry, stage, other.digits, f"by passing through {other.name}", 3)
                candidates.append((partial(stage.apply, partial(_through, other)), guess))
    return sample.best(candidates, keep=4)


def input_flip_guesses(sample: Sample) -> list[Guess]:
    """A bit flipped in one rank's contribution, which carries may spread over several bits of the sum."""
    inquiry, dtype = sample.inquiry, sample.inquiry.dtype
    if inquiry.case.reduce not in ("sum", "avg") or dtype.family in ("bool", "complex"):
        return []
    bits, found = np.arange(8 * dtype.size), []
    for stage in (stage for stage in _stages(inquiry) if stage.rank is not None):
        lengths = sample.agreement(stage.apply(partial(_flip, dtype, bits[:, None]), sample))
        # A flipped exponent can make an input vanish in the sum, which is no different from not counting it.
        dropped = sample.agreement(stage.apply(np.zeros_like, sample))
        found += [(int(lengths[bit]), stage, int(bit)) for bit in np.flatnonzero(lengths > dropped)]
    longest = [(stage, bit) for length, stage, bit in found if length == max(each[0] for each in found)]
    candidates = []
    for stage, bit in longest[:1]:
        # A lone element cannot say whose it was, since several ranks' values may have that bit alike.
        sure = len(longest) == 1 and len(sample.right) > 8
        which = f"bit {bit}" if len({bit for _, bit in longest}) == 1 else "one bit"
        words = f"{which} is flipped in {stage.words if sure else 'an input, or in a partial sum'}"
        roomy = dtype.size > 1 and inquiry.damage.length // dtype.size > 16 * inquiry.damage.wrong_elements
        guess = Guess(
            "bit-flip", unbound, words, 5 - 18 * roomy, 5, scattered=True, signature=str(bit), particulars={"bit": bit}
        )
        candidates.append((partial(stage.apply, partial(_flip, dtype, bit)), guess))
    return sample.best(candidates)


def _lost(inquiry: Inquiry, stage: _Stage, kept: int, how: str, cost: float) -> Guess:
    words = f"only {kept} of {inquiry.dtype.digits} bits survive in {stage.words}, {how}"
    particulars: Particulars = {"bits": kept, "stage": stage.words, "how": how.partition(",")[0].removeprefix("by ")}
    return Guess(
        "precision",
        unbound,
        words,
        cost + stage.cost + 4 * (kept < 4),
        inquiry.rate,
        signature=str(kept),
        particulars=particulars,
    )


def _like(dtype: DType, kept: int) -> str:
    names = {8: "bfloat16", 11: "float16 and TF32", 24: "float32"}
    return f", as many as in {names[kept]}" if kept in names and not dtype.is_integer else ""


def _stages(inquiry: Inquiry, *, narrowed: bool = False) -> Iterator[_Stage]:
    """`narrowed` says that the results themselves end in zeros."""
    case, size = inquiry.case, inquiry.payload.size
    yield _Stage("the result" if case.reduce else "each value", 0, lambda change, operands: change(operands.right))
    if case.reduce is None or size > _MOST_RANKS_TO_REFOLD:
        return
    reduction = case.reduce

    def on_inputs(only: int | None, change: Change, operands: Operands) -> Array:
        inputs = (change(each) if only in (None, rank) else each for rank, each in enumerate(operands.each()))
        return fold(reduction, inputs, size)

    def on_every_step(order: list[int], inputs_too: bool, change: Change, operands: Operands) -> Array:
        step = "sum" if reduction == "avg" else reduction
        inputs = (change(operands.of(rank)) if inputs_too or rank == order[0] else operands.of(rank) for rank in order)
        return fold(reduction, [reduce(lambda a, b: change(fold(step, (a, b), 2)), inputs)], size)

    yield _Stage("the inputs", 1, partial(on_inputs, None))
    yield _Stage("the inputs and the result", 2, lambda change, operands: change(on_inputs(None, change, operands)))
    # Rounded partial sums depend on their order: round a ring, from any rank and in either direction.
    rings = [[(first + way * step) % size for step in range(size)] for way in (1, -1) for first in range(min(size, 8))]
    for order in rings[: None if size <= 8 else 1] if narrowed and size > 2 else ():
        yield _Stage("the inputs and each partial result", 4, partial(on_every_step, order, True))
        yield _Stage("each partial result", 4, partial(on_every_step, order, False))
    for rank in range(size if size <= _MOST_RANKS_TO_SINGLE_OUT else 0):
        yield _Stage(f"rank {case.world_rank(rank)}'s input", 2 + log2(size), partial(on_inputs, rank), rank)


def _bits(dtype: DType, values: Array) -> Array:
    return np.ascontiguousarray(values).view(f"u{dtype.size // (1 + (dtype.family == 'complex'))}")


def _cut(dtype: DType, mode: str, cut: Any, values: Array) -> Array:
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
    if narrow.name == "bfloat16":  # Spares the import of ml_dtypes.
        return _cut(DTYPES["float32"], "rounding", 16, values.astype(np.float32)).astype(values.dtype)
    return values.astype(narrow.numpy).astype(values.dtype)
