"""How each layout places a buffer's elements in memory."""

from dataclasses import dataclass

# A multiple of every element size that is no multiple of a cache line.
_OFFSET_BYTES = 48


@dataclass(slots=True)
class Placement:
    """Where a buffer lies in its memory, counted in elements. Pieces follow one another along the first axis."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_dense: bool
    """Whether the logical order is the order in memory, with no gaps."""


def place(layout: str, count: int, piece: int, itemsize: int) -> Placement:
    """Lay out `count` elements, which are made of pieces of `piece` elements."""
    if layout in ("contiguous", "offset", "unaligned"):
        offset = {"contiguous": 0, "offset": _OFFSET_BYTES // itemsize, "unaligned": 1}[layout]
        return Placement(offset, (count,), (1,), True)
    if layout in ("strided", "column"):
        return Placement(0, (count,), (2,), False) if layout == "strided" else Placement(1, (count,), (3,), False)
    width = _small_factor(piece)
    if layout == "transposed":
        return Placement(0, (count // width, width), (1, max(1, count // width)), False)
    height = _small_factor(piece // width)
    return Placement(0, (count // width // height, height, width), (height * width, width, 1), True)


def _small_factor(number: int) -> int:
    """A small proper factor to use as a dimension, or 1 if there is none."""
    return next((factor for factor in (3, 2, 5, 7, 11, 13) if number > factor and number % factor == 0), 1)
