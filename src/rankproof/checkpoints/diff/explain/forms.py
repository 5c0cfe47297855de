"""The same values in another form: cast, transposed, reshaped or resized."""

from collections.abc import Iterator
from itertools import islice, permutations

import numpy as np

from rankproof.checkpoints.casts import has_numbers, is_real_float
from rankproof.checkpoints.description import Shape
from rankproof.checkpoints.diff.compare import Measurement, equal, equal_in
from rankproof.checkpoints.diff.explain.explanation import DiffExplanation
from rankproof.checkpoints.diff.views import Converted, Flattened, Permuted, Relabelled, TensorView, Truncated, whole
from rankproof.checkpoints.dtypes import BY_NAME, DType

_FLOAT32, _BFLOAT16, _FLOAT16 = BY_NAME["float32"], BY_NAME["bfloat16"], BY_NAME["float16"]
_MOST_PERMUTATIONS = 720
"""All those of six axes."""
_FEWEST_ROUNDED = 8
"""Fewer differing values may look rounded by chance: in bfloat16, step 1001 is step 1000."""


def common_dtypes(a: DType, b: DType) -> list[DType]:
    """The dtypes in which two tensors are equal if one is a cast of the other.

    For floats that is the narrower one. Any other cast must keep the values, so it is judged in a wide type.
    """
    if a == b:
        return [a]
    if is_real_float(a) and is_real_float(b):
        return [dtype for dtype in (b, a) if dtype.size == min(a.size, b.size)]
    if not has_numbers(a) or not has_numbers(b):
        return []
    if a.is_float or b.is_float or "uint64" in (a.name, b.name):
        return [BY_NAME["complex128" if max(a.lanes, b.lanes) > 1 else "float64"]]
    return [BY_NAME["int64"]]


def aligned(a: TensorView, b: TensorView) -> Iterator[tuple[TensorView, TensorView]]:
    """Two views in each of their common dtypes."""
    if a.dtype == b.dtype:
        yield a, b
    else:
        yield from ((Converted(a, dtype), Converted(b, dtype)) for dtype in common_dtypes(a.dtype, b.dtype))


def explain_cast(a: TensorView, b: TensorView) -> DiffExplanation | None:
    """Explain views of one shape and two dtypes as a cast, or as the same bytes."""
    if is_real_float(a.dtype) and is_real_float(b.dtype):
        wide = max(a.dtype, b.dtype, _FLOAT32, key=lambda dtype: dtype.size)
        if equal(Converted(a, wide), Converted(b, wide)):
            return _same_numbers(a, b)
        for (source, name), (target, result) in permutations(((a, "A"), (b, "B"))):
            if source.dtype.size < target.dtype.size:
                continue
            summary = f"{result} is {name} cast from {source.dtype.name} to {target.dtype.name}"
            if equal(rounded := Converted(source, target.dtype), Converted(target, target.dtype)):
                return _overflowed(summary, result) if rounded.has_overflowed else DiffExplanation("cast", summary)
            if (source.dtype, target.dtype) == (_FLOAT32, _BFLOAT16):  # noqa: SIM102
                if equal(Converted(Truncated(source), _BFLOAT16), Converted(target, _BFLOAT16)):
                    return DiffExplanation("cast", f"{summary}, by dropping the low bits without rounding")
    elif any(equal(*pair) for pair in aligned(a, b)) and _keeps_integers(a, b):
        return _same_numbers(a, b)
    if a.dtype.size == b.dtype.size and equal(Relabelled(a, b.dtype), b):
        return DiffExplanation("dtype", f"the same bytes are called {a.dtype.name} in A and {b.dtype.name} in B")
    return None


def _keeps_integers(a: TensorView, b: TensorView) -> bool:
    """Whether an integer side is the other cast to its dtype. float64 makes large integers look equal that are not."""
    return all(equal(own, Converted(other, own.dtype)) for own, other in ((a, b), (b, a)) if not own.dtype.is_float)


def _same_numbers(a: TensorView, b: TensorView) -> DiffExplanation:
    return DiffExplanation("cast", f"the very same numbers are {a.dtype.name} in A and {b.dtype.name} in B")


def _overflowed(summary: str, result: str) -> DiffExplanation:
    """The explanation for a cast that made finite values infinite, which no flag excuses."""
    return DiffExplanation(
        "dtype", f"{summary}, which cannot hold all of it: finite values are infinite or NaN in {result}"
    )


def explain_round_trip(measured: Measurement) -> DiffExplanation | None:
    """Explain views of one dtype by one having been stored in a narrower float on its way."""
    a, b = measured.a, measured.b
    if not is_real_float(a.dtype) or measured.differing < _FEWEST_ROUNDED:
        return None
    for narrow in (_BFLOAT16, _FLOAT16, _FLOAT32):
        for (source, name), (target, result) in permutations(((a, "A"), (b, "B"))):
            if narrow == a.dtype or narrow.size > a.dtype.size:
                continue
            rounded = Converted(source, narrow)
            if equal(Converted(rounded, a.dtype), Converted(target, a.dtype)):
                summary = f"{result} is {name} cast to {narrow.name} and back to {a.dtype.name}"
                return _overflowed(summary, result) if rounded.has_overflowed else DiffExplanation("cast", summary)
    return None


def find_permutation(a: TensorView, b: TensorView) -> Shape | None:
    """An order of A's axes, other than their own, that gives B."""
    if sorted(a.shape) != sorted(b.shape):
        return None
    for axes in islice(permutations(range(len(a.shape))), 1, _MOST_PERMUTATIONS):
        if tuple(a.shape[axis] for axis in axes) == b.shape and equal(Permuted(a, axes), b):
            return axes
    return None


def explain_transposition(a: TensorView, b: TensorView) -> DiffExplanation | None:
    if (axes := find_permutation(a, b)) is None:
        return None
    return DiffExplanation("transposed", "B is A transposed" + ("" if len(axes) == 2 else f", to the axes {axes}"))


def explain_reshape(a: TensorView, b: TensorView) -> DiffExplanation | None:
    if a.count == b.count and equal(Flattened(a), Flattened(b)):
        return DiffExplanation("reshaped", "B holds A's values in the same order, under another shape")
    return None


def explain_resize(a: TensorView, b: TensorView) -> DiffExplanation | None:
    """One is the start of the other, as when a vocabulary is padded or the last shard is lost."""
    if len(a.shape) != len(b.shape):
        return None
    for (small, name), (large, other) in permutations(((a, "A"), (b, "B"))):
        fits = small.count and np.less_equal(small.shape, large.shape).all()
        if fits and equal_in(small, large, box := whole(small.shape)):
            return DiffExplanation("resized", f"{name} is {other}{box}, and lacks the rest")
    return None
