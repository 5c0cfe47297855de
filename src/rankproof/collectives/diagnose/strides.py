"""A library that ignored a buffer's strides, and took its memory for a plain run of elements."""

from collections.abc import Callable, Iterator

import numpy as np

from rankproof.collectives.diagnose.guess import Guess
from rankproof.collectives.diagnose.inquiry import Inquiry
from rankproof.collectives.payload.markers import POISON, canary
from rankproof.model.cases import Array
from rankproof.model.layout import place
from rankproof.model.meaning import fold
from rankproof.units import MIB

# These guesses are computed whole. A fault of this kind shows in small cases as well.
_LARGEST = 4 * MIB


def stride_guesses(inquiry: Inquiry) -> Iterator[Guess]:
    case, wrong_call = inquiry.case, inquiry.wrong_call
    output_layout = case.input_layout if wrong_call.in_place else case.output_layout
    if not case.count or case.uneven or inquiry.damage.length * inquiry.payload.size > _LARGEST:
        return
    flat_input, flat_output = (_is_dense(inquiry, layout) for layout in (case.input_layout, output_layout))
    ways = [(True, False)] * (not flat_input) + [(False, True)] * (not flat_output)
    for reads, writes in ways + [(True, True)] * (len(ways) == 2):
        sides = [f"the {case.input_layout} input was read"] * reads + [
            f"the {output_layout} output was written"
        ] * writes
        words = f"{' and '.join(sides)} as though contiguous"
        # The library may take each piece from its own start, or the whole buffer from the first.
        for by_piece in (False, True):
            output = _delivered(inquiry, by_piece) if reads else inquiry.damage.expected(0, inquiry.damage.length)
            output = _written_flat(inquiry, output, output_layout, by_piece) if writes else output
            yield Guess("misplaced", _slicer(output), words, 3, inquiry.rate, signature="strides")


def _slicer(output: Array) -> Callable[[int, int], Array]:
    return lambda low, high: output[low:high]


def _is_dense(inquiry: Inquiry, layout: str) -> bool:
    count = inquiry.case.count
    return place(layout, count * inquiry.payload.size, count, inquiry.dtype.size).is_dense


def _addresses(inquiry: Inquiry, layout: str, count: int, by_piece: bool) -> tuple[Array, Array]:
    """Where each element lies, and where a library that ignores strides takes it to lie."""
    piece = inquiry.case.count
    placement = place(layout, count, piece, inquiry.dtype.size)
    real = np.tensordot(placement.strides, np.indices(placement.shape), 1).ravel()
    index = np.arange(count)
    return real, real[index - index % piece] + index % piece if by_piece else index


def _delivered(inquiry: Inquiry, by_piece: bool) -> Array:
    payload, item, serial = inquiry.payload, inquiry.dtype.size, inquiry.wrong_call.serial

    def misread(rank: int, start: int, count: int) -> Array:
        values = payload.input(serial, rank).read().reshape(-1, item)
        real, assumed = _addresses(inquiry, inquiry.case.input_layout, len(values), by_piece)
        memory = np.full((max(real.max(), assumed.max()) + 1, item), canary(rank, is_output=False), np.uint8)
        memory[real] = values
        taken: Array = memory[assumed[start : start + count]].ravel().view(inquiry.dtype.numpy)
        return taken

    parts = [
        fold(
            inquiry.case.reduce or "",
            (misread(rank, flow.start, flow.count) for rank in range(payload.size)),
            payload.size,
        )
        if flow.source is None
        else misread(flow.source, flow.start, flow.count)
        for flow in inquiry.flows
    ]
    return np.concatenate(parts).view(np.uint8)


def _written_flat(inquiry: Inquiry, output: Array, layout: str, by_piece: bool) -> Array:
    values = output.reshape(-1, inquiry.dtype.size)
    real, assumed = _addresses(inquiry, layout, len(values), by_piece)
    memory = np.full((max(real.max(), assumed.max()) + 1, values.shape[1]), POISON, np.uint8)
    memory[assumed] = values
    seen: Array = memory[real].ravel()
    return seen
