"""How each layout places a buffer's elements in memory."""

from dataclasses import dataclass


@dataclass(slots=True)
class Placement:
    """In elements. Pieces follow one another along the first axis."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_dense: bool
    """Whether the logical order is the order in memory, with no gaps."""


def place(layout: str, count: int, piece: int, itemsize: int) -> Placement:
    """`count` elements in all, made of pieces of `piece` elements."""
    if layout in ("contiguous", "offset", "unaligned"):
        offset = {"contiguous": 0, "offset": 48 // itemsize, "unaligned": 1}[layout]
        return Placement(offset, (count,), (1,), True)
    if layout in ("strided", "column"):
        return Placement(0, (count,), (2,), False) if layout == "strided" else Placement(1, (count,), (3,), False)
    width = _small_factor(piece)
    if layout == "transposed":
        return Placement(0, (count // width, width), (1, max(1, count // width)), False)
    height = _small_factor(piece // width)
    return Placement(0, (count // width // height, height, width), (height * width, width, 1), True)


def _small_factor(number: int) -> int:
    return next((factor for factor in (3, 2, 5, 7, 11, 13) if number > factor and number % factor == 0), 1)
