"""Compares two tensors of one name, and tries the explanations in their order."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from rankproof.checkpoints.casts import has_numbers
from rankproof.checkpoints.description import Shape
from rankproof.checkpoints.diff.compare import Measurement, measure, value_at
from rankproof.checkpoints.diff.explain import forms, joins, parts
from rankproof.checkpoints.diff.explain.cuts import Cut, files_of, stored_cuts
from rankproof.checkpoints.diff.explain.explanation import DiffExplanation
from rankproof.checkpoints.diff.stored import StoredView
from rankproof.checkpoints.diff.views import Converted, TensorView
from rankproof.checkpoints.stream.output import OutputTensor
from rankproof.model.diff import Deviation
from rankproof.text import some

_OWN_VALUES = ("cast", "dtype", "transposed", "reshaped", "reordered", "wrong-axis")


@dataclass(frozen=True)
class TensorDifference:
    """How two tensors differ. Only those of one shape and a common dtype have a deviation."""

    explanation: DiffExplanation
    deviation: Deviation | None = None
    evidence: tuple[str, ...] = ()

    @property
    def may_be_another_tensor(self) -> bool:
        """False if B has the values of A's tensor in another form, or nearly all of them as they are."""
        if self.explanation.kind in _OWN_VALUES:
            return False
        return self.deviation is None or self.deviation.differing * parts.SPARSEST >= self.deviation.elements


def as_loaded(a: StoredView, b: StoredView) -> tuple[TensorView, TensorView]:
    """Two views, with a 16-bit buffer of DeepSpeed's widened as its converter does if the other side has it so."""
    if a.dtype == b.dtype:
        return a, b
    dtype = OutputTensor.of(a.tensor).dtype
    return (Converted(a, dtype), Converted(b, dtype)) if dtype == OutputTensor.of(b.tensor).dtype else (a, b)


def compare_tensors(stored_a: StoredView, stored_b: StoredView, earlier: TensorView | None) -> TensorDifference | None:
    """None if they are equal. `earlier` is the tensor in the checkpoint that a stale part would be from."""
    a, b = as_loaded(stored_a, stored_b)
    if stored_a.tensor.shape != stored_b.tensor.shape or a.shape != b.shape:
        return TensorDifference(_explain_shapes(a, b, (stored_a, stored_b)))
    if a.dtype != b.dtype and (cast := forms.explain_cast(a, b)):
        return TensorDifference(cast)
    pair = next(forms.aligned(a, b), None)
    if pair is None:
        return TensorDifference(DiffExplanation("dtype", "their values cannot be compared, since one dtype is packed"))
    measured = measure(*pair)
    if not measured.differing and a.dtype == b.dtype:
        return None
    if not measured.differing:
        return TensorDifference(DiffExplanation("dtype", "some integers of one are rounded in the other's dtype"))
    cuts = stored_cuts(stored_a, stored_b)
    attempts = _attempts(measured, (stored_a, stored_b), cuts, earlier, is_cast=a.dtype != b.dtype)
    explanation = next(filter(None, attempts), None) or _unexplained(measured, cuts)
    is_scalar = not stored_a.tensor.shape
    return TensorDifference(
        _with_cast(explanation, a, b, measured.a), _deviation(measured, is_scalar), _evidence(measured, a, b, is_scalar)
    )


def _attempts(
    measured: Measurement,
    stored: tuple[StoredView, StoredView],
    cuts: list[Cut],
    earlier: TensorView | None,
    *,
    is_cast: bool,
) -> Iterator[DiffExplanation | None]:
    a, b = measured.a, measured.b
    if measured.may_be_rearranged:
        yield forms.explain_transposition(a, b)
        # A join along another axis may also be some order of very small shards, which would say less.
        yield joins.explain_axis(a, b, stored)
        yield joins.explain_order(a, b, stored, cuts)
    if not is_cast:
        yield forms.explain_round_trip(measured)
    if earlier is not None and (earlier.shape != a.shape or not forms.common_dtypes(earlier.dtype, a.dtype)):
        earlier = None
    if earlier is not None and (is_cast or earlier.dtype != a.dtype):
        earlier = Converted(earlier, a.dtype)
    yield parts.explain_parts(measured, cuts, earlier)


def _explain_shapes(a: TensorView, b: TensorView, stored: tuple[StoredView, StoredView]) -> DiffExplanation:
    # A reshape comes first, since moving an axis of one element is that too.
    explainers = (forms.explain_reshape, forms.explain_transposition, partial(joins.explain_axis, stored=stored))
    for pair in forms.aligned(a, b) if a.count and b.count else ():
        for explain in (*explainers, forms.explain_resize):
            if found := explain(*pair):
                return _with_cast(found, a, b, pair[0])
    shape_a, shape_b = (list(view.tensor.shape) for view in stored)
    return DiffExplanation("shape", f"it is {shape_a} in A and {shape_b} in B")


def _with_cast(explanation: DiffExplanation, a: TensorView, b: TensorView, compared: TensorView) -> DiffExplanation:
    if a.dtype == b.dtype:
        return explanation
    return replace(explanation, summary=f"{explanation.summary}, once both are cast to {compared.dtype.name}")


def _unexplained(measured: Measurement, cuts: list[Cut]) -> DiffExplanation:
    if measured.largest == 0 and not measured.non_finite:
        return DiffExplanation("unexplained", "only the signs of zeros differ")
    for cut in cuts:
        changed = [part for part in cut if any(map(measured.differs_in, part.boxes))]
        if len(changed) < len(cut):
            where = f"every difference lies in {some([str(part) for part in changed], 3)}"
            return DiffExplanation("unexplained", "the values differ", (where,), files=files_of(changed))
    return DiffExplanation("unexplained", "the values differ")


def _deviation(measured: Measurement, is_scalar: bool) -> Deviation:
    return Deviation(
        differing=measured.differing,
        elements=measured.a.count,
        range="" if is_scalar else str(measured.bounds),
        first=() if is_scalar else measured.first,
        non_finite=measured.non_finite,
        largest=measured.largest,
        largest_at=() if is_scalar and measured.largest_at else measured.largest_at,
        relative=measured.relative,
    )


def _evidence(measured: Measurement, a: TensorView, b: TensorView, is_scalar: bool) -> tuple[str, ...]:
    def values(place: Shape) -> str:
        left, right = (_spell(view, place) for view in (a, b))
        return f"{'it' if is_scalar else list(place)} is {left} in A and {right} in B"

    if measured.a.count == 1:
        return (values(measured.first),)
    unit = "packed bytes" if a.dtype.is_packed else "elements"
    lines = [f"differing: {measured.differing:,} of {measured.a.count:,} {unit}, within {measured.bounds}"]
    if measured.largest_at != measured.first:
        lines.append(f"first: {values(measured.first)}")
    if measured.largest_at is not None:
        relative = f"; relative to A, {measured.relative:.3g} over all that differ" if measured.relative else ""
        lines.append(f"largest difference {measured.largest:.6g}: {values(measured.largest_at)}{relative}")
    if measured.non_finite:
        lines.append(f"NaN or infinite on either side: {measured.non_finite:,} of those that differ")
    return tuple(lines)


def _spell(view: TensorView, place: Shape) -> str:
    value = value_at(view, place)
    return f"{int(value):#x}" if not has_numbers(view.dtype) else str(value)
