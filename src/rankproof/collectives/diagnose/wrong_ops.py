"""Which reduction the library really made."""

from collections.abc import Callable, Iterator
from functools import partial, reduce

import numpy as np

from rankproof.collectives.diagnose.formulas import Formula, Operands, Sample, unbound
from rankproof.collectives.diagnose.guess import Guess
from rankproof.collectives.diagnose.inquiry import Inquiry
from rankproof.model.cases import DTYPES, Array
from rankproof.model.meaning import fold

_NOUNS = {"sum": "sum", "max": "maximum", "min": "minimum", "prod": "product", "avg": "average"}
_NOUNS |= {
    f"{letter}{op}": f"{word} {op}"
    for letter, word in (("b", "bitwise"), ("l", "logical"))
    for op in ("and", "or", "xor")
}


def wrong_op_guesses(sample: Sample) -> list[Guess]:
    return sample.best(_candidates(sample.inquiry), keep=1)


def _candidates(inquiry: Inquiry) -> Iterator[tuple[Formula, Guess]]:
    asked, dtype, size = inquiry.case.reduce or "", inquiry.dtype, inquiry.payload.size

    def guess(name: str, words: str, cost: float, *, rounds: bool = False) -> Guess:
        rounds_from = 0.0 if rounds and dtype.family == "float" else None
        return Guess(
            "wrong-op",
            unbound,
            words,
            cost,
            inquiry.rate,
            rounds_from=rounds_from,
            signature=name,
            particulars={"actual_op": name},
        )

    for name in dtype.reductions:
        if name != asked:
            words = f"the {_NOUNS[name]}, not the {_NOUNS[asked]}"
            yield partial(_fold_as, name, dtype.name, size), guess(name, words, 3, rounds=name not in ("max", "min"))
    if asked == "sum" and dtype.is_integer:
        for rounding in (np.floor_divide, lambda a, b: (a - np.fmod(a, b)) // b):
            yield partial(_divided, rounding, size), guess("avg", "the average, not the sum", 4)
        if dtype.size <= 4:
            words = f"a sum that sticks at {dtype.name}'s limit instead of wrapping"
            yield _saturating_sum, guess("saturating sum", words, 4)
    for other in DTYPES.values():
        comparable = other.size == dtype.size and other != dtype and asked in other.reductions
        if comparable and "bool" not in (other.name, dtype.name):
            words = f"the {_NOUNS[asked]} of these bytes read as {other.name}"
            yield partial(_fold_as, asked, other.name, size), guess(f"{asked} as {other.name}", words, 6)


def _fold_as(reduction: str, dtype: str, size: int, operands: Operands) -> Array:
    return fold(reduction, (each.view(DTYPES[dtype].numpy) for each in operands.each()), size).view(
        operands.right.dtype
    )


def _divided(divide: Callable[[Array, int], Array], size: int, operands: Operands) -> Array:
    wide = np.uint64 if operands.right.dtype.kind == "u" else np.int64
    return divide(operands.right.astype(wide), size).astype(operands.right.dtype)


def _saturating_sum(operands: Operands) -> Array:
    limits = np.iinfo(operands.right.dtype)
    inputs = (each.astype(np.int64) for each in operands.each())
    total: Array = reduce(lambda a, b: np.clip(a + b, limits.min, limits.max), inputs)
    return total.astype(operands.right.dtype)
