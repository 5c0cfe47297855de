"""Hypotheses that the right elements are rearranged: reversed, scrambled, or laid out without their strides.

The pieces are too short to be searched for one by one, as `copies.py` does.
"""

from collections.abc import Callable, Iterator
from math import log2

import numpy as np

from rankproof.collectives.diagnose.context import DiagnosisContext
from rankproof.collectives.diagnose.hypothesis import Hypothesis
from rankproof.collectives.payload.markers import POISON, canary
from rankproof.collectives.payload.stream import read_joined
from rankproof.model.cases import Array
from rankproof.model.layout import place
from rankproof.model.meaning import fold
from rankproof.units import KIB, MIB

# Fewer wrong elements than these are some reversal, or some permutation, by chance.
_LEAST_REVERSED, _LEAST_WRONG = 4, 8
_MOVES_NAMED = 3
# In a buffer as long as its table every value occurs, stale ones too. Only an exact permutation says anything there.
_LARGEST_FOR_REPEATS, _LARGEST = 96 * KIB, 4 * MIB
# These hypotheses are computed whole. A fault of this kind shows in small cases as well.
_LARGEST_STRIDED = 4 * MIB


def reversal_hypotheses(context: DiagnosisContext) -> Iterator[Hypothesis]:
    """That the elements, or the bytes of each, are in reverse order."""
    diff, item = context.diff, context.dtype.size
    start, stop = diff.first - diff.first % item, diff.last + -diff.last % item

    def backwards(low: int, high: int) -> Array:
        data = np.zeros(high - low, np.uint8)
        if (first := max(low, start)) < (last := min(high, stop)):
            mirrored = diff.expected(start + stop - last, start + stop - first)
            data[first - low : last - low] = mirrored.reshape(-1, item)[::-1].ravel()
        return data

    def swapped(low: int, high: int) -> Array:
        return diff.expected(low, high).reshape(-1, item)[:, ::-1].ravel()

    if diff.wrong_elements >= _LEAST_REVERSED:
        yield Hypothesis(
            "misplaced",
            backwards,
            "the right elements, in reverse order",
            cost=8,
            rate=context.rate,
            valid=(start, stop),
        )
    if item > 1:
        yield Hypothesis("misplaced", swapped, "each element's bytes are in reverse order", cost=8, rate=context.rate)


def scramble_hypothesis(context: DiagnosisContext) -> Hypothesis | None:
    """That every wrong element is some other element of this call. A last resort, since it cannot say which."""
    diff, item, payload = context.diff, context.dtype.size, context.payload
    if item not in (4, 8) or diff.wrong_elements < _LEAST_WRONG or diff.length > _LARGEST:
        return None
    observed, right = diff.observed.view(f"u{item}"), diff.expected(0, diff.length).view(f"u{item}")
    wrong = observed != right
    if not np.array_equal(np.sort(observed[wrong]), np.sort(right[wrong])):
        sent = (
            [payload.input(context.wrong_call.serial, rank) for rank in range(payload.group_size)]
            if not context.case.reduce
            else []
        )
        about = sent or diff.segments
        if sum(segment.length for segment in about) > _LARGEST_FOR_REPEATS:
            return None
        if not np.isin(observed[wrong], read_joined(about).view(observed.dtype)).all():
            return None
    moves = [
        (index, found[0])
        for index in np.flatnonzero(wrong)[:_MOVES_NAMED]
        if len(found := np.flatnonzero(right == observed[index]))
    ]
    words = "this call's own elements, in other places" + "".join(f"; [{to}] belongs at [{home}]" for to, home in moves)
    rate = max(0.5, context.rate - (log2(len(right)) + 2) / item)
    return Hypothesis("misplaced", lambda low, high: diff.observed[low:high], words, cost=10, rate=rate, scattered=True)


def stride_hypotheses(context: DiagnosisContext) -> Iterator[Hypothesis]:
    """That the library ignored the strides of the input, the output or both."""
    case, wrong_call = context.case, context.wrong_call
    output_layout = case.input_layout if wrong_call.in_place else case.output_layout
    if not case.count or case.uneven or context.diff.length * context.payload.group_size > _LARGEST_STRIDED:
        return
    flat_input, flat_output = (_is_dense(context, layout) for layout in (case.input_layout, output_layout))
    for reads, writes in ((True, False), (False, True), (True, True)):
        if (reads and flat_input) or (writes and flat_output):
            continue
        sides = [f"the {case.input_layout} input was read"] if reads else []
        if writes:
            sides.append(f"the {output_layout} output was written")
        words = f"{' and '.join(sides)} as though contiguous"
        # The library may take each piece from its own start, or the whole buffer from the first.
        for by_piece in (False, True):
            output = _delivered(context, by_piece) if reads else context.diff.expected(0, context.diff.length)
            output = _written_flat(context, output, output_layout, by_piece) if writes else output
            yield Hypothesis("misplaced", _slicer(output), words, cost=3, rate=context.rate, signature="strides")


def _slicer(output: Array) -> Callable[[int, int], Array]:
    return lambda low, high: output[low:high]


def _is_dense(context: DiagnosisContext, layout: str) -> bool:
    count = context.case.count
    return place(layout, count * context.payload.group_size, count, context.dtype.size).is_dense


def _addresses(context: DiagnosisContext, layout: str, count: int, by_piece: bool) -> tuple[Array, Array]:
    """Where each element lies, and where a library that ignores strides takes it to lie."""
    piece = context.case.count
    placement = place(layout, count, piece, context.dtype.size)
    real = np.tensordot(placement.strides, np.indices(placement.shape), 1).ravel()
    index = np.arange(count)
    return real, real[index - index % piece] + index % piece if by_piece else index


def _delivered(context: DiagnosisContext, by_piece: bool) -> Array:
    """The output that results if every input is read as though contiguous."""
    payload, item, serial = context.payload, context.dtype.size, context.wrong_call.serial

    def misread(rank: int, start: int, count: int) -> Array:
        values = payload.input(serial, rank).read().reshape(-1, item)
        real, assumed = _addresses(context, context.case.input_layout, len(values), by_piece)
        memory = np.full((max(real.max(), assumed.max()) + 1, item), canary(rank, is_output=False), np.uint8)
        memory[real] = values
        taken: Array = memory[assumed[start : start + count]].ravel().view(context.dtype.numpy)
        return taken

    parts = [
        fold(
            context.case.reduce or "",
            (misread(rank, flow.start, flow.count) for rank in range(payload.group_size)),
            payload.group_size,
        )
        if flow.source is None
        else misread(flow.source, flow.start, flow.count)
        for flow in context.flows
    ]
    return np.concatenate(parts).view(np.uint8)


def _written_flat(context: DiagnosisContext, output: Array, layout: str, by_piece: bool) -> Array:
    """What the output buffer shows if `output` is written to it as though contiguous."""
    values = output.reshape(-1, context.dtype.size)
    real, assumed = _addresses(context, layout, len(values), by_piece)
    memory = np.full((max(real.max(), assumed.max()) + 1, values.shape[1]), POISON, np.uint8)
    memory[assumed] = values
    seen: Array = memory[real].ravel()
    return seen
